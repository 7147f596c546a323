// Sends edits in order, one at a time, and keeps the undo and redo stacks. The page never applies an edit itself: it
// shows what the server returns, so what is shown as saved is on disk.
import { requestJson } from "../common/api.js";
import { buildUrl } from "./session.js";

const DEBOUNCE_MS = 1000,
  RETRY_INTERVAL_MS = 3000;
const FRAME_ACTIONS = ["draw", "set_outlines"];
// For an action, the field that names the only item that it writes.
const ITEM_FIELDS = { set_track: "track", set_mark: "name", draw: "frame", set_outlines: "frame" };

// `crypto.randomUUID` needs HTTPS, which a tablet on the local network does not have.
const createRequestId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
const isTransient = ({ status }) => !status || status >= 500 || [401, 408, 412].includes(status);

function mayOverlap(a, b) {
  const field = a.body.action === b.body.action && ITEM_FIELDS[a.body.action];
  return a.sourceId === b.sourceId && (!field || a.body[field] === b.body[field]);
}

export class EditQueue {
  // The edits that are not acknowledged yet, oldest first.
  pending = [];
  // The error of the last failed save. If `isBlocked`, the first pending edit failed, and waits for `retry` or `discard`.
  error = null;
  isBlocked = false;
  #stacks = { undo: [], redo: [] };
  #isSending = false;
  #timer = null;

  constructor(session) {
    this.session = session;
  }

  // Queues an edit of the open source. `onSaved` gets the response. With `debounce`, it is sent after a pause, and
  // the next such edit of the same track replaces it until then.
  submit(body, { onSaved, debounce = false } = {}) {
    const { source, frame, parameters, trackId } = this.session,
      last = this.pending.at(-1);
    if (debounce && last?.isDebounced && last.sourceId === source.id && last.body.track === body.track)
      Object.assign(last.body, body);
    else {
      const { revision } = FRAME_ACTIONS.includes(body.action) ? frame : source;
      const location = { sourceId: source.id, frameIndex: frame?.frame ?? null, trackId, parameters };
      this.#push({ ...location, body: { ...body, revision }, onSaved, isDebounced: debounce });
    }
    this.#schedule(debounce ? DEBOUNCE_MS : 0);
  }

  // `direction` is "undo" or "redo".
  canRevert(direction) {
    return !this.isBlocked && (this.#stacks[direction].length > 0 || (direction === "undo" && this.pending.length > 0));
  }

  // The change to revert is chosen when its turn comes, so an undo can follow an edit that is still being saved.
  revert(direction) {
    this.#push({ direction, body: { action: "undo" } });
    this.flush();
  }

  clearHistory() {
    this.#stacks = { undo: [], redo: [] };
  }

  // The bodies of the open source's pending edits.
  listPendingBodies() {
    return this.pending.filter(({ sourceId }) => sourceId === this.session.source?.id).map(({ body }) => body);
  }

  // A track's `field` as it will be once the pending edits are saved.
  getExpectedValue(track, field) {
    return (this.listPendingBodies().findLast(
      (body) => body.action === "set_track" && body.track === track.track && field in body,
    ) ?? track)[field];
  }

  flush() {
    this.#schedule(0);
  }

  // After a conflict, the edit is sent against the current revision, and so replaces the other change.
  async retry() {
    const [edit] = this.pending;
    if (this.error.status === 409 && !edit.direction) {
      edit.body.revision = (await requestJson(buildUrl(`/sources/${edit.sourceId}`, edit.parameters))).revision;
    }
    await this.#sendPending();
  }

  // Drops the edit that failed. A request whose response was lost may have been saved, so the source is reloaded.
  discard() {
    if (this.#isSending) return;
    if (this.isBlocked) this.pending.shift();
    Object.assign(this, { error: null, isBlocked: false });
    this.flush();
    this.session.reloadSource();
  }

  #push(edit) {
    edit.body.request_id = createRequestId();
    this.pending.push(edit);
    if (!this.isBlocked) this.error = null;
  }

  #schedule(delayMs) {
    if (!this.isBlocked) {
      clearTimeout(this.#timer);
      this.#timer = setTimeout(() => this.#sendPending(), delayMs);
    }
    this.session.notify();
  }

  async #sendPending() {
    if (this.#isSending) return;
    clearTimeout(this.#timer);
    this.#isSending = true;
    while (this.pending.length) {
      try {
        await this.#send(this.pending[0]);
      } catch (error) {
        const canRetry = isTransient(error) || (error.status === 409 && this.pending[0].body.action !== "undo");
        Object.assign(this, { error, isBlocked: canRetry });
        if (isTransient(error)) this.#timer = setTimeout(() => this.#sendPending(), RETRY_INTERVAL_MS);
        else await this.session.reloadSource();
        if (canRetry) break;
      }
      this.pending.shift();
      this.session.notify();
    }
    this.#isSending = false;
    this.session.notify();
  }

  async #send(edit) {
    const { session } = this,
      { direction } = edit;
    edit.isDebounced = false;
    if (direction && !edit.parameters) {
      const change = this.#stacks[direction].pop();
      if (!change) return;
      Object.assign(edit, change.location).body.change_id = change.id;
    }
    const { sourceId, frameIndex, trackId, parameters } = edit;
    const response = await requestJson(buildUrl(`/sources/${sourceId}/edits`, parameters), {
      method: "POST",
      json: edit.body,
    });
    if (this.isBlocked) Object.assign(this, { error: null, isBlocked: false });
    if (response.change_id !== null) {
      if (!direction) this.#stacks.redo = [];
      this.#stacks[direction === "undo" ? "redo" : "undo"].push({
        id: response.change_id,
        location: { sourceId, frameIndex, trackId, parameters },
      });
    }
    await session.applyEdit(response, parameters);
    if (direction) await session.openSource(sourceId, frameIndex, trackId);
    else if (session.source?.id === sourceId) edit.onSaved?.(response);
    // Later edits were made on top of this one, so it is no conflict for them.
    for (const later of this.pending.slice(1))
      if (mayOverlap(edit, later)) later.body.revision = response.source.revision;
  }
}
