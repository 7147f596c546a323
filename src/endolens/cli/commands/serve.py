from pathlib import Path
from typing import Annotated

import typer

from endolens.cli import options, server_options


def run_command(
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[INPUT]...", help="Images, videos, directories, results of predict, or decisions.csv."),
    ] = None,
    workspace: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the study here. [default: temporary, deleted on exit]")
    ] = None,
    port: server_options.Port = 8000,
    host: server_options.Host = "127.0.0.1",
    token: server_options.Token = None,
    allow_host: server_options.AllowHost = None,
    open_browser: server_options.Open = False,
    model: options.Model = "lite",
    threshold: options.Threshold = None,
    min_confidence: options.MinConfidence = None,
    device: options.Device = "auto",
    redact: options.Redact = True,
    max_upload: Annotated[int, typer.Option(metavar="MB", min=1, help="Reject larger requests.")] = 2000,
    max_requests: Annotated[int, typer.Option(metavar="N", min=1, help="The limit on concurrent requests.")] = 8,
    max_videos: Annotated[int, typer.Option(metavar="N", min=1, help="The limit on concurrent video requests.")] = 2,
) -> None:
    """Review findings in the browser, and serve the HTTP API."""
    from endolens.core.parallel import configure_process_threads
    from endolens.inference.predictor import load
    from endolens.server import AccessPolicy, RequestLimits, create_app, install_stop_handlers, run_server
    from endolens.workflows.review import open_study

    configure_process_threads()
    access = AccessPolicy.from_options(host, token, allow_host or ())
    predictor = load(model, device=device, threshold=threshold, min_confidence=min_confidence)
    limits = RequestLimits(upload_mb=max_upload, requests=max_requests, videos=max_videos)
    with open_study(predictor, workspace, redact=redact) as study:
        study.add_inputs(inputs or [])
        stop_event = install_stop_handlers()
        with run_server(create_app(predictor, access, limits, redact=redact, study=study), access, port) as url:
            server_options.announce_url(url, open_browser)
            while not stop_event.wait(0.5):  # on Windows, a wait without a timeout cannot be interrupted
                pass
