"""Classification of a dataset's files as images, masks or clean frames, by the names of their directories."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from endolens.core.names import format_list, get_absolute_path
from endolens.datasets.formats.class_directories import parse_class_name
from endolens.datasets.labels import find_names, parse_values
from endolens.datasets.pairing import IMAGE_WORDS, MASK_WORDS, get_name_key, split_words
from endolens.media.directories import IMAGE_SUFFIXES

_POLYP_FREE_NAMES = ("polypfree", "nopolyp", "nopolyps", "targetfree", "negatives", "negativeonly")
_OUTPUT_NAMES = ("overlays", "restored")
_ROLES = {"masks": MASK_WORDS, "clean": frozenset({"clean"}), "images": IMAGE_WORDS}

Entry = tuple[tuple[str, ...], Path]
"""The parts of an image file's path below the directory being scanned, and its full path."""


class DirectoryLayout:
    """The roles of the image files among `files`, which are all below `root`.

    `labels` decide whether a single masks_NAME/ directory holds the class NAME or ordinary masks.
    """

    def __init__(self, root: Path, files: Sequence[Path], labels: Sequence[str]) -> None:
        self.root = root
        self.files: dict[str, list[tuple[str, Path]]] = defaultdict(list)
        """For each role, each file's relative name without the role's directory, and its path."""
        self.class_files: dict[str, list[tuple[str, Path]]] = defaultdict(list)
        """Likewise for the masks_NAME/ directories, by NAME."""
        self.class_roots: dict[Path, Path] = {}
        """For each image that such directories annotate, their parent."""
        self.skipped: list[Path] = []
        self.problems: list[str] = []
        self.is_explicit = False
        """Whether a directory named for images is a sibling of one named for masks."""
        self._marked = {file.parent for file in files if file.suffix == ".txt" and _is_polyp_free_name(file.stem)}
        directory_names = {
            name for parent in {file.parent for file in files} for name in parent.parts[len(root.parts) :]
        }
        class_names = filter(None, map(parse_class_name, directory_names))
        self._expects_classes = len(parse_values(labels)) < len(labels) or bool(find_names(labels, class_names))
        self.image_files = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
        self._scan_directory(root, "", [(file.parts[len(root.parts) :], file) for file in self.image_files])

    @property
    def has_masks(self) -> bool:
        """Whether there are images and mask images."""
        return bool(self.files["images"] and (self.files["masks"] or self.class_files))

    def find_declaration(self, directory: Path) -> Path | None:
        """Return the nearest directory, from `directory` up to the root, that is named or marked as polyp-free."""
        ancestors = [directory, *directory.parents][: len(directory.parts) - len(self.root.parts) + 1]
        return next(filter(self._is_polyp_free, ancestors), None)

    def _is_polyp_free(self, directory: Path) -> bool:
        return directory in self._marked or _is_polyp_free_name(get_absolute_path(directory).name)

    def _add_files(self, role: str, prefix: str, entries: Sequence[Entry]) -> None:
        self.files[role] += [(prefix + "/".join(parts), path) for parts, path in entries]

    def _add_mixed_files(self, prefix: str, entries: Sequence[Entry]) -> None:
        """Add images and masks that share a directory, such as a.jpg and a_mask.png."""
        candidates = {path for _, path in entries if MASK_WORDS.intersection(split_words(path.stem))}
        image_keys = {get_name_key(path.name) for _, path in entries if path not in candidates}
        for parts, path in entries:
            is_mask = path in candidates and get_name_key(path.name) in image_keys
            self._add_files("masks" if is_mask else "images", prefix, [(parts, path)])

    def _find_class_directories(self, masks: list[str], images: list[str]) -> dict[str, str]:
        """Return the class name of each of the sibling directories `masks` that holds one class."""
        image_keys = {_get_group_key(name, "images") for name in images} - {""}  # masks_C1 belongs to images_C1
        candidates = (name for name in masks if _get_group_key(name, "masks") not in image_keys)
        class_names = {name: class_name for name in candidates if (class_name := parse_class_name(name))}
        return class_names if self._expects_classes or len(class_names) == len(masks) > 1 else {}

    def _scan_directory(self, directory: Path, prefix: str, entries: Sequence[Entry]) -> None:
        own_files = [(parts, path) for parts, path in entries if len(parts) == 1]
        children: dict[str, list[Entry]] = defaultdict(list)
        for parts, path in entries:
            if len(parts) > 1:
                children[parts[0]].append((parts[1:], path))
        roles = {name: role for name in children if (role := _get_role(name, children[name]))}
        masks, clean, images = ([name for name in roles if roles[name] == role] for role in _ROLES)
        self.is_explicit |= bool(masks and images)
        if masks and not images:  # as in ETIS and BKAI, whose image directories have arbitrary names
            others = [name for name in children if name not in roles and not self._is_polyp_free(directory / name)]
            images = [name for name in others if name not in _OUTPUT_NAMES and not _contains_masks(children[name])]
            images = [] if own_files and len(images) != 1 else images
        if not masks and not ("images" in images or (clean and images)):
            self._add_mixed_files(prefix, own_files)
            for name in children:
                self._scan_directory(directory / name, f"{prefix}{name}/", children[name])
            return

        class_names, first_image_index = self._find_class_directories(masks, images), len(self.files["images"])
        groups = _group_directories({"images": images, "masks": [] if class_names else masks, "clean": clean})
        for key, group in groups.items():
            for role, names in group.items():
                if len(names := [role] if role in names else names) > 1:
                    cause = f"cannot tell which holds the {role}: {format_list(names)}"
                    self.problems.append(f"{directory}: {cause}; name it {role}")
                group_prefix = f"{prefix}{key}/" if len(groups) > 1 and key else prefix
                self._add_files(role, group_prefix, children.pop(names[0]) if names else [])
        if images:
            self.skipped += [path for _, path in own_files]
        else:
            self._add_files("images", prefix, own_files)
        for name, class_name in class_names.items():
            self.class_files[class_name] += [(prefix + "/".join(parts), path) for parts, path in children.pop(name)]
        if class_names:
            self.class_roots |= {path: directory for _, path in self.files["images"][first_image_index:]}
        for name in children:
            if self._is_polyp_free(directory / name) or _contains_masks(children[name]):
                self._scan_directory(directory / name, f"{prefix}{name}/", children[name])
            else:
                self.skipped.append(directory / name)


