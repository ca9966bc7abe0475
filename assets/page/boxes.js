// The boxes of a form: how each is read, checked and marked.

import { html } from "./dom.js";

/**
 * Says what is wrong with a value, as the rest of a sentence that opens with the box's label.
 * `value` is undefined for an empty box, and `values` has those of the whole form.
 * @typedef {(value: any, values: Object) => string | false | undefined} Check
 */

/**
 * @typedef {Object} Box
 * @property {string} label
 * @property {HTMLElement} control Its `name` is the key of its value.
 * @property {() => any} read
 * @property {(value: any) => void} write
 * @property {Check} [check]
 * @property {string[]} [params] Other names by which the server's errors blame it.
 * @property {() => Promise<void>} [loaded] Resolves once its value can be read.
 * @property {(message?: string) => void} mark Without a message, removes the mark.
 */

/** @typedef {{check?: Check, params?: string[]} & Object<string, any>} Options The rest are attributes. */

/** @type {WeakMap<Element, Box>} */
const boxes = new WeakMap();
let count = 0;

/** @type {(form: HTMLFormElement) => Box[]} */
export const boxesOf = (form) => [...form.elements].map((control) => boxes.get(control)).filter(Boolean);

/**
 * Makes a box of `parts.control`, which is somewhere in `children`.
 * @type {(parts: Omit<Box, "mark">, ...children: import("./dom.js").Child[]) => HTMLElement}
 */
export function box(parts, ...children) {
  const { control } = parts;
  const problem = html("p", { id: `problem-${++count}`, class: "problem" });
  const mark = (message) => {
    problem.textContent = message || "";
    control.ariaInvalid = message ? "true" : null;
  };
  control.setAttribute("aria-describedby", problem.id);
  boxes.set(control, { ...parts, mark });
  return html("div", { class: "box" }, children, problem);
}

/** @type {(label: string, control: HTMLElement, parts: Partial<Box>) => HTMLElement} */
function labelled(label, control, parts) {
  const read = () => control.value || undefined;
  const write = (value) => (control.value = value ?? "");
  return box({ label, control, read, write, ...parts }, html("label", {}, label, control));
}

/** @type {(label: string, name: string, options?: Options) => HTMLElement} */
export const textBox = (label, name, { check, params, ...attributes } = {}) =>
  labelled(label, html("input", { name, autocomplete: "off", ...attributes }), { check, params });

/** @type {(label: string, name: string, options?: Options) => HTMLElement} */
export const textArea = (label, name, { check, params, value, ...attributes } = {}) =>
  labelled(label, html("textarea", { name, rows: 3, ...attributes }, value), { check, params });

/**
 * Its value is NaN if the text is not a number. An empty box takes the default, which is its placeholder.
 * @type {(label: string, name: string, placeholder: number | string, options: Options) => HTMLElement}
 */
export function numberBox(label, name, placeholder, { check, params, ...attributes }) {
  const control = html("input", { type: "number", name, placeholder, step: "any", ...attributes });
  const read = () => (control.value || control.validity.badInput ? control.valueAsNumber : undefined);
  return labelled(label, control, { read, check, params });
}

/**
 * Its value is a BigInt, as a number would round a large seed, or else the text that is not one.
 * @type {(check: Check) => HTMLElement}
 */
export function seedBox(check) {
  const control = html("input", { name: "seed", placeholder: "random", inputmode: "numeric", autocomplete: "off" });
  const read = () => (/^\s*\d+\s*$/.test(control.value) ? BigInt(control.value) : control.value.trim() || undefined);
  return html("div", { class: "wide" }, labelled("Seed", control, { read, check }));
}

/** The page draws the seed for an empty box, so that it can use it twice and show it in the code. */
export const randomSeed = () => BigInt(crypto.getRandomValues(new Uint32Array(1))[0]);

/** @type {(label: string, name: string, options?: Options) => HTMLElement} */
export function checkbox(label, name, { check, params, ...attributes } = {}) {
  const control = html("input", { type: "checkbox", name, ...attributes });
  const parts = { label, control, check, params, read: () => control.checked, write: (value) => (control.checked = value) };
  return box(parts, html("label", {}, control, label));
}

/**
 * `choices` has the label of each value. The value "" counts as empty.
 * @type {(label: string, name: string, choices: Object<string, string>, parts?: Partial<Box>) => HTMLElement}
 */
export function dropdown(label, name, choices, parts = {}) {
  const options = Object.entries(choices).map(([value, text]) => html("option", { value }, text));
  return labelled(label, html("select", { name }, options), parts);
}

/** @type {(...children: import("./dom.js").Child[]) => HTMLElement} */
export const pairs = (...children) => html("div", { class: "pairs" }, children);
