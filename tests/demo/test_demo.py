import os
import shutil

import numpy as np
import pytest
from clips import read_csv

from endolens.core.errors import UsageError
from endolens.core.files import compute_sha256
from endolens.core.manifest import MANIFEST_DIRECTORY
from endolens.media.images import read_image
from endolens.synthetic.clip import DEGRADATION_INTERVALS_S, FRAME_COUNT, render_synthetic_frames
from endolens.workflows import demo as run
from endolens.workflows.predict.journal import Journal


@pytest.fixture(scope="module")
def demo(run_command, tmp_path_factory):
    """One default run, with its working, home and temporary directories all set to one empty directory."""
    directory = tmp_path_factory.mktemp("demo")
    process = run_command("demo", cwd=directory, env=os.environ | dict.fromkeys(("HOME", "TMPDIR"), str(directory)))
    return directory / "endolens-demo", process.stdout


@pytest.fixture(scope="module")
def ground_truth():
    indices = sorted({*range(0, FRAME_COUNT, 5), *run.STILLS})
    return dict(zip(indices, render_synthetic_frames(indices=indices), strict=True))


@pytest.fixture
def demo_copy(demo, ground_truth, tmp_path, monkeypatch):
    """An earlier demo's directory. Later demos in the test are cut to two frames, to save time."""
    monkeypatch.setattr(run, "render_synthetic_frames", lambda: [ground_truth[145], ground_truth[149]])
    monkeypatch.setattr(run, "STILLS", {0: run.STILLS[149]})
    return shutil.copytree(demo[0], tmp_path / "copy")


def compute_dice(actual, expected):
    return 2 * (actual & expected).sum() / (actual.sum() + expected.sum())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_demo_writes_one_directory_and_a_synthetic_notice(demo):
    directory, stdout = demo
    assert list(directory.parent.iterdir()) == [directory]
    visible_names = {path.name for path in directory.glob("[!.]*")}
    assert visible_names == {
        "input",
        "masks",
        "overlays",
        "restored",
        "findings.csv",
        "tracks.csv",
        "procedures.csv",
        "report.html",
    }
    assert "are synthetic" in stdout and "are synthetic" in (directory / "report.html").read_text("utf-8")
    assert f"endolens-demo{os.sep}report.html" in stdout


def test_the_model_outlines_the_polyp_in_clear_frames(predictor, ground_truth):
    clear = [frame for frame in ground_truth.values() if frame.degradation is None and frame.mask.mean() > 0.01]
    scores = [compute_dice(predictor(frame.pixels, restore=False).mask, frame.mask) for frame in clear]
    assert len(scores) >= 8 and np.mean(scores) > 0.85


def test_the_saved_masks_match_the_truth(demo, ground_truth):
    for index, name in run.STILLS.items():
        actual, expected = read_image(demo[0] / name.replace("input", "masks"))[..., 0] > 0, ground_truth[index].mask
        assert compute_dice(actual, expected) > 0.7 if expected.any() else not actual.any(), name


def test_one_track_follows_the_polyp_and_no_alarm_comes_before_it(demo, ground_truth):
    [track] = read_csv(demo[0] / "tracks.csv")
    last_empty_index = max(index for index, frame in ground_truth.items() if not frame.mask.any())
    assert 20 <= last_empty_index < int(track["start_frame"]) < last_empty_index + 20
    assert int(track["end_frame"]) == FRAME_COUNT - 1


def test_timeline_has_each_low_quality_interval(demo):
    [record] = Journal(demo[0]).read_results(["synthetic-colonoscopy.mp4"])
    assert [cause for _, _, cause in record.poor_stretches] == list(DEGRADATION_INTERVALS_S)
    for start_s, end_s, cause in record.poor_stretches:
        assert (start_s, end_s) == pytest.approx(DEGRADATION_INTERVALS_S[cause], abs=0.2)


def test_demo_replaces_an_earlier_demo_and_keeps_other_files(predictor, demo_copy):
    (notes := demo_copy / "masks" / "mine.png").write_text("mine")
    assert not run.run_demo(predictor, demo_copy).errors
    assert len(read_csv(demo_copy / "findings.csv")) < 10 and notes.read_text() == "mine"


def test_demo_replaces_an_interrupted_demo(predictor, demo_copy):
    def interrupt_prediction(label, total, unit):
        if label != "Drawing":
            raise KeyboardInterrupt
        return run.ignore_progress(label, total, unit)

    with pytest.raises(KeyboardInterrupt):
        run.run_demo(predictor, demo_copy, interrupt_prediction)
    assert run.run_demo(predictor, demo_copy).report.is_file()


def test_demo_replaces_a_killed_demo(predictor, demo_copy, tmp_path):
    def copy_snapshot(label, total, unit):  # what a kill at this moment would leave, since no clean-up would run
        shutil.copytree(tmp_path / "first", tmp_path / "killed", dirs_exist_ok=True)
        return run.ignore_progress(label, total, unit)

    run.run_demo(predictor, tmp_path / "first", copy_snapshot)
    assert list((tmp_path / "killed").rglob("*.png"))
    assert not run.run_demo(predictor, tmp_path / "killed").errors
    remaining, clean = (
        {
            path.relative_to(tmp_path / name)
            for path in read_files(tmp_path / name)
            if path.parent.name != MANIFEST_DIRECTORY
        }
        for name in ("killed", "first")
    )
    assert remaining == clean


@pytest.mark.parametrize("name", ["findings.csv", run.CLIP, "masks/synthetic-clear.png"])
def test_modified_file_is_not_overwritten(predictor, demo_copy, name):
    (demo_copy / name).write_text("mine")
    before = read_files(demo_copy)
    with pytest.raises(UsageError, match="was modified"):
        run.run_demo(predictor, demo_copy)
    assert read_files(demo_copy) == before


def test_demo_replaces_a_demo_with_version_1_checksums(predictor, demo_copy):
    shutil.rmtree(demo_copy / MANIFEST_DIRECTORY)
    lines = [f"{compute_sha256(path)}  {path.relative_to(demo_copy).as_posix()}\n" for path in read_files(demo_copy)]
    (demo_copy / ".endolens-demo.sha256").write_text("".join(lines))
    assert not run.run_demo(predictor, demo_copy).errors
    assert len(read_csv(demo_copy / "findings.csv")) < 10


def test_demo_rejects_a_predict_output_directory(run_command, demo, tmp_path):
    run_command("predict", demo[0] / run.STILLS[149], "-o", tmp_path)
    before = read_files(tmp_path)
    assert "not written by `endolens demo`" in run_command("demo", "-o", tmp_path, expected_status=2).stderr
    assert read_files(tmp_path) == before
