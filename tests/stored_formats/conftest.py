import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def extracted_archives(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version-1")
    for path in (Path(__file__).parent / "0.1.0").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def stored(extracted_archives, tmp_path, monkeypatch):
    """A copy of the stored files with their modification times, as the working directory."""
    monkeypatch.chdir(shutil.copytree(extracted_archives, tmp_path / "stored"))
    return Path.cwd()
