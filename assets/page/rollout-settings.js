// The settings of the Rollouts view: its boxes, and the request that their values stand for.

import { adapterBoxes, chosenAdapters, takesStrength } from "./adapters.js";
import { checkbox, dropdown, numberBox, pairs, seedBox, textArea, textBox } from "./boxes.js";
import { html } from "./dom.js";
import * as ranges from "./ranges.js";

const RULES = { flow: "flow", dance: "dance", cps: "cps", none: "none" };

/** @typedef {import("./boxes.js").Check} Check */

const lines = (text = "") => text.split("\n").filter((line) => line.trim());

/**
 * The steps of a text such as "0, 3-5" in rising order, or undefined if it is not of that form.
 * @type {(text: string) => number[] | undefined}
 */
function stepList(text) {
  const steps = new Set();
  for (const part of text.split(/[\s,]+/).filter(Boolean)) {
    const [, first, last = first] = part.match(/^(\d{1,4})(?:-(\d{1,4}))?$/) ?? [];
    if (!(Number(first) <= Number(last))) return;
    for (let step = Number(first); step <= Number(last); step++) steps.add(step);
  }
  return steps.size ? [...steps].sort((a, b) => a - b) : undefined;
}

/** @type {(model: Object) => import("./dom.js").Child[]} */
function diffusionBoxes({ model_defaults: defaults, limits }) {
  const stepRange = ranges.wholeNumber(1, limits.max_steps, defaults.steps);
  const stepCount = ({ steps }) => (stepRange.check(steps) ? limits.max_steps : steps ?? defaults.steps);
  const scale = ranges.decimal({ min: 0 });

  /** @type {Check} Without noise, only cps has a log-probability. */
  const checkNoise = (level, { rule }) => ranges.decimal(rule === "cps" ? { min: 0, max: 1 } : { above: 0 }).check(level);
  /** @type {Check} */
  const checkSdeSteps = (text, values) =>
    text && !(stepList(text)?.at(-1) < stepCount(values)) && `must be steps or ranges from 0 to ${stepCount(values) - 1}, such as 0, 2-4`;
  /** @type {Check} */
  const checkTeaCache = (threshold, values) => {
    const sdeSteps = values.sde_steps && stepList(values.sde_steps)?.filter((step) => step < stepCount(values));
    const isAllSde = values.rule !== "none" && (!values.sde_steps || sdeSteps?.length === stepCount(values));
    return scale.check(threshold) || (threshold !== undefined && isAllSde && "never skips an SDE step, so leave some steps out of the SDE steps");
  };

  const side = (label, name) => numberBox(label, name, defaults[name], ranges.side(name, limits, defaults));
  return [
    side("Width", "width"),
    side("Height", "height"),
    numberBox("Steps", "steps", defaults.steps, stepRange),
    numberBox(defaults.embedded_guidance == null ? "Guidance" : "True CFG scale", "cfg_scale", defaults.cfg_scale, scale),
    dropdown("Step rule", "rule", RULES),
    numberBox("Noise level", "noise_level", 0.7, { min: 0, check: checkNoise, params: ["sde.noise_level"] }),
    textBox("SDE steps", "sde_steps", { placeholder: "all, or 3-5", check: checkSdeSteps, params: ["sde.steps"] }),
    numberBox("TeaCache", "teacache", "off", { min: 0, check: checkTeaCache }),
    defaults.fps && numberBox("Frames", "frames", defaults.frames, ranges.frames(limits, defaults.frames)),
  ];
}

/** @type {(model: Object) => import("./dom.js").Child[]} */
const languageBoxes = ({ context_length }) => [
  numberBox("Max tokens", "max_new_tokens", 128, ranges.maxTokens(context_length)),
  numberBox("Temperature", "temperature", 1, ranges.temperature),
];

/** @type {(model: Object) => import("./dom.js").Child[]} */
export function rolloutBoxes(model) {
  const { limits, model_type, served_model_name } = model;
  const isDiffusion = model_type === "diffusion";
  const example = served_model_name === "demo" ? "a red circle\na small blue triangle on white" : "";
  /** @type {Check} */
  const checkPrompts = (text) => {
    const prompts = lines(text);
    if (!prompts.length || prompts.length > limits.max_samples) return `must have from 1 to ${limits.max_samples} lines`;
    return prompts.map((prompt) => ranges.prompt(limits)(prompt)).find(Boolean);
  };
  /** @type {Check} The server limits the samples of all groups together. */
  const checkGroupSize = (size, { prompts }) => {
    const count = checkPrompts(prompts) ? 1 : lines(prompts).length;
    const problem = ranges.wholeNumber(1, Math.floor(limits.max_samples / count)).check(size);
    return problem && count > 1 ? `${problem} for ${count} prompts` : problem;
  };
  return [
    textArea("Prompts (one per line)", "prompts", { value: example, check: checkPrompts, params: ["input_ids", "messages"] }),
    pairs(
      html("div", { class: "wide" }, numberBox("Group size", "samples_per_prompt", 1, { value: Math.min(6, limits.max_samples), min: 1, step: 1, check: checkGroupSize })),
      seedBox(ranges.seed(limits)),
      (isDiffusion ? diffusionBoxes : languageBoxes)(model),
    ),
    pairs(adapterBoxes()),
    isDiffusion
      ? checkbox("Share initial noise in each group", "shared_noise", { checked: true })
      : checkbox("Apply the chat template", "chat", { checked: true }),
  ];
}

/**
 * Disables the boxes that would have no effect.
 * @type {(controls: HTMLFormControlsCollection, values: Object) => void}
 */
export function adjustRolloutBoxes(controls, { lora, rule }) {
  controls.lora_scale.disabled = !takesStrength(lora);
  if (rule) controls.noise_level.disabled = controls.sde_steps.disabled = rule === "none";
}

/** @type {(values: Object) => Object} */
export function rolloutRequest({ prompts, rule, noise_level, sde_steps, lora, lora_scale, ...rest }) {
  const body = { prompts: lines(prompts), ...rest, ...(lora && { lora: chosenAdapters(lora, lora_scale) }) };
  if (rule && rule !== "none") {
    body.sde = { rule, ...(noise_level != null && { noise_level }), ...(sde_steps && { steps: stepList(sde_steps) }) };
  }
  return body;
}
