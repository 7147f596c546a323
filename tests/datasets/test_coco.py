import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as oracle
from pycocotools.coco import COCO

from endolens.core.errors import EndolensError
from endolens.datasets.checks import check_datasets
from endolens.datasets.errors import DatasetError
from endolens.datasets.folder import open_dataset, open_datasets
from endolens.datasets.formats.coco_shapes import decode_segmentation
from endolens.results.coco_writer import create_region_annotation, open_coco_writer

pytestmark = pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=300)
masks = arrays(bool, st.tuples(st.integers(1, 14), st.integers(1, 14)), fill=st.nothing())


def decode_with_pycocotools(segmentation, shape):
    rle = oracle.merge(oracle.frPyObjects(segmentation, *shape)) if isinstance(segmentation, list) else segmentation
    return oracle.decode(rle) > 0


@pytest.mark.parametrize(
    ("segmentation", "area"),
    [
        ([[1, 1, 4, 1, 4, 3, 1, 3]], 6),
        ([1, 1, 4, 1, 4, 3, 1, 3], 6),  # not nested
        ([[1, 1, 4, 3], [], [1, 1, 4, 1, 4, 3, 1, 3], [2, 1, 5, 1, 5, 3, 2, 3]], 8),
        ([[1, 1, 4, 3]], 0),  # two vertices, not a box
        ([[-50, -50, 50, -50, 50, 50, -50, 50]], 30),
        ({"size": [5, 6], "counts": [0, 0, 0, 0, 0, 4, 0, 3, 23]}, 7),
    ],
)
def test_segmentation_area(segmentation, area):
    assert decode_segmentation(segmentation, (5, 6)).sum() == area


@pytest.mark.parametrize(
    "segmentation",
    [
        *(
            {"size": [5, 6], "counts": counts}
            for counts in ("", "1", "oooo", "é", "o" * 99 + "0", [31, -1], [2**32 + 30])
        ),
        [[0, 0, 1e12, 0, 5, 5]],
        [[0, 0, 9e6, 0, 5, 5]],
        [[0, 0, float("nan"), 0, 5, 5]],
    ],
)
def test_malformed_segmentation_is_rejected(segmentation):
    with pytest.raises(ValueError, match=r"its (compressed RLE|RLE|polygon)"):
        decode_segmentation(segmentation, (5, 6))


@deterministic
@given(masks, st.integers(1, 30))
def test_rle_matches_pycocotools(mask, zoom):
    mask = mask.repeat(zoom, 0).repeat(zoom, 1)
    size, column = list(mask.shape), mask.ravel("F")
    compressed = oracle.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    uncompressed = np.diff(np.flatnonzero(np.diff(column, prepend=False)), prepend=0, append=mask.size).tolist()
    for counts in (compressed, uncompressed):
        assert np.array_equal(decode_segmentation({"size": size, "counts": counts}, mask.shape), mask)


@deterministic
@given(masks, st.tuples(*[st.integers(0, 3)] * 4), st.sampled_from([1, 5]))
def test_written_regions_are_exact(region, margins, tiles):
    region = np.tile(region, (tiles, tiles))  # enough holes, at times, to need RLE
    full_mask = np.pad(region, (margins[:2], margins[2:]))
    record = json.loads(json.dumps(create_region_annotation(region, (margins[2], margins[0]), full_mask.shape[::-1])))
    assert np.array_equal(decode_with_pycocotools(record["segmentation"], full_mask.shape), full_mask)
    assert np.array_equal(decode_segmentation(record["segmentation"], full_mask.shape), full_mask)
    assert record["area"] == full_mask.sum()
    assert (
        not full_mask.any()
        or record["bbox"] == oracle.toBbox(oracle.encode(np.asfortranarray(full_mask, "u1"))).tolist()
    )


def test_region_with_hole_is_one_polygon(ellipse):
    ellipse[35:42, 40:50] = False
    record = create_region_annotation(ellipse, (0, 0), (128, 96))
    assert (len(record["segmentation"]), record["iscrowd"]) == (1, 0)
    assert np.array_equal(decode_with_pycocotools(record["segmentation"], ellipse.shape), ellipse)


