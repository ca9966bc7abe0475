// Which way up an image file is. Browsers read fewer kinds of metadata than the server does, and a
// mask must lie on the image as the server sees it, so the page reads the orientation itself.

const ORIENTATION_TAG = 0x112;
const EXIF_LABEL = "Exif\0\0";
const EXIF_KEYWORD = "Raw profile type exif\0";
const JPEG = { app1: 0xe1, startOfScan: 0xda };

/** For each EXIF orientation from 1, the matrix that turns the stored image upright about its centre. */
const MATRICES = [
  [1, 0, 0, 1],
  [-1, 0, 0, 1],
  [-1, 0, 0, -1],
  [1, 0, 0, -1],
  [0, 1, 1, 0],
  [0, 1, -1, 0],
  [0, -1, -1, 0],
  [0, -1, 1, 0],
];

/** @typedef {{kind: string, data: Uint8Array, start: number, end: number}} Chunk */

const text = (bytes) => new TextDecoder("latin1").decode(bytes);
const startsWith = (bytes, prefix) => text(bytes.subarray(0, prefix.length)) === prefix;
const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/**
 * The chunks of a PNG or a WebP, or the segments of a JPEG before its pixels. EXIF data has the kind "EXIF".
 * @type {(bytes: Uint8Array) => Generator<Chunk>}
 */
function* chunks(bytes) {
  const view = viewOf(bytes);
  const isPng = startsWith(bytes.subarray(1), "PNG");
  if (isPng || startsWith(bytes, "RIFF")) {
    for (let start = isPng ? 8 : 12, end; start + 8 <= bytes.length; start = end) {
      const length = isPng ? view.getUint32(start) : view.getUint32(start + 4, true);
      const kind = text(bytes.subarray(start + (isPng ? 4 : 0)).subarray(0, 4)).toUpperCase();
      end = start + 8 + length + (isPng ? 4 : length % 2);
      yield { kind, data: bytes.subarray(start + 8, start + 8 + length), start, end };
    }
  } else if (bytes[0] === 0xff) {
    for (let start = 2, end; start + 4 <= bytes.length && bytes[start + 1] !== JPEG.startOfScan; start = end) {
      end = start + 2 + view.getUint16(start + 2);
      const data = bytes.subarray(start + 4, end);
      if (bytes[start + 1] === JPEG.app1) yield { kind: startsWith(data, EXIF_LABEL) ? "EXIF" : "XMP ", data, start, end };
    }
  }
}

/** @type {(bytes: Uint8Array) => Promise<string>} */
const inflate = (bytes) => new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();

/** @type {(exif: Uint8Array) => number | undefined} */
function inExif(exif) {
  while (startsWith(exif, EXIF_LABEL)) exif = exif.subarray(EXIF_LABEL.length);
  const read = (offset) => viewOf(exif).getUint16(offset, startsWith(exif, "II"));
  const directory = viewOf(exif).getUint32(4, startsWith(exif, "II"));
  const entries = Array.from({ length: read(directory) }, (_, index) => directory + 2 + 12 * index);
  const entry = entries.find((offset) => read(offset) === ORIENTATION_TAG);
  return entry && read(entry + 8);
}

/**
 * ImageMagick's older form in a PNG: hexadecimal text, after three lines of heading.
 * @type {(chunk: Chunk) => Promise<number | undefined>}
 */
async function inExifText({ kind, data }) {
  const body = data.subarray(EXIF_KEYWORD.length);
  const lines = (kind === "ZTXT" ? await inflate(body.subarray(1)) : text(body)).split("\n");
  return inExif(Uint8Array.from(lines.slice(3).join("").match(/../g), (digits) => parseInt(digits, 16)));
}

/** As on the server, EXIF wins over XMP, and damaged metadata counts as none. */
const SOURCES = [
  [({ kind }) => kind === "EXIF", ({ data }) => inExif(data)],
  [({ data }) => startsWith(data, EXIF_KEYWORD), inExifText],
  [
    ({ kind, data }) => kind === "XMP " || startsWith(data, "XML:com.adobe.xmp"),
    ({ data }) => text(data).match(/tiff:Orientation(?:="|>)(\d)/)[1],
  ],
];

/** @type {(found: Chunk[]) => Promise<number[]>} */
async function matrixOf(found) {
  for (const [holds, read] of SOURCES) {
    const orientation = await Promise.resolve(found.find(holds)).then((chunk) => chunk && read(chunk)).catch(() => undefined);
    if (MATRICES[orientation - 1]) return MATRICES[orientation - 1];
  }
  return MATRICES[0];
}

/**
 * The file without the metadata by which a browser might turn it. A WebP states its length, so there it is blanked.
 * @type {(bytes: Uint8Array, found: Chunk[]) => Blob}
 */
function withoutOrientation(bytes, found) {
  const parts = [];
  let kept = 0;
  for (const { start, end } of found.filter((chunk) => SOURCES.some(([holds]) => holds(chunk)))) {
    parts.push(bytes.subarray(kept, start));
    if (startsWith(bytes, "RIFF")) parts.push(bytes.slice(start, end).fill(0, 8));
    kept = end;
  }
  return new Blob([...parts, bytes.subarray(kept)]);
}

/**
 * The upright image's size, and a picture of it whose longer side is at most `maxSide`.
 * @type {(bytes: Uint8Array, maxSide: number) => Promise<{width: number, height: number, picture: Blob}>}
 */
export async function upright(bytes, maxSide) {
  const found = [...chunks(bytes)];
  const matrix = await matrixOf(found);
  // The server ignores colour profiles too.
  const stored = await createImageBitmap(withoutOrientation(bytes, found), { colorSpaceConversion: "none" });
  const [width, height] = matrix[0] ? [stored.width, stored.height] : [stored.height, stored.width];
  const scale = Math.min(1, maxSide / Math.max(width, height));
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  const context = canvas.getContext("2d");
  context.imageSmoothingQuality = "high";
  context.setTransform(...matrix.map((entry) => entry * scale), canvas.width / 2, canvas.height / 2);
  context.drawImage(stored, -stored.width / 2, -stored.height / 2);
  stored.close();
  return { width, height, picture: await canvas.convertToBlob() };
}
