// The parts of list rows.
import { createElement, createIcon } from "../common/dom.js";
import { buildUrl } from "../review/session.js";

export const ROW_HEIGHT = 60;

// A button that fills a row: an optional `image`, and `lines` of text beside it.
export const createCard = (onclick, image, ...lines) =>
  createElement("button", { className: "card", onclick }, image, createElement("span", {}, ...lines));

export const createIconButton = (icon, label, onclick) =>
  createElement("button", { className: "ghost", ariaLabel: label, title: label, onclick }, createIcon(icon));

export const createIconTile = (icon) => createElement("span", { className: "thumbnail" }, createIcon(icon));

export function createThumbnail(sourceId, frameIndex) {
  const src = buildUrl(`/sources/${sourceId}/frames/${frameIndex}/thumbnail`, {});
  const image = createElement("img", { className: "thumbnail", alt: "", loading: "lazy", fetchPriority: "low", src });
  image.onerror = () => image.replaceWith(createIconTile("image"));
  return image;
}
