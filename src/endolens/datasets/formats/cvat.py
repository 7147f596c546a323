"""CVAT's XML format 1.1, for images and for video."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from endolens.core.arrays import Mask
from endolens.core.errors import FileError
from endolens.core.names import format_list, get_absolute_path
from endolens.datasets.formats.coco_images import ImageFinder
from endolens.datasets.formats.shapes.annotation import (
    BitmapGeometry,
    BoxGeometry,
    Geometry,
    LabelledShape,
    PolygonGeometry,
    ShapeAnnotation,
    make_ellipse_points,
    parse_points,
    parse_size,
    report_parse_errors,
)
from endolens.datasets.formats.shapes.files import add_shape_samples, read_file_start
from endolens.datasets.labels import LabelSelection
from endolens.datasets.samples import Dataset
from endolens.media.directories import list_image_files
from endolens.media.images import MAX_PIXELS

_FRAME_SUFFIXES = ("", ".PNG", ".png", ".jpg")
"""The frames of a video task are listed without a suffix."""
_SAVE_IMAGES_REMEDY = 'export again with "Save images", or put them in images/'


def is_cvat(path: Path) -> bool:
    """Return whether `path` is a CVAT file, judged by its first bytes."""
    start = read_file_start(path) if path.suffix.lower() == ".xml" else b""
    return bool(re.search(rb"<annotations[\s>]", start) and re.search(rb"<(meta|image|track)[\s>]", start))


def read_exports(files: Sequence[Path], root: Path, selection: LabelSelection) -> Dataset:
    """Return the frames of the CVAT `files` under `root` as one dataset, with any errors in its `problems`."""
    dataset = Dataset(root.name, root, [])
    annotations: dict[Path, ShapeAnnotation] = {}
    groups: dict[Path, str] = {}
    for file in files:
        try:
            with report_parse_errors(file, "it as CVAT XML"):
                document = ElementTree.fromstring(file.read_bytes())
                read_frames = _read_tracks if document.find("image") is None else _read_images
                frames = read_frames(document, file, selection, dataset)
        except FileError as error:
            dataset.problems.append(str(error))
            continue
        if repeated := [image for image in frames if image in annotations]:
            dataset.problems.append(f"{file}: another file also annotates {format_list(repeated, 5)}; give one file")
        annotations |= frames
        dataset.category_names.extend(name.text or "" for name in document.iterfind("meta//label/name"))
        if read_frames is _read_tracks or document.findtext("meta/*/mode") == "interpolation":
            video = document.findtext("meta/task/source") or get_absolute_path(file).parent.name
            groups |= dict.fromkeys(frames, video)
    add_shape_samples(dataset, annotations, groups)
    return dataset


def _read_images(
    document: Element, file: Path, selection: LabelSelection, dataset: Dataset
) -> dict[Path, ShapeAnnotation]:
    finder, frames, missing = ImageFinder(file, dataset.directory), {}, []
    for element in document.iterfind("image"):
        name, subset = element.attrib["name"], element.get("subset")
        prefixes = (f"{subset}/", "") if subset else ("",)
        candidates = (finder.find_image(prefix + name + suffix) for prefix in prefixes for suffix in _FRAME_SUFFIXES)
        if not (image := next(filter(None, candidates), None)):
            missing.append(name)
            continue
        if image in frames:
            raise FileError(file, f"it lists {name} twice; export each task separately")
        children = sorted((child for child in element if child.tag != "tag"), key=_get_layer)
        shapes = [LabelledShape(child.attrib["label"], _parse_geometry(child)) for child in children]
        size = parse_size(element.get("height"), element.get("width"))
        frames[image] = ShapeAnnotation(file, shapes, selection, size)
    if missing:
        raise FileError(file, f"images not found ({len(missing)}): {format_list(missing)}; {_SAVE_IMAGES_REMEDY}")
    return frames


def _read_tracks(
    document: Element, file: Path, selection: LabelSelection, dataset: Dataset
) -> dict[Path, ShapeAnnotation]:
    if len({track.get("task_id") for track in document.iterfind("track")}) > 1:
        raise FileError(file, "it holds the tracks of several videos; export each task separately")
    images: dict[int, Path] = {}
    for image in list_image_files(file.parent):
        if (match := re.fullmatch(r"frame_([0-9]+)", image.stem)) and images.setdefault(int(match[1]), image) != image:
            raise FileError(file, f"{images[int(match[1])]} and {image} are one frame; give each video a directory")
    if not images:
        raise FileError(file, f"its frames (frame_000000.PNG, ...) were not found; {_SAVE_IMAGES_REMEDY}")
    layers, frame_indices = defaultdict(list), np.array(sorted(images))
    for track in document.iterfind("track"):
        for index, layer, geometry in _expand_track(track, frame_indices):
            layers[index].append((layer, LabelledShape(track.attrib["label"], geometry)))
    if missing := sorted(layers.keys() - images.keys()):
        dataset.notes.append(f"skipped {len(missing)} annotated frames that have no image: {format_list(missing, 5)}")
    size = parse_size(*(document.findtext(f"meta//original_size/{key}") for key in ("height", "width")))
    # A job's export covers only a range of its task's frames.
    first, last = (document.findtext(f"meta/*/{key}_frame") for key in ("start", "stop"))
    return {
        image: ShapeAnnotation(file, [shape for _, shape in sorted(layers[index], key=lambda x: x[0])], selection, size)
        for index, image in images.items()
        if int(first or 0) <= index <= int(last or index)
    }


def _expand_track(track: Element, frame_indices: np.ndarray) -> Iterator[tuple[int, int, Geometry | None]]:
    """Yield the frame index, layer and geometry of each visible shape, interpolated on unlisted `frame_indices`."""
    elements = sorted(track.iterfind("*[@frame]"), key=lambda element: int(element.attrib["frame"]))
    for element, following in pairwise([*elements, None]):
        if element is None or element.get("outside") == "1":
            continue
        start, layer, geometry = int(element.attrib["frame"]), _get_layer(element), _parse_geometry(element)
        yield start, layer, geometry
        if following is not None:
            stop = int(following.attrib["frame"])
            for index in frame_indices[slice(*frame_indices.searchsorted([start + 1, stop]))].tolist():
                yield index, layer, _interpolate(geometry, _parse_geometry(following), (index - start) / (stop - start))


def _interpolate(start: Geometry | None, stop: Geometry | None, fraction: float) -> Geometry | None:
    """Return the box at `fraction` of the way, or None for other shapes, whose interpolation CVAT does not specify."""
    if isinstance(start, BoxGeometry) and isinstance(stop, BoxGeometry):
        return BoxGeometry(start.points + fraction * (stop.points - start.points))
    return None


def _get_layer(element: Element) -> int:
    return int(element.get("z_order", 0))


def _parse_geometry(element: Element) -> Geometry | None:
    def get_points(*keys: str) -> np.ndarray:
        return parse_points([element.attrib[key] for key in keys])

    def rotate_points(points: np.ndarray) -> np.ndarray:
        angle, center = np.radians(float(element.get("rotation", 0))), points.mean(0)
        return (points - center) @ [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] + center

    match element.tag:
        case "polygon":
            return PolygonGeometry(parse_points(re.split("[,;]", element.attrib["points"].strip("; "))))
        case "box":
            return BoxGeometry(rotate_points(get_points("xtl", "ytl", "xbr", "ytl", "xbr", "ybr", "xtl", "ybr")))
        case "ellipse":
            return PolygonGeometry(rotate_points(make_ellipse_points(*get_points("cx", "cy", "rx", "ry"))))
        case "mask":
            (left, top), (width, height) = get_points("left", "top", "width", "height").astype(int).tolist()
            return BitmapGeometry(left, top, partial(_decode_rle, element.attrib["rle"], width, height))
    return None


def _decode_rle(text: str, width: int, height: int) -> Mask:
    """The runs cover the shape's box row by row, and start with the background."""
    runs = [int(run) for run in text.split(",")]
    if min(runs) < 0 or sum(runs) != width * height or sum(runs) > MAX_PIXELS:
        raise ValueError(f"its RLE is damaged: the runs do not add up to its {width}x{height} pixels")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
