//! The markup in a chat model's answer, for its reasoning and its tool calls, and the grammar of
//! an answer that has it.

use serde_json::{Value, json};

use super::lark::{Lark, check_size, literal};
use crate::checkpoint::{ChatTemplate, LlmTokenizer};
use crate::error::Result;

pub const THINK_START: &str = "<think>";
pub const THINK_END: &str = "</think>";
pub const TOOL_CALL_START: &str = "<tool_call>";
pub const TOOL_CALL_END: &str = "</tool_call>";

/// Llama may write this special token before a call.
pub const PYTHON_TAG: &str = "<|python_tag|>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolCallFormat {
    /// `{"name": …, "arguments": …}` in `<tool_call>` tags, after any text.
    Qwen,
    /// `{"name": …, "parameters": …}` as the whole answer.
    Llama3,
}

impl ToolCallFormat {
    /// The format in which a template writes past calls.
    pub fn of(template: &ChatTemplate) -> Option<Self> {
        // Qwen3-Coder has the same tags around XML.
        if template.mentions(TOOL_CALL_START) && !template.mentions("<function=") {
            return Some(Self::Qwen);
        }
        (template.mentions("ipython") && template.mentions("\"parameters\": "))
            .then_some(Self::Llama3)
    }
}

/// Where a completion stands with its reasoning as it begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reasoning {
    /// It has none, or none that is kept apart from the answer.
    Absent,
    /// It may begin with `<think>`.
    Optional,
    /// The prompt ends with `<think>`.
    Open,
}

impl Reasoning {
    pub fn after_prompt(tokenizer: &LlmTokenizer, prompt: &[u32]) -> Result<Self> {
        /// Enough for a tag and its blank lines, even if each byte is a token.
        const TAIL_TOKENS: usize = 16;
        let tail = tokenizer.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..], false)?;
        Ok(match tail.trim_end() {
            tail if tail.ends_with(THINK_START) => Self::Open,
            tail if tail.ends_with(THINK_END) => Self::Absent,
            _ => Self::Optional,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    pub name: String,
    pub parameters: Value,
    pub is_strict: bool,
}

/// The tools that an answer may call.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolUse {
    pub format: ToolCallFormat,
    pub tools: Vec<Tool>,
    pub is_required: bool,
    pub allows_parallel_calls: bool,
}

impl ToolUse {
    /// Otherwise the model is left free, and its calls are only parsed.
    pub fn needs_grammar(&self) -> bool {
        self.is_required
            || !self.allows_parallel_calls
            || self.tools.iter().any(|tool| tool.is_strict)
    }
}

/// What a chat's answer may hold beside its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatMarkup {
    pub separates_reasoning: bool,
    pub tool_use: Option<ToolUse>,
}

impl ChatMarkup {
    /// Whether skipping special tokens would take its tags out of the text.
    pub fn has_special_tags(&self, tokenizer: &LlmTokenizer) -> bool {
        let is_special = |tag| tokenizer.special(tag).is_some();
        (self.separates_reasoning && is_special(THINK_END))
            || (self.tool_use.is_some() && is_special(TOOL_CALL_START))
    }
}

/// Wraps the grammar of a chat's content in that of its markup.
pub struct ChatGrammar<'a> {
    pub lark: &'a mut Lark,
    pub tokenizer: &'a LlmTokenizer,
    pub reasoning: Reasoning,
}

impl ChatGrammar<'_> {
    /// Returns the expression for a whole completion. Without `content`, any text may stand for it.
    pub fn completion(
        &mut self,
        content: Option<String>,
        tools: Option<&ToolUse>,
    ) -> Result<String> {
        let answer = match tools {
            Some(tools) => self.answer_with_tools(content, tools)?,
            None => content.unwrap_or_else(|| self.free_text()),
        };
        if self.reasoning == Reasoning::Absent {
            return Ok(answer);
        }
        let blank_lines = self.lark.terminal(r"/\n{0,2}/");
        if self.reasoning == Reasoning::Open {
            let thoughts = self.through("/(?s:.*)/", THINK_END);
            return Ok(format!("{thoughts} {blank_lines} ({answer})"));
        }
        let thoughts = match self.tokenizer.special(THINK_START) {
            Some(id) => format!("<[{id}]> {}", self.through("/(?s:.*)/", THINK_END)),
            None => self.through(&format!("/{THINK_START}(?s:.*)/"), THINK_END),
        };
        Ok(format!("({thoughts} {blank_lines})? ({answer})"))
    }

    /// Any text that would not be taken for reasoning.
    fn free_text(&mut self) -> String {
        let is_ambiguous = self.reasoning == Reasoning::Optional;
        let exception =
            if is_ambiguous { format!(" & ~/{THINK_START}(?s:.*)/") } else { String::new() };
        self.lark.terminal(format_args!("/(?s:.*)/{exception}"))
    }

    /// A tag is text in most vocabularies, and a special token in some.
    fn tag(&self, tag: &str) -> String {
        self.tokenizer.special(tag).map_or_else(|| literal(tag), |id| format!("<[{id}]>"))
    }

    /// The terminal `text`, up to and with the first `tag`.
    fn through(&mut self, text: &str, tag: &str) -> String {
        match self.tokenizer.special(tag) {
            Some(id) => format!("{} <[{id}]>", self.lark.terminal(text)),
            None => self.lark.lazy(format_args!("{text} {}", literal(tag))),
        }
    }

    fn answer_with_tools(&mut self, content: Option<String>, tools: &ToolUse) -> Result<String> {
        let call = self.call(tools)?;
        let calls = match tools.format {
            ToolCallFormat::Qwen => {
                let [start, end] = [TOOL_CALL_START, TOOL_CALL_END].map(|tag| self.tag(tag));
                let rest = self.lark.rule(format_args!(r#""\n" {call} "\n" {end}"#));
                let more = format!(r#"("\n" {start} {rest})*"#);
                let more = if tools.allows_parallel_calls { more.as_str() } else { "" };
                if !tools.is_required && content.is_none() {
                    let text = self.free_text();
                    let preface = self.through(&text, TOOL_CALL_START);
                    return Ok(format!("{text} | {preface} {rest} {more}"));
                }
                format!("{start} {rest} {more}")
            }
            // Llama's template cannot write a past turn with more than one call.
            ToolCallFormat::Llama3 => match self.tokenizer.special(PYTHON_TAG) {
                Some(id) => format!("<[{id}]>? {call}"),
                None => call,
            },
        };
        if tools.is_required {
            return Ok(calls);
        }
        let content = content.unwrap_or_else(|| {
            let text = self.free_text();
            self.lark.terminal(format_args!(r#"{text} & ~/\s*\{{\s*"(name|type)"(?s:.*)/"#))
        });
        Ok(format!("{content} | {calls}"))
    }

    /// One call's JSON.
    fn call(&mut self, ToolUse { format, tools, .. }: &ToolUse) -> Result<String> {
        let bytes = tools.iter().map(|tool| tool.name.len() + tool.parameters.to_string().len());
        check_size("tools", bytes.sum())?;
        let key = if *format == ToolCallFormat::Qwen { "arguments" } else { "parameters" };
        let call = |tool: &Tool| {
            let head = format!(r#"{{"name": {}, "{key}": "#, json!(tool.name));
            let arguments = self.lark.json(&tool.parameters, tool.is_strict);
            format!(r#"{} {arguments} "}}""#, literal(&head))
        };
        let calls: Vec<String> = tools.iter().map(call).collect();
        Ok(self.lark.rule(calls.join(" | ")))
    }
}
