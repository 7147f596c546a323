"""The file in which a degraded dataset records each frame's effects."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import PlainValidator, StrictInt

from endolens.core.errors import FileError
from endolens.core.files import write_text
from endolens.core.migrations import migrate
from endolens.core.validation import FrozenModel, validate_model
from endolens.datasets.degraded_set import MANIFEST_FILENAME
from endolens.degradation.parameters import Degradation

FORMAT_VERSION = 1
Scalar = bool | int | float | str | None


class DegradationManifest(FrozenModel):
    """The content of `degradation.json`."""

    size: StrictInt | None
    settings: dict[str, Scalar | list[Scalar]]
    """How the parameters were sampled. A replay does not need them."""
    frames: dict[str, Annotated[Degradation, PlainValidator(Degradation.from_record)]]

    def write_file(self, directory: Path) -> None:
        """Write the file in `directory`."""
        frames = {name: degradation.to_record() for name, degradation in self.frames.items()}
        content = {"format": FORMAT_VERSION, "size": self.size, "settings": self.settings, "frames": frames}
        write_text(directory / MANIFEST_FILENAME, json.dumps(content, indent=1) + "\n")

    @classmethod
    def read_file(cls, path: Path) -> Self:
        """Read the file at `path`, or in the directory `path`. Raises FileError."""
        path = path / MANIFEST_FILENAME if path.is_dir() else path
        try:
            content = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise FileError(path, f"not a {MANIFEST_FILENAME} from `endolens degrade` ({error})") from error
        content["format_version"] = content.pop("format", None)
        return validate_model(cls, migrate(content, FORMAT_VERSION, {}, path), path)
