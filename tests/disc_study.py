"""A model that outlines green pixels, and inputs with known tracks, for the tests of the workspace."""

from pathlib import Path

import cv2
import numpy as np
from clips import write_video
from color_model import CYAN, GREEN, draw_discs

from endolens.inference.predictor import Predictor
from endolens.inference.runtimes.base import RuntimeOutputs
from endolens.media.images import write_image
from endolens.modelfile.info import ModelInfo

WIDTH, HEIGHT, FRAME_COUNT, RADIUS = 160, 120, 60, 14
DISCS = [((30, 30), range(0, 20)), ((125, 90), range(10, 30)), ((30, 95), range(25, 40)), ((125, 25), range(36, 50))]
"""The centre and the frames of each track of a.mp4."""
TISSUE = cv2.resize(
    np.random.default_rng(0).integers(-25, 25, (12, 16, 1)) + np.array([170.0, 80, 70]), (WIDTH, HEIGHT)
)
TISSUE = TISSUE.astype(np.uint8)


class GreenRuntime:
    """The logits are 20 (G - R) - 4, blurred, so that an outline depends on the threshold."""

    info = ModelInfo(architecture="lite", options={}, input_size=64, restores=False, parameters=1, gmac=0.0)
    concurrency, path = 1, Path(__file__)

    def __init__(self):
        self.call_count = 0

    def run(self, image, *, restore, alone):
        self.call_count += 1
        logits = 20 * (image[..., 1] / np.float32(255) - image[..., 0] / np.float32(255)) - 4
        return RuntimeOutputs(cv2.GaussianBlur(logits, (0, 0), 2)[None], None, None)


def create_predictor():
    return Predictor(GreenRuntime(), crop=False)


def draw_frame(index):
    discs = zip(DISCS, (GREEN, GREEN, CYAN, CYAN), strict=True)  # the tracker joins discs that look the same
    return draw_discs(TISSUE, *((center, RADIUS, color) for (center, frames), color in discs if index in frames))


def write_inputs(directory):
    """Write a.mp4 with four tracks, b.png with two findings, and c.png with none."""
    directory.mkdir(parents=True)
    write_video(directory / "a.mp4", [draw_frame(index) for index in range(FRAME_COUNT)], options={"g": "12"})
    write_image(directory / "b.png", draw_frame(12))
    write_image(directory / "c.png", draw_frame(55))
    return directory
