"""Running a batch on a Ray cluster. Every node must mount the inputs and the output directory at the same paths."""

import hashlib
import logging
import os
import pickle
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from endolens.core.errors import EndolensError, FileError, UsageError
from endolens.core.files import install_write_hook
from endolens.core.output_directory import OutputDirectory
from endolens.core.parallel import configure_process_threads
from endolens.inference.predictor import load
from endolens.media.sources import MediaKind
from endolens.modelfile.info import ClassSpec
from endolens.modelfile.locate import BUNDLED_DIRECTORY
from endolens.results.records import InputResult
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.outputs import COMMAND
from endolens.workflows.predict.processing import InputProcessor
from endolens.workflows.predict.settings import BatchSettings

STILLS_PER_TASK = 32
MAX_ATTEMPTS = 3
"""An input fails once this many workers have died while processing it."""
_ATTEMPTS_DIRECTORY = ".endolens-attempts"


def run_on_cluster(
    address: str, device: str, processor: InputProcessor, jobs: Sequence[InputJob]
) -> Iterator[InputResult]:
    """Yield the result of each job, processed on `device` by the cluster at `address`.

    Workers write the output files. A task that Ray retries rewrites the same files.
    """
    if address == "local":  # Ray would start a cluster of its own, which probes cloud metadata addresses
        raise UsageError("--ray takes the address of a running cluster, or auto. Leave it out to use this machine.")
    if not jobs:
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise EndolensError(f"No Ray cluster found at {address}. Start one with `ray start --head`.") from error
    attempts_directory = processor.output_directory / _ATTEMPTS_DIRECTORY
    try:
        shutil.rmtree(attempts_directory, ignore_errors=True)  # left by a killed run
        attempts_directory.mkdir()
        with processor.progress("Cluster", len(jobs), "inputs") as advance:
            for row in _create_result_dataset(processor, device, _create_tasks(jobs)).iter_batches(
                batch_size=None, prefetch_batches=0
            ):
                for data in row["result"]:
                    yield pickle.loads(data)
                    advance(1)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        raise EndolensError(f"The cluster failed ({cause}). Fix it, then continue with --resume.") from error
    finally:
        ray.shutdown()
        shutil.rmtree(attempts_directory, ignore_errors=True)


def _create_tasks(jobs: Sequence[InputJob]) -> list[bytes]:
    """Return pickled job lists: one per video, largest first to avoid stragglers, then groups of stills."""
    videos = [job for job in jobs if job.kind is MediaKind.VIDEO]
    stills = [job for job in jobs if job.kind is MediaKind.STILL]
    groups = [[job] for job in sorted(videos, key=InputJob.read_file_signature, reverse=True)]
    groups += [stills[start : start + STILLS_PER_TASK] for start in range(0, len(stills), STILLS_PER_TASK)]
    return [pickle.dumps([replace(job, path=job.path.absolute()) for job in group]) for group in groups]


def _get_model_argument(path: Path) -> str:
    """Return the argument with which a worker loads the model file `path`. Each node has its own bundled models."""
    return path.name.partition(".")[0] if path.parent == BUNDLED_DIRECTORY else str(path.absolute())


def _create_result_dataset(processor: InputProcessor, device: str, tasks: list[bytes]) -> Any:
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    predictor = processor.predictor
    load_options = {
        "model": _get_model_argument(predictor.runtime.path),
        "verify": predictor.verifier and _get_model_argument(predictor.verifier.runtime.path),
        "device": "cpu" if device == "auto" else device,
        "crop": predictor.crop,
    }
    worker_count = max(1, min(len(tasks), int(ray.cluster_resources().get("CPU", 1))))
    return ray.data.from_items([{"task": task} for task in tasks], override_num_blocks=len(tasks)).map_batches(
        _Worker,
        fn_constructor_args=(
            load_options,
            predictor.classes,
            processor.output_directory.absolute(),
            processor.settings,
        ),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=worker_count, max_tasks_in_flight_per_actor=1),
        batch_size=None,
        num_cpus=1,
        num_gpus=0.25 if device.startswith("cuda") else 0,
    )


class _Worker:
    """A Ray actor with a single-threaded predictor."""

    def __init__(
        self,
        load_options: dict[str, Any],
        classes: tuple[ClassSpec, ...],
        output_directory: Path,
        settings: BatchSettings,
    ) -> None:
        if not output_directory.is_dir():
            raise EndolensError(f"a node cannot access {output_directory}; use storage that all nodes share")
        configure_process_threads()
        predictor = load(**load_options, threads=1)
        predictor.classes = classes
        self._processor = InputProcessor(predictor, output_directory, settings)
        self._output = OutputDirectory(output_directory, COMMAND)  # the driver holds the lock

    def __call__(self, batch: dict[str, Any]) -> dict[str, list[bytes]]:
        jobs = (job for task in batch["task"] for job in pickle.loads(task))
        with install_write_hook(self._output.path, self._output.record_write):
            return {"result": [pickle.dumps(self._attempt_job(job)) for job in jobs]}

    def _attempt_job(self, job: InputJob) -> InputResult:
        """Ray reruns a dead worker's task without limit, so attempts are counted in a file that outlives the worker."""
        counter = self._output.path / _ATTEMPTS_DIRECTORY / hashlib.sha256(os.fsencode(job.source)).hexdigest()
        try:
            with counter.open("ab") as file:
                if file.tell() >= MAX_ATTEMPTS:
                    cause = f"its worker process died on each of {MAX_ATTEMPTS} attempts (a crash, or out of memory)"
                    return job.make_failed_result(FileError(job.path, cause))
                file.write(b".")
        except OSError as error:
            return job.make_failed_result(error)
        result = self._processor(job)
        counter.unlink(missing_ok=True)
        return result