def _is_polyp_free_name(name: str) -> bool:
    return "".join(split_words(name)) in _POLYP_FREE_NAMES


def _get_role(name: str, entries: Sequence[Entry]) -> str | None:
    inner_words = {word for child in {parts[0] for parts, _ in entries if parts[1:]} for word in split_words(child)}
    if name not in _ROLES and inner_words & IMAGE_WORDS and inner_words & MASK_WORDS:
        return None  # a dataset itself, such as Kvasir-SEG/ with images/ and masks/
    return next((role for role, words in _ROLES.items() if words.intersection(split_words(name))), None)


def _contains_masks(entries: Sequence[Entry]) -> bool:
    directory_names = {part for parts, _ in entries for part in parts[:-1]}
    return any(MASK_WORDS.intersection(split_words(name)) for name in directory_names)


def _get_group_key(name: str, role: str) -> str:
    return "_".join(word for word in split_words(name) if word not in _ROLES[role])


def _group_directories(names_by_role: dict[str, list[str]]) -> dict[str, dict[str, list[str]]]:
    """Group directories by the rest of their names (images_C1 with masks_C1), or else put all in one group."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for role, names in names_by_role.items():
        for name in names:
            groups[_get_group_key(name, role)][role].append(name)
    complete = {key: group for key, group in groups.items() if "images" in group and "masks" in group}
    if len(complete) == 1:
        next(iter(complete.values())).setdefault("clean", names_by_role["clean"])
    return complete or {"": names_by_role}
