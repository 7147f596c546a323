"""Options that `serve` and `live` share."""

import logging
import threading
from typing import Annotated

import typer

Host = Annotated[str, typer.Option(metavar="ADDRESS", help="The address to bind. Any but loopback needs a token.")]
Port = Annotated[int, typer.Option(metavar="P", min=0, max=65535, help="The TCP port; 0 selects a free one.")]
Token = Annotated[
    str | None,
    typer.Option(metavar="TEXT", envvar="ENDOLENS_TOKEN", help="The access token. [default: generated when needed]"),
]
AllowHost = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Also accept this Host header, such as a proxy's.")
]
Open = Annotated[bool, typer.Option("--open", help="Open the page in the default browser.")]


def announce_url(url: str, open_browser: bool) -> None:
    """Print the server's `url` and, with `open_browser`, open it."""
    print(f"Open {url}", flush=True)
    logging.getLogger(__name__).info("Press Ctrl-C to stop.")
    if open_browser:
        import webbrowser

        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
