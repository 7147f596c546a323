"""--resume and --overwrite lose no result and no edit, and leave no stale output."""

import os
import shutil

import pytest
from clips import read_csv, write_video

from endolens.core.errors import FileError, UsageError
from endolens.media.images import write_image
from endolens.workflows.predict.journal import JOURNAL_FILENAME
from endolens.workflows.predict.run import run_batch, run_locally
from endolens.workflows.predict.settings import BatchSettings


@pytest.fixture
def predict(predictor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_predict(*inputs, save=("masks",), **options):
        paths = [tmp_path / name for name in inputs]
        return run_batch(predictor, paths, tmp_path / "out", BatchSettings(save=save), **options)

    return run_predict


def list_masks(tmp_path):
    directory = tmp_path / "out/masks"
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["coco.json", "findings.csv"])
def test_edited_table_is_kept(predict, tmp_path, scene, name):
    write_image(tmp_path / "in/a.png", scene.polyp)
    predict("in", save=("coco",))
    (tmp_path / "out" / name).write_text("edited")
    expected = read_files(tmp_path / "out")
    for option in ("resume", "overwrite"):
        with pytest.raises(UsageError, match=f"{name} was modified"):
            predict("in", save=("coco",), **{option: True})
    assert read_files(tmp_path / "out") == expected
    (tmp_path / "out" / name).rename(tmp_path / "out/corrected")
    assert predict("in", save=("coco",), resume=True).skipped_count == 1


def test_edited_mask_stops_only_a_run_that_would_replace_it(predict, tmp_path, scene):
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in/a.mp4", [scene.polyp] * 2)
    predict("in")
    (mask := tmp_path / "out/masks/a/000001.png").write_text("edited")
    write_image(tmp_path / "in/b.png", scene.polyp)
    assert predict("in", resume=True).skipped_count == 1
    write_video(tmp_path / "in/a.mp4", [scene.polyp])
    for option in ("resume", "overwrite"):
        with pytest.raises(UsageError, match=r"000001\.png was modified"):
            predict("in", **{option: True})
    assert mask.read_text() == "edited"


def test_different_input_of_the_same_name_size_and_mtime_is_refused(predict, tmp_path, scene):
    for name, pixels in (("A", scene.polyp), ("B", scene.empty)):
        write_image(tmp_path / name / "IMG001.bmp", pixels)
        os.utime(tmp_path / name / "IMG001.bmp", (0, 0))
    predict("A")
    expected = read_files(tmp_path / "out")
    with pytest.raises(UsageError, match=r"a different file named IMG001\.bmp"):
        predict("B", resume=True)
    assert read_files(tmp_path / "out") == expected
    assert predict("A", "B", resume=True).still_count == 2
    assert list_masks(tmp_path) == ["A/IMG001.png", "B/IMG001.png"]
    assert [row["source"] for row in read_csv(tmp_path / "out/findings.csv")] == ["A/IMG001.bmp"]


def test_moved_inputs_resume(predict, tmp_path, scene):
    write_image(tmp_path / "A/a.png", scene.polyp)
    predict("A")
    (tmp_path / "A").rename(tmp_path / "moved")
    assert predict("moved", resume=True).skipped_count == 1
    write_image(tmp_path / "moved/a.png", scene.empty)
    assert predict("moved", resume=True).finding_count == 0
    assert os.fsencode(tmp_path.name) not in (tmp_path / "out" / JOURNAL_FILENAME).read_bytes()


def test_no_stale_output_after_inputs_change(predict, tmp_path, scene):
    for name in ("unreadable.png", "twin.png"):
        write_image(tmp_path / "in" / name, scene.polyp)
    write_video(tmp_path / "in/short.mp4", [scene.polyp] * 3)
    predict("in")
    write_video(tmp_path / "in/short.mp4", [scene.polyp])
    (tmp_path / "in/unreadable.png").write_text("junk")
    write_image(tmp_path / "in/twin.jpg", scene.polyp)
    assert len(predict("in", resume=True).errors) == 1
    assert list_masks(tmp_path) == ["short/000000.png", "twin.jpg.png", "twin.png.png"]


def test_input_that_fails_midway_leaves_no_output(predict, tmp_path, scene):
    def fail_after_writing(processor, jobs):
        return (result.model_copy(update={"error": "failed"}) for result in run_locally(processor, jobs))

    write_video(tmp_path / "a.mp4", [scene.polyp] * 2)
    assert predict("a.mp4", execute=fail_after_writing).errors
    assert not (tmp_path / "out/masks").exists()


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_kill_before_any_deletion_or_rename_is_recoverable(predict, tmp_path, scene, monkeypatch, option):
    (tmp_path / "in").mkdir()
    frame = scene.polyp[::4, ::4][:64, :64]
    write_video(tmp_path / "in/a.mp4", [frame] * 3)
    predict("in")
    write_video(tmp_path / "in/a.mp4", [frame] * 2)
    snapshots = []

    def add_snapshot(operation):
        def run_with_snapshot(*arguments, **options):
            snapshots.append(shutil.copytree(tmp_path / "out", tmp_path / f"snapshot-{len(snapshots)}"))
            return operation(*arguments, **options)

        return run_with_snapshot

    with monkeypatch.context() as patch:
        for name in ("unlink", "replace"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        predict("in", **{option: True})
    assert len(snapshots) >= 8
    for snapshot in snapshots:
        shutil.rmtree(tmp_path / "out")
        snapshot.rename(tmp_path / "out")
        assert predict("in", **{option: True}).frame_count == 2
        assert list_masks(tmp_path) == ["a/000000.png", "a/000001.png"]
        assert not list((tmp_path / "out").rglob(".partial-*"))


def test_second_run_is_refused_while_the_first_is_running(predict, run_command, tmp_path, scene):
    def start_second_run(processor, jobs):
        done = run_command("predict", "a.png", "-o", "out", "--overwrite", expected_status=2)
        assert "in use by another endolens process" in done.stderr
        yield from run_locally(processor, jobs)

    write_image(tmp_path / "a.png", scene.polyp)
    assert predict("a.png", execute=start_second_run).finding_count == 1


def test_redaction_is_part_of_the_settings(predict, predictor, tmp_path, scene):
    write_image(tmp_path / "a.png", scene.polyp)
    predict("a.png")
    with pytest.raises(UsageError, match=r"other settings \(redact\)"):
        run_batch(
            predictor, [tmp_path / "a.png"], tmp_path / "out", BatchSettings(save=("masks",), redact=False), resume=True
        )


@pytest.mark.parametrize("line", ["[" * 100_000, "[]", '{"plan": 1}'], ids=["nested", "list", "number"])
def test_damaged_journal_is_named(predict, tmp_path, scene, line):
    write_image(tmp_path / "a.png", scene.polyp)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / JOURNAL_FILENAME).write_text(line + "\n")
    with pytest.raises(FileError, match="is damaged"):
        predict("a.png", resume=True)


@pytest.mark.parametrize("key", ["plan", "record"])
def test_journal_of_a_newer_release_is_rejected(predict, tmp_path, scene, key):
    write_image(tmp_path / "a.png", scene.polyp)
    predict("a.png")
    path = tmp_path / "out" / JOURNAL_FILENAME
    path.write_text(path.read_text().replace(f'"{key}":{{"format_version":2', f'"{key}":{{"format_version":3'))
    with pytest.raises(FileError, match="newer release"):
        predict("a.png", resume=True)
