"""Nesting just below the parser's limit must fail as cleanly as nesting above it."""

import re
import sys
from contextlib import suppress

import pytest
from PIL import Image

from endolens.core.errors import EndolensError
from endolens.datasets.checks import check_datasets
from endolens.datasets.folder import open_datasets
from endolens.evaluation.storage import read_evaluation
from endolens.evaluation.video.ground_truth import open_ground_truth

COCO = """{"images": [{"id": 1, "file_name": "a.png", "width": WIDTH}], "categories": [{"id": 1, "name": NAME}],
"annotations": [{"id": ID, "image_id": IMAGE, "category_id": 1, "segmentation": {"size": SIZE}}]}"""
DOCUMENTS = [
    *(
        (COCO.replace(key, "NESTED"), lambda path: check_datasets(open_datasets([path])))
        for key in ("WIDTH", "NAME", "ID", "IMAGE", "SIZE")
    ),
    (
        '{"width": 8, "height": 8, "frames": [[{"bbox": [0, 0, 2, 2], "id": NESTED}]]}',
        lambda path: open_ground_truth(path, path),
    ),
    ('{"format_version": 1, "protocol": "standard", "source": NESTED}', lambda path: read_evaluation(path.parent)),
]


@pytest.mark.parametrize(("template", "read"), DOCUMENTS, ids=range(len(DOCUMENTS)))
def test_nested_json_raises_endolens_error(tmp_path, template, read):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    path, template = tmp_path / "summary.json", re.sub("WIDTH|NAME|ID|IMAGE|SIZE", "1", template)
    for depth in range(sys.getrecursionlimit() - 100, sys.getrecursionlimit()):
        path.write_text(template.replace("NESTED", "[" * depth + "]" * depth))
        with suppress(EndolensError):
            read(path)
    path.write_text(template.replace("NESTED", "[" * 10**6 + "]" * 10**6))
    with pytest.raises(EndolensError, match=r"summary\.json"):
        read(path)
