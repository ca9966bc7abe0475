// Running a rollout or opening its file, and showing it.

import { call } from "./api.js";
import { callsCard, rolloutCalls } from "./calls.js";
import { pictureCanvas } from "./colours.js";
import * as dom from "./dom.js";
import { paths } from "./paths.js";
import { plot, short } from "./plot.js";
import { readMessage, readTrajectory } from "./trajectory.js";

const { card, check, choice, facts, field, html, number, show } = dom;
const GROUPS_AT_ONCE = 8;
const MOST_SIBLINGS = 64;

/** @type {(text: string) => number[]} */
function stepList(text) {
  return text.trim().split(/[\s,]+/).filter(Boolean).flatMap((part) => {
    const [, first, last = first] = part.match(/^(\d{1,4})(?:-(\d{1,4}))?$/) ?? [];
    if (!(Number(first) <= Number(last))) throw new Error(`Stochastic steps are like 3-5 or 0, 2; not ${part}`);
    return Array.from({ length: last - first + 1 }, (_, at) => Number(first) + at);
  });
}

/** @type {(values: Object) => Object} */
function request({ prompts, rule, noise_level, window, ...rest }) {
  const body = { prompts: prompts.split("\n").filter((line) => line.trim()), ...rest };
  if (rule && rule !== "none") {
    body.sde = { rule, ...(noise_level != null && { noise_level }), ...(window && { steps: stepList(window) }) };
  }
  return body;
}

/** @type {(model: Object) => dom.Child[]} */
function fields({ defaults, served_model_name }) {
  const example = served_model_name === "demo" ? "a red circle\na small blue triangle on white" : "";
  const decimal = { step: "any" };
  const own = defaults
    ? [
        number("Width", "width", defaults.width),
        number("Height", "height", defaults.height),
        defaults.fps && number("Frames", "frames", defaults.frames),
        number("Steps", "steps", defaults.steps),
        number(defaults.embedded_guidance == null ? "Guidance" : "True guidance", "cfg_scale", defaults.cfg_scale, decimal),
        choice("Step rule", "rule", ["flow", "dance", "cps", "none"]),
        number("Noise level", "noise_level", 0.7, decimal),
        field("Stochastic steps", "window", { placeholder: "all, or 3-5" }),
        number("TeaCache", "teacache", "off", decimal),
      ]
    : [number("Most tokens", "max_new_tokens", 128), number("Temperature", "temperature", 1, decimal)];
  return [
    dom.prose("Prompts, one to a line", "prompts", example, { required: true }),
    html("div", { class: "pairs" }, number("Siblings", "samples_per_prompt", 1, { value: 6 }), dom.seed(), own),
    defaults ? check("Siblings share their first noise", "shared_noise", true) : check("As chat turns", "chat", true),
  ];
}

/** @type {(trajectory: Object, file: Blob, name: string) => HTMLElement} */
function overview({ info, tensors, groups }, file, name) {
  const { request, adapters } = info;
  const about = facts({
    Model: info.model,
    "Weight version": info.weight_version,
    Adapters: adapters?.length ? adapters.map((own) => `${own.name} × ${own.scale}`).join(", ") : null,
    Samples: `${groups.length} × ${groups[0].rows.length}`,
    Seed: request.seed,
    Rule: request.sde ? `${request.sde.rule} at ${request.sde.noise_level}` : null,
    Evaluations: tensors.tokens ? null : info.denoiser_evaluations,
    File: dom.download(file, name),
  });
  return card("Trajectory", about, dom.warnings(info.warnings));
}

