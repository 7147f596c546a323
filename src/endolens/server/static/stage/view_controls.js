// The controls that both pages have: the view, the outlines, the zoom and the threshold.
import { showLegend } from "../common/classes.js";
import { $ } from "../common/dom.js";

const ZOOM_STEP = 1.5,
  THRESHOLD_STEP_COUNT = 5;

export function bindViewControls(stage, model) {
  $("views").hidden = !model.restores;
  for (const button of $("views").children) {
    button.disabled = !model.restores;
    button.onclick = () => {
      for (const other of $("views").children) other.ariaPressed = String(other === button);
      stage.setView(button.value);
    };
  }
  $("outlines").onclick = () => {
    const isVisible = $("outlines").ariaPressed !== "true";
    $("outlines").ariaPressed = String(isVisible);
    stage.setRegionsVisible(isVisible);
  };
  $("wipe").oninput = () => stage.moveWipe($("wipe").valueAsNumber);
  $("zoom-in").onclick = () => stage.panAndZoom(ZOOM_STEP);
  $("zoom-out").onclick = () => stage.panAndZoom(1 / ZOOM_STEP);
  $("zoom-reset").onclick = () => stage.resetZoom();
}

// Calls `onChange` with a threshold for every class, or with null for each class's own.
export function bindThreshold(classes, onChange) {
  const defaults = classes.map((spec) => spec.threshold);
  function showThreshold(threshold) {
    $("threshold").value = threshold ?? defaults.reduce((sum, value) => sum + value) / defaults.length;
    $("threshold-value").value =
      threshold === null && new Set(defaults).size > 1 ? "per class" : (threshold ?? defaults[0]).toFixed(2);
    $("reset-threshold").disabled = threshold === null;
    showLegend(classes, threshold);
  }
  function setThreshold(threshold) {
    showThreshold(threshold);
    onChange(threshold);
  }
  function stepThreshold(direction) {
    $("threshold").stepUp(direction * THRESHOLD_STEP_COUNT);
    setThreshold($("threshold").valueAsNumber);
  }
  $("threshold").oninput = () => stepThreshold(0);
  $("lower-threshold").onclick = () => stepThreshold(-1);
  $("raise-threshold").onclick = () => stepThreshold(1);
  $("reset-threshold").onclick = () => setThreshold(null);
  showThreshold(null);
}

// The text of the #quality badge for a frame's `problem`.
export const describeProblem = (problem) =>
  problem &&
  (problem === "out-of-body"
    ? "Blanked as out-of-body. Start with --no-redact to show and analyse such frames."
    : `Poor view: ${problem}`);
