"""The base app of `serve` and `live`, and the startup and shutdown of its server."""

import mimetypes
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader

from endolens import __version__
from endolens.core.errors import EndolensError
from endolens.inference.predictor import Predictor
from endolens.results.overlay import get_class_color
from endolens.server.access_control import AccessControlMiddleware, AccessPolicy

STATIC_DIRECTORY = Path(__file__).parent / "static"
_NO_TELEMETRY = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
_DISABLED_FEATURES: Any = {"docs_url": None, "redoc_url": None, "telemetry": _NO_TELEMETRY}  # docs pages need a CDN
mimetypes.add_type("text/javascript", ".js")  # Windows' registry often says text/plain, which browsers refuse


def create_base_app(page: str, access: AccessPolicy) -> FastAPI:
    """Return an app with access control, the static files, and the template `page` at `/`."""
    app = FastAPI(title="endolens", version=__version__, openapi_url="/api/openapi.json", **_DISABLED_FEATURES)
    app.add_middleware(AccessControlMiddleware, access=access)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    template = Environment(loader=PackageLoader("endolens.server"), autoescape=True).get_template(f"{page}.html")
    app.add_route("/", lambda _: HTMLResponse(template.render()), include_in_schema=False)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_query(_: Request, error: RequestValidationError) -> JSONResponse:
        messages = (f"{detail['loc'][1]}: {detail['msg']}." for detail in error.errors())
        return JSONResponse({"detail": " ".join(messages)}, 400)

    return app


def get_health(predictor: Predictor) -> dict[str, Any]:
    """Return the keys of `/api/health` that `serve` and `live` share."""
    info, classes = predictor.info, predictor.classes
    model: dict[str, Any] = {"architecture": info.architecture, "target": info.target, "restores": info.restores}
    for key in ("threshold", "min_confidence"):
        values = {getattr(spec, key) for spec in classes}
        model[key] = values.pop() if len(values) == 1 else None
    model["classes"] = [spec.model_dump() | {"color": get_class_color(index)} for index, spec in enumerate(classes)]
    return {"status": "ok", "version": __version__, "model": model}


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Abort the connections first, so that each request cancels its work and deletes its files."""
        for listener in self.servers:
            listener.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)


@contextmanager
def run_server(app: FastAPI, access: AccessPolicy, port: int) -> Iterator[str]:
    """Serve on another thread until the block ends. Yield the URL to open. `port` 0 selects a free port."""
    is_ipv6 = ":" in access.host
    try:
        listener = socket.create_server((access.host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise EndolensError(f"Cannot listen on {access.host}:{port}: {cause}. Try another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Nagle's algorithm delays small responses by 40 ms
    # No access log: its lines would hold the token.
    config = uvicorn.Config(app, log_level="error", access_log=False, ws="none", proxy_headers=False)
    server = _Server(config)
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    host = f"[{access.host}]" if is_ipv6 else access.host
    host = socket.gethostname() if host in ("", "0.0.0.0", "[::]") else host
    try:
        yield f"http://{host}:{listener.getsockname()[1]}/{f'?token={access.token}' if access.token else ''}"
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


def install_stop_handlers() -> threading.Event:
    """Return an event that SIGINT, SIGTERM and SIGHUP set. They raise nothing, so cleanup always completes."""
    stop_event = threading.Event()
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        signal_number = getattr(signal, name, None)
        if signal_number and (
            name != "SIGHUP" or signal.getsignal(signal_number) is not signal.SIG_IGN
        ):  # nohup still works
            # From a new thread, since the interrupted one may hold the event's lock.
            signal.signal(signal_number, lambda *_: threading.Thread(target=stop_event.set).start())
    return stop_event
