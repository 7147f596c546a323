"""Smoothing's effect on generated pans, and the cost of the video stages.

Usage: smoothing.py outlines DATASET | smoothing.py restoration DATASET | smoothing.py cost VIDEO
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

import endolens
from endolens.core.arrays import Mask, Pixels
from endolens.core.parallel import configure_process_threads, map_in_order
from endolens.datasets.folder import open_datasets
from endolens.media.sources import open_clip
from endolens.metrics.counts import compute_dice, count_pixels
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

FRAME_COUNT, PAN_PIXELS_PER_FRAME, NOISE_SIGMA, EXPOSURE_FLICKER = 40, 1.3, 4, 0.05
MAX_HARD_DICE, MAX_PAN_COUNT = 0.8, 16
FOG_PAN_COUNT, FOG_OPACITY, FOG_LEVEL = 4, 0.35, 215
REPEAT_COUNT = 2


def list_offsets(seed: int) -> list[np.ndarray]:
    """Return each frame's sub-pixel (x, y) offset, along a line through (0, 0) in a random direction."""
    angle = np.random.default_rng(seed).uniform(0, 2 * np.pi)
    step = PAN_PIXELS_PER_FRAME * np.array([np.cos(angle), np.sin(angle)])
    return [(index - FRAME_COUNT / 2) * step for index in range(FRAME_COUNT)]


def shift_image(image: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Return `image` as float32, moved by `offset`."""
    matrix = np.column_stack([np.eye(2), offset])
    return cv2.warpAffine(image.astype(np.float32), matrix, image.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def generate_pan(image: Pixels, seed: int, exposure_flicker: float) -> Iterator[Pixels]:
    """Yield the frames of a slow pan over `image`, with sensor noise."""
    random = np.random.default_rng(seed)
    for offset in list_offsets(seed):
        exposed = shift_image(image, offset) * (1 + random.uniform(-exposure_flicker, exposure_flicker))
        yield (exposed + NOISE_SIGMA * random.standard_normal(image.shape, np.float32)).clip(0, 255).astype(np.uint8)


def compute_mask_dice(first: Mask, second: Mask) -> float:
    return float(compute_dice(count_pixels(first, second)))


def measure_outlines(path: Path) -> None:
    """Pan over hard polyps: those on which the model has a finding and a Dice below MAX_HARD_DICE."""
    predictor, samples = endolens.load(), open_datasets([path])[0].samples
    hard_samples = [
        sample
        for sample, result in zip(samples, predictor.map((each.image for each in samples), restore=False), strict=True)
        if result.findings
        and (truth := sample.read_mask()).any()
        and compute_mask_dice(result.mask, truth) < MAX_HARD_DICE
    ]
    hard_samples = hard_samples[:: -(-len(hard_samples) // MAX_PAN_COUNT)]
    for smoothing in (False, True):
        changes, dice_scores = [], []
        for seed, sample in enumerate(hard_samples):
            image, truth, _ = sample.read()
            results = predictor.stream(generate_pan(image, seed, EXPOSURE_FLICKER), restore=False, smoothing=smoothing)
            masks = [shift_image(each.mask, -at) > 0.5 for each, at in zip(results, list_offsets(seed), strict=True)]
            changes += [1 - compute_mask_dice(*pair) for pair in pairwise(masks) if np.any(pair)]
            dice_scores += [compute_mask_dice(mask, truth) for mask in masks]
        print(f"{smoothing=}: {len(hard_samples)} pans, change {np.mean(changes):.4f}, Dice {np.mean(dice_scores):.3f}")


def measure_restoration(path: Path) -> None:
    """Pan over fogged frames. Flicker is the mean absolute change of the mean grey level between frames."""
    predictor, samples = endolens.load(), open_datasets([path])[0].samples
    images = [sample.read().image for sample in samples[:: -(-len(samples) // FOG_PAN_COUNT)]]
    for smoothing in (False, True):
        flickers = []
        for seed, image in enumerate(images):
            frames = generate_pan(image + FOG_OPACITY * (FOG_LEVEL - image.astype(np.float32)), seed, 0)
            means = [
                (each.image.mean(), each.restored.mean()) for each in predictor.stream(frames, smoothing=smoothing)
            ]
            flickers.append(np.abs(np.diff(means, axis=0)).mean(axis=0))
        inputs, outputs = np.transpose(flickers)
        ratios = f"{outputs.sum() / inputs.sum():.2f} times the input's flicker, at worst {max(outputs / inputs):.2f}"
        print(f"{smoothing=}: {ratios}")


def measure_cost(path: Path) -> None:
    """Compare `predict --save none` with decoding the video and running the model on each frame as a still."""
    predictor, times_s = endolens.load(), np.zeros(2)

    def run_stills() -> None:
        with open_clip(path) as clip:
            for _ in map_in_order(lambda frame: predictor(frame.buffer, restore=False, alone=False), clip):
                pass

    def run_predict() -> None:
        with tempfile.TemporaryDirectory() as directory:
            run_batch(predictor, [path], Path(directory), BatchSettings(save=()))

    run_predict()  # warm-up
    for index in (0, 1, 1, 0) * REPEAT_COUNT:
        start_s = time.process_time()
        (run_stills, run_predict)[index]()
        times_s[index] += time.process_time() - start_s
    print(f"The video stages and the outputs take {1 - times_s[0] / times_s[1]:.1%} of predict's CPU time")


if __name__ == "__main__":
    configure_process_threads()
    measurements = {"outlines": measure_outlines, "restoration": measure_restoration, "cost": measure_cost}
    measurements[sys.argv[1]](Path(sys.argv[2]))
