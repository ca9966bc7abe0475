// Calls to the server. Routes are relative, so the page also works under a proxy's prefix.

const KEY_STORAGE_NAME = "rollflow key";
let keyPrompt = null;

/** The API key is stored until the tab closes. */
export const hasKey = () => sessionStorage.getItem(KEY_STORAGE_NAME) !== null;

/** @returns {Promise<void>} */
function askForKey() {
  const dialog = document.getElementById("key");
  const input = dialog.querySelector("input");
  keyPrompt ??= new Promise((resolve) => {
    dialog.querySelector(".error").textContent = hasKey() ? "That key was rejected." : "";
    dialog.onclose = () => {
      // Nothing works without a key, so Escape does not close the dialog.
      if (!input.value || !input.checkValidity()) return dialog.showModal();
      sessionStorage.setItem(KEY_STORAGE_NAME, input.value.trim());
      input.value = "";
      keyPrompt = null;
      resolve();
    };
    dialog.showModal();
  });
  return keyPrompt;
}

/**
 * Seeds have up to 63 bits, so integers above MAX_SAFE_INTEGER are kept as strings.
 * @type {(text: string) => any}
 */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    value > Number.MAX_SAFE_INTEGER && /^\d+$/.test(context?.source) ? context.source : value);

/**
 * Like JSON.stringify, but it also writes a BigInt, which is how the page holds a seed.
 * @type {(value: any) => string}
 */
export function stringify(value) {
  if (typeof value === "bigint") return String(value);
  if (Array.isArray(value)) return `[${value.map(stringify).join(",")}]`;
  if (typeof value !== "object" || value === null) return JSON.stringify(value);
  const given = Object.entries(value).filter(([, item]) => item !== undefined);
  return `{${given.map(([name, item]) => `${JSON.stringify(name)}:${stringify(item)}`).join(",")}}`;
}

/** @typedef {Error & {status?: number, param?: string}} Refusal `param` is the request's field at fault. */

/** @type {(error: {message: string, param?: string}, status?: number) => Refusal} */
export const refusal = ({ message, param }, status) => Object.assign(new Error(message), { status, param });

/**
 * Fetches a route, or throws a Refusal. The time that it takes to type a key does not count towards `timeoutMs`.
 * @param {string} route
 * @param {RequestInit & {json?: Object, timeoutMs?: number}} options
 * @returns {Promise<Response>}
 */
export async function call(route, options = {}) {
  const { json, timeoutMs, ...init } = options;
  const headers = {};
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(KEY_STORAGE_NAME)}`;
  if (json) headers["Content-Type"] = "application/json";
  const body = json ? stringify(json) : init.body;
  const signal = AbortSignal.any([init.signal, timeoutMs && AbortSignal.timeout(timeoutMs)].filter(Boolean));
  const sent = fetch(route, { method: body ? "POST" : "GET", ...init, body, headers, signal });
  const reply = await sent.catch(() => {
    throw new Error("The server is not responding.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) return askForKey().then(() => call(route, options));
  const errorBody = await reply.json().catch(() => null);
  throw refusal(errorBody?.error ?? { message: `The server answered ${reply.status}.` }, reply.status);
}

/** @type {(route: string, options?: Object) => Promise<any>} */
export const callJson = async (route, options) => parse(await (await call(route, options)).text());

/**
 * The JSON of each server-sent event.
 * @param {Response} reply
 * @returns {AsyncGenerator<any>}
 */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = () => Promise.reject(new Error("The connection to the server broke."));
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read().catch(broken)).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = parse(line.slice("data: ".length));
      if (event.error) throw refusal(event.error);
      yield event;
    }
  }
}

/** @type {(milliseconds: number) => Promise<void>} */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
