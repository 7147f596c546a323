// Files in and out: the picker and drops, the import of decisions, the export, and a frame's mask.
import { sendRequest } from "../common/api.js";
import { $, downloadBlob } from "../common/dom.js";
import { formatCount } from "../common/format.js";
import { reportErrors, showToast } from "./status.js";

const MAX_LISTED_ROW_COUNT = 5;

const isCsv = ({ name }) => /\.csv$/i.test(name);

function bindPicker(picker, onFiles) {
  picker.onchange = () => {
    onFiles([...picker.files]);
    picker.value = "";
  };
}

export function bindTransfers(session, edits, uploads) {
  let exportController = null;

  const importDecisions = reportErrors(async (files) => {
    for (const file of files) {
      const { imported_count, skipped } = await session.changeStudy("POST", "/decisions", { body: file });
      const lines = skipped.length
        ? [`${formatCount(skipped.length, "row")} skipped:`, ...skipped.slice(0, MAX_LISTED_ROW_COUNT)]
        : [];
      showToast([`${formatCount(imported_count, "decision")} imported.`, ...lines].join("\n"), {
        isError: skipped.length > 0,
      });
    }
  });

  async function exportStudy() {
    if (exportController) return exportController.abort();
    exportController = new AbortController();
    session.notify();
    try {
      const response = await sendRequest(session.getUrl("/export"), { signal: exportController.signal });
      downloadBlob(await response.blob(), `${session.study.name ?? "endolens"}-export.zip`);
    } finally {
      exportController = null;
      session.notify();
    }
  }

  async function downloadMask() {
    const stem = session.source.name
      .split("/")
      .at(-1)
      .replace(/\.[a-z]\w*$/i, "");
    const name = `${stem}${session.isVideo ? `_${String(session.frame.frame).padStart(6, "0")}` : ""}_mask.png`;
    downloadBlob(await (await sendRequest(session.getFrameUrl("mask"))).blob(), name);
  }

  $("add").onclick = $("choose").onclick = () => $("picker").click();
  $("import").onclick = () => $("decisions-picker").click();
  $("export").onclick = reportErrors(exportStudy);
  $("mask").onclick = reportErrors(downloadMask);
  bindPicker($("picker"), (files) => uploads.add(files));
  bindPicker($("decisions-picker"), importDecisions);
  for (const type of ["dragover", "dragleave", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("dragging", type === "dragover");
      if (type !== "drop") return;
      const files = [...event.dataTransfer.files];
      uploads.add(files.filter((file) => !isCsv(file)));
      importDecisions(files.filter(isCsv));
    });
  }

  session.subscribe(() => {
    const hasSources = session.study.sources.length > 0,
      isSaved = edits.pending.length === 0 || edits.isBlocked;
    $("export").querySelector("span").textContent = exportController ? "Cancel export" : "Export";
    $("export").ariaBusy = String(Boolean(exportController));
    $("export").disabled = !hasSources || !isSaved;
    $("import").disabled = !hasSources;
    $("mask").disabled = !session.frame || !isSaved;
  });
}
