// The results of a visit, which stay in the tab's memory.

import { button, card, formatBytes, hint, html, image, show } from "./dom.js";

const MAX_RESULTS = 50;
const MAX_BYTES = 256e6;

/**
 * @typedef {Object} Entry
 * @property {string} title
 * @property {string} note
 * @property {Blob[]} [thumbnails]
 * @property {Blob[]} files All that it keeps in memory.
 */

/** Results can share a file, as when one is the input of the next. */
const bytesOf = (entries) => [...new Set(entries.flatMap(({ files }) => files))].reduce((sum, { size }) => sum + size, 0);

/**
 * A card that lists results, the newest first. `onChoose` is given the one to show, or undefined once none is left.
 * @template {Entry} T
 * @param {(entry?: T) => void} onChoose
 * @returns {{card: HTMLElement, add: (entry: T) => void, choose: (entry?: T) => void}}
 */
export function visitHistory(onChoose) {
  /** @type {Map<T, HTMLElement>} The oldest comes first. */
  const buttons = new Map();
  let chosen;
  const list = html("div", { class: "history" });
  const summary = hint("");

  const setChosen = (entry) => {
    chosen = entry;
    for (const [other, control] of buttons) control.ariaPressed = other === entry;
    const bytes = bytesOf([...buttons.keys()]);
    const bounds = `The newest ${MAX_RESULTS}, up to ${formatBytes(MAX_BYTES)}, stay until you reload or close the page.`;
    summary.textContent = `${buttons.size} kept${bytes ? `, ${formatBytes(bytes)}` : ""}. ${bounds}`;
    removal.ariaDisabled = !chosen;
    node.hidden = !buttons.size;
  };
  const choose = (entry) => {
    setChosen(entry);
    onChoose(entry);
  };
  const forget = (entry) => {
    const control = buttons.get(entry);
    show(control);
    control.remove();
    buttons.delete(entry);
  };
  const add = (entry) => {
    const thumbnails = entry.thumbnails && html("span", { class: "thumbnails" }, entry.thumbnails.map((file) => image(file, "")));
    const lines = [html("span", {}, entry.title), html("span", { class: "faint" }, entry.note)];
    buttons.set(entry, html("button", { title: entry.title, onclick: () => choose(entry) }, thumbnails, lines));
    list.prepend(buttons.get(entry));
    const isOver = () => buttons.size > MAX_RESULTS || bytesOf([...buttons.keys()]) > MAX_BYTES;
    while (buttons.size > 1 && isOver()) forget(buttons.keys().next().value);
    setChosen(entry);
  };
  const remove = () => {
    if (!chosen) return;
    const index = [...buttons.keys()].indexOf(chosen);
    forget(chosen);
    choose([...buttons.keys()][Math.max(index - 1, 0)]);
  };
  const removal = button("Remove selected", remove);
  const node = card("This visit", list, html("div", { class: "row spread" }, summary, removal));
  setChosen();
  return { card: node, add, choose };
}
