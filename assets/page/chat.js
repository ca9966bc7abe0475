// A conversation with a language model.

import { call, events } from "./api.js";
import { callsCard, chatCalls } from "./calls.js";
import { card, html, number, textArea, seed, show, taskForm } from "./dom.js";

const DEFAULT_MAX_TOKENS = 512;

/** @type {(role: string, text: string) => HTMLElement} */
const turn = (role, text) => html("p", { class: `turn text ${role}` }, text);

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountChat(panel, model) {
  let conversation = [];
  const log = html("div", { class: "stack", role: "log" });
  const code = html("div");

  const run = async ({ message, system, ...settings }, signal) => {
    // "New conversation" replaces the array, so a reply that is still streaming must keep the old one.
    const history = conversation;
    const userMessage = { role: "user", content: message };
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, userMessage];
    // The seed is chosen here, so that the code snippets reproduce this reply.
    settings.seed ??= crypto.getRandomValues(new Uint32Array(1))[0];
    const body = { model: model.served_model_name, messages, ...settings };
    const reply = await call("v1/chat/completions", { json: { ...body, stream: true }, signal });
    const answer = turn("assistant", "");
    log.append(turn("user", message), answer);
    form.elements.message.value = "";
    show(code, callsCard(chatCalls(body)));
    let finishReason;
    try {
      for await (const { choices: [choice] } of events(reply)) {
        answer.append(choice?.delta.content ?? "");
        finishReason = choice?.finish_reason ?? finishReason;
      }
    } finally {
      history.push(userMessage, { role: "assistant", content: answer.textContent });
    }
    return { length: "Stopped at max tokens.", abort: "Aborted by the server." }[finishReason];
  };

  const onclick = () => {
    form.dispatchEvent(new Event("abort"));
    conversation = [];
    show(log);
    show(code);
  };
  const fields = [
    textArea("Message", "message", "", { required: true }),
    textArea("System prompt", "system", "", { rows: 2 }),
    html("div", { class: "pairs" }, [
      number("Max tokens", "max_tokens", "no limit", { value: Math.min(DEFAULT_MAX_TOKENS, model.context_length >> 2) }),
      number("Temperature", "temperature", "the model's", { step: "any" }),
      number("Top-p", "top_p", "the model's", { step: "any" }),
      seed(),
    ]),
  ];
  const form = taskForm("Send", fields, run);
  const restart = html("div", { class: "row" }, html("button", { onclick }, "New conversation"));
  show(panel, form, html("div", { class: "stack" }, card("Conversation", log, restart), code));
}
