"""Applying the output-directory policy to a batch: which earlier results are valid, and which are deleted."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from endolens.core.errors import UsageError
from endolens.core.manifest import Manifest
from endolens.core.output_directory import OutputDirectory
from endolens.media.sources import MediaKind
from endolens.results.tables import FINDINGS_FILENAME
from endolens.workflows.predict import version_1
from endolens.workflows.predict.checkpoint import VideoCheckpoint, remove_checkpoints
from endolens.workflows.predict.input_identity import hash_location, require_same_inputs
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.journal import JOURNAL_FILENAME, BatchPlan, Journal
from endolens.workflows.predict.processing import InputProcessor

COMMAND = "predict"
REPORT_FILENAME = "report.html"
_VIDEO_FILE_PATTERNS = ("[0-9]" * 6 + "*.png", "[0-9]*.mp4", "[0-9]*.jpg")


def create_output_filter(inputs: Sequence[Path]) -> Callable[[Path], bool]:
    """Return a predicate: whether a file below one of `inputs` is the output of a batch below that input."""

    @cache
    def load_output_names(directory: Path) -> set[str]:
        (manifest := Manifest(directory, COMMAND)).load_entries()
        return Journal(directory).outputs | manifest.names

    @cache
    def find_output_roots(directory: Path) -> list[Path]:
        roots = [] if directory in inputs or directory == directory.parent else find_output_roots(directory.parent)
        return [*roots, directory] if load_output_names(directory) else roots

    return lambda path: any(
        candidate.relative_to(root).as_posix() in load_output_names(root)
        for root in find_output_roots(path.parent)
        for candidate in (path, path.parent)
    )


def list_output_files(output_directory: Path, names: Iterable[str]) -> Iterator[str]:
    """Yield `names`, with each of a video's directories replaced by the frames or clips in it."""
    for name in names:
        if (path := output_directory / name).is_dir():
            yield from (f"{name}/{file.name}" for pattern in _VIDEO_FILE_PATTERNS for file in path.glob(pattern))
        else:
            yield name


def start_batch(
    output: OutputDirectory,
    processor: InputProcessor,
    jobs: Sequence[InputJob],
    shared_names: list[str],
    settings: dict[str, Any],
) -> tuple[Journal, list[InputJob]]:
    """Check the directory, start the journal and delete stale results. Return the journal and the jobs to run.

    `shared_names` are the tables and the report, which every start rewrites.
    """
    journal = Journal(output.path)
    names = {job.source: list(processor.get_output_paths(job).values()) for job in jobs}
    planned_names = [*shared_names, *(name for job in jobs for name in names[job.source])]
    locations = {job.source: hash_location(job.path) for job in jobs}
    _check_earlier_run(output, journal, planned_names)
    finished_sources, report_id = set(), ""
    if output.resume and journal.plan:
        _require_same_settings(output.path, journal.plan.settings, settings)
        require_same_inputs(journal, jobs, locations)
        finished_sources = {job.source for job in jobs if _is_finished(job, processor, journal)}
        report_id = journal.plan.version_1_report_id
        if journal.plan.is_version_1:
            report_id = version_1.read_report_id(output.path / REPORT_FILENAME)
    kept_names = {*shared_names, *(name for source in finished_sources for name in names[source])}
    pending = [job for job in jobs if job.source not in finished_sources]
    checkpoints = _load_checkpoints(processor, pending) if output.resume and journal.plan else {}
    valid_names = kept_names.union(*(names[source] for source in checkpoints))
    stale_names = [name for name in output.list_files() if valid_names.isdisjoint([name, name.rpartition("/")[0]])]
    new_names = [name for name in planned_names if name not in kept_names]
    affected_names = [*shared_names, *stale_names, *list_output_files(output.path, new_names)]
    output.check_files(affected_names, (job.path for job in jobs))

    # The journal stops listing a result as finished before its files are deleted, in case of a kill in between.
    output.manifest.save_entries()
    remove_checkpoints(output.path, kept=checkpoints.values())
    if output.overwrite:
        journal.path.unlink(missing_ok=True)
        journal = Journal(output.path)
    invalidated = [source for source in journal.finished if source not in finished_sources]
    plan = BatchPlan(
        settings=settings,
        outputs=planned_names,
        locations=locations,
        invalidated=invalidated,
        target=processor.predictor.info.target,
        version_1_report_id=report_id,
    )
    journal.add_plan(plan)
    output.remove_stale_files(affected_names, stale_names)
    return journal, pending


def _load_checkpoints(processor: InputProcessor, jobs: Iterable[InputJob]) -> dict[str, VideoCheckpoint]:
    """Return, by source, the checkpoint of each half-done video that can be continued."""
    checkpoints = {job.source: processor.create_checkpoint(job) for job in jobs if job.kind is MediaKind.VIDEO}
    return {source: checkpoint for source, checkpoint in checkpoints.items() if checkpoint.load_state()}


def _check_earlier_run(output: OutputDirectory, journal: Journal, planned_names: list[str]) -> None:
    """Refuse an earlier run that the options do not cover, and adopt its files if it recorded no checksums."""
    if journal.plan is None and not (output.path / FINDINGS_FILENAME).exists():
        return
    if journal.plan is None and not output.overwrite:
        raise UsageError(
            f"{output.path} holds an earlier run without its {JOURNAL_FILENAME}, so it cannot be resumed. "
            "Add --overwrite, or choose another output directory."
        )
    if not (output.resume or output.overwrite):
        raise output.make_earlier_run_error()
    if not output.has_manifest:
        if journal.plan and journal.plan.is_version_1:
            version_1.require_unedited_tables(journal)
        output.adopt_files(list_output_files(output.path, journal.outputs or planned_names))


def _require_same_settings(output_directory: Path, earlier: dict[str, Any], settings: dict[str, Any]) -> None:
    earlier = {"verify": None} | earlier  # absent from a version 1 journal
    if changed := [name for name in settings if settings[name] != earlier.get(name, settings[name])]:
        hint = " It was not redacted, so resuming it needs --no-redact." * ("redact" in changed and settings["redact"])
        raise UsageError(
            f"The run in {output_directory} had other settings ({', '.join(changed)}).{hint} "
            "Use the same ones, or --overwrite."
        )


def _is_finished(job: InputJob, processor: InputProcessor, journal: Journal) -> bool:
    if (finished := journal.finished.get(job.source)) is None:
        return False
    outputs = processor.get_output_paths(job)
    optional_choices = ("coco", "clips") if job.kind is MediaKind.VIDEO else ()  # a video may have no track
    expected = [name for choice, name in outputs.items() if choice not in optional_choices]
    is_unchanged = (finished.file_signature, finished.files) == (job.read_file_signature(), outputs)
    return is_unchanged and all((processor.output_directory / name).exists() for name in expected)
