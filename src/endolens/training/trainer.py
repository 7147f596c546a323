"""One training run, from a job to a model file."""

import copy
import errno
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from endolens.core.errors import EndolensError
from endolens.core.files import open_csv_writer, write_text
from endolens.core.output_directory import OutputDirectory, open_output_directory
from endolens.core.progress import track_progress
from endolens.datasets.folder import PathOpener
from endolens.datasets.samples import Sample
from endolens.modelfile.info import ModelInfo
from endolens.models.storage import load_network, save_network
from endolens.training.checkpoint import Checkpoint, TrainingState, check_identity, load_checkpoint, save_checkpoint
from endolens.training.config.job import TrainingJob
from endolens.training.config.loading import to_toml
from endolens.training.data.batches import BatchLoader
from endolens.training.data.frame_cache import FrameCache
from endolens.training.data.splits import TrainingData, load_training_data, split_training_data
from endolens.training.data.teacher_cache import TeacherCache
from endolens.training.data.tensor_cache import CacheLocation
from endolens.training.devices import create_fabric, get_max_cache_bytes, is_main_process
from endolens.training.learner import Learner
from endolens.training.loop import TrainingLoop, Validator
from endolens.training.losses.objective import get_target_width
from endolens.training.reporting import figures, provenance
from endolens.training.reporting.event_log import open_event_log
from endolens.training.reporting.monitor import Monitor
from endolens.training.run_directory import RunDirectory
from endolens.training.schedule import compute_step_count, should_compile
from endolens.training.setup import create_training_setup, load_encoder_weights
from endolens.training.validation import validate_network

logger = logging.getLogger(__name__)


