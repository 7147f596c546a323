"""Dice of the review tools against a dataset's masks: outlining.py boxes|propagation DATASET [--model NAME].

boxes: a box around each region of 100 pixels or more, tight and with the errors of a drawn one.
propagation: each frame's mask, carried forwards. The dataset has a subdirectory for each video.
"""

import argparse
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

import endolens
from endolens.core.arrays import Box, Mask
from endolens.datasets import Dataset, open_dataset
from endolens.inference import Predictor, outline_box, propagate_outline

MIN_REGION_PIXELS = 100
BOX_MARGINS = {"tight": (0, 0), "drawn": (-0.03, 0.15)}
"""The range of each side's outward offset, as a fraction of the region's width or height."""
FRAME_COUNT = 3


def compute_dice(mask: Mask, truth: Mask) -> float:
    return 2 * np.count_nonzero(mask & truth) / (np.count_nonzero(mask) + np.count_nonzero(truth))


def measure_boxes(predictor: Predictor, dataset: Dataset) -> Iterator[tuple[str, float]]:
    rng = np.random.default_rng(0)
    for sample in dataset.samples:
        image, mask, _ = sample.read()
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        for label in np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= MIN_REGION_PIXELS) + 1:
            region, tight = labels == label, Box.from_rect(*stats[label, :4].tolist())
            for kind, margins in BOX_MARGINS.items():
                offsets = rng.uniform(*margins, 4) * (-1, -1, 1, 1) * (tight.size * 2)
                box, start = Box(*np.rint(tight + offsets).astype(int).tolist()), time.process_time()
                outline = outline_box(predictor, image, box)
                yield "CPU seconds for each box", time.process_time() - start
                yield f"Dice, {kind} box", compute_dice(outline, region)
                center = ((box.x0 + box.x1 - 1) / 2, (box.y0 + box.y1 - 1) / 2)
                ellipse = cv2.ellipse(np.zeros(mask.shape, np.uint8), (center, box.size, 0), 1, -1) > 0
                yield f"Dice, {kind} box's ellipse", compute_dice(ellipse, region)


def measure_propagation(predictor: Predictor, dataset: Dataset) -> Iterator[tuple[str, float]]:
    for _, samples in itertools.groupby(dataset.samples, lambda sample: sample.image.parent):
        images, masks, _ = zip(*(sample.read() for sample in samples), strict=True)
        for start in (index for index in range(0, len(masks), FRAME_COUNT) if masks[index].any()):
            proposals = propagate_outline(predictor, images[start : start + FRAME_COUNT + 1], masks[start])
            for distance, proposal in enumerate(proposals, 1):
                yield f"Dice at {distance}, propagated", compute_dice(proposal, masks[start + distance])
                yield f"Dice at {distance}, copied", compute_dice(masks[start], masks[start + distance])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tool", choices=["boxes", "propagation"])
parser.add_argument("dataset", type=Path)
parser.add_argument("--model", default="lite")
arguments = parser.parse_args()
cv2.setNumThreads(1)
measure = measure_boxes if arguments.tool == "boxes" else measure_propagation
results = defaultdict(list)
for name, value in measure(endolens.load(arguments.model, threads=1), open_dataset(arguments.dataset)):
    results[name].append(value)
for name, values in results.items():
    print(f"{name}: mean {np.mean(values):.3f}, maximum {max(values):.3f}, of {len(values)}")
