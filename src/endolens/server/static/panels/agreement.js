// The readers' agreement, and the differences to settle.
import { requestJson } from "../common/api.js";
import { $, createElement, createName } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { CONSENSUS } from "../review/session.js";
import { createCard, ROW_HEIGHT } from "./rows.js";
import { bindTabLoader } from "./tabs.js";
import { VirtualList } from "./virtual_list.js";

const getKey = ({ source_id, kind, key }) => [source_id, kind, key].join();
const describeItem = ({ kind, key }) =>
  ({
    track: `Finding #${key}`,
    outlines: `Outlines of frame ${key}`,
    mark: `Mark: ${key.replace("_", " ")}`,
    segments: "Merges and splits",
  })[kind] ?? kind;

function createPair({ readers, kappa, track_count, dice, frame_count }) {
  const createFigure = (value, name, countText) =>
    createElement(
      "div",
      {},
      createElement("b", {}, value?.toFixed(2) ?? "–"),
      createElement("small", {}, `${name} · ${countText.toLowerCase()}`),
    );
  return createElement(
    "div",
    { className: "pair" },
    createElement("h2", {}, readers.join(" and ")),
    createFigure(kappa, "Kappa", formatCount(track_count, "track")),
    createFigure(dice, "Dice", formatCount(frame_count, "frame")),
  );
}

export function bindAgreement(session, edits) {
  let differences = [],
    current = null;

  async function openDifference(difference) {
    const { source_id, frame, kind, key } = difference;
    current = difference;
    session.parameters = { ...session.parameters, view: CONSENSUS };
    await session.openSource(source_id, frame, kind === "track" ? Number(key) : null);
    await session.refresh();
  }

  function settle(chosen_reader) {
    const { kind, key } = current,
      next = differences.find((other) => !other.is_settled && getKey(other) !== getKey(current));
    edits.submit({ action: "settle", kind, key, chosen_reader }, { onSaved: () => next && openDifference(next) });
  }

  const list = new VirtualList($("differences"), {
    rowHeight: ROW_HEIGHT,
    isCurrent: (difference) => current !== null && getKey(difference) === getKey(current),
    createRow: (difference) => [
      createCard(
        () => openDifference(difference),
        null,
        createName(difference.name),
        createElement(
          "small",
          { className: difference.is_settled ? "done" : "problem" },
          `${describeItem(difference)}${difference.is_settled ? " · ✓ settled" : ""}`,
        ),
      ),
    ],
  });

  bindTabLoader(session, "agreement", async () => {
    const { is_blind } = session.study;
    const agreement = is_blind ? { pairs: [], differences: [] } : await requestJson(session.getUrl("/agreement"));
    ({ differences } = agreement);
    const openCount = differences.filter(({ is_settled }) => !is_settled).length;
    $("pairs").replaceChildren(...agreement.pairs.map(createPair));
    $("agreement-summary").textContent = is_blind
      ? "Agreement is hidden in blind mode. Turn it off with the reader's button."
      : agreement.pairs.length
        ? `${formatCount(openCount, "difference")} to settle.`
        : "Agreement is shown once two readers have reviewed the same files.";
    list.setItems(differences);
  });

  let shown = null;
  session.subscribe(() => {
    if (session.parameters.view !== CONSENSUS || session.target.sourceId !== current?.source_id) current = null;
    list.setItems(differences);
    $("settle").hidden = !current || session.source?.id !== current.source_id;
    if (current && current !== shown) {
      $("settle").replaceChildren(
        createElement("span", {}, createElement("b", {}, describeItem(current)), ". Settle it as:"),
        ...Object.entries(current.values).map(([reader, value]) =>
          createElement("button", { onclick: () => settle(reader) }, `${reader}: ${value}`),
        ),
      );
    }
    shown = current;
  });
}
