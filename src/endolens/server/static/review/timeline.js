// A video's timeline. It is a canvas, because a long procedure has thousands of marks.
import { formatColor } from "../common/classes.js";
import { $ } from "../common/dom.js";
import { isAnalysing } from "./session.js";

const MARK_LABELS = { cecum: "Cecum", withdrawal_start: "Start", withdrawal_end: "End" };
const MIN_BAR_WIDTH = 3,
  TRACK_TOP = 15,
  TRACK_HEIGHT = 20,
  STRIP_HEIGHT = 6;

function drawTimeline({ source, study: { classes }, trackId }) {
  const canvas = $("timeline-canvas"),
    { clientWidth: width, clientHeight: height } = canvas;
  const style = getComputedStyle(canvas),
    getColor = (name) => style.getPropertyValue(`--${name}`);
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d"),
    toX = (timeS) => (width * timeS) / source.duration_s;
  context.scale(devicePixelRatio, devicePixelRatio);
  function drawBar(color, { start_s, end_s }, y, barHeight) {
    context.fillStyle = color;
    context.fillRect(
      Math.min(toX(start_s), width - MIN_BAR_WIDTH),
      y,
      Math.max(MIN_BAR_WIDTH, toX(end_s - start_s)),
      barHeight,
    );
  }
  drawBar(
    getColor("raised"),
    { start_s: 0, end_s: source.duration_s * (isAnalysing(source) ? source.progress : 1) },
    0,
    height,
  );
  for (const stretch of source.target_free) drawBar(getColor("target-free"), stretch, 0, height);
  for (const stretch of source.poor_stretches) drawBar(getColor("warn"), stretch, height - STRIP_HEIGHT, STRIP_HEIGHT);

  const rowHeight = TRACK_HEIGHT / classes.length; // one row per class, since their tracks overlap
  for (const track of source.tracks) {
    const color = track.decision ? getColor(`${track.decision}-bar`) : formatColor(classes[track.class_index]);
    const secondsPerFrame = (track.end_s - track.start_s) / (track.end_frame - track.start_frame || 1);
    for (const interval of track.intervals) {
      // a lesion that returns to view has several
      const [start_s, end_s] = interval.map(
        (frameIndex) => track.start_s + (frameIndex - track.start_frame) * secondsPerFrame,
      );
      drawBar(color, { start_s, end_s }, TRACK_TOP + track.class_index * rowHeight, rowHeight - 1);
    }
    if (track.track === trackId) drawBar(getColor("text"), track, TRACK_TOP + TRACK_HEIGHT + 1, 2);
  }
  for (const frameIndex of source.outlined_frames) {
    const timeS = frameIndex / source.frame_rate;
    drawBar(getColor("text"), { start_s: timeS, end_s: timeS }, TRACK_TOP - 4, 3);
  }
  context.font = "600 11px system-ui, sans-serif";
  for (const [name, timeS] of Object.entries(source.marks).filter(([, value]) => value !== null)) {
    drawBar(getColor("mark"), { start_s: timeS, end_s: timeS }, 0, height);
    const textWidth = context.measureText(MARK_LABELS[name]).width + 4,
      x = toX(timeS);
    const isLeft = name === "withdrawal_start" ? x + textWidth > width : x > textWidth; // the start often follows the cecum closely
    context.fillText(MARK_LABELS[name], isLeft ? x - textWidth : x + 6, 10);
  }
}

export function bindTimeline(session) {
  let drawn = {};
  $("seek").oninput = () => session.showTime($("seek").valueAsNumber);
  new ResizeObserver(() => session.isVideo && drawTimeline(session)).observe($("timeline"));
  session.subscribe(() => {
    const { source, frame, trackId, isVideo } = session;
    $("timeline").hidden = $("timeline-legend").hidden = !isVideo || !source.duration_s;
    if ($("timeline").hidden) return;
    if (source !== drawn.source || trackId !== drawn.trackId) drawTimeline(session);
    drawn = { source, trackId };
    $("seek").max = source.duration_s;
    if (!$("seek").matches(":active")) $("seek").value = frame?.time_s ?? 0;
    $("timeline").style.setProperty("--now", `${(100 * (frame?.time_s ?? 0)) / source.duration_s}%`);
  });
}
