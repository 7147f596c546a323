"""YOLO, Pascal VOC, LabelMe and CVAT. Images are 128x96, and expected pixels are worked by hand."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from endolens.datasets import DatasetError, check_datasets, open_dataset, open_datasets, split

BOX, OUTLINE_SLICES = (32, 24, 96, 72), np.s_[12:36, 16:48]
YOLO_BOX, YOLO_OUTLINE = "0 0.5 0.5 0.5 0.5", "1 0.125 0.125 0.375 0.125 0.375 0.375 0.125 0.375"
CVAT_BOX = 'xtl="32" ytl="24" xbr="96" ybr="72"'
VOC_BOX = "<bndbox><xmin>33</xmin><ymin>25</ymin><xmax>96</xmax><ymax>72</ymax></bndbox>"
VOC_OUTLINE = "<x1>16</x1><y1>12</y1><x2>48</x2><y2>12</y2><x3>48</x3><y3>36</y3><x4>16</x4><y4>36</y4>"


def format_labelme(*shapes, **fields):
    records = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return json.dumps({"shapes": records, "imagePath": "..\\old.jpg", "imageHeight": 96, "imageWidth": 128} | fields)


def format_cvat(shapes):
    images = f'<image name="a.jpg" width="128" height="96">{shapes}</image><image name="b.jpg"><tag label="t"/></image>'
    return f"<annotations><version>1.1</version>{images}</annotations>"


FORMATS = {
    "ultralytics": {
        "data.yaml": "path: /elsewhere\nnames:\n  0: polyp\n  1: tool\n",
        "labels/a.txt": f"{YOLO_BOX}\n\n{YOLO_OUTLINE}\n",
    },
    "labelimg": {"images/classes.txt": "polyp\ntool\n", "images/a.txt": f"{YOLO_BOX} 7\n{YOLO_OUTLINE}"},
    "voc": {
        "Annotations/a.xml": f"<annotation><object><name>polyp</name>{VOC_BOX}<part><name>head</name></part></object>"
        f"<object><name>tool</name>{VOC_BOX}<polygon>{VOC_OUTLINE}</polygon></object></annotation>",
        "Annotations/b.xml": "<annotation><size><width>0</width><height>0</height></size></annotation>",
    },
    "labelme": {
        "images/a.json": format_labelme(
            ("polyp", "rectangle", [[96, 72], [32, 24]]), ("tool", None, [[16, 12], [48, 12], [48, 36], [16, 36]])
        ),
        "images/b.json": format_labelme(),
    },
    "cvat": {
        "annotations.xml": format_cvat(
            f'<box label="polyp" {CVAT_BOX}/><polygon label="tool" points="16,12;48,12;48,36;16,36"/>'
        )
    },
    "coco": {
        "coco.json": json.dumps(
            {
                "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
                "categories": [{"id": 1, "name": "polyp"}, {"id": 2, "name": "tool"}],
                "annotations": [
                    {"image_id": 1, "category_id": 1, "bbox": [32, 24, 64, 48]},
                    {"image_id": 1, "category_id": 2, "segmentation": [[16, 12, 48, 12, 48, 36, 16, 36]]},
                ],
            }
        )
    },
}


@pytest.fixture
def save_files(tmp_path, save_image, make_frame):
    def save_dataset(texts, images=("images/a.jpg", "images/b.jpg"), **options):
        for seed, name in enumerate(images):
            save_image(name, make_frame(seed))
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, **options)
        return tmp_path

    return save_dataset


def read_first_target(root, *arguments, **options):
    return open_dataset(root, *arguments, **options).samples[0].read_target()


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["plain", "windows"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_targets(name, options, save_files):
    root, outline = save_files(FORMATS[name], **options), np.zeros((96, 128), bool)
    outline[OUTLINE_SLICES] = True
    dataset = open_dataset(root, classes=["tool", "lesion=Polyp"])
    assert [sample.name for sample in dataset.samples] == ["a", "b"]
    assert check_datasets([dataset]).empty == {dataset.samples[1]}
    target = dataset.samples[0].read_target()
    assert target.boxes == ((1, BOX),)
    assert np.array_equal(target.mask, [outline, np.zeros_like(outline)])

    merged, tool = read_first_target(root), read_first_target(root, ["tool"])
    assert (merged.boxes, tool.boxes) == (((0, BOX),), ())
    assert np.array_equal(merged.mask, outline) and np.array_equal(tool.mask, outline)
    ignoring = read_first_target(root, ignore_labels=["polyp"])
    assert (ignoring.boxes, ignoring.ignored.sum()) == ((), 64 * 48)
    with pytest.raises(DatasetError, match=r"choose from: polyp, tool"):
        open_dataset(root, ["polpy"])


@pytest.mark.parametrize("pattern", ["{kind}/{subset}", "{subset}/{kind}"], ids=["ultralytics", "roboflow"])
def test_yolo_subset_finds_its_labels_and_names(pattern, save_files):
    def get_path(kind, subset):
        return pattern.format(kind=kind, subset=subset)

    texts = {f"{get_path('labels', subset)}/a.txt": row for subset, row in (("train", YOLO_BOX), ("test", ""))}
    images = [f"{get_path('images', subset)}/a.jpg" for subset in ("train", "test")]
    root = save_files(texts | {"data.yaml": "nc: 1\nnames: [no]", "README.roboflow.txt": "1 class"}, images)
    for directory in {get_path("images", "train"), get_path("images", "train").removesuffix("/images")}:
        assert read_first_target(root / directory, ["no"]).boxes == ((0, BOX),)
        assert read_first_target(root / directory, ["0"]).boxes == ((0, BOX),)
    assert read_first_target(root / get_path("images", "test")).boxes == ()
    for path in (root, root / "data.yaml"):
        with pytest.raises(DatasetError, match="both training and test data"):
            open_dataset(path)


def test_yolo_directory_without_labels_is_not_negative(save_files):
    images = ["images/case1/a.jpg", "images/case1/b.jpg", "images/case2/a.jpg", "polyp-free/c.jpg"]
    dataset = open_dataset(save_files({"labels/case1/a.txt": YOLO_BOX}, images))
    assert [sample.name for sample in dataset.samples] == ["case1/a", "case1/b", "polyp-free/c"]
    assert any("skipped 1 images" in note for note in dataset.notes)


def test_roboflow_copies_of_one_image_share_a_subset(save_files):
    stems = [f"{name}_jpg.rf.{index:032x}" for name in "ab" for index in range(3)]
    root = save_files({f"labels/{stem}.txt": YOLO_BOX for stem in stems}, [f"images/{stem}.jpg" for stem in stems])
    assert {sample.name[0] for sample in split([open_dataset(root)], 0.3).validation} in ({"a"}, {"b"})
    assert len(split([open_dataset(root)], 0.3).validation) == 3


@pytest.mark.parametrize(
    ("name", "directory", "line"), [("voc", "ImageSets/Main", "{}"), ("ultralytics", ".", "C:\\old\\images\\{}.jpg")]
)
def test_list_file_selects_a_subset(name, directory, line, save_files):
    lists = {
        f"{directory}/{subset}.txt": line.format(stem)
        for subset, stem in zip(("train", "test", "val"), "abc", strict=True)
    }
    root = save_files(FORMATS[name] | lists)
    assert [sample.name for sample in open_dataset(root / directory / "test.txt").samples] == ["b"]
    with pytest.raises(DatasetError, match=r"training and test data.*train\.txt"):
        open_dataset(root)
    with pytest.raises(DatasetError, match="match no frame"):
        open_dataset(root / directory / "val.txt")


@pytest.mark.extras
def test_degrade_writes_no_mask_for_a_frame_with_boxes(save_files, tmp_path_factory, run_command_in_process):
    output = tmp_path_factory.mktemp("degraded")
    run_command_in_process("degrade", save_files(FORMATS["voc"]), "-o", output)
    assert sorted(path.name for path in output.glob("images/*")) == ["a.png", "b.png"]
    assert [path.name for path in output.glob("masks/*")] == ["b.png"]


def test_masks_take_precedence_over_boxes(save_files, save_image, ellipse):
    root = save_files({"Annotations/a.xml": FORMATS["voc"]["Annotations/a.xml"]}, ["JPEGImages/a.jpg"])
    save_image("SegmentationClass/a.png", ellipse)
    assert np.array_equal(read_first_target(root).mask, ellipse)


def test_difficult_voc_object_is_ignored(save_files):
    text = f"<annotation><object><name>polyp</name><difficult>1</difficult>{VOC_BOX}</object></annotation>"
    target = read_first_target(save_files({"a.xml": text}, ["a.jpg"]))
    assert (target.boxes, target.ignored.sum()) == ((), 64 * 48)


def test_box_at_the_stored_size_follows_the_exif_rotation(save_files, save_image, make_frame):
    root = save_files({"a.json": format_labelme(("polyp", "rectangle", [[0, 0], [30, 10]]))}, [])
    exif = Image.Exif()
    exif[0x0112] = 6  # 90 degrees clockwise
    save_image("a.jpg", make_frame(), exif=exif)
    assert read_first_target(root).boxes == ((0, (86, 0, 96, 30)),)


def test_labelme_circle_mask_and_hole(save_files):
    Image.fromarray(np.uint8([[1, 0, 0], [1, 1, 0]])).save(png := io.BytesIO(), "PNG")
    hole = ("_background_", "polygon", [[60, 40], [70, 40], [70, 50], [60, 50]])
    document = json.loads(format_labelme(("polyp", "circle", [[64, 48], [76, 64]]), hole, ("polyp", "mask", [[5, 7]])))
    document["shapes"][2]["mask"] = base64.b64encode(png.getvalue()).decode()
    mask = read_first_target(save_files({"a.json": json.dumps(document)}, ["a.jpg"])).mask
    assert np.argwhere(mask[:20]).tolist() == [[7, 5], [8, 5], [8, 6]]
    assert mask[20:].sum() == pytest.approx(np.pi * 20**2 - 100, rel=0.01)


def test_frame_with_only_a_point_is_left_out(save_files):
    dataset = open_dataset(save_files({"annotations.xml": format_cvat('<points label="polyp" points="5,5"/>')}))
    assert [sample.name for sample in dataset.samples] == ["b"]


def test_cvat_rle_and_rotation(save_files):
    shapes = (
        '<mask label="a" rle="1, 3, 2" left="10" top="20" width="3" height="2"/>'
        '<ellipse label="b" cx="64" cy="48" rx="30" ry="5" rotation="45"/>'
        f'<box label="c" {CVAT_BOX} rotation="90"/>'
    )
    target = read_first_target(save_files({"annotations.xml": format_cvat(shapes)}), classes=["a", "b", "c"])
    assert np.argwhere(target.mask[0]).tolist() == [[20, 11], [20, 12], [21, 10]]
    assert target.mask[1, 63, 79] and not target.mask[1, 33, 79]  # clockwise
    assert target.boxes == ((2, (40, 16, 88, 80)),)


def test_cvat_video_tracks(save_files):
    track = "".join(
        f'<box frame="{frame}" outside="{int(frame == 4)}" xtl="{10 * frame}" ytl="0" xbr="90" ybr="20"/>'
        for frame in (1, 3, 4)
    )
    meta = "<meta><task><mode>interpolation</mode><source>case.mp4</source></task></meta>"
    texts = {"annotations.xml": f'<annotations>{meta}<track id="0" label="polyp">{track}</track></annotations>'}
    with pytest.raises(DatasetError, match="Save images"):
        open_dataset(save_files(texts, []))
    root = save_files(texts, [f"images/frame_{index:06}.PNG" for index in range(6)])
    samples = open_dataset(root / "annotations.xml").samples
    left_edges = [[each.box.x0 for each in sample.read_target().boxes] for sample in samples]
    assert left_edges == [[], [10], [20], [30], [], []]
    assert {sample.group for sample in samples} == {"case.mp4"}


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({"labels/a.txt": "0 64 48 20 20"}, "a.txt.*line 1.*fractions"),
        ({"labels/a.txt": f"{YOLO_BOX}\n0 0,5 0,5 0,1 0,1"}, "line 2.*0,5"),
        ({"labels/a.txt": "0 nan 0.5 0.1 0.1"}, "x, y pairs"),
        ({"labels/a.txt": f"{YOLO_BOX} 0.93"}, "got 5"),
        ({"labels/a.txt": YOLO_OUTLINE, "classes.txt": "polyp"}, r"class index in \[0\], got 1"),
        ({"labels/a.txt": YOLO_BOX, "labels/c.txt": YOLO_BOX}, "without an image.*c.txt"),
        ({"labels/a.txt": YOLO_BOX, "data.yaml": "names: [polyp"}, "not valid YAML"),
        ({"images/a.json": format_labelme()}, "without an annotation file.*b.jpg"),
        ({"images/a.json": format_labelme(imageWidth=640)}, "annotated at 640x96"),
        ({"images/a.json": format_labelme()[:-9]}, "a.json.*LabelMe JSON"),
        ({"images/a.json": format_labelme(("polyp", "rectangle", [[500, 5], [600, 9]]))}, "outside the 128x96 image"),
        ({"images/a.json": format_labelme(("polyp", "cuboid", [[5, 5]]))}, "unknown shape_type 'cuboid'"),
        ({f"images/{stem}.json": format_labelme(("polyp", "point", [[5, 5]])) for stem in "ab"}, "lines or points"),
        ({"images/a.xml": "<annotation><object><name>polyp</name></object></annotation>"}, "'xmin' is missing"),
        ({"annotations.xml": format_cvat("<box")}, "CVAT XML"),
        ({"annotations.xml": format_cvat("").replace("b.jpg", "c.jpg")}, "not found.*c.jpg"),
        ({"a.xml": format_cvat('<mask label="a" rle="1, 9" left="0" top="0" width="3" height="2"/>')}, "RLE"),
    ],
)
def test_error_messages_state_the_cause(texts, cause, save_files):
    with pytest.raises(DatasetError, match=cause):
        check_datasets(open_datasets([save_files(texts)], defer_problems=True))


@pytest.mark.parametrize("row", ["0 0,5 0,5 0,5 0,5", "0,0.5,0.5,0.5,0.5", "0;0,5;0,5;0,5;0,5"])
def test_yolo_row_with_commas_is_reported_by_line(save_files, row):
    with pytest.raises(DatasetError, match=r"a\.txt: cannot read line 1 .* expected decimal points and spaces"):
        read_first_target(save_files({"a.txt": row}, ["a.jpg"]))
