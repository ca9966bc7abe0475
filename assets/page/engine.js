// The engine's state, read every second while it is in view.

import { callJson, call, sleep } from "./api.js";
import { card, definitionList, html, scrollRegion, show, table } from "./dom.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 60_000;

/** @type {(bytes: number | null) => string | null} */
const formatBytes = (bytes) =>
  bytes == null ? null : bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;

/** @type {(signal: AbortSignal) => Promise<HTMLElement>} */
async function adapterList(signal) {
  const { adapters, errorText } = await callJson("v1/adapters", { signal }).catch((error) => ({ errorText: error.message }));
  if (!adapters?.length) return html("p", { class: "faint" }, errorText ?? "No adapters are loaded.");
  const cells = ({ name, active, scale, layers, checksum }) => [name, active ? `at ${scale}` : "no", layers, checksum.slice(0, 12)];
  return table(["Name", "Active", "Layers", "Checksum"], adapters.map(cells));
}

/** @type {(panel: HTMLElement) => void} */
export function mountEngine(panel) {
  const state = html("p", { role: "status" });
  const failure = html("p", { role: "alert", class: "error" });
  const [queue, memory, weights, adapters] = [0, 1, 2, 3].map(() => html("div"));
  // Text that has not changed is left alone, so that it stays selected and screen readers do not repeat it.
  const update = (node, content) => node.textContent !== (content.textContent ?? content) && show(node, content);

  const refresh = async () => {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const notReady = ({ message }) => (message.includes("is asleep") ? "The engine is asleep." : `Not ready: ${message}`);
    const ready = call("ready", { signal }).then(() => "Awake and ready.", notReady);
    const parts = ["v1/loads?include=memory", "model_info"].map((route) => callJson(route, { signal }));
    const known = Promise.all([...parts, adapterList(signal)]).catch(() => null);
    update(state, await ready);
    const [load, model, listed] = (await known) ?? [];
    if (!load) return [queue, memory, weights, adapters].forEach((node) => update(node, "Unknown."));
    const { num_running_reqs, num_waiting_reqs, memory: bytes } = load.loads[0];
    update(queue, definitionList({ Running: num_running_reqs, Waiting: num_waiting_reqs }));
    update(memory, definitionList({
      "Resident": formatBytes(bytes.resident_bytes),
      "Free on the host": formatBytes(bytes.available_bytes),
      "Free on the GPU": bytes.gpu_total_bytes && `${formatBytes(bytes.gpu_free_bytes)} of ${formatBytes(bytes.gpu_total_bytes)}`,
    }));
    update(weights, definitionList({
      "Weight version": model.weight_version,
      Model: model.model_path,
      Revision: model.revision,
      Device: model.engine.device,
      Release: model.engine.version,
    }));
    update(adapters, listed);
  };

  const action = (label, route) => {
    const onclick = async () => {
      failure.textContent = "";
      await call(route, { json: {} }).catch((error) => (failure.textContent = error.message));
      await refresh();
    };
    return html("button", { onclick }, label);
  };
  const buttons = html("div", { class: "row" }, action("Sleep", "sleep"), action("Wake", "wake_up"));
  const note = html("p", { class: "faint" }, "Sleep frees memory once accepted requests have finished.");
  const figures = html("div", { class: "halves" }, card("Queue", queue), card("Memory", memory));
  const rest = [figures, card("Weights", weights), card("Adapters", scrollRegion("Loaded adapters", adapters))];
  show(panel, card("State", state, buttons, note, failure), html("div", { class: "stack" }, rest));

  panel.addEventListener("shown", refresh);
  (async () => {
    for (;; await sleep(POLL_MS)) if (!panel.hidden && !document.hidden) await refresh();
  })();
}
