// The commands on the selected track: decide, annotate, merge and split. Also the addition of a missed lesion.
import { $ } from "../common/dom.js";
import { selectTool } from "../editor/editor.js";
import { bindTracks, showTrack } from "./tracks.js";

export function bindTrackActions(session, edits) {
  const { classes } = session.study;
  let mergingTrack = null;
  const setTrack = (fields, options) =>
    edits.submit({ action: "set_track", track: session.trackId, ...fields }, options);
  const selectNewTrack = ({ track }) => session.selectTrack(track);

  // Goes on to the next undecided track.
  function decide(decision) {
    const {
        track,
        source: { tracks },
      } = session,
      index = tracks.indexOf(track);
    setTrack({ decision });
    const next = [...tracks.slice(index + 1), ...tracks.slice(0, index)].find(
      (other) => !edits.getExpectedValue(other, "decision"),
    );
    if (decision && next) showTrack(session, next);
  }

  function setMerging(isMerging) {
    mergingTrack = isMerging ? { sourceId: session.source.id, track: session.trackId } : null;
    session.notify();
  }

  bindTracks(session, edits, (picked) => {
    if (!mergingTrack) return showTrack(session, picked);
    if (picked.track !== mergingTrack.track)
      edits.submit({ action: "merge_tracks", tracks: [mergingTrack.track, picked.track] });
    return setMerging(false);
  });
  // A click on the decision that a track has clears it. A key, whose `clickCount` is 0, does not.
  for (const button of [$("confirm"), $("reject")]) {
    button.onclick = ({ detail: clickCount }) => {
      if (clickCount > 1) return; // a double click must not also decide the next track
      decide(clickCount && button.ariaPressed === "true" ? null : button.value);
    };
  }
  $("clear-decision").onclick = () => decide(null);
  $("deselect").onclick = () => (mergingTrack ? setMerging(false) : session.selectTrack(null));
  $("merge").onclick = () => setMerging(!mergingTrack);
  $("split").onclick = () =>
    edits.submit(
      { action: "split_track", track: session.trackId, frame: session.frame.frame },
      { onSaved: selectNewTrack },
    );
  $("note").oninput = () => setTrack({ note: $("note").value }, { debounce: true });
  $("note").onblur = () => edits.flush();
  $("note").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    $("note").blur();
  };
  $("track-class").append(...classes.map(({ name }) => new Option(name)));
  $("track-class").hidden = classes.length === 1;
  $("track-class").onchange = () => setTrack({ class_index: $("track-class").selectedIndex });
  $("next-class").onclick = () => setTrack({ class_index: ($("track-class").selectedIndex + 1) % classes.length });
  // In a still, the outline that is drawn next creates the finding.
  $("add-track").onclick = () => {
    const body = { action: "add_track", frame: session.frame.frame, class_index: $("draw-class").selectedIndex };
    if (session.isVideo) edits.submit(body, { onSaved: selectNewTrack });
    session.selectTrack(null);
    selectTool("box");
  };

  session.subscribe(() => {
    const { source, frame, track, isVideo, isEditable } = session,
      canEdit = isEditable && track !== null;
    if (mergingTrack?.sourceId !== source?.id || mergingTrack?.track !== track?.track) mergingTrack = null;
    $("track-title").textContent = mergingTrack
      ? `Pick the track to merge with #${track.track}`
      : track
        ? `Finding #${track.track}`
        : "No finding selected";
    for (const id of ["confirm", "reject", "clear-decision", "note"]) $(id).disabled = !canEdit;
    for (const button of [$("confirm"), $("reject")]) button.ariaPressed = String(track?.decision === button.value);
    $("add-track").disabled = !isEditable;
    $("deselect").disabled = !track;
    $("track-structure").hidden = !isVideo;
    $("merge").disabled = !canEdit || !isVideo || source.tracks.length < 2;
    $("merge").ariaPressed = String(Boolean(mergingTrack));
    $("split").disabled = !canEdit || frame.frame <= track.start_frame || frame.frame > track.end_frame;
    $("track-class").disabled = $("next-class").disabled = !canEdit || classes.length === 1;
    $("track-class").selectedIndex = track ? edits.getExpectedValue(track, "class_index") : -1;
    const note = track ? edits.getExpectedValue(track, "note") : "";
    if ($("note").value.trim() !== note.trim()) $("note").value = note;
  });
}
