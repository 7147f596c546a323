import shutil

import numpy as np
import pytest

from endolens.core.errors import FileError, UsageError
from endolens.core.manifest import MANIFEST_DIRECTORY
from endolens.core.output_directory import open_output_directory
from endolens.datasets.degraded_set import require_complete
from endolens.datasets.errors import DatasetError
from endolens.datasets.folder import open_dataset
from endolens.degradation.manifest import DegradationManifest
from endolens.media.images import read_image, write_image
from endolens.workflows import degrade
from endolens.workflows.degrade import SamplingSettings, degrade_files


@pytest.fixture
def dataset(tmp_path, tissue):
    mask = np.zeros(tissue.shape[:2], bool)
    mask[:64, :80] = True
    for name in ("a", "b", "ward/c"):
        write_image(tmp_path / "set" / "images" / f"{name}.png", tissue)
        write_image(tmp_path / "set" / "masks" / f"{name}_mask.png", mask)
    return tmp_path / "set"


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.parent.name != MANIFEST_DIRECTORY)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def test_output_is_a_dataset_with_clean_targets(dataset, tmp_path, tissue):
    assert degrade_files([dataset], tmp_path / "out", SamplingSettings(recipe="fog")).written_count == 3
    samples = open_dataset(tmp_path / "out").samples
    assert [sample.name for sample in samples] == ["a", "b", "ward/c"]
    image, mask, clean = samples[0].read()
    assert np.array_equal(clean, tissue)
    assert mask.sum() == 64 * 80
    assert image.mean() > clean.mean() + 10
    assert not np.array_equal(image, samples[1].read()[0])


def test_command_resizes_reports_invalid_files_and_replays(run_command, dataset, tmp_path):
    (dataset / "images" / "empty.png").touch()
    (dataset / "images" / "cut.png").write_bytes((dataset / "images" / "a.png").read_bytes()[:3000])
    output, settings = tmp_path / "out", ("--recipe", "paper", "--size", 32, "--motion-px", 15, 29, "--seed", 4)
    errors = run_command("degrade", dataset, "-o", output, *settings, expected_status=1).stderr.splitlines()
    assert [sum(name in line for line in errors) for name in ("empty.png", "cut.png")] == [1, 1]
    assert list(DegradationManifest.read_file(output).frames) == ["a", "b", "ward/c"]
    assert open_dataset(output).samples[0].read_mask().sum() == 16 * 16
    for name in ("empty.png", "cut.png"):
        (dataset / "images" / name).unlink()
    run_command("degrade", dataset, "-o", tmp_path / "again", "--replay", output)
    assert read_files(tmp_path / "again") == read_files(output)


def test_frame_depends_on_seed_but_not_on_other_files(dataset, tmp_path):
    def degrade_frame(inputs, output, name, seed=0):
        degrade_files(inputs, tmp_path / output, SamplingSettings(seed=seed))
        return (tmp_path / output / "images" / name).read_bytes()

    single_image = dataset / "images" / "ward" / "c.png"
    assert (
        degrade_frame([dataset], "all", "ward/c.png")
        == degrade_frame([single_image], "one", "c.png")
        != degrade_frame([single_image], "two", "c.png", 1)
    )


def test_colliding_names_give_separate_results(dataset, tmp_path, tissue):
    files = [tmp_path / name for name in ("x/a.png", "x/a.jpg", "y/a.png")]
    for path in files:
        write_image(path, tissue)
    result = degrade_files([dataset, *files], tmp_path / "out", SamplingSettings())
    assert (result.written_count, result.failures, len(read_files(tmp_path / "out" / "images"))) == (6, [], 6)


def test_existing_clean_target_is_kept(dataset, tmp_path, tissue):
    degrade_files([dataset], tmp_path / "once", SamplingSettings(recipe="fog"))
    degrade_files([tmp_path / "once"], tmp_path / "twice", SamplingSettings(recipe="blur"))
    assert np.array_equal(read_image(tmp_path / "twice" / "clean" / "a.png"), tissue)


def test_overwrite_deletes_only_the_earlier_run(dataset, tmp_path):
    output = tmp_path / "out"
    degrade_files([dataset], output, SamplingSettings())
    (output / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="--overwrite"):
        degrade_files([dataset], output, SamplingSettings())
    degrade_files([dataset / "images" / "a.png"], output, SamplingSettings(), overwrite=True)
    assert set(read_files(output)) == {"images/a.png", "clean/a.png", "degradation.json", "notes.txt"}


