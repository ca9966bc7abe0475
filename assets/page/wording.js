// The server's errors and warnings in the page's words. The server writes them for callers of its API.

import { formatBytes, html } from "./dom.js";

/** Refusals that the page cannot foresee, each with the sentence that replaces it. */
const REWORDINGS = [
  [
    /after a prompt of (\d+) tokens would pass the context length of (\d+)/,
    (prompt, context) => `Max tokens must be a whole number from 1 to ${context - prompt}, since the text so far takes ${prompt} of the model's ${context}.`,
  ],
  [/has (\d+) tokens, which leave no room in the context length of (\d+)/, (prompt, context) => `The text so far has ${prompt} tokens, and must have fewer than ${context}.`],
  [/cannot fit the context length of (\d+)/, (context) => `The text so far is too long. It must have fewer than ${context} tokens.`],
  [
    /has (\d+) bytes to return, and this server's \w+ is (\d+)/,
    (bytes, limit) => `The result would take ${formatBytes(bytes)}, and this server returns at most ${formatBytes(limit)}. Ask for fewer or smaller samples.`,
  ],
  [/^(\d+) steps at shift (\S+): sigmas/, (steps, shift) => `At a shift of ${shift}, some of the ${steps} steps would remove no noise. Use a shift nearer to 1, or fewer steps.`],
  [/teacache has no coefficients/, () => "TeaCache is not calibrated for this model."],
  [/mask .*is empty.*paint at least (\d+)x/, (side) => `The mask is too small. Paint at least ${side} × ${side} pixels of the result.`],
  [/mask is empty once it is scaled and cropped to (\d+)x(\d+)/, (width, height) => `Nothing is left of the mask once the image is cropped to ${width} × ${height}.`],
  [/there is no lora adapter `(.*)`/s, (name) => `The adapter ${name} is no longer loaded.`],
  [/the engine is (asleep|falling asleep)/, (state) => `The request was refused, because the engine was ${state}.`],
];

/** For any other message. */
const NAMES = {
  num_inference_steps: "steps",
  num_frames: "frames",
  samples_per_prompt: "group size",
  guidance_scale: "guidance",
  cfg_scale: "CFG scale",
  true_cfg_scale: "true CFG scale",
  embedded_guidance: "guidance",
  flow_shift: "shift",
  negative_prompt: "negative prompt",
  noise_level: "noise level",
  "sde.noise_level": "noise level",
  "sde.steps": "the SDE steps",
  boundary_ratio: "the boundary between the experts",
  teacache: "TeaCache",
  enable_teacache: "TeaCache",
  partial_images: "previews",
  mask_image: "the mask",
  input_reference: "the first frame",
  input_ids: "the text",
  max_new_tokens: "max tokens",
  max_tokens: "max tokens",
  top_p: "top-p",
  lora: "adapter",
};

/** Options of the server that bound a request, such as max_pixels and memory_budget_bytes. */
const LIMIT = /(?<=this server's )\w+_\w+/g;

/** @type {(message: string) => string} */
export function inOwnWords(message) {
  for (const [pattern, reword] of REWORDINGS) {
    const found = message.match(pattern);
    if (found) return reword(...found.slice(1));
  }
  const rename = (word, name) => (Object.hasOwn(NAMES, name) ? NAMES[name] : word);
  const text = message.replace(LIMIT, "limit").replace(/`?\b((?:sde\.)?\w+)`?/g, rename);
  return text.replace(/^./, (letter) => letter.toUpperCase()).replace(/(?<![.?…])$/, ".");
}

/** @type {(messages?: string[]) => HTMLElement[]} */
export const warnings = (messages = []) => messages.map((message) => html("p", { class: "warning" }, inOwnWords(message)));
