"""Synthetic inputs and untrained models, so that a benchmark needs no data."""

from fractions import Fraction
from itertools import cycle, islice
from pathlib import Path

from endolens.core.extras import has_extra, require_extra
from endolens.inference.runtimes.base import locate_model_for_device
from endolens.media.buffers import RgbBuffer
from endolens.media.images import write_image
from endolens.media.video.writer import open_video_writer
from endolens.modelfile.architectures import BUNDLED_MODELS, list_architectures
from endolens.modelfile.locate import locate_model
from endolens.synthetic.clip import FRAME_RATE, render_synthetic_frames

_FRAME_INDICES = range(20, 70)  # the polyp enters the view, and is then blurred


def write_sample_video(path: Path, frame_count: int) -> Path:
    """Write `frame_count` frames of 1080p High-profile H.264, played forwards and backwards, and return `path`."""
    buffers = [RgbBuffer(frame.pixels) for frame in render_synthetic_frames(1920, 1080, _FRAME_INDICES[:frame_count])]
    with open_video_writer(path, Fraction(FRAME_RATE), preset="veryfast") as write_frame:
        for index, buffer in enumerate(islice(cycle(buffers + buffers[::-1]), frame_count)):
            write_frame(buffer, index / FRAME_RATE)
    return path


def write_sample_images(directory: Path, image_count: int) -> Path:
    """Write `image_count` JPEG files of 768x512 pixels, and return `directory`."""
    for index, frame in enumerate(islice(cycle(render_synthetic_frames(indices=_FRAME_INDICES[::5])), image_count)):
        write_image(directory / f"{index}.jpg", frame.pixels)
    return directory


def prepare_model_files(model: str, device: str, directory: Path) -> list[Path]:
    """Return a file for each runtime that can run `model` on `device`. An untrained one is written to `directory`."""
    is_cpu = device in ("auto", "cpu")
    if model in list_architectures() and model not in BUNDLED_MODELS:
        paths = write_untrained_model(model, directory)
        suffix = locate_model_for_device("lite", device).suffix
        return [path for path in paths if is_cpu or path.suffix == suffix]
    paths = [locate_model_for_device(model, device)]
    if is_cpu and model in BUNDLED_MODELS and has_extra("train"):
        paths.append(locate_model(model, for_torch=True))
    return paths


def write_untrained_model(architecture: str, directory: Path, **options: object) -> list[Path]:
    """Write a network with random weights and `options` to `directory`. Return its ONNX and safetensors paths."""
    require_extra("train", f"Timing {architecture}")
    from endolens.export.exporter import export_onnx
    from endolens.models.registry import build
    from endolens.models.storage import describe, save_network

    path, network = directory / f"{architecture}.safetensors", build(architecture, options)
    save_network(path, network, describe(architecture, network, network.input_size))
    export_onnx(path, path.with_suffix(".onnx"))
    return [path.with_suffix(".onnx"), path]
