"""Watches the system calls themselves, since a native library's traffic never passes through Python."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from clips import write_dicom, write_video

from endolens.media.images import write_image

CALLS = "%network,openat,creat,mkdir,mkdirat,rename,renameat,renameat2,unlink,unlinkat"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.parametrize("dicom", [False, True])
def test_predict_opens_no_socket_and_writes_only_its_output(tmp_path, scene, dicom):
    write_image(tmp_path / "in/a.jpg", scene.polyp)
    write_video(tmp_path / "in/b.mp4", [scene.polyp] * 4)
    if dicom:
        write_dicom(tmp_path / "in/c", [scene.polyp])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    predict = [sys.executable, "-B", "-m", "endolens", "predict", "in", "-o", "out"]
    subprocess.run(["strace", "-f", "-o", "calls", "-e", CALLS, *predict], cwd=tmp_path, env=environment, check=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    # Where `requests` is installed, pydicom imports it, and that binds and closes a loopback socket to look for IPv6.
    forbidden = r"\b(connect|listen|send\w*)\(" if dicom else r"\bsocket\("
    assert [call for call in calls if re.search(forbidden, call)] == []
    writes = [call for call in calls if re.search(r"O_WRONLY|O_RDWR|O_CREAT|\b(creat|mkdir|rename|unlink)\w*\(", call)]
    assert any("report.html" in call for call in writes)
    assert [call for call in writes if not re.search(rf'"({re.escape(str(tmp_path))}/)?out[/"]', call)] == []
