"""Mask values, and the labels that name them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from endolens.core.arrays import Mask
from endolens.core.errors import UsageError
from endolens.core.names import normalize_filename

MaskValue = int | tuple[int, int, int]
"""A grey level or palette index, or a colour."""

BACKGROUND_NAMES = ("background", "_background_", "__background__")
_COLOURS: dict[str, MaskValue] = {
    "black": 0,
    "white": 255,
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
}
_CLASS_PATTERN = re.compile(r"""(?: "[^"]*" | \([^()]*\) | =\d{1,3}(?:,[ ]?\d{1,3}){2}(?=,|$) | [^,] )+""", re.VERBOSE)
"""One item of a comma-separated list. Commas in quotes, in parentheses and in `NAME=R,G,B` do not end it."""


@dataclass(frozen=True)
class LabelSelection:
    """Which labels form the target. Made by `create_selection`."""

    labels: tuple[str, ...] = ()
    """The labels of the single target or, with `classes`, those of all classes."""
    ignore_labels: tuple[str, ...] = ()
    classes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The labels of each class, by name."""
    label_map: Mapping[str, MaskValue] = field(default_factory=dict)
    """The mask value of each name that the dataset defines."""

    @property
    def option(self) -> str:
        """The command-line option that gave `labels`, for messages."""
        return "--classes" if self.classes else "--label"

    @property
    def plane_labels(self) -> list[tuple[str, ...]]:
        """The labels of each plane of the mask. Without `classes` there is one plane."""
        return list(self.classes.values()) or [self.labels]

    def stack_planes(self, planes: Sequence[Mask]) -> Mask:
        """Return one (H, W) plane for each of `plane_labels` as a mask: (C, H, W) with `classes`, otherwise (H, W)."""
        return np.stack(planes) if self.classes else planes[0]

    def resolve_values(self, labels: Sequence[str]) -> list[MaskValue]:
        """Return the mask values of `labels`, from `label_map` or else from `parse_value`."""
        values = [self.label_map[name] for name in find_names(labels, self.label_map)]
        return values + parse_values([label for label in labels if not find_names([label], self.label_map)])


def create_selection(
    labels: Sequence[str] = (), ignore_labels: Sequence[str] = (), classes: Sequence[str] = ()
) -> LabelSelection:
    """Validate and combine the arguments of `open_datasets`. Raises UsageError if they conflict."""
    if labels and classes:
        raise UsageError("Give --classes for a mask per class, or --label for one merged target, but not both.")
    class_labels = parse_classes(classes)
    all_labels = dict.fromkeys([*labels, *chain.from_iterable(class_labels.values())])
    selection = LabelSelection(tuple(all_labels), tuple(ignore_labels), class_labels)
    check_labels(selection.labels, ignore_labels, selection.option)
    return selection


def split_classes(text: str | Sequence[str] | None) -> list[str]:
    """Split the `text` of one or more `--classes` options into the items that `parse_classes` takes.

    `'a=128,0,0,"polyp, sessile"'` gives `["a=128,0,0", "polyp, sessile"]`.
    """
    texts = [text] if isinstance(text, str) else text or []
    items = [item.replace('"', "").strip() for each in texts for item in _CLASS_PATTERN.findall(each)]
    if texts and not items:
        raise UsageError("--classes is empty; give NAME or NAME=LABEL items, separated by commas.")
    return items


def parse_classes(classes: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the labels of each class name, from items of the form NAME or NAME=LABEL. A repeated NAME merges them.

    Raises:
        UsageError: If a name or label is empty, an item is repeated, or two names differ only in case.
    """
    if isinstance(classes, str):
        raise UsageError(f"classes must be a list of NAME or NAME=LABEL items, got the string {classes!r}.")
    class_labels: dict[str, tuple[str, ...]] = {}
    for item in classes:
        name, separator, label = (part.strip() for part in item.partition("="))
        if not (name and (label := label if separator else name)):
            raise UsageError(f"--classes takes NAME or NAME=LABEL items, got {item!r}.")
        if label in class_labels.get(name, ()) or find_names([name], class_labels.keys() - {name}):
            raise UsageError(f"--classes has {item!r} twice. A colour needs a name, as in polyp=255,0,0.")
        class_labels[name] = (*class_labels.get(name, ()), label)
    return class_labels


def find_names(labels: Iterable[str], names: Iterable[str]) -> list[str]:
    """Return those of `names` that equal one of `labels`, ignoring case and surrounding whitespace."""
    keys = {normalize_filename(label.strip()) for label in labels}
    return [name for name in names if normalize_filename(name.strip()) in keys]


def make_colour_value(red: int, green: int, blue: int) -> MaskValue:
    """Return the RGB colour, or its level if it is grey."""
    return red if red == green == blue else (red, green, blue)


def to_rgb(value: MaskValue) -> tuple[int, int, int]:
    """Return `value` as an RGB colour."""
    return (value, value, value) if isinstance(value, int) else value


def parse_value(label: str) -> MaskValue | None:
    """Parse "2", "red", "#ff0000" or "255,0,0". Return None for any other `label`, such as a category name."""
    text = label.strip().lower()
    if re.fullmatch(r"[0-9]{1,10}", text):
        return int(text)
    if re.fullmatch(r"#[0-9a-f]{6}", text):
        return make_colour_value(*bytes.fromhex(text[1:]))
    if match := re.fullmatch(r"\(?([0-9]{1,3}), ?([0-9]{1,3}), ?([0-9]{1,3})\)?", text):
        return make_colour_value(*map(int, match.groups()))
    return _COLOURS.get(text)


def parse_values(labels: Sequence[str]) -> list[MaskValue]:
    """Return the values of those `labels` that `parse_value` accepts."""
    return [value for label in labels if (value := parse_value(label)) is not None]


def check_labels(labels: Sequence[str], ignore_labels: Sequence[str], option: str = "--label") -> None:
    """Raise UsageError if a class is in both `labels`, from `option`, and `ignore_labels`, under any spelling."""
    for label in ignore_labels:
        if label.casefold() in map(str.casefold, labels) or parse_value(label) in parse_values(labels):
            raise UsageError(f"{label} is given to both {option} and --ignore-label; give it to one.")


def format_value(value: MaskValue) -> str:
    """Return the label that selects `value`."""
    if isinstance(value, int):
        return str(value)
    return next((name for name, colour in _COLOURS.items() if colour == value), f"#{bytes(value).hex()}")
