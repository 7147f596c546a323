// Pointer input on the stage. Two fingers and the wheel zoom. One pointer goes to the active tool, or else pans.
import { $ } from "../common/dom.js";

const CLICK_DISTANCE = 6,
  WHEEL_ZOOM_PER_PIXEL = 0.002,
  WHEEL_LINE_HEIGHT = 30;

const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const computeMidpoint = (a, b) => [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
const subtractPoints = (a, b) => [a[0] - b[0], a[1] - b[1]];

function getViewportPoint({ clientX, clientY }) {
  const { left, top } = $("viewport").getBoundingClientRect();
  return [clientX - left, clientY - top];
}

// `getTool` returns null or an object with `start`, `move`, `end`, `cancel` and `hover`, which take image points.
// `onClick` gets the image point of a click that no tool took.
export function bindGestures(stage, { getTool = () => null, onClick = () => {} } = {}) {
  const viewport = $("viewport"),
    points = new Map();
  let tool = null,
    clickPoint = null,
    isWiping = false,
    penId = null;

  viewport.onpointerdown = (event) => {
    if (penId !== null || points.size === 2) return; // a palm that rests beside the pen, or a third finger
    if (event.pointerType === "pen") {
      penId = event.pointerId;
      points.clear();
    }
    const point = getViewportPoint(event),
      isPrimary = points.size === 0 && event.button === 0;
    viewport.setPointerCapture(event.pointerId);
    points.set(event.pointerId, point);
    tool?.cancel(); // the first finger of a pinch must not draw
    tool = isPrimary && event.target !== $("handle") ? getTool() : null;
    clickPoint = isPrimary && !tool ? point : null;
    isWiping = Boolean(clickPoint) && stage.view === "wipe" && (stage.zoom <= 1 || event.target === $("handle"));
    tool?.start(stage.toImagePoint(point));
  };

  viewport.onpointermove = (event) => {
    const point = getViewportPoint(event),
      previous = points.get(event.pointerId);
    if (event.pointerType !== "touch") getTool()?.hover(stage.toImagePoint(point));
    if (!previous) return;
    points.set(event.pointerId, point);
    if (clickPoint && computeDistance(point, clickPoint) > CLICK_DISTANCE) clickPoint = null;
    const other = [...points.values()].find((candidate) => candidate !== point);
    if (other) {
      const center = computeMidpoint(previous, other),
        factor = computeDistance(point, other) / computeDistance(previous, other);
      if (Number.isFinite(factor))
        stage.panAndZoom(factor, center, subtractPoints(computeMidpoint(point, other), center));
    } else if (tool) tool.move(stage.toImagePoint(point));
    else if (isWiping) stage.moveWipe(point[0] / viewport.clientWidth);
    else if (!clickPoint) stage.panAndZoom(1, previous, subtractPoints(point, previous));
  };

  viewport.onpointerup = viewport.onpointercancel = (event) => {
    if (!points.delete(event.pointerId)) return;
    if (event.type === "pointercancel") tool?.cancel();
    else if (tool) tool.end();
    else if (clickPoint) onClick(stage.toImagePoint(clickPoint));
    tool = clickPoint = penId = null;
  };

  viewport.onpointerleave = () => getTool()?.hover(null);
  viewport.oncontextmenu = (event) => event.preventDefault(); // the right button pans
  viewport.addEventListener(
    "wheel",
    (event) => {
      event.preventDefault();
      const distance = event.deltaY * (event.deltaMode ? WHEEL_LINE_HEIGHT : 1);
      stage.panAndZoom(Math.exp(-WHEEL_ZOOM_PER_PIXEL * distance), getViewportPoint(event));
    },
    { passive: false },
  );
}
