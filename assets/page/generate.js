// Pictures and videos.

import { ask, call, events, pause } from "./api.js";
import { callsCard, pictureCalls, videoCalls } from "./calls.js";
import { card, check, download, field, html, number, prose, seed, show, warnings, workForm } from "./dom.js";

const MOST_PREVIEWS = 50;
const POLL_MS = 300;

/** What each task does with an uploaded picture. */
const UPLOADS = { T2I: "Start from", TI2I: "Picture to edit", TI2V: "First frame", I2V: "First frame" };

/** @type {(encoded: string) => Blob} */
const png = (encoded) =>
  new Blob([Uint8Array.from(atob(encoded), (own) => own.charCodeAt(0))], { type: "image/png" });

/** @type {(file: Blob, alt: string) => HTMLElement} */
const image = (file, alt) => html("img", { src: URL.createObjectURL(file), alt });

/** @type {(media: HTMLElement, ...caption: (Node | string)[]) => HTMLElement} */
const figure = (media, ...caption) => html("figure", {}, media, html("figcaption", {}, caption));

/**
 * A picture goes as a `data:` URL, since a form would change the prompt's line breaks.
 * @type {(file?: File) => Promise<string | undefined>}
 */
const inline = (file) =>
  new Promise((resolve, reject) => {
    if (!file) return resolve();
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/** Each maker fills `view`, and returns the first seed, the warnings and the weight version. */
async function makePictures({ body, upload, previews }, view, signal) {
  const route = upload ? "v1/images/edits" : "v1/images/generations";
  const json = { ...body, image: await inline(upload), stream: true, partial_images: previews };
  const reply = await call(route, { json, signal });
  const made = [];
  for await (const event of events(reply)) {
    const file = png(event.b64_json);
    if (event.type.endsWith(".partial_image")) {
      const label = `Step ${event.step} of ${event.num_inference_steps}`;
      view.progress.value = event.step / event.num_inference_steps;
      view.steps.append(figure(image(file, label), event.step));
      show(view.results, figure(image(file, label), label));
      continue;
    }
    if (made.push(event) === 1) show(view.results);
    const caption = [html("span", {}, `Seed ${event.seed}`), download(file, `${event.seed}.png`)];
    view.results.append(figure(image(file, body.prompt), caption));
  }
  if (!made.length) throw new Error("The connection ended before the pictures came.");
  return made[0];
}

async function makeVideos({ body, upload }, view, signal) {
  // It takes no signal, since only its reply can name the work that a cancellation must end.
  let video = await ask("v1/videos", { json: { ...body, input_reference: await inline(upload) } });
  const route = `v1/videos/${video.id}`;
  const forget = () => call(route, { method: "DELETE", keepalive: true }).catch(() => {});
  addEventListener("pagehide", forget);
  try {
    while (video.status !== "completed") {
      if (video.error) throw new Error(video.error.message);
      await pause(POLL_MS);
      video = await ask(route, { signal });
      view.progress.value = video.progress / 100;
    }
    for (const [variant, own] of video.seeds.entries()) {
      const file = await (await call(`${route}/content?variant=${variant}`, { signal })).blob();
      const src = URL.createObjectURL(file);
      const player = html("video", { src, controls: true, loop: true, autoplay: true });
      player.muted = true;
      view.results.append(figure(player, html("span", {}, `Seed ${own}`), download(file, `${own}.mp4`)));
    }
    return { ...video, seed: video.seeds[0] };
  } finally {
    removeEventListener("pagehide", forget);
    forget();
  }
}

/** @type {(model: Object) => import("./dom.js").Child[]} */
function fields({ defaults, is_image_gen, task_type, served_model_name }) {
  const example = served_model_name === "demo" ? "a red circle" : "";
  const upload = UPLOADS[task_type];
  const pairs = [
    number("Width", "width", defaults.width),
    number("Height", "height", defaults.height),
    number("Steps", "num_inference_steps", defaults.steps),
    number("Guidance", "guidance_scale", defaults.embedded_guidance ?? defaults.cfg_scale, { step: "any" }),
    number("Samples", "n", 1),
    seed(),
    is_image_gen
      ? number("Previews", "previews", "each step", { max: MOST_PREVIEWS, title: "Each costs a decode" })
      : [number("Frames", "num_frames", defaults.frames), number("Frames a second", "fps", defaults.fps)],
  ];
  const more = [
    field("Negative prompt", "negative_prompt"),
    defaults.embedded_guidance != null && number("True guidance, for that", "true_cfg_scale", 1, { step: "any" }),
    upload && field(upload, "upload", { type: "file", accept: "image/png,image/jpeg,image/webp" }),
    task_type === "T2I" && number("Strength, with a picture", "strength", 0.6, { step: "any", max: 1 }),
    check("Skip steps with TeaCache", "enable_teacache"),
  ];
  const extras = [html("summary", {}, "More"), html("div", { class: "stack" }, more)];
  return [
    prose("Prompt", "prompt", example, { required: true }),
    html("div", { class: "pairs" }, pairs),
    html("details", { open: task_type === "I2V" }, extras),
  ];
}

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountGenerate(panel, model) {
  const [make, calls] = model.is_image_gen ? [makePictures, pictureCalls] : [makeVideos, videoCalls];
  const output = html("div", { class: "stack" }, card("Result", html("p", { class: "faint" }, "Nothing yet.")));
  const work = async ({ upload, previews, enable_teacache, ...body }, signal) => {
    if (enable_teacache) body.enable_teacache = true;
    if (!upload) delete body.strength;
    previews ??= MOST_PREVIEWS;
    const view = {
      progress: html("progress", { "aria-label": "Progress" }),
      results: html("div", { class: "results" }),
      steps: html("div", { class: "strip" }),
    };
    const result = card("Result", Object.values(view));
    show(output, result);
    const made = await make({ body, upload, previews }, view, signal).finally(() => {
      view.progress.remove();
      if (!view.results.children.length) show(view.results, html("p", { class: "faint" }, "Nothing was made."));
    });
    result.append(...warnings(made.warnings));
    output.append(callsCard(calls({ ...body, seed: made.seed }, Boolean(upload))));
    return `Weight version ${made.weight_version}.`;
  };
  show(panel, workForm("Generate", fields(model), work), output);
}
