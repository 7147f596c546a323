// A scrolling list that creates elements only for the visible rows, so that its cost does not grow with their number.
import { clamp, createElement } from "../common/dom.js";

const OVERSCAN_ROW_COUNT = 4;

export class VirtualList {
  #items = [];
  #currentIndex = -1;
  #list = createElement("ul", {});
  #rows = new Map();

  // `createRow(item)` returns the children of a row, and is called again when the item's JSON changes.
  constructor(scroller, { rowHeight, createRow, isCurrent = () => false }) {
    Object.assign(this, { scroller, rowHeight, createRow, isCurrent });
    scroller.append(this.#list);
    scroller.onscroll = () => this.#render();
    new ResizeObserver(() => this.#render()).observe(scroller);
  }

  // Scrolls to the current item if its index has changed.
  setItems(items) {
    this.#items = items;
    this.#list.style.height = `${items.length * this.rowHeight}px`;
    const { scroller, rowHeight } = this,
      index = items.findIndex(this.isCurrent);
    if (index >= 0 && index !== this.#currentIndex) {
      scroller.scrollTop = clamp(
        scroller.scrollTop,
        (index + 1) * rowHeight - scroller.clientHeight,
        index * rowHeight,
      );
    }
    this.#currentIndex = index;
    this.#render();
  }

  // Unchanged rows keep their elements, so that a refresh does not interrupt a click or move the focus.
  #render() {
    const {
        scroller: { scrollTop, clientHeight },
        rowHeight,
      } = this,
      rows = new Map();
    const start = Math.max(0, Math.floor(scrollTop / rowHeight) - OVERSCAN_ROW_COUNT);
    const stop = Math.min(this.#items.length, Math.ceil((scrollTop + clientHeight) / rowHeight) + OVERSCAN_ROW_COUNT);
    for (let index = start; index < stop; index++) {
      const item = this.#items[index],
        key = `${index} ${JSON.stringify(item)}`;
      const row = this.#rows.get(key) ?? createElement("li", { ariaPosInSet: index + 1 }, ...this.createRow(item));
      Object.assign(row, { ariaSetSize: this.#items.length, ariaCurrent: this.isCurrent(item) ? "true" : null });
      row.style.cssText = `top:${index * rowHeight}px;height:${rowHeight}px`;
      rows.set(key, row);
    }
    const focusedIndex = this.#list.querySelector("li:focus-within")?.ariaPosInSet;
    for (const [key, row] of this.#rows) if (!rows.has(key)) row.remove();
    [...rows.values()].forEach((row, index) => {
      if (row.isConnected) return;
      this.#list.insertBefore(row, this.#list.children[index] ?? null);
      if (row.ariaPosInSet === focusedIndex) row.querySelector("button")?.focus({ preventScroll: true });
    });
    this.#rows = rows;
  }
}
