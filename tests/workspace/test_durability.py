import itertools
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import httpx
import pytest
from disc_study import create_predictor

from endolens.workflows.review import analysis, open_study, study
from endolens.workspace import Workspace, load_review

resource = pytest.importorskip("resource")


@contextmanager
def run_serve(directory, client_type):
    command = [sys.executable, "-m", "endolens", "serve", "--workspace", directory, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with httpx.Client(base_url=server.stdout.readline().split()[1], timeout=60, trust_env=False) as http:
                yield server, client_type(http)
        finally:
            server.kill()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_acknowledged_edits_survive_a_full_disk_and_sigkill(directory, client_type):
    notes = []
    with run_serve(directory / "study", client_type) as (server, client):

        def add_track(status=200):
            note = f"note {next(counter)}"
            body = client.edit("add_track", frame=55, note=note, revision=0, status=status)
            notes.extend([note] * (status == 200))
            return body

        counter = itertools.count()
        add_track()
        size = (directory / "study" / "workspace.sqlite-wal").stat().st_size
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (size + 5000, resource.RLIM_INFINITY))
        assert add_track(status=507)["detail"].startswith("Not saved")
        assert len(client.get_decisions()) == 5
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        for _ in range(5):
            add_track()
        threading.Timer(0.1, server.kill).start()
        with suppress(httpx.TransportError):
            while True:
                add_track()
    with Workspace(directory / "study") as workspace:
        assert workspace.execute("PRAGMA integrity_check") == [("ok",)]
        stored = [track.note for track in load_review(workspace, workspace.get_source(1)).tracks.values() if track.note]
    assert stored[: len(notes)] == notes and len(stored) <= len(notes) + 1


def test_analysis_pauses_on_a_full_disk_and_restarts_without_duplicates(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(study, "RETRY_INTERVAL_S", 0.05)
    sql = "SELECT frame, track, mask FROM predicted_findings WHERE source_id = 1 ORDER BY rowid"
    with open_study(create_predictor(), tmp_path / "full", redact=False) as opened:
        opened.workspace.execute("PRAGMA max_page_count = 1")  # SQLite keeps the current size
        opened.add_inputs([directory / "inputs" / "a.mp4"])
        assert any(opened.error or threading.Event().wait(0.02) for _ in range(3000))
        assert "full" in opened.error and not opened.workspace.get_source(1).is_finished
        opened.workspace.execute("PRAGMA max_page_count = 100000")
        opened.wait_until_idle()
        assert opened.workspace.get_source(1).status == "done" and not opened.error
        with Workspace(directory / "study") as expected:
            assert opened.workspace.execute(sql) == expected.execute(sql)
