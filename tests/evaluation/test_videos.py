import dataclasses
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from color_model import GREEN, draw_discs, save_color_model

from endolens.core.arrays import Box
from endolens.core.errors import FileError
from endolens.evaluation.video import evaluator
from endolens.evaluation.video.ground_truth import open_ground_truth
from endolens.media.motion import Motion
from endolens.results.findings import Finding

POLYP, ELSEWHERE = Box(10, 10, 30, 30), Box(70, 70, 90, 90)


def score_video(results, truth):
    return evaluator.score_video(results, truth).compute_entry()


def make_finding(box):
    return Finding(box, 1, box.area, 0, np.ones(box.size[::-1], bool))


def make_results(frames, every=(), confirmed=(), motion=None):
    """Results at 10 frames a second. `every` and `confirmed` give the boxes of the frames that have some."""
    for frame in range(frames):
        findings, alarms = ([make_finding(box) for box in dict(by).get(frame, [])] for by in (every, confirmed))
        buffer = SimpleNamespace(width=100, height=100)
        yield SimpleNamespace(time_s=5 + frame / 10, findings=findings, alarms=alarms, buffer=buffer, motion=motion)


@pytest.fixture
def video(tmp_path):
    (tmp_path / "clip.mp4").touch()
    return tmp_path / "clip.mp4"


@pytest.fixture
def write_boxes(video):
    def write_frames(frames, width=100):
        frames = [[box if isinstance(box, dict) else {"bbox": box} for box in frame] for frame in frames]
        video.with_name("clip_boxes.json").write_text(json.dumps({"width": width, "height": 100, "frames": frames}))
        return open_ground_truth(video)

    return write_frames


def test_sensitivity_delay_and_alarm_events(write_boxes):
    truth = write_boxes([[POLYP] if 10 <= frame < 20 or frame >= 50 else [] for frame in range(60)])
    every = {frame: [POLYP] for frame in range(12, 20)} | {frame: [ELSEWHERE] for frame in (2, 3, 5, 40)}
    every[55] = [Box(0, 0, 100, 100)]
    scored = score_video(make_results(60, every, {frame: [POLYP] for frame in range(15, 20)}), truth)
    keys = "polyp_sensitivity", "time_to_first_detection_s", "frame_sensitivity", "false_alarms_per_minute"
    assert (scored["polyps"], scored["duration_s"]) == (2, pytest.approx(6))
    assert [scored["without_persistence"][key] for key in keys] == pytest.approx([0.5, 0.2, 0.4, 20])
    assert [scored["with_persistence"][key] for key in keys] == pytest.approx([0.5, 0.5, 0.25, 0])
    assert scored["without_persistence"]["loose_findings"] == 1


def test_id_links_boxes_across_gap(write_boxes):
    truth = write_boxes([[{"bbox": POLYP, "id": 0}], *[[]] * 20, [{"bbox": ELSEWHERE, "id": 0}]])
    assert score_video(make_results(22), truth)["polyps"] == 1


def test_negative_video_has_no_sensitivity(write_boxes):
    scored = score_video(make_results(10, {4: [POLYP]}), write_boxes([[]] * 10))["without_persistence"]
    assert (scored["polyp_sensitivity"], scored["false_alarms"]) == (None, 1)


def test_mask_numbering_starts_at_lowest_number(video, save_image, make_square):
    for number in range(1, 13):
        save_image(
            video.with_name("clip_masks") / f"frame{number}.png", make_square(20 * (number > 9)) | make_square(1, 90)
        )
    scored = score_video(make_results(12, {10: [POLYP]}), open_ground_truth(video))
    assert scored["without_persistence"]["detection_delays_s"] == [pytest.approx(0.1)]
    (video.with_name("clip_masks") / "frame4.png").unlink()
    with pytest.raises(FileError, match="no mask for frames 4"):
        open_ground_truth(video)


