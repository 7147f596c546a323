// Each decision is its own localStorage item, so tabs cannot overwrite each other's. The key describes only the track,
// so it survives a report that is rewritten with other inputs, and does not match a track with other results.
function getDecisionKey(video, track) {
  const identity = [track.track, track.start_frame, track.end_frame, track.best_frame, track.confidence, track.area_fraction];
  return `endolens-decision ${identity.join(" ")} ${video.decision_keys.source ?? video.source}`;
}

// Reports of version 0.1.0 stored one object for all their tracks, under a hash of all their results.
const readVersion1Decisions = (reportId) => JSON.parse(localStorage.getItem(`endolens-decisions-${reportId}`) ?? "{}");
for (const video of data.videos) {
  const { report, source } = video.decision_keys;
  for (const [reportId, name] of [[data.run, video.source], [report, source]]) {
    const decisions = readVersion1Decisions(reportId);
    for (const track of video.tracks) {
      const key = getDecisionKey(video, track), decision = decisions[`${track.track} ${name}`];
      if (decision && localStorage.getItem(key) === null) localStorage.setItem(key, decision);
    }
  }
}

const getDecision = (video, track) => localStorage.getItem(getDecisionKey(video, track)) ?? "";
const formatTime = (seconds, tenths = Math.round(seconds * 10)) =>
  `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
const player = $("#player video"), timeline = $("#timeline"), cursor = createElement("i", { className: "cursor" });
let currentVideo = data.videos[0];
if (hasSeveralClasses) timeline.style = `--lane-count:${data.classes.length};--lane-height:14px`; // one lane per class

const showVideos = createPagedList("videos", 12,
  (search) => data.videos.filter((video) => video.source.toLowerCase().includes(search)),
  (video) => createElement("tr", { ariaCurrent: String(video === currentVideo), onclick: () => openProcedure(video) },
    createElement("td", {}, createElement("button", {}, video.source)),
    ...[
      ...["duration_s", "in_body_s", "usable_s", "cecum_s", "withdrawal_s"]
        .map((key) => video.procedure[key]).map((seconds) => (seconds === null ? "" : formatTime(seconds))),
      `${video.tracks.length}`,
      `${video.tracks.filter((track) => getDecision(video, track)).length} of ${video.tracks.length}`,
    ].map((text) => createElement("td", { className: "number" }, text))));

const showTracks = createPagedList("tracks", 20,
  (_, order) => (order === "time" ? currentVideo.tracks : [...currentVideo.tracks].sort((a, b) => b.confidence - a.confidence)),
  (track) => createCard(`Finding ${track.track}`, track.thumbnail,
    createMeasurements(track.confidence, track.area_fraction, track.class),
    createElement("p", {}, createTimeLink(track.start_s), "to ", createTimeLink(track.end_s),
      track.intervals.length > 1 && `(in view ${track.intervals.length} times)`, createElement("br"), "Best frame ", createTimeLink(track.best_s)),
    currentVideo.files.clips && createElement("p", { className: "muted" }, ...Object.entries({ mp4: "Clip", jpg: "Full-size frame" })
      .map(([suffix, text]) => createElement("a", { href: `${currentVideo.files.clips}/${track.track}.${suffix}`, target: "_blank" }, text))),
    createElement("p", {}, createDecisionButton(track, "confirmed", "Confirm"), createDecisionButton(track, "rejected", "Reject"))));

function createTimeLink(seconds) {
  return createElement("a", { href: "#procedure", onclick: () => seekTo(seconds) }, formatTime(seconds));
}

function createDecisionButton(track, decision, text) {
  return createElement("button", {
    className: decision,
    ariaPressed: String(getDecision(currentVideo, track) === decision),
    onclick(event) {
      const newDecision = event.target.ariaPressed === "true" ? "" : decision;
      localStorage.setItem(getDecisionKey(currentVideo, track), newDecision);
      for (const button of event.target.parentNode.children) button.ariaPressed = String(button.className === newDecision);
      showVideos();
      drawTimeline();
    },
  }, text);
}

function drawTimeline() {
  const createInterval = (className, start, end, title) => createElement("i", {
    className, title, style: `left:${(100 * start) / currentVideo.duration_s}%;width:${(100 * (end - start)) / currentVideo.duration_s}%`,
  });
  const { cecum_s: cecumTime, duration_s: duration } = currentVideo.procedure;
  timeline.replaceChildren(
    ...(cecumTime === null ? [] : [createInterval("withdrawal", cecumTime, duration, "Withdrawal (estimate)")]),
    ...currentVideo.poor_stretches.map(([start, end, cause]) =>
      createInterval(cause === "out-of-body" ? cause : "poor", start, end, describeProblem(cause))),
    ...currentVideo.tracks.flatMap((track) => track.intervals.map(([start, end]) => {
      const title = `Finding ${track.track}${hasSeveralClasses ? `: ${track.class}` : ""}`, index = getClassIndex(track.class);
      const interval = createInterval(`found ${getDecision(currentVideo, track)}`, start, end, title);
      if (hasSeveralClasses) interval.style.cssText += `--lane:${index};--class-color:${getClassColor(index)}`;
      return interval;
    })),
    cursor);
  $("#axis").replaceChildren(...[0, 1, 2, 3, 4].map((index) => createElement("span", {}, formatTime((duration * index) / 4))));
  $("#cecum").replaceChildren(...(cecumTime === null ? [] : ["Cecum reached (estimate): ", createTimeLink(cecumTime)]));
}

function showTime() {
  cursor.style.left = `${(100 * player.currentTime) / currentVideo.duration_s}%`;
  $("#clock").textContent = timeline.ariaValueText = `${formatTime(player.currentTime)} of ${formatTime(currentVideo.duration_s)}`;
}

function seekTo(seconds) {
  player.currentTime = Math.max(0, seconds) + 0.001; // times are rounded, so seek just inside the frame
  showTime();
}

function showPlayer(available) {
  $("#player").hidden = $("#controls").hidden = !available;
  $("#no-player").hidden = available;
}

function loadVideo(file, seconds) {
  showPlayer(Boolean(file));
  if (file) player.src = file;
  else player.pause();
  $("#play").textContent = "Play";
  seekTo(seconds);
}

function openProcedure(video) {
  currentVideo = video;
  $("#procedure-name").textContent = video.source;
  const { x, y, width, height, aspect } = video.viewport; // show the field of view and hide the patient panel
  $("#player").style = `aspect-ratio:${aspect};width:min(100%, ${52 * aspect}vh)`;
  player.style = `left:${(-100 * x) / width}%;top:${(-100 * y) / height}%;width:${100 / width}%;height:${100 / height}%`;
  $("#view").replaceChildren(...Object.entries({ overlays: "Overlay", restored: "Restored (estimate)" })
    .filter(([key]) => video.files[key]).map(([key, text]) => new Option(text, video.files[key])));
  loadVideo($("#view").value, video.tracks[0]?.best_s ?? 0);
  drawTimeline();
  showVideos();
  showTracks(0);
}

function exportDecisions() {
  const escapeCell = (value) => `"${String(value).replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  const rows = data.videos.flatMap((video) => video.tracks.map((track) =>
    [video.source, track.track, track.start_s, track.end_s, getDecision(video, track)]));
  const lines = [["source", "track", "start_s", "end_s", "decision"], ...rows].map((row) => `${row.map(escapeCell)}\r\n`);
  createElement("a", { href: URL.createObjectURL(new Blob(lines, { type: "text/csv" })), download: "decisions.csv" }).click();
}

addEventListener("storage", () => { // another tab made a decision
  showVideos();
  showTracks();
  drawTimeline();
});
$("#export").onclick = exportDecisions;
$("#view").onchange = (event) => loadVideo(event.target.value, player.currentTime);
$("#play").onclick = $("#player").onclick = () => (player.paused ? player.play() : player.pause());
player.onplay = player.onpause = () => ($("#play").textContent = player.paused ? "Play" : "Pause");
player.ontimeupdate = showTime;
player.onerror = () => showPlayer(false);
timeline.onclick = (event) => {
  const { left, width } = timeline.getBoundingClientRect();
  seekTo(((event.clientX - left) / width) * currentVideo.duration_s);
};
timeline.onkeydown = (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) seekTo(player.currentTime + (step * currentVideo.duration_s) / currentVideo.frames);
};
openProcedure(currentVideo);
