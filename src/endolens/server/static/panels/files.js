// The list of procedures and stills, with their progress.
import { $, createElement, createName } from "../common/dom.js";
import { formatClock, formatCount } from "../common/format.js";
import { reportErrors, showToast } from "../review/status.js";
import { createCard, createIconButton, createIconTile, createThumbnail, ROW_HEIGHT } from "./rows.js";
import { VirtualList } from "./virtual_list.js";

const hasProblem = ({ status, is_missing }) => is_missing || ["failed", "partial"].includes(status);
const FILTERS = {
  all: () => true,
  unreviewed: ({ is_reviewed }) => !is_reviewed,
  video: ({ kind }) => kind === "video",
  still: ({ kind }) => kind === "still",
  problem: hasProblem,
};

function describeSource({
  status,
  is_missing,
  progress,
  track_count,
  decided_count,
  is_reviewed,
  blanked_frame_count,
  kind,
  duration_s,
}) {
  if (is_missing) return "File not found";
  if (status === "failed") return "Failed";
  if (status === "queued") return "Waiting";
  if (status === "analysing") return `Analysing, ${Math.min(99, Math.floor(100 * progress))}%`;
  return [
    status === "partial" && "Partly read",
    is_reviewed ? "✓ Reviewed" : track_count ? `${decided_count} of ${track_count} decided` : "No findings",
    kind === "video" ? formatClock(duration_s, 0) : blanked_frame_count > 0 && "blanked",
  ]
    .filter(Boolean)
    .join(" · ");
}

export function bindFiles(session, uploads) {
  let listed = [],
    listedKey = [];
  const restoreSource = (id) => session.changeStudy("POST", `/sources/${id}/restore`);

  const removeSource = reportErrors(async ({ id, name }) => {
    if (id === session.target.sourceId) stepFile(listed.at(-1)?.id === id ? -1 : 1);
    await session.changeStudy("DELETE", `/sources/${id}`);
    showToast(`Removed ${name}.`, { onUndo: () => restoreSource(id) });
  });

  function createRow(item) {
    const { id, name, file, state, isFailed } = item;
    if (file) {
      return [
        createCard(
          () => isFailed && showToast(`${name}: ${state}`, { isError: true }),
          createIconTile(isFailed ? "triangle-alert" : "upload"),
          createName(name),
          createElement("small", { className: isFailed ? "problem" : "", title: state }, state),
        ),
        isFailed && createIconButton("rotate-cw", `Retry ${name}`, () => uploads.retry(item)),
        createIconButton("x", `Cancel ${name}`, () => uploads.remove(item)),
      ];
    }
    if (!item.status) {
      return [
        createCard(
          reportErrors(() => restoreSource(id)),
          createIconTile("undo-2"),
          createName(name),
          createElement("small", {}, "Click to restore"),
        ),
      ];
    }
    const hasThumbnail = item.kind === "still" && item.frame_count > 0;
    return [
      createCard(
        () => session.openSource(id),
        hasThumbnail
          ? createThumbnail(id, 0)
          : createIconTile(hasProblem(item) ? "triangle-alert" : { video: "film", still: "image" }[item.kind]),
        createName(name),
        createElement(
          "small",
          { className: hasProblem(item) ? "problem" : item.is_reviewed ? "done" : "" },
          describeSource(item),
        ),
      ),
      createIconButton("trash-2", `Remove ${name}`, () => removeSource(item)),
    ];
  }

  const isCurrent = ({ id }) => id !== undefined && id === session.target.sourceId;
  const list = new VirtualList($("files"), { rowHeight: ROW_HEIGHT, createRow, isCurrent });

  function stepFile(step) {
    const next = listed[listed.findIndex(isCurrent) + step];
    if (next?.status) session.openSource(next.id);
  }

  function render() {
    const { study } = session,
      query = $("search").value.toLowerCase(),
      filter = $("filter").value;
    const key = [study, query, filter, session.target.sourceId];
    if (key.some((value, index) => value !== listedKey[index])) {
      // The open file stays listed when it stops matching the filter, so that the arrow keys go on from it.
      const sources =
        filter === "removed"
          ? study.removed
          : study.sources.filter((source) => FILTERS[filter](source) || (filter === "unreviewed" && isCurrent(source)));
      listed = sources.filter(({ name }) => name.toLowerCase().includes(query));
      listedKey = key;
      const reviewedCount = study.sources.filter(({ is_reviewed }) => is_reviewed).length,
        problemCount = study.sources.filter(hasProblem).length;
      Object.assign($("study-progress"), { max: study.sources.length || 1, value: reviewedCount });
      $("study-progress-text").textContent =
        `${reviewedCount.toLocaleString()} of ${study.sources.length.toLocaleString()} reviewed` +
        (problemCount ? ` · ${formatCount(problemCount, "problem")}` : "");
    }
    list.setItems([...uploads.items, ...listed]);
  }

  $("search").oninput = $("filter").onchange = render;
  $("previous-file").onclick = () => stepFile(-1);
  $("next-file").onclick = () => stepFile(1);
  session.subscribe(render);
}
