"""A model with several classes, from the predictor to each output file."""

import json

import cv2
import numpy as np
import pytest
from clips import read_csv, read_video, write_video
from color_model import BLUE, CLASS_NAMES, CYAN, GREEN, draw_discs, save_color_model
from PIL import Image

import endolens
from endolens.core.errors import FileError, UsageError
from endolens.media.images import write_image
from endolens.results import get_class_color
from endolens.workflows.predict import BatchSettings, run_batch

pytestmark = pytest.mark.extras

CSV_NAMES = ("green", f"'{CLASS_NAMES[1]}")


@pytest.fixture(scope="module")
def color_predictor(tmp_path_factory):
    return endolens.load(save_color_model(tmp_path_factory.mktemp("model") / "colors.onnx"))


@pytest.fixture(scope="module")
def image(scene):
    """A green disc with a smaller cyan disc inside it, and a separate blue disc."""
    return draw_discs(scene.empty, ((400, 180), 45, GREEN), ((400, 180), 18, CYAN), ((580, 300), 28, BLUE))


def find_color(pixels, class_index, tolerance=0):
    return np.abs(pixels.astype(int) - get_class_color(class_index)).max(axis=2) <= tolerance


def test_each_class_has_its_own_plane_and_findings(color_predictor, image):
    result = color_predictor(image)
    assert result.class_names == CLASS_NAMES
    assert result.mask.shape == result.probability.shape == (3, *image.shape[:2])
    assert sorted((each.class_index, each.class_name) for each in result.findings) == [
        (index, CLASS_NAMES[index]) for index in (0, 1, 1)
    ]
    rows, columns = [180, 180, 300, 100], [435, 400, 580, 580]  # green, cyan, blue, tissue
    expected = [[True, True, False, False], [False, True, True, False], [False] * 4]
    assert result.mask[:, rows, columns].tolist() == (result.probability[:, rows, columns] > 0.5).tolist() == expected


@pytest.mark.parametrize(("outer_color", "expected"), [(GREEN, [1, 2, 0]), (BLUE, [2, 1, 0])])
def test_smallest_finding_wins_in_the_class_map(color_predictor, scene, outer_color, expected):
    result = color_predictor(draw_discs(scene.empty, ((400, 180), 45, outer_color), ((400, 180), 18, CYAN)))
    assert result.class_map[180, [435, 400, 500]].tolist() == expected


def test_each_class_has_its_own_operating_point_until_the_user_overrides_it(image, tmp_path):
    path = save_color_model(tmp_path / "model.onnx", min_confidences=(0.9, 0.9999999, 0.9))
    assert {finding.class_index for finding in endolens.load(path)(image).findings} == {0}
    assert {finding.class_index for finding in endolens.load(path, min_confidence=0.5)(image).findings} == {0, 1}
    classes = endolens.load(path, threshold=0.7).classes
    assert [(spec.threshold, spec.min_confidence) for spec in classes] == [(0.7, 0.9), (0.7, 0.9999999), (0.7, 0.9)]


def test_class_count_must_match_the_graph(tmp_path):
    with pytest.raises(FileError, match="does not match its metadata"):
        endolens.load(save_color_model(tmp_path / "model.onnx", class_names=("a", "b")))


def test_blank_results_keep_every_plane(color_predictor):
    from skimage.data import astronaut

    for pixels in (astronaut(), np.zeros((64, 64, 3), np.uint8)):
        result = color_predictor.copy_with_redaction()(pixels)
        assert result.mask.shape == result.probability.shape == (3, *pixels.shape[:2]) and len(result.logits) == 3
        assert not (result.mask.any() or result.class_map.any() or result.overlay.any())


@pytest.mark.parametrize("crop", [True, False])
def test_legend_lists_the_outlined_classes_inside_a_circular_visible_area(image, tmp_path, crop):
    circle = cv2.circle(np.zeros(image.shape[:2], np.uint8), (480, 256), 220, 1, -1)
    predictor = endolens.load(
        save_color_model(tmp_path / "model.onnx", ("green", "long name " * 20, "absent")), crop=crop
    )
    result = predictor.copy_with_redaction()(image * circle[..., None])
    below_findings = np.s_[360:]
    assert [find_color(result.overlay[below_findings], index).any() for index in range(3)] == [True, True, False]
    assert not (result.overlay != result.image).any(axis=2)[cv2.dilate(circle, np.ones((5, 5))) == 0].any()
    assert (
        find_color(result.overlay[215:235, 390:410], 0, 60).any() and find_color(result.overlay[320:340], 1, 60).any()
    )