def test_mismatched_ground_truth_is_rejected(video, write_boxes):
    with pytest.raises(FileError, match="--truth"):
        open_ground_truth(video)
    for frames, message in ((2, "has 2"), (4, "has more")):
        with pytest.raises(FileError, match=message):
            score_video(make_results(frames), write_boxes([[]] * 3))
    with pytest.raises(FileError, match="200x100 here but 100x100"):
        score_video(make_results(1), write_boxes([[]], width=200))
    with pytest.raises(FileError, match="x0, y0, x1, y1"):
        write_boxes([[[50, 50, 20, 20]]])
    with pytest.raises(FileError, match="not a file of boxes"):
        write_boxes([[{"box": POLYP}]])


def test_evaluate_scores_real_clip(real_data_directory, run_command, tmp_path):
    run_command("evaluate", real_data_directory / "other/video/colonoscopy.mp4", "--model", "lite", "-o", tmp_path)
    scored = json.loads((tmp_path / "summary.json").read_text())["videos"]["colonoscopy.mp4"]
    assert [span["frames"] for span in scored["polyp_spans"]] == [53, 8]
    assert 0 < scored["with_persistence"]["frame_sensitivity"] <= scored["without_persistence"]["frame_sensitivity"]
    assert "Polyp 2" in (tmp_path / "report.html").read_text()


def test_dice_and_flicker_match_hand_computed_values(video, save_image, make_square):
    for number in range(4):
        save_image(video.with_name("clip_masks") / f"{number}.png", make_square(20 * (number < 3)))
    no_flow = np.zeros((4, 4, 2), np.float32)
    still = Motion(no_flow, no_flow[..., 0], 1, no_flow[..., 0], Box(0, 0, 64, 64), Box(0, 0, 64, 64))
    boxes = {0: [POLYP], 1: [POLYP], 2: [Box(10, 10, 30, 20)]}
    scored = score_video(make_results(4, boxes, motion=still), open_ground_truth(video))["without_persistence"]
    assert scored["dice"] == pytest.approx((1 + 1 + 2 / 3) / 3)
    assert scored["flicker"] == pytest.approx((0 + 1 / 3 + 1) / 3)
    cut = dataclasses.replace(still, similarity=0)
    scored = score_video(make_results(4, boxes, motion=cut), open_ground_truth(video))["without_persistence"]
    assert scored["flicker"] is None


@pytest.mark.extras
def test_directories_of_frames_are_scored_as_videos(run_command, save_image, tmp_path):
    tissue = cv2.resize(np.random.default_rng(0).uniform(0.7, 1, (16, 16)), (128, 128))[..., None] * (220, 110, 100)
    for directory in ("seq1", "seq2", "stills"):
        for number in (8, 9, 10, 11):  # the target enters at frame 10, which sorts first as text
            discs = [((64, 64), 20, GREEN)] * (number > 9)
            image = draw_discs(tissue.astype(np.uint8), *discs)
            save_image(tmp_path / f"data/images/{directory}/{number}.png", image)
            save_image(tmp_path / f"data/masks/{directory}/{number}.png", 255 * (image[..., 1] > 150).astype(np.uint8))
    model = save_color_model(tmp_path / "model.onnx")

    def evaluate_dataset(*options):
        arguments = tmp_path / "data", "--model", model, "--classes", "green=255", "-o", tmp_path / "out", "--overwrite"
        run_command("evaluate", *arguments, *options)
        return json.loads((tmp_path / "out/summary.json").read_text())

    summary = evaluate_dataset("--frame-rate", "10")
    assert list(summary["videos"]) == ["data/seq1", "data/seq2"] and summary["smoothing"]
    assert summary["videos"]["data/seq1"]["polyp_spans"] == [{"start_s": 0.2, "end_s": 0.3, "frames": 2}]
    assert summary["all_videos"]["duration_s"] == pytest.approx(0.8)
    assert summary["all_videos"]["without_persistence"]["dice"] > 0.9
    assert "an assumed 10 frames per second" in (tmp_path / "out/report.html").read_text()
    summary = evaluate_dataset("--sequences", "--no-smoothing")
    assert len(summary["videos"]) == 3 and not summary["smoothing"]
    assert evaluate_dataset("--no-sequences")["videos"] == {}
