// Calls to the server. Routes are relative, so the page also works under a proxy's prefix.

const STORED_KEY = "rollflow key";
let asking = null;

/** It lasts as long as the tab. */
export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;

/** @returns {Promise<void>} */
function askForKey() {
  const dialog = document.getElementById("key");
  const input = dialog.querySelector("input");
  asking ??= new Promise((resolve) => {
    dialog.querySelector(".error").textContent = hasKey() ? "That key was refused." : "";
    dialog.onclose = () => {
      // Nothing works without a key, so Escape does not dismiss the question.
      if (!input.value || !input.checkValidity()) return dialog.showModal();
      sessionStorage.setItem(STORED_KEY, input.value.trim());
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/**
 * Seeds have up to 63 bits, so integers that a number cannot hold stay as their digits.
 * @type {(text: string) => any}
 */
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    value > Number.MAX_SAFE_INTEGER && /^\d+$/.test(context?.source) ? context.source : value);

/**
 * Throws the server's own message, with its `status`.
 * @param {string} route
 * @param {RequestInit & {json?: Object}} options
 * @returns {Promise<Response>}
 */
export async function call(route, { json, ...options } = {}) {
  const headers = {};
  if (hasKey()) headers.Authorization = `Bearer ${sessionStorage.getItem(STORED_KEY)}`;
  if (json) headers["Content-Type"] = "application/json";
  const body = json ? JSON.stringify(json) : options.body;
  const sent = fetch(route, { method: body ? "POST" : "GET", ...options, body, headers });
  const reply = await sent.catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) return askForKey().then(() => call(route, { json, ...options }));
  const refusal = await reply.json().catch(() => null);
  const message = refusal?.error?.message ?? `The server answered ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

/** @type {(route: string, options?: Object) => Promise<any>} */
export const ask = async (route, options) => parse(await (await call(route, options)).text());

/**
 * The JSON of each server-sent event.
 * @param {Response} reply
 * @returns {AsyncGenerator<any>}
 */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  const broken = () => Promise.reject(new Error("The connection to the server broke."));
  let unfinished = "";
  for (let piece; !(piece = await reader.read().catch(broken)).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines.filter((own) => own.startsWith("data: {"))) {
      const event = parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

/** @type {(milliseconds: number) => Promise<void>} */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
