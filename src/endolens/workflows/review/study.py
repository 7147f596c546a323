"""A workspace that is open for review: its inputs, and the threads that analyse them."""

import logging
import os
import queue
import secrets
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.core.files import compute_fingerprint, write_atomically
from endolens.core.names import make_unique_name
from endolens.core.output_directory import LOCK_FILE, UPLOAD_DIRECTORY, lock_output
from endolens.inference.predictor import Predictor
from endolens.media.sources import MediaKind, detect_media_kind
from endolens.workflows.predict.jobs import InputJob, find_jobs
from endolens.workflows.predict.outputs import create_output_filter
from endolens.workflows.review.analysis import AnalysisInterrupted, FrameWriter, analyse_source
from endolens.workflows.review.decisions import DecisionImporter
from endolens.workflows.review.images import FrameImages
from endolens.workflows.review.importing import import_batch, is_batch_directory, outline_source
from endolens.workflows.review.temporary_directories import TemporaryDirectories
from endolens.workspace.annotations import Author, log_change
from endolens.workspace.source_files import (
    MissingFileError,
    find_recorded_path,
    format_paths,
    is_source_file,
    locate_file,
    record_path,
    search_files,
)
from endolens.workspace.store import SourceRecord, SourceStatus, StorageError, Workspace, is_workspace

RETRY_INTERVAL_S = 5.0
_logger = logging.getLogger(__name__)


@contextmanager
def open_study(predictor: Predictor, directory: Path | None = None, *, redact: bool = True) -> Iterator["Study"]:
    """Lock the workspace in `directory`, creating it if needed, and analyse its inputs until the block ends.

    Without `directory`, the workspace is temporary. With `redact`, every image that the study renders is redacted.
    """
    with ExitStack() as stack:
        temporary_directories = TemporaryDirectories()
        stack.callback(temporary_directories.close)
        if directory is None:
            path = stack.enter_context(temporary_directories.acquire())
        elif (path := directory).exists() and not path.is_dir():
            raise UsageError(f"{path} is a file. Give a directory to --workspace.")
        else:
            stack.enter_context(lock_output(path, path / LOCK_FILE))
        workspace = stack.enter_context(Workspace(path, predictor.class_names))
        study = Study(workspace, predictor.copy_with_redaction(redact), temporary_directories, directory is None)
        stack.callback(study.close)
        yield study


