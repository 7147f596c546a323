import numpy as np
import pytest
from disc_study import DISCS, HEIGHT, WIDTH

from endolens.workspace import load_review
from endolens.workspace.predictions import PredictionTables
from endolens.workspace.regions import pack_logits, unpack_logits

SQUARE = {"kind": "polygon", "points": [[70.5, 50.5], [89.5, 50.5], [89.5, 69.5], [70.5, 69.5]]}


def paint_mask(regions):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    for region in regions:
        x0, y0, x1, y1 = region["box"]
        values = [index % 2 for index, count in enumerate(region["counts"]) for _ in range(count)]
        mask[y0:y1, x0:x1] |= np.reshape(values, (y1 - y0, x1 - x0)).astype(bool)
    return mask


def get_spans(detail):
    return {track["track"]: (track["start_frame"], track["end_frame"]) for track in detail["tracks"]}


def list_reviewed_frames(client, source_id=1):
    workspace = client.study.workspace
    return load_review(workspace, workspace.get_source(source_id)).list_reviewed_frames()


def test_analysis_lists_sources_tracks_and_regions(client):
    sources = client.get()["sources"]
    assert [(each["name"], each["status"], each["track_count"]) for each in sources] == [
        ("a.mp4", "done", 4),
        ("b.png", "done", 2),
        ("c.png", "done", 0),
    ]
    for (start, end), (_, frames) in zip(get_spans(client.get("/sources/1")).values(), DISCS, strict=True):
        assert abs(start - frames[0]) <= 1 and abs(end - frames[-1]) <= 2
    frame = client.get("/sources/1/frames", time_s=0.7)
    assert frame["frame"] == 17 and not frame["is_reviewed"]
    assert {region["track"] for region in frame["regions"]} == {1, 2}
    mask = paint_mask(frame["regions"])
    assert mask[30, 30] and mask[90, 125] and not mask[60, 80]


def test_only_decided_frames_are_reviewed(client):
    assert list_reviewed_frames(client) == []
    client.edit("set_track", track=1, decision="confirmed", note="sessile")
    assert client.get("/sources/1/frames/7")["is_reviewed"]
    assert not client.get("/sources/1/frames/17")["is_reviewed"]  # track 2 is undecided
    client.edit("set_track", track=2, decision="rejected")
    workspace = client.study.workspace
    frame = load_review(workspace, workspace.get_source(1)).get_frame(17)
    assert frame.is_reviewed and frame.make_mask(1)[0, 30, 30] and not frame.make_mask(1)[0, 90, 125]
    assert not client.get("/sources/1/frames/57")["is_reviewed"]
    assert client.get()["sources"][0]["decided_count"] == 2


def test_split_merge_undo_and_redo(client):
    original = get_spans(client.get("/sources/1"))
    client.edit("draw", frame=15, track=1, shape=SQUARE)
    split = client.edit("split_track", track=1, frame=12)
    assert split["track"] == 5
    assert get_spans(split["source"]) == original | {1: (0, 11), 5: (12, original[1][1])}
    for frame in (15, 17):
        assert {region["track"] for region in client.get(f"/sources/1/frames/{frame}")["regions"]} == {2, 5}
    merge = client.edit("merge_tracks", tracks=[4, 5])
    assert get_spans(merge["source"])[4] == (12, original[4][1]) and 5 not in get_spans(merge["source"])
    undo = client.edit("undo", change_id=merge["change_id"])
    assert undo["source"]["tracks"] == split["source"]["tracks"]
    redo = client.edit("undo", change_id=undo["change_id"])
    assert redo["source"]["tracks"] == merge["source"]["tracks"]
    client.edit("undo", change_id=split["change_id"], status=409)
    client.edit("undo", change_id=redo["change_id"])
    assert get_spans(client.edit("undo", change_id=split["change_id"])["source"]) == original


