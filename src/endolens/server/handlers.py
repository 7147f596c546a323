"""The jobs behind the routes of `serve`. Each runs in a worker thread and returns the rest of the response body."""

import base64
import io
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_json

from endolens.core.errors import FileError, UsageError
from endolens.inference.predictor import Predictor
from endolens.media.directories import walk_files
from endolens.media.images import encode_image
from endolens.media.sources import MediaKind, detect_media_kind
from endolens.results.mask_file import encode_mask
from endolens.results.records import FINDING_COLUMNS, FindingRecord, InputResult, list_finding_records
from endolens.results.result import Result
from endolens.server.options import PredictOptions, QueryOptions, ResultsOptions
from endolens.server.request_limiter import RequestContext
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.processing import InputProcessor, ProgressFactory
from endolens.workflows.predict.run import run_batch, run_locally
from endolens.workflows.predict.settings import parse_save_choices

_ENCODERS: dict[str, Callable[[Any], bytes]] = {
    "mask": encode_mask,
    "overlay": lambda result: encode_image(result.overlay, ".jpeg"),
    "restored": lambda result: encode_image(result.restored, ".png"),
}


def handle_predict(context: RequestContext, predictor: Predictor, options: PredictOptions) -> bytes:
    """Return the findings of one upload as JSON."""
    (source,) = context.uploads.values()
    if _detect_video(context):
        if options.include:
            raise UsageError("`include` is for stills. POST a video to /api/results for its masks and overlays.")
        record = _analyse_video(context, predictor, options)
        findings = _format_findings(source, record.findings)
        return to_json({"source": source, "kind": "video", "findings": findings} | _summarise_video(record))
    if "restored" in options.include and not predictor.info.restores:
        raise UsageError("This model outputs masks only. Remove `restored` from `include`.")
    with _analyse_still(context, predictor, restore="restored" in options.include) as result:
        findings = _format_findings(source, list_finding_records(result))
        if "outlines" in options.include:
            for entry, finding in zip(findings, result.findings, strict=True):
                entry["outlines"] = [outline.tolist() for outline in finding.outlines]
        body = {"source": source, "kind": "still", "findings": findings, "blanked_frame_count": int(result.is_blanked)}
        body |= {"width": result.buffer.width, "height": result.buffer.height, "field": result.field._asdict()}
        for name, encode in _ENCODERS.items():
            if name in options.include:
                body[name] = base64.b64encode(encode(result))
        return to_json(body)


def handle_results(context: RequestContext, predictor: Predictor, options: ResultsOptions) -> bytes:
    """Send the directory that `endolens predict` writes for the uploads, as a ZIP file."""
    _detect_video(context)
    settings = options.to_batch_settings(parse_save_choices(options.save), predictor.redact)
    inputs, output_directory = list(context.uploads), context.directory / ".results"  # no upload starts with a dot
    errors = []

    def run_jobs(processor: InputProcessor, jobs: Sequence[InputJob]) -> Iterator[InputResult]:
        for record in run_locally(processor, jobs):
            errors.append(error := context.strip_directory(record.error))
            yield record.model_copy(update={"error": error})

    run_batch(predictor, inputs, output_directory, settings, progress=_make_cancel_hook(context), execute=run_jobs)
    if all(errors):
        raise FileError(inputs[0], errors[0])
    with io.BufferedWriter(_ResponseWriter(context), 2**20) as stream:
        write_archive(stream, output_directory)
    return b""


def write_archive(stream: IO[bytes], directory: Path) -> None:
    """Write the files of `directory` to `stream` as a ZIP file."""
    with zipfile.ZipFile(stream, "w") as archive:
        for path in walk_files(directory):
            archive.write(path, path.relative_to(directory))


def _detect_video(context: RequestContext) -> bool:
    """Return whether any upload is a video, by content as DICOM requires, and if so reserve a video slot."""
    if has_video := any(detect_media_kind(path) is MediaKind.VIDEO for path in context.uploads):
        context.reserve_video_slot()
    return has_video


@contextmanager
def _analyse_still(context: RequestContext, predictor: Predictor, *, restore: bool) -> Iterator[Result]:
    """Hold a core slot until the block ends, so that at most one image per core is in memory."""
    with context.limiter.core_slots:
        context.raise_if_cancelled()
        yield predictor(next(iter(context.uploads)), restore=restore, alone=context.limiter.active_count == 1)


def _analyse_video(context: RequestContext, predictor: Predictor, options: QueryOptions) -> InputResult:
    ((path, name),) = context.uploads.items()
    settings = options.to_batch_settings((), predictor.redact)
    processor = InputProcessor(predictor, context.directory, settings, _make_cancel_hook(context))
    record = processor(InputJob(path, MediaKind.VIDEO, name))
    if record.error:
        raise FileError(path, record.error)
    return record


def _make_cancel_hook(context: RequestContext) -> ProgressFactory:
    """Return a progress factory whose callback, which a batch calls after each frame, checks for cancellation."""
    return lambda *_: nullcontext(lambda _: context.raise_if_cancelled())


def _format_findings(source: str, records: Iterable[FindingRecord]) -> list[dict[str, object]]:
    return [dict(zip(FINDING_COLUMNS, (source, *record), strict=True)) for record in records]


def _summarise_video(record: InputResult) -> dict[str, Any]:
    intervals = record.poor_stretches
    return {
        "frames": record.frames,
        "blanked_frame_count": record.blanked_frame_count,
        "duration_s": record.duration_s,
        "tracks": [track.to_row() for track in record.tracks],
        "poor_stretches": [{"start_s": start_s, "end_s": end_s, "cause": cause} for start_s, end_s, cause in intervals],
        "damage": record.damage or None,
    }


class _ResponseWriter(io.RawIOBase):
    def __init__(self, context: RequestContext) -> None:
        self._context = context

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._context.send_chunk(bytes(data))
        return len(data)
