"""The five standard polyp test sets: how to identify them, and what the papers report on them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from endolens.evaluation.score_table import ScoreTable
from endolens.metrics.restoration import MAX_PSNR_DB


class StandardSet(NamedTuple):
    name: str
    frame_count: int
    mean_pixel_count: int
    signature: tuple[float, float, float, float]
    """The mean and standard deviation of the masks' area fractions, and the deviation of their centres in x and y."""


STANDARD_SETS = (
    StandardSet("Kvasir", 100, 340_034, (0.14991, 0.12738, 0.12532, 0.13523)),
    StandardSet("CVC-ClinicDB", 62, 110_592, (0.07988, 0.08087, 0.15225, 0.13843)),
    StandardSet("CVC-ColonDB", 380, 287_000, (0.07449, 0.10070, 0.17958, 0.16771)),
    StandardSet("ETIS", 196, 1_183_350, (0.04528, 0.05806, 0.19307, 0.17027)),
    StandardSet("CVC-300", 60, 287_000, (0.03361, 0.02553, 0.13928, 0.14659)),
)
_TOLERANCE = 2e-4
"""Resizing a set to 224² changes its signature by less than this; replacing one frame usually changes it by more."""

# In the order of STANDARD_SETS.
_DICE_ONLY = {"PraNet": (0.898, 0.899, 0.712, 0.628, 0.871), "Polyp-PVT": (0.917, 0.937, 0.808, 0.787, 0.900)}
_PFNET_SCORES = {
    "dice": (0.9234, 0.9309, 0.8169, 0.7727, 0.8868),
    "iou": (0.8732, 0.8826, 0.7391, 0.6938, 0.8196),
    "row_hd": (6.4021, 3.7617, 6.2720, 8.4027, 4.9909),
}
_ENDOCAVER_DEGRADED = {
    "Kvasir": {"dice": 0.889, "iou": 0.803, "recall": 0.872, "psnr": 23.10},
    "CVC-ClinicDB": {"dice": 0.782, "iou": 0.644, "recall": 0.764},
    "CVC-ColonDB": {"dice": 0.702, "iou": 0.552, "recall": 0.711},
}
_ENDOCAVER_CLEAN = {"Kvasir": {"dice": 0.9221}}


def describe_standard_set(table: ScoreTable, centres: NDArray[np.float64], protocol_name: str) -> dict[str, Any]:
    """Identify a standard test set by its masks alone, whatever their names, order or format.

    Args:
        table: The dataset's scores.
        centres: (frames, 2), the x and y of each mask's centroid, as fractions of the frame.
        protocol_name: The protocol of `table`.

    Returns:
        `standard_set`, its name or None; and `published`, the papers' scores, each with how its method differs.
    """
    signature = table.target_fraction.mean(), table.target_fraction.std(), *centres.std(axis=0)
    for known in STANDARD_SETS if len(table.class_names) == 1 and table.has_target.all() else ():
        if len(table.names) == known.frame_count and np.allclose(signature, known.signature, rtol=0, atol=_TOLERANCE):
            keys, rows = ("model", "source", "scores", "differences"), _list_published_rows(known, table, protocol_name)
            return {"standard_set": known.name, "published": [dict(zip(keys, row, strict=True)) for row in rows]}
    return {"standard_set": None, "published": []}


def _list_published_rows(known: StandardSet, table: ScoreTable, protocol_name: str) -> Iterator[tuple[Any, ...]]:
    def describe_protocol(name: str) -> str:
        clause = "as this evaluation is" if name == protocol_name else f"this evaluation under {protocol_name}"
        return f"under the {name} protocol, {clause}."

    is_degraded = np.any(table["input_psnr"] < MAX_PSNR_DB)
    if not is_degraded:
        index, data = STANDARD_SETS.index(known), "Trained on the 1,450 standard frames."
        is_resized = abs(table.pixel_count.mean() / known.mean_pixel_count - 1) > 0.001
        size = " Scored at the masks' original size, unlike this evaluation." if is_resized else ""
        for name, dice in _DICE_ONLY.items():
            yield name, "as usually quoted", {"dice": dice[index]}, f"{data} Scored {describe_protocol('pranet')}{size}"
        protocol = "Protocol not stated; its Dice is probably the soft Dice here, and its HD the row-wise distance."
        scores = {name: values[index] for name, values in _PFNET_SCORES.items()}
        yield "PFNet", "Fu et al., Scientific Reports 15:42793, 2025", scores, f"{data} {protocol}{size}"
    if endocaver := (_ENDOCAVER_DEGRADED if is_degraded else _ENDOCAVER_CLEAN).get(known.name):
        frames = "" if known.name == "CVC-ColonDB" else " Its test frames are not identified, and may not be these."
        recipe = " Its degradation settings are not published." if is_degraded else ""
        differences = f"Trained on Kvasir alone. Probably scored {describe_protocol('endocaver')}{frames}{recipe}"
        yield "EndoCaver", "arXiv 2601.22537", endocaver, differences
