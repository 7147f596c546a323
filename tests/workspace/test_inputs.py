import io
import shutil
import tempfile
import zipfile

import numpy as np
import pytest
from clips import read_csv, write_video
from color_model import GREEN
from disc_study import TISSUE, create_predictor, draw_frame, write_inputs
from fastapi.testclient import TestClient
from PIL import Image

from endolens.core.errors import UsageError
from endolens.core.output_directory import open_output_directory
from endolens.media.images import write_image
from endolens.media.sources import open_clip
from endolens.media.video.reader import VideoReader
from endolens.server import AccessPolicy, create_app
from endolens.server.workspace import source_routes, study_routes
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings
from endolens.workflows.review import Study, open_study
from endolens.workspace import SourceReader, Workspace
from endolens.workspace.consensus import load_review


def list_states(client):
    return [(each["name"], each["status"], each["is_missing"]) for each in client.get()["sources"]]


@pytest.fixture(scope="module")
def batch_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("batch")
    (write_inputs(directory / "inputs") / "broken.png").write_bytes(b"not an image")
    run_batch(create_predictor(), [directory / "inputs"], directory / "results", BatchSettings(redact=False))
    return directory


def test_analysis_and_import_give_the_tables_of_predict(start_study, directory, batch_directory, tmp_path):
    exports = [start_study(directory / "study").export()]
    client = start_study(tmp_path / "imported", batch_directory / "results")
    exports.append(client.export())
    for files in exports:
        for name in ("tracks.csv", "findings.csv"):
            expected = [row for row in read_csv(batch_directory / "results" / name) if row["source"] == "a.mp4"]
            assert [
                {key: row[key] for key in expected[0]} for row in files[name] if row["source"] == "a.mp4"
            ] == expected
    assert exports[0]["unreviewed/b.png"] == exports[1]["unreviewed/b.png"]
    states = sorted(list_states(client))
    assert [state[1:] for state in states] == [("done", False)] * 2 + [("failed", False), ("done", False)]
    client = start_study(tmp_path / "imported", batch_directory / "results", batch_directory / "inputs")
    assert sorted(list_states(client)) == states


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"smoothing": False}])
def test_imported_outlines_equal_those_of_predict(start_study, tmp_path, options):
    squares = [np.s_[40:70, 50:80], np.s_[40:74, 54:80], np.s_[44:70, 50:84]]  # flicker, which smoothing reduces
    frames = [TISSUE.copy() for _ in range(30)]
    for index in range(14, 30):
        frames[index][squares[index % 3]] = GREEN
    path = write_video(tmp_path / "a.mp4", frames)
    run_batch(create_predictor(), [path], tmp_path / "results", BatchSettings(save=(), redact=False, **options))
    study = start_study(tmp_path / "study", tmp_path / "results").study
    review = load_review(study.workspace, study.workspace.get_source(1), "reader")
    expected_masks = {result.frame: result.mask for result in create_predictor().stream(path, **options)}
    assert expected_masks[28].any() and study.predictor.runtime.call_count <= 20
    for index, expected in expected_masks.items():
        assert np.count_nonzero(review.get_frame(index).make_mask(1)[0] != expected) <= 0.01 * expected.sum(), index


def test_decisions_are_imported_only_onto_matching_undecided_tracks(client):
    client.edit("set_track", track=2, decision="confirmed")
    rows = [
        f'"a.mp4","{each["track"]}","{each["start_s"] + (each["track"] == 3)}","{each["end_s"]}","rejected"'
        for each in client.get("/sources/1")["tracks"]
    ]
    text = "\r\n".join(["source,track,start_s,end_s,decision", *rows, "a.mp4,9,,,", "other.mp4,1,0,1,confirmed"])
    result = client.request("POST", "/decisions", content=text)
    assert client.get_decisions() == {1: "rejected", 2: "confirmed", 3: None, 4: "rejected"}
    assert result["imported_count"] == 2
    assert [cause.partition(":")[0] for cause in result["skipped"]] == ["line 3", "line 4", "line 7"]
    spreadsheet = "Title\n" + text.replace(",", ";").replace(".", ",").replace(",mp4", ".mp4").replace("rej", "Rej")
    client.request("POST", "/decisions", content=spreadsheet.encode("utf-8-sig"), reader="reader-b")
    assert client.get_decisions(reader="reader-b") == {1: "rejected", 2: "rejected", 3: None, 4: "rejected"}
    assert "columns" in client.request("POST", "/decisions", 400, content="a,b\n1,2")["detail"]
    assert "UTF-8" in client.request("POST", "/decisions", 400, content=text.encode("utf-16"))["detail"]