def test_labels_of_findings_with_the_same_box_do_not_overlap(color_predictor, scene):
    def count_label_rows(color):
        result = color_predictor(draw_discs(scene.empty, ((400, 180), 90, color)))
        return (result.overlay != result.image)[:110, 310:320].any(axis=(1, 2)).sum()

    assert count_label_rows(CYAN) >= 1.8 * count_label_rows(GREEN) > 0


def test_all_255_class_colors_are_distinct():
    assert len({get_class_color(index) for index in range(255)} - {(0, 0, 0)}) == 255


def test_batch_writes_the_class_to_every_output(color_predictor, image, tmp_path):
    write_image(tmp_path / "in/a.png", image)
    write_video(tmp_path / "in/b.mp4", [image] * 6)
    output, settings = tmp_path / "out", BatchSettings(save=("masks", "overlays", "coco"))
    run_batch(color_predictor, [tmp_path / "in"], output, settings)
    for name in ("a.png", "b/000005.png"):
        mask = Image.open(output / "masks" / name)
        assert (mask.mode, json.loads(mask.info["classes"])) == ("P", list(CLASS_NAMES))
        assert np.asarray(mask)[[180, 180, 300, 100], [435, 400, 580, 580]].tolist() == [1, 2, 2, 0]
        assert mask.convert("RGB").getpixel((580, 300)) == get_class_color(1)
    findings, tracks = read_csv(output / "findings.csv"), read_csv(output / "tracks.csv")
    assert list(findings[0])[-1] == list(tracks[0])[-1] == "class"
    assert sorted(row["class"] for row in tracks) == [CSV_NAMES[1], CSV_NAMES[1], "green"]
    assert {(row["track"], row["class"]) for row in findings if row["track"]} == {
        (row["track"], row["class"]) for row in tracks
    }
    coco = json.loads((output / "coco.json").read_text())
    assert [(category["id"], category["name"]) for category in coco["categories"]] == list(enumerate(CLASS_NAMES, 1))
    largest_first = sorted(
        (each for each in coco["annotations"] if each["image_id"] == 1), key=lambda each: -each["area"]
    )
    assert [annotation["category_id"] for annotation in largest_first] == [1, 2, 2]
    legend = read_video(output / "overlays/b.mp4")[-1][0][400:]
    assert [find_color(legend, index, tolerance=45).any() for index in range(3)] == [True, True, False]

    assert run_batch(color_predictor, [tmp_path / "in"], output, settings, resume=True).skipped_count == 2
    assert read_csv(output / "findings.csv") == findings
    with pytest.raises(UsageError, match=r"other settings \(threshold\)"):
        run_batch(color_predictor.copy_with_thresholds(0.6), [tmp_path / "in"], output, settings, resume=True)


def test_report_names_colors_and_filters_the_classes(page, color_predictor, image, scene, tmp_path):
    write_image(tmp_path / "in/both.png", image)
    write_image(tmp_path / "in/green.png", draw_discs(scene.empty, ((400, 180), 45, GREEN)))
    write_video(tmp_path / "in/a.mp4", [image] * 6)
    page.goto(run_batch(color_predictor, [tmp_path / "in"], tmp_path / "out", BatchSettings()).report.as_uri())
    assert page.locator("#classes td:first-child").all_inner_texts() == list(CLASS_NAMES)
    assert page.locator("#classes td:nth-child(n+5)").all_inner_texts() == ["2", "1", "2", "2", "0", "0"]
    assert set(page.locator("#tracks .class-name").all_inner_texts()) == set(CLASS_NAMES[:2])
    assert len({interval.bounding_box()["y"] for interval in page.locator("#timeline .found").all()}) == 2
    page.get_by_label("Show").select_option(label=f"With {CLASS_NAMES[1]}")
    assert page.locator("#stills h3").all_inner_texts() == ["both.png"]
    strokes = page.locator("#stills path").evaluate_all("paths => paths.map(path => getComputedStyle(path).stroke)")
    assert strokes == [f"rgb{get_class_color(index)}" for index in (0, 1)]
