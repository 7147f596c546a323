// What the page shows: the study, one source, one of its frames and one of its tracks. Dispatches "change".
import { requestJson, sendRequest } from "../common/api.js";
import { clamp } from "../common/dom.js";

const MAX_IMAGE_SIZE = 2048,
  MAX_PLAYBACK_IMAGE_SIZE = 960;
const EMPTY_DETAIL = { tracks: [], marks: {}, estimates: {}, target_free: [], outlined_frames: [], poor_stretches: [] };
export const CONSENSUS = "consensus";

export const isAnalysing = ({ status }) => ["queued", "analysing", "outlining"].includes(status);

// The URL of a workspace route. Parameters that are null are omitted.
export function buildUrl(path, parameters) {
  return `/api/workspace${path}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null))}`;
}

export class Session extends EventTarget {
  // The query of every request. A `view` of null is the reader's own, and a `threshold` of null is each class's own.
  // With `study_id`, a server that was restarted on another study refuses this page's edits.
  parameters = { reader: null, view: null, threshold: null, study_id: null };
  study = null;
  source = null;
  frame = null;
  // Bitmaps of `frame`: `original`, and `restored` if `needsRestored`. They are closed when replaced.
  images = {};
  trackId = null;
  needsRestored = false;
  isPlaying = false;
  // Why the study, or the source's frame, could not be loaded.
  studyError = null;
  frameError = null;
  // The source and frame that were last requested. `source` and `frame` follow once they are loaded.
  target = { sourceId: null, frameIndex: 0 };
  #nextOptions = null;
  #lastLoad = Promise.resolve();
  #imageKey = null;

  get track() {
    return this.source?.tracks.find(({ track }) => track === this.trackId) ?? null;
  }

  get isVideo() {
    return this.source?.kind === "video";
  }

  get isEditable() {
    return Boolean(this.frame && this.source.is_editable) && [null, CONSENSUS].includes(this.parameters.view);
  }

  // The tracks of results imported from `predict` can be decided while their outlines are still being computed.
  get canOutline() {
    return this.isEditable && !isAnalysing(this.source);
  }

  getUrl(path, parameters) {
    return buildUrl(path, { ...this.parameters, ...parameters });
  }

  getFrameUrl(route) {
    return this.getUrl(`/sources/${this.source.id}/frames/${this.frame.frame}/${route}`);
  }

  subscribe(listener) {
    this.addEventListener("change", listener);
  }

  notify() {
    this.dispatchEvent(new Event("change"));
  }

  selectTrack(trackId) {
    this.trackId = trackId;
    this.notify();
  }

  async setParameters(parameters) {
    this.parameters = { ...this.parameters, ...parameters };
    await this.refresh();
  }

  setThreshold(threshold) {
    this.parameters = { ...this.parameters, threshold };
    return this.reloadSource();
  }

  // Sends a request that changes the study, reloads it, and returns the response.
  async changeStudy(method, path, options) {
    const response = await requestJson(this.getUrl(path), { method, ...options });
    await this.refresh();
    return response;
  }

  async loadStudy() {
    this.study = await requestJson(this.getUrl(""));
    this.studyError = null;
    this.parameters.study_id = this.study.id;
  }

  // Loads the study, and then the open source and its frame.
  async refresh() {
    try {
      await this.loadStudy();
    } catch (error) {
      if (error.status === 403 && this.parameters.view) return this.setParameters({ view: null }); // blind mode began
      this.studyError = error.message;
      return this.notify();
    }
    const { sources, is_blind } = this.study;
    if (is_blind && this.parameters.view) this.parameters = { ...this.parameters, view: null };
    if (sources.some(({ id }) => id === this.target.sourceId)) return this.reloadSource();
    return this.openSource(sources[0]?.id ?? null);
  }

  // Without a `frameIndex`, goes to the first undecided track. `trackId` selects a track.
  openSource(sourceId, frameIndex = null, trackId = null) {
    this.isPlaying = false;
    this.target = { sourceId, frameIndex };
    return this.#requestLoad({ needsSource: true, selection: { trackId } });
  }

  reloadSource() {
    return this.#requestLoad({ needsSource: true });
  }

  // Shows the response to an edit with `parameters`. Its frame is applied first, in case the server stops before the reload.
  applyEdit({ source, frame }, parameters) {
    const isShown = source.id === this.source?.id && frame && frame.frame === this.frame?.frame;
    if (isShown && parameters === this.parameters) this.frame = { ...this.frame, ...frame };
    if (parameters !== this.parameters) return this.refresh();
    const { decided_count, track_count, is_reviewed } = source;
    const sources = this.study.sources.map((row) =>
      row.id === source.id ? { ...row, decided_count, track_count, is_reviewed } : row,
    );
    this.study = { ...this.study, sources };
    return this.#requestLoad({ editedSource: source });
  }

