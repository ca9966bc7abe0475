// The Engine view. Each card is read on its own, since a GPU reports its memory only between batches.

import { callJson, call } from "./api.js";
import { button, card, definitionList, formatBytes, hint, html, scrollRegion, show, table, update } from "./dom.js";
import { poll } from "./poll.js";
import { refreshState, setSleepAsked, watchState } from "./state.js";
import { inOwnWords } from "./wording.js";

const TIMEOUT_MS = 60_000;

/** @type {(reply: Object) => HTMLElement} */
const queue = ({ loads: [load] }) => definitionList({ Running: load.num_running_reqs, Waiting: load.num_waiting_reqs });

/** @type {(reply: Object) => HTMLElement} */
const memory = ({ loads: [{ memory: bytes }] }) =>
  definitionList({
    "Resident": bytes.resident_bytes && formatBytes(bytes.resident_bytes),
    "Free on the host": bytes.available_bytes && formatBytes(bytes.available_bytes),
    "Free on the GPU": bytes.gpu_total_bytes && `${formatBytes(bytes.gpu_free_bytes)} of ${formatBytes(bytes.gpu_total_bytes)}`,
  });

/** @type {(model: Object) => HTMLElement} */
const weights = (model) =>
  definitionList({
    "Weight version": model.weight_version,
    Model: model.model_path,
    Revision: model.revision,
    Device: model.engine.device,
    Release: model.engine.version,
  });

/** @type {(reply: Object) => HTMLElement} */
function adapterTable({ adapters }) {
  if (!adapters.length) return hint("No adapters are loaded.");
  const cells = ({ name, active, scale, layers, checksum }) => [name, active ? `at ${scale}` : "no", layers, checksum.slice(0, 12)];
  return table(["Name", "Active", "Layers", "Checksum"], adapters.map(cells));
}

/** @returns {HTMLElement} */
function stateCard() {
  const state = html("p", { role: "status" });
  const failure = html("p", { role: "alert", class: "error" });
  watchState(({ sentence }) => update(state, sentence));
  const action = (label, route, onPending) => {
    const control = button(label, async () => {
      if (control.ariaDisabled === "true") return;
      control.ariaDisabled = true;
      failure.textContent = "";
      onPending?.(true);
      await call(route, { json: {} }).catch((error) => (failure.textContent = inOwnWords(error.message)));
      await refreshState();
      onPending?.(false);
      control.ariaDisabled = false;
    });
    return control;
  };
  const buttons = html("div", { class: "row" }, action("Sleep", "sleep", setSleepAsked), action("Wake", "wake_up"));
  return card("State", state, buttons, hint("Sleep frees memory once accepted requests have finished."), failure);
}

/** @type {(panel: HTMLElement) => void} */
export function mountEngine(panel) {
  const live = (route, describe) => {
    const node = html("div");
    const onReading = ({ value, error }) => update(node, value ? describe(value) : hint(error ? inOwnWords(error.message) : "Checking…"));
    poll((signal) => callJson(route, { signal, timeoutMs: TIMEOUT_MS }), onReading, { panel });
    return node;
  };
  const cards = [
    html("div", { class: "halves" }, card("Queue", live("v1/loads", queue)), card("Memory", live("v1/loads?include=memory", memory))),
    card("Weights", live("model_info", weights)),
    card("Adapters", scrollRegion("Loaded adapters", live("v1/adapters", adapterTable))),
  ];
  show(panel, stateCard(), html("div", { class: "stack" }, cards));
}
