"""The items that one edit changes, collected before they are written as one change."""

from typing import Any

from endolens.core.errors import UsageError
from endolens.workspace.annotations import CONSENSUS, Items
from endolens.workspace.frame_ranges import merge_ranges, subtract_range
from endolens.workspace.review import Review


class EditDraft:
    """The pending `items` on top of `review`. `track` is the track that the edit created or drew on."""

    def __init__(self, review: Review, view: str) -> None:
        self.review, self.view, self.items = review, view, Items()
        self.track: int | None = None
        self._last_number = 0

    def get_track_value(self, number: int) -> dict[str, Any]:
        """Return the `track` item of `number`, with the pending changes."""
        key = "track", str(number)
        return dict(self.items.get(key, self.review.items.get(key)) or {})

    def update_track(self, number: int, **fields: object) -> None:
        """Set `fields` of a track's item."""
        self.items["track", str(number)] = self.get_track_value(number) | fields

    def create_track(self, **fields: object) -> int:
        """Add a track item, and return its number, which no view of the source has ever used."""
        sql = "SELECT coalesce(max(CAST(key AS INTEGER)), 0) FROM annotations WHERE source_id = ? AND kind = 'track'"
        ((last_stored,),) = self.review.workspace.execute(sql, self.review.source.id)
        self.track = self._last_number = max(self._last_number, last_stored, *self.review.predicted_tracks) + 1
        self.update_track(self.track, **fields)
        return self.track

    def mark_stretch(self, start_frame: int, end_frame: int, *, is_free: bool) -> None:
        """Mark or unmark an inclusive range. CONSENSUS stores only its changes, so the readers' later marks count."""
        targets = {"added": is_free, "cleared": not is_free} if self.view == CONSENSUS else {"": is_free}
        for name, is_included in targets.items():
            key = "target_free", name
            ranges = subtract_range((self.review.items | self.items).get(key) or [], start_frame, end_frame)
            self.items[key] = merge_ranges([*ranges, [start_frame, end_frame]]) if is_included else ranges

    def check_class_index(self, class_index: int) -> None:
        """Raise UsageError unless the workspace has this class."""
        if class_index >= (class_count := len(self.review.workspace.class_names)):
            raise UsageError(f"class_index must be below {class_count}, got {class_index}.")
