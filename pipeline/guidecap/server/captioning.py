"""The routes of `guidecap serve`."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from guidecap.api.captioner import Captioner
from guidecap.api.result import CaptionResult
from guidecap.base.errors import UserError
from guidecap.captioner.context import Context, encode_context, parse_context_assignments
from guidecap.server.access import AccessPolicy
from guidecap.server.app import create_app
from guidecap.server.batching import CaptionBatcher, CaptionJob
from guidecap.server.chat import MAX_CANDIDATE_COUNT, ChatRequest, build_completion, format_event_stream

MAX_BODY_SIZE = 50_000_000
MAX_PENDING_REQUESTS = 64  # uploading, queued or running
UPLOAD_TIMEOUT_SECONDS = 120
MAX_CAPTION_LENGTH = 1000


class CaptionQuery(BaseModel):
    """The options of `guidecap caption`. The captioner validates the values that have no limit here."""

    model_config = ConfigDict(extra="forbid")

    beam: int | None = Field(default=None, le=MAX_CANDIDATE_COUNT)
    length_norm: str | None = None
    max_length: int | None = Field(default=None, le=MAX_CAPTION_LENGTH)
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    prefix: str | None = None
    context: list[str] = []
    n_best: int | None = Field(default=None, ge=1, le=MAX_CANDIDATE_COUNT)
    explain: bool = False


class CaptionService:
    def __init__(self, captioner: Captioner, default_context: Context | None) -> None:
        self.captioner = captioner
        self.default_context = default_context
        self.batcher = CaptionBatcher(captioner)
        self.pending_count = 0
        self.start_time = int(time.time())

    async def caption_image(self, request: Request, query: Annotated[CaptionQuery, Query()]) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(
                415, "Send the image's bytes as the body, as `curl --data-binary @FILE` does."
            )
        overrides = query.model_dump(exclude={"context", "n_best", "explain"}, exclude_none=True)
        context = parse_context_assignments(query.context)
        with self._count_pending_request():
            image = await _read_body(request)
            result = await self._run_job(request, image, context, query.n_best or 1, overrides)
        explanation_field = self.captioner.explanation_field if query.explain else None
        return JSONResponse(result.build_record(bool(query.n_best), explanation_field))

    async def complete_chat(self, request: Request) -> Response:
        with self._count_pending_request():
            try:
                chat = ChatRequest.model_validate_json(await _read_body(request))
            except ValidationError as error:
                errors = [details | {"loc": ("body", *details["loc"])} for details in error.errors()]
                raise RequestValidationError(errors) from None
            overrides = chat.build_overrides(self.captioner)
            result = await self._run_job(request, chat.decode_image(), chat.context, chat.n or 1, overrides)
        completion = build_completion(chat, result, self.captioner.model.name)
        if chat.stream:
            return Response(format_event_stream(chat, completion), media_type="text/event-stream")
        return JSONResponse(completion)

    async def list_models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.describe_model()]}

    async def describe_model(self) -> dict[str, Any]:
        return {
            "id": self.captioner.model.name,
            "object": "model",
            "created": self.start_time,
            "owned_by": "guidecap",
            "context_columns": self.captioner.context_columns,
        }

    @contextmanager
    def _count_pending_request(self) -> Iterator[None]:
        """Bound the memory that request bodies take. Only the event loop's thread changes the count."""
        if self.pending_count >= MAX_PENDING_REQUESTS:
            message = f"{MAX_PENDING_REQUESTS} requests are already pending. Retry later."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.pending_count += 1
        try:
            yield
        finally:
            self.pending_count -= 1

    async def _run_job(
        self,
        request: Request,
        image: bytes,
        context: Context | None,
        candidate_count: int,
        overrides: Mapping[str, object],
    ) -> CaptionResult:
        """Queue a job and return its result. If the client disconnects first, drop the job."""
        if self.default_context is not None:
            context = {**self.default_context, **(context or {})}
        # Both reject an invalid request before it waits in the queue.
        encode_context(self.captioner.model, context)
        self.captioner.resolve_decode_params(overrides)

        job = CaptionJob(image, context or {}, candidate_count, overrides)
        result_future = asyncio.wrap_future(job.future)
        # A disconnection is the only message that follows the body.
        disconnect_task: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        self.batcher.submit_job(job)
        try:
            await asyncio.wait([result_future, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect_task.cancel()
            result_future.cancel()
            self.batcher.cancel_job(job)
        if result_future.cancelled():
            raise ClientDisconnect
        result = result_future.result()
        if result.error:
            raise UserError(result.error, location="image")
        return result


def create_caption_app(
    captioner: Captioner, policy: AccessPolicy, default_context: Context | None = None
) -> FastAPI:
    """Return the application. A request's context overrides `default_context`, column by column."""
    service = CaptionService(captioner, default_context)

    @asynccontextmanager
    async def stop_worker_on_exit(_app: FastAPI) -> AsyncIterator[None]:
        yield
        service.batcher.stop_worker()

    app = create_app(policy, max_body_size=MAX_BODY_SIZE, lifespan=stop_worker_on_exit)
    app.post("/caption")(service.caption_image)
    app.post("/v1/chat/completions")(service.complete_chat)
    app.get("/v1/models")(service.list_models)
    app.get("/v1/models/{model_id:path}")(service.describe_model)
    return app


async def _read_body(request: Request) -> bytes:
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            return await request.body()
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive in {UPLOAD_TIMEOUT_SECONDS} seconds.") from None
