"""Ask a LLaVA-style model about a picture, and print its answer and its token counts."""

import argparse
from contextlib import ExitStack

from fastnn_client import FastNNClient, LocalTriton

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model_name", default="vlm")
parser.add_argument("--image_url", required=True, help="an http(s) URL, or a file")
parser.add_argument("--prompt", default="What is in this picture?", help="the question")
parser.add_argument("--max-tokens", type=int, default=50)
parser.add_argument("--temperature", type=float)
parser.add_argument("--top-k", type=int)
parser.add_argument("--frequency-penalty", type=float)
parser.add_argument("--seed", type=int)
parser.add_argument("--url", help="a running server; left out, a local Triton is started")
parser.add_argument("-v", "--verbose", action="store_true", help="log each response")
flags = parser.parse_args()

with ExitStack() as stack:
    url = (
        flags.url
        or stack.enter_context(
            LocalTriton(models=[flags.model_name], allow_image_urls=True)
        ).grpc_url
    )
    client = stack.enter_context(FastNNClient(url, flags.model_name, verbose=flags.verbose))
    answer = client.generate(
        f"USER: <image>\nQuestion:{flags.prompt} Answer:",
        image=flags.image_url,
        max_tokens=flags.max_tokens,
        temperature=flags.temperature,
        top_k=flags.top_k,
        frequency_penalty=flags.frequency_penalty,
        seed=flags.seed,
    )
    for piece in answer:
        print(piece, end="", flush=True)

print(f"\nFinish reason: {answer.finish_reason}")
print(f"Prompt tokens: {answer.prompt_tokens}")
print(f"Completion tokens: {answer.completion_tokens}")
print(f"Total tokens: {answer.total_tokens}")