def test_written_file_round_trip(ellipse, save_image, make_frame, tmp_path):
    images = [save_image(f"in/{name}/é 1.png", make_frame()) for name in "ab"]
    save_image("out/images/old.png", make_frame())
    save_image("out/masks/old.png", ellipse)
    with open_coco_writer(tmp_path / "out/coco.json", "lesion") as add:
        add(images[0], (128, 96), [create_region_annotation(ellipse[10:, 5:], (5, 10), (128, 96), np.float32(0.9))])
        add(images[1], (128, 96), [])
    reference = COCO(tmp_path / "out/coco.json")
    assert reference.imgs[1]["file_name"] == "../in/a/é 1.png"
    assert np.array_equal(reference.annToMask(reference.anns[1]), ellipse)
    for path in (tmp_path / "out", tmp_path / "out/coco.json"):
        first, second = open_dataset(path, ["lesion"]).samples
        assert (first.name, second.name) == ("a/é 1", "b/é 1")
        assert np.array_equal(first.read()[1], ellipse)
        assert not second.read_mask().any()


def test_writer_uses_constant_memory_and_is_atomic(ellipse, tmp_path):
    record = create_region_annotation(ellipse, (0, 0), (128, 96))
    tracemalloc.start()
    with open_coco_writer(tmp_path / "big.json", "polyp") as add:
        for _ in range(1500):
            add(tmp_path / "a.png", (128, 96), [record])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "big.json").stat().st_size / 2
    with pytest.raises(KeyboardInterrupt), open_coco_writer(tmp_path / "cut.json", "polyp"):
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["big.json"]


def create_export(prefix=""):
    return {
        "categories": [{"id": 0, "name": "Polyp"}, {"id": 1, "name": "tool"}],
        "images": [
            {"id": n, "file_name": f"{prefix}{name}.jpg", "width": 128, "height": 96} for n, name in enumerate("ab")
        ],
        "annotations": [
            {"id": 1, "image_id": 0, "category_id": 0, "segmentation": [[10, 10, 30, 10, 30, 20, 10, 20]]},
            {"id": 2, "image_id": 0, "category_id": 1, "segmentation": {"size": [96, 128], "counts": [0, 7, 12281]}},
        ],
    }


@pytest.fixture
def save_export(save_image, make_frame, tmp_path):
    def write_export(document, name="result.json", images="images", encoding="utf-8"):
        for stem in "ab":
            save_image(f"{images}/{stem}.jpg", make_frame())
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(document), encoding)
        return tmp_path

    return write_export


