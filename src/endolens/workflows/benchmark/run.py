"""Running the measurements, and formatting them as one table."""

import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from endolens import __version__
from endolens.core.extras import has_extra
from endolens.core.parallel import get_core_count
from endolens.media.directories import list_image_files
from endolens.workflows.benchmark import inputs, measurements
from endolens.workflows.benchmark.measurements import NETWORK, THROUGHPUT, Timing, measure_job, run_isolated

_ROW = "{:<44} {:>9} {:>7} {:>9} {:>11} {:>11} {:>8}"
TABLE_HEADER = _ROW.format("", "median ms", "p95 ms", "frames/s", "x baseline", "of network", "peak MB")


def run_benchmark(
    models: Sequence[str], device: str, duration_s: float, video: Path | None, images: Path | None, baseline: bool
) -> Iterator[str]:
    """Yield the lines of the benchmark table, each as soon as it is measured.

    Args:
        models: Model names or paths. The `predict` jobs use the first.
        device: As for `endolens.load`.
        duration_s: The approximate duration of each measurement.
        video: The input of the video jobs, or None for a synthetic one.
        images: The input directory of the image jobs, or None for a synthetic one.
        baseline: Whether to time EndoCaver with unfused attention on the CPU, and give each speed relative to it.
    """
    with tempfile.TemporaryDirectory(prefix="endolens-benchmark-") as directory_name:
        directory, baseline_ms, results = Path(directory_name), None, []
        files = [(model, path) for model in models for path in inputs.prepare_model_files(model, device, directory)]
        yield f"endolens {__version__} on {_get_processor_name()}, {get_core_count()} cores, {platform.system()}"
        yield TABLE_HEADER
        if baseline and has_extra("train"):
            path, _ = inputs.write_untrained_model("endocaver", directory / "baseline", fused_attention=False)
            (_, timings), peak_mb = run_isolated(measurements.measure_model, path, "cpu", duration_s)
            baseline_ms = timings[NETWORK].ms
            yield "Baseline: endocaver as its authors export it, a plain float32 ONNX graph, on the CPU"
            yield format_row(NETWORK, timings[NETWORK], baseline_ms, peak_mb=peak_mb)
        elif baseline:
            yield "No baseline: building that network needs the [train] extra."
        for model, path in files:
            (description, timings), peak_mb = run_isolated(measurements.measure_model, path, device, duration_s)
            results.append((f"{model}, {description.partition(':')[0]}", path, timings[THROUGHPUT].ms))
            yield f"{model}, {description}"
            yield from (format_row(label, timing, baseline_ms, peak_mb=peak_mb) for label, timing in timings.items())

        model_name, model_path, network_ms = results[0]
        yield f"predict with {model_name}"
        video = video or inputs.write_sample_video(directory / "1080p H.264.mp4", round(200 * duration_s))
        images = images or inputs.write_sample_images(directory / "768x512 JPEGs", round(300 * duration_s))
        jobs = [(video, ()), (video, ("overlays",)), (video, None), (images, ("masks",)), (images, None)]
        for index, (source, save) in enumerate(jobs):
            timing, peak_mb = run_isolated(measure_job, model_path, device, source, directory / f"{index}", save)
            outputs = "default outputs" if save is None else f"--save {','.join(save) or 'none'}"
            yield format_row(f"{source.name}, {outputs}", timing, baseline_ms, network_ms, peak_mb)
        options = ["-o", directory / "image", "--overwrite", "--model", model_path, "--device", device]
        predict_arguments = list(map(str, ["predict", list_image_files(images)[0], *options]))
        for label, arguments in (("one image", predict_arguments), ("--help", ["--help"])):
            command = [sys.executable, "-m", "endolens", *arguments]
            run_command = partial(subprocess.run, command, check=True, capture_output=True)
            yield format_row(f"{label}, whole process", measurements.measure_latency(run_command, duration_s))


def format_row(
    label: str,
    timing: Timing,
    baseline_ms: float | None = None,
    network_ms: float | None = None,
    peak_mb: float | None = None,
) -> str:
    """Return a table row with `timing`, its speed relative to `baseline_ms` and to `network_ms`, and `peak_mb`."""
    ratios = (reference_ms and reference_ms / timing.ms for reference_ms in (1000, baseline_ms, network_ms))
    values = (timing.p95_ms and timing.ms, timing.p95_ms, *ratios, peak_mb)
    formats = (".2f", ".2f", ".1f", ".1f", ".0%", ".0f")
    cells = ("" if value is None else format(value, spec) for value, spec in zip(values, formats, strict=True))
    return _ROW.format(f"  {label}", *cells).rstrip()


def _get_processor_name() -> str:
    cpuinfo = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    name = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), platform.processor() or platform.machine())
    return name + (" with AVX-512" if "avx512f" in cpuinfo else " with AVX2" if "avx2" in cpuinfo else "")
