"""The smoothing stage of a video: the outlines of each class, and the restoration."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from endolens.inference.video.smoothing.outlines import OutlineHistory, smooth_outlines
from endolens.inference.video.smoothing.restoration import RestorationHistory, smooth_restoration
from endolens.modelfile.info import ClassSpec
from endolens.results.result import Result


class Smoother:
    """Smooths the results of one video, in order. It counts analysed frames and not seconds, so any stride works.

    Args:
        classes: The predictor's classes, with their operating points.
    """

    def __init__(self, classes: Sequence[ClassSpec]) -> None:
        self._classes = classes
        self._outlines: list[OutlineHistory | None] = [None] * len(classes)
        self._restoration: RestorationHistory | None = None

    def update(self, result: Result) -> None:
        """Set the `findings` of the next analysed frame, and smooth its `logits` and `restoration_residual`.

        After a cut, and next to a frame without a scope image, the result equals that of the frame alone.
        """
        motion = None if result.motion is None or result.motion.is_cut else result.motion
        findings, planes = [], []
        for index, (spec, logits) in enumerate(zip(self._classes, result.logits, strict=True)):
            presence = None if result.presence is None else result.presence[index]
            regions, plane, self._outlines[index] = smooth_outlines(
                logits, presence, result.field, spec, motion, self._outlines[index]
            )
            findings += [replace(region, class_index=index, class_name=spec.name) for region in regions]
            planes.append(plane)
        result.findings, result.logits = sorted(findings, key=lambda finding: -finding.confidence), np.stack(planes)
        if result.is_blanked:
            self._restoration = None
        elif result.restoration_residual is not None:
            result.restoration_residual, self._restoration = smooth_restoration(result, motion, self._restoration)

    def get_state(self) -> dict[str, Any]:
        """Return the arrays from which `set_state` continues this video."""
        return {
            "outlines": [history and history._asdict() for history in self._outlines],
            "restoration": self._restoration and self._restoration._asdict(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue from the result of `get_state`."""
        self._outlines = [fields and OutlineHistory(**fields) for fields in state["outlines"]]
        self._restoration = state["restoration"] and RestorationHistory(**state["restoration"])
