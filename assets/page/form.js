// A form that checks its boxes, runs one task at a time, and shows how the task and the engine are doing.

import { boxesOf } from "./boxes.js";
import { button, html, update } from "./dom.js";
import { refreshState, watchState } from "./state.js";
import { inOwnWords } from "./wording.js";

/** @typedef {import("./boxes.js").Box} Box */

/**
 * @typedef {Object} Task
 * @property {AbortSignal} signal
 * @property {(fraction: number) => void} report Until this is called, the progress bar is indeterminate.
 */

/** @type {(form: HTMLFormElement) => Box[]} */
const enabledBoxes = (form) => boxesOf(form).filter(({ control }) => !control.matches(":disabled"));

/** @type {(form: HTMLFormElement) => Box[]} */
const markedBoxes = (form) => boxesOf(form).filter(({ control }) => control.ariaInvalid);

/**
 * The values of the boxes that are enabled and not empty.
 * @type {(form: HTMLFormElement) => Object}
 */
function valuesOf(form) {
  const entries = enabledBoxes(form).map((box) => [box.control.name, box.read()]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

/**
 * Sets the boxes in `names`, or else all of them. One that has no value in `values` is emptied.
 * @type {(form: HTMLFormElement, values: Object, names?: string[]) => void}
 */
export function fill(form, values, names) {
  for (const { control, write } of boxesOf(form)) {
    if (!names || names.includes(control.name)) write(values[control.name]);
  }
  form.dispatchEvent(new Event("input"));
}

/** @type {(form: HTMLFormElement, boxes: Box[]) => void} */
function check(form, boxes) {
  const values = valuesOf(form);
  for (const { label, control, check, mark } of boxes) {
    const problem = !control.matches(":disabled") && check?.(values[control.name], values);
    mark(problem && `${label} ${problem}.`);
  }
}

/** @type {(form: HTMLFormElement, error: import("./api.js").Refusal) => void} */
function blame(form, { param, message }) {
  for (const { control, params = [], mark } of enabledBoxes(form)) {
    if ([control.name, ...params].includes(param)) mark(inOwnWords(message));
  }
}

/**
 * Ctrl+Enter starts the task, and Escape or an `abort` event cancels it.
 * @param {string} verb
 * @param {import("./dom.js").Child[]} fields
 * @param {(values: Object, task: Task) => Promise<string | void>} run Returns a note for the status line.
 * @param {(controls: HTMLFormControlsCollection, values: Object) => void} [adjust] Fits boxes to the others' values.
 * @returns {HTMLFormElement}
 */
export function taskForm(verb, fields, run, adjust) {
  let running = null;
  // The buttons use `ariaDisabled`, because `disabled` would drop the keyboard focus.
  const start = html("button", { class: "primary" }, verb);
  const cancel = button("Cancel", () => running?.abort());
  const progress = html("progress", { "aria-label": "Progress" });
  const status = html("p", { role: "status", class: "faint" });
  const notice = html("p", { class: "warning" });
  const failure = html("p", { role: "alert", class: "error" });
  const correction = html("p", { class: "error" });

  const setState = (controller, text) => {
    running = controller;
    start.ariaDisabled = Boolean(running);
    cancel.ariaDisabled = !running;
    progress.hidden = !running;
    progress.removeAttribute("value");
    status.textContent = text;
  };
  const showMarks = () => {
    const labels = markedBoxes(form).map(({ label }) => label);
    correction.textContent = labels.length ? `Check ${new Intl.ListFormat("en-GB").format(labels)}.` : "";
    return labels.length > 0;
  };
  const goToMark = () => {
    const marked = markedBoxes(form);
    for (const { control } of marked) control.closest("details")?.setAttribute("open", "");
    marked[0].control.focus();
    marked[0].control.scrollIntoView({ block: "center" });
  };

  /** Returns the text for the status line. */
  const attempt = async (signal) => {
    const began = performance.now();
    await Promise.all(boxesOf(form).map((box) => box.loaded?.()));
    check(form, boxesOf(form));
    if (showMarks()) return goToMark();
    try {
      const note = await run(valuesOf(form), { signal, report: (fraction) => (progress.value = fraction) });
      return `Done in ${((performance.now() - began) / 1000).toFixed(1)} s. ${note ?? ""}`;
    } catch (error) {
      if (signal.aborted) return "Cancelled.";
      refreshState();
      blame(form, error);
      if (showMarks()) return goToMark();
      failure.textContent = inOwnWords(error.message);
    }
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    failure.textContent = "";
    setState(new AbortController(), "Working…");
    setState(null, (await attempt(running.signal)) ?? "");
  };
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    if (event.key === "Escape") running?.abort();
  };
  const oninput = () => {
    adjust?.(form.elements, valuesOf(form));
    check(form, markedBoxes(form));
    showMarks();
  };

  const buttons = html("div", { class: "row" }, start, cancel, status);
  const actions = html("div", { class: "actions stack" }, notice, buttons, progress, correction, failure);
  const form = html("form", { class: "card", novalidate: true, onsubmit, onkeydown, oninput }, fields, actions);
  form.addEventListener("abort", () => running?.abort());
  setState(null, "");
  oninput();

  let wasUnready = false;
  watchState(({ name, sentence }) => {
    update(notice, ["ready", "unknown"].includes(name) ? "" : sentence);
    // A refusal would otherwise outlast its cause.
    if (name === "ready" && wasUnready) failure.textContent = "";
    if (name !== "unknown") wasUnready = name !== "ready";
  });
  return form;
}
