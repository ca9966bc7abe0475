// The settings of the Generate view: its boxes, and the requests that their values stand for.

import { adapterBoxes, chosenAdapters, describeAdapters, takesStrength } from "./adapters.js";
import { checkbox, dropdown, numberBox, pairs, seedBox, textArea, textBox } from "./boxes.js";
import { hint, html } from "./dom.js";
import { inputBoxes } from "./inputs.js";
import * as ranges from "./ranges.js";

/** The server's, for image-to-image without a mask. */
const DEFAULT_STRENGTH = 0.6;

/**
 * How one side of a comparison names and labels its boxes. `inherited` is shown in those that are empty.
 * @typedef {{prefix: string, suffix: string, inherited?: string}} Side
 */

/** @type {Side} */
const A = { prefix: "", suffix: "" };

/** @type {Side} */
export const B = { prefix: "b_", suffix: " in B", inherited: "as in A" };

const takesTrueCfg = (defaults) => defaults.embedded_guidance != null || defaults.guidance_scale == null;
const takesImageStrength = (defaults) => ["start", "reference"].includes(defaults.image);
const defaultStrength = (defaults, hasMask) => (defaults.image === "start" && !hasMask ? DEFAULT_STRENGTH : 1);

/**
 * The boxes that the sides of a comparison may differ in. The size is not among them, since it changes a seed's noise.
 * @type {(model: Object, side: Side) => Object<string, import("./dom.js").Child>}
 */
function comparableBoxes({ defaults, limits, served_model_name }, side) {
  const { prefix, suffix, inherited } = side;
  const number = (label, name, fallback, range) => numberBox(label + suffix, prefix + name, inherited ?? fallback, range);
  const scale = ranges.decimal({ min: 0 });
  const example = served_model_name === "demo" && !inherited ? "a red circle" : "";
  const more = [
    textBox(`Negative prompt${suffix}`, `${prefix}negative_prompt`, {
      placeholder: inherited ?? defaults.negative_prompt,
      title: (inherited ?? defaults.negative_prompt) && "Type a space for none",
      check: ranges.prompt(limits),
    }),
    pairs(
      number("Shift", "flow_shift", defaults.shift ?? "the model's", ranges.decimal({ above: 0 })),
      takesTrueCfg(defaults) && number("True CFG scale", "true_cfg_scale", defaults.cfg_scale, scale),
    ),
    inherited
      ? dropdown(`TeaCache${suffix}`, `${prefix}enable_teacache`, { "": inherited, on: "On", off: "Off" })
      : checkbox("Skip steps with TeaCache", "enable_teacache"),
  ];
  return {
    prompt: textArea(`Prompt${suffix}`, `${prefix}prompt`, {
      value: example,
      placeholder: inherited,
      rows: inherited ? 1 : 2,
      check: ranges.prompt(limits, !inherited),
    }),
    sampling: [
      number("Steps", "num_inference_steps", defaults.steps, ranges.wholeNumber(1, limits.max_steps, inherited ? 1 : defaults.steps)),
      defaults.guidance_scale != null && number("Guidance", "guidance_scale", defaults.guidance_scale, scale),
    ],
    adapter: pairs(adapterBoxes(side)),
    strength: takesImageStrength(defaults) && number("Denoising strength", "strength", 1, ranges.decimal({ above: 0, max: 1 })),
    more: html("details", {}, html("summary", {}, `More${suffix}`), html("div", { class: "stack" }, more)),
  };
}

/**
 * The values of each side: one, or for a comparison two.
 * @type {(values: Object) => Object[]}
 */
export function sidesOf({ compare, ...values }) {
  const [a, b] = [{}, {}];
  for (const [name, value] of Object.entries(values)) {
    if (name.startsWith(B.prefix)) b[name.slice(B.prefix.length)] = value;
    else a[name] = value;
  }
  if (b.enable_teacache) b.enable_teacache = b.enable_teacache === "on";
  return compare ? [a, { ...a, ...b }] : [a];
}

/** @type {import("./boxes.js").Check} */
function checkComparison(isOn, values) {
  const [a, b] = sidesOf(values);
  return isOn && Object.keys(b).every((name) => a[name] === b[name]) && "needs a value in B that differs from A's";
}

