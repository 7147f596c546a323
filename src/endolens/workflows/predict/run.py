"""Running a batch: find the inputs, lock the output directory, process the jobs, and write the tables and report."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from endolens.core.errors import EndolensError
from endolens.core.files import compute_fingerprint, compute_sha256
from endolens.core.output_directory import OutputDirectory, open_output_directory
from endolens.core.parallel import map_in_order
from endolens.inference.predictor import Predictor
from endolens.media.sources import MediaKind
from endolens.reports.predictions import write_report
from endolens.results.records import InputResult
from endolens.results.tables import (
    COCO_FILENAME,
    FINDINGS_FILENAME,
    FRAMES_FILENAME,
    PROCEDURES_FILENAME,
    TRACKS_FILENAME,
    write_tables,
)
from endolens.workflows.predict.jobs import InputJob, find_jobs
from endolens.workflows.predict.journal import Journal
from endolens.workflows.predict.outputs import (
    COMMAND,
    REPORT_FILENAME,
    create_output_filter,
    list_output_files,
    start_batch,
)
from endolens.workflows.predict.processing import InputProcessor, ProgressFactory, ignore_progress
from endolens.workflows.predict.settings import BatchSettings

JobExecutor = Callable[[InputProcessor, Sequence[InputJob]], Iterator[InputResult]]


@dataclass
class BatchSummary:
    """The totals of a batch, including the inputs that an earlier start finished."""

    report: Path
    still_count: int = 0
    video_count: int = 0
    frame_count: int = 0
    """Stills and analysed video frames."""
    finding_count: int = 0
    """In stills."""
    track_count: int = 0
    blanked_frame_count: int = 0
    """Stills and video frames that were blanked as out-of-body."""
    skipped_count: int = 0
    """Inputs that an earlier start finished."""
    errors: list[str] = field(default_factory=list)
    """One line for each input that failed or was only partly decoded."""

    def count_result(self, job: InputJob, result: InputResult) -> InputResult:
        """Add `result` to the totals, and return it."""
        self.blanked_frame_count += result.blanked_frame_count
        if result.error:
            self.errors.append(f"{job.path}: {result.error}")
        elif job.kind is MediaKind.STILL:
            self.still_count += 1
            self.frame_count += 1
            self.finding_count += len(result.findings)
        else:
            self.video_count += 1
            self.frame_count += result.frames
            self.track_count += len(result.tracks)
        if result.damage:
            self.errors.append(f"{job.path}: {result.damage}; the {result.frames} frames read are in the results")
        return result


def run_locally(processor: InputProcessor, jobs: Sequence[InputJob]) -> Iterator[InputResult]:
    """Yield the result of each job. Stills run in parallel. Videos run sequentially, each on all cores."""
    stills = [job for job in jobs if job.kind is MediaKind.STILL]
    with processor.progress("Images", len(stills), "images") as advance:
        for result in map_in_order(processor, stills, processor.predictor.runtime.concurrency):
            yield result
            advance(1)
    yield from (processor(job) for job in jobs if job.kind is MediaKind.VIDEO)


def run_batch(
    predictor: Predictor,
    inputs: Sequence[Path],
    output_directory: Path,
    settings: BatchSettings,
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: ProgressFactory = ignore_progress,
    execute: JobExecutor = run_locally,
) -> BatchSummary:
    """Run `endolens predict`, and return the totals.

    Args:
        predictor: The model and its thresholds.
        inputs: Images, videos, DICOM files and directories.
        output_directory: Receives the images, the tables and the report.
        settings: What to analyse and write.
        resume: Whether to keep the finished results of an earlier run in `output_directory`.
        overwrite: Whether to replace an earlier run.
        progress: Creates a progress display.
        execute: Runs the jobs, on this machine by default.
    """
    # Validate `inputs` first, so that a mistyped path cannot clear `output_directory`.
    if inputs and not any(map(os.path.lexists, inputs)):
        raise EndolensError(f"{', '.join(map(str, inputs))}: no such file or directory")
    if not (jobs := find_jobs(inputs, output_directory, create_output_filter(inputs))):
        raise EndolensError(f"No images or videos in {', '.join(map(str, inputs))}.")
    processor = InputProcessor(predictor, output_directory, settings, progress)
    filenames = [FINDINGS_FILENAME, REPORT_FILENAME]
    filenames += [TRACKS_FILENAME, PROCEDURES_FILENAME] if any(job.kind is MediaKind.VIDEO for job in jobs) else []
    filenames += [FRAMES_FILENAME] if settings.saves_frames else []
    filenames += [COCO_FILENAME] if "coco" in (settings.save or ()) else []
    with open_output_directory(output_directory, COMMAND, resume=resume, overwrite=overwrite) as output:
        journal, pending = start_batch(output, processor, jobs, filenames, _get_resume_settings(predictor, settings))
        _run_jobs(output, journal, processor, pending, execute)
        summary = BatchSummary(output_directory / REPORT_FILENAME, skipped_count=len(jobs) - len(pending))
        # One pass over the journal fills the summary, the tables and the report.
        counted = map(summary.count_result, jobs, journal.read_results(job.source for job in jobs))
        with closing(write_tables(output_directory, filenames, counted, predictor.class_names)) as results:
            write_report(summary.report, results, predictor, settings.model_dump())
    return summary


def _run_jobs(
    output: OutputDirectory, journal: Journal, processor: InputProcessor, jobs: Sequence[InputJob], execute: JobExecutor
) -> None:
    jobs_by_source, failed_names = {job.source: job for job in jobs}, list[str]()
    for result in execute(processor, jobs):
        job = jobs_by_source[result.source]
        journal.add_result(result, "" if result.error else compute_fingerprint(job.path))
        if result.error:
            failed_names += processor.get_output_paths(job).values()
    output.manifest.load_entries()  # the checksums that cluster workers recorded
    output.remove_partial_files(failed_names)
    output.remove_unmodified(list_output_files(output.path, failed_names))


def _get_resume_settings(predictor: Predictor, settings: BatchSettings) -> dict[str, object]:
    """Return the settings that must be equal for a run to be resumed."""
    return {
        "model": compute_sha256(predictor.runtime.path),
        "threshold": [spec.threshold for spec in predictor.classes],
        "min_confidence": [spec.min_confidence for spec in predictor.classes],
        "crop": predictor.crop,
        "save": None if settings.save is None else sorted(settings.save),
        "every": settings.every,
        "persistence": settings.persistence_s,
        "redact": settings.redact,
        "smoothing": settings.smoothing,
        "verify": predictor.verifier and compute_sha256(predictor.verifier.runtime.path),
    }
