// The drawing tools. Each turns pointer input into a shape in image pixels, and passes it to `onShape`.
import { Konva } from "../stage/konva.js";

export const ERASER_COLOR = "#ffffff";
const VERTEX_RADIUS = 5,
  VERTEX_HIT_RADIUS = 16,
  MIN_BOX_SIZE = 6; // screen pixels
const GUIDE_STYLE = { stroke: "#fff", strokeWidth: 1.5, strokeScaleEnabled: false, shadowColor: "#000", shadowBlur: 2 };

const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

// The Konva node that previews `shape` until the server's outline replaces it.
export function createShapeNode({ kind, points, radius }, color) {
  if (kind === "stroke") {
    const line = { stroke: color, strokeWidth: 2 * radius, lineCap: "round", lineJoin: "round", opacity: 0.4 };
    return new Konva.Line({ ...line, points: [...points.flat(), ...points.at(-1).map((value) => value + 0.01)] });
  }
  if (kind === "polygon") {
    const fill = Konva.Util.colorToRGBA(color);
    return new Konva.Line({
      ...GUIDE_STYLE,
      points: points.flat(),
      closed: true,
      fill: `rgba(${fill.r},${fill.g},${fill.b},0.25)`,
    });
  }
  const [[x0, y0], [x1, y1]] = points;
  return new Konva.Rect({ ...GUIDE_STYLE, x: x0, y: y0, width: x1 - x0, height: y1 - y0, dash: [6, 4] });
}

class Tool {
  shape = null;
  #group = new Konva.Group();

  // `options` has `onShape`, `onChange`, `getColor` and `getRadius`, the brush radius in screen pixels.
  constructor(stage, options) {
    Object.assign(this, { stage }, options);
    stage.draftGroup.add(this.#group);
  }

  hover() {}

  end() {
    this.finish();
  }

  // Drops the drag in progress.
  cancel() {
    this.reset();
  }

  reset() {
    this.shape = null;
    this.draw();
  }

  finish() {
    const { shape } = this;
    this.reset();
    if (shape) this.onShape(shape);
  }

  draw(...guides) {
    this.#group.destroyChildren().add(...(this.shape ? [createShapeNode(this.shape, this.getColor())] : []), ...guides);
    this.onChange();
  }
}

export class BrushTool extends Tool {
  start(point) {
    this.shape = { kind: "stroke", points: [point], radius: this.getRadius() / this.stage.scale };
    this.hover(point);
  }

  move(point) {
    if (this.shape && computeDistance(point, this.shape.points.at(-1)) >= 1) this.shape.points.push(point);
    this.hover(point);
  }

  hover(point) {
    const cursor =
      point &&
      new Konva.Circle({ ...GUIDE_STYLE, x: point[0], y: point[1], radius: this.getRadius() / this.stage.scale });
    this.draw(...(cursor ? [cursor] : []));
  }
}

export class BoxTool extends Tool {
  start(point) {
    this.shape = { kind: "box", points: [point, point] };
  }

  move(point) {
    if (this.shape) this.shape.points[1] = point;
    this.draw();
  }

  end() {
    const [[x0, y0], [x1, y1]] = this.shape?.points ?? [
      [0, 0],
      [0, 0],
    ];
    if (Math.min(Math.abs(x1 - x0), Math.abs(y1 - y0)) * this.stage.scale < MIN_BOX_SIZE) this.reset();
    else this.finish();
  }
}

// A click adds a vertex, a drag moves one, and a click on the first or the last one closes the polygon.
export class PolygonTool extends Tool {
  #drag = null;

  get isComplete() {
    return this.shape?.points.length >= 3;
  }

  start(point) {
    const { points } = (this.shape ??= { kind: "polygon", points: [] });
    const distances = points.map((vertex) => computeDistance(vertex, point) * this.stage.scale),
      minDistance = Math.min(...distances);
    const isNew = minDistance > VERTEX_HIT_RADIUS;
    this.#drag = {
      index: isNew ? points.push(point) - 1 : distances.indexOf(minDistance),
      start: point,
      isNew,
      hasMoved: false,
    };
    this.#drawVertices();
  }

  move(point) {
    if (!this.shape) return;
    this.#drag.hasMoved ||= computeDistance(point, this.#drag.start) * this.stage.scale > VERTEX_RADIUS;
    if (this.#drag.hasMoved) this.shape.points[this.#drag.index] = point;
    this.#drawVertices();
  }

  end() {
    const { index, isNew, hasMoved } = this.#drag;
    if (this.isComplete && !isNew && !hasMoved && [0, this.shape.points.length - 1].includes(index)) this.finish();
  }

  cancel() {
    if (this.shape && this.#drag.isNew) this.removeVertex();
  }

  removeVertex() {
    this.shape.points.pop();
    if (this.shape.points.length) this.#drawVertices();
    else this.reset();
  }

  #drawVertices() {
    const radius = VERTEX_RADIUS / this.stage.scale;
    this.draw(
      ...this.shape.points.map(
        ([x, y], index) => new Konva.Circle({ ...GUIDE_STYLE, x, y, radius, fill: index ? this.getColor() : "#fff" }),
      ),
    );
  }
}