@pytest.mark.parametrize("input_name", ["results", "inputs"])
def test_decisions_on_the_command_line_wait_for_their_source(start_study, batch_directory, tmp_path, input_name):
    (path := tmp_path / "decisions.csv").write_text("source,track,decision\na.mp4,2,rejected\nb.png,1,confirmed\n")
    client = start_study(tmp_path / "study", path, batch_directory / input_name)
    source_ids = {source["name"]: source["id"] for source in client.get()["sources"]}
    assert client.get_decisions(source_ids["a.mp4"]) == {1: None, 2: "rejected", 3: None, 4: None}
    assert client.get_decisions(source_ids["b.png"]) == {1: "confirmed", 2: None}


def test_decisions_whose_analysis_never_ends_are_reported(batch_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Study, "_analyse_source", lambda *_: None)
    (path := tmp_path / "decisions.csv").write_text("source,track,decision\na.mp4,2,rejected\n")
    with open_study(create_predictor()) as study:
        study.add_inputs([batch_directory / "inputs", path])
        study.wait_until_idle()
    assert "decisions.csv was not fully imported" in caplog.text


def test_moved_files_are_found_by_content(start_study, tmp_path):
    root, remote = tmp_path / "a" / "b" / "c", tmp_path / "remote"
    (root / "inputs").mkdir(parents=True)
    write_image(root / "inputs" / "b.png", draw_frame(12))
    client = start_study(root / "study", root / "inputs")
    client.edit("set_track", track=1, decision="confirmed")
    (root / "inputs").rename(root / "renamed")
    client.get("/sources/1/frames/0/image")
    (root / "renamed").rename(remote)
    (root / "renamed").mkdir()
    write_image(root / "renamed" / "b.png", draw_frame(3))  # another file at the recorded path
    client = start_study(root / "study")
    assert "moved" in client.get("/sources/1/frames/0/image", status=410)["detail"]
    assert list_states(client) == [("b.png", "done", True)]
    client = start_study(root / "study", (remote / "b.png").rename(remote / "other.png"))
    assert list_states(client) == [("b.png", "done", False)] and client.get_decisions()[1] == "confirmed"


def test_dropped_files_are_kept_once_and_move_with_the_workspace(start_study, directory, tmp_path):
    client, upload = start_study(tmp_path / "first"), {"file": ("b.png", (directory / "inputs/b.png").read_bytes())}
    assert [client.request("POST", "/sources", files=upload)["ids"] for _ in range(2)] == [[1], [1]]
    start_study.stop()
    client = start_study((tmp_path / "first").rename(directory / "second"))
    assert list_states(client) == [("b.png", "done", False)] and len(list(directory.rglob("uploads/*/b.png"))) == 1


