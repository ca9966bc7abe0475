// One group's latents from noise to image: a row for each sample, and a column for each kept position.

import { colourMap, latentCanvas, latentGrid, imageCanvas } from "./colours.js";
import { html, scrollRegion } from "./dom.js";
import { areEqual } from "./trajectory.js";

const MAX_COLUMNS = 64;
const FITTED_SAMPLES = 16;

/** @type {(count: number, limit: number) => number[]} */
function evenlySpaced(count, limit) {
  const length = Math.min(count, limit);
  return Array.from({ length }, (_, index) => Math.round((index * (count - 1)) / Math.max(length - 1, 1)));
}

/** @type {(shared: number[], positions: number[], rows: number) => string} */
function summary(shared, positions, rows) {
  const diverging = shared.findIndex((count) => count < rows - 1);
  if (rows === 1) return "";
  if (diverging === -1) return "The samples are identical.";
  if (diverging === 0) return `The samples already differ at position ${positions[0]}.`;
  const [before, after] = positions.slice(diverging - 1);
  return after === before + 1
    ? `The samples are identical up to position ${before}, and diverge in step ${before}.`
    : `The samples diverge between positions ${before} and ${after}.`;
}

/** @type {(trajectory: import("./trajectory.js").Message, rows: number[]) => Promise<HTMLElement[]>} */
export async function paths({ info, tensors }, rows) {
  const { latents, pixels, skipped } = tensors;
  const [samples, kept] = latents.shape;
  const columns = evenlySpaced(kept, MAX_COLUMNS);
  const fitted = evenlySpaced(samples, FITTED_SAMPLES);
  const stored = await tensors.positions.values();
  const positions = columns.map((column) => stored[column]);
  // Each prompt may have its own window, and the rows are of one prompt.
  const prompt = (await tensors.prompt_index.values())[rows[0]];
  const sdeSteps = new Set(await (tensors.sde_steps?.shape.length === 2 ? tensors.sde_steps.at(prompt) : tensors.sde_steps)?.values());
  const finished = await Promise.all(fitted.map((row) => latentGrid(latents.at(row, kept - 1))));
  const map = await colourMap(finished, pixels && fitted.map((row) => pixels.at(row, 0)));

  const lines = rows.map((row) => html("tr", {}, html("th", { scope: "row" }, row)));
  const skips = await Promise.all(rows.map((row) => skipped?.at(row).values() ?? []));
  const isSkipped = (line, step) => skips[line].some((isSet, index) => isSet && index % skipped.shape[2] === step);
  const shared = [];
  let isDuplicate = [];
  for (const [index, column] of columns.entries()) {
    const grids = await Promise.all(rows.map((row) => latentGrid(latents.at(row, column))));
    const before = isDuplicate;
    isDuplicate = grids.map((grid, line) => grids.slice(0, line).some((other) => areEqual(grid.all, other.all)));
    shared.push(isDuplicate.filter(Boolean).length);
    grids.forEach((grid, line) => {
      const marks = { shared: isDuplicate[line], diverging: before[line] && !isDuplicate[line], skipped: isSkipped(line, positions[index] - 1) };
      const names = Object.keys(marks).filter((name) => marks[name]);
      const title = [`Sample ${rows[line]} at position ${positions[index]}`, ...names].join(", ");
      lines[line].append(html("td", { class: names.join(" "), title }, latentCanvas(grid, map, title)));
    });
  }
  for (const [line, row] of pixels ? rows.entries() : []) {
    lines[line].append(html("td", { class: "image" }, await imageCanvas(pixels.at(row, 0), `Sample ${row}`)));
  }

  const heading = (position) => html("th", { scope: "col", class: sdeSteps.has(position - 1) && "sde" }, position);
  const head = html("tr", {}, html("td"), positions.map(heading), pixels && html("th", { scope: "col", class: "image" }, "Image"));
  const legend = [
    `Columns are positions; latents are ${pixels ? "mapped to colour by a fit to the images" : "shown by their first three channels"}.`,
    sdeSteps.size && "An underlined position follows an SDE step.",
    shared.some(Boolean) && "A faded latent equals one above it, and an outline marks where it diverges.",
    skipped && `Dashes follow a step that TeaCache skipped, at a threshold of ${info.request.teacache}.`,
    kept > columns.length && `${columns.length} of ${kept} positions are shown.`,
  ];
  return [
    html("p", {}, summary(shared, positions, rows.length)),
    scrollRegion("Latents", html("table", { class: "paths" }, head, lines)),
    html("p", { class: "faint" }, legend.filter(Boolean).join(" ")),
  ];
}
