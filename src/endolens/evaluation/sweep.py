"""A model's scores at increasing severities of blur, fog and glare."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from endolens.core.arrays import Box, Pixels
from endolens.core.parallel import map_in_order
from endolens.core.progress import track_progress
from endolens.datasets.samples import Dataset, Sample
from endolens.evaluation.classes import ScoredClasses
from endolens.evaluation.protocols import STANDARD, score_boxes
from endolens.evaluation.score_table import COLUMNS, ScoreTable
from endolens.evaluation.sources import split_planes
from endolens.inference.predictor import Predictor
from endolens.media.resizing import fit_size, resize_image
from endolens.metrics.counts import compute_count_metrics, count_pixels, is_false_alarm
from endolens.metrics.detection import match_regions
from endolens.metrics.maps import resize_mask
from endolens.metrics.restoration import psnr

DEGRADATIONS = ("blur", "fog", "glare")
SEVERITIES = (0, 0.5, 1, 1.5, 2)
SEED = 0
MAX_IMAGE_SIZE = 512
"""Larger frames are downscaled first: the networks' inputs are smaller, and degradation's cost is per pixel."""
_METRICS = ("dice", "iou", "polyp_sensitivity", "false_alarm_rate", "psnr", "input_psnr")


def run_sweep(
    dataset: Dataset, predictor: Predictor, classes: ScoredClasses, groups: list[str] | None = None
) -> dict[str, Any]:
    """Return the `sweep` entry of summary.json, with means over `classes`. Needs the [train] extra.

    A frame's clean target, if it has one, is what is degraded. `groups` has each frame's video or patient.
    """
    values = np.empty((len(DEGRADATIONS), len(SEVERITIES), len(classes.names), len(dataset), len(COLUMNS)))
    sweep_sample = partial(_sweep_sample, predictor, classes.model_indices)
    with track_progress(f"{dataset.name}, sweep", len(dataset)) as advance:
        for row, scores in enumerate(map_in_order(sweep_sample, dataset.samples)):
            values[..., row, :] = scores
            advance(1)
    names = [sample.name for sample in dataset.samples]
    steps = {
        kind: [ScoreTable(names, classes.names, step, groups).estimate_metrics(STANDARD, _METRICS) for step in rows]
        for kind, rows in zip(DEGRADATIONS, values, strict=True)
    }
    settings = {"protocol": STANDARD.name, "seed": SEED, "longest_side": MAX_IMAGE_SIZE, "severities": list(SEVERITIES)}
    return settings | {"degradations": steps}


def _sweep_sample(predictor: Predictor, class_indices: list[int], sample: Sample) -> NDArray[np.float64]:
    """Return the (degradations, severities, classes, columns) scores of one frame."""
    from endolens.degradation.arrays import degrade_pixels

    image, clean = sample.read_images()
    size = fit_size(image.shape[1], image.shape[0], MAX_IMAGE_SIZE)
    reference, target = resize_image(image if clean is None else clean, *size), sample.read_target()
    ignored = None if target.ignored is None else resize_mask(target.ignored, *size)
    truths = [resize_mask(plane, *size) for plane in split_planes(target.mask)]
    scale = np.divide(size, image.shape[1::-1])
    class_boxes = [[_scale_box(box, scale) for box in target.get_boxes(index)] for index in range(len(truths))]

    def score_image(image: Pixels) -> NDArray[np.float64]:
        result, rows = predictor(image, alone=False), []
        psnr_scores = {}
        if (restored := result.restored) is not None and (ignored is None or not ignored.all()):
            psnr_scores = {"psnr": psnr(restored, reference, ignored), "input_psnr": psnr(image, reference, ignored)}
        for index, truth, boxes in zip(class_indices, truths, class_boxes, strict=True):
            mask = split_planes(result.mask)[index]
            if boxes:
                scores = score_boxes(mask, truth, boxes, ignored).scores | psnr_scores
            else:
                counts = count_pixels(mask, truth, ignored)
                scores = counts._asdict() | match_regions(mask, truth).count_detections() | psnr_scores
                if sum(counts):  # otherwise every pixel is ignored
                    scores |= compute_count_metrics(counts) | {"false_alarm": is_false_alarm(counts)}
            rows.append([scores.get(column) for column in COLUMNS])
        return np.array(rows, np.float64)

    scores = np.tile(score_image(reference), (len(DEGRADATIONS), len(SEVERITIES), 1, 1))
    for row, column in product(range(len(DEGRADATIONS)), range(1, len(SEVERITIES))):
        degraded = degrade_pixels(reference, DEGRADATIONS[row], SEVERITIES[column], f"{SEED}/{sample.name}")
        scores[row, column] = score_image(degraded)
    return scores


def _scale_box(box: Box, scale: NDArray[np.float64]) -> Box:
    return Box(*map(int, [*np.floor(box[:2] * scale), *np.ceil(box[2:] * scale)]))
