import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from clips import PATIENT, read_csv, read_video, write_dicom, write_video
from PIL import Image

from endolens.core.errors import EndolensError, UsageError
from endolens.datasets.folder import open_dataset
from endolens.media.images import write_image
from endolens.workflows.predict.journal import JOURNAL_FILENAME
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings

MASKS = BatchSettings(save=("masks",))


def list_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name for name in names if not name.startswith(".endolens-")}


def list_masks(directory):
    return list_files(directory / "masks")


@pytest.fixture
def write_stills(tmp_path, scene):
    def write_files(*names):
        for name in names:
            write_image(tmp_path / name, scene.polyp)

    return write_files


def test_directory_of_valid_and_damaged_files(run_command, tmp_path, write_stills, scene, predictor):
    write_stills("in/a.png", "in/sub dir/É.jpg")
    write_video(tmp_path / "in/clip.mp4", [scene.empty] * 2 + [scene.polyp] * 8)
    for name in ("Thumbs.db", ".DS_Store", "._a.jpg", "a.json", "notes.txt", "README", "broken.jpg"):
        (tmp_path / "in" / name).write_text("junk")
    (tmp_path / "in/empty.png").touch()
    done = run_command("predict", "in", "missing.png", "-o", "out", expected_status=1, cwd=tmp_path)
    assert [line.split(":")[0] for line in done.stderr.splitlines()] == ["in/broken.jpg", "in/empty.png", "missing.png"]
    out = tmp_path / "out"
    assert list_files(out) == {
        *("findings.csv", "tracks.csv", "procedures.csv", "report.html", "overlays/clip.mp4", "restored/clip.mp4"),
        *("masks/a.png", "overlays/a.jpg", "restored/a.png"),
        *("masks/sub dir/É.png", "overlays/sub dir/É.jpg", "restored/sub dir/É.png"),
    }
    expected = predictor.copy_with_redaction()(scene.polyp)
    assert np.array_equal(np.asarray(Image.open(out / "masks/a.png")), expected.mask * 255)
    assert np.array_equal(np.asarray(Image.open(out / "restored/a.png")), expected.restored)
    rows = read_csv(out / "findings.csv")
    assert ",".join(rows[0]) == "source,frame,time_s,track,confidence,x0,y0,x1,y1,area_fraction,class"
    assert [int(rows[0][key]) for key in ("x0", "y0", "x1", "y1")] == list(expected.findings[0].box)
    assert [(row["frame"], row["time_s"], row["track"]) for row in rows[3:5]] == [("4", "0.16", ""), ("5", "0.2", "1")]
    (track,) = read_csv(out / "tracks.csv")
    assert [track[key] for key in ("start_frame", "end_frame", "alarm_s", "frames")] == ["2", "9", "0.2", "8"]
    assert len(read_video(out / "overlays/clip.mp4")) == len(read_video(out / "restored/clip.mp4")) == 10


@pytest.mark.parametrize(
    "options",
    [["--save", "mask"], ["--threshold", "2"], ["--every", "0"], ["--persistence", "nan"], ["--model", "lit"]],
)
def test_invalid_usage_exits_with_2_and_writes_nothing(run_command, tmp_path, write_stills, options):
    write_stills("a.png")
    run_command("predict", "a.png", "-o", "out", *options, expected_status=2, cwd=tmp_path)
    assert not (tmp_path / "out").exists()


def test_save_none_and_frame_masks_on_request(predictor, tmp_path, scene):
    clip = write_video(tmp_path / "a.mp4", [scene.polyp] * 5)
    run_batch(predictor, [clip], tmp_path / "none", BatchSettings(save=()))
    assert list_files(tmp_path / "none") == {"findings.csv", "tracks.csv", "procedures.csv", "report.html"}
    run_batch(predictor, [clip], tmp_path / "out", BatchSettings(save=("masks",), every=2))
    assert list_masks(tmp_path / "out") == {"a/000000.png", "a/000002.png", "a/000004.png"}
    run_batch(predictor, [clip], tmp_path / "out", BatchSettings(save=()), overwrite=True)
    assert not (tmp_path / "out/masks").exists()


