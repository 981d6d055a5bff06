"""A FastAPI service that classifies texts and streams a language model's answers.

TRITON_URL=localhost:8001 CLASSIFIER=sentiment LLM=llm uvicorn web_service:app
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

import fastnn_client
from fastnn_client import AsyncFastNNClient, FastNNError, apredict
from fastnn_client.processors import TextClassificationProcessor

# The first match counts. Any other failure is the model server's: 502.
STATUSES = {
    fastnn_client.InputError: 422,
    fastnn_client.InvalidRequest: 422,
    fastnn_client.RequestTimeout: 504,
    fastnn_client.ConnectError: 503,
    fastnn_client.Unavailable: 503,
    fastnn_client.ModelNotFound: 503,
}
RequestId = Annotated[str | None, Header(alias="x-request-id")]


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    url = os.environ.get("TRITON_URL", "localhost:8001")
    async with (
        AsyncFastNNClient(url, os.environ.get("CLASSIFIER", "sentiment"), timeout=10) as classifier,
        AsyncFastNNClient(url, os.environ.get("LLM", "llm"), timeout=30) as llm,
    ):
        processor = await asyncio.to_thread(TextClassificationProcessor.from_client, classifier)
        app.state.classifier, app.state.processor, app.state.llm = classifier, processor, llm
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(FastNNError)
async def explain(request: Request, error: FastNNError) -> JSONResponse:
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 502)
    # The other messages name our servers, which is not the caller's business.
    detail = str(error) if status == 422 else type(error).__name__
    return JSONResponse({"detail": detail}, status)


@app.post("/classify")
async def classify(
    texts: Annotated[list[str], Body(embed=True)], request_id: RequestId = None
) -> list[dict[str, Any]]:
    state = app.state
    results = await apredict(state.classifier, texts, state.processor, request_id=request_id)
    return [{"label": result.label, "score": result.score} for result in results]


@app.post("/generate")
async def generate(
    prompt: Annotated[str, Body()],
    max_tokens: Annotated[int, Body()] = 64,
    request_id: RequestId = None,
) -> StreamingResponse:
    answer = app.state.llm.generate(prompt, max_tokens=max_tokens, request_id=request_id)
    # Wait for the first piece here: once the reply has begun, its status cannot change.
    first = await anext(answer, "")

    async def pieces() -> AsyncIterator[str]:
        async with answer:  # a caller who hangs up stops the model
            yield first
            async for piece in answer:
                yield piece

    return StreamingResponse(pieces(), media_type="text/plain")
