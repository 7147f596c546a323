import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from endolens.core.errors import UsageError
from endolens.core.files import write_text
from endolens.core.manifest import MANIFEST_DIRECTORY
from endolens.core.output_directory import BACKUP_DIRECTORY, open_output_directory


def write_run(path, contents, command="predict", **options):
    with open_output_directory(path, command, **options) as output:
        output.prepare_files(contents)
        for name, text in contents.items():
            write_text(path / name, text)


def read_visible_files(path):
    names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    return {name: (path / name).read_text() for name in names if not name.startswith(".endolens")}


def test_second_process_is_refused_until_the_first_is_killed(tmp_path):
    script = (
        "import sys, pathlib; from endolens.core.output_directory import open_output_directory\n"
        "with open_output_directory(pathlib.Path(sys.argv[1]), 'train'): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as process:
        process.stdout.readline()
        for _ in range(2):  # a refused run must not remove the lock file
            with pytest.raises(UsageError, match="in use by another endolens process"):
                write_run(tmp_path, {"a": "1"}, overwrite=True)
        process.kill()
        process.wait()
    write_run(tmp_path, {"a": "1"})


def test_run_that_writes_nothing_leaves_no_directory(tmp_path):
    write_run(tmp_path / "runs/first", {})
    assert not list(tmp_path.iterdir())


def test_overwrite_deletes_only_the_files_of_the_same_command(tmp_path):
    write_run(tmp_path, {"old/a": "1", "b": "1"})
    write_run(tmp_path, {"summary": "1"}, "evaluate")
    (tmp_path / "notes").write_text("user")
    with pytest.raises(UsageError, match="Add --overwrite"):
        write_run(tmp_path, {"c": "2"})
    for name in ("notes", "summary"):
        with pytest.raises(UsageError, match=f"{name} was not written by `endolens predict`"):
            write_run(tmp_path, {name: "2"}, overwrite=True)
    write_run(tmp_path, {"b": "2"}, overwrite=True)
    assert read_visible_files(tmp_path) == {"b": "2", "notes": "user", "summary": "1"}
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize("option", ["resume", "overwrite"])
def test_edit_with_same_size_and_mtime_stops_the_run_before_any_deletion(tmp_path, option):
    write_run(tmp_path, {"a": "1", "b": "2"})
    status = (tmp_path / "b").stat()
    (tmp_path / "b").write_text("1")
    os.utime(tmp_path / "b", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UsageError, match="b was modified"):
        write_run(tmp_path, {"a": "3", "b": "3"}, **{option: True})
    assert read_visible_files(tmp_path) == {"a": "1", "b": "1"}


def test_edit_during_a_run_is_kept(tmp_path):
    with open_output_directory(tmp_path, "train"):
        write_text(tmp_path / "a", "1")
        write_text(tmp_path / "a", "2")
        (tmp_path / "a").write_text("user")
        with pytest.raises(UsageError, match="a was modified"):
            write_text(tmp_path / "a", "3")
    assert read_visible_files(tmp_path) == {"a": "user"}


def test_copying_is_not_a_modification(tmp_path):
    write_run(tmp_path / "first", {"a": "1"})
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    write_run(tmp_path / "copy", {"b": "2"}, overwrite=True)
    assert read_visible_files(tmp_path / "copy") == {"b": "2"}


def test_kill_between_the_checksum_and_the_rename_is_recoverable(tmp_path, monkeypatch):
    output_directory, replace = tmp_path / "output", Path.replace
    write_run(output_directory, {"masks/a": "1"})

    def copy_around_rename(source, target):
        shutil.copytree(output_directory, tmp_path / "before")
        replace(source, target)
        shutil.copytree(output_directory, tmp_path / "after")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_around_rename)
        write_run(output_directory, {"masks/a": "2"}, resume=True)
    for snapshot in (tmp_path / "before", tmp_path / "after"):
        for shard in (snapshot / MANIFEST_DIRECTORY).iterdir():
            shard.write_text(shard.read_text() + '\n["trunc')
        write_run(snapshot, {"masks/a": "3"}, resume=True)
        assert read_visible_files(snapshot) == {"masks/a": "3"}


def test_file_without_a_checksum_is_backed_up_once(tmp_path, caplog):
    for name in "ab":
        (tmp_path / name).write_text("possibly edited")
    with open_output_directory(tmp_path, "predict", resume=True) as output:
        output.adopt_files("ab")
        output.prepare_files(["a"])
        write_text(tmp_path / "a", "1")
    write_run(tmp_path, {"c": "2"}, overwrite=True)
    assert read_visible_files(tmp_path) == {"c": "2"}
    backups = sorted((path.name, path.read_text()) for path in (tmp_path / BACKUP_DIRECTORY).glob("*/*"))
    assert backups == [("a", "possibly edited"), ("b", "possibly edited")]
    assert BACKUP_DIRECTORY in caplog.text


def test_manifest_cannot_name_a_file_outside_the_directory(tmp_path):
    write_run(tmp_path / "output", {"a": "1"})
    (tmp_path / "a").write_text("1")
    (shard,) = (tmp_path / "output" / MANIFEST_DIRECTORY).iterdir()
    shard.write_text(shard.read_text().replace('"a"', '"../a"') + "\n" + "[" * 100_000)
    write_run(tmp_path / "output", {}, overwrite=True)
    assert (tmp_path / "a").exists()