class Trainer:
    """Runs one `TrainingJob`. With DDP, each process has a `Trainer`, and only the main process writes files."""

    def __init__(self, job: TrainingJob, data: TrainingData | None = None, opener: PathOpener | None = None) -> None:
        """`data` replaces the datasets of `job`, as for one fold of a cross-validation.

        `opener` is that of `open_datasets`.
        """
        self.opener = opener
        self.job, self.data, self.directory = job, data, RunDirectory(job.output)
        self.fabric = create_fabric(job.device, job.devices, job.nodes)

    def fit(self) -> ModelInfo | None:
        """Train, and return the metadata of the model file, or None in every process but the main one."""
        job, start_time = self.job, time.monotonic()
        lock = open_output_directory(job.output, "train", resume=job.resume, overwrite=job.overwrite)
        try:
            with lock if is_main_process(self.fabric) else nullcontext() as output:
                learner_state = self._prepare_run(output)
                if self.state.progress >= 1 and self.directory.has_results:
                    return load_network(self.directory.model)[1] if output else None
                self.fabric.launch()  # after validating the job, so that an error is reported once
                self._run_loop(output, learner_state, start_time)
                return self._write_results() if output else None
        except torch.OutOfMemoryError as error:
            raise EndolensError("Out of GPU memory. Lower --batch-size, or --set machine.cache=stream.") from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise EndolensError(
                f"Cannot write to {job.output}: {error.strerror}. The last checkpoint, if one was saved, is intact. "
                "Free some disk space, then repeat the command with --resume."
            ) from error

    def _prepare_run(self, output: OutputDirectory | None) -> dict[str, Any]:
        """Load and validate the networks and the datasets. Return the learner's state if the run resumes."""
        job, path = self.job, self.directory.checkpoint
        checkpoint = load_checkpoint(path) if job.resume and path.exists() else Checkpoint({}, TrainingState(), {})
        self.setup, self.state = create_training_setup(job, checkpoint.identity), checkpoint.state
        self.recipe = self.setup.recipe
        if output:
            self.directory.check_output(output)
        if not checkpoint.identity:
            load_encoder_weights(job, self.setup.network)
        data = self.data or load_training_data(job, self.recipe, self.opener)
        self.splits = split_training_data(data, job, self.recipe)
        self.batch_size = self.recipe.schedule.batch_size
        if self.fabric.device.type == "cpu":
            self.batch_size = min(self.batch_size, self.recipe.schedule.cpu_batch_limit)
        self.global_batch_size = self.batch_size * job.devices * job.nodes
        self.identity = provenance.create_identity(job, self.setup, self.splits, self.global_batch_size)
        check_identity(checkpoint.identity, self.identity)
        self.initial_info = provenance.create_initial_info(job, self.setup, self.splits)
        self.best_network = copy.deepcopy(self.setup.network).eval()
        return checkpoint.learner

    def _run_loop(self, output: OutputDirectory | None, learner_state: dict[str, Any], start_time: float) -> None:
        fabric, recipe, splits, teacher = self.fabric, self.recipe, self.splits, self.setup.teacher
        if fabric.broadcast(self.state.step) != self.state.step:
            raise EndolensError(f"To resume, every machine must see the same {self.directory.checkpoint}.")
        self.directory.path.mkdir(parents=True, exist_ok=True)
        if output:
            self._log_summary()
        frames = self._cache_frames(splits.train, recipe.data.cache_size)
        validate = self._create_validator(frames) if output else None
        step_count = compute_step_count(recipe, len(frames), self.global_batch_size)
        compiled = should_compile(recipe, step_count, fabric.device)
        learner = Learner(fabric, self.setup.network, teacher, recipe, compiled=compiled)
        if learner_state:
            learner.load_state_dict(learner_state)
            learner_state.clear()  # frees its copy of the weights
        teacher_cache = None
        if teacher and recipe.loss.cache_teacher:
            target_width = get_target_width(self.setup.network, teacher, recipe.loss)
            teacher_cache = TeacherCache(teacher, frames, target_width, learner.precision)
        loader = BatchLoader(
            frames, splits.weights, recipe, self.batch_size, fabric.global_rank, fabric.world_size, teacher_cache
        )
        fabric.barrier()
        with self._open_run(output) if output else nullcontext() as monitor:
            loop = TrainingLoop(learner, self.state, step_count, start_time)
            loop.run_steps(loader, validate, monitor, lambda: self._save_progress(learner))
        fabric.barrier()

    def _create_validator(self, training_frames: FrameCache) -> Validator | None:
        """Cache the validation frames, if any, and warn of each class that a split lacks."""
        samples, class_names = self.splits.validation, self.initial_info.class_names
        frames = self._cache_frames(samples, self.recipe.data.size) if samples else None
        for split_name, cache in (("training", training_frames), ("validation", frames)):
            for index, name in enumerate(self.job.class_names):
                if cache and not cache.truth_fractions[:, index].any():
                    logger.warning("Warning: no %s frame has a mask of the class %r.", split_name, name)
        return partial(validate_network, frames=frames, recipe=self.recipe, class_names=class_names) if frames else None

    @contextmanager
    def _open_run(self, output: OutputDirectory) -> Iterator[Monitor]:
        self.directory.prepare_output(output)
        write_text(self.directory.recipe, to_toml(self.recipe))
        self.splits.write_csv(self.directory.split)
        with (
            self.directory.record_event_file(output) as event_path,
            open_event_log(event_path, self.state.step + 1) as events,
            track_progress("Training", None) as advance,
        ):
            yield Monitor(events, advance, self.global_batch_size)

    def _log_summary(self) -> None:
        splits, names = self.splits, ", ".join(map(repr, self.initial_info.class_names))
        for note in splits.notes:
            logger.info(note)
        for warning in (*splits.warnings, *provenance.list_inherited_leak_warnings(self.setup, splits)):
            logger.warning("Warning: %s", warning)
        architecture, init = self.setup.architecture, self.job.init
        origin = f" (from {init})" if init and str(init) != architecture else ""
        logger.info(
            f"Training {architecture}{origin} to find {names} for "
            f"{self.recipe.schedule.length}: {len(splits.train)} frames, {len(splits.validation)} more for validation, "
            f"{self.global_batch_size} a step on {self.fabric.device.type}"
        )
        if self.state.step:
            logger.info(f"Resuming after step {self.state.step}, at {self.state.progress:.0%} of the schedule")

    def _cache_frames(self, samples: Sequence[Sample], size: int, *, redact: bool = False) -> FrameCache:
        max_bytes = get_max_cache_bytes(self.recipe.machine.cache, self.fabric.device, self.job.devices)
        location = CacheLocation(self.fabric.device, max_bytes, self.directory.path)
        return FrameCache(samples, size, location, self.job.class_count, crop=self.recipe.data.crop, redact=redact)

    def _save_progress(self, learner: Learner) -> None:
        """The checkpoint is written first, so that a run with a model file can always be resumed."""
        save_checkpoint(self.directory.checkpoint, Checkpoint(self.identity, self.state, learner.state_dict()))
        if self.state.best_validation and self.state.progress < 1:
            self._write_model()

    def _write_model(self) -> ModelInfo:
        info = provenance.update_info(
            self.initial_info, self.state, self.global_batch_size, len(self.splits.validation)
        )
        self.best_network.load_state_dict(self.state.best_weights)
        save_network(self.directory.model, self.best_network, info)
        return info

    def _write_results(self) -> ModelInfo:
        info, validations = self._write_model(), self.state.validations
        with open_csv_writer(self.directory.history, list(validations[0])) as write_row:
            for result in validations:
                write_row([result[key] for key in validations[0]])
        figures.draw_curves(self.directory.curves, self.state)
        samples = figures.select_samples(self.splits.validation or self.splits.train)
        frames = self._cache_frames(samples, self.recipe.data.size, redact=self.job.redact)
        figures.draw_samples(
            self.directory.samples, self.best_network.to(self.fabric.device), info, frames, self.recipe
        )
        return info
