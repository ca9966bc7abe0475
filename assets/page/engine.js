// The engine's state, read every second while it is in view.

import { ask, call, pause } from "./api.js";
import { card, facts, html, scrolling, show, table } from "./dom.js";

const POLL_MS = 1000;
const PATIENCE_MS = 60_000;

/** @type {(bytes: number | null) => string | null} */
const size = (bytes) =>
  bytes == null ? null : bytes < 1e9 ? `${(bytes / 1e6).toFixed(0)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;

/** @type {(signal: AbortSignal) => Promise<HTMLElement>} */
async function adapterList(signal) {
  const { adapters, refusal } = await ask("v1/adapters", { signal }).catch((error) => ({ refusal: error.message }));
  if (!adapters?.length) return html("p", { class: "faint" }, refusal ?? "None is loaded.");
  const cells = (own) => [own.name, own.active ? `at ${own.scale}` : "no", own.layers, own.checksum.slice(0, 12)];
  return table(["Name", "Active", "Layers", "Checksum"], adapters.map(cells));
}

/** @type {(panel: HTMLElement) => void} */
export function mountEngine(panel) {
  const state = html("p", { role: "status" });
  const failure = html("p", { role: "alert", class: "error" });
  const [queue, memory, weights, adapters] = [0, 1, 2, 3].map(() => html("div"));
  // Text that has not changed is left alone, so that it can be selected and is not read out again.
  const update = (node, content) => node.textContent !== (content.textContent ?? content) && show(node, content);

  const refresh = async () => {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const why = ({ message }) => (message.includes("is asleep") ? "It is asleep." : `Not ready: ${message}`);
    const ready = call("ready", { signal }).then(() => "Awake and ready.", why);
    const parts = ["v1/loads?include=memory", "model_info"].map((route) => ask(route, { signal }));
    const known = Promise.all([...parts, adapterList(signal)]).catch(() => null);
    update(state, await ready);
    const [load, model, listed] = (await known) ?? [];
    if (!load) return [queue, memory, weights, adapters].forEach((node) => update(node, "Unknown."));
    const { num_running_reqs, num_waiting_reqs, memory: bytes } = load.loads[0];
    update(queue, facts({ Running: num_running_reqs, Waiting: num_waiting_reqs }));
    update(memory, facts({
      "This process": size(bytes.resident_bytes),
      "Free on the host": size(bytes.available_bytes),
      "Free on the GPU": bytes.gpu_total_bytes && `${size(bytes.gpu_free_bytes)} of ${size(bytes.gpu_total_bytes)}`,
    }));
    update(weights, facts({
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
  const note = html("p", { class: "faint" }, "Sleep gives the memory back once accepted requests have finished.");
  const figures = html("div", { class: "halves" }, card("Queue", queue), card("Memory", memory));
  const rest = [figures, card("Weights", weights), card("Adapters", scrolling("Loaded adapters", adapters))];
  show(panel, card("State", state, buttons, note, failure), html("div", { class: "stack" }, rest));

  panel.addEventListener("shown", refresh);
  (async () => {
    for (;; await pause(POLL_MS)) if (!panel.hidden && !document.hidden) await refresh();
  })();
}
