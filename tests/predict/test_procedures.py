"""A video's study outputs, and resuming a half-done video."""

import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from clips import compute_mae, read_csv, read_video, write_video
from skimage.data import astronaut

from endolens.media.images import read_image, write_image
from endolens.results.quality import Quality
from endolens.workflows.predict.checkpoint import CHECKPOINTS_DIRECTORY
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import SAVE_CHOICES, BatchSettings

SIZE, RATE, FRAME_COUNT, SEGMENT_FRAME_COUNT = (384, 256), 10, 34, 8
TABLES = ("findings.csv", "tracks.csv", "procedures.csv", "frames.csv", "coco.json")


@pytest.fixture(scope="module", autouse=True)
def short_segments():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("endolens.workflows.predict.video.SEGMENT_FRAME_COUNT", SEGMENT_FRAME_COUNT)
        yield


def run_predict(predictor, video, output_directory, on_frame=lambda frame_count: None, every=1, **options):
    """Return how many frames were processed. `on_frame` is called with that count so far."""
    steps = []

    def advance(step):
        steps.append(step)
        on_frame(len(steps) - 1)

    settings = BatchSettings(save=SAVE_CHOICES, every=every)
    summary = run_batch(
        predictor, [video], output_directory, settings, progress=lambda *_: nullcontext(advance), **options
    )
    assert not summary.errors
    return len(steps) - 1


@pytest.fixture(scope="module")
def procedure(tmp_path_factory, predictor, scene, short_segments):
    """The scope leaves the body just before a segment ends. Each snapshot is the directory after a SIGKILL."""
    root = tmp_path_factory.mktemp("procedure")
    polyp, room = (cv2.resize(pixels, SIZE, interpolation=cv2.INTER_AREA) for pixels in (scene.polyp, astronaut()))
    noise = np.random.default_rng(0).integers(0, 4, (FRAME_COUNT, *polyp.shape), np.uint8)
    frames = [room if 19 <= index < 24 else cv2.add(polyp, noise[index] * (polyp > 60)) for index in range(FRAME_COUNT)]
    video = write_video(root / "a.mp4", frames, rate=RATE)

    def take_snapshot(frame_count):
        if frame_count in (5, 12, 27):
            shutil.copytree(root / "out", root / f"killed-{frame_count}")

    run_predict(predictor, video, root / "out", take_snapshot)
    return SimpleNamespace(root=root, video=video, output=root / "out")


def list_outputs(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith(".endolens-manifest"))


def test_tables_agree_with_each_other(procedure):
    frames, (row,) = (read_csv(procedure.output / name) for name in ("frames.csv", "procedures.csv"))
    assert ",".join(row) == "source,duration_s,in_body_s,usable_s,cecum_s,withdrawal_s,track_count"
    assert list(frames[0]) == ["source", "frame", "time_s", "in_body", *Quality._fields, "problem", "scene"]
    assert [int(each["frame"]) for each in frames if each["in_body"] == "0"] == list(range(19, 25))
    assert (frames[20]["scene"], frames[20]["problem"], frames[20]["blur"]) == ("not-endoscopy", "out-of-body", "")
    assert (float(row["duration_s"]), float(row["in_body_s"])) == (3.4, 2.8)
    assert float(row["usable_s"]) == sum(not each["problem"] for each in frames) / RATE
    assert int(row["track_count"]) == len(read_csv(procedure.output / "tracks.csv")) > 0


def test_clip_and_best_frame_are_those_of_the_redacted_overlay(procedure):
    track = read_csv(procedure.output / "tracks.csv")[0]
    overlay, clip = (read_video(procedure.output / name) for name in ("overlays/a.mp4", "clips/a/1.mp4"))
    assert [time_s for _, time_s in overlay] == pytest.approx(np.arange(FRAME_COUNT) / RATE)
    assert len(clip) > int(track["end_frame"])
    assert all(np.array_equal(actual[0], expected[0]) for actual, expected in zip(clip, overlay, strict=False))
    assert clip[20][0].max() < 8
    assert compute_mae(read_image(procedure.output / "clips/a/1.jpg"), overlay[int(track["best_frame"])][0]) < 3


