"""Send one request to the `simple` model in the background, with a callback and a timeout."""

import argparse
import sys
from contextlib import ExitStack

import torch

from fastnn_client import FastNNClient, LocalTriton, Outputs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-u", "--url", help="a running server; left out, a local Triton is started")
parser.add_argument("-v", "--verbose", action="store_true", help="log each request")
parser.add_argument("-t", "--client-timeout", type=float, default=10, help="in seconds")
flags = parser.parse_args()

first, second = torch.arange(16), torch.ones(16)


def show(result: Outputs | None, error: BaseException | None) -> None:
    if result is None:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return
    for a, b, total, difference in zip(first, second.int(), *result.values(), strict=True):
        print(f"{a} + {b} = {total}    {a} - {b} = {difference}")


with ExitStack() as stack:
    url = flags.url or stack.enter_context(LocalTriton(models=["simple"])).grpc_url
    client = stack.enter_context(FastNNClient(url, "simple", verbose=flags.verbose))
    future = client.submit((first, second), callback=show, timeout=flags.client_timeout)
    sys.exit(1 if future.exception() else 0)
