export const $ = (id) => document.getElementById(id);

// Children are appended as nodes or text, never parsed, so a name or a note cannot inject markup.
export function createElement(tag, properties, ...children) {
  const node = document.createElement(tag);
  node.append(...children.filter(Boolean));
  return Object.assign(node, properties);
}

// A copy of the <symbol> `name` in templates/icons.svg.
export function createIcon(name) {
  const [icon, reference] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  reference.setAttribute("href", `#icon-${name}`);
  icon.append(reference);
  return Object.assign(icon, { ariaHidden: "true" });
}

const NAME_SUFFIX_LENGTH = 14;

// A name that is truncated in the middle if it overflows, because file names differ mostly at their end.
export function createName(name) {
  const characters = [...name],
    suffix = characters.splice(-NAME_SUFFIX_LENGTH).join("");
  return createElement(
    "span",
    { className: "name", title: name },
    createElement("span", {}, characters.join("")),
    createElement("span", {}, suffix),
  );
}

// Shows `text` in `element`, or hides `element` if `text` is empty.
export function showText(element, text) {
  element.hidden = !text;
  if (element.textContent !== (text || "")) element.textContent = text || ""; // a live region announces each assignment
}

export function downloadBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
