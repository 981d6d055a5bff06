"""Stream speech into a WAV file, a sentence at a time. The local model needs the [tts] extra."""

import argparse
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from fastnn_client import AudioChunk, FastNNClient, LocalTriton, write_wav

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", default="This is a stream. It ends by itself.")
parser.add_argument("-o", "--output", default="speech.wav")
parser.add_argument("-u", "--url", help="a running server; left out, a local Triton is started")
flags = parser.parse_args()


def announced(chunks: Iterable[AudioChunk]) -> Iterator[AudioChunk]:
    started = time.perf_counter()
    for chunk in chunks:
        length = len(chunk.samples) / chunk.sample_rate
        print(f"after {time.perf_counter() - started:.2f} s: {length:.2f} s of audio")
        yield chunk


with ExitStack() as stack:
    url = flags.url or stack.enter_context(LocalTriton(models=["tts"])).grpc_url
    client = stack.enter_context(FastNNClient(url, "tts"))
    seconds = write_wav(announced(client.speak(flags.text)), flags.output)
print(f"the stream has ended: {seconds:.2f} s in {flags.output}")
