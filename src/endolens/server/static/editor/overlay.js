// Keeps the stage in step with the session: the frame's images and regions, proposals, and shapes that are not saved yet.
import { formatColor, formatRegionLabel } from "../common/classes.js";
import { $, showText } from "../common/dom.js";
import { Konva } from "../stage/konva.js";
import { describeProblem } from "../stage/view_controls.js";
import { createShapeNode, ERASER_COLOR } from "./tools.js";

const NEUTRAL_COLOR = "#ffffff",
  READER_COLORS = ["#ffd23f", "#7db8ff", "#e9a3ff", "#b4f25e"];
const DECISION_SYMBOLS = { confirmed: " ✓", rejected: " ✗" };

const computeUnion = (a, b) => a.map((value, index) => (index < 2 ? Math.min : Math.max)(value, b[index]));

function styleRegion(region, { study: { classes }, trackId }) {
  const { track, decision, class_index } = region,
    isSelected = track !== null && track === trackId;
  const label = track !== null && formatRegionLabel(`#${track}${DECISION_SYMBOLS[decision] ?? ""}`, region, classes);
  if (track === null || decision === "rejected")
    return { ...region, label, color: NEUTRAL_COLOR, style: decision ? "dotted" : "faint" };
  return { ...region, label, color: formatColor(classes[class_index]), style: isSelected ? "selected" : "solid" };
}

function listRegions(session, proposals) {
  const {
    frame,
    study: { classes, readers },
  } = session;
  const proposedRegions = proposals
    .getRegions()
    .map((region) => ({
      ...region,
      label: "Proposal",
      color: formatColor(classes[region.class_index]),
      style: "dashed",
    }));
  const readerRegions = frame.readerRegions
    .filter(({ decision }) => decision !== "rejected")
    .map((region) => ({
      ...region,
      label: region.reader,
      color: READER_COLORS[readers.indexOf(region.reader) % READER_COLORS.length],
      style: "dashed",
    }));
  const isReplaced = ({ track }) => proposedRegions.some((region) => region.track === track);
  return [
    ...frame.regions.filter((region) => !isReplaced(region)).map((region) => styleRegion(region, session)),
    ...proposedRegions,
    ...readerRegions,
  ];
}

export function bindOverlay(session, edits, proposals, stage) {
  const pendingGroup = new Konva.Group();
  // The box of every field of view seen in this source. It only grows, so the image is steady during playback.
  let fitBox = null,
    fittedSourceId = null;
  stage.draftGroup.add(pendingGroup);
  stage.addEventListener("viewchange", () => {
    session.needsRestored = stage.view !== "original";
    session.reloadSource();
  });
  session.subscribe(() => {
    const {
      source,
      frame,
      images,
      study: { classes },
    } = session;
    if (source?.id !== fittedSourceId) {
      [fittedSourceId, fitBox] = [source?.id, null];
      stage.resetZoom();
    }
    if (frame && !frame.is_blanked) fitBox = computeUnion(fitBox ?? frame.field, frame.field);
    stage.showFrame(
      frame && { ...source, fitBox: fitBox ?? frame.field },
      images,
      frame ? listRegions(session, proposals) : [],
    );
    showText($("quality"), describeProblem(frame?.is_blanked ? "out-of-body" : frame?.problem));
    const drawings = edits.listPendingBodies().filter((body) => body.action === "draw" && body.frame === frame?.frame);
    pendingGroup
      .destroyChildren()
      .add(
        ...drawings.map(({ shape, mode, class_index }) =>
          createShapeNode(shape, mode === "erase" ? ERASER_COLOR : formatColor(classes[class_index])),
        ),
      );
  });
}
