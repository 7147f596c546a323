"""The routes of `endolens live`. The page long-polls for the newest frame, so frames never queue."""

import asyncio
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any

from fastapi import FastAPI, Query, Response

from endolens.server.access_control import AccessPolicy
from endolens.server.lifecycle import create_base_app, get_health
from endolens.server.packets import encode_frame, encode_packet, find_alarms
from endolens.workflows.live.session import AnalysedFrame, LiveSession

POLL_TIMEOUT_S = 0.25
"""Without a new frame in this time, `/api/frame` returns only the status."""


def create_live_app(session: LiveSession, access: AccessPolicy) -> tuple[FastAPI, Callable[[], None]]:
    """Return the app, and a thread-safe function to call after each new result of `session`."""
    app = create_base_app("live", access)
    waiters: set[asyncio.Future[None]] = set()

    def notify_waiters() -> None:
        for future in waiters.copy():
            future.get_loop().call_soon_threadsafe(future.cancel)

    @lru_cache(maxsize=2)
    def encode_latest(
        latest: AnalysedFrame, restored: bool, threshold: float | None
    ) -> tuple[dict[str, Any], dict[str, bytes]]:
        """Encode on request only, and once for all clients."""
        result, classes = latest.result, session.predictor.copy_with_thresholds(threshold).classes
        alarms = result.alarms if threshold is None else find_alarms(result, classes)
        return encode_frame(result, alarms, float(latest.capture.pixel_aspect), restored=restored)

    @app.get("/api/health", name="health")
    async def read_health() -> dict[str, Any]:
        """The model, and the source's state, frame rate and latency."""
        body = get_health(session.predictor)
        body["model"]["restores"] = session.restore
        return body | {"live": session.get_status()}

    @app.get("/api/frame", include_in_schema=False)
    async def read_frame(
        after: int = -1, restored: bool = False, threshold: Annotated[float | None, Query(gt=0, lt=1)] = None
    ) -> Response:
        if session.latest is None or session.latest.result.frame == after:
            waiters.add(future := asyncio.get_running_loop().create_future())
            if (
                session.latest is None or session.latest.result.frame == after
            ):  # a frame may have arrived before the add
                await asyncio.wait([future], timeout=POLL_TIMEOUT_S)
            waiters.remove(future)
        if (latest := session.latest) is None or latest.result.frame == after:
            body = encode_packet({"type": "status", "live": session.get_status()})
        else:
            header, parts = encode_latest(latest, restored, threshold)
            times = {
                "delay_ms": 1000 * latest.delay_s,
                "age_ms": 1000 * (time.monotonic() - latest.capture.arrival_time_s),
            }
            body = encode_packet(header | times | {"live": session.get_status()}, parts)
        return Response(body, media_type="application/octet-stream")

    return app, notify_waiters
