"""Adding the workspace routes to an app, with the HTTP status of each error."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from endolens.core.errors import EndolensError, FileError
from endolens.server.request_limiter import RequestLimiter
from endolens.server.workspace import source_routes, study_routes
from endolens.server.workspace.responses import StudyFormatter
from endolens.workflows.review.study import Study
from endolens.workspace.annotations import ConflictError
from endolens.workspace.source_files import MissingFileError
from endolens.workspace.store import NotFoundError, StorageError

_STATUS_CODES = {NotFoundError: 404, ConflictError: 409, MissingFileError: 410, FileError: 422, EndolensError: 400}


def add_workspace_routes(
    app: FastAPI, limiter: RequestLimiter, open_study: Callable[[], AbstractContextManager[Study]]
) -> None:
    """Serve a study. `open_study` is entered on the first request that needs it, and exited at shutdown."""
    stack, mutex = ExitStack(), threading.Lock()
    enter_study = cache(lambda: stack.enter_context(open_study()))

    def get_study() -> Study:
        with mutex:
            return enter_study()

    app.state.get_study, app.state.limiter, app.state.formatter = get_study, limiter, StudyFormatter()
    app.router.add_event_handler("shutdown", stack.close)
    app.include_router(study_routes.router)
    app.include_router(source_routes.router)
    for error_type in (EndolensError, OSError):
        app.add_exception_handler(error_type, _handle_error)


def _handle_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, StorageError | OSError):
        cause = error.cause if isinstance(error, StorageError) else error.strerror
        outcome = "Failed" if request.method == "GET" else "Not saved"
        return JSONResponse({"detail": f'{outcome}: the server\'s storage reports "{cause}". Is its disk full?'}, 507)
    status_code = next(code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
    detail = f"{error.cause[:1].upper()}{error.cause[1:]}." if isinstance(error, FileError) else str(error)
    return JSONResponse({"detail": detail}, status_code)
