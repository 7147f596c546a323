const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector) => document.querySelector(selector);
const formatPercent = (fraction) => (fraction < 0.001 && fraction > 0 ? "under 0.1%" : `${(100 * fraction).toFixed(1)}%`);
const hasSeveralClasses = data.classes.length > 1;
const getClassIndex = (className) => data.classes.findIndex(({ name }) => name === className);
const getClassColor = (index) => `rgb(${data.classes[index].color})`;
const describeProblem = (problem) => (problem === "out-of-body" ? "Out-of-body" : `Poor view: ${problem}`);

// Children are appended as nodes or text, never parsed, so a file's name cannot become markup.
function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function createViews(thumbnail) {
  const box = createElement("div", { className: "views" });
  if (!thumbnail) {
    box.append(createElement("p", { className: "muted" }, "Its images are not in this page, to keep it small."));
    return box;
  }
  const createFigure = (caption, src, ...layers) => createElement("figure", {},
    createElement("div", { className: "frame" }, createElement("img", { src, alt: caption }), ...layers),
    createElement("figcaption", {}, caption));
  const createSvgElement = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const svg = createSvgElement("svg", { viewBox: "0 0 1000 1000", preserveAspectRatio: "none" });
  thumbnail.outlines.forEach((d, index) => d && svg.append(createSvgElement("path", { d, stroke: getClassColor(index) })));
  box.append(createFigure("Original", thumbnail.original), createFigure("Overlay", thumbnail.original, svg));
  if (thumbnail.restored) box.append(createFigure("Restored (estimate)", thumbnail.restored));
  return box;
}

const createCard = (title, thumbnail, ...details) => createElement("article", { className: "card entry" },
  createElement("div", {}, createElement("h3", {}, title), ...details), createViews(thumbnail));
const createMeasurements = (confidence, area, className) => createElement("p", {},
  hasSeveralClasses && createElement("span", { className: "class-name" },
    createElement("i", { className: "swatch", style: `background:${getClassColor(getClassIndex(className))}` }), className),
  createElement("b", {}, `Confidence ${confidence > 0.999 ? "over 99.9%" : formatPercent(confidence)}`),
  createElement("br"), `Size ${formatPercent(area)} of the view`);

// Shows one page of `selectItems(search, option)` in #name, under the controls in #name-tools. Returns its redraw function.
function createPagedList(name, pageSize, selectItems, renderItem) {
  const getControl = (selector) => $(`#${name}-tools ${selector}`);
  let page = 0;
  function showPage(pageIndex = page) {
    const items = selectItems(getControl("input")?.value.toLowerCase(), getControl("select")?.value);
    page = pageIndex;
    const first = page * pageSize, end = Math.min(first + pageSize, items.length);
    $(`#${name}`).replaceChildren(...items.slice(first, end).map(renderItem));
    getControl(".count").textContent = items.length ? `${first + 1} to ${end} of ${items.length}` : "None";
    getControl(".previous").disabled = page === 0;
    getControl(".next").disabled = end === items.length;
    getControl(".previous").hidden = getControl(".next").hidden = items.length <= pageSize;
  }
  $(`#${name}-tools`).oninput = () => showPage(0);
  getControl(".previous").onclick = () => showPage(page - 1);
  getControl(".next").onclick = () => showPage(page + 1);
  showPage();
  return showPage;
}

if (data.stills.length) {
  const filters = {
    all: () => true,
    found: (still) => still.findings.length,
    none: (still) => !still.findings.length,
    poor: (still) => still.problem,
    ...data.classes.map(({ name }) => (still) => still.findings.some(([, , className]) => className === name)),
  };
  const links = { overlays: "Overlay", masks: "Mask", restored: "Restored" };
  createPagedList("stills", 25,
    (search, filter) => data.stills.filter((still) => filters[filter](still) && still.source.toLowerCase().includes(search)),
    (still) => createCard(still.source, still.thumbnail,
      ...still.findings.map((finding) => createMeasurements(...finding)),
      !still.findings.length && createElement("p", {}, "No finding"),
      still.problem && createElement("p", { className: "warning" }, describeProblem(still.problem)),
      createElement("p", { className: "muted" }, ...Object.entries(links).map(([key, text]) =>
        still.files[key] && createElement("a", { href: still.files[key], target: "_blank" }, text)))));
}
