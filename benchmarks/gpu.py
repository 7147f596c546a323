"""The CUDA runtime against eager EndoCaver on the same GPU, and against float32 results. It needs no data."""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from endolens.core.arrays import Pixels
from endolens.core.parallel import configure_process_threads, get_core_count
from endolens.inference.predictor import Predictor, load
from endolens.inference.runtimes.cuda import graphs
from endolens.inference.runtimes.cuda.runtime import CudaRuntime
from endolens.metrics.counts import compute_dice, count_pixels
from endolens.metrics.restoration import psnr
from endolens.models.registry import build
from endolens.synthetic.clip import FRAME_COUNT, SyntheticFrame, render_synthetic_frames

DEVICE, DURATION_S, THREAD_COUNT = "cuda", 1.0, 20
MAX_BATCH_SIZE = graphs.BATCH_SIZES[-1]
STARTUP_PROGRAM = """
import json, sys, time
times = [time.perf_counter()]
import numpy, torch
times.append(time.perf_counter())
import endolens
predictor = endolens.load(sys.argv[1], device=sys.argv[2])
times.append(time.perf_counter())
size = predictor.info.input_size
predictor.runtime.run(numpy.full((size, size, 3), 128, numpy.uint8), restore=True, alone=True)
print(json.dumps(numpy.diff([*times, time.perf_counter()]).tolist()))
"""


def time_calls(function: Callable[[], object], duration_s: float) -> list[float]:
    """Return the seconds that each call of `function` took, over `duration_s` and at least three calls."""
    times_s: list[float] = []
    deadline_s = time.perf_counter() + duration_s
    while (start_s := time.perf_counter()) < deadline_s or len(times_s) < 3:
        function()
        times_s.append(time.perf_counter() - start_s)
    return times_s


def measure_frame_ms(function: Callable[[], object], batch_size: int) -> float:
    """Return the median milliseconds per frame of `function`, with the device synchronised after each call."""
    function()
    return 1000 * np.median(time_calls(lambda: (function(), torch.cuda.synchronize()), DURATION_S)) / batch_size


def measure_threads(function: Callable[[], object], duration_s: float) -> tuple[float, float]:
    """Return the calls per second of `function` from `THREAD_COUNT` threads, and the slowest call in seconds."""
    start_s = time.perf_counter()
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        times_s = np.concatenate(list(pool.map(partial(time_calls, function), [duration_s] * THREAD_COUNT)))
    return len(times_s) / (time.perf_counter() - start_s), times_s.max()


def measure_eager_baseline(batch_size: int) -> float:
    """Return the milliseconds per frame of EndoCaver in eager float32 with unfused attention, with no transfers."""
    network = build("endocaver", {"fused_attention": False}).eval().to(DEVICE)
    images = torch.rand(batch_size, 3, network.input_size, network.input_size, device=DEVICE)
    with torch.inference_mode():
        return measure_frame_ms(partial(network, images), batch_size)


def print_startup(model: str) -> None:
    """Print the seconds from a new process to its first result. The first run also fills the file cache."""
    for label in ("first process", "second process"):
        command = [sys.executable, "-c", STARTUP_PROGRAM, model, DEVICE]
        import_s, load_s, call_s = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(
            f"start to first result, {label}: {load_s + call_s:.2f} s (load {load_s:.2f}, first call {call_s:.2f}), "
            f"after {import_s:.2f} s to import torch"
        )


def print_background_capture(runtime: CudaRuntime, image: Pixels) -> None:
    """Print the throughput and the slowest call while only the first graph exists and the others are recorded."""
    (run_frame := partial(runtime.run, image, restore=True, alone=False))()
    for index in range(5):
        rate, slowest_s = measure_threads(run_frame, 2 * DURATION_S)
        print(f"recording in the background, interval {index}: {rate:.0f} frames/s, slowest call {slowest_s:.3f} s")


