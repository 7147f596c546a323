"""The base class of settings and records, and the conversion of pydantic's errors to messages for users."""

import os
from collections.abc import Sequence
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from endolens.core.errors import FileError, UsageError, make_unknown_name_error

ModelType = TypeVar("ModelType", bound=BaseModel)


class FrozenModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), defer_build=True)


def validate_model(model: type[ModelType], data: object, path: str | os.PathLike[str] | None = None) -> ModelType:
    """Return `data` as an instance of `model`.

    Raises:
        FileError: If `data` is invalid and was read from the file `path`.
        UsageError: If `data` is invalid and `path` is None.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        message = format_validation_error(error, model)
        raise (UsageError(message) if path is None else FileError(path, message)) from None


def format_validation_error(error: ValidationError, model: type[BaseModel]) -> str:
    """Return one sentence per invalid key, with its dotted path and value, or the nearest valid key of `model`."""
    sentences = []
    for detail in error.errors():
        location = [str(part) for part in detail["loc"]]
        key, message = ".".join(location), detail["msg"].removeprefix("Value error, ").rstrip(".")
        if detail["type"] == "extra_forbidden":
            valid_keys = [".".join([*location[:-1], name]) for name in _list_keys(model, location[:-1])]
            sentences.append(str(make_unknown_name_error("key", key, valid_keys)))
        else:
            suffix = "" if detail["type"] in ("missing", "value_error") else f", got {detail['input']!r:.80}"
            sentences.append(f"{key}: {message}{suffix}.".removeprefix(": "))
    return " ".join(sentences)


def _list_keys(annotation: Any, location: Sequence[str]) -> list[str]:
    """Return the field names of the model at `location` below `annotation`, through containers and unions."""
    if (fields := getattr(annotation, "model_fields", None)) is None:
        return [key for argument in get_args(annotation) for key in _list_keys(argument, location)]
    if not location:
        return list(fields)
    return _list_keys(fields[location[0]].annotation if location[0] in fields else annotation, location[1:])
