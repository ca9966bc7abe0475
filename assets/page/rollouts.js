// Running a rollout or opening its file, and showing it.

import { describeAdapters } from "./adapters.js";
import { call } from "./api.js";
import { callsCard, rolloutCalls } from "./calls.js";
import { imageCanvas } from "./colours.js";
import { card, definitionList, download, field, hint, html, scrollRegion, show, table } from "./dom.js";
import { taskForm } from "./form.js";
import { visitHistory } from "./history.js";
import { paths } from "./paths.js";
import { plot, formatNumber } from "./plot.js";
import { adjustRolloutBoxes, rolloutBoxes, rolloutRequest } from "./rollout-settings.js";
import { readMessage, readTrajectory } from "./trajectory.js";
import { inOwnWords, warnings } from "./wording.js";

const GROUPS_PER_PAGE = 8;
const MAX_SAMPLES = 64;

/** @type {(trajectory: Object, file: Blob, name: string) => HTMLElement} */
function overview({ info, tensors, groups }, file, name) {
  const { request, adapters } = info;
  const about = definitionList({
    Model: info.model,
    "Weight version": info.weight_version,
    Adapters: adapters?.length ? describeAdapters(adapters) : null,
    Samples: `${groups.length} × ${groups[0].rows.length}`,
    Seed: request.seed,
    Steps: request.steps,
    "CFG scale": request.cfg_scale,
    Temperature: request.temperature,
    Rule: request.sde ? `${request.sde.rule} at ${request.sde.noise_level}` : null,
    "Forward passes": tensors.tokens ? null : info.denoiser_evaluations,
    File: download(file, name),
  });
  return card("Trajectory", about, warnings(info.warnings));
}

/** @type {(trajectory: Object, rows: number[]) => Promise<SVGElement>} */
async function logProbPlot({ tensors }, rows) {
  const steps = await tensors.sde_steps?.values();
  const lengths = await tensors.lengths?.values();
  const line = async (row) => {
    const values = (await tensors.log_probs.at(row).values()).slice(0, lengths?.[row]);
    const hasWindows = tensors.sde_steps?.shape.length === 2;
    const window = hasWindows ? await tensors.sde_steps.at((await tensors.prompt_index.values())[row]).values() : steps;
    return { name: `Sample ${row}`, points: [...values].map((value, index) => [window?.[index] ?? index, value]) };
  };
  return plot("Log-probability", steps ? "step" : "token", await Promise.all(rows.map(line)));
}

/** @type {(file: Blob) => HTMLElement} */
function driftCard(file) {
  const result = html("div", { class: "stack", role: "status" });
  const onclick = async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = true;
    show(result, html("progress", { "aria-label": "Progress" }), hint("Replaying…"));
    try {
      const { info } = await readMessage(await (await call("v1/replays", { body: file })).blob());
      const { drift, sde_steps: steps } = info;
      const hasWindows = Array.isArray(steps[0]);
      const points = drift.per_step.map((value, index) => [hasWindows ? index : steps[index] ?? index, value]);
      const versions = `Rolled out at version ${info.rollout_weight_version}, replayed at ${info.weight_version}`;
      const verdict = drift.max === 0 ? "no drift" : `mean ${formatNumber(drift.mean)}, max ${formatNumber(drift.max)}`;
      const chart = plot("Mean drift", hasWindows ? "step of the window" : steps.length ? "step" : "token", [{ name: "Mean drift", points }], [0]);
      show(result, chart, html("p", {}, `${versions}: ${verdict}.`));
    } catch (error) {
      show(result, html("p", { class: "error" }, inOwnWords(error.message)));
    }
    button.ariaDisabled = false;
  };
  const button = html("button", { onclick }, "Replay on this engine");
  return card("Replay drift", result, html("div", { class: "row" }, button));
}

/** @type {(trajectory: Object, rows: number[]) => HTMLElement} */
function completions({ info }, rows) {
  const cells = (row) => [row, info.completions[row].text, info.completions[row].finish_reason.type];
  return scrollRegion("Completions", table(["#", "Text", "Finish reason"], rows.map(cells)));
}

