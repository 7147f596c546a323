import base64
import copy
import io
import zipfile

import numpy as np
import pytest
from clips import read_csv, write_dicom
from PIL import Image

from endolens.results.records import FINDING_COLUMNS
from endolens.workflows.predict.run import run_batch
from endolens.workflows.predict.settings import BatchSettings


def post_file(client, path, query="", name=None, route="predict"):
    return client.post(f"/api/{route}?{query}", files={"file": (name or path.name, path.read_bytes())})


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("kind", ["still", "video"])
def test_findings_equal_csv_rows(start_server, predictor, tmp_path, kind, request):
    path = request.getfixturevalue(kind)
    body = post_file(start_server(), path).json()
    run_batch(predictor, [path], tmp_path / "out", BatchSettings(save=()))
    rows = read_csv(tmp_path / "out/findings.csv")
    assert body["kind"] == kind and tuple(body["findings"][0]) == FINDING_COLUMNS
    assert [{k: "" if v is None else str(v) for k, v in each.items()} for each in body["findings"]] == rows


def test_video_response_has_tracks_and_honours_every(start_server, video):
    body = post_file(start_server(), video, "every=2").json()
    assert body["frames"] == 4 and body["tracks"][0]["track"] == 1 and body["damage"] is None
    assert {finding["frame"] for finding in body["findings"]} == {0, 2, 4, 6}


def test_restoration_and_images_are_off_by_default(start_server, predictor, still, monkeypatch):
    calls, run = [], predictor.runtime.run
    monkeypatch.setattr(predictor.runtime, "run", lambda view, **options: calls.append(options) or run(view, **options))
    body = post_file(start_server(), still).json()
    assert [options["restore"] for options in calls] == [False]
    assert set(body) == {"source", "kind", "findings", "width", "height", "field", "blanked_frame_count"}


def test_included_images_equal_library_results(start_server, predictor, still):
    client, strict_predictor = start_server(), predictor.copy_with_redaction().copy_with_thresholds(0.85)
    body = post_file(client, still, "include=mask,restored&include=overlay,outlines&threshold=0.85").json()
    mask, restored, overlay = (decode_image(base64.b64decode(body[name])) for name in ("mask", "restored", "overlay"))
    result = strict_predictor(still)
    assert np.array_equal(mask, 255 * result.mask) and np.array_equal(restored, result.restored)
    assert np.abs(overlay.astype(int) - result.overlay).mean() < 3
    assert body["findings"][0]["outlines"] == [outline.tolist() for outline in result.findings[0].outlines]
    assert post_file(client, still).json()["findings"][0]["area_fraction"] > body["findings"][0]["area_fraction"]


def test_dicom_is_detected_without_suffix(start_server, frames, still, tmp_path):
    client = start_server()
    one = post_file(client, write_dicom(tmp_path / "IM1", frames[-1:], PatientName="Secret"), name="polyp.png.1")
    many = post_file(client, write_dicom(tmp_path / "IM2", frames[:3], PatientName="Secret"))
    assert one.json()["findings"][0] | {"source": still.name} == post_file(client, still).json()["findings"][0]
    assert many.json()["frames"] == 3 and "Secret" not in one.text + many.text


def test_results_zip_has_batch_outputs(start_server, predictor, still, video):
    files = [("file", (path.name, path.read_bytes())) for path in (still, still, video)] + [("file", ("bad.jpg", b"x"))]
    archive = zipfile.ZipFile(
        io.BytesIO(start_server().post("/api/results?save=overlays,masks&every=4", files=files).content)
    )
    masks = {"masks/polyp.png", "masks/polyp (2).png", "masks/clip/000000.png", "masks/clip/000004.png"}
    overlays = {"overlays/polyp.jpg", "overlays/polyp (2).jpg", "overlays/clip.mp4"}
    assert set(archive.namelist()) == {"report.html", "findings.csv", "tracks.csv", "procedures.csv", *masks, *overlays}
    assert np.array_equal(decode_image(archive.read("masks/polyp.png")), 255 * predictor(still).mask)
    assert b"bad.jpg" in archive.read("report.html") and b"endolens-upload" not in archive.read("report.html")


@pytest.mark.parametrize("name", ["../../out.png", "<b>=é 胃.png", "..", "x" * 300 + ".png"])
def test_upload_name_cannot_escape_directory(start_server, still, tmp_path, name):
    client = start_server()
    assert post_file(client, still, name=name).json()["findings"][0]["source"] == name
    archive = zipfile.ZipFile(io.BytesIO(post_file(client, still, "save=masks", name, "results").content))
    assert sorted(entry.count("/") for entry in archive.namelist()) == [0, 0, 1]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("route", ["predict", "results"])
def test_decode_errors_omit_server_paths_and_patient_names(start_server, frames, still, video, tmp_path, route):
    client, dicom = start_server(), write_dicom(tmp_path / "a.dcm", frames[:1], PatientName="Secret")
    invalid_files = {path.name: path.read_bytes()[:600] for path in (still, video, dicom)} | {
        "empty.png": b"",
        "a.txt": b"hi",
    }
    for name, content in invalid_files.items():
        response = client.post(f"/api/{route}", files={"file": (name, content)})
        assert response.status_code == 422 and response.json()["detail"].startswith(f"{name}: ")
        assert "endolens-upload" not in response.text and "Secret" not in response.text


@pytest.mark.parametrize("query", ["threshold=1", "threshold=nan", "every=0", "include=masks", "treshold=0.3"])
def test_invalid_query_parameter_is_named(start_server, still, query):
    response = post_file(start_server(), still, query)
    assert response.status_code == 400 and response.json()["detail"].startswith(query.partition("=")[0])


def test_unsupported_include_is_rejected(start_server, predictor, still, video):
    masks_only = copy.copy(predictor)
    masks_only.info = predictor.info.replace(restores=False)
    client = start_server(predictor=masks_only)
    assert "masks only" in post_file(client, still, "include=restored").json()["detail"]
    assert "/api/results" in post_file(client, video, "include=mask").json()["detail"]


def test_invalid_forms_are_rejected(start_server, still):
    client, file = start_server(), ("a.png", still.read_bytes())
    valid_request = client.build_request("POST", "/api/predict", files={"file": file})
    kind = {"content-type": valid_request.headers["content-type"]}
    for form in (
        {"content": file[1]},
        {"files": {"image": file}},
        {"files": {"file": file}, "data": {"threshold": "0.3"}},  # ignoring the field would give a wrong result
        {"content": valid_request.read()[:-200], "headers": kind},
        {"content": b"not a form", "headers": kind},
    ):
        response = client.post("/api/predict", **form)
        assert response.status_code == 400 and "named `file`" in response.json()["detail"]
    assert client.post("/api/predict", files=[("file", file)] * 2).status_code == 413


def test_health_and_schema(start_server, predictor):
    client = start_server(upload_mb=5)
    health = client.get("/api/health").json()
    assert health["status"] == "ok" and health["limits"]["upload_mb"] == 5
    assert health["model"]["threshold"] == predictor.classes[0].threshold
    assert set(client.get("/api/openapi.json").json()["paths"]) == {"/api/health", "/api/predict", "/api/results"}
    assert client.get("/docs").status_code == client.get("/redoc").status_code == 404
