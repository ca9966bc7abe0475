// Code snippets that repeat a request, in curl and in Python.

import { hasKey, stringify } from "./api.js";
import { card, html } from "./dom.js";

/** @typedef {{curl: string, python: string}} Calls */

/** @typedef {{field: string, name: string, file: Blob}} Upload A file, and the request's field that takes it. */

const address = (route) => new URL(route, document.baseURI).href;
const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonKey = () => (hasKey() ? 'os.environ["ROLLFLOW_API_KEY"]' : '"unused"');
const imports = (...names) => [hasKey() && "os", ...names].filter(Boolean).map((name) => `import ${name}`);

/** @type {(value: any) => string} */
function pythonLiteral(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(pythonLiteral).join(", ")}]`;
  if (typeof value !== "object") return stringify(value);
  const pairs = Object.entries(value).map(([name, item]) => `${pythonLiteral(name)}: ${pythonLiteral(item)}`);
  return `{${pairs.join(", ")}}`;
}

/** @type {(callee: string, fields: Object, ...more: string[]) => string} */
function pythonCall(callee, fields, ...more) {
  const named = Object.entries(fields).map(([name, value]) => `${name}=${pythonLiteral(value)}`);
  return `${callee}(\n${[...named, ...more].map((argument) => `    ${argument},\n`).join("")})`;
}

/** @type {(route: string, body: Object, uploads?: Upload[]) => string} */
function curl(route, body, uploads = []) {
  const text = (value) => (typeof value === "string" ? value : stringify(value));
  const parts = Object.entries(body).map(([name, value]) => `--form-string ${shellQuote(`${name}=${text(value)}`)}`);
  return [
    `curl ${shellQuote(address(route))}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $ROLLFLOW_API_KEY"'] : []),
    ...(uploads.length
      ? [...uploads.map(({ field, name }) => `-F ${field}=@${name}`), ...parts]
      : ["-H 'Content-Type: application/json'", `-d ${shellQuote(stringify(body))}`]),
  ].join(" \\\n  ");
}

/**
 * OpenAI's client drops an empty list from a form, so there the adapters go as JSON.
 * @type {(fields: Object) => Object}
 */
const forForm = (fields) => (fields.lora ? { ...fields, lora: stringify(fields.lora) } : fields);

/** @type {(uploads: Upload[]) => string[]} */
function pythonUploads(uploads) {
  return [...Map.groupBy(uploads, ({ field }) => field)].map(([field, files]) => {
    const opened = files.map(({ name }) => `open("${name}", "rb")`).join(", ");
    return `${field}=${files.length > 1 ? `[${opened}]` : opened}`;
  });
}

/** @type {(modules: string[], ...lines: string[]) => string} */
function openai(modules, ...lines) {
  const client = `client = openai.OpenAI(base_url=${pythonLiteral(address("v1"))}, api_key=${pythonKey()})`;
  return [...imports(...modules, "openai"), "", client, ...lines].join("\n");
}

/** @type {(body: Object, uploads: Upload[]) => Calls} */
export function imageCalls(body, uploads) {
  const { prompt, ...rest } = body;
  const isEdit = uploads.length > 0;
  const fields = { prompt, extra_body: isEdit ? forForm(rest) : rest };
  return {
    curl: curl(isEdit ? "v1/images/edits" : "v1/images/generations", body, uploads),
    python: openai(
      ["base64", "pathlib"],
      pythonCall(`reply = client.images.${isEdit ? "edit" : "generate"}`, fields, ...pythonUploads(uploads)),
      "for image in reply.data:",
      '    pathlib.Path(f"{image.seed}.png").write_bytes(base64.b64decode(image.b64_json))',
    ),
  };
}

/** @type {(body: Object, uploads: Upload[]) => Calls} */
export function videoCalls(body, uploads) {
  const { prompt, ...rest } = body;
  const started = curl("v1/videos", body, uploads);
  return {
    curl: `${started}\n# Poll /v1/videos/ID until it is completed, then get /v1/videos/ID/content?variant=SAMPLE.`,
    python: openai(
      [],
      pythonCall("video = client.videos.create_and_poll", { prompt, extra_body: forForm(rest) }, ...pythonUploads(uploads)),
      "for index, seed in enumerate(video.seeds):",
      '    client.videos.download_content(video.id, variant=str(index)).write_to_file(f"{seed}.mp4")',
    ),
  };
}

/** @type {(body: Object) => Calls} */
export function chatCalls(body) {
  const { lora, ...rest } = body;
  return {
    curl: curl("v1/chat/completions", body),
    python: openai(
      [],
      pythonCall("reply = client.chat.completions.create", lora ? { ...rest, extra_body: { lora } } : rest),
      "print(reply.choices[0].message.content)",
    ),
  };
}

/** @type {(body: Object) => Calls} */
export const rolloutCalls = (body) => ({
  curl: `${curl("v1/rollouts", body)} \\\n  -o trajectory.safetensors`,
  python: [
    "import rollflow",
    "",
    `engine = rollflow.connect(${pythonLiteral(address(".").slice(0, -1))})`,
    pythonCall("trajectory = engine.rollout", body),
    'trajectory.save("trajectory.safetensors")',
  ].join("\n"),
});

/** @type {(calls: Calls, heading?: string) => HTMLElement} */
export function callsCard({ curl, python }, heading = "Code") {
  const block = (title, text) => {
    const code = html("pre", { tabindex: 0, "aria-label": title }, text);
    const onclick = () => {
      // Browsers give no clipboard access over plain HTTP to other hosts, so the text is also selected.
      getSelection().selectAllChildren(code);
      navigator.clipboard?.writeText(text);
    };
    const copy = html("button", { onclick }, `Copy ${title}`);
    return html("details", { open: title === "curl" }, html("summary", {}, title), code, copy);
  };
  return card(heading, block("curl", curl), block("Python", python));
}
