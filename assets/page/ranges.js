// What each kind of box may hold, by the limits in /model_info, and how that is said.

/** @typedef {import("./boxes.js").Options} Options */

/** The engine computes in f32. */
const LARGEST_NUMBER = 3.4e38;

/** What the server's MP4 encoder takes. */
const MP4 = { minSide: 16, maxSide: 3840, maxShorterSide: 2160, maxFps: 60 };

const isAmong = (value, min, max, step = 1) => value >= min && value <= max && (value - min) % step === 0;
const roundDown = (value, multiple) => Math.floor(value / multiple) * multiple;

/**
 * `fallback` is what an empty box stands for. A server's limit can be below a model's default.
 * @type {(min: number, max: number, fallback?: number) => Options}
 */
export function wholeNumber(min, max, fallback = min) {
  const check = (value = fallback) => !isAmong(value, min, max) && `must be a whole number from ${min} to ${max}`;
  return { min, max, step: 1, check };
}

/** @type {(bounds?: {min?: number, above?: number, max?: number}) => Options} */
export function decimal({ min, above, max } = {}) {
  let range = "";
  if (above !== undefined) range = ` above ${above}${max === undefined ? "" : ` and at most ${max}`}`;
  else if (min !== undefined) range = max === undefined ? `, ${min} or more` : ` from ${min} to ${max}`;
  const check = (value) => {
    if (Number.isNaN(value) || value < min || value <= above || value > max) return `must be a number${range}`;
    return Math.abs(value) > LARGEST_NUMBER && `must be a number from ${min ?? above ?? -LARGEST_NUMBER} to ${LARGEST_NUMBER}`;
  };
  return { min: min ?? above, max, check };
}

/**
 * A side's range depends on the other side, since the server limits their product.
 * @type {(name: "width" | "height", limits: Object, defaults: Object, isMp4?: boolean) => Options}
 */
export function side(name, { size_multiple: step, max_side, max_pixels }, defaults, isMp4 = false) {
  const otherName = name === "width" ? "height" : "width";
  const min = isMp4 ? Math.ceil(MP4.minSide / step) * step : step;
  const largestBeside = (other) => {
    const encodable = isMp4 ? (other > MP4.maxShorterSide ? MP4.maxShorterSide : MP4.maxSide) : Infinity;
    return roundDown(Math.min(max_side, max_pixels / other, encodable), step);
  };
  const max = largestBeside(min);
  const check = (value, values) => {
    // The side that was typed takes the blame for an area that is too large.
    if (value === undefined && values[otherName] !== undefined) return;
    const other = values[otherName] ?? defaults[otherName];
    const largest = isAmong(other, min, max, step) ? largestBeside(other) : max;
    if (isAmong(value ?? defaults[name], min, largest, step)) return;
    return `must be a multiple of ${step}, from ${min} to ${largest}${largest < max ? ` when the ${otherName} is ${other}` : ""}`;
  };
  return { min, max, step, check, params: ["size"] };
}

/** @type {(limits: Object, fallback: number) => Options} */
export function frames({ frame_stride: step, max_frames }, fallback) {
  const max = roundDown(max_frames - 1, step) + 1;
  const check = (value = fallback) => !isAmong(value, 1, max, step) && `must be 1 more than a multiple of ${step}, from 1 to ${max}`;
  return { min: 1, max, step, check };
}

export const fps = wholeNumber(1, MP4.maxFps);

/**
 * On the image and video routes, the samples take the seeds that follow this one, and those must fit too.
 * @type {(limits: Object) => import("./boxes.js").Check}
 */
export const seed = ({ max_seed, max_samples }) => (value, { n }) => {
  const samples = isAmong(n, 1, max_samples) ? n : 1;
  const max = BigInt(max_seed) - BigInt(samples - 1);
  if (value === undefined || (typeof value === "bigint" && value <= max)) return;
  return `must be a whole number from 0 to ${max}${samples > 1 ? ` for ${samples} samples` : ""}`;
};

/** @type {(limits: Object, isRequired?: boolean) => import("./boxes.js").Check} */
export const prompt = ({ max_prompt_bytes = Infinity }, isRequired = false) => (text = "") => {
  if (isRequired && !text.trim()) return "must not be empty";
  const bytes = new TextEncoder().encode(text).length;
  return bytes > max_prompt_bytes && `must be at most ${max_prompt_bytes} bytes long, not ${bytes}`;
};

/**
 * Only the server can count the prompt's tokens, so it is left to say how many remain.
 * @type {(contextLength: number) => Options}
 */
export function maxTokens(contextLength) {
  const why = `must be a whole number from 1 to what the text so far leaves of the model's ${contextLength}`;
  return { min: 1, step: 1, check: (value = 1) => !isAmong(value, 1, Number.MAX_SAFE_INTEGER) && why };
}

export const temperature = decimal({ min: 0, max: 100 });
