"""Evaluating and comparing several classes, against cases worked by hand."""

import csv
import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import endolens
from endolens.core.errors import EndolensError
from endolens.datasets.formats.class_directories import format_directory_name
from endolens.datasets.hashes import compute_frame_hash, pack_hashes
from endolens.evaluation import evaluate
from endolens.evaluation.statistics import compute_estimates
from endolens.evaluation.storage import read_evaluation
from endolens.modelfile.info import ClassSpec, TrainingInfo
from endolens.reports.terminal import format_comparison, format_evaluation
from endolens.workflows.compare import run_comparison
from endolens.workflows.evaluate import EvaluationJob, run_evaluation

NAMES = ("kidney", "tool")
MARKUP_NAME = "-<img src onerror>, é_%/|"


@pytest.fixture
def planes(make_square):
    """For each frame, the true and the predicted planes of NAMES.

    The kidney's Dice is 1 and 0.5, and it is absent from two frames, with one false alarm. The tool's Dice is 0.25,
    and it is absent from three frames, with no false alarm.
    """
    empty, left, right = make_square(0), make_square(20), make_square(20, 60)
    return {
        "a": ([left, right], [left, make_square(20, 75)]),
        "b": ([left, empty], [make_square(20, 20), empty]),
        "c": ([empty, empty], [make_square(10), empty]),
        "d": ([empty, empty], [empty, empty]),
    }


def to_class_map(planes, values=(1, 2)):
    return sum(plane // 255 * value for plane, value in zip(planes, values, strict=True))


@pytest.fixture
def dataset(tmp_path, planes, save_image):
    for frame, (truth, _) in planes.items():
        save_image(tmp_path / f"set/images/{frame}.png", np.full((100, 100, 3), 120, np.uint8))
        for name, plane in zip(NAMES, truth, strict=True):
            if plane.any():
                save_image(tmp_path / f"set/masks_{name}/{frame}.png", plane)
    return tmp_path / "set"


@pytest.fixture
def write_predictions(tmp_path, planes, save_image):
    def write_layout(layout):
        directory = tmp_path / "maps"
        directory.mkdir()
        for frame, (_, prediction) in planes.items():
            for name, plane in zip(NAMES, prediction, strict=True):
                if layout == "directories":
                    save_image(directory / f"{name}/{frame}.png", plane // 255 * 200)
                elif layout == "sparse" and plane.any():
                    save_image(directory / f"masks_{name}/{frame}.png", plane)
            if layout == "indices":
                save_image(directory / f"{frame}.png", to_class_map(prediction))
            elif layout == "palette":  # another order, and a class that is not scored
                image, text = Image.fromarray(to_class_map(prediction, (3, 1))), PngInfo()
                image.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0, 0, 0, 255])
                text.add_text("classes", json.dumps(["tool", "ureter", "kidney"]))
                image.save(directory / f"{frame}.png", pnginfo=text)
        return directory

    return write_layout


