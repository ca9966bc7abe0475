//! OpenAI's shapes of reply for text.

use rollflow_kernels::Drawn;
use serde_json::{Map, Value, json};

use super::call::{Form, News, Usage};
use crate::error::Result;
use crate::rollout::tokens::Finish;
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

impl Form for Choices {
    fn frame(&self, first: &News, usage: &Usage) -> [String; 2] {
        body::around_list("choices", &self.heading(first, "chat.completion", described(usage)))
    }

    fn entry(&self, news: &News) -> Result<String> {
        self.choice(news, "message")
    }

    fn opening(&self, news: &News) -> Option<String> {
        let choice = json!({"index": news.index, "delta": {"role": "assistant", "content": ""}, "finish_reason": null, "logprobs": null});
        self.is_chat.then(|| self.chunk(news, &choice.to_string(), Value::Null))
    }

    fn event(&self, news: &News) -> Result<String> {
        Ok(self.chunk(news, &self.choice(news, "delta")?, Value::Null))
    }

    fn last_event(&self, first: &News, usage: &Usage) -> Option<String> {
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
    fn chunk(&self, news: &News, choice: &str, usage: Value) -> String {
        body::around_list("choices", &self.heading(news, "chat.completion.chunk", usage))
            .join(choice)
    }

    fn heading(&self, news: &News, chat_object: &str, usage: Value) -> Value {
        json!({
            "id": news.item.fields.id, "object": if self.is_chat { chat_object } else { "text_completion" },
            "created": self.created, "model": self.model, "usage": usage,
            "metadata": {"weight_version": news.sample.versions.last().map(|(version, _)| version)},
        })
    }

    /// `key` is where a chat's text goes.
    fn choice(&self, news: &News, key: &str) -> Result<String> {
        let News { sample, sent, item, .. } = news;
        let (reason, matched) = match &sample.finish {
            Some(Finish::Stop { matched }) => (Some("stop"), Some(matched)),
            Some(Finish::Length { .. }) => (Some("length"), None),
            Some(Finish::Abort { .. }) => (Some("abort"), None),
            None => (None, None),
        };
        let (fresh, text, is_first) =
            (&sample.drawn, &sample.text()[sent.bytes..], sent.tokens == 0);
        let seed = item.fields.seeds.as_ref().map(|all| all[news.row]);
        let mut choice = json!({"index": news.index, "finish_reason": reason, "matched_stop": matched, "seed": seed});
        if self.is_chat {
            choice[key] = if key == "message" {
                json!({"role": "assistant", "content": text})
            } else {
                json!({"content": text})
            };
        } else {
            let echo = if self.echoes && is_first { prompt_text(news)? } else { String::new() };
            choice["text"] = (echo + text).into();
        }
        if self.has_ids {
            choice["token_ids"] = fresh.iter().map(|own| own.token).collect();
            choice["prompt_token_ids"] = json!(is_first.then(|| news.prompt()));
        }
        let mut text = choice.to_string();
        text.pop();
        text += ",\"logprobs\":";
        match (self.has_log_probs, self.is_chat) {
            (false, _) => text += "null",
            (true, false) => text += &self.completion_log_probs(news, fresh)?.to_string(),
            (true, true) => write_chat_log_probs(news, fresh, &mut text)?,
        }
        Ok(text + "}")
    }

    fn completion_log_probs(&self, news: &News, fresh: &[Drawn]) -> Result<Value> {
        let name = |token: u32| news.language.tokenizer.decode(&[token], false);
        let top = |own: &Drawn| {
            own.top
                .iter()
                .map(|&(token, log_prob)| Ok((name(token)?, json!(log_prob.max(IMPOSSIBLE)))))
                .collect::<Result<Map<_, _>>>()
        };
        let (mut tokens, mut log_probs, mut tops) = (Vec::new(), Vec::new(), Vec::new());
        let (echoes, mut ids) = (self.echoes && news.sent.tokens == 0, Vec::new());
        if echoes {
            ids.push(news.prompt()[0]);
            (tokens, log_probs, tops) = (vec![name(news.prompt()[0])?], vec![None], vec![None]);
        }
        for own in news.sample.prompt_scores.iter().filter(|_| echoes).chain(fresh) {
            ids.push(own.token);
            tokens.push(name(own.token)?);
            log_probs.push(Some(own.log_prob));
            tops.push(Some(top(own)?));
        }
        let before = if echoes {
            String::new()
        } else {
            prompt_text(news)? + &news.sample.text()[..news.sent.bytes]
        };
        let (mut offsets, mut at) = (Vec::new(), before.chars().count());
        for token in ids {
            offsets.push(at);
            // A character counts in the token that has its first byte.
            at += news
                .language
                .tokenizer
                .bytes(token)?
                .iter()
                .filter(|&byte| byte & 0xc0 != 0x80)
                .count();
        }
        Ok(
            json!({"text_offset": offsets, "tokens": tokens, "token_logprobs": log_probs, "top_logprobs": tops}),
        )
    }
}

fn prompt_text(news: &News) -> Result<String> {
    let given = news.item.fields.prompts.iter().flatten().next().cloned();
    given.map_or_else(|| news.language.tokenizer.decode(news.prompt(), false), Ok)
}

/// A token at a time, since as a tree each byte of each token would take 72.
fn write_chat_log_probs(news: &News, fresh: &[Drawn], text: &mut String) -> Result<()> {
    let entry = |&(token, log_prob): &(u32, f32)| {
        let bytes = news.language.tokenizer.bytes(token)?;
        Ok(
            json!({"token": String::from_utf8_lossy(&bytes), "logprob": log_prob.max(IMPOSSIBLE), "bytes": bytes}),
        )
    };
    *text += "{\"content\":[";
    for (index, drawn) in fresh.iter().enumerate() {
        let mut chosen: Value = entry(&(drawn.token, drawn.log_prob))?;
        chosen["top_logprobs"] = drawn.top.iter().map(entry).collect::<Result<_>>()?;
        text.extend((index > 0).then_some(','));
        *text += &chosen.to_string();
    }
    *text += "]}";
    Ok(())
}
