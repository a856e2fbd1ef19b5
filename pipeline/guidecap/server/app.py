"""The FastAPI application that both servers extend: access checks, a body size limit and JSON errors."""

import json
from collections.abc import Collection, Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from guidecap.base.errors import UserError
from guidecap.server.access import AccessPolicy


def create_app(
    policy: AccessPolicy, *, max_body_size: int, public_paths: Collection[str] = (), lifespan: Any = None
) -> FastAPI:
    """Return an application without routes. `public_paths` need no token; `max_body_size` is in bytes."""
    return FastAPI(
        openapi_url=None,  # also disables the documentation pages, which load scripts from a CDN
        telemetry={
            "tracing": False,
            "metrics": False,
            "logs": False,
            "operation_spans": False,
            "auto_configure": False,
        },
        # Not FastAPI's `max_body_size`, whose middleware would replace the JSON error with plain text.
        middleware=[
            Middleware(AccessMiddleware, policy, max_body_size, public_paths),
            Middleware(RequestBodyLimitMiddleware, max_body_size),
        ],
        exception_handlers={
            HTTPException: _handle_http_exception,
            RequestValidationError: _handle_validation_error,
            UserError: _handle_user_error,
            ClientDisconnect: _handle_disconnect,
            Exception: _handle_internal_error,
        },
        lifespan=lifespan,
    )


def create_error_response(
    status_code: int, message: str, parameter: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    """Return an error in the shape of OpenAI's API."""
    error_type = "server_error" if status_code >= 500 else "invalid_request_error"
    code = HTTPStatus(status_code).name.lower()
    error = {"message": message, "type": error_type, "param": parameter, "code": code}
    # JSONResponse fails on a lone surrogate, which a message may quote from the request.
    return Response(json.dumps({"error": error}), status_code, headers, "application/json")


class AccessMiddleware:
    """Rejects a request by its headers, before its body is read."""

    def __init__(
        self, app: ASGIApp, policy: AccessPolicy, max_body_size: int, public_paths: Collection[str]
    ) -> None:
        self.app = app
        self.policy = policy
        self.max_body_size = max_body_size
        self.public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = None if scope["type"] == "lifespan" else self._find_rejection(scope)
        await (rejection or self.app)(scope, receive, send)

    def _find_rejection(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if not self.policy.is_host_allowed(headers):
            message = "The Host header is not localhost, an IP address or an allowed host name."
            return create_error_response(403, message)
        if not self.policy.is_origin_allowed(headers):
            return create_error_response(403, "Cross-origin requests are not accepted.")
        if scope["path"] not in self.public_paths and not self.policy.is_authorized(headers):
            message = "The token is missing or incorrect. Send the header `Authorization: Bearer TOKEN`."
            return create_error_response(401, message, headers={"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self.max_body_size:  # uvicorn has validated the header
            return create_error_response(413, f"The request body exceeds {self.max_body_size:,} bytes.")
        return None


async def _handle_http_exception(_request: Request, error: HTTPException) -> Response:
    return create_error_response(error.status_code, error.detail, headers=error.headers)


async def _handle_validation_error(_request: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    source, *path = first_error["loc"]
    parameter = None if first_error["type"] == "json_invalid" else ".".join(map(str, path)) or None
    return create_error_response(400, f"{parameter or source}: {first_error['msg']}.", parameter)


async def _handle_user_error(_request: Request, error: UserError) -> Response:
    return create_error_response(400, str(error), error.parameter)


async def _handle_disconnect(_request: Request, _error: ClientDisconnect) -> Response:
    return create_error_response(400, "The client disconnected before the response was ready.")


async def _handle_internal_error(_request: Request, _error: Exception) -> Response:
    return create_error_response(500, "Internal server error. The server's log has the traceback.")
