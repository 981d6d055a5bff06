"""fastnn speak"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastnn_client._cli.connection import Connection
from fastnn_client._cli.option_groups import with_option_groups
from fastnn_client._errors import InputError


@with_option_groups
def command(
    text: Annotated[str, Argument(help="What to say.")],
    connection: Connection,
    output: Annotated[Path, Option("--output", "-o", help="The WAV file.")] = Path("speech.wav"),
    model: Annotated[
        str, Option("--model", "-m", metavar="NAME", help="The speech model.")
    ] = "tts",
    sample_rate: Annotated[
        int | None, Option(metavar="HZ", help="For a model that does not say its own.")
    ] = None,
    reference_audio: Annotated[
        Path | None, Option(metavar="FILE", help="A recording of the voice to imitate.")
    ] = None,
    reference_text: Annotated[
        str | None, Option(metavar="TEXT", help="The words of that recording.")
    ] = None,
) -> None:
    """Write a speech model's audio to a WAV file as it arrives."""
    if not text.strip():
        raise InputError("there is no text to say")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"--output: {output} is not a file in a folder that exists")
    from fastnn_client._generation.speech import write_wav
    from fastnn_client.processors.streams import reference_inputs

    with connection.open(model, protocol="grpc") as client:
        inputs = reference_inputs(client.spec, reference_audio, reference_text)
        with client.speak(text, sample_rate=sample_rate, inputs=inputs) as chunks:
            seconds = write_wav(chunks, output)
    print(f"Wrote {seconds:.1f} s of speech to {output}", file=sys.stderr)
