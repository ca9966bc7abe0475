// A conversation with a language model.

import { call, events } from "./api.js";
import { callsCard, chatCalls } from "./calls.js";
import { card, html, number, prose, seed, show, workForm } from "./dom.js";

const USUAL_TOKENS = 512;

/** @type {(role: string, text: string) => HTMLElement} */
const turn = (role, text) => html("p", { class: `turn text ${role}` }, text);

/** @type {(panel: HTMLElement, model: Object) => void} */
export function mountChat(panel, model) {
  let earlier = [];
  const log = html("div", { class: "stack", role: "log" });
  const code = html("div");

  const work = async ({ message, system, ...settings }, signal) => {
    const [history, asked] = [earlier, { role: "user", content: message }];
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, asked];
    // Chosen here, so that the calls that are shown give this reply again.
    settings.seed ??= crypto.getRandomValues(new Uint32Array(1))[0];
    const body = { model: model.served_model_name, messages, ...settings };
    const reply = await call("v1/chat/completions", { json: { ...body, stream: true }, signal });
    const answer = turn("assistant", "");
    log.append(turn("user", message), answer);
    form.elements.message.value = "";
    show(code, callsCard(chatCalls(body)));
    let ending;
    try {
      for await (const { choices: [choice] } of events(reply)) {
        answer.append(choice?.delta.content ?? "");
        ending = choice?.finish_reason ?? ending;
      }
    } finally {
      history.push(asked, { role: "assistant", content: answer.textContent });
    }
    return { length: "It reached the most tokens.", abort: "The server aborted it." }[ending];
  };

  const onclick = () => {
    form.dispatchEvent(new Event("abort"));
    earlier = [];
    show(log);
    show(code);
  };
  const fields = [
    prose("Message", "message", "", { required: true }),
    prose("System prompt", "system", "", { rows: 2 }),
    html("div", { class: "pairs" }, [
      number("Most tokens", "max_tokens", "no limit", { value: Math.min(USUAL_TOKENS, model.context_length >> 2) }),
      number("Temperature", "temperature", "the model's", { step: "any" }),
      number("Top p", "top_p", "the model's", { step: "any" }),
      seed(),
    ]),
  ];
  const form = workForm("Send", fields, work);
  const restart = html("div", { class: "row" }, html("button", { onclick }, "New conversation"));
  show(panel, form, html("div", { class: "stack" }, card("Conversation", log, restart), code));
}
