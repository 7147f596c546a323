"""Scores on held-out frames, with the post-processing of `predict` but at the network's input size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endolens.core.parallel import map_in_order
from endolens.metrics import ConfusionCounts, compute_dice, convert_mse_to_psnr, is_false_alarm
from endolens.models.network import Network
from endolens.training.calibration import (
    OPERATING_POINTS,
    OperatingPoint,
    count_predicted_pixels,
    select_operating_point,
)
from endolens.training.config.recipe import Recipe
from endolens.training.data.batches import degrade_batch
from endolens.training.data.frame_cache import FrameCache
from endolens.training.devices import create_autocast, select_precision

METRICS = ("score", "dice", "false_alarm_rate", "psnr", "degraded_dice", "degraded_false_alarm_rate", "degraded_psnr")
DEGRADATION_SEED = 20_000
"""Every validation of every run has the same degradations."""


class ValidationBatch(NamedTuple):
    image: Tensor
    clean: Tensor
    labels: Tensor
    """As in `CachedBatch`."""
    logits: Tensor
    restored: Tensor | None


@torch.no_grad()
def predict_batches(network: Network, frames: FrameCache, recipe: Recipe, degrade: bool) -> Iterator[ValidationBatch]:
    """Yield the outputs of `network` on all `frames` in order, or with `degrade` on a degraded copy of each."""
    device, generator = frames.device, torch.Generator().manual_seed(DEGRADATION_SEED)
    degradation = recipe.degradation.model_copy(update={"probability": 1.0})
    # A CPU predicts in float32, and larger batches do not fit its cache.
    batch_size, setting = (32, recipe.machine.precision) if device.type == "cuda" else (2, "float32")
    for start in range(0, len(frames), batch_size):
        images, labels, is_paired = frames.get_batch(np.arange(start, min(start + batch_size, len(frames))))
        clean, image = images[:, :3] / 255, images[:, -3:] / 255
        if degrade:
            image = torch.where(is_paired, image, degrade_batch(image, degradation, generator))
        with create_autocast(device, select_precision(device, setting)):
            outputs = network(image.contiguous(memory_format=torch.channels_last))
        restored = None if outputs.restored is None else outputs.restored.clamp(0, 1)
        yield ValidationBatch(image, clean, labels, outputs.logits, restored)


def get_metric_key(metric: str, class_name: str, class_count: int) -> str:
    """Return the key of one class's `metric`: `metric/NAME`, or `metric` alone for the only class."""
    return f"{metric}/{class_name}" if class_count > 1 else metric


def validate_network(
    network: Network, frames: FrameCache, recipe: Recipe, class_names: Sequence[str] = ("",)
) -> dict[str, float]:
    """Return the metrics as means over the classes, and each class's metrics and operating point by `get_metric_key`.

    `dice` is the mean over frames that show the class. `score`, which ranks checkpoints, also counts false alarms.
    """
    counts, class_metrics = {}, {}
    values: dict[str, list[float]] = defaultdict(list)
    for prefix in ("", "degraded_") if recipe.validation.degraded else ("",):
        counts[prefix], mse = _measure_frames(network, frames, recipe, degrade=bool(prefix))
        values[f"{prefix}psnr"] += convert_mse_to_psnr(np.array(mse)).tolist()
    score_frames = compute_dice if len(class_names) == 1 else _compute_penalised_dice
    for index, name in enumerate(class_names):
        class_counts = {prefix: ConfusionCounts(*(each[:, index] for each in view)) for prefix, view in counts.items()}
        metrics, operating_point = _score_class(class_counts, frames.truth_fractions[:, index] > 0, score_frames)
        for metric, value in metrics.items():
            values[metric].append(value)
        for metric, value in (metrics | operating_point._asdict()).items():
            class_metrics[get_metric_key(metric, name, len(class_names))] = value
    means = {metric: np.mean(values[metric]) for metric in METRICS if values[metric]}
    return {key: round(float(value), 5) for key, value in (means | class_metrics).items()}


def _compute_penalised_dice(counts: ConfusionCounts) -> NDArray[np.float64]:
    """Return (frames, operating points) values whose mean is total Dice / (frames with the class + false alarms / 2).

    Each of several classes is absent from most frames, so the plain mean would be highest for predicting nothing.
    The values are the ratio's linearisation, so that their standard error is that of the ratio.
    """
    has_target = counts.tp + counts.fn > 0
    dice, weights = compute_dice(counts) * has_target, has_target + is_false_alarm(counts) / 2
    mean_weight = np.maximum(weights.mean(0), 1e-9)
    ratio = dice.mean(0) / mean_weight
    return ratio + (dice - ratio * weights) / mean_weight


def _score_class(
    counts: dict[str, ConfusionCounts], has_target: NDArray[np.bool_], score_frames: Callable[[ConfusionCounts], Any]
) -> tuple[dict[str, float], OperatingPoint]:
    """`counts` holds (frames, operating points) arrays for each metric prefix. A metric with no frames is left out."""
    scores = np.mean([score_frames(view) for view in counts.values()], axis=0)
    index = select_operating_point(scores)
    values = {"score": scores[:, index]}
    for prefix, view in counts.items():
        values[f"{prefix}dice"] = compute_dice(view)[has_target, index]
        values[f"{prefix}false_alarm_rate"] = is_false_alarm(view)[~has_target, index]
    return {name: each.mean() for name, each in values.items() if each.size}, OPERATING_POINTS[index]


def _measure_frames(
    network: Network, frames: FrameCache, recipe: Recipe, degrade: bool
) -> tuple[ConfusionCounts, list[float]]:
    """Return counts as fractions of the whole frame, (frames, classes, operating points), and each frame's MSE."""

    def count_frame(maps: tuple[np.ndarray, np.ndarray]) -> list[np.ndarray]:
        probabilities, (*truths, ignored) = maps
        return [count_predicted_pixels(*pair, ignored) for pair in zip(probabilities, truths, strict=True)]

    mse: list[float] = []
    counts: list[list[np.ndarray]] = []
    for batch in predict_batches(network, frames, recipe, degrade):
        if batch.restored is not None:
            mse += (batch.restored - batch.clean).square().mean((1, 2, 3)).tolist()
        probabilities = batch.logits.sigmoid().contiguous().cpu().numpy()
        counts += map_in_order(count_frame, zip(probabilities, batch.labels.cpu().numpy(), strict=True))
    predicted, tp = np.moveaxis(np.array(counts), 2, 0) * frames.field_fractions[:, None, None] / frames.size**2
    truth = frames.truth_fractions[..., None]
    return ConfusionCounts(tp, predicted - tp, truth - tp, 1 - truth - predicted + tp), mse
