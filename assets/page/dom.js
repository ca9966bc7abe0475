// Elements and forms. Strings always become text nodes, never markup.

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

/** @type {(texts?: string[]) => HTMLElement[]} */
export const warnings = (texts = []) => texts.map((text) => html("p", { class: "warning" }, text));

/** @type {(file: Blob, name: string) => HTMLElement} */
export const download = (file, name) =>
  html("a", { href: URL.createObjectURL(file), download: name }, "Download");

/** @type {(label: string, name: string, attributes?: Object) => HTMLElement} */
export const field = (label, name, attributes = {}) =>
  html("label", {}, label, html("input", { name, ...attributes }));

/**
 * An empty field takes the server's default, which is shown as the placeholder.
 * @type {(label: string, name: string, placeholder?: number | string, attributes?: Object) => HTMLElement}
 */
export const number = (label, name, placeholder, attributes = {}) =>
  field(label, name, { type: "number", placeholder, min: 0, ...attributes });

/** JavaScript would round a seed above MAX_SAFE_INTEGER. */
export const seed = () => number("Seed", "seed", "random", { max: Number.MAX_SAFE_INTEGER });

/** @type {(label: string, name: string, text?: string, attributes?: Object) => HTMLElement} */
export const textArea = (label, name, text, attributes = {}) =>
  html("label", {}, label, html("textarea", { name, rows: 3, ...attributes }, text));

/** @type {(label: string, name: string, checked?: boolean) => HTMLElement} */
export const checkbox = (label, name, checked) =>
  html("label", {}, html("input", { type: "checkbox", name, checked }), label);

/** @type {(label: string, name: string, options: string[]) => HTMLElement} */
export const dropdown = (label, name, options) =>
  html("label", {}, label, html("select", { name }, options.map((option) => html("option", {}, option))));

/**
 * The fields that have a value.
 * @type {(form: HTMLFormElement) => Object}
 */
export function values(form) {
  const read = (input) =>
    ({ number: input.valueAsNumber, checkbox: input.checked, file: input.files?.[0] })[input.type] ??
    input.value;
  const given = [...form.elements].filter((input) => input.name && input.value !== "");
  return Object.fromEntries(given.map((input) => [input.name, read(input)]));
}

/**
 * A form that runs one task at a time. Ctrl+Enter starts it and Escape, or an `abort` event, cancels it.
 * @param {string} verb
 * @param {Child[]} fields
 * @param {(values: Object, signal: AbortSignal) => Promise<string | void>} run
 * @returns {HTMLFormElement}
 */
export function taskForm(verb, fields, run) {
  let running = null;
  // The buttons use `ariaDisabled`, because `disabled` would drop the keyboard focus.
  const start = html("button", { class: "primary" }, verb);
  const cancel = html("button", { type: "button", onclick: () => running?.abort() }, "Cancel");
  const status = html("p", { role: "status", class: "faint" });
  const failure = html("p", { role: "alert", class: "error" });
  const setState = (controller, text) => {
    running = controller;
    start.ariaDisabled = Boolean(running);
    cancel.ariaDisabled = !running;
    status.textContent = text;
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    const began = performance.now();
    failure.textContent = "";
    setState(new AbortController(), "Working…");
    try {
      const note = await run(values(form), running.signal);
      setState(null, `Done in ${((performance.now() - began) / 1000).toFixed(1)} s. ${note ?? ""}`);
    } catch (error) {
      if (!running.signal.aborted) failure.textContent = error.message;
      setState(null, running.signal.aborted ? "Cancelled." : "");
    }
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    if (event.key === "Escape") running?.abort();
  };
  const buttons = html("div", { class: "row" }, start, cancel);
  const form = html("form", { class: "card", onsubmit, onkeydown }, fields, buttons, status, failure);
  form.addEventListener("abort", () => running?.abort());
  setState(null, "");
  return form;
}
