// The commands on a whole frame: accept its outlines, delete one, reset them, and mark frames as target-free.
import { $ } from "../common/dom.js";

function describeFrame({ is_disputed, is_target_free, is_outlined, is_reviewed }) {
  if (is_disputed) return "Readers differ";
  if (is_target_free) return "Target-free";
  return is_outlined || is_reviewed ? "Reviewed" : "Not reviewed";
}

function changesOutlines(body, frameIndex) {
  if (body.action === "set_target_free") return body.start_frame <= frameIndex && frameIndex <= body.end_frame;
  if (body.action === "add_outlines") return body.frames.some(({ frame }) => frame === frameIndex);
  return ["draw", "set_outlines"].includes(body.action) && body.frame === frameIndex;
}

export function bindFrameActions(session, edits, proposals) {
  let stretchStart = null;

  const setOutlines = (regions) => edits.submit({ action: "set_outlines", frame: session.frame.frame, regions });
  const setTargetFree = (frames, is_free) =>
    edits.submit({
      action: "set_target_free",
      start_frame: Math.min(...frames),
      end_frame: Math.max(...frames),
      is_free,
    });
  const listKeptRegions = () =>
    session.frame.regions.filter((region) => edits.getExpectedValue(region, "decision") !== "rejected");
  // While this is true, the regions on the page are outdated, and must not be sent back.
  const hasPendingOutlines = () => edits.listPendingBodies().some((body) => changesOutlines(body, session.frame.frame));

  $("accept-frame").onclick = () => {
    proposals.acceptShown();
    if (!hasPendingOutlines() && !session.frame.is_target_free) setOutlines(listKeptRegions());
    $(!$("queue-panel").hidden ? "next-uncertain" : session.isVideo ? "next-frame" : "next-file").click();
  };
  $("delete-outline").onclick = () => setOutlines(listKeptRegions().filter(({ track }) => track !== session.trackId));
  $("reset-outlines").onclick = () => setOutlines(null);
  $("target-free").onclick = () => setTargetFree([session.frame.frame], !session.frame.is_target_free);
  $("stretch").onclick = () => {
    const {
      frame: { frame },
      source: { id },
    } = session;
    if (stretchStart) setTargetFree([stretchStart.frame, frame], true);
    stretchStart = stretchStart ? null : { frame, sourceId: id };
    session.notify();
  };
  $("cancel-stretch").onclick = () => {
    stretchStart = null;
    session.notify();
  };

  session.subscribe(() => {
    const { source, frame, isEditable, canOutline, isVideo, trackId } = session;
    if (stretchStart?.sourceId !== source?.id) stretchStart = null;
    $("frame-state").textContent = frame ? describeFrame(frame) : "";
    $("frame-state").classList.toggle("done", Boolean(frame?.is_reviewed));
    $("accept-frame").disabled = !canOutline;
    $("target-free").disabled = !isEditable;
    $("target-free").ariaPressed = String(Boolean(frame?.is_target_free));
    $("delete-outline").disabled =
      !canOutline ||
      hasPendingOutlines() ||
      trackId === null ||
      !listKeptRegions().some(({ track }) => track === trackId);
    $("reset-outlines").disabled = !canOutline || !frame.is_outlined;
    $("video-actions").hidden = !isVideo;
    $("stretch").disabled = !isEditable || !isVideo;
    $("stretch").ariaPressed = String(Boolean(stretchStart));
    $("stretch").querySelector("span").textContent = stretchStart ? "Free to here" : "Free from here";
    $("open-stretch").hidden = $("cancel-stretch").disabled = !stretchStart;
    $("open-stretch-text").textContent =
      `A target-free stretch starts at frame ${stretchStart?.frame}. Go to its other end, and press Free to here.`;
  });
}
