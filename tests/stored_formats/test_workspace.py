import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from clips import read_csv
from PIL import Image

import endolens
from endolens.core.errors import FileError
from endolens.workflows.review import open_study
from endolens.workspace import SourceReader, Workspace, load_review, schema, store
from endolens.workspace.annotations import list_changes


@pytest.fixture
def study_directory(tmp_path):
    with tarfile.open(Path(__file__).parent / "workspace-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "study"


def run_sql(directory, sql):
    with closing(sqlite3.connect(directory / "workspace.sqlite")) as connection:
        return connection.execute(sql).fetchall()


def test_version_1_workspace_keeps_its_annotations(study_directory):
    with Workspace(study_directory) as workspace:
        video, _, empty_still = workspace.list_sources()
        review = load_review(workspace, video, "reader-a")
        decisions = {number: track.decision for number, track in review.tracks.items()}
        assert decisions == {1: "confirmed", 2: None, 5: None, 3: "confirmed", 4: None, 6: "confirmed"}
        assert (review.tracks[1].note, review.tracks[5].row.start_frame, review.marks["cecum"]) == ("é", 20, 0.4)
        assert [review.get_frame(index).make_mask(1).sum() for index in (7, 55)] == [422, 400]
        assert load_review(workspace, video).tracks[3].decision == "rejected"
        assert load_review(workspace, empty_still).list_reviewed_frames() == [0]
        assert [change.action for change in list_changes(workspace, limit=2)] == ["settle", "set_track"]
        with SourceReader(workspace, video) as reader:
            assert reader.read_frame(7).rgb[30, 30].argmax() == 1


def test_migration_is_atomic_and_newer_versions_are_refused(study_directory, monkeypatch):
    def add_table(content):
        content["connection"].execute("CREATE TABLE added (value)")
        return content

    with monkeypatch.context() as patch:
        for module in (schema, store):
            patch.setattr(module, "FORMAT_VERSION", 2)
        patch.setitem(schema.MIGRATIONS, 1, lambda content: add_table(content)["absent key"])
        with pytest.raises(FileError, match="migration"):
            Workspace(study_directory)
        assert run_sql(study_directory, "PRAGMA user_version") == [(1,)]
        patch.setitem(schema.MIGRATIONS, 1, add_table)
        with Workspace(study_directory):
            assert run_sql(study_directory, "SELECT * FROM added") == []
    with pytest.raises(FileError, match="newer release"):
        Workspace(study_directory)
    (study_directory / "workspace.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(FileError, match="not a database"):
        Workspace(study_directory)


def test_results_of_version_1_are_imported(stored):
    shutil.copytree(stored / "inputs", stored / "copies", copy_function=shutil.copy)  # same sizes, other times
    shutil.rmtree(stored / "batch" / "images")  # exact copies of the stills
    inputs = (stored / "inputs").rename(stored / ".hidden")
    with open_study(endolens.load("model.onnx"), stored / "study", redact=False) as study:
        study.add_inputs([stored / "batch"])
        assert all(source.is_missing for source in study.workspace.list_sources())
        study.add_inputs([inputs, stored / "batch"])
        study.wait_until_idle()
        reviews = {source.name: load_review(study.workspace, source) for source in study.workspace.list_sources()}
        assert len(reviews) == 3 and all(review.source.status == "done" for review in reviews.values())
        assert np.array_equal(
            reviews["a.png"].get_frame(0).make_mask(1)[0], np.array(Image.open("batch/masks/a.png")) > 0
        )
        (row,) = read_csv(stored / "batch" / "tracks.csv")
        assert reviews[row["source"]].tracks[1].row.best_frame == int(row["best_frame"])
