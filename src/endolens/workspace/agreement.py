"""The agreement between each pair of readers, over a whole workspace."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

from endolens.core.validation import FrozenModel
from endolens.workspace.annotations import load_items
from endolens.workspace.consensus import Consensus, Difference, compute_frame_dice
from endolens.workspace.regions import Decision
from endolens.workspace.review import Review
from endolens.workspace.store import SourceRecord, Workspace


class PairAgreement(FrozenModel):
    """The agreement of two readers. A score is None if it is undefined."""

    readers: tuple[str, str]
    track_count: int
    """The number of predicted tracks that both have decided."""
    kappa: float | None
    frame_count: int
    """The number of frames that both have reviewed and at least one has outlined, unless both found them empty."""
    dice: float | None


def compute_kappa(pairs: Sequence[tuple[Decision, Decision]]) -> float | None:
    """Return Cohen's kappa of paired decisions, or None if chance alone explains perfect agreement."""
    first_counts, second_counts = (Counter(pair[index] for pair in pairs) for index in (0, 1))
    chance_count = sum(count * second_counts[decision] for decision, count in first_counts.items())
    if chance_count == len(pairs) ** 2:
        return None
    observed_count = len(pairs) * sum(first == second for first, second in pairs)
    return (observed_count - chance_count) / (len(pairs) ** 2 - chance_count)


def compute_agreement(workspace: Workspace) -> tuple[list[PairAgreement], list[tuple[SourceRecord, Difference]]]:
    """Return the agreement of each pair of readers who share a source, and all their differences."""
    decisions = defaultdict[tuple[str, str], list[tuple[Decision, Decision]]](list)
    scores, differences = defaultdict[tuple[str, str], list[float]](list), []
    for source in workspace.list_sources():
        consensus = Consensus(workspace, source, load_items(workspace, source.id))
        differences += [(source, difference) for difference in consensus.differences]
        for names in combinations(sorted(consensus.readers), 2):
            first, second = (consensus.readers[name] for name in names)
            pairs = zip(_list_decisions(first), _list_decisions(second), strict=True)
            decisions[names] += [(one, other) for one, other in pairs if one and other]
            for index in first.outlines.keys() | second.outlines.keys():
                frames = first.get_frame(index), second.get_frame(index)
                dice = compute_frame_dice(*frames, len(workspace.class_names))
                if dice is not None and all(frame.is_reviewed for frame in frames):
                    scores[names].append(dice)
    agreements = [
        PairAgreement(
            readers=names,
            track_count=len(pairs),
            kappa=compute_kappa(pairs),
            frame_count=len(scores[names]),
            dice=fmean(scores[names]) if scores[names] else None,
        )
        for names, pairs in decisions.items()
    ]
    return agreements, differences


def _list_decisions(review: Review) -> list[Decision | None]:
    """A predicted track that was merged or split has the decision of the track that holds its best frame."""
    owners = (review.find_owners(row.track, row.best_frame, row.best_frame) for row in review.predicted_tracks.values())
    return [tracks[0].decision if tracks else None for tracks in owners]
