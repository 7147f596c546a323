// Uploads dropped files one at a time. A file stays in `items` until the server has it, so a failure can be retried.
import { requestJson } from "../common/api.js";
import { $, sleep } from "../common/dom.js";

const HIDDEN_FILE = /^(\.|thumbs\.db$)/i,
  FORM_OVERHEAD_BYTES = 500;

export class Uploads {
  // Each has `name`, `file`, `state` (a text to show) and `isFailed`.
  items = [];
  #lastUpload = Promise.resolve();

  constructor(session, maxMegabytes) {
    Object.assign(this, { session, maxMegabytes });
    $("limit").textContent = `${maxMegabytes} MB`;
  }

  // Opens the first of `files` once it is uploaded.
  add(files) {
    const items = files.filter(({ name }) => !HIDDEN_FILE.test(name)).map((file) => ({ name: file.name, file }));
    this.items = [...this.items, ...items];
    items.forEach((item, index) => this.#enqueue(item, index === 0));
    this.session.notify();
  }

  retry(item) {
    this.#enqueue(item, true);
    this.session.notify();
  }

  remove(item) {
    item.controller.abort();
    this.items = this.items.filter((other) => other !== item);
    this.session.notify();
  }

  #enqueue(item, shouldOpen) {
    Object.assign(item, { state: "Waiting", isFailed: false, controller: new AbortController() });
    this.#lastUpload = this.#lastUpload.then(async () => {
      try {
        const [sourceId] = await this.#upload(item);
        if (shouldOpen) this.session.target = { sourceId, frameIndex: null };
        if (shouldOpen || !this.items.some((other) => other !== item && !other.isFailed)) await this.session.refresh();
        this.remove(item);
      } catch (error) {
        this.#update(item, { state: error.message, isFailed: true });
      }
    });
  }

  #update(item, fields) {
    Object.assign(item, fields);
    this.session.notify();
  }

  async #upload(item) {
    if (item.file.size + FORM_OVERHEAD_BYTES > this.maxMegabytes * 1e6) {
      throw new Error(`Over the limit of ${this.maxMegabytes} MB. Pass it to endolens serve, or raise --max-upload.`);
    }
    const body = new FormData();
    body.append("file", item.file);
    for (;;) {
      this.#update(item, { state: "Uploading…" });
      try {
        return (
          await requestJson(this.session.getUrl("/sources"), { method: "POST", body, signal: item.controller.signal })
        ).ids;
      } catch (error) {
        if (!error.retryAfterS) throw error;
        this.#update(item, { state: "Waiting: the server is busy" });
        await sleep(1000 * error.retryAfterS);
      }
    }
  }
}
