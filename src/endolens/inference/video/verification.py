"""A second model's check of findings: every finding of a still, and the best frames of a video's tracks."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from endolens.core.arrays import Box, Pixels
from endolens.core.errors import UsageError
from endolens.inference.runtimes.base import Runtime
from endolens.results.findings import Finding, find_class_regions
from endolens.results.result import Result

MIN_OVERLAP = 0.25
"""Two findings agree if their intersection is this fraction of the smaller one."""
FIRST_RETRY_S, RETRY_FACTOR, MAX_RETRY_S = 0.2, 3, 4.0
"""The exponential backoff between the checks of a rejected track."""


@dataclass(eq=False)
class VerifierInput:
    """One frame, as the verifier's network reads it."""

    crop: Pixels
    field: Box
    findings: list[Finding] | None = None
    """The verifier's findings, once it has run. Tracks with the same best frame share the run."""


class Verifier:
    """Checks findings with a second model, at that model's own operating point. Thread-safe.

    Args:
        runtime: The second model.
        class_names: The classes of the first model. Those that the second model lacks are not checked.
    """

    def __init__(self, runtime: Runtime, class_names: Sequence[str]) -> None:
        self.runtime = runtime
        self.class_names = frozenset(class_names) & set(runtime.info.class_names)
        if not self.class_names:
            raise UsageError(
                f"{runtime.path.name} cannot verify this model: it finds {runtime.info.target}, and the model finds "
                f"{', '.join(class_names)}. Choose a verifier that has a class of the same name, or none."
            )

    def create_input(self, result: Result) -> VerifierInput:
        """Return the field of view of `result` at the verifier's input size."""
        size = self.runtime.info.input_size
        return VerifierInput(result.buffer.crop_and_resize(result.field, size, size), result.field)

    def find_matches(self, finding: Finding, frame: VerifierInput, *, alone: bool = True) -> list[Finding]:
        """Return the verifier's findings in `frame` that agree with `finding`. `alone` is as in `Runtime.run`."""
        if frame.findings is None:
            outputs = self.runtime.run(frame.crop, restore=False, alone=alone)
            frame.findings = find_class_regions(
                outputs.logits, frame.field, self.runtime.info.classes, outputs.presence
            )
        return [each for each in frame.findings if each.class_name == finding.class_name and _overlaps(each, finding)]

    def redraw_findings(self, result: Result, *, alone: bool) -> list[Finding]:
        """Return a still's findings with the verifier's outlines, and without those that it rejects.

        Each keeps the first model's confidence: the highest, if one outline replaces several findings.
        """
        frame, findings, used_ids = None, [], set()
        for finding in result.findings:
            if finding.class_name not in self.class_names:
                findings.append(finding)
                continue
            frame = frame or self.create_input(result)
            for match in self.find_matches(finding, frame, alone=alone):
                if id(match) not in used_ids:
                    used_ids.add(id(match))
                    findings.append(replace(match, confidence=finding.confidence, class_index=finding.class_index))
        return findings


class BestFrame(NamedTuple):
    """A track's best frame since its last check."""

    rank: tuple[bool, float]
    finding: Finding
    frame: VerifierInput


def rank_frame(result: Result, finding: Finding) -> tuple[bool, float]:
    """Return the sort key of a track's frames: a detection in a usable view first, and then the confidence."""
    return result.quality.problem is None and not finding.is_carried, finding.confidence


@dataclass(eq=False)
class TrackVerification:
    """The checks of a track that the verifier has not accepted yet."""

    best: BestFrame | None = None
    rejection_count: int = 0
    next_check_s: float = -math.inf

    def add_frame(self, result: Result, finding: Finding, frame: VerifierInput) -> None:
        """Keep the track's `finding` in `result`, and the verifier's input `frame`, if it outranks `best`."""
        rank = rank_frame(result, finding)
        if self.best is None or rank > self.best.rank:
            self.best = BestFrame(rank, finding, frame)

    def check_best_frame(self, verifier: Verifier, time_s: float) -> bool:
        """Run `verifier` on `best` if a check is due at `time_s`, and return whether it accepted the track."""
        if self.best is None or time_s < self.next_check_s:
            return False
        best, self.best = self.best, None
        if verifier.find_matches(best.finding, best.frame):
            return True
        self.next_check_s = time_s + min(FIRST_RETRY_S * RETRY_FACTOR**self.rejection_count, MAX_RETRY_S) - 1e-6
        self.rejection_count = min(self.rejection_count + 1, 10)  # bounds the power
        return False

    def get_state(self) -> dict[str, Any]:
        """Return the fields as built-in types and arrays."""
        best = self.best and [self.best.rank, asdict(self.best.finding), self.best.frame.crop, self.best.frame.field]
        return vars(self) | {"best": best}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Invert `get_state`."""
        verification = cls(**state)
        if state["best"]:
            rank, fields, crop, field = state["best"]
            finding = Finding(**fields | {"box": Box(*fields["box"])})
            verification.best = BestFrame((rank[0], rank[1]), finding, VerifierInput(crop, Box(*field)))
        return verification


def _overlaps(first: Finding, second: Finding) -> bool:
    if not first.box.compute_intersection_area(second.box):
        return False
    start, end = np.maximum(first.box[:2], second.box[:2]), np.minimum(first.box[2:], second.box[2:])
    a, b = (each.region[Box(*start - each.box[:2], *end - each.box[:2]).slices] for each in (first, second))
    return bool(np.count_nonzero(a & b) >= MIN_OVERLAP * min(first.area, second.area))
