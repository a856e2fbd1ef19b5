"""Translate between OpenAI's Chat Completions format and a captioner's inputs and results."""

import base64
import json
import re
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from guidecap.api.captioner import Captioner
from guidecap.api.result import CaptionResult
from guidecap.base.errors import Parameter, UserError
from guidecap.datasets.origin import HASH_FIELD, hash_text

MAX_CANDIDATE_COUNT = 32  # also the largest beam that a request may set, since memory grows with both
DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
MESSAGES = Parameter("messages")


def _normalize_content(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _normalize_image_url(image_url: object) -> object:
    return image_url.get("url") if isinstance(image_url, dict) else image_url


class ContentPart(BaseModel):
    type: str
    text: str = ""
    image_url: Annotated[str | None, BeforeValidator(_normalize_image_url)] = None


class Message(BaseModel):
    role: str
    content: Annotated[list[ContentPart], BeforeValidator(_normalize_content)] = []


class ResponseFormat(BaseModel):
    type: Literal["text"]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields are ignored, because clients send many by default."""

    messages: list[Message] = Field(min_length=1)
    n: int | None = Field(default=None, ge=1, le=MAX_CANDIDATE_COUNT)
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = None
    max_tokens: int | None = Field(default=None, ge=-1)  # local servers take -1 and 0 as no limit
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    context: dict[str, str | int | float | None] | None = None  # an extension of OpenAI's format

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or max(self.max_tokens or 0, 0) or None

    def decode_image(self) -> bytes:
        """Return the image of the last message that has any. A chat client resends the earlier ones."""
        urls: list[str] = []
        for message in self.messages:
            urls = [part.image_url for part in message.content if part.image_url is not None] or urls
        if len(urls) != 1:
            raise UserError(
                t"{MESSAGES} has {len(urls)} images to caption, and a request takes exactly 1",
                hint='Send one content part of type "image_url".',
            )
        prefix = DATA_URL_PREFIX.match(urls[0])
        if not prefix:
            raise UserError(
                t"The image_url in {MESSAGES} is not a base64 data URL",
                hint="This server fetches no URL and reads no path. Send data:image/jpeg;base64,...",
            )
        try:
            return base64.b64decode(urls[0][prefix.end() :])
        except ValueError:
            raise UserError(t"The image_url in {MESSAGES} is not valid base64") from None

    def build_overrides(self, captioner: Captioner) -> dict[str, object]:
        """Return the overrides of the captioner's `decode` parameters."""
        params = captioner.decode_params
        overrides: dict[str, Any] = {}
        if self.temperature == 0 or self.top_p == 0:  # deterministic output, which search gives best
            overrides["beam"] = params.beam
        elif self.temperature or self.top_p not in (None, 1):
            overrides = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        if not captioner.resolve_decode_params(overrides).is_sampling:
            overrides = {"beam": max(params.beam, self.n or 1)}
        elif self.seed is not None:
            overrides["seed"] = self.seed % 2**32
        # A generous limit must not raise the captioner's own.
        max_length = params.max_length or captioner.model.vocabulary.max_length
        if self.token_limit and self.token_limit < max_length:
            overrides["max_length"] = self.token_limit
        last_message = self.messages[-1]
        if last_message.role == "assistant":
            overrides["prefix"] = "".join(part.text for part in last_message.content)
        return overrides


def build_completion(request: ChatRequest, result: CaptionResult, model_id: str) -> dict[str, Any]:
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": candidate.caption},
            "finish_reason": "length" if len(candidate.token_ids) == request.token_limit else "stop",
            HASH_FIELD: hash_text(candidate.caption),
            "confidence": candidate.confidence,
            "out_of_distribution": result.out_of_distribution,
        }
        for index, candidate in enumerate(result.candidates)
    ]
    token_count = sum(len(candidate.token_ids) for candidate in result.candidates)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model_id,
        "choices": choices,
        "usage": {"prompt_tokens": 0, "completion_tokens": token_count, "total_tokens": token_count},
    }


def format_event_stream(request: ChatRequest, completion: dict[str, Any]) -> str:
    """Return `completion` as server-sent events. Beam search has no final token until it ends."""
    include_usage = bool(request.stream_options and request.stream_options.include_usage)
    events = [*map(json.dumps, _iterate_chunks(completion, include_usage)), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events)


def _iterate_chunks(completion: dict[str, Any], include_usage: bool) -> Iterator[dict[str, Any]]:
    chunk = completion | {"object": "chat.completion.chunk", "usage": None}
    for choice in completion["choices"]:
        content = {"index": choice["index"], "delta": choice["message"], "finish_reason": None}
        yield chunk | {"choices": [content]}
        final_fields = {name: value for name, value in choice.items() if name != "message"}
        yield chunk | {"choices": [final_fields | {"delta": {}}]}
    if include_usage:
        yield chunk | {"choices": [], "usage": completion["usage"]}
