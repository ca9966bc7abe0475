// Whether the engine takes requests. It is read on its own, so that no slower call can delay it.

import { callJson } from "./api.js";
import { poll } from "./poll.js";

const POLL_MS = 500;
const TIMEOUT_MS = 10_000;

/** A label and a sentence for each of the server's states, and for the two that only the page can be in. */
const WORDS = {
  ready: ["Ready", "Awake and ready."],
  loading: ["Loading", "The model is loading."],
  paused: ["Paused", "The engine is paused. Requests wait until it continues."],
  falling_asleep: ["Falling asleep", "The engine is falling asleep. It finishes accepted requests and refuses new ones."],
  asleep: ["Asleep", "The engine is asleep, and refuses requests until it is woken."],
  missing_weights: ["Missing weights", "The engine is waiting for weights, and refuses requests until it has them."],
  shutting_down: ["Shutting down", "The server is shutting down, and refuses new requests."],
  stopped: ["Stopped", "The engine has stopped. Restart the server."],
  unreachable: ["Not responding", "The server is not responding."],
  unknown: ["Checking…", "Waiting for the server to report its state."],
};

/** @typedef {{name: keyof WORDS, label: string, sentence: string}} State */

const listeners = [];
let reported = "unknown";
let isSleepAsked = false;

/** @returns {State} */
function current() {
  // The engine refuses requests from the moment that it is asked to sleep, which is before the next reading.
  const name = isSleepAsked && ["ready", "paused"].includes(reported) ? "falling_asleep" : reported;
  const [label, sentence] = WORDS[name];
  return { name, label, sentence };
}

const announce = () => listeners.forEach((listener) => listener(current()));

/** Reads the state now. */
export const refreshState = poll(
  (signal) => callJson("server_info", { signal, timeoutMs: TIMEOUT_MS }),
  ({ value, error }) => {
    reported = error ? "unreachable" : value?.state in WORDS ? value.state : "unknown";
    announce();
  },
  { intervalMs: POLL_MS },
);

/** @type {(listener: (state: State) => void) => void} */
export function watchState(listener) {
  listeners.push(listener);
  listener(current());
}

/** @type {(isAsked: boolean) => void} */
export function setSleepAsked(isAsked) {
  isSleepAsked = isAsked;
  announce();
}