def test_colliding_names_each_get_a_result(predictor, tmp_path, write_stills):
    write_stills("x/a.jpg", "x/a.png", "x/a.jpg.png", "x/b.png", "x/B.png", "y/b.png")
    run_batch(predictor, [tmp_path / "x", tmp_path / "y", tmp_path / "y/b.png"], tmp_path / "out", MASKS)
    assert len({name.lower() for name in list_masks(tmp_path / "out")}) == 6
    assert {"x/a.png.png", "y/b.png"} < list_masks(tmp_path / "out")
    assert len({row["source"] for row in read_csv(tmp_path / "out/findings.csv")}) == 6


def test_earlier_results_need_overwrite_and_leave_no_stale_file(predictor, tmp_path, write_stills):
    write_stills("a.png", "b.png")
    run_batch(predictor, [tmp_path / "a.png"], tmp_path / "out", MASKS)
    with pytest.raises(UsageError, match="--overwrite"):
        run_batch(predictor, [tmp_path / "b.png"], tmp_path / "out", MASKS)
    write_stills("out/masks/mine.png")
    run_batch(predictor, [tmp_path / "b.png"], tmp_path / "out", MASKS, overwrite=True)
    assert list_masks(tmp_path / "out") == {"b.png", "mine.png"}


def test_inputs_and_ground_truth_masks_are_never_replaced(predictor, tmp_path, write_stills):
    write_stills("set/images/a.png", "set/masks/a.png")
    with pytest.raises(UsageError, match="not written by `endolens predict`"):
        run_batch(predictor, [tmp_path / "set/images"], tmp_path / "set", MASKS, overwrite=True)
    run_batch(predictor, [tmp_path / "set/images"], tmp_path / "out", BatchSettings())
    with pytest.raises(UsageError, match="is an input"):
        run_batch(predictor, [tmp_path / "out/restored/a.png"], tmp_path / "out", MASKS, overwrite=True)
    assert (tmp_path / "set/masks/a.png").read_bytes() == (tmp_path / "set/images/a.png").read_bytes()


def test_results_inside_the_input_directory_are_not_read_back(predictor, tmp_path, write_stills):
    write_stills("in/a.png")
    for output in ("in/out", "in/out", "in/other", "in", "in"):
        assert run_batch(predictor, [tmp_path / "in"], tmp_path / output, MASKS, overwrite=True).still_count == 1


def test_empty_directory_is_an_error(predictor, tmp_path):
    with pytest.raises(EndolensError, match="No images or videos"):
        run_batch(predictor, [tmp_path], tmp_path / "out", MASKS)


def test_a_mistyped_input_leaves_the_earlier_run(predictor, tmp_path, write_stills):
    write_stills("in/a.png")
    run_batch(predictor, [tmp_path / "in"], tmp_path / "out", MASKS)
    with pytest.raises(EndolensError, match="im: no such file or directory"):
        run_batch(predictor, [tmp_path / "im"], tmp_path / "out", MASKS, overwrite=True)
    assert list_masks(tmp_path / "out") == {"a.png"}


def test_names_are_escaped_in_csv(predictor, tmp_path, write_stills):
    write_stills("in/=1+1.png", 'in/a,"b".png', os.fsdecode(b"in/latin\xe9.png"))
    run_batch(predictor, [tmp_path / "in"], tmp_path / "out", MASKS)
    assert [row["source"] for row in read_csv(tmp_path / "out/findings.csv")] == [
        "'=1+1.png",
        'a,"b".png',
        "latin?.png",
    ]


