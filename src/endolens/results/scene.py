"""The scene classifier's result for one frame."""

from collections.abc import Mapping
from dataclasses import dataclass

OUT_OF_BODY_CLASS = "not-endoscopy"
IN_BODY_THRESHOLD = 0.5
CECUM_CLASSES = ("cecum", "ileocecal-valve", "ileum")
"""Any of these shows that the scope has reached the cecum."""


@dataclass(frozen=True)
class Scene:
    """The classification of one frame."""

    probabilities: Mapping[str, float]
    """The probability of each class, by name, including `OUT_OF_BODY_CLASS`. They sum to 1."""

    @property
    def in_body_probability(self) -> float:
        """The total probability of the in-body classes."""
        return 1 - self.probabilities[OUT_OF_BODY_CLASS]

    @property
    def is_in_body(self) -> bool:
        """Whether `in_body_probability` reaches IN_BODY_THRESHOLD."""
        return self.in_body_probability >= IN_BODY_THRESHOLD

    @property
    def cecum_probability(self) -> float:
        """The total probability of CECUM_CLASSES."""
        return sum(self.probabilities[name] for name in CECUM_CLASSES)

    @property
    def name(self) -> str:
        """The most probable in-body class if `is_in_body`, and `OUT_OF_BODY_CLASS` otherwise."""
        in_body_names = (name for name in self.probabilities if name != OUT_OF_BODY_CLASS)
        return max(in_body_names, key=self.probabilities.__getitem__) if self.is_in_body else OUT_OF_BODY_CLASS
