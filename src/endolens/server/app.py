"""The routes of `endolens serve`. A route's `name` sets its operation ID in the OpenAPI schema."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Query, Response

from endolens.inference.predictor import Predictor
from endolens.server.access_control import AccessPolicy
from endolens.server.handlers import handle_predict, handle_results
from endolens.server.lifecycle import create_base_app, get_health
from endolens.server.options import PredictOptions, QueryOptions, ResultsOptions
from endolens.server.request_limiter import RequestLimiter, RequestLimits, StreamingJobResponse
from endolens.server.workspace.registration import add_workspace_routes
from endolens.workflows.review.study import Study, open_study

_FORM = {"type": "object", "required": ["file"], "properties": {"file": {"type": "string", "format": "binary"}}}
_UPLOAD_SCHEMA = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}}
_ZIP_HEADERS = {"content-type": "application/zip", "content-disposition": "attachment; filename=endolens-results.zip"}


def create_app(
    predictor: Predictor,
    access: AccessPolicy | None = None,
    limits: RequestLimits | None = None,
    *,
    redact: bool = True,
    study: Study | None = None,
) -> FastAPI:
    """Return the app that serves `predictor`. With `redact`, all images in responses are redacted.

    The page reviews `study` or, without one, a temporary workspace that the app deletes when it shuts down.
    """
    predictor = predictor.copy_with_redaction(redact)
    app = create_base_app("viewer", access or AccessPolicy())
    limiter = RequestLimiter(limits or RequestLimits(), predictor.runtime.concurrency)
    app.router.add_event_handler("shutdown", limiter.close)
    add_workspace_routes(app, limiter, lambda: nullcontext(study) if study else open_study(predictor, redact=redact))

    def create_response(
        handler: Callable[..., bytes], options: QueryOptions, headers: dict[str, str], max_files: int = 1
    ) -> Response:
        request_predictor = predictor.copy_with_thresholds(options.threshold, options.min_confidence)
        job = partial(handler, predictor=request_predictor, options=options)
        return StreamingJobResponse(limiter, job, headers, max_files)

    @app.get("/api/health", name="health")
    async def read_health() -> dict[str, Any]:
        """The model, the limits and the number of active requests."""
        return get_health(predictor) | {"limits": limiter.limits.model_dump(), "active": limiter.active_count}

    @app.post("/api/predict", name="predict", openapi_extra=_UPLOAD_SCHEMA)
    async def post_predict(options: Annotated[PredictOptions, Query()]) -> Response:
        """The findings in one image, DICOM file or video."""
        return create_response(handle_predict, options, {"content-type": "application/json"})

    @app.post("/api/results", name="results", openapi_extra=_UPLOAD_SCHEMA, response_class=Response)
    async def post_results(options: Annotated[ResultsOptions, Query()]) -> Response:
        """The report, tables, masks and overlays of one or more files, as a ZIP file."""
        return create_response(handle_results, options, _ZIP_HEADERS, limiter.limits.files)

    return app
