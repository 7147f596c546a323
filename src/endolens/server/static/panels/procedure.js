// A video's cecum and withdrawal marks, and its target-free stretches.
import { $, createElement } from "../common/dom.js";
import { formatClock, formatCount } from "../common/format.js";
import { createCard, createIconButton, ROW_HEIGHT } from "./rows.js";
import { VirtualList } from "./virtual_list.js";

function describeWithdrawal({ withdrawal_s, estimates }) {
  if (withdrawal_s != null) return `Withdrawal time: ${formatClock(withdrawal_s, 0)}`;
  return estimates.withdrawal_s == null
    ? ""
    : `Withdrawal time: ${formatClock(estimates.withdrawal_s, 0)} (the model's estimate)`;
}

export function bindProcedure(session, edits) {
  const getEstimate = (name) => session.source.estimates[`${name}_s`];

  for (const row of document.querySelectorAll("[data-mark]")) {
    const name = row.dataset.mark,
      [showButton, setButton, clearButton] = row.children;
    showButton.onclick = () => session.showTime(session.source.marks[name] ?? getEstimate(name));
    setButton.onclick = () => edits.submit({ action: "set_mark", name, time_s: session.frame.time_s });
    clearButton.onclick = () => edits.submit({ action: "set_mark", name, time_s: null });
    session.subscribe(() => {
      const { source, isVideo, isEditable } = session,
        timeS = isVideo ? source.marks[name] : null,
        estimateS = isVideo ? getEstimate(name) : null;
      row.querySelector("small").textContent =
        timeS != null ? formatClock(timeS) : estimateS != null ? `Estimate: ${formatClock(estimateS, 0)}` : "Not set";
      showButton.disabled = (timeS ?? estimateS) == null;
      setButton.disabled = !isVideo || !isEditable;
      clearButton.disabled = setButton.disabled || timeS == null;
    });
  }

  const list = new VirtualList($("stretches"), {
    rowHeight: ROW_HEIGHT,
    createRow: ({ start_frame, end_frame, start_s, end_s }) => [
      createCard(
        () => session.showFrame(start_frame),
        null,
        createElement("b", {}, `${formatClock(start_s, 1)}–${formatClock(end_s, 1)}`),
        createElement("small", {}, `Target-free · ${formatCount(end_frame - start_frame + 1, "frame")}`),
      ),
      createIconButton("x", "Clear this stretch", () =>
        edits.submit({ action: "set_target_free", start_frame, end_frame, is_free: false }),
      ),
    ],
  });

  session.subscribe(() => {
    const { source, isVideo } = session;
    $("source-tabs").hidden = !isVideo;
    if (!isVideo && $("tracks-panel").hidden) $("tracks-tab").click();
    $("withdrawal").textContent = isVideo ? describeWithdrawal(source) : "";
    list.setItems(isVideo ? source.target_free : []);
  });
}
