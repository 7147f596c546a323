"""Each interface on small and large inputs, against a lower bound measured beside it. Linux only.

    python benchmarks/interfaces.py [INTERFACE...] [--long]

The interfaces are call, map, stream, predict, http, evaluate and degrade. --long adds 10,000 files and ten minutes of
video. Commands are timed as whole processes. The lower bound is the unavoidable work: the bare network (mask only
where nothing is restored) plus decoding, divided evenly between the cores.

Three more names each print one headline figure of `predict`, in under two minutes: jpegs (the default outputs, against
the network's throughput), 4k (stills to all outputs) and video (1080p to findings, against EndoCaver; needs [train]).
"""

import argparse
import http.client
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import av
import cv2
from http_api import post_file, read_memory_mb, run_server
from inputs import Inputs, Size, render_scene

import endolens
from endolens.core.extras import has_extra
from endolens.core.parallel import configure_process_threads, get_core_count, map_in_order
from endolens.media.directories import list_image_files
from endolens.media.images import encode_image
from endolens.modelfile.locate import locate_model
from endolens.synthetic.clip import FRAME_RATE
from endolens.workflows.benchmark.inputs import write_untrained_model
from endolens.workflows.benchmark.measurements import measure_job, measure_latency, run_isolated

SMALL, MEDIUM, HD, UHD = (384, 288), (768, 512), (1920, 1080), (3840, 2160)
DURATION_S = 0.4
ROW = "{:<10}{:<46}{:>10}{:>10}{:>8}{:>9}  {}"
# A child's own high-water mark: getrusage would report its parent's.
COMMAND = """import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
from endolens.cli.app import main
main()"""


class Row(NamedTuple):
    case: str
    ms: float
    """For one frame."""
    peak_mb: float
    lower_bound: str
    lower_bound_ms: float


@cache
def get_predictor() -> endolens.Predictor:
    return endolens.load()


def format_case(size: Size, *more: object) -> str:
    return ", ".join(["{}x{}".format(*size), *map(str, more)])


def measure_iteration_ms(outputs: Iterator[object]) -> float:
    start = time.perf_counter()
    count = sum(1 for _ in outputs)
    return 1000 * (time.perf_counter() - start) / count


def measure_network_ms(*, restore: bool, alone: bool = False) -> float:
    """Return the latency if `alone`, and otherwise the time per frame with one frame on each core."""
    runtime, network_input = get_predictor().runtime, get_predictor()(render_scene(SMALL)[0].pixels).network_input

    def run_network(_: object = None) -> object:
        return runtime.run(network_input, restore=restore, alone=alone)

    return (
        measure_latency(run_network, DURATION_S).ms
        if alone
        else measure_iteration_ms(map_in_order(run_network, range(25 * runtime.concurrency)))
    )


def measure_decoding_ms(source: Path) -> float:
    """By the codec's own library, with no conversion or check."""
    if source.is_dir():
        return (
            measure_iteration_ms(cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in list_image_files(source)[:8])
            / get_core_count()
        )
    with av.open(source) as container:
        container.streams.video[0].codec_context.thread_count = 1
        return measure_iteration_ms(itertools.islice(container.decode(video=0), FRAME_RATE)) / get_core_count()


def measure_lower_bound(*sources: Path, restore: bool) -> tuple[str, float]:
    return "network and decoding", measure_network_ms(restore=restore) + sum(map(measure_decoding_ms, sources))


