//! OpenAI's shapes of reply for text.

use rollflow_kernels::SampledToken;
use serde_json::{Map, Value, json};

use super::call::{ReplyFormat, SampleUpdate, Usage};
use crate::error::Result;
use crate::request::FinishReason;
use crate::server::body;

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
            choice[key] = match key {
                "message" => json!({"role": "assistant", "content": text}),
                _ => json!({"content": text}),
            };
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
