// The Konva nodes of regions. A region has `outlines` and `box` in image pixels, a `color`, a `label` and a `style`.
import { Konva } from "./konva.js";

const BORDER_COLOR = "#001e1e",
  BORDER_WIDTH = 1.75,
  LABEL_GAP = 4;
const STYLES = {
  solid: { strokeWidth: 1.75 },
  selected: { strokeWidth: 3 },
  dashed: { strokeWidth: 2, dash: [7, 5] },
  dotted: { strokeWidth: 1.25, dash: [2, 5], opacity: 0.8 },
  faint: { strokeWidth: 1, opacity: 0.7 },
};

const hitTestContext = new OffscreenCanvas(1, 1).getContext("2d");

// Tests the geometry. Konva's own hit test reads canvas pixels, to which privacy settings add noise.
export function containsPoint({ outlines }, [x, y]) {
  return hitTestContext.isPointInPath(
    new Path2D(outlines.map((ring) => `M${ring.join("L")}Z`).join("")),
    x,
    y,
    "evenodd",
  );
}

// The outlines of `region`, through the centres of its boundary pixels. A dark border keeps them visible on glare.
export function createOutlineShapes({ outlines, color, style }) {
  const line = { ...STYLES[style], x: 0.5, y: 0.5, closed: true, lineJoin: "bevel", strokeScaleEnabled: false };
  return outlines.flatMap((ring) => [
    new Konva.Line({
      ...line,
      points: ring.flat(),
      stroke: BORDER_COLOR,
      strokeWidth: line.strokeWidth + BORDER_WIDTH,
    }),
    new Konva.Line({ ...line, points: ring.flat(), stroke: color }),
  ]);
}

// A label above each region's box, stacked on any earlier label there. `transform` maps the image to the screen.
export function createLabels(regions, transform, screenWidth) {
  const labels = [];
  for (const { label: text, color, box } of regions.filter((region) => region.label)) {
    const label = new Konva.Label().add(
      new Konva.Tag({ fill: BORDER_COLOR, cornerRadius: 4 }),
      new Konva.Text({
        text,
        fill: color,
        padding: 4,
        fontSize: 13,
        fontStyle: "600",
        fontFamily: "system-ui, sans-serif",
      }),
    );
    const { x, y } = transform.point({ x: box[0], y: box[1] });
    let step = -(label.height() + 2);
    label.position({ x: Math.min(x, screenWidth - label.width()), y: Math.max(0, y - label.height() - LABEL_GAP) });
    while (labels.some((other) => Konva.Util.haveIntersection(other.getClientRect(), label.getClientRect()))) {
      if (label.y() + step < 0) step = -step; // upwards, away from the region, unless the canvas ends
      label.move({ x: 0, y: step });
    }
    labels.push(label);
  }
  return labels;
}
