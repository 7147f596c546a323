// The unreviewed frames of the whole study, least certain first.
import { requestJson } from "../common/api.js";
import { $, createElement, createName } from "../common/dom.js";
import { formatClock } from "../common/format.js";
import { reportErrors, showToast } from "../review/status.js";
import { createCard, createThumbnail, ROW_HEIGHT } from "./rows.js";
import { bindTabLoader } from "./tabs.js";
import { VirtualList } from "./virtual_list.js";

const QUEUE_LENGTH = 200;

export function bindQueue(session) {
  // The entries opened since the page loaded. Next passes over them, so a frame can be skipped without a review.
  const visitedKeys = new Set(),
    getKey = ({ source_id, frame }) => `${source_id} ${frame}`;
  let entries = [];

  async function openEntry(entry) {
    visitedKeys.add(getKey(entry));
    await session.openSource(entry.source_id, entry.frame);
    session.selectTrack(
      session.frame?.regions.find(({ track, decision }) => track !== null && !decision)?.track ?? null,
    );
  }

  const list = new VirtualList($("queue"), {
    rowHeight: ROW_HEIGHT,
    isCurrent: ({ source_id, frame }) => source_id === session.target.sourceId && frame === session.target.frameIndex,
    createRow: (entry) => [
      createCard(
        () => openEntry(entry),
        createThumbnail(entry.source_id, entry.frame),
        createName(entry.name),
        createElement(
          "small",
          {},
          `${entry.time_s === null ? "" : `${formatClock(entry.time_s)} · `}uncertainty ${entry.uncertainty.toFixed(2)}`,
        ),
      ),
    ],
  });

  async function loadQueue() {
    ({ frames: entries } = await requestJson(session.getUrl("/queue", { limit: QUEUE_LENGTH })));
    $("queue-summary").textContent = entries.length
      ? "Unreviewed frames, least certain first."
      : "No frame is waiting for review.";
    list.setItems(entries);
  }

  $("next-uncertain").onclick = reportErrors(async () => {
    if ($("queue-panel").hidden) {
      $("queue-tab").click();
      await loadQueue();
    }
    const next = entries.find((entry) => !visitedKeys.has(getKey(entry)));
    if (next) return openEntry(next);
    visitedKeys.clear();
    return showToast("That was the last frame in the queue.");
  });
  bindTabLoader(session, "queue", loadQueue);
  session.subscribe(() => list.setItems(entries));
}