@pytest.mark.parametrize(
    ("name", "images", "prefix"),
    [
        ("annotations/instances_default.json", "images", ""),
        ("annotations/instances_Train.json", "images/Train", ""),
        ("annotations/instances_val2017.json", "val2017", ""),
        ("result.json", "images", "images\\"),
        ("result.json", "images", "/data/upload/1/"),
        ("result.json", "images", "../../label-studio/media/upload/1/"),
        ("train/_annotations.coco.json", "train", ""),
        ("export/result.json", "caf\u00e9", "../cafe\u0301/"),
    ],
)
def test_layouts_of_annotation_tools(name, images, prefix, save_export):
    root = save_export(create_export(prefix), name, images)
    for path in (root, root / name):
        assert [(s.name, s.read()[1].sum()) for s in open_dataset(path).samples] == [("a", 207), ("b", 0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_categories(encoding, save_export):
    root = save_export(create_export(), encoding=encoding)
    assert [open_dataset(root, [label]).samples[0].read_mask().sum() for label in ("polyp", "tool", "1")] == [200, 7, 7]
    notes = "\n".join(check_datasets(open_datasets([root])).notes)
    assert "Polyp (in 1), tool (in 1)" in notes
    assert "1 of 2 images in result.json have no annotation" in notes
    with pytest.raises(DatasetError, match="choose from: Polyp, tool"):
        open_dataset(root, ["polpy"])


@pytest.mark.parametrize(
    ("key", "fields", "cause"),
    [
        ("annotations", {"segmentation": []}, "annotation 1 of a.jpg, which has no outline"),
        ("annotations", {"image_id": 9}, "does not list"),
        ("annotations", {"segmentation": [[1, 2, 3]]}, "annotation 1 of a.jpg"),
        ("annotations", {"segmentation": {"size": [96, 128], "counts": [5, 5]}}, "do not add up"),
        ("annotations", {"segmentation": {"size": [128, 96], "counts": [12288]}}, "RLE size"),
        ("images", {"file_name": "c.jpg"}, "not found.*c.jpg"),
        ("images", {"file_name": "b.jpg"}, "more than once"),
        ("images", {"id": 1}, "same id"),
        ("images", {"width": 10**8, "height": 10**8}, "annotated at"),
    ],
)
def test_error_messages_state_the_cause(key, fields, cause, save_export):
    document = create_export()
    document[key][0] |= fields
    with pytest.raises(DatasetError, match=cause):
        check_datasets(open_datasets([save_export(document)]))


@pytest.mark.parametrize(
    "fields", [{"bbox": [0, 0, 0, 0], "area": 0}, {"bbox": [5, 5, 0, 0]}, {"bbox": []}, {"area": 0}]
)
def test_placeholder_annotation_is_skipped(fields, save_export):
    document = create_export()
    document["annotations"].append({"id": 3, "image_id": 0, "category_id": 0, "segmentation": [], **fields})
    assert open_dataset(save_export(document)).samples[0].read_mask().sum() == 207


def test_ignored_category(save_export):
    target = open_dataset(save_export(create_export()), ignore_labels=["Tool"]).samples[0].read_target()
    assert (target.mask.sum(), target.ignored.sum(), target.values) == (200, 7, ("Polyp",))


@pytest.mark.parametrize(
    ("name", "size", "box"),
    [
        ("instances_default.json", (128, 96), (64, 24, 112, 48)),  # drawn and listed upright
        ("result.json", (96, 128), (48, 32, 84, 64)),  # drawn upright, then scaled to the stored size
        ("instances_default.json", (96, 128), (24, 16, 48, 64)),  # drawn on the stored image
        ("instances_default.json", (96, 128), (64, 24, 112, 48)),  # drawn upright, and listed at the stored size
    ],
)
def test_polygons_on_an_image_with_exif_rotation(tmp_path, save_image, make_frame, name, size, box):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("images/a.jpg", np.rot90(make_frame()), exif=exif)
    x0, y0, x1, y1 = box
    annotation = {"image_id": 0, "category_id": 0, "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]]}
    image = {"id": 0, "file_name": "a.jpg", "width": size[0], "height": size[1]}
    (tmp_path / name).write_text(json.dumps({"images": [image], "annotations": [annotation]}))
    (sample,) = open_dataset(tmp_path).samples
    if x1 > size[0]:
        with pytest.raises(EndolensError, match="EXIF"):
            sample.read_mask()
    else:
        assert sample.read_mask().sum() == sample.read_mask()[24:48, 64:112].sum() == 24 * 48


def test_train_and_test_are_never_merged(save_export):
    save_export(create_export(), "train/_annotations.coco.json", "train")
    root = save_export(create_export(), "valid/_annotations.coco.json", "valid")
    assert len(open_dataset(root)) == 4
    with pytest.raises(DatasetError, match="both training and test"):
        open_dataset(save_export(create_export(), "test/_annotations.coco.json", "test"))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.sampled_from(["size", "counts", "id"]), inner),
    max_leaves=12,
)


def iterate_keys(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_keys(node[key])


def test_mutated_export_gives_masks_or_error(save_export):
    file = save_export(create_export()) / "result.json"

    @settings(deterministic, max_examples=300)
    @given(st.sampled_from(range(len(list(iterate_keys(create_export()))))), values)
    def check_document(index, value):
        document = create_export()
        node, key = list(iterate_keys(document))[index]
        node[key] = value
        file.write_text(json.dumps(document))
        try:
            shapes = {sample.read_mask().shape for sample in open_dataset(file).samples}
        except EndolensError as error:
            assert "result.json" in str(error)
        else:
            assert shapes == {(96, 128)}

    check_document()
