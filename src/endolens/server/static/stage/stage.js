// The canvas of both pages: a frame's images, the wipe between them, its regions, and the zoom.
import { $, clamp } from "../common/dom.js";
import { Konva } from "./konva.js";
import { createLabels, createOutlineShapes } from "./region_shapes.js";

const MIN_ZOOM = 0.5,
  MAX_ZOOM = 16;

export class Stage extends EventTarget {
  frame = null;
  view = "original";
  zoom = 1;
  // The editor's unsaved shapes, in image pixels.
  draftGroup = new Konva.Group();
  #konva = new Konva.Stage({ container: $("canvas"), listening: false });
  #original = new Konva.Image();
  #restored = new Konva.Image();
  #restoredGroup = new Konva.Group().add(this.#restored);
  #imageGroup = new Konva.Group().add(this.#original, this.#restoredGroup);
  #outlineGroup = new Konva.Group();
  #labelGroup = new Konva.Group();
  #regions = [];
  #wipe = 0.5;
  // The image point at the centre of the viewport. Null is the centre of the frame's `fitBox`.
  #center = null;

  constructor() {
    super();
    this.#konva.add(
      new Konva.Layer({ listening: false }).add(this.#imageGroup),
      new Konva.Layer({ listening: false }).add(this.#outlineGroup, this.#labelGroup, this.draftGroup),
    );
    new ResizeObserver(() => this.#layOut()).observe($("stage"));
  }

  // The number of screen pixels per image pixel.
  get scale() {
    return this.#imageGroup.scaleY();
  }

  // Shows `frame`, or nothing for null. It has `width`, `height`, `pixel_aspect`, and the `fitBox` that zoom 1 fits.
  // Images and regions change in one call, so that an outline is never drawn on another frame's image.
  showFrame(frame, { original, restored } = {}, regions = []) {
    for (const [node, image] of [
      [this.#original, original],
      [this.#restored, restored],
    ]) {
      node.setAttrs({ image, width: frame?.width, height: frame?.height });
    }
    this.frame = frame;
    this.showRegions(regions);
  }

  showRegions(regions) {
    this.#regions = regions;
    this.#outlineGroup.destroyChildren().add(...regions.flatMap(createOutlineShapes));
    this.#layOut();
  }

  setRegionsVisible(isVisible) {
    for (const group of [this.#outlineGroup, this.#labelGroup]) group.visible(isVisible);
  }

  // `view` is "original", "wipe" or "restored". Dispatches "viewchange".
  setView(view) {
    this.view = view;
    this.#layOut();
    this.dispatchEvent(new Event("viewchange"));
  }

  // `fraction` is the position of the split across the viewport.
  moveWipe(fraction) {
    this.#wipe = $("wipe").value = clamp(fraction, 0, 1);
    this.#layOut();
  }

  // Multiplies the zoom by `factor` about `origin`, and then moves the image by `offset`. Both are in viewport pixels.
  panAndZoom(factor, origin = this.#getViewportCenter(), offset = [0, 0]) {
    if (!this.frame) return;
    const point = this.toImagePoint(origin),
      viewportCenter = this.#getViewportCenter();
    this.zoom = clamp(this.zoom * factor, MIN_ZOOM, MAX_ZOOM);
    const { x, y } = this.#computeScale(),
      scales = [x, y],
      size = [this.frame.width, this.frame.height];
    this.#center = point.map((value, axis) =>
      clamp(value + (viewportCenter[axis] - origin[axis] - offset[axis]) / scales[axis], 0, size[axis]),
    );
    this.#layOut();
  }

  resetZoom() {
    [this.zoom, this.#center] = [1, null];
    this.#layOut();
  }

  toImagePoint([x, y]) {
    const point = this.#imageGroup.getTransform().copy().invert().point({ x, y });
    return [point.x, point.y];
  }

  #getViewportCenter() {
    return [this.#konva.width() / 2, this.#konva.height() / 2];
  }

  #computeScale() {
    const {
      pixel_aspect,
      fitBox: [x0, y0, x1, y1],
    } = this.frame;
    const y = this.zoom * Math.min(this.#konva.width() / ((x1 - x0) * pixel_aspect), this.#konva.height() / (y1 - y0));
    return { x: y * pixel_aspect, y };
  }

  #layOut() {
    const { frame } = this,
      { clientWidth: width, clientHeight: height } = $("stage");
    $("viewport").hidden = !frame;
    if (!frame || !width || !height) return;
    if (this.#konva.width() !== width || this.#konva.height() !== height) this.#konva.size({ width, height });
    const scale = this.#computeScale(),
      [x0, y0, x1, y1] = frame.fitBox,
      center = this.#center ?? [(x0 + x1) / 2, (y0 + y1) / 2];
    const x = width / 2 - center[0] * scale.x,
      y = height / 2 - center[1] * scale.y;
    for (const group of [this.#imageGroup, this.#outlineGroup, this.draftGroup]) group.setAttrs({ x, y, scale });
    this.#labelGroup.destroyChildren().add(...createLabels(this.#regions, this.#imageGroup.getTransform(), width));

    const view = this.#restored.image() ? this.view : "original",
      split = { original: 1, wipe: this.#wipe, restored: 0 }[view];
    this.#restoredGroup.setAttrs({
      visible: split < 1,
      clip: { x: (split * width - x) / scale.x, y: 0, width: width / scale.x, height: frame.height },
    });
    $("viewport").dataset.view = view;
    $("viewport").style.setProperty("--wipe", `${100 * split}%`);
    $("original-label").hidden = view !== "wipe" || split < 0.12;
    $("restored-label").hidden = split === 1;
    $("zoom-reset").textContent = `${Math.round(100 * this.zoom)}%`;
  }
}
