import json
import tracemalloc

import pytest

from endolens.results.packed_rows import PackedRows
from endolens.results.records import FindingRecord, InputResult


def generate_rows(row_count):
    return (FindingRecord(i, i / 25, None, i % 977 / 1000, i % 89, 2, 3, 4, 0.1, 'é,"\n') for i in range(row_count))


def test_rows_survive_json_and_take_little_memory():
    tracemalloc.start()
    rows = PackedRows.pack_rows(FindingRecord, generate_rows(20_500))
    byte_count, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert byte_count < 50 * len(rows)
    stored = json.dumps(InputResult(source="a", kind="video", findings=rows).model_dump())
    assert list(InputResult.model_validate_json(stored).findings) == list(generate_rows(20_500))


def test_corrupt_block_is_rejected_at_load():
    data = InputResult(source="a", kind="video", findings=list(generate_rows(3))).model_dump()
    data["findings"]["blocks"] = [data["findings"]["blocks"][0][:-8]]
    with pytest.raises(ValueError, match="corrupt"):
        InputResult.model_validate(data)