def test_temporary_workspace_is_deleted_at_shutdown(tmp_path, monkeypatch, client_type):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with TestClient(create_app(create_predictor()), base_url="http://127.0.0.1") as http:
        client = client_type(http)
        client.request("POST", "/sources", files={"file": ("a.png", b"not an image")})
        assert client.get()["is_temporary"] and len(client.get()["sources"]) == 1 and list(tmp_path.rglob("a.png"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("suffix", "options", "can_seek"),
    [
        (".mp4", {}, True),
        (".mkv", {"times": np.cumsum(np.tile([0.02, 0.07, 0.04], 20)).tolist()}, True),
        (".avi", {"codec": "mpeg4"}, True),
        (".ts", {}, True),
        (".h264", {}, False),
    ],
)
def test_any_frame_equals_the_analysed_one(tmp_path, monkeypatch, suffix, options, can_seek):
    frames = [np.roll(draw_frame(12), 2 * index, axis=1)[::2, ::2].copy() for index in range(60)]
    path = write_video(tmp_path / f"a{suffix}", frames, options={"g": "10", "bf": "2"}, **options)
    with open_clip(path) as clip:
        expected = [frame.buffer.rgb for frame in clip]
    with open_study(create_predictor(), tmp_path / "study", redact=False) as study:
        study.add_inputs([path])
        study.wait_until_idle()
        if can_seek:
            monkeypatch.delattr(VideoReader, "__iter__")
        with SourceReader(study.workspace, study.workspace.get_source(1)) as reader:
            for index in (59, 31, 30, 29, 33, 1, 2, 50, 9):
                assert np.array_equal(reader.read_frame(index).rgb, expected[index]), index


@pytest.mark.parametrize("was_redacted", [True, False])
def test_images_are_redacted_however_they_were_analysed(start_study, predictor, scene, tmp_path, was_redacted):
    from skimage.data import astronaut

    write_image(tmp_path / "in" / "polyp.png", scene.polyp)
    write_image(tmp_path / "in" / "room.png", astronaut())
    start_study(tmp_path / "study", tmp_path / "in", predictor=predictor, redact=was_redacted)
    client = start_study(tmp_path / "study", predictor=predictor, redact=True)
    client.edit("set_target_free", start_frame=0, end_frame=0)
    with zipfile.ZipFile(io.BytesIO(client.get("/export"))) as archive:
        files = [archive.read("images/polyp.png")]
    files += [client.get("/sources/1/frames/0/image", restored=restored) for restored in (False, True)]
    assert scene.polyp[:, :128].max() > 200
    for pixels in (np.asarray(Image.open(io.BytesIO(data))) for data in files):
        assert pixels[:, :128].max() == 0 and pixels.max() > 200
    for route in ("image", "thumbnail"):
        assert np.max(Image.open(io.BytesIO(client.get(f"/sources/2/frames/0/{route}")))) == 0


def test_every_route_has_the_guards_and_takes_no_path(start_study, directory):
    client = start_study(directory / "study", access=AccessPolicy(token="a-token-for-tests"))
    token = {"authorization": "Bearer a-token-for-tests"}
    routes = [*study_routes.router.routes, *source_routes.router.routes]
    for route in routes:
        request = next(iter(route.methods)), route.path.format(source_id=1, frame=0)
        assert client.http.request(*request).status_code == 401
        for header in ({"host": "other.example"}, {"origin": "http://other.example"}, {"sec-fetch-site": "cross-site"}):
            assert client.http.request(*request, headers=token | header).status_code == 403
    client.http.headers.update(token)
    assert len(routes) > 15 and client.get("/history")["changes"] == []
    for path in ("/sources/..%2Fworkspace.sqlite", "/sources/1/frames/..%2F..", "/workspace.sqlite", "/sources/-1"):
        assert client.http.get(f"/api/workspace{path}").status_code in (400, 404)
    write_image(outside := directory.parent / "outside.png", draw_frame(0))
    (directory / "inputs" / "b.png").unlink()
    (directory / "inputs" / "b.png").symlink_to(outside)
    client.get("/sources/2/frames/0/image", status=410)


def test_no_other_command_or_server_can_take_a_workspace(directory):
    for path in (directory / "study", directory / "study" / "uploads" / "a"):
        with (
            pytest.raises(UsageError, match="review workspace"),
            open_output_directory(path, "predict", overwrite=True),
        ):
            pass
    with open_study(create_predictor(), directory / "study") as study:
        with pytest.raises(UsageError, match="in use"), open_study(create_predictor(), directory / "study"):
            pass
        with pytest.raises(UsageError, match="--workspace"):
            study.add_inputs([shutil.copytree(directory / "study", directory / "copy")])
    with pytest.raises(UsageError, match="classes"):
        Workspace(directory / "study", ["ulcer"])
