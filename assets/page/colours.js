// Latents and pixels as canvases. A browser has no VAE, so latents go through a linear map.

import { html } from "./dom.js";

/** @typedef {{values: ArrayLike<number>, channels: number, height: number, width: number}} Grid */

/** Enough pixels to fit a map from 128 channels. */
const FITTED_PIXELS = 4096;
const RIDGE = 0.02;
const MAX_WIDTH = 256;

/**
 * A latent's first frame, channel by channel.
 * @returns {Promise<Grid>}
 */
export async function latentGrid(latent) {
  const channels = latent.shape[0];
  const [height, width] = latent.shape.slice(-2);
  const all = await latent.values();
  const plane = height * width;
  const values = new Float32Array(channels * plane);
  for (let channel = 0; channel < channels; channel++) {
    const start = (channel * all.length) / channels;
    values.set(all.subarray(start, start + plane), channel * plane);
  }
  return { values, channels, height, width, all };
}

/** @type {(width: number, height: number, colour: (pixel: number, channel: number) => number) => HTMLCanvasElement} */
function paint(width, height, colour) {
  const image = new ImageData(width, height);
  for (let byte = 0; byte < image.data.length; byte++) {
    image.data[byte] = byte % 4 === 3 ? 255 : 255 * colour(byte >> 2, byte % 4);
  }
  const canvas = html("canvas", { width, height, role: "img" });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/**
 * Nearest-neighbour sampling of an RGB or RGBA frame at another size. White shows through alpha.
 * @returns {Promise<(pixel: number, channel: number) => number>}
 */
async function resample(frame, newWidth, newHeight) {
  const [height, width, channels] = frame.shape;
  const values = await frame.values();
  const white = frame.type === "U8" ? 255 : 1;
  return (pixel, channel) => {
    const y = Math.floor(((Math.floor(pixel / newWidth) + 0.5) * height) / newHeight);
    const x = Math.floor((((pixel % newWidth) + 0.5) * width) / newWidth);
    const start = (y * width + x) * channels;
    const alpha = channels === 4 ? values[start + 3] / white : 1;
    return (alpha * values[start + channel]) / white + 1 - alpha;
  };
}

/** @returns {Promise<HTMLCanvasElement>} */
export async function imageCanvas(frame, label) {
  const shrink = Math.ceil(frame.shape[1] / MAX_WIDTH);
  const [newHeight, newWidth] = frame.shape.map((side) => Math.ceil(side / shrink));
  const canvas = paint(newWidth, newHeight, await resample(frame, newWidth, newHeight));
  canvas.ariaLabel = label;
  return canvas;
}

/** @type {(grid: Grid, pixel: number) => number[]} */
const features = ({ values, channels, height, width }, pixel) =>
  Array.from({ length: channels + 1 }, (_, channel) => (channel < channels ? values[channel * height * width + pixel] : 1));

/**
 * Gauss-Jordan elimination. The system is positive definite, so it needs no pivoting.
 * @type {(rows: Float64Array[]) => Float64Array[]}
 */
function solve(rows) {
  rows.forEach((pivot, index) => {
    const scale = pivot[index];
    pivot.forEach((value, column) => (pivot[column] = value / scale));
    for (const row of rows.filter((other) => other !== pivot)) {
      const factor = row[index];
      pivot.forEach((value, column) => (row[column] -= factor * value));
    }
  });
  return rows.map((row) => row.slice(-3));
}

/**
 * RGB weights for each latent channel and for a bias, fitted by ridge regression from final latents
 * to their decoded images. Without images, the first three channels are used as RGB.
 * @type {(latents: Grid[], frames?: Object[]) => Promise<ArrayLike<number>[]>}
 */
export async function colourMap(latents, frames) {
  const size = latents[0].channels + 1;
  if (!frames) {
    const weight = (channel, colour) => (channel === size - 1 ? 0.5 : channel === colour ? 0.2 : 0);
    return Array.from({ length: size }, (_, channel) => [0, 1, 2].map((colour) => weight(channel, colour)));
  }
  const system = Array.from({ length: size }, () => new Float64Array(size + 3));
  for (const [sample, grid] of latents.entries()) {
    const colour = await resample(frames[sample], grid.width, grid.height);
    const pixelCount = grid.height * grid.width;
    // An odd stride avoids sampling only a few columns.
    const stride = Math.floor((pixelCount * latents.length) / FITTED_PIXELS) | 1;
    for (let pixel = 0; pixel < pixelCount; pixel += stride) {
      const terms = [...features(grid, pixel), ...[0, 1, 2].map((channel) => colour(pixel, channel))];
      system.forEach((row, index) => terms.forEach((term, column) => (row[column] += terms[index] * term)));
    }
  }
  const count = system[size - 1][size - 1];
  system.slice(0, -1).forEach((row, index) => (row[index] += RIDGE * count));
  return solve(system);
}

/** @type {(grid: Grid, map: ArrayLike<number>[], label: string) => HTMLCanvasElement} */
export function latentCanvas({ values, channels, height, width }, map, label) {
  const canvas = paint(width, height, (pixel, colour) => {
    let sum = map[channels][colour];
    for (let channel = 0; channel < channels; channel++) {
      sum += map[channel][colour] * values[channel * height * width + pixel];
    }
    return sum;
  });
  canvas.ariaLabel = label;
  return canvas;
}
