"""A compressed table in memory. An hour of video has 100,000 rows, which take 20 times the space as tuples."""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Generic, Self, TypeVar, get_args

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

BLOCK_ROW_COUNT = 1000

Row = TypeVar("Row", bound=tuple[Any, ...])


class PackedRows(Generic[Row]):
    """An immutable sequence of named tuples of JSON values, for iteration and `len`.

    As a pydantic field, `PackedRows[RowType]` also accepts a list of rows.
    """

    def __init__(self, row_type: type[Row], row_count: int = 0, blocks: tuple[str, ...] = ()) -> None:
        """Each of `blocks` is a JSON array of rows, compressed by zlib and encoded as base64."""
        self.row_type, self.row_count, self.blocks = row_type, row_count, blocks

    @classmethod
    def pack_rows(cls, row_type: type[Row], rows: Iterable[Row]) -> Self:
        """Return `rows` compressed. At most BLOCK_ROW_COUNT of them are in memory at a time."""
        iterator, row_count, blocks = iter(rows), 0, []
        while block := list(islice(iterator, BLOCK_ROW_COUNT)):
            row_count += len(block)
            blocks.append(base64.b64encode(zlib.compress(json.dumps(block, separators=(",", ":")).encode())).decode())
        return cls(row_type, row_count, tuple(blocks))

    def __iter__(self) -> Iterator[Row]:
        return (self.row_type(*row) for block in self.blocks for row in json.loads(_decompress_block(block)))

    def __len__(self) -> int:
        return self.row_count

    def __add__(self, other: Self) -> Self:
        return type(self)(self.row_type, self.row_count + other.row_count, self.blocks + other.blocks)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, PackedRows)
            and len(self) == len(other)
            and all(row == other_row for row, other_row in zip(self, other, strict=True))
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        (row_type,) = get_args(source)

        def validate_rows(value: Any, validate_list: core_schema.ValidatorFunctionWrapHandler) -> object:
            if isinstance(value, cls):
                return value
            if not isinstance(value, dict):
                return cls.pack_rows(row_type, validate_list(value))
            for block in value["blocks"]:
                _decompress_block(block)  # verifies its checksum
            return cls(row_type, value["row_count"], tuple(value["blocks"]))

        return core_schema.no_info_wrap_validator_function(
            validate_rows,
            core_schema.list_schema(handler.generate_schema(row_type)),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda rows: {"row_count": rows.row_count, "blocks": rows.blocks}
            ),
        )


def _decompress_block(block: str) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(block))
    except zlib.error as error:
        raise ValueError(f"a block of rows is corrupt ({error})") from error
