// The tool bar. A finished shape becomes a `draw` edit, which the server rasterises.
import { formatColor } from "../common/classes.js";
import { $, showText } from "../common/dom.js";
import { isAnalysing } from "../review/session.js";
import { bindGestures } from "../stage/gestures.js";
import { containsPoint } from "../stage/region_shapes.js";
import { BoxTool, BrushTool, ERASER_COLOR, PolygonTool } from "./tools.js";

const TRACK_MARGIN_S = 2;
const HINTS = {
  select: "Click an outline to select it. Scroll or pinch to zoom.",
  box: "Drag a box around a lesion, and the model outlines it.",
  brush: "Paint from an outline to extend it, or elsewhere to add one.",
  eraser: "Paint over what to remove from an outline.",
  polygon: "Click to add a vertex, drag to move one, and click the first to close.",
};

function overlapsBox({ points, radius = 0 }, [x0, y0, x1, y1]) {
  const overlapsRange = (axis, start, stop) =>
    points.some((point) => point[axis] + radius >= start) && points.some((point) => point[axis] - radius < stop);
  return overlapsRange(0, x0, x1) && overlapsRange(1, y0, y1);
}

// The selected track, if `shape` is meant for it: a stroke near its outline, or any shape on free tissue in a frame
// near the track where it has no outline. Otherwise null, for which the server picks the track by overlap or adds one.
function findTargetTrack({ frame, track: selected, source }, shape, classIndex) {
  if (!selected || selected.decision === "rejected" || selected.class_index !== classIndex) return null;
  const regions = frame.regions.filter(({ track, class_index }) => track !== null && class_index === classIndex);
  const ownRegions = regions.filter(({ track }) => track === selected.track),
    isTouched = ({ box }) => overlapsBox(shape, box);
  const frameGap = Math.max(selected.start_frame - frame.frame, frame.frame - selected.end_frame);
  const isMeant = ownRegions.length
    ? shape.kind === "stroke" && ownRegions.some(isTouched)
    : frameGap <= TRACK_MARGIN_S * source.frame_rate && !regions.some(isTouched);
  return isMeant ? selected.track : null;
}

// Makes `name` the active tool.
export const selectTool = (name) => $("tools").querySelector(`[value=${name}]`).click();

export function bindEditor(session, edits, proposals, stage) {
  const toolButtons = $("tools").querySelectorAll("[value]"),
    { classes } = session.study;
  const getClassIndex = () => $("draw-class").selectedIndex;
  let toolName = "select",
    frameKey = null,
    selectionKey = null;

  function submitShape(shape) {
    const mode = toolName === "eraser" ? "erase" : "add",
      class_index = getClassIndex(),
      { frame } = session.frame;
    const track = findTargetTrack(session, shape, class_index);
    const onSaved = (response) =>
      response.track && session.frame?.frame === frame && session.selectTrack(response.track);
    proposals.acceptShown();
    edits.submit({ action: "draw", frame, track, class_index, mode, shape }, { onSaved });
  }

  const options = {
    onShape: submitShape,
    onChange: showOptions,
    getColor: () => formatColor(classes[getClassIndex()]),
    getRadius: () => $("brush-size").valueAsNumber,
  };
  const tools = {
    box: new BoxTool(stage, options),
    brush: new BrushTool(stage, options),
    eraser: new BrushTool(stage, { ...options, getColor: () => ERASER_COLOR }),
    polygon: new PolygonTool(stage, options),
  };
  const getTool = () => (session.canOutline && !session.isPlaying && tools[toolName]) || null;

  function showOptions() {
    const { polygon } = tools;
    $("viewport").dataset.tool = getTool() ? toolName : "select";
    for (const button of toolButtons) {
      button.ariaPressed = String(button.value === toolName);
      button.disabled = button.value !== "select" && !session.canOutline;
    }
    showText(
      $("tool-hint"),
      session.frame && isAnalysing(session.source) ? "Editing starts when the analysis ends." : HINTS[toolName],
    );
    $("brush-options").hidden = !["brush", "eraser"].includes(toolName);
    $("polygon-options").hidden = toolName !== "polygon";
    $("close-polygon").disabled = !polygon.isComplete;
    $("remove-vertex").disabled = !polygon.shape;
    $("cancel-shape").disabled = !tools[toolName]?.shape;
    for (const direction of ["undo", "redo"]) $(direction).disabled = !edits.canRevert(direction);
  }

  // Selects the smallest region at `point`, so that one inside another can be reached.
  function selectRegion(point) {
    const regions = session.frame.regions.filter((region) => region.track !== null && containsPoint(region, point));
    session.selectTrack(regions.sort((a, b) => a.area_fraction - b.area_fraction)[0]?.track ?? null);
  }

  for (const button of toolButtons) {
    button.onclick = () => {
      tools[toolName]?.reset();
      toolName = button.value;
      showOptions();
    };
  }
  $("draw-class").append(...classes.map(({ name }) => new Option(name)));
  $("draw-class").hidden = classes.length === 1;
  $("smaller-brush").onclick = () => $("brush-size").stepDown();
  $("larger-brush").onclick = () => $("brush-size").stepUp();
  $("close-polygon").onclick = () => tools.polygon.finish();
  $("remove-vertex").onclick = () => tools.polygon.removeVertex();
  $("cancel-shape").onclick = () => tools[toolName].reset();
  for (const direction of ["undo", "redo"]) $(direction).onclick = () => edits.revert(direction);
  bindGestures(stage, { getTool, onClick: selectRegion });

  session.subscribe(() => {
    const { source, frame, track, parameters } = session;
    const newFrameKey = [source?.id, frame?.frame, parameters.view].join(),
      newSelectionKey = [source?.id, track?.track, track?.class_index].join();
    if (newFrameKey !== frameKey) tools[toolName]?.reset(); // an unfinished shape belongs to the frame on which it began
    if (newSelectionKey !== selectionKey && track) $("draw-class").selectedIndex = track.class_index;
    [frameKey, selectionKey] = [newFrameKey, newSelectionKey];
    showOptions();
  });
}