def test_drawing_adds_a_missed_lesion_and_erasing_removes_it(client):
    drawn = client.edit("draw", frame=55, shape=SQUARE)
    (region,) = drawn["frame"]["regions"]
    assert (region["box"], region["counts"], region["decision"]) == ([70, 50, 90, 70], [0, 400], "confirmed")
    assert drawn["source"]["tracks"][-1]["is_added"] and list_reviewed_frames(client) == [55]
    assert client.edit("draw", frame=57, shape=SQUARE)["track"] == drawn["track"]
    stroke = {"kind": "stroke", "points": [[20, 60]], "radius": 5}
    assert client.edit("draw", frame=57, shape=stroke)["track"] != drawn["track"]
    stroke = {"kind": "stroke", "points": [[80, -50], [80, 500]], "radius": 2}
    mask = paint_mask(client.edit("draw", frame=55, mode="erase", shape=stroke)["frame"]["regions"])
    assert mask[60, 72] and mask[60, 88] and not mask[:, 79:81].any()
    for frame in (55, 57):
        detail = client.edit("set_outlines", frame=frame, regions=None)["source"]
    assert len(detail["tracks"]) == 4 and list_reviewed_frames(client) == []


def test_frames_of_a_missed_lesion_without_an_outline_are_not_negatives(client):
    client.edit("set_track", track=1, decision="rejected")
    assert client.get("/sources/1/frames/7")["is_reviewed"]
    client.edit("add_track", frame=6, end_frame=8, note="flat")
    assert not client.get("/sources/1/frames/7")["is_reviewed"]


def test_box_is_outlined_and_propagated_as_a_proposal(client):
    drawn = client.edit("draw", frame=44, shape={"kind": "box", "points": [[140, 40], [110, 10]]})
    (region,) = drawn["frame"]["regions"]
    assert region["track"] == 4 and region["is_drawn"] and 450 < paint_mask([region]).sum() < 750
    body = {"regions": [region], "frame_count": 2}
    proposals = client.request("POST", "/sources/1/frames/44/propagate", json=body)["frames"]
    assert [each["frame"] for each in proposals] == [42, 43, 45, 46]
    assert client.get("/sources/1")["outlined_frames"] == [44]
    assert client.edit("add_outlines", frames=proposals)["source"]["outlined_frames"] == [42, 43, 44, 45, 46]
    assert paint_mask(client.get("/sources/1/frames/42")["regions"])[25, 125]


def test_saving_a_still_decides_its_findings(client):
    kept, dropped = client.get("/sources/2/frames/0")["regions"]
    detail = client.edit("set_outlines", 2, frame=0, regions=[kept])["source"]
    assert client.get_decisions(2) == {kept["track"]: "confirmed", dropped["track"]: "rejected"}
    assert detail["is_reviewed"] and client.get("/sources/2/frames/0")["regions"][0]["counts"] == kept["counts"]
    client.edit("set_target_free", 2, start_frame=0, end_frame=0)
    assert set(client.get_decisions(2).values()) == {"rejected"}


