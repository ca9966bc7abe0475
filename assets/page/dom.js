// Elements. Strings always become text nodes, never markup.

/** @typedef {Node | string | number | false | null | undefined | Child[]} Child */

/** @type {(children: Child[]) => (Node | string)[]} */
const nodes = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** @type {<T extends Element>(node: T, attributes: Object, children: Child[]) => T} */
function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...nodes(children));
  return node;
}

/** @type {(tag: string, attributes?: Object, ...children: Child[]) => HTMLElement} */
export const html = (tag, attributes = {}, ...children) =>
  populate(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes?: Object, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes = {}, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Replaces a node's children, and revokes the blob URLs of the old ones.
 * @type {(node: Element, ...children: Child[]) => void}
 */
export function show(node, ...children) {
  for (const child of node.querySelectorAll("[src^='blob:'], [href^='blob:']")) {
    URL.revokeObjectURL(child.src ?? child.href);
  }
  node.replaceChildren(...nodes(children));
}

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", {}, title), children);

/** @type {(values: Object<string, Child>) => HTMLElement} */
export function definitionList(values) {
  const known = Object.entries(values).filter(([, value]) => value != null);
  const entry = ([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value));
  return html("dl", {}, known.map(entry));
}

/** @type {(label: string, table: HTMLElement) => HTMLElement} */
export const scrollRegion = (label, table) =>
  html("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": label }, table);

/** @type {(headings: string[], rows: Child[][]) => HTMLElement} */
export function table(headings, rows) {
  const line = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, line("th", headings), rows.map((cells) => line("td", cells)));
}

/** @type {(text: string) => HTMLElement} */
export const hint = (text) => html("p", { class: "faint" }, text);

/** @type {(label: string, onclick: () => void, attributes?: Object) => HTMLButtonElement} */
export const button = (label, onclick, attributes = {}) => html("button", { type: "button", onclick, ...attributes }, label);

/** @type {(label: string, name: string, attributes?: Object) => HTMLElement} */
export const field = (label, name, attributes = {}) =>
  html("label", {}, label, html("input", { name, ...attributes }));

/** @type {(file: Blob, alt: string) => HTMLImageElement} */
export const image = (file, alt) => html("img", { src: URL.createObjectURL(file), alt });

/** @type {(file: Blob, name: string, label?: string) => HTMLElement} */
export const download = (file, name, label = "Download") =>
  html("a", { href: URL.createObjectURL(file), download: name }, label);

/**
 * Text that has not changed is left alone, so that it stays selected and screen readers do not repeat it.
 * @type {(node: Element, content: Element | string) => void}
 */
export function update(node, content) {
  if (node.textContent !== (content.textContent ?? content)) show(node, content);
}

/** @type {(bytes: number) => string} */
export function formatBytes(bytes) {
  if (bytes < 1e6) return `${Math.ceil(bytes / 1e3)} kB`;
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}