def test_inputs_and_unrelated_files_are_not_modified(dataset, tmp_path):
    output, other = tmp_path / "out", shutil.copytree(dataset, tmp_path / "other")
    degrade_files([dataset], output, SamplingSettings())
    before = read_files(tmp_path)
    for source, target in (
        (dataset, dataset),
        (dataset, dataset / "foggy"),
        (dataset, other),
        (output / "clean", output),
    ):
        with pytest.raises(UsageError):
            degrade_files([source], target, SamplingSettings(), overwrite=True)
    assert degrade_files([tmp_path / "typo"], output, SamplingSettings(), overwrite=True).failures
    assert read_files(tmp_path) == before


def test_edited_frame_and_concurrent_run_stop_overwrite(dataset, tmp_path):
    output = tmp_path / "out"
    degrade_files([dataset], output, SamplingSettings())
    with open_output_directory(output, "degrade"), pytest.raises(UsageError, match="in use"):
        degrade_files([dataset], output, SamplingSettings(), overwrite=True)
    (output / "masks/b.png").write_text("edited")
    expected = read_files(output)
    with pytest.raises(UsageError, match=r"b\.png was modified"):
        degrade_files([dataset], output, SamplingSettings(), overwrite=True)
    assert read_files(output) == expected


def test_interrupted_set_is_incomplete_until_overwritten(dataset, tmp_path, monkeypatch):
    def write_until_interrupted(path, pixels):
        if path.match("images/b.png"):
            raise KeyboardInterrupt
        write_image(path, pixels)

    output = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(degrade, "write_image", write_until_interrupted)
        degrade_files([dataset], output, SamplingSettings())
    for path in (output, output / "images", output / "images/ward"):
        with pytest.raises(FileError, match=r"incomplete: [12] of the 3 frames"):
            require_complete(path)
    degrade_files([dataset], output, SamplingSettings(), overwrite=True)
    assert len(open_dataset(output)) == 3
    require_complete(output)


@pytest.mark.parametrize("depth", [500, 100_000])
def test_deeply_nested_manifest_is_rejected(tmp_path, depth):
    settings = '{"a": ' + "[" * depth + "]" * depth + "}"
    (tmp_path / "degradation.json").write_text(f'{{"format": 1, "size": null, "settings": {settings}, "frames": {{}}}}')
    with pytest.raises(FileError, match=r"degradation\.json: (settings|not a)"):
        DegradationManifest.read_file(tmp_path)


def test_replay_reports_unknown_frames_and_invalid_manifest(dataset, tmp_path):
    degrade_files([dataset / "images" / "a.png"], tmp_path / "out", SamplingSettings())
    result = degrade_files([dataset], tmp_path / "again", DegradationManifest.read_file(tmp_path / "out"))
    assert result.written_count == 1
    assert "no frame named b" in result.failures[0]
    with pytest.raises(FileError, match=r"not a degradation\.json"):
        DegradationManifest.read_file(dataset / "images" / "a.png")


def test_frame_over_the_limit_needs_size(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(degrade, "MAX_SIZE", 100)
    assert "add --size" in degrade_files([dataset], tmp_path / "out", SamplingSettings()).failures[0]
    assert degrade_files([dataset], tmp_path / "out", SamplingSettings(), size=32).written_count == 3


def test_class_directories_are_kept(dataset, tmp_path):
    (dataset / "masks").rename(dataset / "masks_BE")
    write_image(dataset / "masks_polyp/a.png", np.ones((128, 160), bool))
    for overwrite in (False, True):
        result = degrade_files([dataset], tmp_path / "out", SamplingSettings(), size=32, overwrite=overwrite)
        assert (result.written_count, result.failures) == (3, [])
    samples = open_dataset(tmp_path / "out", classes=["BE", "polyp"]).samples
    assert [sample.read_mask().sum((1, 2)).tolist() for sample in samples] == [[256, 1024], [256, 0], [256, 0]]


def test_classes_become_directories_with_safe_names(dataset, tmp_path, tissue):
    levels = np.zeros(tissue.shape[:2], np.uint8)
    levels[:10], levels[10:30], levels[30:70] = 1, 2, 3
    write_image(dataset / "masks/a_mask.png", levels)
    write_image(dataset / "images/unlabelled.png", tissue)
    names = ["../é: 5%.", "tool, metal"]
    classes = [f"{names[0]}=1", f"{names[1]}=2"]
    result = degrade_files([dataset], tmp_path / "out", SamplingSettings(), classes=classes)
    assert result.written_count == 3
    assert "skipped unlabelled" in result.failures[0]
    assert {path.name for path in tmp_path.iterdir()} == {"set", "out"}
    assert np.array_equal(
        open_dataset(tmp_path / "out", classes=names).samples[0].read_mask(), [levels == 1, levels == 2]
    )


def test_class_in_no_frame_is_rejected(dataset, tmp_path):
    with pytest.raises(DatasetError, match=r"--classes 7 is in no mask; the masks hold 255 \(in 3\)"):
        degrade_files([dataset], tmp_path / "out", SamplingSettings(), classes=["a=255", "b=7"])
