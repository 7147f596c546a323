// The list of the open file's tracks. In a still, each finding is a track.
import { createTag } from "../common/classes.js";
import { $, createElement, createIcon, showText } from "../common/dom.js";
import { formatClock, formatConfidence, formatCount, formatPercent } from "../common/format.js";
import { createCard, createThumbnail, ROW_HEIGHT } from "./rows.js";
import { VirtualList } from "./virtual_list.js";

const DECISION_LABELS = { confirmed: "Confirmed", rejected: "Rejected" };
const STATE_ICONS = { Confirmed: "check", Rejected: "x", Disputed: "users", "Not saved yet": "rotate-cw" };

// Selects `track`, and goes to its best frame.
export function showTrack(session, { track, best_frame }) {
  session.trackId = track;
  session.showFrame(best_frame);
  session.notify();
}

// The track after (1) or before (-1) the selected one or, without a selection, the frame that is shown.
function findAdjacentTrack({ source, track, target }, step) {
  const tracks = step > 0 ? source.tracks : source.tracks.toReversed();
  return track
    ? tracks[tracks.indexOf(track) + 1]
    : tracks.find(({ best_frame }) => step * (best_frame - target.frameIndex) >= 0);
}

// `onPick` gets the track that was clicked or stepped to.
export function bindTracks(session, edits, onPick) {
  const { classes } = session.study;

  function createRow(track) {
    const { sourceId, isVideo, class_index, decision, is_disputed, isPending, confidence, note } = track;
    const state = isPending ? "Not saved yet" : is_disputed ? "Disputed" : DECISION_LABELS[decision];
    const details = [
      classes.length > 1 && classes[class_index].name,
      confidence === null ? "Added" : formatConfidence(confidence),
    ];
    const extent = isVideo
      ? `${formatClock(track.start_s, 1)}–${formatClock(track.end_s, 1)}`
      : `${formatPercent(track.area_fraction)} of view`;
    const card = createCard(
      () => onPick(track),
      isVideo && createThumbnail(sourceId, track.best_frame),
      createElement("b", {}, createTag(`#${track.track}`, classes[class_index]), extent),
      createElement("small", { title: note }, [...details, note].filter(Boolean).join(" · ")),
    );
    if (state) {
      card.append(
        createElement(
          "i",
          { className: `decision ${STATE_ICONS[state]}`, role: "img", ariaLabel: state, title: state },
          createIcon(STATE_ICONS[state]),
        ),
      );
    }
    return [card];
  }

  const list = new VirtualList($("tracks"), {
    rowHeight: ROW_HEIGHT,
    createRow,
    isCurrent: ({ track }) => track === session.trackId,
  });
  const STEPS = { "previous-track": -1, "next-track": 1 };
  for (const [id, step] of Object.entries(STEPS)) $(id).onclick = () => onPick(findAdjacentTrack(session, step));

  session.subscribe(() => {
    const { source, isVideo } = session;
    const pendingTracks = edits
      .listPendingBodies()
      .filter((body) => "decision" in body)
      .map(({ track }) => track);
    const items = source?.tracks ?? [];
    list.setItems(
      items.map((track) => ({
        ...track,
        sourceId: source.id,
        isVideo,
        isPending: pendingTracks.includes(track.track),
      })),
    );
    const undecidedCount = items.filter(({ decision }) => !decision).length;
    const summary = undecidedCount
      ? `${undecidedCount} of ${items.length} to decide`
      : formatCount(items.length, "finding");
    const isKnown = items.length > 0 || (session.frame && source.is_editable); // "No findings" would mislead before that
    showText($("tracks-summary"), isKnown ? summary : " ");
    for (const [id, step] of Object.entries(STEPS)) $(id).disabled = !source || !findAdjacentTrack(session, step);
  });
}
