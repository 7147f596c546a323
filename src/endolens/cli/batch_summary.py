"""The closing output of `predict` and `demo`."""

import sys
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from endolens.workflows.predict.run import BatchSummary


def print_batch_summary(summary: "BatchSummary") -> None:
    """Print the errors and the totals. Exit with status 1 if any input failed."""
    for error in summary.errors:
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in error), file=sys.stderr)
    if summary.skipped_count:
        print(f"{_format_count(summary.skipped_count, 'input')} already done.")
    if summary.still_count:
        print(f"{_format_count(summary.still_count, 'image')}, {_format_count(summary.finding_count, 'finding')}.")
    if summary.video_count:
        print(
            f"{_format_count(summary.video_count, 'video')}, {_format_count(summary.track_count, 'tracked finding')}."
        )
    if summary.blanked_frame_count:
        print(describe_blanked_frames(summary.blanked_frame_count))
    print(f"Report: {summary.report}")
    if summary.errors:
        raise typer.Exit(1)


def describe_blanked_frames(frame_count: int) -> str:
    """Return the message that reports `frame_count` blanked frames."""
    return (
        f"{_format_count(frame_count, 'frame')} blanked as out-of-body, with no findings. --no-redact turns that off."
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
