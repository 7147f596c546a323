// Who changed what and when, in the open file.
import { requestJson } from "../common/api.js";
import { $, createElement } from "../common/dom.js";
import { CONSENSUS } from "../review/session.js";
import { createIconButton, ROW_HEIGHT } from "./rows.js";
import { bindTabLoader } from "./tabs.js";
import { VirtualList } from "./virtual_list.js";

const HISTORY_LENGTH = 200;
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });

export function bindHistory(session, edits) {
  const createRow = ({ id, time, reader, view, description, canUndo }) => [
    createElement(
      "div",
      { className: "card" },
      createElement(
        "span",
        {},
        createElement("b", { title: description }, description),
        createElement(
          "small",
          {},
          `${reader}${view === CONSENSUS ? " (consensus)" : ""} · ${TIME_FORMAT.format(new Date(time))}`,
        ),
      ),
    ),
    canUndo &&
      createIconButton("undo-2", `Undo: ${description}`, () => edits.submit({ action: "undo", change_id: id })),
  ];
  const list = new VirtualList($("history"), { rowHeight: ROW_HEIGHT, createRow });

  bindTabLoader(
    session,
    "history",
    async () => {
      const {
        source,
        parameters: { reader, view },
      } = session;
      const { changes } = source
        ? await requestJson(session.getUrl("/history", { source_id: source.id, limit: HISTORY_LENGTH }))
        : { changes: [] };
      $("history-summary").textContent = changes.length
        ? "Changes to this file, newest first."
        : "This file has no changes.";
      list.setItems(
        changes.map((change) => ({ ...change, canUndo: session.isEditable && change.view === (view ?? reader) })),
      );
    },
    () => session.source,
  );
}
