"""The report of a batch: one offline HTML file, which renders its embedded data one page of entries at a time."""

import hashlib
import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from endolens.inference.predictor import Predictor
from endolens.media.sources import MediaKind
from endolens.reports.pages import write_page
from endolens.results.overlay import get_class_color
from endolens.results.records import InputResult, Thumbnail

MAX_THUMBNAILS = 600
"""At about 25 kB each, this keeps the file small enough to open quickly and to email."""
_VIDEO_FIELDS = {"frames", "duration_s", "procedure", "poor_stretches", "viewport"}


class _ThumbnailLimiter:
    """Keeps the thumbnails of the MAX_THUMBNAILS entries with the highest priority, the earliest on a tie."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[float, float], int, dict[str, Any]]] = []
        self._entry_count = 0

    def attach_thumbnail(
        self, entry: dict[str, Any], thumbnail: Thumbnail | None, priority: tuple[float, float]
    ) -> dict[str, Any]:
        entry["thumbnail"] = thumbnail and thumbnail.model_dump()
        self._entry_count += 1
        heapq.heappush(self._heap, (priority, -self._entry_count, entry))
        if len(self._heap) > MAX_THUMBNAILS:
            heapq.heappop(self._heap)[2]["thumbnail"] = None
        return entry


def write_report(path: Path, results: Iterable[InputResult], predictor: Predictor, settings: Mapping[str, Any]) -> None:
    """Write the HTML report of `results` to `path`, iterating once. `settings` has the fields of `BatchSettings`."""
    stills, videos = list[dict[str, Any]](), list[dict[str, Any]]()
    failures, blanked_frame_count = [], 0
    limiter, version_1_id = _ThumbnailLimiter(), hashlib.sha256()
    for result in results:
        version_1_id.update(_encode_as_version_1(result))
        if result.error or result.damage:
            failures.append((result.source, result.error or f"{result.damage}; what could be read was analysed"))
        if result.error:
            continue
        blanked_frame_count += result.blanked_frame_count
        links = {choice: quote(file_path, errors="replace") for choice, file_path in result.files.items()}
        entry: dict[str, Any] = {"source": result.source, "files": links}
        if result.kind is MediaKind.VIDEO:
            entry["tracks"] = [
                limiter.attach_thumbnail(
                    track.to_row() | {"intervals": track.intervals},
                    track.thumbnail,
                    (track.confidence, track.area_fraction),
                )
                for track in result.tracks
            ]
            videos.append(entry | result.model_dump(include=_VIDEO_FIELDS) | {"decision_keys": result.decision_keys})
        else:
            findings = [(each.confidence, each.area_fraction, each.class_name) for each in result.findings]
            entry |= {"findings": findings, "problem": result.problem}
            stills.append(limiter.attach_thumbnail(entry, result.thumbnail, max(findings, default=(0, 0))[:2]))
    stills.sort(key=lambda still: max(still["findings"], default=(0, 0))[:2], reverse=True)
    classes = [{"name": name, "color": get_class_color(index)} for index, name in enumerate(predictor.class_names)]
    data = {"stills": stills, "videos": videos, "run": version_1_id.hexdigest()[:16], "classes": classes}
    counts = {
        "max_thumbnails": MAX_THUMBNAILS,
        "blanked_frame_count": blanked_frame_count,
        "finding_counts": Counter(class_name for still in stills for _, _, class_name in still["findings"]),
        "track_counts": Counter(track["class"] for video in videos for track in video["tracks"]),
    }
    write_page(path, "predictions.html", data=data, failures=failures, predictor=predictor, settings=settings, **counts)


def _encode_as_version_1(result: InputResult) -> bytes:
    """Reports of version 0.1.0 stored their decisions in the browser under a hash of these bytes."""
    findings = islice(result.findings, 50)
    rows = [",".join("" if cell is None else str(cell) for cell in finding[:-1]) for finding in findings]
    return ascii((result.source, result.file_signature, rows, len(result.findings))).encode()
