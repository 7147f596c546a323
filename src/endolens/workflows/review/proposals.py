"""Proposed outlines for the frames around one that a reader has outlined."""

from collections import defaultdict
from collections.abc import Sequence

from endolens.core.arrays import Box
from endolens.inference.video.propagation import propagate_outline
from endolens.workflows.review.study import Study
from endolens.workspace.regions import ReviewedRegion, create_region, paint_regions
from endolens.workspace.review import Review

MAX_PROPAGATED_FRAME_COUNT = 25


def propagate_regions(
    study: Study, review: Review, frame: int, regions: Sequence[ReviewedRegion], frame_count: int
) -> list[tuple[int, list[ReviewedRegion]]]:
    """Return the index and the proposed regions of up to `frame_count` frames on each side of `frame`, in order.

    A direction ends at a cut, at a blanked frame, and where the reader has already outlined the region's track.
    """
    source, proposals = review.source, defaultdict(list)
    indices = range(max(0, frame - frame_count), min(source.frame_count, frame + frame_count + 1))
    buffers = {index: study.images.read_buffer(source, index) for index in indices}
    for region in regions:
        mask = paint_regions([region], Box.from_size(source.width, source.height))
        for direction in (range(frame, indices.start - 1, -1), range(frame, indices.stop)):
            masks = propagate_outline(study.predictor, map(buffers.__getitem__, direction), mask, region.class_index)
            for index in direction[1:]:
                prediction = review.predictions.get_frame(index)
                is_outlined = any(each["track"] == region.track for each in review.outlines.get(index, ()))
                if prediction.is_blanked or is_outlined or (proposed_mask := next(masks, None)) is None:
                    break
                fields = {"class_index": region.class_index, "track": region.track, "is_drawn": True}
                if proposal := create_region(proposed_mask, (0, 0), prediction.field, **fields):
                    proposals[index].append(proposal)
    return sorted(proposals.items())
