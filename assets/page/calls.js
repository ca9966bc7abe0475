// What the page has just asked for, as a shell command and as Python.

import { hasKey } from "./api.js";
import { card, html } from "./dom.js";

/** @typedef {{curl: string, python: string}} Calls */

/** The file name that stands for an uploaded picture. */
const PICTURE = "input.png";

const address = (route) => new URL(route, document.baseURI).href;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonKey = () => (hasKey() ? 'os.environ["ROLLFLOW_API_KEY"]' : '"unused"');
const imports = (...names) => [hasKey() && "os", ...names].filter(Boolean).map((own) => `import ${own}`);

/** @type {(value: any) => string} */
function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).map(([name, own]) => `${literal(name)}: ${literal(own)}`);
  return `{${pairs.join(", ")}}`;
}

/** @type {(callee: string, fields: Object, ...more: string[]) => string} */
function invocation(callee, fields, ...more) {
  const named = Object.entries(fields).map(([name, value]) => `${name}=${literal(value)}`);
  return `${callee}(\n${[...named, ...more].map((own) => `    ${own},\n`).join("")})`;
}

/** @type {(route: string, body: Object, pictureField?: string | false) => string} */
function curl(route, body, pictureField) {
  const parts = Object.entries(body).map(([name, own]) => `--form-string ${quoted(`${name}=${own}`)}`);
  return [
    `curl ${quoted(address(route))}`,
    ...(hasKey() ? ['-H "Authorization: Bearer $ROLLFLOW_API_KEY"'] : []),
    ...(pictureField
      ? [`-F ${pictureField}=@${PICTURE}`, ...parts]
      : ["-H 'Content-Type: application/json'", `-d ${quoted(JSON.stringify(body))}`]),
  ].join(" \\\n  ");
}

/** @type {(modules: string[], ...lines: string[]) => string} */
function openai(modules, ...lines) {
  const client = `client = openai.OpenAI(base_url=${literal(address("v1"))}, api_key=${pythonKey()})`;
  return [...imports(...modules, "openai"), "", client, ...lines].join("\n");
}

/** @type {(body: Object, isEdit: boolean) => Calls} */
export function pictureCalls(body, isEdit) {
  const { prompt, ...extra_body } = body;
  const [method, ...upload] = isEdit ? ["edit", `image=open("${PICTURE}", "rb")`] : ["generate"];
  return {
    curl: curl(isEdit ? "v1/images/edits" : "v1/images/generations", body, isEdit && "image"),
    python: openai(
      ["base64", "pathlib"],
      invocation(`reply = client.images.${method}`, { prompt, extra_body }, ...upload),
      "for picture in reply.data:",
      '    pathlib.Path(f"{picture.seed}.png").write_bytes(base64.b64decode(picture.b64_json))',
    ),
  };
}

/** @type {(body: Object, hasFrame: boolean) => Calls} */
export function videoCalls(body, hasFrame) {
  const { prompt, ...extra_body } = body;
  const upload = hasFrame ? [`input_reference=open("${PICTURE}", "rb")`] : [];
  const started = curl("v1/videos", body, hasFrame && "input_reference");
  return {
    curl: `${started}\n# Poll /v1/videos/ID until it is completed, then get /v1/videos/ID/content?variant=SAMPLE.`,
    python: openai(
      [],
      invocation("video = client.videos.create_and_poll", { prompt, extra_body }, ...upload),
      "for at, seed in enumerate(video.seeds):",
      '    client.videos.download_content(video.id, variant=str(at)).write_to_file(f"{seed}.mp4")',
    ),
  };
}

/** @type {(body: Object) => Calls} */
export const chatCalls = (body) => ({
  curl: curl("v1/chat/completions", body),
  python: openai(
    [],
    invocation("reply = client.chat.completions.create", body),
    "print(reply.choices[0].message.content)",
  ),
});

/** @type {(body: Object) => Calls} */
export const rolloutCalls = (body) => ({
  curl: `${curl("v1/rollouts", body)} \\\n  -o trajectory.safetensors`,
  python: [
    "import rollflow",
    "",
    `engine = rollflow.connect(${literal(address(".").slice(0, -1))})`,
    invocation("trajectory = engine.rollout", body),
    'trajectory.save("trajectory.safetensors")',
  ].join("\n"),
});

/** @type {(calls: Calls) => HTMLElement} */
export function callsCard({ curl, python }) {
  const block = (title, text) => {
    const code = html("pre", { tabindex: 0, "aria-label": title }, text);
    const onclick = () => {
      // Plain HTTP off loopback has no clipboard, so the text is also selected.
      getSelection().selectAllChildren(code);
      navigator.clipboard?.writeText(text);
    };
    const copy = html("button", { onclick }, `Copy ${title}`);
    return html("details", { open: title === "curl" }, html("summary", {}, title), code, copy);
  };
  return card("The same from code", block("curl", curl), block("Python", python));
}
