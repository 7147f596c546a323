"""Findings and results, their stored records, and the tables, overlays and redacted images made from them."""

from endolens.results.findings import Finding, find_class_regions, find_regions
from endolens.results.mask_file import encode_mask
from endolens.results.overlay import get_class_color
from endolens.results.quality import Quality
from endolens.results.result import Result
from endolens.results.scene import Scene

__all__ = [
    "Finding",
    "Quality",
    "Result",
    "Scene",
    "encode_mask",
    "find_class_regions",
    "find_regions",
    "get_class_color",
]
