// A mask, which is kept as strokes so that it can be undone and drawn at any size.

/**
 * Positions and widths are in pixels of the upright image.
 * @typedef {{points: number[][], width: number, erases: boolean}} Stroke
 * @typedef {{width: number, height: number, strokes: Stroke[]}} Mask
 */

const COLOUR = "#00c2e0";

/** @type {(context: CanvasRenderingContext2D, stroke: Stroke) => void} */
function trace(context, { points, width }) {
  Object.assign(context, { lineWidth: width, lineCap: "round", lineJoin: "round" });
  // A line of no length would not be drawn, so each stroke opens with a dot.
  context.beginPath();
  context.arc(...points[0], width / 2, 0, 2 * Math.PI);
  context.fill();
  context.beginPath();
  for (const point of points) context.lineTo(...point);
  context.stroke();
}

/**
 * Fills a canvas of any size with the mask, leaving the part that is kept transparent.
 * @type {(canvas: HTMLCanvasElement | OffscreenCanvas, mask: Mask, colour?: string) => CanvasRenderingContext2D}
 */
export function drawMask(canvas, { width, height, strokes }, colour = COLOUR) {
  const context = canvas.getContext("2d");
  context.reset();
  context.scale(canvas.width / width, canvas.height / height);
  context.fillStyle = context.strokeStyle = colour;
  for (const stroke of strokes) {
    context.globalCompositeOperation = stroke.erases ? "destination-out" : "source-over";
    trace(context, stroke);
  }
  return context;
}

/**
 * Erasing can leave faint edges, which the server would not count either.
 * @type {(canvas: HTMLCanvasElement) => boolean}
 */
export function isPainted(canvas) {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  for (let alpha = 3; alpha < data.length; alpha += 4) if (data[alpha] >= 128) return true;
  return false;
}

/**
 * A PNG of the image's size, which is transparent where it is repainted, as OpenAI's `mask` is.
 * @type {(mask: Mask) => Promise<Blob>}
 */
export function maskFile(mask) {
  const canvas = new OffscreenCanvas(mask.width, mask.height);
  const context = drawMask(canvas, mask, "black");
  context.globalCompositeOperation = "xor";
  context.fillRect(0, 0, mask.width, mask.height);
  return canvas.convertToBlob();
}
