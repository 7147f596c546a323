import pytest

A, B, CONSENSUS = {"reader": "reader-a"}, {"reader": "reader-b"}, {"reader": "reader-c", "view": "consensus"}
YES, NO = "confirmed", "rejected"


def make_region(x0, x1):
    return {"box": [x0, 50, x1, 70], "counts": [0, 20 * (x1 - x0)]}


def list_open_differences(client):
    differences = client.get("/agreement")["differences"]
    return [(each["kind"], each["key"]) for each in differences if not each["is_settled"]]


def settle(client, kind, key, reader, source=1):
    return client.edit("settle", source, query=CONSENSUS, kind=kind, key=key, chosen_reader=reader["reader"])


def test_kappa_and_adjudication_of_tracks(client):
    first, second = [YES, YES, NO, NO], [YES, NO, NO, NO]
    for query, decisions in ((A, first), (B, second)):
        for track, decision in enumerate(decisions, 1):
            client.edit("set_track", query=query, track=track, decision=decision, revision=0)
    (pair,) = client.get("/agreement")["pairs"]
    assert pair["track_count"] == 4 and pair["kappa"] == (0.75 - 0.5) / (1 - 0.5)
    assert list_open_differences(client) == [("track", "2")]
    assert client.get_decisions(**CONSENSUS) == {1: YES, 2: None, 3: NO, 4: NO}
    assert not client.get("/sources/1/frames/23", **CONSENSUS)["is_reviewed"]
    assert client.export(**CONSENSUS)["tracks.csv"][1]["decision"] == "disputed"
    settle(client, "track", "2", A)
    assert list_open_differences(client) == [] and client.get("/sources/1/frames/23", **CONSENSUS)["is_reviewed"]
    assert [list(client.get_decisions(**query).values()) for query in (A, B, CONSENSUS)] == [first, second, first]
    assert client.get("/history")["changes"][0]["reader"] == "reader-c"


def test_dice_and_adjudication_of_outlines(client):
    for frame, end in ((55, 90), (56, 80)):
        client.edit("set_outlines", query=A, frame=frame, regions=[make_region(70, 90)])
        client.edit("set_outlines", query=B, frame=frame, regions=[make_region(70, end)])
    (pair,) = client.get("/agreement")["pairs"]
    assert (pair["frame_count"], pair["kappa"]) == (2, None) and pair["dice"] == pytest.approx((1 + 2 / 3) / 2)
    assert list_open_differences(client) == [("outlines", "56")]
    assert [client.get(f"/sources/1/frames/{n}", **CONSENSUS)["is_reviewed"] for n in (55, 56)] == [True, False]
    assert len(client.get_decisions(**CONSENSUS)) == 5  # both readers added the same lesion
    settle(client, "outlines", "56", B)
    frame = client.get("/sources/1/frames/56", **CONSENSUS)
    assert frame["is_reviewed"] and [(each["box"], each["track"]) for each in frame["regions"]] == [
        ([70, 50, 80, 70], 5)
    ]


def test_lesion_that_one_reader_added_to_a_still_is_disputed(client):
    client.edit("set_target_free", 3, query=A, start_frame=0, end_frame=0)
    client.edit("set_outlines", 3, query=B, frame=0, regions=[make_region(70, 90)])
    assert list_open_differences(client) == [("track", "1"), ("outlines", "0")]
    assert not client.get("/sources/3/frames/0", **CONSENSUS)["is_reviewed"]
    assert settle(client, "outlines", "0", B, source=3)["source"]["is_reviewed"]
    assert client.get_decisions(3, **CONSENSUS) == {1: YES} and list_open_differences(client) == []


@pytest.mark.parametrize(("chosen", "expected"), [(A, YES), (B, NO)])
def test_stretch_over_another_readers_lesion_is_not_a_negative_until_settled(client, chosen, expected):
    client.edit("set_track", query=A, track=1, decision=YES)
    client.edit("set_track", query=B, track=1, decision=YES)
    client.edit("set_target_free", query=B, start_frame=5, end_frame=8)
    assert not client.get("/sources/1/frames/7", **CONSENSUS)["is_reviewed"]
    settle(client, "track", "1", chosen)
    frame = client.get("/sources/1/frames/7", **CONSENSUS)
    assert frame["is_reviewed"] and frame["regions"][0]["decision"] == expected
    client.edit("set_target_free", query=A, start_frame=55, end_frame=59)
    assert client.get("/sources/1/frames/57", **CONSENSUS)["is_target_free"]


def test_merge_does_not_hide_another_readers_rejection(client):
    client.edit("merge_tracks", query=A, tracks=[1, 4])
    client.edit("set_track", query=A, track=1, decision=YES)
    client.edit("set_track", query=B, track=4, decision=NO)
    for query, time_s in ((A, 0), (B, 2.2)):
        client.edit("set_mark", query=query, name="cecum", time_s=time_s)
    assert list_open_differences(client) == [("segments", ""), ("track", "1"), ("mark", "cecum")]
    assert client.get("/sources/1", **CONSENSUS)["marks"]["cecum"] is None
    settle(client, "segments", "", B)
    assert client.get_decisions(**CONSENSUS) == {1: YES, 2: None, 3: None, 4: None}
    assert settle(client, "mark", "cecum", B)["source"]["marks"]["cecum"] == 2.2


def test_blind_mode_hides_other_readers_on_every_route(client):
    change_id = client.edit("set_track", query=A, track=1, decision=YES, note="secret")["change_id"]
    client.edit("set_track", query=B | {"view": "reader-a"}, track=1, decision=NO, status=403)
    client.edit("undo", query=B, change_id=change_id, status=404)
    assert client.request("PUT", "/settings", json={"is_blind": True}, **A)["is_blind"]
    paths = ["", "/sources/1", "/sources/1/frames/7", "/sources/1/frames/7/mask", "/queue", "/history", "/export"]
    for view in ("reader-a", "consensus"):
        for path in paths:
            client.get(path, status=403, view=view, **B)
    client.get("/agreement", status=403, **B)
    assert client.get("/history", **B)["changes"] == [] and client.get(**B)["sources"][0]["decided_count"] == 0
    assert "secret" not in str(client.export(**B)) and "secret" in str(client.export(**A))
