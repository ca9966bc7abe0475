// The boxes for a request's input images and its mask.

import { box } from "./boxes.js";
import { button, html, image, show } from "./dom.js";
import { drawMask, maskFile } from "./mask.js";
import { upright } from "./orientation.js";
import { paintMask } from "./painter.js";

const PICTURE_SIDE = 1024;
const THUMBNAIL_SIDE = 256;
const EXTENSIONS = { "image/png": "png", "image/jpeg": "jpg", "image/webp": "webp", "image/gif": "gif" };

/** By what the model does with an image. */
const LABELS = {
  start: "Image to start from",
  reference: "Image to edit",
  masked_image: "Image to fill",
  first_frame: "First frame",
  opening_clip: "First frame",
};

/**
 * `picture` is a small upright copy of `file`, whose own upright size is `width` by `height`.
 * @typedef {{file: Blob, picture: Blob, width: number, height: number}} InputImage
 * @typedef {import("./mask.js").Mask} Mask
 */

/**
 * The bytes are copied, so that a result keeps its input when the file changes on disk.
 * @type {(file: Blob) => Promise<InputImage>}
 */
export async function readImage(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  return { file: new Blob([bytes], { type: file.type }), ...(await upright(bytes, PICTURE_SIDE)) };
}

/** @type {(input: InputImage, alt: string, mask?: Mask) => HTMLElement} */
export function inputThumbnail({ picture, width, height }, alt, mask) {
  const canvas = mask && html("canvas", { width: THUMBNAIL_SIDE, height: THUMBNAIL_SIDE });
  if (mask) drawMask(canvas, mask);
  const thumbnail = html("div", { class: "thumbnail masked" }, image(picture, mask ? `${alt}, with its mask` : alt), canvas);
  thumbnail.style.setProperty("--aspect", width / height);
  return thumbnail;
}

/**
 * The files of a request, under the names that the code snippets use.
 * @type {(field: string, images?: InputImage[], mask?: Mask) => Promise<import("./calls.js").Upload[]>}
 */
export async function uploadsOf(field, images = [], mask) {
  const name = (file, index) => `input${index ? `-${index + 1}` : ""}.${EXTENSIONS[file.type] ?? "png"}`;
  const uploads = images.map(({ file }, index) => ({ field, name: name(file, index), file }));
  return mask ? [...uploads, { field: "mask", name: "mask.png", file: await maskFile(mask) }] : uploads;
}

/**
 * The box `upload`, whose value is a list of InputImage, and for an image model the box `mask`, which lies on the first.
 * @type {(model: Object) => HTMLElement[]}
 */
export function inputBoxes({ is_image_gen, defaults: { image: use, min_images, max_images } }) {
  if (!max_images) return [];
  const label = max_images > 1 ? `Images to edit (up to ${max_images})` : LABELS[use];
  let images = [];
  let mask;
  /** The name of a file that is no image. It stops the request, which would otherwise go without it. */
  let unreadable;
  let reading = Promise.resolve();

  const list = html("div", { class: "inputs" });
  const removal = (name, remaining) => {
    const remove = () => {
      change(remaining, mask);
      chooser.focus();
    };
    return button("Remove", remove, { class: "link", "aria-label": `Remove ${name}` });
  };
  const entry = (input, index) =>
    html("div", {}, [
      inputThumbnail(input, `Image ${index + 1}`, index ? undefined : mask),
      html("span", { class: "faint" }, `${input.width} × ${input.height}`),
      removal(`image ${index + 1}`, images.toSpliced(index, 1)),
    ]);
  const set = (newImages, newMask, newUnreadable) => {
    mask = newImages[0] === images[0] ? newMask : undefined;
    images = newImages;
    unreadable = newUnreadable;
    const failure = unreadable && html("div", {}, html("p", { class: "problem" }, `${unreadable} cannot be read.`), removal(unreadable, images));
    show(list, images.map(entry), failure);
    painter.textContent = mask ? "Edit the mask" : "Paint a mask";
    painter.hidden = painter.disabled = !images.length;
  };
  const change = (...state) => {
    set(...state);
    list.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const add = async (files) => {
    const added = await Promise.all(files.map((file) => readImage(file).catch(() => null)));
    const all = [...images, ...added.filter(Boolean)];
    change(max_images > 1 ? all : all.slice(-1), mask, files[added.indexOf(null)]?.name);
  };
  const onchange = () => {
    const files = [...chooser.files];
    chooser.value = "";
    reading = reading.then(() => add(files));
  };
  const chooser = html("input", { type: "file", name: "upload", accept: Object.keys(EXTENSIONS), multiple: max_images > 1, onchange });
  const painter = button("", async () => change(images, await paintMask(images[0], mask)), { name: "mask" });
  set([]);

  const imageParts = {
    label: max_images > 1 ? "Images to edit" : label,
    control: chooser,
    params: ["image", "input_reference"],
    read: () => (images.length ? images : undefined),
    write: (value = []) => set(value, mask),
    loaded: () => reading,
    check: () => {
      if (unreadable) return "must be PNG, JPEG, WebP or GIF";
      if (images.length < min_images) return "must be chosen for this model";
      return images.length > max_images && `must be at most ${max_images}, not ${images.length}`;
    },
  };
  const maskParts = {
    label: "Mask",
    control: painter,
    read: () => mask,
    write: (value) => set(images, value),
    check: (value) => use === "masked_image" && !value && "must be painted for this model",
  };
  return [box(imageParts, html("label", {}, label, chooser), list), is_image_gen && box(maskParts, painter)];
}