def test_resume_after_a_kill_skips_finished_inputs(run_command, predictor, tmp_path, write_stills):
    write_stills("in/0.jpg")
    for index in range(1, 60):
        os.link(tmp_path / "in/0.jpg", tmp_path / f"in/{index}.jpg")
    arguments = ["predict", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--save", "masks"]
    with subprocess.Popen([sys.executable, "-m", "endolens", *arguments]) as process:
        while not (tmp_path / "out/masks/12.png").exists() and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with (tmp_path / "out" / JOURNAL_FILENAME).open("a") as file:
        file.write('{"record": {"half a li')
    first = (tmp_path / "out/masks/0.png").stat()
    assert "already done" in run_command(*arguments, "--resume").stdout
    assert (tmp_path / "out/masks/0.png").stat().st_mtime_ns == first.st_mtime_ns
    assert list_masks(tmp_path / "out") == {f"{index}.png" for index in range(60)}
    assert [row["source"] for row in read_csv(tmp_path / "out/findings.csv")] == [f"{i}.jpg" for i in range(60)]


def test_resume_detects_changes(predictor, tmp_path, write_stills, scene):
    write_stills("in/a.png", "in/b.png", "in/c.png")
    run_batch(predictor, [tmp_path / "in"], tmp_path / "out", MASKS)
    write_image(tmp_path / "in/a.png", scene.empty)
    (tmp_path / "out/masks/b.png").unlink()
    summary = run_batch(predictor, [tmp_path / "in"], tmp_path / "out", MASKS, resume=True)
    assert (summary.skipped_count, summary.finding_count, len(list_masks(tmp_path / "out"))) == (1, 2, 3)
    with pytest.raises(UsageError, match=r"not given now, such as b\.png"):
        run_batch(predictor, [tmp_path / "in/a.png"], tmp_path / "out", MASKS, resume=True)
    with pytest.raises(UsageError, match=r"other settings \(every\)"):
        run_batch(predictor, [tmp_path / "in"], tmp_path / "out", BatchSettings(save=("masks",), every=2), resume=True)


def test_no_patient_field_reaches_an_output(predictor, tmp_path, scene):
    (tmp_path / "in").mkdir()
    write_dicom(tmp_path / "in/IM1", [scene.polyp])
    write_dicom(tmp_path / "in/IM2", [scene.polyp] * 5)
    settings = BatchSettings(save=("masks", "overlays", "restored", "coco"))
    summary = run_batch(predictor, [tmp_path / "in"], tmp_path / "out", settings)
    assert (summary.finding_count, summary.track_count) == (1, 1)
    for name in {*list_files(tmp_path / "out"), JOURNAL_FILENAME}:
        assert PATIENT[:5].lower().encode() + b"^" not in (tmp_path / "out" / name).read_bytes().lower()
        assert b"ID-ZZYZX" not in (tmp_path / "out" / name).read_bytes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_output_loads_in_pycocotools_and_as_a_dataset(predictor, tmp_path, write_stills, scene):
    from pycocotools.coco import COCO

    write_stills("in/a.png")
    write_image(tmp_path / "in/b.png", scene.empty)
    write_video(tmp_path / "in/c.mp4", [scene.polyp] * 6)
    run_batch(predictor, [tmp_path / "in"], tmp_path / "out", BatchSettings(save=("coco", "masks")))
    coco, expected = COCO(tmp_path / "out/coco.json"), predictor(scene.polyp).mask
    assert np.array_equal(coco.annToMask(coco.imgToAnns[1][0]), expected)
    predicted = [sample.read_mask() for sample in open_dataset(tmp_path / "out").samples]
    assert np.array_equal(predicted[0], expected)
    assert [mask.any() for mask in predicted] == [True, False, True]


def test_published_files_match_their_masks(predictor, real_data_directory, tmp_path):
    run_batch(predictor, [real_data_directory / "other/as-published/images"], tmp_path, MASKS)
    for sample in open_dataset(real_data_directory / "other/as-published").samples:
        predicted, truth = np.asarray(Image.open(tmp_path / f"masks/{sample.image.stem}.png")) > 0, sample.read_mask()
        assert 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()) > 0.75, sample.name
