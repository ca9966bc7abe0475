//! OpenAI's shapes of reply for text.

use rollflow_kernels::SampledToken;
use serde_json::{Map, Value, json};

use super::call::{ReplyFormat, SampleUpdate, Usage};
use super::message_parser::{MessageParser, ParsedMessage, ToolCall};
use crate::error::Result;
use crate::request::FinishReason;
use crate::samplers::noise::random_seed;
use crate::server::body;
use crate::structured_output::{ToolCallFormat, ToolUse};

/// What OpenAI reports for a token that cannot be chosen, as JSON has no infinity.
const IMPOSSIBLE: f32 = -9999.0;

pub struct Choices {
    pub is_chat: bool,
    pub model: String,
    pub created: u64,
    pub has_log_probs: bool,
    pub has_ids: bool,
    /// Whether the prompt comes before the completion.
    pub echoes: bool,
    pub streams_usage: bool,
    pub tool_calls: Option<ToolCalls>,
}

/// How to find a chat's tool calls, and what to call them.
pub struct ToolCalls {
    format: ToolCallFormat,
    names: Vec<String>,
    /// A client may send the same `rid` in each turn, so the calls' ids do not come from that.
    id_prefix: String,
}

impl ToolCalls {
    pub fn new(tool_use: &ToolUse) -> Result<Self> {
        Ok(Self {
            format: tool_use.format,
            names: tool_use.tools.iter().map(|tool| tool.name.clone()).collect(),
            id_prefix: format!("call_{:014x}", random_seed()?),
        })
    }
}

impl ReplyFormat for Choices {
    fn frame(&self, first: &SampleUpdate, usage: &Usage) -> [String; 2] {
        body::around_list("choices", &self.heading(first, "chat.completion", described(usage)))
    }

    fn entry(&self, update: &SampleUpdate) -> Result<String> {
        self.choice(update, "message")
    }