def assert_scores(actual, **expected):
    assert {key: actual[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("layout", ["directories", "sparse", "indices", "palette"])
def test_class_scores_and_their_mean(dataset, write_predictions, layout):
    evaluation = evaluate(dataset, predictions=write_predictions(layout), classes=NAMES)
    summary, (kidney, tool) = evaluation.summary, evaluation.summary["classes"].values()
    assert tuple(summary["classes"]) == NAMES and not summary["warnings"]
    assert_scores(kidney, dice=0.75, iou=2 / 3, pooled_dice=12 / 17, false_alarm_rate=0.5, empty_frames=2)
    assert_scores(tool, dice=0.25, iou=1 / 7, polyp_sensitivity=0, false_alarm_rate=0, empty_frames=3)
    assert_scores(summary, dice=0.5, iou=17 / 42, polyp_sensitivity=0.5, false_alarm_rate=0.25, frames=4, polyps=3)
    assert_scores(summary["by_size"]["medium"], dice=0.5, frames=2)
    assert evaluation.table["dice"].tolist() == [[1, 0.5, 0, 1], [0.25, 1, 1, 1]]


def test_mean_over_classes_has_intervals():
    dice = np.array([[1, 0.5], [0.2, 0.4]]), np.ones((2, 2))
    alarms = np.array([[0.0, 0], [1, 1]]), np.ones((2, 2))
    intervals = compute_estimates({"dice": dice, "false_alarm_rate": alarms})["intervals"]
    assert intervals["dice"] == pytest.approx([0.45, 0.6])  # the class means of the second frame, and of the first
    assert intervals["false_alarm_rate"] == pytest.approx([0.5 - 0.6576 / 2, 0.5 + 0.6576 / 2], abs=1e-4)  # Wilson, 0/2


def test_overlapping_classes_are_scored_independently(dataset, save_image, make_square):
    save_image(dataset / "masks_tool/b.png", make_square(30))
    for protocol, key in (("standard", "dice"), ("endocaver", "dice"), ("pranet", "max_dice")):
        summary = evaluate(dataset, predictions=dataset, classes=NAMES, protocol=protocol).summary
        assert [scores[key] for scores in (summary, *summary["classes"].values())] == [1, 1, 1]


def test_labels_select_values_and_absent_class_has_no_dice(write_dataset, planes):
    frames = {frame: [to_class_map(each, (40, 90)) for each in pair] for frame, pair in planes.items()}
    dataset, maps = write_dataset(frames)
    summary = evaluate(dataset, predictions=maps, classes=["tool=90", "ureter=200", "kidney=40"]).summary
    assert [scores["dice"] for scores in summary["classes"].values()] == [0.25, None, 0.75]
    assert_scores(summary, dice=0.5, false_alarm_rate=0.5 / 3)
    assert "No mask has the class ureter" in summary["warnings"][0]
    with pytest.raises(EndolensError, match="hold 40, 90; select one with --classes kidney=VALUE"):
        evaluate(dataset, predictions=maps, classes=["kidney"])


def test_one_class_is_selected_from_palette_predictions(dataset, write_predictions):
    maps = write_predictions("palette")
    assert evaluate(dataset, predictions=maps, classes=["tool"]).table["dice"].tolist() == [0.25, 1, 1, 1]
    assert evaluate(dataset, predictions=maps, labels=["tool"]).summary["dice"] == 0.25
    with pytest.raises(EndolensError, match="its classes are tool, ureter, kidney, not organ"):
        evaluate(dataset, predictions=maps, classes=["organ=kidney"])


def test_merged_prediction_values_add_note(dataset, write_predictions):
    summary = evaluate(dataset, predictions=write_predictions("indices"), classes=["tool"]).summary
    assert "hold 1, 2, merged into one class" in summary["notes"][-1]


def test_incomplete_class_predictions_are_rejected(dataset, write_predictions):
    maps = write_predictions("directories")
    with pytest.raises(EndolensError, match="a subdirectory for each class"):
        evaluate(dataset, predictions=maps / "kidney", classes=NAMES)
    (maps / "tool/d.png").unlink()
    with pytest.raises(EndolensError, match="no prediction for 1 of 4 frames: d"):
        evaluate(dataset, predictions=maps, classes=NAMES)
    shutil.rmtree(maps / "tool")
    with pytest.raises(EndolensError, match="no subdirectory for the classes tool"):
        evaluate(dataset, predictions=maps, classes=NAMES)


@pytest.fixture
def comparison(dataset, write_predictions, tmp_path):
    """Compare the predictions, in old/, with the ground truth, in new/. The tool is named MARKUP_NAME."""
    classes = ["kidney", f"{MARKUP_NAME}=tool"]
    run_evaluation(
        EvaluationJob([dataset], tmp_path / "old", predictions=write_predictions("indices"), classes=classes)
    )
    truth = shutil.copytree(dataset, tmp_path / "truth")
    (truth / "masks_tool").rename(truth / format_directory_name(MARKUP_NAME))
    run_evaluation(EvaluationJob([dataset], tmp_path / "new", predictions=truth, classes=classes[::-1]))
    return run_comparison([tmp_path / "old", tmp_path / "new"], tmp_path / "out")


def test_files_and_comparison_show_each_class(comparison, tmp_path):
    rows = list(csv.DictReader((tmp_path / "old/per_image.csv").read_text("utf-8").splitlines()))
    assert len(rows) == 8 and list(rows[0])[-1] == "class"
    assert [(row["class"], row["dice"]) for row in rows[:2]] == [("kidney", "1.0"), (f"'{MARKUP_NAME}", "0.25")]
    lines = list(format_evaluation(json.loads((tmp_path / "old/summary.json").read_text())))
    assert lines[1] == " kidney: in 2 frames, absent from 2"
    assert [line.split()[1] for line in lines if line.startswith("  Dice")] == ["0.750", "0.250", "0.500"]

    compared = comparison["datasets"]["set"]
    gains = [entry["differences"]["new"] for entry in (*compared["classes"].values(), compared)]
    assert [(gain["dice"], gain["false_alarm_rate"]) for gain in gains] == [(0.25, -0.5), (0.75, 0), (0.5, -0.25)]
    assert f"set, {MARKUP_NAME}: Dice" in "\n".join(format_comparison(comparison))
    markdown, latex = ((tmp_path / f"out/table.{suffix}").read_text("utf-8") for suffix in ("md", "tex"))
    assert r"| set | -\<img src onerror\>, é\_%/\| | old | 0.250 |" in markdown
    assert "| set | Mean over classes | new | **1.000** |" in markdown
    assert "set & kidney & old & 0.750 &" in latex and "{lllr" in latex and latex.count(r"\midrule") == 3


def test_compare_rejects_different_classes(comparison, dataset, tmp_path):
    run_evaluation(EvaluationJob([dataset], tmp_path / "one", predictions=dataset, classes=["kidney"]))
    with pytest.raises(EndolensError, match="same --classes"):
        run_comparison([tmp_path / "old", tmp_path / "one"], tmp_path / "rejected")


def test_version_1_summary_gains_class_and_wilson_intervals(dataset, write_predictions, tmp_path):
    job = EvaluationJob([dataset], tmp_path / "out", predictions=write_predictions("palette"), classes=["kidney"])
    expected = run_evaluation(job)["datasets"]["set"]["classes"]["kidney"]
    summary = json.loads((path := tmp_path / "out/summary.json").read_text())
    del summary["datasets"]["set"]["classes"]
    summary["datasets"]["set"]["intervals"] |= {"polyp_sensitivity": [1, 1], "false_alarm_rate": [0, 1]}
    path.write_text(json.dumps(summary | {"format_version": 1}))
    path = tmp_path / "out/per_image.csv"
    path.write_text("".join(line.rpartition(",")[0] + "\n" for line in path.read_text().splitlines()))
    assert read_evaluation(tmp_path / "out").datasets["set"]["classes"] == {"target": expected}


def test_reports_show_each_class_in_browser(comparison, tmp_path, page):
    page.goto((tmp_path / "old/report.html").as_uri())
    captions = {
        section.locator("h2").inner_text(): section.locator("figcaption b").all_inner_texts()
        for section in page.locator("section section").all()
    }
    assert captions == {
        "set, kidney": ["Dice 0.500", "Dice 1.000", "No target, 1.0% marked"],
        f"set, {MARKUP_NAME}": ["Dice 0.250"],
    }
    page.goto((tmp_path / "out/report.html").as_uri())
    assert page.locator("section h2").all_inner_texts() == [*captions, "set, Mean over classes"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, scene):
    """A model whose two classes both start from `lite`. The class `core` has a higher threshold."""
    from endolens.models.registry import build
    from endolens.models.storage import describe, load_network, save_network

    source, info = load_network("lite")
    network = build("lite", info.options | {"presence_width": 0}, class_count=2)
    network.load_initial_weights(source)
    classes = [ClassSpec(name="core", threshold=0.99), ClassSpec(name="polyp")]
    training = TrainingInfo(frame_hashes=pack_hashes([compute_frame_hash(scene.polyp)]))
    path = tmp_path_factory.mktemp("model") / "two.safetensors"
    save_network(path, network.eval(), describe("lite", network, info.input_size, classes=classes, training=training))
    return str(path)


@pytest.fixture
def polyp_dataset(tmp_path, scene, save_image):
    save_image(tmp_path / "polyps/images/a.png", scene.polyp)
    save_image(tmp_path / "polyps/masks/a.png", scene.mask)
    return tmp_path / "polyps"


@pytest.mark.extras
def test_model_classes_are_matched_by_name(model, polyp_dataset, scene, tmp_path, run_command_in_process):
    core, polyp = (
        2 * (m & scene.mask).sum() / (m.sum() + scene.mask.sum()) for m in endolens.load(model)(scene.polyp).mask
    )
    assert abs(core - polyp) > 0.005
    assert evaluate(polyp_dataset, model=model, classes=["polyp"]).summary["dice"] == pytest.approx(polyp, abs=1e-3)
    with pytest.raises(EndolensError, match="as in --classes polyp"):
        evaluate(polyp_dataset, model=model)
    with pytest.raises(EndolensError, match="--classes core=255"):
        evaluate(polyp_dataset, model=model, labels=["255"])
    with pytest.raises(EndolensError, match="no class ulcer; it has core, polyp"):
        evaluate(polyp_dataset, model=model, classes=["ulcer=255"])

    shutil.copytree((polyp_dataset / "masks").rename(polyp_dataset / "masks_polyp"), polyp_dataset / "masks_core")
    run_command_in_process("evaluate", polyp_dataset, "--model", model, "--sweep", "-o", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    scores = summary["datasets"]["polyps"]
    assert [each["dice"] for each in scores["classes"].values()] == pytest.approx([core, polyp], abs=1e-3)
    assert scores["sweep"]["degradations"]["fog"][0]["dice"] == pytest.approx((core + polyp) / 2, abs=0.03)
    assert summary["source"]["classes"]["core"]["threshold"] == 0.99
    assert scores["near_training_frames"] == 1 and scores["warnings"][0].startswith("1 of 1 frames")

    run_command_in_process("predict", polyp_dataset / "images", "--model", model, "-o", tmp_path / "predicted")
    saved = evaluate(polyp_dataset, predictions=tmp_path / "predicted", classes=["polyp", "core"]).summary
    assert saved["classes"]["core"]["dice"] == pytest.approx(core, abs=1e-3)
    assert "overlapping predictions" in saved["notes"][-1]


@pytest.mark.extras
def test_video_is_scored_for_one_named_class(model, scene, tmp_path, save_image):
    height, width = scene.mask.shape
    with av.open(video := tmp_path / "clip.mkv", "w") as container:
        stream = container.add_stream("ffv1", rate=25, width=width, height=height, pix_fmt="bgr0")
        for index in range(2):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene.polyp, "rgb24")))
            save_image(tmp_path / f"clip_masks/{index}.png", np.zeros_like(scene.mask))
        container.mux(stream.encode())
    with pytest.raises(EndolensError, match=r"one class.*as in --classes polyp"):
        run_evaluation(EvaluationJob([video], tmp_path / "out", model=model))
    summary = run_evaluation(EvaluationJob([video], tmp_path / "out", model=model, classes=["polyp"]))
    assert summary["videos"]["clip.mkv"]["without_persistence"]["false_alarms"] == 1  # both classes would make 2
