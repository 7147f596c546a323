// The page of `endolens serve`: it connects the session to the panels and the editor.
import { requestJson } from "../common/api.js";
import { $, createName, sleep } from "../common/dom.js";
import { bindShortcuts } from "../common/shortcuts.js";
import { bindEditor } from "../editor/editor.js";
import { bindFrameActions } from "../editor/frame_actions.js";
import { bindOverlay } from "../editor/overlay.js";
import { Proposals } from "../editor/proposals.js";
import { bindAgreement } from "../panels/agreement.js";
import { bindFiles } from "../panels/files.js";
import { bindHistory } from "../panels/history.js";
import { bindProcedure } from "../panels/procedure.js";
import { bindQueue } from "../panels/queue.js";
import { bindTabs } from "../panels/tabs.js";
import { bindTrackActions } from "../panels/track_actions.js";
import { Stage } from "../stage/stage.js";
import { bindThreshold, bindViewControls } from "../stage/view_controls.js";
import { EditQueue } from "./edit_queue.js";
import { bindPlayer } from "./player.js";
import { bindReaders, getInitialReader } from "./readers.js";
import { isAnalysing, Session } from "./session.js";
import { bindStatus } from "./status.js";
import { bindTimeline } from "./timeline.js";
import { bindTransfers } from "./transfers.js";
import { Uploads } from "./uploads.js";

const POLL_INTERVAL_MS = 1000,
  IDLE_POLL_INTERVAL_MS = 10_000,
  LOCATION_KEY = "endolens-location";

const session = new Session(),
  edits = new EditQueue(session),
  stage = new Stage();
session.parameters.reader = getInitialReader();
const [{ model, limits }] = await Promise.all([requestJson("/api/health"), session.loadStudy()]);
const uploads = new Uploads(session, limits.upload_mb),
  proposals = new Proposals(session, edits);

bindTabs(session);
bindStatus(session, edits);
bindViewControls(stage, model);
bindThreshold(session.study.classes, (threshold) => session.setThreshold(threshold));
bindOverlay(session, edits, proposals, stage);
bindEditor(session, edits, proposals, stage);
bindFrameActions(session, edits, proposals);
bindPlayer(session);
bindTimeline(session);
bindFiles(session, uploads);
bindQueue(session);
bindAgreement(session, edits);
bindHistory(session, edits);
bindTrackActions(session, edits);
bindProcedure(session, edits);
bindTransfers(session, edits, uploads);
bindShortcuts();
bindReaders(session, edits);

session.subscribe(() => {
  const { study, source } = session;
  document.body.classList.toggle("empty", !study.sources.length && !study.removed.length && !uploads.items.length);
  document.title = study.name ? `${study.name} · endolens` : "endolens";
  $("study-name").textContent = study.name ?? "";
  if ($("name").textContent !== (source?.name ?? "")) $("name").replaceChildren(createName(source?.name ?? ""));
});

// A reload returns to the same frame.
addEventListener("pagehide", () => {
  const { study, source, frame, trackId } = session;
  sessionStorage.setItem(
    LOCATION_KEY,
    JSON.stringify({ studyId: study.id, sourceId: source?.id, frameIndex: frame?.frame, trackId }),
  );
});
const { studyId, sourceId, frameIndex, trackId } = JSON.parse(sessionStorage.getItem(LOCATION_KEY)) ?? {};
const { id, sources } = session.study;
session.notify();
if (studyId === id && sources.some((source) => source.id === sourceId))
  await session.openSource(sourceId, frameIndex, trackId);
else await session.openSource(sources[0]?.id ?? null);
document.body.classList.add("ready");

// Polling shows the progress of the analysis, and the edits of other tabs.
addEventListener("focus", () => session.refresh());
for (let refreshTime = performance.now(); ;) {
  await sleep(POLL_INTERVAL_MS);
  const isBusy =
    session.studyError || uploads.items.some(({ isFailed }) => !isFailed) || session.study.sources.some(isAnalysing);
  if (document.hidden || (!isBusy && performance.now() - refreshTime < IDLE_POLL_INTERVAL_MS)) continue;
  await session.refresh();
  refreshTime = performance.now();
}
