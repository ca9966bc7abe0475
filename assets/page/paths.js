// One group's paths from noise to picture: a row for each sample, and a column for each kept position.

import { colourMap, latentCanvas, latentGrid, pictureCanvas } from "./colours.js";
import { html, scrolling } from "./dom.js";
import { areEqual } from "./trajectory.js";

const MOST_COLUMNS = 64;
const FITTED_SAMPLES = 16;

/** @type {(count: number, most: number) => number[]} */
function evenly(count, most) {
  const length = Math.min(count, most);
  return Array.from({ length }, (_, at) => Math.round((at * (count - 1)) / Math.max(length - 1, 1)));
}

/** @type {(shared: number[], positions: number[], rows: number) => string} */
function summary(shared, positions, rows) {
  const parting = shared.findIndex((count) => count < rows - 1);
  if (rows === 1) return "";
  if (parting === -1) return "The siblings never part.";
  if (parting === 0) return `The siblings already differ at position ${positions[0]}.`;
  const [before, after] = positions.slice(parting - 1);
  return after === before + 1
    ? `The siblings are equal up to position ${before}, and part in step ${before}.`
    : `The siblings part between positions ${before} and ${after}.`;
}

/** @type {(trajectory: import("./trajectory.js").Message, rows: number[]) => Promise<HTMLElement[]>} */
export async function paths({ info, tensors }, rows) {
  const { latents, pixels, skipped } = tensors;
  const [samples, kept] = latents.shape;
  const [columns, fitted] = [evenly(kept, MOST_COLUMNS), evenly(samples, FITTED_SAMPLES)];
  const stored = await tensors.positions.values();
  const positions = columns.map((column) => stored[column]);
  const stochastic = new Set(await tensors.sde_steps?.values());
  const finished = await Promise.all(fitted.map((row) => latentGrid(latents.at(row, kept - 1))));
  const map = await colourMap(finished, pixels && fitted.map((row) => pixels.at(row, 0)));

  const lines = rows.map((row) => html("tr", {}, html("th", { scope: "row" }, row)));
  const skips = await Promise.all(rows.map((row) => skipped?.at(row).values() ?? []));
  const isSkipped = (at, step) => skips[at].some((own, place) => own && place % skipped.shape[2] === step);
  const shared = [];
  let twins = [];
  for (const [place, column] of columns.entries()) {
    const grids = await Promise.all(rows.map((row) => latentGrid(latents.at(row, column))));
    const before = twins;
    twins = grids.map((own, at) => grids.slice(0, at).some((other) => areEqual(own.all, other.all)));
    shared.push(twins.filter(Boolean).length);
    grids.forEach((grid, at) => {
      const marks = { shared: twins[at], parting: before[at] && !twins[at], skipped: isSkipped(at, positions[place] - 1) };
      const names = Object.keys(marks).filter((name) => marks[name]);
      const title = [`Sample ${rows[at]} at position ${positions[place]}`, ...names].join(", ");
      lines[at].append(html("td", { class: names.join(" "), title }, latentCanvas(grid, map, title)));
    });
  }
  for (const [at, row] of pixels ? rows.entries() : []) {
    lines[at].append(html("td", { class: "picture" }, await pictureCanvas(pixels.at(row, 0), `Sample ${row}`)));
  }

  const heading = (own) => html("th", { scope: "col", class: stochastic.has(own - 1) && "stochastic" }, own);
  const head = html("tr", {}, html("td"), positions.map(heading), pixels && html("th", { scope: "col", class: "picture" }, "Picture"));
  const legend = [
    `Columns are positions; latents are ${pixels ? "mapped to colour by a fit to the pictures" : "shown by their first three channels"}.`,
    stochastic.size && "An underlined position follows a stochastic step.",
    shared.some(Boolean) && "A faded latent equals a sibling's above it, and an outline marks where it parts.",
    skipped && `Dashes follow a step that TeaCache skipped, at a threshold of ${info.request.teacache}.`,
    kept > columns.length && `${columns.length} of ${kept} positions are shown.`,
  ];
  return [
    html("p", {}, summary(shared, positions, rows.length)),
    scrolling("Paths", html("table", { class: "paths" }, head, lines)),
    html("p", { class: "faint" }, legend.filter(Boolean).join(" ")),
  ];
}
