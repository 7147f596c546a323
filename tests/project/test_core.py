import logging

import pytest
from pydantic import Field

from endolens.core import progress
from endolens.core.errors import FileError, UsageError
from endolens.core.exports import create_lazy_getattr
from endolens.core.logging import configure_logging
from endolens.core.migrations import migrate
from endolens.core.validation import FrozenModel, validate_model


class Stage(FrozenModel):
    width: int = Field(8, gt=0)


class Settings(FrozenModel):
    name: str = ""
    stages: tuple[Stage, ...] | None = None


def test_validation_error_names_the_key_and_the_value_or_the_nearest_key():
    with pytest.raises(UsageError, match=r"^stages\.1\.width: .* greater than 0, got -1\.$"):
        validate_model(Settings, {"stages": [{}, {"width": -1}]})
    with pytest.raises(FileError, match=r"^a\.json: Unknown key 'stages\.0\.widht'\. Did you mean 'stages\.0\.width'"):
        validate_model(Settings, {"stages": [{"widht": 1}]}, "a.json")


MIGRATIONS = {1: lambda data: {"count": data["n"]}, 2: lambda data: {"count": 2 * data["count"]}}


def test_migrations_run_in_order_from_the_stored_version():
    assert migrate({"format_version": 1, "n": 3}, 3, MIGRATIONS, "a") == {"count": 6}
    assert migrate({"format_version": 3, "count": 3}, 3, MIGRATIONS, "a") == {"count": 3}


@pytest.mark.parametrize(
    ("data", "message"),
    [({"format_version": 4}, "upgrade endolens"), ([], "damaged")]
    + [({"format_version": version}, "damaged") for version in (0, 1, "3", None)],
)
def test_migrate_rejects_newer_and_damaged_files(data, message):
    with pytest.raises(FileError, match=message):
        migrate(data, 3, MIGRATIONS, "a")


def test_lazy_getattr_imports_only_listed_names():
    get_attribute = create_lazy_getattr("endolens.core", {"migrate": "migrations"})
    assert get_attribute("migrate") is migrate
    with pytest.raises(AttributeError, match="no attribute 'Migration'"):
        get_attribute("Migration")


def test_each_message_is_logged_once_to_standard_error(capsys):
    configure_logging()
    configure_logging()
    logging.getLogger("endolens.example").info("Connected.")
    assert capsys.readouterr() == ("", "Connected.\n")


@pytest.mark.parametrize(
    ("total", "options", "expected"),
    [
        (100, [{}, {}], "20/100 frames, 5.0 frames/s, 00:16 left"),
        (None, [{}, {}], "20 frames, 5.0 frames/s"),
        (None, [{"fraction": 0.5}, {"fraction": 0.75, "detail": "step 2"}], "75%, step 2, 5.0 frames/s, 00:02 left"),
    ],
)
def test_progress_reports_the_rate_and_the_time_left(total, options, expected, monkeypatch, capsys):
    configure_logging()
    clock = [0]
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", -1)
    monkeypatch.setattr("rich.console.monotonic", lambda: clock[0])
    with progress.track_progress("[a].mp4", total) as advance:
        for each in options:
            clock[0] += 2
            advance(10, **each)
    assert capsys.readouterr().err.splitlines()[-1] == f"[a].mp4: {expected}"