    fn opening(&self, update: &SampleUpdate) -> Option<String> {
        let choice = json!({"index": update.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": null, "logprobs": null});
        self.is_chat.then(|| self.chunk(update, &choice.to_string(), Value::Null))
    }

    fn event(&self, update: &SampleUpdate) -> Result<String> {
        Ok(self.chunk(update, &self.choice(update, "delta")?, Value::Null))
    }

    fn last_event(&self, first: &SampleUpdate, usage: &Usage) -> Option<String> {
        self.streams_usage.then(|| self.chunk(first, "", described(usage)))
    }
}

fn described(usage: &Usage) -> Value {
    let Usage { prompt, cached, completion } = usage;
    json!({
        "prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}

impl Choices {
    /// `choice` is JSON, or empty for none.
    fn chunk(&self, update: &SampleUpdate, choice: &str, usage: Value) -> String {
        body::around_list("choices", &self.heading(update, "chat.completion.chunk", usage))
            .join(choice)
    }

    fn heading(&self, update: &SampleUpdate, chat_object: &str, usage: Value) -> Value {
        json!({
            "id": update.request.params.fields.id, "object": if self.is_chat { chat_object } else { "text_completion" },
            "created": self.created, "model": self.model, "usage": usage,
            "metadata": {"weight_version": update.sample.versions.last().map(|(version, _)| version)},
        })
    }

    /// `key` is where a chat's text goes.
    fn choice(&self, update: &SampleUpdate, key: &str) -> Result<String> {
        let SampleUpdate { sample, sent, request, .. } = update;
        let (reason, matched) = match &sample.finish_reason {
            Some(FinishReason::Stop { matched }) => (Some("stop"), Some(matched)),
            Some(FinishReason::Length { .. }) => (Some("length"), None),
            Some(FinishReason::Abort { .. }) => (Some("abort"), None),
            None => (None, None),
        };
        let unsent = &sample.tokens;
        let text = &sample.text()[sent.bytes..];
        let is_first = sent.tokens == 0;
        let seed = request.params.fields.sample_seeds()[update.row];
        let mut choice = json!({"index": update.index, "finish_reason": reason, "matched_stop": matched, "seed": seed});
        if self.is_chat {
            let (message, has_calls) = self.message(update, key == "delta");
            choice[key] = message;
            if has_calls && reason == Some("stop") {
                choice["finish_reason"] = "tool_calls".into();
            }
        } else {
            let echo = if self.echoes && is_first { prompt_text(update)? } else { String::new() };
            choice["text"] = (echo + text).into();
        }
        if self.has_ids {
            choice["token_ids"] = unsent.iter().map(|sampled| sampled.token).collect();
            choice["prompt_token_ids"] = json!(is_first.then(|| update.prompt()));
        }
        let mut text = choice.to_string();
        text.pop();
        text += ",\"logprobs\":";
        match (self.has_log_probs, self.is_chat) {
            (false, _) => text += "null",
            (true, false) => text += &self.completion_log_probs(update, unsent)?.to_string(),
            (true, true) => write_chat_log_probs(update, unsent, &mut text)?,
        }
        Ok(text + "}")
    }

    /// A chat's whole message, or the part that is unsent, and whether the whole has tool calls.
    fn message(&self, update: &SampleUpdate, is_delta: bool) -> (Value, bool) {
        let tools = self.tool_calls.as_ref();
        let parser = MessageParser {
            reasoning: update.request.params.reasoning,
            tool_call_format: tools.map(|tools| tools.format),
            tool_names: tools.map_or(&[], |tools| &tools.names),
            is_finished: update.sample.finish_reason.is_some(),
        };
        let text = update.sample.text();
        let whole = parser.parse(text);
        let sent = MessageParser { is_finished: false, ..parser }.parse(&text[..update.sent.bytes]);
        let ParsedMessage { reasoning, content, tool_calls } = whole.since(&sent);
        let mut message = if is_delta { json!({}) } else { json!({"role": "assistant"}) };
        message["content"] =
            json!((tool_calls.is_empty() || !content.is_empty()).then_some(content));
        if !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        if let Some(ToolCalls { id_prefix, .. }) = tools.filter(|_| !tool_calls.is_empty()) {
            let described = |(ToolCall { name, arguments }, index): (ToolCall, usize)| {
                let id = format!("{id_prefix}_{}_{index}", update.index);
                let mut call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
                if is_delta {
                    call["index"] = index.into();
                }
                call
            };
            message["tool_calls"] =
                tool_calls.into_iter().zip(sent.tool_calls.len()..).map(described).collect();
        }
        (message, !whole.tool_calls.is_empty())
    }

    fn completion_log_probs(
        &self,
        update: &SampleUpdate,
        unsent: &[SampledToken],
    ) -> Result<Value> {
        let tokenizer = &update.language.tokenizer;
        let name = |token: u32| tokenizer.decode(&[token], false);
        let top = |sampled: &SampledToken| {
            let entry = |&(token, log_prob): &(u32, f32)| {
                Ok((name(token)?, json!(log_prob.max(IMPOSSIBLE))))
            };
            sampled.top.iter().map(entry).collect::<Result<Map<_, _>>>()
        };
        let echoes = self.echoes && update.sent.tokens == 0;
        // The prompt's first token has no log-probability.
        let unscored = echoes.then(|| (update.prompt()[0], None));
        let scored = update.sample.prompt_logprobs.iter().filter(|_| echoes).chain(unsent);
        let scored = scored.map(|sampled| (sampled.token, Some(sampled)));
        let before = if echoes {
            String::new()
        } else {
            prompt_text(update)? + &update.sample.text()[..update.sent.bytes]
        };
        let mut offset = before.chars().count();
        let mut offsets = Vec::new();
        let mut tokens = Vec::new();
        let mut log_probs = Vec::new();
        let mut tops = Vec::new();
        for (token, sampled) in unscored.into_iter().chain(scored) {
            offsets.push(offset);
            tokens.push(name(token)?);
            log_probs.push(sampled.map(|sampled| sampled.log_prob));
            tops.push(sampled.map(top).transpose()?);
            // A character counts in the token that has its first byte.
            offset += tokenizer.bytes(token)?.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        }
        Ok(json!({
            "text_offset": offsets, "tokens": tokens, "token_logprobs": log_probs, "top_logprobs": tops,
        }))
    }
}

fn prompt_text(update: &SampleUpdate) -> Result<String> {
    let given = update.request.params.fields.prompts.iter().flatten().next().cloned();
    given.map_or_else(|| update.language.tokenizer.decode(update.prompt(), false), Ok)
}

/// A token at a time, since as a tree each byte of each token would take 72 bytes.
fn write_chat_log_probs(
    update: &SampleUpdate,
    unsent: &[SampledToken],
    text: &mut String,
) -> Result<()> {
    let entry = |&(token, log_prob): &(u32, f32)| {
        let bytes = update.language.tokenizer.bytes(token)?;
        let token = String::from_utf8_lossy(&bytes);
        Ok(json!({"token": token, "logprob": log_prob.max(IMPOSSIBLE), "bytes": bytes}))
    };
    *text += "{\"content\":[";
    for (index, sampled) in unsent.iter().enumerate() {
        let mut chosen: Value = entry(&(sampled.token, sampled.log_prob))?;
        chosen["top_logprobs"] = sampled.top.iter().map(entry).collect::<Result<_>>()?;
        text.extend((index > 0).then_some(','));
        *text += &chosen.to_string();
    }
    *text += "]}";
    Ok(())
}
