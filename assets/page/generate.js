// The Generate view, for images and videos.

import { callJson, call, events, sleep } from "./api.js";
import { callsCard, imageCalls, videoCalls } from "./calls.js";
import { card, checkbox, download, field, html, number, textArea, seed, show, warnings, taskForm } from "./dom.js";

const MAX_PREVIEWS = 50;
const POLL_MS = 300;

/** The label of the upload field, by task type. */
const UPLOAD_LABELS = { T2I: "Start from", TI2I: "Image to edit", TI2V: "First frame", I2V: "First frame" };

/** @type {(encoded: string) => Blob} */
const png = (encoded) =>
  new Blob([Uint8Array.from(atob(encoded), (character) => character.charCodeAt(0))], { type: "image/png" });

/** @type {(file: Blob, alt: string) => HTMLElement} */
const image = (file, alt) => html("img", { src: URL.createObjectURL(file), alt });

/** @type {(media: HTMLElement, ...caption: (Node | string)[]) => HTMLElement} */
const figure = (media, ...caption) => html("figure", {}, media, html("figcaption", {}, caption));

/**
 * An image is sent as a `data:` URL, since a form would change the prompt's line breaks.
 * @type {(file?: File) => Promise<string | undefined>}
 */
const toDataUrl = (file) =>
  new Promise((resolve, reject) => {
    if (!file) return resolve();
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/** Like `generateVideos`, fills `view`, and returns the first seed, the warnings and the weight version. */
async function generateImages({ body, upload, previews }, view, signal) {
  const route = upload ? "v1/images/edits" : "v1/images/generations";
  const json = { ...body, image: await toDataUrl(upload), stream: true, partial_images: previews };
  const reply = await call(route, { json, signal });
  const outputs = [];
  for await (const event of events(reply)) {
    const file = png(event.b64_json);
    if (event.type.endsWith(".partial_image")) {
      const label = `Step ${event.step} of ${event.num_inference_steps}`;
      view.progress.value = event.step / event.num_inference_steps;
      view.steps.append(figure(image(file, label), event.step));
      show(view.results, figure(image(file, label), label));
      continue;
    }
    if (outputs.push(event) === 1) show(view.results);
    const caption = [html("span", {}, `Seed ${event.seed}`), download(file, `${event.seed}.png`)];
    view.results.append(figure(image(file, body.prompt), caption));
  }
  if (!outputs.length) throw new Error("The connection ended before the images arrived.");
  return outputs[0];
}

async function generateVideos({ body, upload }, view, signal) {
  // This call takes no abort signal, because cancelling needs the video's id from its reply.
  let video = await callJson("v1/videos", { json: { ...body, input_reference: await toDataUrl(upload) } });
  const route = `v1/videos/${video.id}`;
  const deleteVideo = () => call(route, { method: "DELETE", keepalive: true }).catch(() => {});
  addEventListener("pagehide", deleteVideo);
  try {
    while (video.status !== "completed") {
      if (video.error) throw new Error(video.error.message);
      await sleep(POLL_MS);
      video = await callJson(route, { signal });
      view.progress.value = video.progress / 100;
    }
    for (const [variant, videoSeed] of video.seeds.entries()) {
      const file = await (await call(`${route}/content?variant=${variant}`, { signal })).blob();
      const src = URL.createObjectURL(file);
      const player = html("video", { src, controls: true, loop: true, autoplay: true });
      player.muted = true;
      view.results.append(figure(player, html("span", {}, `Seed ${videoSeed}`), download(file, `${videoSeed}.mp4`)));
    }
    return { ...video, seed: video.seeds[0] };
  } finally {
    removeEventListener("pagehide", deleteVideo);
    deleteVideo();
  }
}

/** @type {(model: Object) => import("./dom.js").Child[]} */
function fields({ defaults, is_image_gen, task_type, served_model_name }) {
  const example = served_model_name === "demo" ? "a red circle" : "";
  const upload = UPLOAD_LABELS[task_type];
  const pairs = [
    number("Width", "width", defaults.width),
    number("Height", "height", defaults.height),
    number("Steps", "num_inference_steps", defaults.steps),
    number("Guidance", "guidance_scale", defaults.embedded_guidance ?? defaults.cfg_scale, { step: "any" }),
    number("Samples", "n", 1),
    seed(),
    is_image_gen
      ? number("Previews", "previews", "each step", { max: MAX_PREVIEWS, title: "Each costs a VAE decode" })
      : [number("Frames", "num_frames", defaults.frames), number("FPS", "fps", defaults.fps)],
  ];
  const more = [
    field("Negative prompt", "negative_prompt"),
    defaults.embedded_guidance != null && number("True CFG scale", "true_cfg_scale", 1, { step: "any" }),
    upload && field(upload, "upload", { type: "file", accept: "image/png,image/jpeg,image/webp" }),
    task_type === "T2I" && number("Image-to-image strength", "strength", 0.6, { step: "any", max: 1 }),
    checkbox("Skip steps with TeaCache", "enable_teacache"),
  ];
  const extras = [html("summary", {}, "More"), html("div", { class: "stack" }, more)];
  return [
    textArea("Prompt", "prompt", example, { required: true }),
    html("div", { class: "pairs" }, pairs),
    html("details", { open: task_type === "I2V" }, extras),
  ];
}

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountGenerate(panel, model) {
  const generate = model.is_image_gen ? generateImages : generateVideos;
  const calls = model.is_image_gen ? imageCalls : videoCalls;
  const output = html("div", { class: "stack" }, card("Result", html("p", { class: "faint" }, "Nothing yet.")));
  const run = async ({ upload, previews, enable_teacache, ...body }, signal) => {
    if (enable_teacache) body.enable_teacache = true;
    if (!upload) delete body.strength;
    previews ??= MAX_PREVIEWS;
    const view = {
      progress: html("progress", { "aria-label": "Progress" }),
      results: html("div", { class: "results" }),
      steps: html("div", { class: "strip" }),
    };
    const result = card("Result", Object.values(view));
    show(output, result);
    const first = await generate({ body, upload, previews }, view, signal).finally(() => {
      view.progress.remove();
      if (!view.results.children.length) show(view.results, html("p", { class: "faint" }, "No output."));
    });
    result.append(...warnings(first.warnings));
    output.append(callsCard(calls({ ...body, seed: first.seed }, Boolean(upload))));
    return `Weight version ${first.weight_version}.`;
  };
  show(panel, taskForm("Generate", fields(model), run), output);
}