def measure_command(frames: int, *arguments: object) -> tuple[float, float]:
    """Milliseconds a frame, and the peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        command_line, start = (
            [sys.executable, "-c", COMMAND, *map(str, arguments), "-o", directory],
            time.perf_counter(),
        )
        stdout = subprocess.run(command_line, check=True, capture_output=True, text=True).stdout
        return 1000 * (time.perf_counter() - start) / frames, int(stdout.split()[-1]) / 1024


def measure_call_ms(image: object, restore: bool) -> float:
    cv2.setNumThreads(-1)  # as a user's program has it

    def predict_image() -> object:
        result = get_predictor()(image, restore=restore)
        return (result.mask, result.restored) if restore else result.findings

    return measure_latency(predict_image, DURATION_S).ms


def measure_throughput_ms(source: Path) -> float:
    cv2.setNumThreads(-1)
    if source.is_dir():
        return measure_iteration_ms(
            result.mask for result in get_predictor().map(list_image_files(source), restore=False)
        )
    return measure_iteration_ms(get_predictor().stream(source, restore=False))


def benchmark_call(inputs: Inputs, long: bool) -> Iterator[Row]:
    for size, restore in itertools.product((SMALL, HD, UHD), (False, True)):
        case = format_case(size, "array to mask and restored" if restore else "array to findings")
        measured = run_isolated(measure_call_ms, render_scene(size)[0].pixels, restore)
        yield Row(case, *measured, "network", measure_network_ms(restore=restore, alone=True))


def benchmark_map(inputs: Inputs, long: bool) -> Iterator[Row]:
    for size, count in [(SMALL, 200), (HD, 100), (UHD, 40)] + [(SMALL, 10_000)] * long:
        directory = inputs.create_images(size, count)
        yield Row(
            format_case(size, f"{count} JPEGs to masks"),
            *run_isolated(measure_throughput_ms, directory),
            *measure_lower_bound(directory, restore=False),
        )


def benchmark_stream(inputs: Inputs, long: bool) -> Iterator[Row]:
    for size, seconds in [(SMALL, 8), (HD, 8), (UHD, 3)] + [(HD, 600)] * long:
        video = inputs.create_video(size, seconds)
        yield Row(
            format_case(size, f"{seconds} s to findings"),
            *run_isolated(measure_throughput_ms, video),
            *measure_lower_bound(video, restore=False),
        )


def benchmark_predict(inputs: Inputs, long: bool) -> Iterator[Row]:
    start_up = [sys.executable, "-c", "import cv2, onnxruntime"]
    imports_ms = measure_latency(lambda: subprocess.run(start_up, check=True), 0).ms
    yield Row(
        format_case(HD, "1 JPEG"),
        *measure_command(1, "predict", inputs.create_images(HD, 1)),
        "importing its libraries",
        imports_ms,
    )
    all_outputs = "masks,overlays,restored"
    stills = [(SMALL, 500, "masks"), (SMALL, 500, all_outputs), (HD, 200, "masks"), (HD, 200, all_outputs)]
    for size, count, save in stills + [(SMALL, 10_000, all_outputs)] * long:
        directory = inputs.create_images(size, count)
        measured = measure_command(count, "predict", directory, "--save", save)
        yield Row(
            format_case(size, f"{count} JPEGs", save),
            *measured,
            *measure_lower_bound(directory, restore="restored" in save),
        )
    video_outputs = "overlays,restored"
    videos = [
        (SMALL, 20, video_outputs),
        (HD, 20, "none"),
        (HD, 12, "overlays"),
        (HD, 12, video_outputs),
        (UHD, 3, video_outputs),
    ]
    for size, seconds, save in videos + [(HD, 600, "none"), (HD, 600, "overlays")] * long:
        video = inputs.create_video(size, seconds)
        measured = measure_command(seconds * FRAME_RATE, "predict", video, "--save", save)
        yield Row(
            format_case(size, f"{seconds} s", save), *measured, *measure_lower_bound(video, restore="restored" in save)
        )


def measure_loaded_job(model: str, source: Path, save: tuple[str, ...] | None) -> tuple[float, float]:
    """Milliseconds a frame of `predict` once the model is loaded, and the peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        timing, peak_mb = run_isolated(measure_job, locate_model(model), "cpu", source, Path(directory), save)
    return timing.ms, peak_mb or 0


def benchmark_jpegs(inputs: Inputs, long: bool) -> Iterator[Row]:
    directory, network_ms = inputs.create_images(MEDIUM, 400), measure_network_ms(restore=True)
    ms, peak_mb = measure_loaded_job("lite", directory, None)
    network_ms = (network_ms + measure_network_ms(restore=True)) / 2  # before and after, since a machine's speed drifts
    case = format_case(MEDIUM, "400 JPEGs", "default outputs")
    yield Row(case, ms, peak_mb, f"network: {network_ms / ms:.0%} of its throughput", network_ms)


def benchmark_4k(inputs: Inputs, long: bool) -> Iterator[Row]:
    for count in (40, 200):
        directory = inputs.create_images(UHD, count)
        measured = measure_command(count, "predict", directory)
        case = format_case(UHD, f"{count} JPEGs", "all outputs")
        yield Row(case, *measured, *measure_lower_bound(directory, restore=True))


