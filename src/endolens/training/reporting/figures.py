"""The figures of a finished run: its curves, and its predictions on a few frames."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from endolens.core.arrays import Box, Pixels
from endolens.core.files import write_atomically
from endolens.datasets.samples import Sample
from endolens.media.images import write_image
from endolens.media.resizing import resize_image
from endolens.modelfile.info import ModelInfo
from endolens.models.network import Network
from endolens.results.findings import find_regions
from endolens.results.overlay import get_class_color
from endolens.training.checkpoint import TrainingState
from endolens.training.config.recipe import Recipe
from endolens.training.data.frame_cache import FrameCache
from endolens.training.validation import ValidationBatch, predict_batches

SAMPLE_COUNT, TILE_SIZE, MAX_POINT_COUNT = 6, 256, 100
CAPTION_HEIGHT, WHITE = 21, (255, 255, 255)


def draw_curves(path: Path, state: TrainingState) -> None:
    """Plot each loss term and the validation metrics against the step."""
    figure = Figure((10, 3.8), layout="constrained")
    losses, scores = figure.subplots(1, 2, sharex=True)
    names = list(state.losses[-1])
    rows = np.array([[row[name] for name in names] for row in state.losses])
    steps, *terms = np.array([chunk.mean(0) for chunk in np.array_split(rows, min(len(rows), MAX_POINT_COUNT))]).T
    for name, values in zip(names[1:], terms, strict=True):
        losses.plot(steps, values, label=name.replace("_", " "))
    losses.set(title="Training loss", xlabel="step", ylim=(0, None))
    losses.legend()
    best = state.best_validation
    scores.set(title="Validation" if "score" in best else "No validation frames", xlabel="step", ylim=(0, 1))
    for name in filter(best.__contains__, ("dice", "degraded_dice", "false_alarm_rate")):
        points = [(result["step"], result[name]) for result in state.validations]
        scores.plot(*zip(*points, strict=True), ".-", label=name.replace("_", " ").replace("dice", "Dice"))
    for key in (key for key in best if key.startswith("dice/")):
        points = [(result["step"], result[key]) for result in state.validations]
        scores.plot(*zip(*points, strict=True), ".--", linewidth=1, label=f"Dice, {key.partition('/')[2]}")
    scores.axvline(best["step"], color="grey", linestyle=":", label="kept")
    for text in scores.legend().get_texts():
        text.set_parse_math(False)  # a class name may contain dollar signs
    with write_atomically(path) as partial_path:
        figure.savefig(partial_path, dpi=110)


def select_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the evenly spaced frames that samples.jpg shows."""
    return [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, SAMPLE_COUNT).astype(int))]


def draw_samples(path: Path, network: Network, info: ModelInfo, frames: FrameCache, recipe: Recipe) -> None:
    """Write a column for each frame.

    Several classes get a row for the truth and a legend. A network that restores gets rows of degraded and restored
    frames.
    """
    batches, rows, legend = list(predict_batches(network, frames, recipe, degrade=False)), {}, []
    if len(info.classes) > 1:
        pairs = (pair for batch in batches for pair in zip(batch.image, batch.labels.cpu().numpy(), strict=True))
        rows["truth"] = [_draw_truth(_to_tile(image), labels) for image, labels in pairs]
        legend = _draw_legend(info.class_names, len(frames))
    caption = "found" if legend else "white: truth   cyan: found"
    rows[caption] = [tile for batch in batches for tile in _draw_predictions(batch, info)]
    if info.restores:
        batches = list(predict_batches(network, frames, recipe, degrade=True))
        rows["degraded"] = [tile for batch in batches for tile in _draw_predictions(batch, info)]
        rows["restored"] = [_to_tile(image) for each in batches if each.restored is not None for image in each.restored]
    for caption, tiles in rows.items():
        tiles[0][:CAPTION_HEIGHT] = _draw_caption(caption)
    write_image(path, np.vstack([*map(np.hstack, rows.values()), *legend]))


def _to_tile(image: Tensor) -> Pixels:
    return resize_image((image * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy(), TILE_SIZE, TILE_SIZE)


def _draw_truth(tile: Pixels, labels: Pixels) -> Pixels:
    """Outline each class's mask in its colour or, if there is one class, in white."""
    for index, mask in enumerate(labels[:-1]):
        resized = (resize_image(mask, TILE_SIZE, TILE_SIZE) > 127).view(np.uint8)
        color = get_class_color(index) if len(labels) > 2 else WHITE
        cv2.polylines(tile, cv2.findContours(resized, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], True, color, 2)
    return tile


def _draw_predictions(batch: ValidationBatch, info: ModelInfo) -> list[Pixels]:
    tiles, box = list(map(_to_tile, batch.image)), Box.from_size(TILE_SIZE, TILE_SIZE)
    all_logits = batch.logits.contiguous().cpu().numpy()
    for tile, labels, logits in zip(tiles, batch.labels.cpu().numpy(), all_logits, strict=True):
        if len(info.classes) == 1:
            _draw_truth(tile, labels)
        for index, spec in enumerate(info.classes):
            for finding in find_regions(logits[index], box, spec.threshold, spec.min_confidence):
                cv2.polylines(tile, finding.outlines, True, get_class_color(index), 2)
    return tiles


def _draw_caption(text: str, color: tuple[int, int, int] = WHITE) -> Pixels:
    caption = np.zeros((CAPTION_HEIGHT, TILE_SIZE, 3), np.uint8)
    cv2.putText(caption, text, (5, 15), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA)
    return caption


def _draw_legend(class_names: Sequence[str], column_count: int) -> list[Pixels]:
    """Return rows of `column_count` captions: each class's index in a mask and its name, in its colour."""
    captions = [_draw_caption(f"{index + 1} {name}", get_class_color(index)) for index, name in enumerate(class_names)]
    captions += [_draw_caption("")] * (-len(captions) % column_count)
    return [np.hstack(captions[start : start + column_count]) for start in range(0, len(captions), column_count)]
