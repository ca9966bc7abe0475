// Code snippets that repeat the last request, in curl and in Python.

import { hasKey } from "./api.js";
import { card, html } from "./dom.js";

/** @typedef {{curl: string, python: string}} Calls */

/** The file name that snippets use for an uploaded image. */
const INPUT_IMAGE = "input.png";

const address = (route) => new URL(route, document.baseURI).href;
const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonKey = () => (hasKey() ? 'os.environ["ROLLFLOW_API_KEY"]' : '"unused"');
const imports = (...names) => [hasKey() && "os", ...names].filter(Boolean).map((name) => `import ${name}`);

/** @type {(value: any) => string} */
function pythonLiteral(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(pythonLiteral).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([name, item]) => `${pythonLiteral(name)}: ${pythonLiteral(item)}`);
  return `{${pairs.join(", ")}}`;
}

/** @type {(callee: string, fields: Object, ...more: string[]) => string} */
function pythonCall(callee, fields, ...more) {
  const named = Object.entries(fields).map(([name, value]) => `${name}=${pythonLiteral(value)}`);
  return `${callee}(\n${[...named, ...more].map((argument) => `    ${argument},\n`).join("")})`;
}

/** @type {(route: string, body: Object, imageField?: string | false) => string} */
function curl(route, body, imageField) {
  const parts = Object.entries(body).map(([name, value]) => `--form-string ${shellQuote(`${name}=${value}`)}`);
  return [
    `curl ${shellQuote(address(route))}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $ROLLFLOW_API_KEY"'] : []),
    ...(imageField
      ? [`-F ${imageField}=@${INPUT_IMAGE}`, ...parts]
      : ["-H 'Content-Type: application/json'", `-d ${shellQuote(JSON.stringify(body))}`]),
  ].join(" \\\n  ");
}

/** @type {(modules: string[], ...lines: string[]) => string} */
function openai(modules, ...lines) {
  const client = `client = openai.OpenAI(base_url=${pythonLiteral(address("v1"))}, api_key=${pythonKey()})`;
  return [...imports(...modules, "openai"), "", client, ...lines].join("\n");
}

/** @type {(body: Object, isEdit: boolean) => Calls} */
export function imageCalls(body, isEdit) {
  const { prompt, ...extra_body } = body;
  const method = isEdit ? "edit" : "generate";
  const upload = isEdit ? [`image=open("${INPUT_IMAGE}", "rb")`] : [];
  return {
    curl: curl(isEdit ? "v1/images/edits" : "v1/images/generations", body, isEdit && "image"),
    python: openai(
      ["base64", "pathlib"],
      pythonCall(`reply = client.images.${method}`, { prompt, extra_body }, ...upload),
      "for image in reply.data:",
      '    pathlib.Path(f"{image.seed}.png").write_bytes(base64.b64decode(image.b64_json))',
    ),
  };
}

/** @type {(body: Object, hasFrame: boolean) => Calls} */
export function videoCalls(body, hasFrame) {
  const { prompt, ...extra_body } = body;
  const upload = hasFrame ? [`input_reference=open("${INPUT_IMAGE}", "rb")`] : [];
  const started = curl("v1/videos", body, hasFrame && "input_reference");
  return {
    curl: `${started}\n# Poll /v1/videos/ID until it is completed, then get /v1/videos/ID/content?variant=SAMPLE.`,
    python: openai(
      [],
      pythonCall("video = client.videos.create_and_poll", { prompt, extra_body }, ...upload),
      "for index, seed in enumerate(video.seeds):",
      '    client.videos.download_content(video.id, variant=str(index)).write_to_file(f"{seed}.mp4")',
    ),
  };
}

/** @type {(body: Object) => Calls} */
export const chatCalls = (body) => ({
  curl: curl("v1/chat/completions", body),
  python: openai(
    [],
    pythonCall("reply = client.chat.completions.create", body),
    "print(reply.choices[0].message.content)",
  ),
});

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

/** @type {(calls: Calls) => HTMLElement} */
export function callsCard({ curl, python }) {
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
  return card("Code", block("curl", curl), block("Python", python));
}
