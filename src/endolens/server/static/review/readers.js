// The reader's name, whose annotations are shown, and blind mode.
import { requestJson } from "../common/api.js";
import { $, showText } from "../common/dom.js";
import { CONSENSUS } from "./session.js";

const STORAGE_KEY = "endolens-reader",
  DEFAULT_READER = "reader";

// Each tab keeps its own name. A new tab starts with the last one used in this browser.
const loadReader = () => sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY);
export const getInitialReader = () => loadReader() ?? DEFAULT_READER;

export function bindReaders(session, edits) {
  function showDialog() {
    const {
      study: { readers, is_blind },
      parameters: { reader, view },
    } = session;
    const otherReaders = readers.filter((name) => name !== reader);
    // Decisions that were imported on the command line belong to DEFAULT_READER, and another name would hide them.
    $("reader-name").value = loadReader() ?? (readers.includes(DEFAULT_READER) ? DEFAULT_READER : "");
    $("reader-names").replaceChildren(...readers.map((name) => new Option(name)));
    $("reader-view").replaceChildren(
      new Option("My annotations", ""),
      new Option("The consensus of all readers", CONSENSUS),
      ...otherReaders.map((name) => new Option(`${name} (read-only)`, name)),
    );
    $("reader-view").value = view ?? "";
    $("view-option").hidden = is_blind || !otherReaders.length;
    $("blind").checked = $("blind").defaultChecked = is_blind;
    showText($("reader-error"), "");
    $("reader-dialog").showModal();
    $("reader-name").select();
  }

  async function applyDialog() {
    const reader = $("reader-name").value.trim(),
      view = $("reader-view").value,
      is_blind = $("blind").checked;
    await requestJson(session.getUrl("", { reader, view: null })); // the server validates the name
    if (is_blind !== $("blind").defaultChecked)
      await requestJson(session.getUrl("/settings", { reader, view: null }), { method: "PUT", json: { is_blind } });
    for (const storage of [sessionStorage, localStorage]) storage.setItem(STORAGE_KEY, reader);
    if (reader !== session.parameters.reader) edits.clearHistory();
    await session.setParameters({ reader, view: is_blind || view === reader ? null : view || null });
    $("reader-dialog").close();
  }

  $("show-reader").onclick = showDialog;
  $("own-view").onclick = () => session.setParameters({ view: null });
  $("reader-form").onsubmit = (event) => {
    event.preventDefault();
    applyDialog().catch((error) => showText($("reader-error"), error.message));
  };
  session.subscribe(() => {
    const { reader, view } = session.parameters;
    $("show-reader").querySelector("span").textContent = session.study.is_blind ? `${reader} · blind` : reader;
    $("other-view").hidden = !view;
    $("other-view-text").textContent =
      view === CONSENSUS
        ? "Consensus of all readers. An edit here settles a difference, and changes no reader's annotations."
        : `The annotations of ${view}, read-only.`;
  });
  if (loadReader()) sessionStorage.setItem(STORAGE_KEY, loadReader());
  else if (!session.study.is_temporary) showDialog();
}
