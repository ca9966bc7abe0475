// The Generate view, for images and videos.

import { defaultAdapters } from "./adapters.js";
import { randomSeed } from "./boxes.js";
import { imageCalls, videoCalls } from "./calls.js";
import { card, hint, html, show } from "./dom.js";
import { fill, taskForm } from "./form.js";
import { visitHistory } from "./history.js";
import { readImage, uploadsOf } from "./inputs.js";
import { generateImages, generateVideos } from "./jobs.js";
import { codeCards, differences, pendingCard, resultCard } from "./result.js";
import { B, adjustBoxes, describeSettings, requestOf, settingBoxes, sidesOf } from "./settings.js";

const IMAGES = { generate: generateImages, calls: imageCalls, uploadField: "image" };
const VIDEOS = { generate: generateVideos, calls: videoCalls, uploadField: "input_reference" };

/** @typedef {import("./result.js").Result} Result */

/**
 * Runs the sides at the same time, so that they have the same weights. If one fails, the other is aborted.
 * @param {Object} model
 * @param {Object} values
 * @param {import("./form.js").Task} task
 * @param {ReturnType<pendingCard>} pending
 * @returns {Promise<Result>}
 */
async function generateSides(model, values, { signal, report }, pending) {
  const { generate, calls, uploadField } = model.is_image_gen ? IMAGES : VIDEOS;
  const [uploads, adapters] = await Promise.all([uploadsOf(uploadField, values.upload, values.mask), defaultAdapters(signal)]);
  const bodies = sidesOf(values).map((side) => requestOf(side, adapters));
  const fractions = bodies.map(() => 0);
  const failure = new AbortController();
  const generateSide = async (body, side) => {
    const onProgress = (fraction) => {
      fractions[side] = fraction;
      report(fractions.reduce((sum, part) => sum + part) / fractions.length);
      pending.showProgress(side, fraction);
    };
    try {
      const output = await generate({
        body,
        uploads,
        previews: values.previews ?? model.limits.max_previews,
        signal: AbortSignal.any([signal, failure.signal]),
        onProgress,
        onPreview: (preview) => pending.showPreview(side, preview),
      });
      return { ...output, settings: describeSettings(model, body, values, output), calls: calls(body, uploads) };
    } catch (error) {
      if (side > 0 && B.prefix + error.param in values) error.param = B.prefix + error.param;
      failure.abort();
      throw error;
    }
  };
  return { values, uploads, sides: await Promise.all(bodies.map(generateSide)) };
}

/** @type {(result: Result) => Result & import("./history.js").Entry} */
function historyEntry(result) {
  const { values, uploads, sides } = result;
  const thumbnails = sides.map(({ thumbnail }) => thumbnail);
  const files = [...uploads, ...sides.flatMap(({ samples }) => samples)].map(({ file }) => file);
  const pictures = (values.upload ?? []).map(({ picture }) => picture);
  const note = sides.length > 1 ? `A/B: ${differences(sides).join(", ") || "the same"}` : `Seed ${values.seed}`;
  return { ...result, title: values.prompt, note, thumbnails, files: [...files, ...thumbnails, ...pictures] };
}

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountGenerate(panel, model) {
  const [live, shown, code] = [html("div"), html("div"), html("div", { class: "halves" })];

  const setValues = (values, names) => {
    fill(form, values, names);
    form.elements.prompt.focus();
  };
  const edit = async (file) => setValues({ upload: [await readImage(file)] }, ["upload", "mask"]);
  /** Previews are many times the size of their result, so they are shown only until another is. */
  const display = (result, previews = []) => {
    const actions = { onReuse: () => setValues(result.values), onEdit: model.is_image_gen && edit };
    show(shown, result ? resultCard(result, previews, actions) : card("Result", hint("Nothing yet.")));
    show(code, result && codeCards(result));
    shown.hidden = code.hidden = false;
  };
  const history = visitHistory(display);

  const run = async (values, task) => {
    const pending = pendingCard(sidesOf(values).length);
    show(live, pending.card);
    shown.hidden = code.hidden = true;
    live.scrollIntoView({ block: "nearest" });
    try {
      const entry = historyEntry(await generateSides(model, { ...values, seed: values.seed ?? randomSeed() }, task, pending));
      history.add(entry);
      display(entry, pending.previews);
    } finally {
      show(live);
      shown.hidden = code.hidden = false;
    }
  };
  const form = taskForm("Generate", settingBoxes(model), run, (controls, values) => adjustBoxes(model, controls, values));
  display();
  show(panel, form, html("div", { class: "stack" }, live, shown, history.card, code));
}
