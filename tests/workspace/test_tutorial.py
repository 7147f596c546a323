"""The commands of docs/tutorials/review-and-retrain.md, with the reader's steps sent through the HTTP API."""

import shlex
import time

import httpx
import numpy as np
import pytest
from clips import read_csv, write_video
from manual import ROOT, read_shell_lines, run_server, run_shell

import endolens
from endolens.media.images import write_image

pytestmark = pytest.mark.extras


def review_sources(client, mask):
    """Draw a box around the polyp in each source's first frame. Mark a video's last frame as free of it."""
    deadline = time.monotonic() + 300
    while {source["status"] for source in client.get()["sources"]} != {"done"}:
        assert time.monotonic() < deadline, client.get()
        time.sleep(0.2)
    points = np.argwhere(mask)[:, ::-1]
    shape = {"kind": "box", "points": [points.min(0).tolist(), (points.max(0) + 1).tolist()]}
    for source in client.get()["sources"]:
        client.edit("set_outlines", source["id"], frame=0, regions=[])
        client.edit("draw", source["id"], frame=0, class_index=0, mode="add", shape=shape)
        if last := source["frame_count"] - 1:
            client.edit("set_target_free", source["id"], start_frame=last, end_frame=last, is_free=True)


def test_tutorial_steps(scene, tmp_path, monkeypatch, run_command_in_process, client_type):
    polyp, empty, mask = (np.ascontiguousarray(each[::2, ::2]) for each in (scene.polyp, scene.empty, scene.mask))
    write_image(tmp_path / "hospital/review/case2/001.jpg", polyp)
    write_image(tmp_path / "hospital/held-out/case9/001.jpg", polyp)
    write_video(tmp_path / "hospital/review/case1.mp4", [polyp, polyp, empty])
    monkeypatch.chdir(tmp_path)
    for line in read_shell_lines(ROOT / "docs/tutorials/review-and-retrain.md"):
        if line.startswith("endolens serve"):
            with run_server(shlex.split(line)[1:]) as url, httpx.Client(base_url=url, trust_env=False) as http:
                http.timeout = 120
                review_sources(client_type(http), mask)
        else:
            run_shell([line], run_command_in_process)
    sides = {row["frame"]: row["side"] for row in read_csv(tmp_path / "runs/hospital/split.csv")}
    assert sides.keys() == {"case1/000000", "case1/000002", "case2/001"}
    assert sides["case1/000000"] == sides["case1/000002"] != sides["case2/001"]
    assert endolens.load(tmp_path / "runs/hospital").class_names == ("polyp",)  # so it can serve the workspace
    (before,) = read_csv(tmp_path / "hospital-before/per_image.csv")
    assert float(before["dice"]) > 0.5
    assert (tmp_path / "hospital-comparison/report.html").is_file()