@pytest.mark.parametrize("killed_frame", [5, 12, 27])
def test_killed_video_resumes_with_the_same_outputs(procedure, predictor, tmp_path, killed_frame):
    output = shutil.copytree(procedure.root / f"killed-{killed_frame}", tmp_path / "out")
    finished_count = killed_frame - killed_frame % SEGMENT_FRAME_COUNT
    assert run_predict(predictor, procedure.video, output, resume=True) == FRAME_COUNT - finished_count
    assert list_outputs(output) == list_outputs(procedure.output)
    assert not (output / CHECKPOINTS_DIRECTORY).exists()
    for name in (*TABLES, *(name for name in list_outputs(output) if name.startswith("masks"))):
        assert (output / name).read_bytes() == (procedure.output / name).read_bytes(), name
    for name in ("overlays/a.mp4", "restored/a.mp4", "clips/a/1.mp4"):
        for actual, expected in zip(read_video(output / name), read_video(procedure.output / name), strict=True):
            assert actual[1] == expected[1]
            assert compute_mae(actual[0], expected[0]) < 1


def stop_at_frame(last_frame_count):
    def raise_interrupt(frame_count):
        if frame_count == last_frame_count:
            raise KeyboardInterrupt

    return raise_interrupt


def test_interrupted_video_resumes_at_a_stride(procedure, predictor, tmp_path):
    run_predict(predictor, procedure.video, tmp_path / "whole", every=3)
    with pytest.raises(KeyboardInterrupt):
        run_predict(predictor, procedure.video, tmp_path / "out", stop_at_frame(9), every=3)
    assert run_predict(predictor, procedure.video, tmp_path / "out", every=3, resume=True) == 4
    assert all((tmp_path / "out" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes() for name in TABLES)


@pytest.mark.parametrize("change", ["overwrite", "input", "masks/a/000003.png", "*/*/0/overlays", "*/*/state.json"])
def test_stale_or_incomplete_checkpoint_is_discarded(procedure, predictor, tmp_path, change):
    output, video = shutil.copytree(procedure.root / "killed-12", tmp_path / "out"), procedure.video
    if change == "input":
        video = write_video(tmp_path / "a.mp4", [frame for frame, _ in read_video(video)], rate=RATE)
    elif change.startswith("masks"):
        (output / change).unlink()
    elif change != "overwrite":
        (path,) = output.glob(change)
        path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(KeyboardInterrupt):
        run_predict(
            predictor, video, output, stop_at_frame(2), resume=change != "overwrite", overwrite=change == "overwrite"
        )
    assert list_outputs(output / "masks") == ["a/000000.png"]


def test_stills_have_frame_rows_and_no_clips(predictor, scene, tmp_path):
    write_image(tmp_path / "in/polyp.png", scene.polyp)
    write_image(tmp_path / "in/room.png", astronaut())
    run_batch(predictor, [tmp_path / "in"], tmp_path / "out", BatchSettings(save=("clips", "frames"), redact=False))
    rows = read_csv(tmp_path / "out/frames.csv")
    assert [(row["source"], row["time_s"], row["in_body"]) for row in rows] == [
        ("polyp.png", "", "1"),
        ("room.png", "", "0"),
    ]
    assert not {"clips", "procedures.csv"} & {path.name for path in (tmp_path / "out").iterdir()}


def test_cecum_is_estimated_on_real_frames(real_data_directory, predictor, tmp_path):
    def read_frames(directory, count):
        return [
            cv2.resize(read_image(path), SIZE) for path in sorted((real_data_directory / directory).iterdir())[:count]
        ]

    colon, room = read_frames("validation/sequences/images/seq17", 4), read_frames("other/scenes/not-endoscopy", 2)
    cecum = read_frames("other/scenes/ileocecal-valve", 3) + read_frames("other/scenes/cecum", 5)
    videos = {"complete.mp4": room + colon + cecum + colon + room, "incomplete.mp4": room + colon}
    paths = [write_video(tmp_path / name, frames, rate=1) for name, frames in videos.items()]
    run_batch(predictor, paths, tmp_path / "out", BatchSettings(save=()))
    rows = read_csv(tmp_path / "out/procedures.csv")
    assert [(row["cecum_s"], row["withdrawal_s"]) for row in rows] == [("6.0", "12.0"), ("", "")]