  showFrame(frameIndex, { isPlaying = false } = {}) {
    if (this.source?.id !== this.target.sourceId) return this.#lastLoad;
    this.isPlaying = isPlaying;
    this.target = { sourceId: this.source.id, frameIndex: clamp(frameIndex, 0, this.source.frame_count - 1) };
    return this.#requestLoad({});
  }

  // The server maps the time to a frame, because a video's frame rate can vary.
  showTime(timeS) {
    if (this.source?.id !== this.target.sourceId) return this.#lastLoad;
    this.isPlaying = false;
    this.target = { ...this.target, timeS };
    return this.#requestLoad({});
  }

  // One load runs at a time, and the requests made meanwhile share the next one, so scrubbing builds no backlog.
  #requestLoad(options) {
    if (!this.#nextOptions) {
      this.#lastLoad = this.#lastLoad.then(async () => {
        const nextOptions = this.#nextOptions;
        this.#nextOptions = null;
        await this.#load(this.target, nextOptions);
        this.notify();
      });
    }
    this.#nextOptions = { ...this.#nextOptions, ...options };
    return this.#lastLoad;
  }

  async #load(target, { needsSource, editedSource, selection }) {
    let { source } = this,
      frame = null,
      images = {},
      frameError = null;
    try {
      if (target.sourceId === null) source = null;
      else if (needsSource) source = await requestJson(this.getUrl(`/sources/${target.sourceId}`));
      else if (editedSource?.id === target.sourceId) source = editedSource;
      if (target.frameIndex === null && source?.frame_count) {
        const track = source.tracks.find(({ decision }) => !decision) ?? source.tracks[0];
        target.frameIndex = track?.best_frame ?? 0;
        selection = { trackId: track?.track ?? null };
      }
      if (source?.frame_count) [frame, images] = await this.#fetchFrame(source, target);
    } catch (error) {
      frameError = error.message;
      this.isPlaying = false;
      if (!error.status && this.source?.id === target.sourceId) {
        Object.assign(this, { source, frameError }); // while the server is unreachable, the last image stays
        return;
      }
      if (source?.id !== target.sourceId)
        source = { ...this.study.sources.find(({ id }) => id === target.sourceId), ...EMPTY_DETAIL };
    }
    if (selection) this.trackId = selection.trackId;
    if (images !== this.images) for (const bitmap of Object.values(this.images)) bitmap?.close();
    Object.assign(this, { source, frame, images, frameError });
  }

  async #fetchFrame(source, target) {
    const path = `/sources/${source.id}/frames`;
    let frame = null;
    if ("timeS" in target) {
      frame = await requestJson(this.getUrl(path, { time_s: target.timeS }));
      target.frameIndex = frame.frame;
      delete target.timeS;
    }
    const framePath = `${path}/${target.frameIndex}`,
      max_size = this.isPlaying ? MAX_PLAYBACK_IMAGE_SIZE : MAX_IMAGE_SIZE;
    const fetchImage = async (restored) =>
      createImageBitmap(await (await sendRequest(this.getUrl(`${framePath}/image`, { restored, max_size }))).blob());
    const fetchImages = async () => {
      const [original, restored] = await Promise.all([
        fetchImage(false),
        this.needsRestored ? fetchImage(true) : undefined,
      ]);
      return { original, restored };
    };
    const imageKey = [framePath, max_size, this.needsRestored].join();
    const results = await Promise.all([
      this.#fetchAnnotations(framePath, frame),
      imageKey === this.#imageKey && this.frame ? this.images : fetchImages(),
    ]);
    this.#imageKey = imageKey;
    return results;
  }

  // A disputed frame of the consensus also gets `readerRegions`: each reader's regions, with the `reader`.
  async #fetchAnnotations(framePath, frame) {
    frame ??= await requestJson(this.getUrl(framePath));
    const readers = frame.is_disputed && this.parameters.view === CONSENSUS ? this.study.readers : [];
    const regions = await Promise.all(
      readers.map(async (reader) =>
        (await requestJson(this.getUrl(framePath, { view: reader }))).regions.map((region) => ({ ...region, reader })),
      ),
    );
    return { ...frame, readerRegions: regions.flat() };
  }
}
