// How a result of the Generate view is shown, while it is made and afterwards.

import { callsCard } from "./calls.js";
import { button, card, definitionList, download, html, image, show } from "./dom.js";
import { inputThumbnail } from "./inputs.js";
import { warnings } from "./wording.js";

const SIDE_NAMES = ["A", "B"];

/**
 * @typedef {import("./jobs.js").Output & {settings: Object, calls: import("./calls.js").Calls}} SideResult
 * @typedef {Object} Result
 * @property {Object} values The form's, with the seed that was used.
 * @property {import("./calls.js").Upload[]} uploads
 * @property {SideResult[]} sides One, or for a comparison two.
 */

/** @type {(media: HTMLElement, ...caption: import("./dom.js").Child[]) => HTMLElement} */
const figure = (media, ...caption) => html("figure", {}, media, html("figcaption", {}, caption));

/** @type {(preview: import("./jobs.js").Preview) => HTMLElement} */
const previewFigure = ({ file, step, steps }) => figure(image(file, `Step ${step} of ${steps}`), step);

/** @type {(sides: number, ...children: import("./dom.js").Child[]) => HTMLElement} */
const grid = (sides, ...children) => html("div", { class: sides > 1 ? "results compared" : "results" }, children);

/** @type {(file: Blob, alt: string) => HTMLElement} */
function video(file, alt) {
  const player = html("video", { src: URL.createObjectURL(file), controls: true, loop: true, autoplay: true, "aria-label": alt });
  player.muted = true;
  return player;
}

/**
 * The labels of the settings that the sides differ in.
 * @type {(sides: SideResult[]) => string[]}
 */
export const differences = ([a, b = a]) => Object.keys(a.settings).filter((label) => a.settings[label] !== b.settings[label]);

/**
 * A card with a place for each side's latest preview.
 * @type {(sides: number) => {card: HTMLElement, previews: import("./jobs.js").Preview[], showProgress: Function, showPreview: Function}}
 */
export function pendingCard(sides) {
  const places = SIDE_NAMES.slice(0, sides).map((name) => ({
    media: html("div", { class: "pending" }, "Waiting for the engine…"),
    name: sides > 1 && html("strong", {}, name),
    caption: html("span"),
  }));
  const strip = html("div", { class: "strip" });
  const previews = [];
  const showProgress = (side, fraction) => {
    const { media } = places[side];
    if (!media.querySelector("img")) media.textContent = `${Math.floor(100 * fraction)}%`;
  };
  const showPreview = (side, preview) => {
    const { media, caption } = places[side];
    caption.textContent = `Step ${preview.step} of ${preview.steps}`;
    show(media, image(preview.file, caption.textContent));
    if (sides > 1) return;
    previews.push(preview);
    strip.append(previewFigure(preview));
  };
  const figures = places.map(({ media, name, caption }) => figure(media, name, caption));
  return { card: card("Generating", grid(sides, figures), strip), previews, showProgress, showPreview };
}

/** @type {(result: Result, onEdit?: (file: Blob) => void) => HTMLElement} */
function samplesGrid({ sides }, onEdit) {
  const heading = ({ settings }, index) => {
    const lines = differences(sides).map((label) => html("p", { class: "text" }, html("span", { class: "faint" }, `${label} `), settings[label] ?? "None"));
    return html("div", { class: "side" }, html("h3", {}, SIDE_NAMES[index]), html("div", {}, lines));
  };
  const sample = (row) => ({ samples, settings }, index) => {
    const { seed, file } = samples[row];
    const isVideo = file.type.startsWith("video/");
    const name = `${seed}${sides.length > 1 ? `-${SIDE_NAMES[index]}` : ""}.${isVideo ? "mp4" : "png"}`;
    const edit = onEdit && button("Edit", () => onEdit(file), { class: "link", title: "Use as the input image" });
    const links = html("span", { class: "row" }, edit, download(file, name));
    return figure((isVideo ? video : image)(file, settings.Prompt), html("span", {}, `Seed ${seed}`), links);
  };
  return grid(sides.length, sides.length > 1 && sides.map(heading), sides[0].samples.map((_, row) => sides.map(sample(row))));
}

/** @type {(result: Result) => HTMLElement} */
function inputsRow({ values: { upload = [], mask }, uploads }) {
  const thumbnails = upload.map((input, index) => inputThumbnail(input, `Input ${index + 1}`, index ? undefined : mask));
  return html("div", { class: "row" }, thumbnails, uploads.map(({ file, name }) => download(file, name, name)));
}

/**
 * @param {Result} result
 * @param {import("./jobs.js").Preview[]} previews
 * @param {{onReuse: () => void, onEdit?: (file: Blob) => void}} actions
 * @returns {HTMLElement}
 */
export function resultCard(result, previews, { onReuse, onEdit }) {
  const { sides } = result;
  const shared = Object.entries(sides[0].settings).filter(([label]) => !differences(sides).includes(label));
  const { Prompt: prompt, ...settings } = Object.fromEntries(shared);
  return card(
    "Result",
    prompt && html("p", { class: "text" }, prompt),
    samplesGrid(result, onEdit),
    html("div", { class: "strip" }, previews.map(previewFigure)),
    warnings([...new Set(sides.flatMap((side) => side.warnings))]),
    definitionList(settings),
    inputsRow(result),
    html("div", { class: "row" }, button("Use these settings", onReuse)),
  );
}

/** @type {(result: Result) => HTMLElement[]} */
export const codeCards = ({ sides }) =>
  sides.map(({ calls }, index) => callsCard(calls, sides.length > 1 ? `Code for ${SIDE_NAMES[index]}` : "Code"));