/** @type {(trajectory: Object, rows: number[]) => Promise<SVGElement>} */
async function logProbPlot({ tensors }, rows) {
  const [steps, lengths] = [await tensors.sde_steps?.values(), await tensors.lengths?.values()];
  const line = async (row) => {
    const values = (await tensors.log_probs.at(row).values()).slice(0, lengths?.[row]);
    return { name: `Sample ${row}`, points: [...values].map((value, at) => [steps?.[at] ?? at, value]) };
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
      const points = drift.per_step.map((value, at) => [steps[at] ?? at, value]);
      const versions = `Rolled out at version ${info.rollout_weight_version}, replayed at ${info.weight_version}`;
      const verdict = drift.max === 0 ? "no bit moved" : `mean ${short(drift.mean)}, largest ${short(drift.max)}`;
      const chart = plot("Mean drift", steps.length ? "step" : "token", [{ name: "Mean drift", points }], [0]);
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
  return dom.scrolling("Completions", dom.table(["#", "Text", "Ending"], rows.map(cells)));
}

/** @type {(trajectory: Object, choose: (group: Object) => void) => Promise<HTMLElement>} */
async function groupsCard({ tensors: { pixels }, groups }, choose) {
  const list = html("div", { class: "row" });
  const view = { page: 0, frame: 0, chosen: groups[0], turn: 0 };
  const entry = async (group) => {
    const rows = pixels ? group.rows.slice(0, MOST_SIBLINGS) : [];
    const pictures = await Promise.all(rows.map((row) => pictureCanvas(pixels.at(row, view.frame), `Sample ${row}`)));
    const onclick = () => {
      for (const own of list.children) own.ariaPressed = own === button;
      choose((view.chosen = group));
    };
    const attributes = { class: "group", "aria-pressed": String(group === view.chosen), onclick };
    const button = html("button", attributes, html("span", { class: "text" }, group.prompt), html("span", { class: "strip" }, pictures));
    return button;
  };
  const draw = async () => {
    const turn = ++view.turn;
    const entries = await Promise.all(groups.slice(view.page * GROUPS_AT_ONCE).slice(0, GROUPS_AT_ONCE).map(entry));
    if (turn === view.turn) show(list, entries);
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
    slider(`Page, of ${GROUPS_AT_ONCE} groups each`, "page", Math.ceil(groups.length / GROUPS_AT_ONCE)),
    slider("Frame", "frame", pixels?.shape[1]),
    list,
    size > MOST_SIBLINGS && html("p", { class: "faint" }, `The first ${MOST_SIBLINGS} of ${size} siblings are shown.`),
  );
}

/** @type {(file: Blob, name: string) => Promise<{cards: HTMLElement[], info: Object}>} */
async function viewOf(file, name) {
  const trajectory = await readTrajectory(file);
  const { tokens, log_probs } = trajectory.tensors;
  const [detail, chart] = [html("div", { class: "stack" }), html("div")];
  let latest;
  const choose = async (group) => {
    const rows = (latest = group).rows.slice(0, MOST_SIBLINGS);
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
    card(tokens ? "Completions" : "From noise to picture", detail),
    log_probs && html("div", { class: "halves" }, card("Log-probability", chart), driftCard(file)),
  ];
  return { cards, info: trajectory.info };
}

/**
 * Returns what opens a file.
 * @type {(panel: HTMLElement, model: Object) => (file: File) => Promise<void>}
 */
export function mountRollouts(panel, model) {
  const hint = html("p", { class: "faint" }, "Run a rollout, or drop a trajectory file anywhere on the page.");
  const output = html("div", { class: "stack" }, card("Trajectory", hint));
  const work = async (values, signal) => {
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
      // The page's own messages are plain errors; any other comes from parts that do not fit together.
      failure.textContent = `${file.name}: ${error.name === "Error" ? error.message : "The file is damaged."}`;
    }
  };
  const onchange = ({ target }) => target.files[0] && open(target.files[0]).then(() => (target.value = ""));
  const opener = html("div", { class: "card" }, field("Open a trajectory", "file", { type: "file", onchange }), failure);
  show(panel, html("div", { class: "stack" }, dom.workForm("Roll out", fields(model), work), opener), output);
  return open;
}
