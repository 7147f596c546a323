// Stepping through a video's frames, and playback.
import { $ } from "../common/dom.js";
import { formatClock } from "../common/format.js";

const FRAME_STEPS = { "previous-frame": -1, "next-frame": 1, "jump-back": -10, "jump-forward": 10 };

let playCount = 0;

// Shows the frame that is due, skipping any that the server cannot deliver in time.
async function play(session) {
  const { frame_count, frame_rate } = session.source,
    startTime = performance.now(),
    playIndex = ++playCount;
  const startIndex = session.frame.frame === frame_count - 1 ? 0 : session.frame.frame;
  await session.showFrame(startIndex, { isPlaying: true });
  while (session.isPlaying && playIndex === playCount) {
    const frameIndex = startIndex + Math.floor((frame_rate * (performance.now() - startTime)) / 1000);
    if (frameIndex === session.target.frameIndex) await new Promise(requestAnimationFrame);
    else await session.showFrame(frameIndex, { isPlaying: frameIndex < session.source.frame_count - 1 });
  }
}

export function bindPlayer(session) {
  for (const [id, step] of Object.entries(FRAME_STEPS)) {
    $(id).onclick = () =>
      session.isVideo
        ? session.showFrame(session.target.frameIndex + step)
        : $(step > 0 ? "next-file" : "previous-file").click();
  }
  $("play").onclick = () => (session.isPlaying ? session.showFrame(session.frame.frame) : play(session));

  session.subscribe(() => {
    const { source, frame, isVideo, isPlaying } = session;
    $("playback").hidden = !isVideo;
    $("play").disabled = !isVideo || !frame;
    $("play").ariaPressed = String(isPlaying);
    $("play")
      .querySelector("use")
      .setAttribute("href", isPlaying ? "#icon-pause" : "#icon-play");
    $("clock").textContent = $("seek").ariaValueText = !frame
      ? ""
      : isVideo
        ? `${formatClock(frame.time_s)} / ${formatClock(source.duration_s)} · frame ${frame.frame}`
        : `${source.width}×${source.height} px`;
  });
}
