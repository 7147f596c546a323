"""The manual against the product."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer
from clips import write_video
from manual import HEAVY, KNOWN, PAGES, ROOT, read_code_blocks, read_runnable_lines, read_shell_lines, run_shell

from endolens import __version__
from endolens.cli.app import app
from endolens.datasets.public.catalogue import PUBLIC_SETS
from endolens.media.images import write_image
from endolens.modelfile.locate import locate_model

FRAME_COUNTS = {
    **dict.fromkeys(("my-dataset", "my-data", "my-frames", "bkai-igh-neopolyp", "data/other/barretts"), 5),
    **dict.fromkeys(("data/train/kvasir", "data/train/clinicdb"), 5),
    **{f"data/test/{name}": 1 for name in ("kvasir", "clinicdb", "colondb", "etis", "cvc300")},
    "data/degraded/other/kvasir": 1,
    "my-test-set": 1,
}


def get_page_name(page):
    return page.name


def list_shell_cases():
    """Each page's light commands by default, and a page that has heavy ones whole among the slow tests."""
    cases = []
    for page in PAGES:
        lines = read_runnable_lines(page)
        if light := [line for line in lines if not re.search(HEAVY, line)]:
            cases.append(pytest.param(light, id=page.name))
        if light != lines:
            cases.append(pytest.param(lines, id=f"{page.name}-whole", marks=pytest.mark.slow))
    return cases


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory, scene):
    """The files that the examples name."""
    root, pixels, mask = tmp_path_factory.mktemp("manual"), scene.polyp[::4, ::4], scene.mask[::4, ::4]
    for name in ("frame.jpg", "a.jpg", "frames/a.jpg", "mine/a.jpg", "my-stills/a.jpg"):
        write_image(root / name, pixels)
    for name in ("procedure.mp4", "b.mp4", "mine.mp4", "archive/b.mp4", "data/other/video/colonoscopy.mp4"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(root / name, [np.ascontiguousarray(pixels)] * 4)
    boxes = {"width": pixels.shape[1], "height": pixels.shape[0], "frames": [[{"bbox": [9, 9, 40, 40]}]] * 4}
    (root / "data/other/video/colonoscopy_boxes.json").write_text(json.dumps(boxes))
    color_mask = mask[..., None] * np.uint8([255, 0, 0])
    color_mask[20:40, 70:90] = 0, 255, 0  # a second class, as in BKAI-IGH NeoPolyp
    for dataset, count in FRAME_COUNTS.items():
        for index in range(149, 149 + count):
            write_image(root / dataset / f"images/{index}.webp", pixels)
            write_image(root / dataset / f"masks/{index}.png", color_mask if dataset == "bkai-igh-neopolyp" else mask)
            if dataset.startswith("data/test/"):
                for maps in ("other-tool", "whole"):
                    if (maps, dataset) != ("whole", "data/test/etis"):  # an example makes that one
                        write_image(root / maps / dataset.split("/")[-1] / f"{index}.png", mask)
    for index in range(4):  # rotated, since cross-validation keeps near-duplicates in one fold
        for role, array in (("images", pixels), ("masks", mask)):
            write_image(root / f"my-patients/{role}/patient{index}.png", np.rot90(array, index).copy())
    for role in ("images", "masks"):
        (download := root / "downloads/TestDataset/CVC-ClinicDB" / role).mkdir(parents=True)
        for name in PUBLIC_SETS["test/clinicdb"].read_frame_names():
            (download / f"{name}.png").touch()
    return root


@pytest.fixture
def working_directory(sample_files, tmp_path, monkeypatch):
    """A working directory that holds the sample files."""
    shutil.copytree(sample_files, tmp_path, dirs_exist_ok=True)
    for name in ("scripts", "benchmarks", "examples", "recipes"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_commands_options_and_links_exist(page):
    known = typer.main.get_command(app).commands
    for line in re.findall(r"(?:^|[ /])endolens ([a-z][^&|;\n]*)", "\n".join(read_shell_lines(page)), re.MULTILINE):
        name, *arguments = shlex.split(line)
        options = {option for each in known[name].params for option in (*each.opts, *each.secondary_opts)}
        assert {argument for argument in arguments if argument.startswith("--")} <= options, name
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("lines", list_shell_cases())
def test_shell_examples_run(lines, working_directory, run_command_in_process):
    if missing := [
        tool for tool in ("bash", "curl", "jq") if tool in " ".join(["bash", *lines]) and not shutil.which(tool)
    ]:
        pytest.skip(f"needs {missing[0]} on PATH")
    assert all(re.match(KNOWN, line) for line in lines), "teach tests/manual.py to run it, or list it in NOT_RUN"
    run_shell(lines, run_command_in_process)


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "python")], ids=get_page_name)
def test_python_examples_run(page, working_directory):
    for path in (
        locate_model("lite"),
        locate_model("lite", for_torch=True),
    ):  # replaces an export, which takes longer
        shutil.copy(path, working_directory)
    exec(compile("\n".join(read_code_blocks(page, "python")), page.name, "exec"), {})


def test_ci_runs_the_readmes_test_command():
    (line,) = (line for line in read_shell_lines(ROOT / "README.md") if "pytest" in line)
    assert line in (ROOT / ".ci/run").read_text()


def test_help_gives_each_summary_whole_and_the_version(run_command):
    assert "...\n" not in run_command("--help").stdout.partition("Commands:")[2]
    assert run_command("--version").stdout == f"endolens {__version__}\n"


def test_help_imports_nothing_heavy():
    code = "import sys, endolens.cli.app; print(*{'numpy', 'cv2', 'torch', 'onnxruntime', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
