"""A workspace as a dataset. Its sources are a.mp4 (tracks 1 to 4), b.png (two findings) and c.png (none)."""

import numpy as np
import pytest
from clips import read_csv, read_video
from color_model import save_color_model
from disc_study import DISCS

import endolens
from endolens.datasets import DatasetError, check_datasets, open_datasets, split
from endolens.workspace.dataset import open_path_or_workspace

SQUARE = {"class_index": 0, "box": [60, 50, 70, 60], "counts": [0, 100]}


def open_workspace(directory, **options):
    (dataset,) = open_datasets([directory / "study"], opener=open_path_or_workspace, **options)
    return dataset


def read_masks(directory):
    return {sample.name: sample.read_mask() for sample in open_workspace(directory).samples}


def test_workspace_without_a_review_is_refused(directory, run_command_in_process):
    for command in (["datasets", "--check"], ["evaluate", "--model", "lite", "-o", directory / "scores"]):
        with pytest.raises(DatasetError, match="nothing in this workspace has been reviewed"):
            run_command_in_process(*command, directory / "study")


def test_only_decided_frames_count_and_rejected_findings_are_background(client, directory):
    client.edit("set_track", track=1, decision="confirmed")
    client.edit("set_track", track=4, decision="rejected")
    client.edit("set_track", 2, track=1, decision="confirmed")  # its other finding is undecided
    masks = {int(name.removeprefix("a/")): mask for name, mask in read_masks(directory).items()}
    confirmed, rejected = sorted(masks)  # the frames that tracks 2 and 3 share with these are unreviewed
    assert confirmed < 10 and masks[confirmed][DISCS[0][0][::-1]]
    assert 40 <= rejected < 50 and not masks[rejected].any()


def test_outlined_and_target_free_frames_have_the_videos_pixels(client, directory):
    client.edit("set_outlines", frame=37, regions=[SQUARE])
    client.edit("set_target_free", start_frame=52, end_frame=59, is_free=True)
    client.edit("set_target_free", 3, start_frame=0, end_frame=0, is_free=True)
    dataset, frames = open_workspace(directory, classes=["lesion=polyp"]), read_video(directory / "inputs/a.mp4")
    assert [sample.name for sample in dataset.samples] == ["a/000037", "a/000052", "c"]
    assert check_datasets([dataset]).empty == set(dataset.samples[1:])
    image, mask, _ = dataset.samples[0].read()
    assert mask.sum() == mask[0, 50:60, 60:70].sum() == 100
    errors = {index: np.abs(image.astype(int) - frames[index][0]).mean() for index in (35, 37, 40)}
    assert min(errors, key=errors.get) == 37
    subsets = split([dataset], 0.5)
    assert {len(subsets.train), len(subsets.validation)} == {1, 2}
    assert len({sample.group for sample in subsets.train}) == 1


def test_disagreement_counts_only_once_it_is_settled(client, directory):
    for reader, decision in (("reader-a", "confirmed"), ("reader-b", "rejected")):
        client.edit("set_track", track=1, decision=decision, query={"reader": reader})
    with pytest.raises(DatasetError, match=r"unsettled differences.*a\.mp4"):
        open_workspace(directory)
    client.edit("settle", kind="track", key="1", chosen_reader="reader-b", query={"view": "consensus"})
    assert [mask.any() for mask in read_masks(directory).values()] == [False]


def test_missing_file_is_reported_only_if_it_was_reviewed(client, directory):
    client.edit("set_outlines", 2, frame=0, regions=[SQUARE])
    (directory / "inputs/a.mp4").unlink()
    assert list(read_masks(directory)) == ["b"]
    (directory / "inputs/b.png").unlink()
    with pytest.raises(DatasetError, match=r"b\.png: the file was moved"):
        open_workspace(directory)


def test_evaluate_scores_video_frames(client, directory, run_command_in_process):
    client.edit("set_outlines", frame=5, regions=[SQUARE])
    client.edit("set_outlines", frame=55, regions=[])
    run_command_in_process("evaluate", directory / "study", "--model", "lite", "-o", directory / "scores")
    assert len(read_csv(directory / "scores/per_image.csv")) == 2
    assert "no reviewed frame" in (directory / "scores/summary.json").read_text()


@pytest.mark.extras
def test_train_defaults_to_the_workspaces_classes(start_study, directory):
    predictor = endolens.load(save_color_model(directory / "colors.onnx", ("green", "blue", "other")), threads=1)
    client = start_study(directory / "colors", directory / "inputs/b.png", predictor=predictor)
    client.edit("set_outlines", frame=0, regions=[SQUARE | {"class_index": index} for index in range(3)])
    info = endolens.train(directory / "colors", directory / "run", init="lite", steps=1, size=64, batch_size=2)
    assert info.class_names == ("green", "blue", "other")