/** @type {(model: Object) => import("./dom.js").Child[]} */
export function settingBoxes(model) {
  const { defaults, limits, is_image_gen } = model;
  const [a, b] = [A, B].map((side) => comparableBoxes(model, side));
  const side = (label, name) => numberBox(label, name, defaults[name], ranges.side(name, limits, defaults, !is_image_gen));
  const explanation = hint("A is the settings above. B changes only what you fill in here, and uses the same seeds.");
  const boxesOfB = [explanation, b.prompt, b.strength, pairs(b.sampling), b.adapter, b.more];
  const sideB = html("fieldset", { name: "side_b", class: "stack", "aria-label": "Settings of B" }, boxesOfB);
  return [
    a.prompt,
    inputBoxes(model),
    a.strength,
    pairs(side("Width", "width"), side("Height", "height"), a.sampling),
    pairs(
      numberBox("Samples", "n", 1, { ...ranges.wholeNumber(1, limits.max_samples), params: ["samples_per_prompt"] }),
      is_image_gen
        ? numberBox("Previews", "previews", "each step", { ...ranges.wholeNumber(0, limits.max_previews), title: "Each costs a VAE decode" })
        : [numberBox("Frames", "num_frames", defaults.frames, ranges.frames(limits, defaults.frames)), numberBox("FPS", "fps", defaults.fps, ranges.fps)],
      seedBox(ranges.seed(limits)),
    ),
    a.adapter,
    a.more,
    checkbox("Compare two settings", "compare", { check: checkComparison, onchange: () => sideB.scrollIntoView({ block: "nearest" }) }),
    sideB,
  ];
}

/**
 * Disables the boxes that would have no effect, and shows the defaults that depend on the input image.
 * @type {(model: Object, controls: HTMLFormControlsCollection, values: Object) => void}
 */
export function adjustBoxes({ defaults }, controls, { compare, upload, mask }) {
  controls.side_b.hidden = controls.side_b.disabled = !compare;
  controls.lora_scale.disabled = !takesStrength(controls.lora.value);
  controls.b_lora_scale.disabled = !takesStrength(controls.b_lora.value || controls.lora.value);
  for (const name of ["width", "height"]) controls[name].placeholder = upload ? "the image's" : defaults[name];
  if (!controls.strength) return;
  controls.strength.placeholder = defaultStrength(defaults, mask);
  for (const control of [controls.strength, controls.b_strength]) control.closest(".box").hidden = control.disabled = !upload;
}

/**
 * A side's request, without its files. It names even the default adapters, which may have changed when it is repeated.
 * @type {(values: Object, defaultAdapters?: import("./adapters.js").Adapters) => Object}
 */
export function requestOf({ upload, mask, previews, enable_teacache, lora, lora_scale, ...body }, defaultAdapters) {
  const adapters = chosenAdapters(lora, lora_scale) ?? defaultAdapters;
  return { ...body, ...(enable_teacache && { enable_teacache }), ...(adapters && { lora: adapters }) };
}

/**
 * What a side ran with, by label.
 * @type {(model: Object, body: Object, values: Object, output: import("./jobs.js").Output) => Object<string, string | number>}
 */
export function describeSettings({ defaults, is_image_gen }, body, { upload, mask }, output) {
  return {
    Prompt: body.prompt,
    "Negative prompt": (body.negative_prompt ?? defaults.negative_prompt)?.trim() || undefined,
    Size: output.size.replace("x", " × "),
    Frames: is_image_gen ? undefined : `${body.num_frames ?? defaults.frames} at ${body.fps ?? defaults.fps} FPS`,
    Steps: body.num_inference_steps ?? defaults.steps,
    Guidance: body.guidance_scale ?? defaults.guidance_scale,
    "True CFG scale": takesTrueCfg(defaults) ? body.true_cfg_scale ?? defaults.cfg_scale : undefined,
    Shift: body.flow_shift ?? "Default",
    Adapter: describeAdapters(body.lora ?? []),
    "Denoising strength": upload && takesImageStrength(defaults) ? body.strength ?? defaultStrength(defaults, mask) : undefined,
    TeaCache: body.enable_teacache ? "On" : "Off",
    "Weight version": output.weightVersion,
  };
}
