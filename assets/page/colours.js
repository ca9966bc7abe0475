// Latents and pixels as canvases. A browser has no VAE, so latents go through a linear map.

import { html } from "./dom.js";

/** @typedef {{values: ArrayLike<number>, channels: number, height: number, width: number}} Grid */

/** Enough places to fit a map from 128 channels. */
const FITTED_PLACES = 4096;
const RIDGE = 0.02;
const WIDEST = 256;

/**
 * A latent's first frame, channel by channel.
 * @returns {Promise<Grid>}
 */
export async function latentGrid(latent) {
  const [channels, [height, width]] = [latent.shape[0], latent.shape.slice(-2)];
  const [all, plane] = [await latent.values(), height * width];
  const values = new Float32Array(channels * plane);
  for (let channel = 0; channel < channels; channel++) {
    const start = (channel * all.length) / channels;
    values.set(all.subarray(start, start + plane), channel * plane);
  }
  return { values, channels, height, width, all };
}

/** @type {(width: number, height: number, colour: (place: number, channel: number) => number) => HTMLCanvasElement} */
function painted(width, height, colour) {
  const picture = new ImageData(width, height);
  for (let at = 0; at < picture.data.length; at++) {
    picture.data[at] = at % 4 === 3 ? 255 : 255 * colour(at >> 2, at % 4);
  }
  const canvas = html("canvas", { width, height, role: "img" });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}

/**
 * Reads `[height, width, 3]` as if it were `across` by `down`.
 * @returns {Promise<(place: number, channel: number) => number>}
 */
async function resampled(frame, across, down) {
  const [[height, width], values] = [frame.shape, await frame.values()];
  const white = frame.type === "U8" ? 255 : 1;
  return (place, channel) => {
    const y = Math.floor(((Math.floor(place / across) + 0.5) * height) / down);
    const x = Math.floor((((place % across) + 0.5) * width) / across);
    return values[(y * width + x) * 3 + channel] / white;
  };
}

/** @returns {Promise<HTMLCanvasElement>} */
export async function pictureCanvas(frame, label) {
  const shrink = Math.ceil(frame.shape[1] / WIDEST);
  const [down, across] = frame.shape.map((side) => Math.ceil(side / shrink));
  const canvas = painted(across, down, await resampled(frame, across, down));
  canvas.ariaLabel = label;
  return canvas;
}

/** @type {(grid: Grid, place: number) => number[]} */
const features = ({ values, channels, height, width }, place) =>
  Array.from({ length: channels + 1 }, (_, own) => (own < channels ? values[own * height * width + place] : 1));

/**
 * Gauss-Jordan elimination, which a positive definite system needs no pivoting for.
 * @type {(rows: Float64Array[]) => Float64Array[]}
 */
function solved(rows) {
  rows.forEach((pivot, at) => {
    const scale = pivot[at];
    pivot.forEach((value, column) => (pivot[column] = value / scale));
    for (const row of rows.filter((own) => own !== pivot)) {
      const factor = row[at];
      pivot.forEach((value, column) => (row[column] -= factor * value));
    }
  });
  return rows.map((row) => row.slice(-3));
}

/**
 * For each channel, and then for a constant, what it adds to red, green and blue: the least-squares
 * fit of finished latents to their own pictures. Without pictures, it is the first three channels.
 * @type {(latents: Grid[], frames?: Object[]) => Promise<ArrayLike<number>[]>}
 */
export async function colourMap(latents, frames) {
  const size = latents[0].channels + 1;
  if (!frames) {
    const weight = (own, colour) => (own === size - 1 ? 0.5 : own === colour ? 0.2 : 0);
    return Array.from({ length: size }, (_, own) => [0, 1, 2].map((colour) => weight(own, colour)));
  }
  const system = Array.from({ length: size }, () => new Float64Array(size + 3));
  for (const [at, grid] of latents.entries()) {
    const [colour, places] = [await resampled(frames[at], grid.width, grid.height), grid.height * grid.width];
    // Odd, so that it does not keep to a few columns.
    const stride = Math.floor((places * latents.length) / FITTED_PLACES) | 1;
    for (let place = 0; place < places; place += stride) {
      const terms = [...features(grid, place), ...[0, 1, 2].map((own) => colour(place, own))];
      system.forEach((row, own) => terms.forEach((term, column) => (row[column] += terms[own] * term)));
    }
  }
  const count = system[size - 1][size - 1];
  system.slice(0, -1).forEach((row, own) => (row[own] += RIDGE * count));
  return solved(system);
}

/** @type {(grid: Grid, map: ArrayLike<number>[], label: string) => HTMLCanvasElement} */
export function latentCanvas({ values, channels, height, width }, map, label) {
  const canvas = painted(width, height, (place, colour) => {
    let sum = map[channels][colour];
    for (let own = 0; own < channels; own++) sum += map[own][colour] * values[own * height * width + place];
    return sum;
  });
  canvas.ariaLabel = label;
  return canvas;
}
