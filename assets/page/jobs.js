// Making images and videos on the server.

import { callJson, call, events, refusal, sleep } from "./api.js";

const POLL_MS = 300;

/**
 * @typedef {Object} Job
 * @property {Object} body
 * @property {import("./calls.js").Upload[]} uploads
 * @property {number} previews
 * @property {AbortSignal} signal
 * @property {(fraction: number) => void} onProgress
 * @property {(preview: Preview) => void} onPreview
 */

/**
 * @typedef {{file: Blob, step: number, steps: number}} Preview
 * @typedef {Object} Output
 * @property {{seed: bigint, file: Blob}[]} samples
 * @property {Blob} thumbnail
 * @property {string} size
 * @property {string[]} warnings
 * @property {string} weightVersion
 */

/** @type {(encoded: string) => Blob} */
const png = (encoded) =>
  new Blob([Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0))], { type: "image/png" });

/** @type {(file: Blob) => Promise<string>} */
const toDataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/**
 * Files are sent as `data:` URLs, since a form would change the prompt's line breaks.
 * @type {(job: Job) => Promise<Object>}
 */
async function bodyWithFiles({ body, uploads }) {
  const files = {};
  for (const { field, file } of uploads) (files[field] ??= []).push(await toDataUrl(file));
  return { ...body, ...files };
}

/** @type {(reply: Object) => Partial<Output>} */
const described = ({ size, warnings, weight_version }) => ({ size, warnings, weightVersion: weight_version });

/** @type {(job: Job) => Promise<Output>} */
export async function generateImages(job) {
  const { body, uploads, previews, signal } = job;
  const json = { ...(await bodyWithFiles(job)), stream: true, stream_progress: true, partial_images: previews };
  const reply = await call(uploads.length ? "v1/images/edits" : "v1/images/generations", { json, signal });
  const samples = [];
  let completed;
  for await (const event of events(reply)) {
    const kind = event.type.split(".")[1];
    if (kind === "progress") job.onProgress(event.progress);
    if (kind === "partial_image") job.onPreview({ file: png(event.b64_json), step: event.step, steps: event.num_inference_steps });
    if (kind === "completed") {
      completed = event;
      samples.push({ seed: body.seed + BigInt(samples.length), file: png(event.b64_json) });
    }
  }
  if (samples.length < (body.n ?? 1)) throw new Error("The connection ended before the images arrived.");
  return { samples, thumbnail: samples[0].file, ...described(completed) };
}

/** @type {(job: Job) => Promise<Output>} */
export async function generateVideos(job) {
  const { body, signal } = job;
  // This call takes no abort signal, because cancelling needs the video's id from its reply.
  let video = await callJson("v1/videos", { json: await bodyWithFiles(job) });
  const route = `v1/videos/${video.id}`;
  const content = async (variant) => (await call(`${route}/content?variant=${variant}`, { signal })).blob();
  const deleteVideo = () => call(route, { method: "DELETE", keepalive: true }).catch(() => {});
  addEventListener("pagehide", deleteVideo);
  try {
    while (video.status !== "completed") {
      if (video.error) throw refusal(video.error);
      await sleep(POLL_MS);
      video = await callJson(route, { signal });
      if (video.status !== "queued") job.onProgress(video.progress / 100);
    }
    const samples = [];
    for (const variant of video.seeds.keys()) samples.push({ seed: body.seed + BigInt(variant), file: await content(variant) });
    return { samples, thumbnail: await content("thumbnail"), ...described(video) };
  } finally {
    removeEventListener("pagehide", deleteVideo);
    deleteVideo();
  }
}
