// Tab lists, and the drawer that holds the study's tabs on a narrow screen.
import { $ } from "../common/dom.js";

function setDrawerOpen(isOpen) {
  $("toggle-nav").ariaExpanded = String(isOpen);
}

export function bindTabs(session) {
  for (const tabList of document.querySelectorAll("[role=tablist]")) {
    const tabs = [...tabList.children];
    const showTab = (selected) =>
      tabs.forEach((tab) => {
        Object.assign(tab, { ariaSelected: String(tab === selected), tabIndex: tab === selected ? 0 : -1 });
        $(tab.getAttribute("aria-controls")).hidden = tab !== selected;
      });
    tabs.forEach((tab, index) => {
      tab.onclick = () => {
        showTab(tab);
        session.notify();
      };
      tab.onkeydown = (event) => {
        const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
        if (!step) return;
        event.stopPropagation();
        const next = tabs.at((index + step) % tabs.length);
        next.focus();
        next.click();
      };
    });
    showTab(tabs[0]);
  }
  $("toggle-nav").onclick = () => setDrawerOpen($("toggle-nav").ariaExpanded !== "true");
  addEventListener(
    "click",
    ({ target }) => {
      if (target.isConnected && (!target.closest("#nav, #toggle-nav") || target.closest("#nav .card")))
        setDrawerOpen(false);
    },
    { capture: true },
  );
}

// Calls `load` when the tab `name` is opened, and whenever `getInput()` changes while it is open. Calls never overlap.
export function bindTabLoader(session, name, load, getInput = () => session.study) {
  let loadedInput,
    isLoading = false;
  async function update() {
    if ($(`${name}-panel`).hidden) loadedInput = undefined;
    else if (loadedInput !== getInput() && !isLoading) {
      [loadedInput, isLoading] = [getInput(), true];
      await load().catch((error) => ($(`${name}-summary`).textContent = error.message));
      isLoading = false;
      update();
    }
  }
  session.subscribe(update);
}
