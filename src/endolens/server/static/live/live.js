// The page of `endolens live`. It requests the newest frame after drawing the previous one.
import { requestJson } from "../common/api.js";
import { createClassName, createTag, formatColor, formatRegionLabel } from "../common/classes.js";
import { $, createElement, showText, sleep } from "../common/dom.js";
import { formatConfidence, formatCount, formatPercent } from "../common/format.js";
import { bindShortcuts } from "../common/shortcuts.js";
import { bindGestures } from "../stage/gestures.js";
import { Stage } from "../stage/stage.js";
import { bindThreshold, bindViewControls, describeProblem } from "../stage/view_controls.js";

const STALE_MS = 1000,
  STATISTICS_INTERVAL_MS = 500,
  WATCHDOG_MS = 200,
  REQUEST_TIMEOUT_MS = 10_000;
const { model } = await requestJson("/api/health"),
  { classes } = model;
const stage = new Stage();
let threshold = null,
  lastFrameIndex = -1,
  analysedAt = null,
  statusAt = 0,
  statisticsAt = 0,
  screenDelays = [];

// Every state but "live" greys out the image, so that a stale frame cannot be mistaken for the current one.
function showState(state, message) {
  document.body.dataset.state = state;
  $("state").textContent = {
    connecting: "Connecting",
    live: "Live",
    stalled: "Stalled",
    lost: "Source lost",
    ended: "Stopped",
  }[state];
  showText($("message"), message);
  if (state !== "live") for (const id of ["rate", "delay", "screen"]) $(id).textContent = "–";
}

function showStatus({ source, state, cause, frames_per_s, delay_ms, received, analysed, tracks, recording }) {
  statusAt = performance.now();
  $("name").textContent = source;
  $("recording").hidden = !recording;
  if (state === "live" && analysedAt !== null && statusAt - analysedAt > STALE_MS) state = "stalled";
  showState(
    state,
    {
      connecting: `Waiting for the source${cause ? `: ${cause}.` : "…"}`,
      stalled: "No new frame is coming in.",
      lost: `The source dropped: ${cause}. Reconnecting…`,
      ended: "The source has ended.",
    }[state],
  );
  if (state !== "live" || performance.now() - statisticsAt < STATISTICS_INTERVAL_MS) return;
  statisticsAt = performance.now();
  const screenDelay = screenDelays.toSorted((a, b) => a - b)[Math.floor(0.95 * screenDelays.length)];
  const statistics = { rate: frames_per_s?.toFixed(1), delay: delay_ms?.toFixed(0), screen: screenDelay?.toFixed(0) };
  for (const [id, text] of Object.entries(statistics)) $(id).textContent = text ?? "–";
  $("totals").textContent =
    `${analysed.toLocaleString()} of ${received.toLocaleString()} frames analysed · ${tracks} tracked`;
}

// Runs on a timer, because a hung server leaves the request pending and `showStatus` is not called.
function checkServer() {
  if (document.body.dataset.state !== "live" || performance.now() - statusAt <= STALE_MS) return;
  showState("stalled", "endolens live is not responding.");
  $("recording").hidden = true;
}

// Returns a packet's header, with a bitmap for each of its parts in `images`. See packets.py.
async function decodePacket(buffer) {
  let offset = 4 + new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(buffer.slice(4, offset)));
  const entries = Object.entries(header.parts).map(async ([name, size]) => [
    name,
    await createImageBitmap(new Blob([buffer.slice(offset, (offset += size))])),
  ]);
  return { ...header, images: Object.fromEntries(await Promise.all(entries)) };
}

function showFrame(frame) {
  for (const bitmap of Object.values(stage.frame?.images ?? {})) bitmap.close();
  stage.showFrame(
    { ...frame, fitBox: [0, 0, frame.width, frame.height] },
    frame.images,
    frame.regions.map((region) => ({
      ...region,
      style: "solid",
      color: formatColor(classes[region.class_index]),
      label: formatRegionLabel(`#${region.track}`, region, classes),
    })),
  );
  showText($("quality"), describeProblem(frame.problem));
  $("findings-title").textContent = `${formatCount(frame.regions.length, "finding")} in this frame`;
  $("findings").replaceChildren(
    ...frame.regions.map(({ track, class_index, confidence, area_fraction, box }) =>
      createElement(
        "li",
        { className: "card" },
        createTag(`#${track}`, classes[class_index]),
        createElement(
          "div",
          {},
          createClassName(classes[class_index], classes),
          createElement("b", {}, formatConfidence(confidence)),
          createElement(
            "small",
            {},
            `${formatPercent(area_fraction)} of view · ${box[2] - box[0]}×${box[3] - box[1]} px`,
          ),
        ),
      ),
    ),
  );
}

async function showNewestFrame() {
  const path = `/api/frame?${new URLSearchParams({ after: lastFrameIndex, restored: stage.view !== "original", ...(threshold && { threshold }) })}`;
  const response = await fetch(path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }),
    receivedAt = performance.now();
  if (!response.ok) throw new Error(`${path} returned status ${response.status}`);
  const packet = await decodePacket(await response.arrayBuffer());
  if (packet.type === "frame") {
    showFrame(packet);
    lastFrameIndex = packet.frame;
    analysedAt = receivedAt - (packet.age_ms - packet.delay_ms);
    screenDelays = [...screenDelays.slice(-89), packet.age_ms + performance.now() - receivedAt];
  }
  showStatus(packet.live);
}

bindViewControls(stage, model);
bindThreshold(classes, (value) => (threshold = value));
bindGestures(stage);
bindShortcuts();
setInterval(checkServer, WATCHDOG_MS);
document.body.classList.add("ready");
for (;;) {
  try {
    await (document.hidden ? sleep(200) : showNewestFrame());
  } catch (error) {
    showState("ended", "endolens live has stopped, or cannot be reached.");
    $("recording").hidden = true;
    lastFrameIndex = -1;
    await sleep(1000);
  }
}
