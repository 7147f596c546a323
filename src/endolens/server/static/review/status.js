// The state of saving, the banners, and the toast.
import { $, showText } from "../common/dom.js";
import { formatCount } from "../common/format.js";

const TOAST_DURATION_MS = 10_000;
let toastTimer = null;

// Shows `text`, with an Undo button if there is an `onUndo`. An error stays until it is dismissed or replaced.
export function showToast(text, { onUndo, isError = false } = {}) {
  clearTimeout(toastTimer);
  const hideToast = () => ($("toast").hidden = true);
  Object.assign($("toast"), { hidden: false, className: isError ? "error" : "" });
  $("toast-text").textContent = text;
  $("toast-action").hidden = !onUndo;
  $("toast-action").onclick = reportErrors(() => (hideToast(), onUndo()));
  $("close-toast").onclick = hideToast;
  if (!isError) toastTimer = setTimeout(hideToast, TOAST_DURATION_MS);
}

// Returns `action` wrapped so that its failure is shown in a toast.
export const reportErrors =
  (action) =>
  async (...parameters) => {
    try {
      await action(...parameters);
    } catch (error) {
      if (error.name !== "AbortError") showToast(error.message, { isError: true });
    }
  };

function describeSourceProblem({ source, frameError, studyError }) {
  if (source?.is_missing) return "The file is not where it was. Put it back and retry, or drop it on this page.";
  if (source?.status === "failed") return `The analysis failed: ${source.message}`;
  if (frameError && !studyError) return frameError;
  return source?.status === "partial" && `Only part could be analysed: ${source.message}`;
}

export function bindStatus(session, edits) {
  $("retry-save").onclick = reportErrors(() => edits.retry());
  $("discard-edit").onclick = () => edits.discard();
  $("retry-source").onclick = reportErrors(async () => {
    const { id, is_missing, status } = session.source;
    if (is_missing || status === "failed") await session.changeStudy("POST", `/sources/${id}/retry`);
    else await session.reloadSource();
  });
  addEventListener("beforeunload", (event) => edits.pending.length && event.preventDefault());

  session.subscribe(() => {
    const { study, source, frame, studyError } = session,
      { error, isBlocked, pending } = edits;
    const state = error ? "failed" : pending.length ? "saving" : "saved";
    $("save-state").dataset.state = state;
    showText(
      $("save-state"),
      { failed: "Not saved", saving: "Saving…", saved: study.is_temporary ? "Saved (temporary)" : "Saved" }[state],
    );
    $("save-error").hidden = !error;
    showText(
      $("save-error-text"),
      error &&
        `${formatCount(isBlocked ? pending.length : 1, "edit")} not saved: ${error.message.replace(/^Not saved: /, "")}`,
    );
    showText($("retry-save"), isBlocked && (error.status === 409 ? "Save mine anyway" : "Retry"));
    showText($("discard-edit"), isBlocked ? `Discard${pending.length > 1 ? " the first" : ""}` : "Dismiss");

    $("temporary").hidden = !study.is_temporary;
    showText($("study-error"), !error && (studyError ?? study.error));
    const problem = describeSourceProblem(session);
    $("source-problem").hidden = !problem;
    showText($("source-problem-text"), problem);
    $("retry-source").hidden = source?.status === "partial" && !source.is_missing && !session.frameError;
    showText(
      $("message"),
      source && !frame && !problem && (source.status === "queued" ? "Waiting to be analysed…" : "Analysing…"),
    );
  });
}