def print_speed(runtime: CudaRuntime, image: Pixels, baselines_ms: dict[int, float], restore: bool) -> None:
    """Print the time per frame at batch sizes 1 and 32, and the throughput of single calls from many threads."""
    runner, suffix = runtime.graph_runner, "" if restore else ", mask only"
    for batch_size in graphs.BATCH_SIZES:
        runner.prepare_graph(graphs.GraphKey(batch_size, restore))

    def print_row(label: str, function: Callable[[], object], batch_size: int) -> float:
        ms = measure_frame_ms(function, batch_size)
        print(f"{f'batch {batch_size}, {label}{suffix}':<58}{ms:7.3f} ms a frame{baselines_ms[batch_size] / ms:6.1f}x")
        return ms

    def get_replay(batch_size: int) -> Callable[[], None]:
        return runner._streams[0]._graphs[graphs.GraphKey(batch_size, restore)][0].replay

    run_frame = partial(runtime.run, image, restore=restore, alone=False)
    requests = [graphs.InferenceRequest(image.copy(), restore) for _ in range(MAX_BATCH_SIZE)]
    print_row("network alone", get_replay(1), 1)
    print_row("with transfers", partial(runner.run_batch, 0, requests[:1]), 1)
    print_row("with transfers and a float residual", run_frame, 1)
    network_ms = print_row("network alone", get_replay(MAX_BATCH_SIZE), MAX_BATCH_SIZE)
    print_row("with transfers", partial(runner.run_batch, 0, requests), MAX_BATCH_SIZE)
    start_s = time.perf_counter()
    with ThreadPoolExecutor(graphs.STREAM_COUNT) as pool:
        calls = [partial(runner.run_batch, index, requests) for index in range(graphs.STREAM_COUNT)]
        batch_count = sum(map(len, pool.map(partial(time_calls, duration_s=DURATION_S), calls)))
    ms = 1000 * (time.perf_counter() - start_s) / batch_count / MAX_BATCH_SIZE
    print(f"the same on all streams: {ms:.3f} ms a frame, {baselines_ms[MAX_BATCH_SIZE] / ms:.1f}x")
    rate, _ = measure_threads(run_frame, 2 * DURATION_S)
    print(f"single calls, {THREAD_COUNT} threads: {rate:.0f} frames/s, {rate * network_ms / 1000:.0%} of the network")


def print_accuracy(predictor: Predictor, frames: list[SyntheticFrame]) -> None:
    """Compare batched float16 results with eager float32 ones, and both with the ground truth."""
    images = [frame.pixels for frame in frames]
    results = {
        "float16": list(predictor.map(images)),
        "float32": list(map(Predictor(predictor.runtime.float32_runtime), images)),
    }
    for name, each in results.items():
        scores = [compute_dice(count_pixels(x.mask, frame.mask)) for x, frame in zip(each, frames, strict=True)]
        print(f"{name}: mean Dice {np.mean(scores):.4f} on {len(frames)} synthetic frames")
    pairs = list(zip(*results.values(), strict=True))
    scores = [compute_dice(count_pixels(half.mask, full.mask)) for half, full in pairs]
    print(f"float16 against float32: mean Dice {np.mean(scores):.4f}, lowest {np.min(scores):.4f}")
    if predictor.info.restores:
        print(f"restored frames: lowest PSNR {min(psnr(half.restored, full.restored) for half, full in pairs):.1f} dB")
    start_s = time.perf_counter()
    frame_count = sum(1 for _ in predictor.map(islice(cycle(images), round(1000 * DURATION_S))))
    print(f"Predictor.map on 768x512 arrays: {frame_count / (time.perf_counter() - start_s):.0f} frames/s")


@torch.no_grad()
def print_profile(runtime: CudaRuntime, image: Pixels) -> None:
    """Print the operators that take the most device time at the largest batch size."""
    images = torch.tensor(np.stack([image] * MAX_BATCH_SIZE), device=DEVICE)
    run_network = partial(graphs.compute_graph_outputs, runtime.graph_runner.network, images, True)
    run_network()
    with torch.profiler.profile() as profile:
        run_network()
        torch.cuda.synchronize()
    operators = [event for event in profile.key_averages() if event.key.startswith("aten::")]
    for event in sorted(operators, key=lambda event: -event.self_device_time_total)[:16]:
        print(f"{event.key:<44}{event.count:4} calls{event.self_device_time_total:7.0f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="lite")
    model = parser.parse_args().model
    sys.stdout.reconfigure(line_buffering=True)
    configure_process_threads()
    torch.set_num_threads(1)
    print_startup(model)
    print(f"{model} on {torch.cuda.get_device_name()}, {get_core_count()} cores, torch {torch.__version__}")
    frames = list(render_synthetic_frames(indices=range(0, FRAME_COUNT, 2)))
    predictor = load(model, device=DEVICE)
    runtime, image = predictor.runtime, predictor(frames[len(frames) // 2].pixels).network_input
    print_background_capture(runtime, image)
    baselines_ms = {batch_size: measure_eager_baseline(batch_size) for batch_size in (1, MAX_BATCH_SIZE)}
    for batch_size, ms in baselines_ms.items():
        print(f"{f'batch {batch_size}, eager float32 endocaver':<58}{ms:7.3f} ms a frame")
    for restore in sorted({False, predictor.info.restores}, reverse=True):
        print_speed(runtime, image, baselines_ms, restore)
    print_accuracy(predictor, frames)
    print_profile(runtime, image)


if __name__ == "__main__":
    main()
