// Choosing an adapter and its strength among those that the server has loaded.

import { callJson } from "./api.js";
import { dropdown, numberBox } from "./boxes.js";
import { html } from "./dom.js";
import { poll } from "./poll.js";
import { decimal } from "./ranges.js";

const POLL_MS = 2000;
const TIMEOUT_MS = 10_000;

/** A choice is empty for the default, NONE, or an adapter's name after NAMED. */
const NONE = "none";
const NAMED = "adapter:";

/** @typedef {{name: string, scale: number}[]} Adapters */

const listeners = [];
let loaded = [];
/** By name, the strength that each was loaded with or last active at. */
let strengths = new Map();

/** @type {(signal?: AbortSignal) => Promise<string[]>} */
async function readNames(signal) {
  const { data } = await callJson("v1/models", { signal, timeoutMs: TIMEOUT_MS });
  strengths = new Map(data.map(({ adapter, scale }) => [adapter, scale]));
  return data.flatMap((model) => model.adapter ?? []);
}

/** @type {(names?: string[]) => void} */
function setLoaded(names = loaded) {
  if (JSON.stringify(names) === JSON.stringify(loaded)) return;
  loaded = names;
  listeners.forEach((listener) => listener());
}

poll(readNames, ({ value }) => setLoaded(value), { intervalMs: POLL_MS });

/** @type {(choice?: string) => string | undefined} */
const nameOf = (choice) => (choice?.startsWith(NAMED) ? choice.slice(NAMED.length) : undefined);

/** @type {(choice?: string) => number} */
const usualStrength = (choice) => strengths.get(nameOf(choice)) ?? 1;

/** Only an adapter that is chosen by name takes a strength. */
export const takesStrength = (choice) => nameOf(choice) !== undefined;

/**
 * The boxes `lora` and `lora_scale`.
 * @type {(side?: import("./settings.js").Side) => HTMLElement[]}
 */
export function adapterBoxes({ prefix = "", suffix = "", inherited } = {}) {
  const offer = (chosen) => {
    const isGone = takesStrength(chosen) && !loaded.includes(nameOf(chosen));
    select.replaceChildren(
      html("option", { value: "" }, inherited ?? (loaded.length ? "Default" : "None loaded")),
      ...(loaded.length || chosen === NONE ? [html("option", { value: NONE }, "None")] : []),
      ...loaded.map((name) => html("option", { value: NAMED + name }, name)),
      // The choice stays, since falling back to another would change the results unasked.
      ...(isGone ? [html("option", { value: chosen }, `${nameOf(chosen)} (unloaded)`)] : []),
    );
    select.value = chosen ?? "";
    showUsualStrength();
  };
  const strength = numberBox(`Strength${suffix}`, `${prefix}lora_scale`, "", decimal());
  const showUsualStrength = () => (strength.querySelector("input").placeholder = inherited ?? usualStrength(select.value));
  const check = (choice) => takesStrength(choice) && !loaded.includes(nameOf(choice)) && "must be one that is still loaded";
  // The list is read again, in case the chosen one has gone since. If that fails, so will the request.
  const reread = async () => takesStrength(select.value) && setLoaded(await readNames().catch(() => loaded));
  const chooser = dropdown(`Adapter${suffix}`, `${prefix}lora`, {}, { check, write: offer, loaded: reread });
  const select = chooser.querySelector("select");
  select.addEventListener("change", showUsualStrength);
  listeners.push(() => offer(select.value));
  offer();
  return [chooser, strength];
}

/**
 * A request's `lora` for the values of those boxes. It is undefined for the server's default.
 * @type {(choice?: string, scale?: number) => Adapters | undefined}
 */
export function chosenAdapters(choice, scale = usualStrength(choice)) {
  if (choice !== undefined) return choice === NONE ? [] : [{ name: nameOf(choice), scale }];
}

/**
 * What an image or video request runs with now if it names no adapter, or undefined if none is loaded.
 * @type {(signal: AbortSignal) => Promise<Adapters | undefined>}
 */
export async function defaultAdapters(signal) {
  const { lora } = (await callJson("model_info", { signal })).defaults;
  return lora.length || loaded.length ? lora : undefined;
}

/** @type {(adapters: Adapters) => string} */
export const describeAdapters = (adapters) => adapters.map(({ name, scale }) => `${name} × ${scale}`).join(", ") || "None";
