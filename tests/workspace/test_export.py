import io
import json

import numpy as np
import pytest
from disc_study import HEIGHT, WIDTH
from PIL import Image
from pycocotools import mask as coco_mask

from endolens.workspace.store import SourceStatus

HOSTILE_TEXT = '=1+1\'); DROP TABLE changes; --<script>alert("é")</script>\n,'


def decode_image(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("query", [{}, {"threshold": 0.85}])
def test_export_equals_the_page_without_running_the_model(client, query):
    client.edit("set_track", track=4, decision="confirmed", query=query)
    client.edit("set_track", track=1, decision="rejected")
    client.edit("split_track", track=2, frame=20)
    client.edit("draw", frame=55, shape={"kind": "stroke", "points": [[80, 60]], "radius": 20})
    files = client.export(**query)
    assert client.study.predictor.runtime.call_count == 0
    columns = ("track", "start_frame", "end_frame", "best_frame", "frames", "decision")
    shown = [
        [str("" if each[key] is None else each[key]) for key in columns]
        for each in client.get("/sources/1", **query)["tracks"]
    ]
    assert [[row[key] for key in columns] for row in files["tracks.csv"] if row["source"] == "a.mp4"] == shown
    assert files["report.html"].count(b'class="card track"') == len(files["tracks.csv"]) == 8
    for index in (7, 15, 23, 44, 55):
        rows = [row for row in files["findings.csv"] if (row["source"], row["frame"]) == ("a.mp4", str(index))]
        regions = client.get(f"/sources/1/frames/{index}", **query)["regions"]
        assert (
            [[int(row[key]) for key in ("x0", "y0", "x1", "y1")] for row in rows] == [r["box"] for r in regions] != []
        )
    assert files["unreviewed/b.png"] == client.get("/sources/2/frames/0/mask", **query) and "masks/b.png" not in files

    coco = json.loads(files["coco.json"])
    assert {(each["track"], each["track_id"]) for each in coco["annotations"]} == {(4, 1), (6, 2)}
    for image in coco["images"]:
        mask_file = files[image["file_name"].replace("images/", "masks/")]
        assert mask_file == client.get(f"/sources/1/frames/{int(image['file_name'][-10:-4])}/mask", **query)
        mask, actual = decode_image(mask_file) > 0, np.zeros((HEIGHT, WIDTH), bool)
        for annotation in (each for each in coco["annotations"] if each["image_id"] == image["id"]):
            assert len(annotation["segmentation"][0]) <= 2 * 40
            actual |= coco_mask.decode(coco_mask.frPyObjects(annotation["segmentation"], HEIGHT, WIDTH))[..., 0] > 0
        assert np.count_nonzero(actual ^ mask) <= 0.06 * mask.sum()
    assert len(coco["images"]) > len(coco["annotations"])  # the rejected track is a negative


def test_report_lists_failed_partial_missing_and_unfinished_files(start_study, directory):
    (directory / "broken.png").write_bytes(b"not an image")
    client = start_study(directory / "study", directory / "broken.png")
    client.study.workspace.update_source(1, status=SourceStatus.PARTIAL, message="cut short")
    client.study.workspace.update_source(3, status=SourceStatus.ANALYSING)
    client.edit("set_target_free", 2, start_frame=0, end_frame=0)
    client.edit("set_target_free", 3, start_frame=0, end_frame=0, status=409)
    (directory / "inputs" / "b.png").write_bytes(b"replaced")
    files = client.export()
    causes = {row["source"]: row["message"] for row in files["sources.csv"]}
    assert "cut short" in causes["a.mp4"] and "modified" in causes["b.png"] and "not finished" in causes["c.png"]
    failures = files["report.html"].decode().partition('id="failures"')[2].partition("</table>")[0]
    assert causes["broken.png"] and all(f"<td>{name}</td>" in failures for name in causes)


def test_names_and_notes_stay_text(client, directory):
    name, reader = "../../=cmd<img src=x>'.png", {"reader": HOSTILE_TEXT[:-2]}
    (source_id,) = client.request(
        "POST", "/sources", files={"file": (name, (directory / "inputs/b.png").read_bytes())}
    )["ids"]
    client.study.wait_until_idle()
    for track in (1, 2):
        client.edit("set_track", source_id, query=reader, track=track, decision="confirmed", note=HOSTILE_TEXT)
    detail = client.get(f"/sources/{source_id}", **reader)
    assert (detail["name"], detail["tracks"][0]["note"]) == (name, HOSTILE_TEXT)
    files = client.export(**reader)
    assert files["tracks.csv"][-1]["note"] == f"'{HOSTILE_TEXT}" and files["history.csv"][0]["reader"][:2] == "'="
    assert b"<script" not in files["report.html"] and b"<img src=x" not in files["report.html"]
    assert "masks/=cmd_img src=x_'.png" in files and not any(".." in each for each in files)
    assert sorted(path.name for path in directory.iterdir()) == ["inputs", "study"]
