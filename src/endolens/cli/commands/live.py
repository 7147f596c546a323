import logging
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options, server_options
from endolens.cli.batch_summary import describe_blanked_frames

logger = logging.getLogger(__name__)
SOURCE_HELP = "A camera index or device, a stream URL (rtsp://, http:// and others), or a video file."


def run_command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", envvar="ENDOLENS_SOURCE", help=SOURCE_HELP)],
    record: Annotated[Path | None, typer.Option(metavar="FILE.mp4", help="Record the outlined video.")] = None,
    overwrite: options.Overwrite = False,
    loop: Annotated[bool, typer.Option("--loop", help="Play a file again when it ends.")] = False,
    wait: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="The timeout for the first frame.")] = 10,
    size: Annotated[str, typer.Option(metavar="WxH", help="The resolution to request from a camera.")] = "1920x1080",
    restore: Annotated[bool, typer.Option(help="Also restore each frame. --no-restore lowers the latency.")] = True,
    redact: options.Redact = True,
    model: options.Model = "lite",
    threshold: options.Threshold = None,
    min_confidence: options.MinConfidence = None,
    persistence: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="The minimum age of a track.")] = 0.1,
    smoothing: options.Smoothing = True,
    device: options.Device = "auto",
    port: server_options.Port = 8001,
    host: server_options.Host = "127.0.0.1",
    token: server_options.Token = None,
    allow_host: server_options.AllowHost = None,
    open_browser: server_options.Open = False,
) -> None:
    """Outline polyps in a camera's or a stream's newest frame, and show it in the browser."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # OpenCV warns at each retry of a disconnected camera
    from endolens.core.errors import UsageError
    from endolens.core.parallel import configure_process_threads
    from endolens.inference.predictor import load
    from endolens.media.video.capture import open_source
    from endolens.server import AccessPolicy, create_live_app, install_stop_handlers, run_server
    from endolens.workflows.live import FrameReader, LiveRecorder, LiveSession

    if not (match := re.fullmatch(r"(\d+)x(\d+)", size)):
        raise UsageError(f"--size must be WIDTHxHEIGHT, such as 1280x720, got {size!r}.")
    configure_process_threads()
    access = AccessPolicy.from_options(host, token, allow_host or ())
    capture_source = open_source(source, (int(match[1]), int(match[2])))
    recorder = LiveRecorder(record, overwrite=overwrite, source=source) if record else None
    predictor = load(model, device=device, threshold=threshold, min_confidence=min_confidence)
    reader = FrameReader(capture_source, install_stop_handlers(), connect_timeout_s=wait, loop=loop)
    session = LiveSession(
        predictor, reader, recorder, restore=restore, redact=redact, persistence_s=persistence, smoothing=smoothing
    )
    app, on_result = create_live_app(session, access)
    with run_server(app, access, port) as url:
        server_options.announce_url(url, open_browser)
        session.run(on_result)
    logger.info(
        f"Analysed {session.frame_count} of {reader.frame_count} frames. Tracked findings: {session.track_count}."
    )
    if session.blanked_frame_count:
        logger.info(describe_blanked_frames(session.blanked_frame_count))
    if recorder:
        logger.info(f"Recorded {recorder.path}" if recorder.frame_count else "No frame was received or recorded.")
