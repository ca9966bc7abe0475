// Conversations with a language model.

import { adapterBoxes, chosenAdapters, takesStrength } from "./adapters.js";
import { call, events } from "./api.js";
import { numberBox, pairs, randomSeed, seedBox, textArea } from "./boxes.js";
import { callsCard, chatCalls } from "./calls.js";
import { button, card, html, show } from "./dom.js";
import { taskForm } from "./form.js";
import { visitHistory } from "./history.js";
import * as ranges from "./ranges.js";

const DEFAULT_MAX_TOKENS = 512;

/**
 * `turns` shows the messages, and `body` is the last request.
 * @typedef {import("./history.js").Entry & {messages: Object[], turns: HTMLElement[], body: Object}} Conversation
 */

/** @type {(role: string, text: string) => HTMLElement} */
const turn = (role, text) => html("p", { class: `turn text ${role}` }, text);

/** @type {(model: Object) => import("./dom.js").Child[]} */
const chatBoxes = ({ context_length, limits }) => [
  textArea("Message", "message", { check: ranges.prompt({}, true), params: ["messages"] }),
  textArea("System prompt", "system", { rows: 2 }),
  pairs(
    numberBox("Max tokens", "max_tokens", "no limit", { value: Math.min(DEFAULT_MAX_TOKENS, context_length >> 2), ...ranges.maxTokens(context_length) }),
    numberBox("Temperature", "temperature", "the model's", ranges.temperature),
    numberBox("Top-p", "top_p", "the model's", ranges.decimal({ above: 0, max: 1 })),
    seedBox(ranges.seed(limits)),
    adapterBoxes(),
  ),
];

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountChat(panel, model) {
  /** @type {Conversation | undefined} */
  let current;
  const log = html("div", { class: "stack", role: "log" });
  const code = html("div");
  const display = (conversation) => {
    current = conversation;
    show(log, conversation?.turns);
    show(code, conversation && callsCard(chatCalls(conversation.body)));
  };
  const history = visitHistory((conversation) => {
    if (conversation === current && conversation) return;
    form.dispatchEvent(new Event("abort"));
    display(conversation);
  });

  const run = async ({ message, system, lora, lora_scale, seed = randomSeed(), ...settings }, { signal }) => {
    const conversation = current ?? { title: message, note: new Date().toLocaleTimeString(), files: [], messages: [], turns: [] };
    const userMessage = { role: "user", content: message };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...conversation.messages, userMessage];
    const body = { model: model.served_model_name, messages, ...settings, seed, ...(lora && { lora: chosenAdapters(lora, lora_scale) }) };
    const reply = await call("v1/chat/completions", { json: { ...body, stream: true }, signal });

    const [reasoning, answer] = [html("p", { class: "text faint" }), turn("assistant", "")];
    const turns = [turn("user", message), reasoning, answer];
    conversation.turns.push(...turns);
    conversation.body = body;
    if (!current) history.add((current = conversation));
    log.append(...turns);
    show(code, callsCard(chatCalls(body)));
    form.elements.message.value = "";
    let finishReason;
    try {
      for await (const { choices: [choice] } of events(reply)) {
        if (choice?.delta.reasoning_content) reasoning.append(choice.delta.reasoning_content);
        if (choice?.delta.content) answer.append(choice.delta.content);
        finishReason = choice?.finish_reason ?? finishReason;
      }
    } finally {
      conversation.messages.push(userMessage, { role: "assistant", content: answer.textContent });
    }
    return { length: "Stopped at max tokens.", abort: "Aborted by the server." }[finishReason];
  };

  const form = taskForm("Send", chatBoxes(model), run, (controls, { lora }) => (controls.lora_scale.disabled = !takesStrength(lora)));
  const restart = html("div", { class: "row" }, button("New conversation", () => history.choose(undefined)));
  show(panel, form, html("div", { class: "stack" }, card("Conversation", log, restart), history.card, code));
}