class Study:
    """Created by `open_study`. Thread-safe."""

    def __init__(
        self, workspace: Workspace, predictor: Predictor, directories: TemporaryDirectories, is_temporary: bool
    ) -> None:
        self.workspace, self.predictor, self.is_temporary = workspace, predictor, is_temporary
        self.temporary_directories, self.images = directories, FrameImages(workspace, predictor)
        self._decision_importer = DecisionImporter(workspace)
        self.error = ""
        """Why the analysis is paused."""
        if workspace.get_setting("id") is None:
            workspace.set_setting("id", str(uuid.uuid4()))
        # Each kind has its own thread, so that a dropped image does not wait for an hour of video.
        self._queues, self._stop_event = {kind: queue.Queue[int | None]() for kind in MediaKind}, threading.Event()
        self.relocate_sources(workspace.list_sources(include_removed=True))
        self._workers = [threading.Thread(target=self._analyse_queue, args=(each,)) for each in self._queues.values()]
        for worker in self._workers:
            worker.start()

    def close(self) -> None:
        """Stop the analysis. The next start repeats that of an unfinished file."""
        self._stop_event.set()
        for pending, worker in zip(self._queues.values(), self._workers, strict=True):
            pending.put(None)
            worker.join()
        self.images.close()
        self._decision_importer.close()

    def wait_until_idle(self) -> None:
        """Block until no source is waiting for its analysis."""
        for pending in self._queues.values():
            pending.join()

    def _queue_source(self, source_id: int) -> None:
        if not (source := self.workspace.get_source(source_id)).is_finished:
            self._queues[source.kind].put(source_id)

    def add_inputs(self, inputs: Sequence[Path]) -> None:
        """Add files, directories, output directories of `predict` and decisions.csv files. Files are read in place."""
        if absent := [path for path in inputs if not os.path.lexists(path)]:
            raise EndolensError(f"{', '.join(map(str, absent))}: no such file or directory")
        for path in filter(is_workspace, inputs):
            if path.resolve() != self.workspace.directory:
                raise UsageError(f"{path} is a workspace. Open it with `endolens serve --workspace {path}`.")
        tables = [path for path in inputs if path.suffix.lower() == ".csv" and path.is_file()]
        batches = list(filter(is_batch_directory, inputs))
        media = [path for path in inputs if path not in tables and path not in batches]
        jobs = find_jobs(media, self.workspace.directory / UPLOAD_DIRECTORY, create_output_filter(media))
        if media and not jobs:
            raise EndolensError(f"No images or videos in {', '.join(map(str, media))}.")
        imported = [source for directory in batches for source in import_batch(self.workspace, directory)]
        self._add_jobs(jobs)
        imported = [self.workspace.get_source(source.id) for source in imported]
        roots = [directory.resolve().parent for directory in batches]
        if missing_count := self.relocate_sources(
            [source for source in imported if source.is_missing], [*roots, Path.cwd()]
        ):
            _logger.warning("%d imported files were not found. Give their directory as another INPUT.", missing_count)
        for path in tables:
            self._decision_importer.import_file(path)

    def add_uploads(self, names: Mapping[Path, str]) -> list[int]:
        """Copy files into the workspace, each under its value in `names`, and return their source ids."""
        sources, jobs, known_ids = self.workspace.list_sources(), [], dict[Path, int]()
        for path, name in names.items():
            matches = (each for each in sources if each.name == name and is_source_file(each, path))
            if known := next((each for each in matches if find_recorded_path(self.workspace, each)), None):
                known_ids[path] = known.id
                continue
            target = self.workspace.directory / UPLOAD_DIRECTORY / secrets.token_hex(8) / path.name
            with write_atomically(target, durable=True) as partial:
                shutil.move(path, partial)
            jobs.append(InputJob(target, detect_media_kind(target) or MediaKind.STILL, name))
        new_ids = iter(self._add_jobs(jobs))
        return [known_ids.get(path) or next(new_ids) for path in names]

    def _add_jobs(self, jobs: Sequence[InputJob]) -> list[int]:
        """Return the source of each job: the one at its path, one that has lost that file, or a new one."""
        workspace, ids, lost = self.workspace, [], defaultdict[int, dict[int, SourceRecord]](dict)
        with workspace.transaction():
            sources = workspace.list_sources(include_removed=True)
            by_path = {source.paths[-1]: source for source in sources if source.paths}
            placeholders = {source.name: source.id for source in sources if not (source.paths or source.size)}
            names = {source.name for source in sources} - placeholders.keys()
            for source in sources:
                if source.is_missing:
                    lost[source.size][source.id] = source
            for job in jobs:
                paths, size = format_paths(workspace, job.path), (job.read_file_signature() or [0])[0]
                name, fingerprint = job.source.encode(errors="replace").decode(), compute_fingerprint(job.path)
                moved = [each for each in lost[size].values() if each.fingerprint in ("", fingerprint)]
                candidates = [by_path.get(paths[-1]), *(each for each in moved if each.name == name), *moved]
                if known := next((each for each in candidates if each and is_source_file(each, job.path)), None):
                    record_path(workspace, known, job.path)
                    lost[size].pop(known.id, None)
                    ids.append(known.id)
                    continue
                names.add(name := make_unique_name(name, names))
                source = SourceRecord(name=name, kind=job.kind, paths=paths, size=size, fingerprint=fingerprint)
                if name in placeholders:  # an input that an imported batch did not finish
                    ids.append(workspace.update_source(placeholders[name], **source.model_dump(exclude={"id"})).id)
                else:
                    ids.append(workspace.add_source(source).id)
        for source_id in ids:
            self._queue_source(source_id)
        return ids

    def relocate_sources(self, sources: Sequence[SourceRecord], roots: Sequence[Path] = ()) -> int:
        """Search for the moved files of `sources`, and queue the unfinished ones. Return how many are missing."""
        sources = [source for source in sources if source.paths or source.size]
        paths = {source.id: find_recorded_path(self.workspace, source) for source in sources}
        paths |= search_files(self.workspace, [source for source in sources if not paths[source.id]], roots)
        with self.workspace.transaction():
            for source in sources:
                record_path(self.workspace, source, paths[source.id])
        for source in sources:
            if paths[source.id]:
                self._queue_source(source.id)
        return sum(path is None for path in paths.values())

    def set_removed(self, source_id: int, reader: str, *, is_removed: bool) -> None:
        """Remove or restore a source. Its file, predictions and annotations are kept."""
        with self.workspace.transaction():
            if self.workspace.get_source(source_id).is_removed != is_removed:
                self.workspace.update_source(source_id, is_removed=is_removed)
                action = "remove" if is_removed else "restore"
                log_change(self.workspace, Author(reader, reader), source_id, action, f"{action}d the file")
        self._queue_source(source_id)

    def retry_source(self, source: SourceRecord) -> None:
        """Search for the file of `source` if it is missing, and analyse it again if that failed."""
        if source.status is SourceStatus.FAILED and source.paths:
            source = self.workspace.update_source(source.id, status=SourceStatus.QUEUED, message="")
        self.relocate_sources([source])

    def _analyse_queue(self, pending: queue.Queue[int | None]) -> None:
        while (source_id := pending.get()) is not None and not self._stop_event.is_set():
            try:
                self._analyse_source(self.workspace.get_source(source_id))
                self._decision_importer.import_deferred_rows(source_id)
                self.error = ""
            except (StorageError, AnalysisInterrupted) as error:
                if isinstance(cause := error if isinstance(error, StorageError) else error.__cause__, StorageError):
                    self.error = f"The analysis is paused: the workspace cannot be written ({cause.cause})."
                    pending.put(source_id)
                    self._stop_event.wait(RETRY_INTERVAL_S)
            finally:
                pending.task_done()

    def _analyse_source(self, source: SourceRecord) -> None:
        if source.is_finished or source.is_removed or source.status is SourceStatus.FAILED:
            return
        writer = FrameWriter(self.workspace, source, self._stop_event)
        try:
            path = locate_file(self.workspace, source)
            if source.status is SourceStatus.OUTLINING:
                outline_source(writer, path, self.predictor)
            else:
                with self.temporary_directories.acquire() as scratch_directory:
                    analyse_source(writer, path, self.predictor, scratch_directory)
        except MissingFileError:
            pass  # it is queued again when it is found
        except StorageError:
            raise
        except Exception as error:  # decoders raise many exception types on damaged files
            message = error.cause if isinstance(error, FileError) else f"it cannot be processed ({error!r})"
            # Annotations may refer to imported tracks, so these are never analysed again.
            status = SourceStatus.PARTIAL if source.is_editable else SourceStatus.FAILED
            self.workspace.update_source(source.id, status=status, message=message)
