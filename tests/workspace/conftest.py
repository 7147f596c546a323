import csv
import io
import shutil
import zipfile
from contextlib import ExitStack

import httpx
import pytest
from disc_study import create_predictor, write_inputs

from endolens.server import AccessPolicy, create_app, run_server
from endolens.workflows.review import open_study


class StudyClient:
    """The workspace routes of a running server. Keyword arguments that are not a body are query parameters."""

    def __init__(self, http, study=None):
        self.http, self.study = http, study

    def request(self, method, path, status=200, json=None, content=None, files=None, **query):
        url = f"/api/workspace{path}"
        response = self.http.request(method, url, json=json, content=content, files=files, params=query)
        assert response.status_code == status, response.text
        return response.json() if response.headers["content-type"] == "application/json" else response.content

    def get(self, path="", **options):
        return self.request("GET", path, **options)

    def edit(self, action, source=1, *, query=None, status=200, **fields):
        """Send an edit with the latest revision, unless `fields` has one."""
        query = query or {}
        if "revision" not in fields:
            fields["revision"] = self.get(f"/sources/{source}", **query)["revision"]
        return self.request("POST", f"/sources/{source}/edits", status, {"action": action, **fields}, **query)

    def get_decisions(self, source=1, **query):
        return {track["track"]: track["decision"] for track in self.get(f"/sources/{source}", **query)["tracks"]}

    def export(self, **query):
        """Return the exported files by name, with each table as a list of rows."""
        with zipfile.ZipFile(io.BytesIO(self.get("/export", **query))) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
        tables = {name: data.decode() for name, data in files.items() if name.endswith(".csv")}
        return files | {name: list(csv.DictReader(io.StringIO(text, newline=""))) for name, text in tables.items()}


@pytest.fixture(scope="package")
def client_type():
    return StudyClient


@pytest.fixture(scope="package")
def analysed_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("analysed")
    with open_study(create_predictor(), directory / "study", redact=False) as study:
        study.add_inputs([write_inputs(directory / "inputs")])
        study.wait_until_idle()
    return directory


@pytest.fixture
def directory(analysed_directory, tmp_path):
    """Holds `inputs`, and `study`, in which they are the sources 1 to 3."""
    return shutil.copytree(analysed_directory, tmp_path / "root")


@pytest.fixture
def start_study():
    """Return a function that stops the previous server, starts another, and waits for its analysis."""
    with ExitStack() as stack:

        def start(workspace, *inputs, access=None, predictor=None, redact=False):
            stack.close()
            access, predictor = access or AccessPolicy(), predictor or create_predictor()
            study = stack.enter_context(open_study(predictor, workspace, redact=redact))
            study.add_inputs(inputs)
            study.wait_until_idle()
            url = stack.enter_context(run_server(create_app(predictor, access, study=study), access, 0))
            http = httpx.Client(base_url=url.partition("?")[0], timeout=60, trust_env=False, verify=False)
            return StudyClient(stack.enter_context(http), study)

        start.stop = stack.close
        yield start


@pytest.fixture
def client(start_study, directory):
    return start_study(directory / "study")
