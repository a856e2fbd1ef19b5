"""The HTTP interface of the review page. A request names an image only by its SHA-256."""

import io
import json
from collections.abc import Awaitable, Callable
from pathlib import Path

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from guidecap.base.errors import UserError
from guidecap.datasets.corrections import RevisionConflictError
from guidecap.datasets.inventory import ListedImage
from guidecap.server.access import AccessPolicy
from guidecap.server.app import create_app, create_error_response
from guidecap.server.review.catalog import EditedCaption
from guidecap.server.review.image_files import open_listed_image
from guidecap.server.review.replacement import ReplacementRule
from guidecap.server.review.session import ConflictError, ReviewSession, ViewRequest

STATIC_DIRECTORY = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
MAX_BODY_SIZE = 1 << 20
MAX_IMAGE_SIDE = 1600
MAX_PREVIEW_COUNT = 200
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ImageRequest(ViewRequest):
    sha256: str


class SaveRequest(ImageRequest):
    revision: int
    captions: list[EditedCaption] = Field(min_length=1)


class UndoRequest(BaseModel):
    change_id: str


class ReplaceRequest(BaseModel):
    rule: ReplacementRule
    digest: str  # of the preview


def create_review_app(session: ReviewSession, policy: AccessPolicy) -> FastAPI:
    static_files = {
        "/" + file.name.removesuffix("index.html"): file
        for file in STATIC_DIRECTORY.iterdir()
        if file.suffix in MEDIA_TYPES
    }
    app = create_app(policy, max_body_size=MAX_BODY_SIZE, public_paths=static_files)
    for url_path, file in static_files.items():
        app.add_api_route(url_path, _create_static_endpoint(file))

    @app.exception_handler(ConflictError)
    @app.exception_handler(RevisionConflictError)
    async def handle_conflict(_request: Request, error: UserError) -> Response:
        return create_error_response(
            409, f"{error.location}: {error.cause}." if error.location else str(error)
        )

    @app.exception_handler(OSError)
    async def handle_file_error(_request: Request, error: OSError) -> Response:
        return create_error_response(500, f"A project file cannot be accessed: {error}.")

    @app.post("/api/view")
    def get_view(request: ViewRequest) -> Response:
        return _create_json_response(session.build_view(request))

    @app.post("/api/skip")
    def skip_image(request: ImageRequest) -> Response:
        session.skip_image(request.sha256)
        return _create_json_response(session.build_view(request))

    @app.post("/api/save")
    def save_captions(request: SaveRequest) -> Response:
        change_id = session.save_captions(request.sha256, request.revision, request.captions)
        return _create_json_response({"change_id": change_id, "view": session.build_view(request)})

    @app.post("/api/undo")
    def undo_change(request: UndoRequest) -> Response:
        session.undo_change(request.change_id)
        return _create_json_response({})

    @app.post("/api/replace/preview")
    def preview_replacement(rule: ReplacementRule) -> Response:
        plan = session.preview_replacement(rule)
        examples = [match._asdict() for match in plan.matches[:MAX_PREVIEW_COUNT]]
        preview = {"caption_count": len(plan.matches), "examples": examples, "digest": plan.compute_digest()}
        return _create_json_response(preview)

    @app.post("/api/replace")
    def apply_replacement(request: ReplaceRequest) -> Response:
        change_id, caption_count = session.apply_replacement(request.rule, request.digest)
        return _create_json_response({"change_id": change_id, "caption_count": caption_count})

    @app.get("/api/images/{sha256}")
    def get_image(sha256: str) -> Response:
        return Response(_encode_jpeg(session.get_state(sha256).image), 200, HEADERS, "image/jpeg")

    return app


def _create_static_endpoint(file: Path) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def get_static_file() -> Response:
        return Response(content, 200, HEADERS, MEDIA_TYPES[file.suffix])

    return get_static_file


def _create_json_response(content: object) -> Response:
    """FastAPI's encoder fails on a lone surrogate, which a file name may contain."""
    return Response(json.dumps(content), 200, HEADERS, "application/json")


def _encode_jpeg(listed_image: ListedImage) -> bytes:
    with open_listed_image(listed_image, MAX_IMAGE_SIDE // 2) as image:
        image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        stream = io.BytesIO()
        image.save(stream, "JPEG", quality=90)
    return stream.getvalue()
