"""Whether the inputs of a resumed batch are the ones that its journal recorded."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from endolens.core.errors import UsageError
from endolens.core.files import compute_fingerprint
from endolens.workflows.predict.jobs import InputJob
from endolens.workflows.predict.journal import Journal


def hash_location(path: Path) -> str:
    """Return a hash of the resolved `path`. The path itself is not stored, since it can identify a patient."""
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


def require_same_inputs(journal: Journal, jobs: Sequence[InputJob], locations: Mapping[str, str]) -> None:
    """Raise UsageError if resuming with `jobs` would drop the rows of a finished input, or replace them by another's.

    An input is the same if it has the same path, whatever its content, or the same source name and content.
    """
    assert journal.plan is not None
    jobs_by_source, current_locations = {job.source: job for job in jobs}, set(locations.values())
    # Version 1 recorded no paths. If any input has its recorded size, the others are taken to have been modified.
    same_size_sources = {
        job.source
        for job in jobs
        if (finished := journal.finished.get(job.source)) and not finished.fingerprint
        if finished.file_signature[:1] == job.read_file_signature()[:1]
    }
    for source, finished in sorted(journal.finished.items()):
        if journal.plan.locations.get(source) in current_locations:
            continue
        if (job := jobs_by_source.get(source)) is None:
            raise UsageError(
                f"The run in {journal.path.parent} had inputs that are not given now, such as {source}. "
                "Give them all again."
            )
        if finished.fingerprint:
            is_same_input = finished.fingerprint == compute_fingerprint(job.path)
        else:
            is_same_input = source in same_size_sources or (journal.plan.is_version_1 and bool(same_size_sources))
        if not is_same_input:
            raise UsageError(
                f"The run in {journal.path.parent} has results for a different file named {source}, which those of "
                f"{job.path} would replace. Give the earlier inputs too, or choose another output directory."
            )