def benchmark_video(inputs: Inputs, long: bool) -> Iterator[Row]:
    path, _ = write_untrained_model("endocaver", inputs.directory, fused_attention=False)
    video, baseline = inputs.create_video(HD, 16), endolens.load(path)
    network_input = baseline(render_scene(HD)[0].pixels).network_input
    run_baseline = partial(baseline.runtime.run, network_input, restore=True, alone=True)
    for model in ("fast", "lite"):
        baseline_ms = measure_latency(run_baseline, DURATION_S).ms
        ms, peak_mb = measure_loaded_job(model, video, ())
        case = format_case(HD, "16 s to findings", model)
        yield Row(case, ms, peak_mb, f"plain EndoCaver: {baseline_ms / ms:.1f} times as fast", baseline_ms)


def benchmark_http(inputs: Inputs, long: bool) -> Iterator[Row]:
    output_suffixes = {"mask": ".png", "overlay": ".jpg", "restored": ".png"}

    def send_request(path: Path, include: dict[str, str]) -> None:
        status, body = post_file(client, path, f"?include={','.join(include)}")
        assert status == 200, body

    def call_library(path: Path, include: dict[str, str]) -> object:
        result = get_predictor()(path, restore=bool(include))
        return [encode_image(getattr(result, name), suffix) for name, suffix in include.items()]

    with run_server() as (address, pid):
        client = http.client.HTTPConnection(address)
        for size, include in itertools.product((SMALL, HD, UHD), ({}, output_suffixes)):
            path = inputs.create_images(size, 1) / "0.jpg"
            served_ms, library_ms = (
                measure_latency(partial(function, path, include), DURATION_S).ms
                for function in (send_request, call_library)
            )
            case = format_case(size, "JPEG to three images" if include else "JPEG to findings")
            yield Row(case, served_ms, read_memory_mb(pid, "VmHWM"), "the same from Python", library_ms)
        client.close()  # the server drops a connection that idles while the video is made
        video, start = inputs.create_video(HD, 8), time.perf_counter()
        send_request(video, {})
        served_ms = 1000 * (time.perf_counter() - start) / (8 * FRAME_RATE)
        yield Row(
            format_case(HD, "8 s to findings"),
            served_ms,
            read_memory_mb(pid, "VmHWM"),
            *measure_lower_bound(video, restore=False),
        )


def benchmark_evaluate(inputs: Inputs, long: bool) -> Iterator[Row]:
    for size, count in [(SMALL, 500), (HD, 100), (UHD, 24)] + [(SMALL, 10_000)] * long:
        root = inputs.create_dataset(size, count)
        measured = measure_command(count, "evaluate", root, "--model", "lite")
        yield Row(
            format_case(size, f"{count} frames"),
            *measured,
            *measure_lower_bound(root / "images", root / "masks", restore=False),
        )


def benchmark_degrade(inputs: Inputs, long: bool) -> Iterator[Row]:
    for size, count in [(SMALL, 500), (HD, 24), (UHD, 8)] + [(SMALL, 10_000)] * long if has_extra("train") else []:
        root = inputs.create_dataset(size, count)
        paths = list_image_files(root / "images")[:8]
        copying_ms = measure_iteration_ms(
            map_in_order(lambda path: [cv2.imencode(".png", cv2.imread(str(path))) for _ in "ab"], paths)
        )
        yield Row(
            format_case(size, f"{count} frames"),
            *measure_command(count, "degrade", root),
            "two PNGs by OpenCV",
            copying_ms,
        )


INTERFACES: dict[str, Callable[[Inputs, bool], Iterator[Row]]] = {
    measure.__name__.removeprefix("benchmark_"): measure
    for measure in (
        benchmark_call,
        benchmark_map,
        benchmark_stream,
        benchmark_predict,
        benchmark_http,
        benchmark_evaluate,
        benchmark_degrade,
        benchmark_jpegs,
        benchmark_4k,
        benchmark_video,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("interfaces", nargs="*", metavar="INTERFACE", default=list(INTERFACES))
    parser.add_argument("--long", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.interfaces) - set(INTERFACES):
        parser.error(f"no interface is named {min(unknown)}")
    configure_process_threads()
    print(f"{get_core_count()} cores, load {os.getloadavg()[0]:.1f}")
    print(ROW.format("", "", "ms each", "bound ms", "ratio", "peak MB", "lower bound"))
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.interfaces:
            for row in INTERFACES[name](Inputs(Path(directory)), arguments.long):
                cells = (
                    f"{row.ms:.1f}",
                    f"{row.lower_bound_ms:.1f}",
                    f"{row.ms / row.lower_bound_ms:.2f}",
                    f"{row.peak_mb:.0f}",
                )
                print(ROW.format(name, row.case, *cells, row.lower_bound), flush=True)


if __name__ == "__main__":
    main()
