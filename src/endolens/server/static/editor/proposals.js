// Outlines that the server propagated to neighbouring frames. They are stored only when the reader accepts them.
import { requestJson } from "../common/api.js";
import { $ } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { reportErrors, showToast } from "../review/status.js";

const FRAME_COUNT_EACH_WAY = 5;

export class Proposals {
  // The regions of each proposed frame, and the source, view and reader that they were made from.
  #regionsByFrame = new Map();
  #origin = null;
  #isWaiting = false;

  constructor(session, edits) {
    Object.assign(this, { session, edits });
    $("propagate").onclick = reportErrors(() => this.#propagate());
    $("accept-proposals").onclick = () => this.#accept();
    $("discard-proposals").onclick = () => this.#clear();
    $("skip-proposal").onclick = () => {
      this.#regionsByFrame.delete(session.frame.frame);
      session.notify();
    };
    session.subscribe(() => this.#render());
  }

  // The proposed regions of the frame that is shown.
  getRegions() {
    return this.#regionsByFrame.get(this.session.frame?.frame) ?? [];
  }

  // Accepts the proposal that is shown, if any, so that the next edit applies to the outline that the reader sees.
  acceptShown() {
    const { frame } = this.session.frame,
      regions = this.getRegions();
    if (this.#regionsByFrame.delete(frame)) this.edits.submit({ action: "add_outlines", frames: [{ frame, regions }] });
  }

  // The selected track's region, or every tracked region if the selected track has none here.
  #listSeedRegions() {
    const { frame, trackId } = this.session,
      regions = frame.regions.filter(({ track, decision }) => track !== null && decision !== "rejected");
    return regions.some(({ track }) => track === trackId) ? regions.filter(({ track }) => track === trackId) : regions;
  }

  async #propagate() {
    const { session } = this,
      { source, parameters } = session;
    const json = { regions: this.#listSeedRegions(), frame_count: FRAME_COUNT_EACH_WAY };
    this.#isWaiting = true;
    this.#clear();
    try {
      const { frames } = await requestJson(session.getFrameUrl("propagate"), { method: "POST", json });
      // A frame that the reader has outlined keeps its outlines.
      const proposed = frames.filter(({ frame, regions }) => regions.length && !source.outlined_frames.includes(frame));
      this.#regionsByFrame = new Map(proposed.map(({ frame, regions }) => [frame, regions]));
      this.#origin = { sourceId: source.id, view: parameters.view, reader: parameters.reader };
      if (!proposed.length) showToast("The outline could not be followed to any frame that you have not outlined.");
    } finally {
      this.#isWaiting = false;
      session.notify();
    }
  }

  #accept() {
    this.edits.submit({
      action: "add_outlines",
      frames: [...this.#regionsByFrame].map(([frame, regions]) => ({ frame, regions })),
    });
    this.#clear();
  }

  #clear() {
    this.#regionsByFrame.clear();
    this.session.notify();
  }

  #render() {
    const {
        source,
        canOutline,
        isVideo,
        parameters: { view, reader },
      } = this.session,
      origin = this.#origin;
    if (origin?.sourceId !== source?.id || origin?.view !== view || origin?.reader !== reader)
      this.#regionsByFrame.clear();
    for (const frame of source?.outlined_frames ?? []) this.#regionsByFrame.delete(frame);
    const frames = [...this.#regionsByFrame.keys()];
    $("propagate").disabled =
      !canOutline || !isVideo || this.#isWaiting || this.edits.pending.length > 0 || !this.#listSeedRegions().length;
    $("propagate").ariaBusy = String(this.#isWaiting);
    $("proposals").hidden = $("discard-proposals").disabled = $("accept-proposals").disabled = !frames.length;
    $("skip-proposal").disabled = !this.getRegions().length;
    $("proposals-text").textContent =
      `${formatCount(frames.length, "proposal")} in frames ${Math.min(...frames)} to ${Math.max(...frames)}. Step through them to check.`;
  }
}
