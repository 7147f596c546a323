// Keyboard shortcuts. A key clicks the control whose `aria-keyshortcuts` names it, so each command also works by touch.
import { $, createElement } from "./dom.js";

const KEY_LABELS = {
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Control: "Ctrl",
  Escape: "Esc",
  Plus: "+",
};
const SECTION_ORDER = ["Navigate", "Findings", "Frame", "Procedure", "Draw", "View", "General"];
const TEXT_INPUT = "textarea, input:not([type=range], [type=checkbox])";

const listControls = () => [...document.querySelectorAll("[aria-keyshortcuts]")];
const listShortcuts = (control) => control.ariaKeyShortcuts.split(" ");
const formatShortcut = (shortcut) =>
  shortcut
    .split("+")
    .map((key) => KEY_LABELS[key] ?? key)
    .join("+");
const getLabel = (control) => control.ariaLabel ?? (control.labels[0] ?? control).textContent.trim();

// The key of `event` in the notation of `aria-keyshortcuts`. Shift is omitted where a layout needs it to type the key.
function getShortcut(event) {
  const { key, shiftKey, ctrlKey, metaKey, altKey } = event,
    isSymbol = /^[^a-z ]$/i.test(key);
  const name = { " ": "Space", "+": "Plus" }[key] ?? (key.length === 1 ? key.toUpperCase() : key);
  if (event.getModifierState("AltGraph")) return name;
  return [(ctrlKey || metaKey) && "Control", altKey && "Alt", shiftKey && !isSymbol && "Shift", name]
    .filter(Boolean)
    .join("+");
}

function isHandledByTarget({ target, key }) {
  return (
    target.matches?.(TEXT_INPUT) ||
    document.querySelector("dialog[open]") ||
    (target.matches?.("select, input[type=range]:not(#seek)") && /Arrow|Home|End/.test(key)) ||
    (target.matches?.("button, select") && /^( |Enter)$/.test(key))
  );
}

function handleKeyDown(event) {
  if (event.key === "Escape" && event.target.matches?.(TEXT_INPUT)) return event.target.blur();
  if (!event.key || isHandledByTarget(event)) return;
  const control = listControls().find(
    (element) => !element.disabled && listShortcuts(element).includes(getShortcut(event)),
  );
  if (control || (event.target.matches?.("select") && /^\w$/.test(getShortcut(event)))) event.preventDefault(); // type-ahead would edit
  if (!control) return;
  if (event.repeat && !("repeat" in control.dataset)) return; // a held key must not decide a run of tracks
  control.click();
  if (control.matches(TEXT_INPUT)) control.focus();
}

// Binds the shortcuts, adds each to its control's tooltip, and lists them in #shortcuts under their `data-section`.
export function bindShortcuts() {
  addEventListener("keydown", handleKeyDown);
  // Remove the focus after a click or a drag, so that Space, Enter and the arrow keys are shortcuts again.
  addEventListener("pointerup", () =>
    setTimeout(() => {
      const element = document.activeElement;
      if (element.matches(`${TEXT_INPUT}, dialog *`)) return;
      if (element.matches("select")) element.addEventListener("change", () => element.blur(), { once: true });
      else element.blur();
    }),
  );
  for (const title of SECTION_ORDER) {
    const rows = listControls()
      .filter((control) => control.closest("[data-section]").dataset.section === title)
      .flatMap((control) => {
        const shortcut = formatShortcut(listShortcuts(control)[0]);
        control.title = `${control.title || getLabel(control)} (${shortcut})`;
        return [
          createElement("dt", {}, createElement("kbd", {}, shortcut)),
          createElement("dd", {}, getLabel(control)),
        ];
      });
    if (rows.length)
      $("shortcut-list").append(
        createElement("section", {}, createElement("h3", {}, title), createElement("dl", {}, ...rows)),
      );
  }
  for (const button of document.querySelectorAll("button[aria-label]")) button.title ||= button.ariaLabel;
  $("show-shortcuts").onclick = () => $("shortcuts").showModal();
  for (const button of document.querySelectorAll("dialog .close"))
    button.onclick = () => button.closest("dialog").close();
}
