"""Redaction's accuracy on generated screens, and its fraction of `predict`'s CPU time.

Usage: redaction.py TISSUE_DIRECTORY PHOTOGRAPH_DIRECTORY VIDEO
"""

import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

import endolens
from endolens.core.arrays import Box, Pixels
from endolens.core.parallel import configure_process_threads
from endolens.media.buffers import RgbBuffer
from endolens.media.directories import list_image_files
from endolens.media.field_of_view import find_field
from endolens.media.images import read_image
from endolens.media.layout.scope_area import find_scope_area
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from layouts import EXTRAS, SHAPES, SURROUNDS, draw_layout

SCREEN_COUNT, REPEAT_COUNT = 300, 4
SIZES = ((1920, 1080), (1280, 720), (960, 540), (720, 576))
LEGIBLE_PIXEL_COUNT = 30
"""About one small letter."""


def read_tissue(path: Path) -> Pixels:
    """The centre of the field of view, clear of its corners."""
    pixels = read_image(path)
    pixels = pixels[find_field(pixels).slices]
    top, left = len(pixels) // 6, pixels.shape[1] // 5
    return np.ascontiguousarray(pixels[top:-top, left:-left])


def measure_accuracy(tissue_paths: list[Path], photograph_paths: list[Path]) -> None:
    choose, rows = random.Random(0).choice, defaultdict(list)
    for seed in range(SCREEN_COUNT):
        extra, size = EXTRAS[seed % len(EXTRAS)], choose(SIZES)
        style = {"shape": choose(SHAPES), "surround": choose(SURROUNDS), "text_position": choose(["left", "right"])}
        tissue, inset = read_tissue(choose(tissue_paths)), read_image(choose(photograph_paths))
        layout = draw_layout(tissue, inset, extra=extra, size=size, seed=seed, **style)
        encoded = cv2.imencode(".jpg", layout.pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, choose([70, 90, 100])])[1]
        area = find_scope_area(RgbBuffer(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)))
        mask = area.rasterise_mask(Box.from_size(*size), *size) if area else np.zeros(size[::-1], bool)
        is_outside = cv2.dilate(layout.scope_mask.view(np.uint8), np.ones((5, 5), np.uint8)) == 0
        leaked_count = np.count_nonzero(mask & is_outside & layout.private_mask)
        rows[extra].append((leaked_count > LEGIBLE_PIXEL_COUNT, 1 - mask[layout.scope_mask].mean()))
    for extra, measurements in rows.items():
        leaks, losses = np.array(measurements).T
        print(f"{extra}: {leaks.sum():.0f} of {len(leaks)} leak; {losses.mean():.1%} lost, at worst {losses.max():.1%}")


def measure_cost(video_path: Path) -> None:
    predictor = endolens.load()
    for save in (None, ()):
        times_s = defaultdict(list)
        for redact in (False, True, True, False) * REPEAT_COUNT:
            with tempfile.TemporaryDirectory() as directory:
                start_s = time.process_time()
                run_batch(predictor, [video_path], Path(directory), BatchSettings(save=save, redact=redact))
                times_s[redact].append(time.process_time() - start_s)
        ratio = np.median(np.divide(times_s[True], times_s[False]))
        print(f"{'default outputs' if save is None else '--save none'}: {ratio:.3f} times the CPU time of --no-redact")


if __name__ == "__main__":
    configure_process_threads()
    tissue_directory, photograph_directory, video = map(Path, sys.argv[1:])
    measure_accuracy(list_image_files(tissue_directory), list_image_files(photograph_directory))
    measure_cost(video)
