// The dialog in which a mask is painted, with a mouse, a finger, a pen or the keyboard.

import { button, field, hint, html, image, show } from "./dom.js";
import { drawMask, isPainted } from "./mask.js";

/** The canvas's longer side, whatever the image's is. */
const CANVAS_SIDE = 1024;

/** In percent of the image's longer side. */
const BRUSH = { min: 1, max: 50, value: 12 };
const KEY_STEP = 0.02;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The bit of `buttons` for the blunt end of a pen. */
const PEN_ERASER = 32;

/** @typedef {import("./mask.js").Mask} Mask */

const clamp = (value, max) => Math.min(Math.max(value, 0), max);

/**
 * Resolves once the dialog is closed, to the mask or, if nothing is painted, to undefined.
 * @type {(input: import("./inputs.js").InputImage, mask?: Mask) => Promise<Mask | undefined>}
 */
export function paintMask({ picture, width, height }, mask) {
  const longer = Math.max(width, height);
  // Each state of the strokes, so that clearing can be undone too.
  const states = [[], ...(mask?.strokes ?? []).map((_, index, strokes) => strokes.slice(0, index + 1))];
  let position = [width / 2, height / 2];
  let erases = false;
  let pointer = null;

  const [canvasWidth, canvasHeight] = [width, height].map((side) => Math.ceil((side * CANVAS_SIDE) / longer));
  const canvas = html("canvas", { width: canvasWidth, height: canvasHeight, tabindex: 0, role: "application", "aria-label": "Mask" });
  const ring = html("div", { class: "ring" });
  const size = field("Brush size", "brush", { type: "range", ...BRUSH, oninput: () => moveTo([width / 2, height / 2]) });
  const brushWidth = () => (size.control.valueAsNumber * longer) / 100;

  const current = () => ({ width, height, strokes: states.at(-1) });
  const draw = () => {
    drawMask(canvas, current());
    undoButton.ariaDisabled = states.length === 1;
    clearButton.ariaDisabled = !states.at(-1).length;
  };
  const moveTo = ([x, y]) => {
    position = [x, y];
    const percent = (length, whole) => `${(100 * length) / whole}%`;
    Object.assign(ring.style, { left: percent(x, width), top: percent(y, height), width: percent(brushWidth(), width) });
  };
  const addStroke = (points, isErasing = erases) => {
    states.push([...states.at(-1), { points, width: brushWidth(), erases: isErasing }]);
    draw();
  };
  const undo = () => {
    if (states.length > 1 && pointer === null) states.pop();
    draw();
  };
  const clear = () => {
    if (states.at(-1).length && pointer === null) states.push([]);
    draw();
  };

  const pointOf = ({ clientX, clientY }) => {
    const bounds = canvas.getBoundingClientRect();
    return [((clientX - bounds.left) * width) / bounds.width, ((clientY - bounds.top) * height) / bounds.height];
  };
  canvas.onpointerdown = (event) => {
    const isPenEraser = Boolean(event.buttons & PEN_ERASER);
    // A second finger, or a palm beside a pen, must not join the stroke.
    if (pointer !== null || (event.button !== 0 && !isPenEraser)) return;
    canvas.setPointerCapture((pointer = event.pointerId));
    moveTo(pointOf(event));
    addStroke([position], erases || isPenEraser);
  };
  canvas.onpointermove = (event) => {
    if (pointer === null || pointer === event.pointerId) moveTo(pointOf(event));
    if (pointer !== event.pointerId) return;
    states.at(-1).at(-1).points.push(position);
    draw();
  };
  canvas.onpointerup = canvas.onpointercancel = ({ pointerId }) => {
    if (pointer === pointerId) pointer = null;
  };
  canvas.onkeydown = (event) => {
    const direction = ARROWS[event.key];
    if (!direction && event.key !== " ") return;
    event.preventDefault();
    const from = position;
    if (direction) moveTo([width, height].map((side, axis) => clamp(from[axis] + direction[axis] * KEY_STEP * longer, side)));
    if (!direction || event.shiftKey) addStroke([from, position]);
  };

  const tools = ["Brush", "Eraser"].map((label, index) => {
    const choose = () => {
      erases = index === 1;
      tools.forEach((tool, other) => (tool.ariaPressed = other === index));
    };
    return button(label, choose, { "aria-pressed": String(index === 0) });
  });
  const undoButton = button("Undo", undo);
  const clearButton = button("Clear", clear);
  const easel = html("div", { class: "easel masked" }, image(picture, ""), canvas, ring);
  easel.style.setProperty("--aspect", width / height);
  const onkeydown = (event) => event.key === "z" && (event.ctrlKey || event.metaKey) && undo();
  const dialog = html("dialog", { class: "painter", "aria-label": "Paint a mask", onkeydown }, [
    html("div", { class: "stack" }, [
      html("div", { class: "row spread" }, html("h2", {}, "Paint the part to change"), button("Done", () => dialog.close(), { class: "primary" })),
      html("div", { class: "row" }, tools, undoButton, clearButton, size),
      easel,
      html("div", { class: "keys" }, hint("Arrow keys move the brush, and paint with Shift. Space paints a dot, and Ctrl+Z undoes.")),
    ]),
  ]);
  document.body.append(dialog);
  dialog.showModal();
  canvas.focus();
  moveTo(position);
  draw();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      resolve(isPainted(canvas) ? current() : undefined);
      show(dialog);
      dialog.remove();
    };
  });
}
