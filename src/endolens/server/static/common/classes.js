// The colours and labels of classes. A class has a `name`, an RGB `color` and a `threshold`.
import { $, createElement } from "./dom.js";

export const formatColor = ({ color }) => `rgb(${color})`;

// Sets the CSS variable --class-color on `element`, and returns it.
export function setClassColor(element, spec) {
  element.style.setProperty("--class-color", formatColor(spec));
  return element;
}

// A finding's or a track's number, in the colour of its class.
export const createTag = (text, spec) => setClassColor(createElement("span", { className: "tag" }, text), spec);

// The line of a list item that names its class. With one class there is none.
export const createClassName = (spec, classes) =>
  classes.length > 1 && createElement("b", { className: "class-name" }, spec.name);

// The label on the image: `prefix`, the class if there are several, and the confidence if the region has one.
export function formatRegionLabel(prefix, { class_index, confidence }, classes) {
  const percent = confidence != null && `${Math.min(99, Math.round(100 * confidence))}%`;
  return [prefix, classes.length > 1 && classes[class_index].name, percent].filter(Boolean).join(" · ");
}

// With several classes, shows the legend. `threshold` replaces each class's own, unless it is null.
export function showLegend(classes, threshold = null) {
  $("legend").hidden = classes.length === 1;
  $("legend").replaceChildren(
    ...classes.map((spec) =>
      setClassColor(
        createElement(
          "li",
          {},
          createElement("span", { className: "class-name" }, spec.name),
          createElement("small", { title: "Threshold" }, (threshold ?? spec.threshold)?.toFixed(2)),
        ),
        spec,
      ),
    ),
  );
}
