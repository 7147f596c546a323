"""Reading the manual's examples, and running its shell examples at a reduced size."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

NOT_RUN = {
    r"\bpip install\b": "needs a network; .ci/run installs the package",
    r"live \w+://|--host\b": "needs a network",
    r"live (\d|/dev/)": "needs a camera",
    r"--devices\b|--device cuda|gpu\.py": "needs a GPU",
    r"^ray |--ray\b|--nodes\b": "needs a cluster",
    r"endolens import |authors\.safetensors": "needs the authors' file; test_authors_checkpoint.py builds one",
    r"--config recipes/": "needs the full datasets; tests/training/test_recipes.py checks these lines",
    r"recipes/(\w+_scene_classifier|prune|fit_presence_head|train_tone_branch)\.py": "needs the full datasets",
    r"^(apt-get|micromamba|cmake|build/reference) ": "needs a C++ toolchain; tests/export/test_examples.py builds it",
    r"^mkdocs ": ".ci/run builds the site",
    r"hospital-(results|study|test|before)": "needs a review between steps; tests/workspace/test_tutorial.py runs it",
    r"\bunet\b": "needs an installed plug-in; tests/models/test_plugins.py runs these lines",
    r"scripts/bundle\.py|test_bundled_outputs\.py|make_test_vectors\.py": "would replace stored weights or outputs",
}
HEAVY = r"endolens (demo|export|benchmark)\b|endolens train (?!.*--init lite)|^python |endolens-demo/"
KNOWN = r"(endolens|python|for|done|\w+=\S+)(\s|$)|curl .*http://127\.0\.0\.1:8000/"

# The shell expands each command. The test then runs it, which saves seconds of imports.
_PRELUDE = r"""set -eo pipefail
exec 3>&1 1>&2
endolens() { printf '%s\t' "$@" >&3; echo >&3; read -r address; }
curl() { command curl --fail --silent --noproxy '*' "${@/'http://127.0.0.1:8000/'/$address}"; }
"""


def read_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for language, text in matches if language in languages]


def read_shell_lines(page):
    """Without comments. A block with no language counts if it runs endolens."""
    untagged = [text for text in read_code_blocks(page, "") if re.search(r"^ *endolens ", text, re.MULTILINE)]
    text = "".join(read_code_blocks(page, "sh", "bash") + untagged).replace("\\\n", " ")
    return [command for line in text.splitlines() if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def read_runnable_lines(page):
    return [line for line in read_shell_lines(page) if not any(re.search(pattern, line) for pattern in NOT_RUN)]


def run_shell(lines, run):
    """Run `lines` in the working directory, with `run` for endolens. A server stays up until the last line is done."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | {"PATH": path}}
    with subprocess.Popen(["bash", "-c", _PRELUDE + "\n".join(lines)], **pipes) as shell, ExitStack() as servers:
        address = ""
        for line in shell.stdout:
            arguments = line.split("\t")[:-1]
            if arguments[0] in ("serve", "live"):
                address = servers.enter_context(run_server(arguments))
            else:
                run(*_shorten_command(arguments))
            print(address, file=shell.stdin, flush=True)
    assert shell.returncode == 0


def _shorten_command(arguments):
    if arguments[0] == "benchmark":
        return [*arguments, "--seconds", "0.05"]
    if arguments[0] != "train":
        return arguments
    duration_indices = [index for index, each in enumerate(arguments) if each in ("--time", "--steps", "--epochs")]
    remaining = [
        each
        for index, each in enumerate(arguments)
        if index not in duration_indices and index - 1 not in duration_indices
    ]
    initialization = (
        [] if {"--init", "--from-scratch"} & set(remaining) else ["--from-scratch"]
    )  # encoders come from the network
    return [*remaining, *initialization, "--steps", "1", "--batch-size", "2", "--size", "64", "--device", "cpu"]


@contextmanager
def run_server(arguments):
    line = [sys.executable, "-m", "endolens", *arguments, "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=os.environ | {"BROWSER": "true"}) as process:
        try:
            address = process.stdout.readline().split()[1]
            assert httpx.get(f"{address}api/health", trust_env=False).json()["status"] == "ok"
            yield address
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
