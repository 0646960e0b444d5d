"""The service's routes."""

import json
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from edge_uq.errors import EdgeUQError, ImageError, TooManyPixelsError, UsageError
from edge_uq.imaging.loading import MAX_PIXELS, load_input_image
from edge_uq.result import Result
from edge_uq.service.access import Access
from edge_uq.service.limits import Limits
from edge_uq.service.messages import Error, Explained, Health, Question, refusal
from edge_uq.service.middleware import Guard, LingeringClose
from edge_uq.service.updates import ServedBundle
from edge_uq.service.work_queue import WorkQueue

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/answer.js": ("answer.js", "text/javascript"),
}
_ERRORS = {
    400: "A parameter is unknown or wrong.",
    401: "The token is missing or wrong.",
    403: "The host name or the origin is not allowed.",
    408: "The upload stalled, or is too slow.",
    413: "The upload has too many bytes, or the image too many pixels.",
    422: "The body is not an image that can be read.",
    500: "The back end failed. There is no answer.",
    503: "The service is busy. Try again after `Retry-After` seconds.",
}
_IMAGE_REQUEST = {
    "parameters": Question.openapi_parameters(),
    "requestBody": {
        "description": "The bytes of a JPEG, PNG, TIFF, BMP, WebP, HEIC or DICOM file, under any Content-Type.",
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    },
}


def create_app(served: ServedBundle, access: Access, limits: Limits) -> FastAPI:
    app = FastAPI(
        title="edge-uq",
        summary="Image classification with calibrated uncertainty. Not a medical device.",
        version="1",
        # Both of these pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        # Newer releases hand each request to OpenTelemetry if the environment asks for it. Older ones ignore this.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # The guard checks the token. This only puts it in the schema.
    bearer = [Depends(HTTPBearer(auto_error=False))] if access.token else []
    app.include_router(_routes(served, limits), dependencies=bearer)
    for path, (name, media_type) in _PAGE.items():
        app.add_route(path, _page_file(name, media_type), ["GET"], include_in_schema=False)
    for kind in (RoutingError, EdgeUQError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(Guard, access, {*_PAGE, "/openapi.json"})
    app.add_middleware(LingeringClose)
    return app


def _routes(served: ServedBundle, limits: Limits) -> APIRouter:
    router, queue = APIRouter(), WorkQueue(limits)
    max_pixels = min(limits.megapixels * 10**6, MAX_PIXELS)

    async def answer(request: Request, call: str, as_json: Callable[[Any], str]) -> Response:
        question = Question.of(request.query_params)
        asked, roi = (question.T, question.method, question.seed), question.region()
        with served.use() as (predictor, _):
            predictor.settings(*asked)  # A wrong call need not wait for its turn.

        def work(upload: bytes) -> str:
            with served.use() as (predictor, self_test):
                image = load_input_image(upload, predictor.bundle.manifest.input, roi=roi, max_pixels=max_pixels)
                found = getattr(predictor, call)(image, *asked)
            self_test.check_passed()
            return as_json(found)

        return Response(await queue.answer(request, work), media_type="application/json")

    @router.post("/predict", response_model=Result, responses=_errors(*_ERRORS), openapi_extra=_IMAGE_REQUEST)
    async def predict(request: Request) -> Response:
        """Classify one image. The result is the same as a row of `edge-uq infer --format jsonl`."""
        return await answer(request, "predict", lambda result: json.dumps(result.as_json_dict()))

    @router.post("/explain", response_model=Explained, responses=_errors(*_ERRORS), openapi_extra=_IMAGE_REQUEST)
    async def explain(request: Request) -> Response:
        """Classify one image, and say why: in plain words, with a heat map, and with each score's threshold."""
        return await answer(request, "explain", lambda found: Explained.of(found).model_dump_json())

    @router.get("/health", responses=_errors(401, 403, 500))
    async def health() -> Health:
        """Run the self-test, and say which bundle answers. While it fails, no image is answered."""
        with served.use() as (predictor, self_test):
            await self_test.run()
        self_test.check_passed()
        manifest, calibration = predictor.bundle.manifest, predictor.decision_rule.calibration
        return Health(
            self_test="passed",
            bundle_sha256=predictor.bundle.sha256,
            model=predictor.name,
            version=manifest.version,
            update_refused=served.refusal,
            backend=predictor.backend,
            classes=predictor.classes,
            titles={name: manifest.title(name) for name in predictor.classes},
            critical=calibration.policy.critical if calibration else (),
            methods=manifest.methods,
        )

    return router


def _errors(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error, "description": _ERRORS[status]} for status in statuses}


def _page_file(name: str, media_type: str) -> Callable[[Request], Awaitable[Response]]:
    content = (resources.files("edge_uq.service") / "page" / name).read_bytes()

    async def send(_: Request) -> Response:
        return Response(content, media_type=media_type)

    return send


async def _on_error(request: Request, error: Exception) -> Response:
    """Every error has the one shape, `{"error": …}`."""
    if isinstance(error, RoutingError):
        return refusal(HTTPException(error.status_code, error.detail, dict(error.headers or {})))
    if isinstance(error, TooManyPixelsError):
        # No option raises the limit on a side.
        mend = ", or raise --max-megapixels" if "megapixels" in str(error) else ""
        return refusal(HTTPException(413, f"{error}{mend}"))
    if isinstance(error, ImageError):
        form = request.headers.get("content-type", "").startswith(("multipart/", "application/json"))
        mend = "; the body must be the file itself, not a form or JSON" if form else ""
        return refusal(HTTPException(422, f"{error}{mend}"))
    if isinstance(error, UsageError | ClientDisconnect):
        return refusal(HTTPException(400, str(error)))
    cause = str(error) if isinstance(error, EdgeUQError) else "an unexpected fault; see the service's standard error"
    return refusal(HTTPException(500, cause))
