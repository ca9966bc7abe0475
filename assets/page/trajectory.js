// Reads tensor messages and trajectories.

import { parse } from "./api.js";

/** @type {(bits: number) => number} */
function decodeF16(bits) {
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  return (bits >> 15 ? -1 : 1) * (exponent ? 2 ** (exponent - 15) * (1 + fraction) : 2 ** -14 * fraction);
}

/** Each type's size, and how its bytes become numbers. */
const DTYPES = {
  U8: [1, (bytes) => new Uint8Array(bytes)],
  F32: [4, (bytes) => new Float32Array(bytes)],
  I64: [8, (bytes) => Float64Array.from(new BigInt64Array(bytes), Number)],
  F16: [2, (bytes) => Float32Array.from(new Uint16Array(bytes), decodeF16)],
  BF16: [2, (bytes) => new Float32Array(Uint32Array.from(new Uint16Array(bytes), (bits) => bits << 16).buffer)],
};

const numElements = (sizes) => sizes.reduce((count, size) => count * size, 1);

/** A slice of a file, which is read lazily. */
class Tensor {
  /** @param {Blob} data @param {string} type @param {number[]} shape */
  constructor(data, type, shape) {
    Object.assign(this, { data, type, shape });
  }

  /** @type {(...index: number[]) => Tensor} */
  at(...index) {
    const step = (tensor, position) => {
      const size = tensor.data.size / tensor.shape[0];
      return new Tensor(tensor.data.slice(position * size, (position + 1) * size), this.type, tensor.shape.slice(1));
    };
    return index.reduce(step, this);
  }

  /** @returns {Promise<ArrayLike<number>>} */
  async values() {
    return DTYPES[this.type][1](await this.data.arrayBuffer());
  }
}

/** @typedef {{info: any, tensors: Object<string, Tensor>}} Message */

/** @type {(file: Blob) => Promise<Message>} */
export async function readMessage(file) {
  let start, entries, info;
  try {
    start = 8 + Number(new BigUint64Array(await file.slice(0, 8).arrayBuffer())[0]);
    if (!(start <= file.size)) throw new RangeError();
    const { __metadata__, ...rest } = JSON.parse(await file.slice(8, start).text());
    entries = rest;
    info = parse(__metadata__.rollflow);
  } catch {
    throw new Error("This is not a rollflow trajectory: it has no readable header.");
  }
  const tensor = ([name, { dtype, shape, data_offsets: [from, to] }]) => {
    const data = file.slice(start + from, start + to);
    if (data.size !== numElements(shape) * DTYPES[dtype]?.[0]) {
      throw new Error(`The file is truncated or damaged, at the tensor ${name}.`);
    }
    return [name, new Tensor(data, dtype, shape)];
  };
  return { info, tensors: Object.fromEntries(Object.entries(entries).map(tensor)) };
}

/** @type {(file: Blob) => Promise<Message & {groups: {prompt: string, rows: number[]}[]}>} */
export async function readTrajectory(file) {
  const { info, tensors } = await readMessage(file);
  if (!info?.request || !tensors.prompt_index || !(tensors.tokens || (tensors.latents && tensors.positions))) {
    throw new Error("This is a rollflow file, but not a trajectory.");
  }
  if (info.format !== 1) throw new Error(`This page reads format 1, and the file has ${info.format}.`);
  const { prompts, messages } = info.request;
  const groups = [];
  (await tensors.prompt_index.values()).forEach((group, row) => {
    const prompt = prompts?.[group] ?? messages?.[group]?.at(-1)?.content;
    if (!(group >= 0 && group <= row)) throw new Error("The file's prompt_index is out of order.");
    (groups[group] ??= { prompt: typeof prompt === "string" ? prompt : `Prompt ${group}`, rows: [] }).rows.push(row);
  });
  return { info, tensors, groups: groups.filter(Boolean) };
}

/** @type {(one: ArrayLike<number>, other: ArrayLike<number>) => boolean} */
export const areEqual = (one, other) => one.every((value, index) => value === other[index]);
