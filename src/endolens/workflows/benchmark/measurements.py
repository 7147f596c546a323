"""Timing a function, a model and a `predict` job, and the peak memory of each."""

import multiprocessing
import re
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from endolens.core.errors import EndolensError
from endolens.core.parallel import configure_process_threads, map_in_order
from endolens.inference.predictor import load
from endolens.synthetic.clip import render_synthetic_frames
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

Output = TypeVar("Output")
NETWORK, THROUGHPUT = "network", "network, best throughput"


class Timing(NamedTuple):
    """Milliseconds per frame: a latency's median and 95th percentile, or a throughput's mean with no `p95_ms`."""

    ms: float
    p95_ms: float | None = None


def run_isolated(function: Callable[..., Output], *arguments: Any) -> tuple[Output, float | None]:
    """Return `function(*arguments)` from a new process, and that process's peak memory in MB (None except on Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_process_threads) as process:
        return process.submit(function, *arguments).result(), process.submit(_read_peak_memory_mb).result()


def _read_peak_memory_mb() -> float | None:
    status = Path("/proc/self/status")  # getrusage would report the parent's peak, which survives exec
    return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 1024 if status.exists() else None


def measure_latency(function: Callable[[], object], duration_s: float) -> Timing:
    """Return the latency of `function` after one warm-up call, over `duration_s` and at least five calls."""
    function()
    times_s: list[float] = []
    deadline_s = time.perf_counter() + duration_s
    while (start_s := time.perf_counter()) < deadline_s or len(times_s) < 5:
        function()
        times_s.append(time.perf_counter() - start_s)
    return Timing(*(1000 * np.percentile(times_s, [50, 95])).tolist())


def measure_throughput(function: Callable[[], object], call_count: int, thread_count: int) -> Timing:
    """Return the mean time per call of `function`, over at least `call_count` calls from `thread_count` threads."""
    call_count, start_s = max(2 * thread_count, call_count), time.perf_counter()
    deque(map_in_order(lambda _: function(), range(call_count), thread_count), maxlen=0)
    return Timing(1000 * (time.perf_counter() - start_s) / call_count)


def measure_model(path: Path, device: str, duration_s: float) -> tuple[str, dict[str, Timing]]:
    """Return the runtime and size of the model at `path`, and its timings by label, each over about `duration_s`."""
    predictor, pixels = load(path, device=device), next(render_synthetic_frames(1920, 1080, [65])).pixels
    info, runtime = predictor.info, predictor.runtime
    run_network = partial(runtime.run, predictor(pixels).network_input, restore=True, alone=True)
    timings = {NETWORK: (latency := measure_latency(run_network, duration_s))}
    if info.restores:
        timings["network, mask only"] = measure_latency(partial(run_network, restore=False), duration_s)
    call_count = round(2000 * duration_s / latency.ms)
    threaded = measure_throughput(partial(run_network, alone=False), call_count, runtime.concurrency)
    timings[THROUGHPUT] = Timing(min(threaded.ms, latency.ms))
    get_arrays = attrgetter("mask", "restored")
    timings["1080p array to full-size results"] = measure_latency(lambda: get_arrays(predictor(pixels)), duration_s)
    return f"{runtime.name}: {info.parameters / 1e6:.2f} M parameters, {info.gmac:.2f} GMAC", timings


def measure_job(model: Path, device: str, source: Path, output: Path, save: tuple[str, ...] | None) -> Timing:
    """Return the time per frame of `predict` on `source`, with its tables and report but without loading `model`."""
    predictor = load(model, device=device)
    start_s = time.perf_counter()
    summary = run_batch(predictor, [source], output, BatchSettings(save=save))
    if summary.errors:
        raise EndolensError(summary.errors[0])
    return Timing(1000 * (time.perf_counter() - start_s) / summary.frame_count)