def test_target_free_stretch_gives_negatives_and_leaves_the_queue(client):
    queue = client.get("/queue")["frames"]
    assert sorted((each["source_id"], each["frame"] // 50) for each in queue) == [(1, 0), (1, 1), (2, 0), (3, 0)]
    assert [each["uncertainty"] for each in queue] == sorted((each["uncertainty"] for each in queue), reverse=True)
    client.edit("set_target_free", start_frame=0, end_frame=59)
    assert {each["source_id"] for each in client.get("/queue")["frames"]} == {2, 3}
    detail = client.edit("set_target_free", start_frame=22, end_frame=33, is_free=False)["source"]
    assert [(each["start_frame"], each["end_frame"]) for each in detail["target_free"]] == [(0, 21), (34, 59)]
    assert client.get_decisions() == {1: "rejected", 2: None, 3: None, 4: "rejected"}
    assert {0, 34, 59} <= set(list_reviewed_frames(client))


def test_marks_give_the_withdrawal_time(client):
    assert client.edit("set_mark", name="cecum", time_s=0.4)["source"]["withdrawal_s"] == 2
    assert client.edit("set_mark", name="withdrawal_end", time_s=1.4)["source"]["withdrawal_s"] == 1
    (row,) = client.export()["procedures.csv"]
    assert (row["cecum_s"], row["withdrawal_s"], row["withdrawal_origin"]) == ("0.4", "1.0", "marked")


def test_second_tab_cannot_overwrite_what_it_has_not_seen(client):
    client.edit("set_track", track=1, decision="confirmed", revision=0)
    client.edit("set_track", track=2, decision="confirmed", revision=0)
    assert "another tab" in client.edit("set_track", track=1, decision="rejected", revision=0, status=409)["detail"]
    client.edit("draw", frame=55, shape=SQUARE, revision=0)
    client.edit("set_outlines", frame=55, regions=[], revision=0, status=409)
    assert client.get_decisions() == {1: "confirmed", 2: "confirmed", 3: None, 4: None, 5: "confirmed"}


def test_retried_edit_is_applied_once(client):
    first, second = (client.edit("add_track", frame=55, revision=0, request_id="a") for _ in range(2))
    assert first == second and len(second["source"]["tracks"]) == 5


def test_removal_is_undone_with_its_annotations(client):
    client.edit("set_track", track=1, decision="confirmed")
    assert client.request("DELETE", "/sources/1", reader="reader-a")["removed"] == [{"id": 1, "name": "a.mp4"}]
    client.get("/sources/1/frames/0/image", status=404)
    assert not client.export()["procedures.csv"]
    client.request("POST", "/sources/1/restore")
    assert client.get_decisions()[1] == "confirmed"
    changes = client.get("/history")["changes"]
    assert [each["action"] for each in changes] == ["restore", "remove", "set_track"]
    assert changes[1]["reader"] == "reader-a"


def test_invalid_edits_name_the_cause_and_change_nothing(client):
    region = {"box": [0, 0, 4, 4], "counts": [0, 16]}
    for status, cause, action, fields in [
        (404, "no track 9", "set_track", {"track": 9}),
        (400, "class_index", "set_track", {"track": 1, "class_index": 1}),
        (400, "decision", "set_track", {"track": 1, "decision": "maybe"}),
        (400, "frame must be", "split_track", {"track": 1, "frame": 0}),
        (400, "different", "merge_tracks", {"tracks": [1, 1]}),
        (404, "no frame 60", "add_track", {"frame": 60}),
        (400, "counts", "set_outlines", {"frame": 1, "regions": [region | {"counts": [2**30]}]}),
        (400, "160x120", "set_outlines", {"frame": 1, "regions": [region | {"box": [159, 0, 163, 4]}]}),
        (404, "no track 9", "set_outlines", {"frame": 1, "regions": [region | {"track": 9}]}),
        (400, "time_s", "set_mark", {"name": "cecum", "time_s": 3}),
        (400, "action", "drop", {}),
    ]:
        assert cause in client.edit(action, status=status, **fields)["detail"]
    assert client.get("/history")["changes"] == []


@pytest.mark.parametrize("threshold", [0.05, 0.85])
def test_confirmed_track_keeps_its_outlines_at_any_threshold(client, threshold):
    default = client.get("/sources/1/frames/7")["regions"]
    shown = client.get("/sources/1/frames/7", threshold=threshold)["regions"]
    assert (paint_mask(shown).sum() > paint_mask(default).sum()) == (threshold < 0.5) and shown != default
    client.edit("set_track", track=1, decision="confirmed", query={"threshold": threshold})
    assert client.get("/sources/1/frames/7", threshold=0.3)["regions"][0]["counts"] == shown[0]["counts"]


def test_finding_that_the_threshold_erases_still_needs_a_decision(client):
    workspace = client.study.workspace
    logits = unpack_logits(PredictionTables(workspace, workspace.get_source(1)).get_frame(17).logits)
    logits[..., logits.shape[-1] // 2 :] /= 4  # track 2 no longer reaches 0.85
    workspace.execute("UPDATE predicted_frames SET logits = ? WHERE frame = 17", pack_logits(logits))
    client.edit("set_track", track=1, decision="confirmed")
    frame = client.get("/sources/1/frames/17", threshold=0.85)
    assert [region["track"] for region in frame["regions"]] == [1] and not frame["is_reviewed"]


def test_edits_keep_the_frames_before_the_alarm_in_the_frame_count(client):
    def get_frame_counts():
        return {track["track"]: track["frames"] for track in client.get("/sources/1")["tracks"]}

    expected = get_frame_counts()
    client.edit("draw", frame=7, shape={"kind": "stroke", "points": [[30, 30]], "radius": 20})
    assert get_frame_counts() == expected and expected[1] == 20
    client.edit("split_track", track=2, frame=20)
    assert get_frame_counts() == expected | {2: 10, 5: 10}