/** @type {(trajectory: Object, choose: (group: Object) => void) => Promise<HTMLElement>} */
async function groupsCard({ tensors: { pixels }, groups }, choose) {
  const list = html("div", { class: "row" });
  const view = { page: 0, frame: 0, chosen: groups[0], drawCount: 0 };
  const entry = async (group) => {
    const rows = pixels ? group.rows.slice(0, MAX_SAMPLES) : [];
    const images = await Promise.all(rows.map((row) => imageCanvas(pixels.at(row, view.frame), `Sample ${row}`)));
    const onclick = () => {
      for (const child of list.children) child.ariaPressed = child === button;
      choose((view.chosen = group));
    };
    const attributes = { class: "group", "aria-pressed": String(group === view.chosen), onclick };
    const button = html("button", attributes, html("span", { class: "text" }, group.prompt), html("span", { class: "strip" }, images));
    return button;
  };
  const draw = async () => {
    const drawCount = ++view.drawCount;
    const entries = await Promise.all(groups.slice(view.page * GROUPS_PER_PAGE).slice(0, GROUPS_PER_PAGE).map(entry));
    if (drawCount === view.drawCount) show(list, entries);
  };
  const slider = (label, name, count) => {
    const oninput = ({ target }) => {
      view[name] = target.valueAsNumber;
      draw();
    };
    return count > 1 && field(label, name, { type: "range", min: 0, max: count - 1, value: 0, oninput });
  };
  await draw();
  const size = groups[0].rows.length;
  return card(
    "Groups",
    slider(`Page, of ${GROUPS_PER_PAGE} groups each`, "page", Math.ceil(groups.length / GROUPS_PER_PAGE)),
    slider("Frame", "frame", pixels?.shape[1]),
    list,
    size > MAX_SAMPLES && hint(`The first ${MAX_SAMPLES} of ${size} samples are shown.`),
  );
}

/** @type {(file: Blob, name: string) => Promise<{cards: HTMLElement[], info: Object}>} */
async function viewOf(file, name) {
  const trajectory = await readTrajectory(file);
  const { tokens, log_probs } = trajectory.tensors;
  const detail = html("div", { class: "stack" });
  const chart = html("div");
  let latest;
  const choose = async (group) => {
    const rows = (latest = group).rows.slice(0, MAX_SAMPLES);
    const samples = tokens ? completions(trajectory, rows) : await paths(trajectory, rows);
    const lines = log_probs && (await logProbPlot(trajectory, rows));
    if (group !== latest) return;
    show(detail, samples);
    show(chart, lines);
  };
  await choose(trajectory.groups[0]);
  const groups = await groupsCard(trajectory, choose);
  const cards = [
    overview(trajectory, file, name),
    groups,
    card(tokens ? "Completions" : "From noise to image", detail),
    log_probs && html("div", { class: "halves" }, card("Log-probability", chart), driftCard(file)),
  ];
  return { cards, info: trajectory.info };
}

/**
 * Returns a function that opens a trajectory file.
 * @type {(panel: HTMLElement, model: Object) => (file: File) => Promise<void>}
 */
export function mountRollouts(panel, model) {
  const output = html("div", { class: "stack" });
  const failure = html("p", { role: "alert", class: "error" });
  // Our validation throws a plain Error. Any other type, such as TypeError, means inconsistent tensors.
  const showFailure = (name, error) => (failure.textContent = `${name}: ${error.name === "Error" ? error.message : "The file is damaged."}`);

  let wanted;
  const display = (entry, cards) => {
    wanted = entry;
    show(output, cards, entry?.calls && callsCard(entry.calls));
  };
  const showHint = () => display(undefined, card("Trajectory", hint("Run a rollout, or drop a trajectory file anywhere on the page.")));
  const history = visitHistory(async (entry) => {
    failure.textContent = "";
    if (!entry) return showHint();
    wanted = entry;
    const view = await viewOf(entry.file, entry.name).catch((error) => void showFailure(entry.name, error));
    if (!view) return;
    // Cards that come too late pass through a node of their own, which revokes their URLs.
    if (entry === wanted) display(entry, view.cards);
    else show(html("div", {}, view.cards));
  });
  const keep = (entry, { cards, info }) => {
    const kept = { ...entry, note: `Seed ${info.request.seed ?? "list"}` };
    history.add(kept);
    display(kept, cards);
  };

  const run = async (values, { signal }) => {
    const body = rolloutRequest(values);
    const name = "trajectory.safetensors";
    const file = await (await call("v1/rollouts", { json: body, signal })).blob();
    const view = await viewOf(file, name);
    const { request, adapters } = view.info;
    // The active adapters may have changed when the call is repeated.
    if (adapters?.length) body.lora = adapters.map(({ name, scale }) => ({ name, scale }));
    const calls = rolloutCalls({ ...body, seed: BigInt(request.seed) });
    keep({ title: body.prompts.join(", "), files: [file], file, name, calls }, view);
  };

  const open = async (file) => {
    failure.textContent = "";
    try {
      // The file stays on disk, so it does not count as memory.
      keep({ title: file.name, files: [], file, name: file.name }, await viewOf(file, file.name));
    } catch (error) {
      showFailure(file.name, error);
    }
  };
  const onchange = ({ target }) => target.files[0] && open(target.files[0]).then(() => (target.value = ""));
  const opener = html("div", { class: "card" }, field("Open a trajectory", "file", { type: "file", onchange }), failure);
  const form = taskForm("Roll out", rolloutBoxes(model), run, adjustRolloutBoxes);
  showHint();
  show(panel, html("div", { class: "stack" }, form, opener, history.card), output);
  return open;
}
