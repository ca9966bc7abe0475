// Running a rollout or opening its file, and showing it.

import { call } from "./api.js";
import { callsCard, rolloutCalls } from "./calls.js";
import { imageCanvas } from "./colours.js";
import * as dom from "./dom.js";
import { paths } from "./paths.js";
import { plot, formatNumber } from "./plot.js";
import { readMessage, readTrajectory } from "./trajectory.js";

const { card, checkbox, dropdown, definitionList, field, html, number, show } = dom;
const GROUPS_PER_PAGE = 8;
const MAX_SAMPLES = 64;

/** @type {(text: string) => number[]} */
function stepList(text) {
  return text.trim().split(/[\s,]+/).filter(Boolean).flatMap((part) => {
    const [, first, last = first] = part.match(/^(\d{1,4})(?:-(\d{1,4}))?$/) ?? [];
    if (!(Number(first) <= Number(last))) throw new Error(`SDE steps must look like 3-5 or 0, 2, not ${part}`);
    return Array.from({ length: last - first + 1 }, (_, offset) => Number(first) + offset);
  });
}

/** @type {(values: Object) => Object} */
function request({ prompts, rule, noise_level, sde_steps, ...rest }) {
  const body = { prompts: prompts.split("\n").filter((line) => line.trim()), ...rest };
  if (rule && rule !== "none") {
    body.sde = { rule, ...(noise_level != null && { noise_level }), ...(sde_steps && { steps: stepList(sde_steps) }) };
  }
  return body;
}

/** @type {(model: Object) => dom.Child[]} */
function fields({ defaults, served_model_name }) {
  const example = served_model_name === "demo" ? "a red circle\na small blue triangle on white" : "";
  const decimal = { step: "any" };
  const modelFields = defaults
    ? [
        number("Width", "width", defaults.width),
        number("Height", "height", defaults.height),
        defaults.fps && number("Frames", "frames", defaults.frames),
        number("Steps", "steps", defaults.steps),
        number(defaults.embedded_guidance == null ? "Guidance" : "True CFG scale", "cfg_scale", defaults.cfg_scale, decimal),
        dropdown("Step rule", "rule", ["flow", "dance", "cps", "none"]),
        number("Noise level", "noise_level", 0.7, decimal),
        field("SDE steps", "sde_steps", { placeholder: "all, or 3-5" }),
        number("TeaCache", "teacache", "off", decimal),
      ]
    : [number("Max tokens", "max_new_tokens", 128), number("Temperature", "temperature", 1, decimal)];
  return [
    dom.textArea("Prompts, one per line", "prompts", example, { required: true }),
    html("div", { class: "pairs" }, number("Group size", "samples_per_prompt", 1, { value: 6 }), dom.seed(), modelFields),
    defaults ? checkbox("Share initial noise in each group", "shared_noise", true) : checkbox("Apply the chat template", "chat", true),
  ];
}

/** @type {(trajectory: Object, file: Blob, name: string) => HTMLElement} */
function overview({ info, tensors, groups }, file, name) {
  const { request, adapters } = info;
  const about = definitionList({
    Model: info.model,
    "Weight version": info.weight_version,
    Adapters: adapters?.length ? adapters.map((adapter) => `${adapter.name} × ${adapter.scale}`).join(", ") : null,
    Samples: `${groups.length} × ${groups[0].rows.length}`,
    Seed: request.seed,
    Rule: request.sde ? `${request.sde.rule} at ${request.sde.noise_level}` : null,
    "Forward passes": tensors.tokens ? null : info.denoiser_evaluations,
    File: dom.download(file, name),
  });
  return card("Trajectory", about, dom.warnings(info.warnings));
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
    show(result, html("p", { class: "faint" }, "Replaying…"));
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
      show(result, html("p", { class: "error" }, error.message));
    }
    button.ariaDisabled = false;
  };
  const button = html("button", { onclick }, "Replay on this engine");
  return card("Replay drift", result, html("div", { class: "row" }, button));
}

/** @type {(trajectory: Object, rows: number[]) => HTMLElement} */
function completions({ info }, rows) {
  const cells = (row) => [row, info.completions[row].text, info.completions[row].finish_reason.type];
  return dom.scrollRegion("Completions", dom.table(["#", "Text", "Finish reason"], rows.map(cells)));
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
    size > MAX_SAMPLES && html("p", { class: "faint" }, `The first ${MAX_SAMPLES} of ${size} samples are shown.`),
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
  const hint = html("p", { class: "faint" }, "Run a rollout, or drop a trajectory file anywhere on the page.");
  const output = html("div", { class: "stack" }, card("Trajectory", hint));
  const run = async (values, signal) => {
    const body = request(values);
    const file = await (await call("v1/rollouts", { json: body, signal })).blob();
    const { cards, info } = await viewOf(file, "trajectory.safetensors");
    show(output, cards, callsCard(rolloutCalls({ ...body, seed: info.request.seed })));
  };

  const failure = html("p", { role: "alert", class: "error" });
  const open = async (file) => {
    failure.textContent = "";
    try {
      show(output, (await viewOf(file, file.name)).cards);
    } catch (error) {
      // Our validation throws a plain Error. Any other type, such as TypeError, means inconsistent tensors.
      failure.textContent = `${file.name}: ${error.name === "Error" ? error.message : "The file is damaged."}`;
    }
  };
  const onchange = ({ target }) => target.files[0] && open(target.files[0]).then(() => (target.value = ""));
  const opener = html("div", { class: "card" }, field("Open a trajectory", "file", { type: "file", onchange }), failure);
  show(panel, html("div", { class: "stack" }, dom.taskForm("Roll out", fields(model), run), opener), output);
  return open;
}
