//! Splitting a chat's text into its reasoning, its content and its tool calls.
//!
//! Text whose part is not known yet is held back. So each part only grows as the text does, and a
//! stream sends the difference between two parses.

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::structured_output::{
    PYTHON_TAG, Reasoning, THINK_END, THINK_START, TOOL_CALL_END, TOOL_CALL_START, ToolCallFormat,
};

#[derive(Debug, Default, PartialEq)]
pub struct ParsedMessage {
    pub reasoning: String,
    pub content: String,
    pub tool_calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// A JSON object, as the model wrote it.
    pub arguments: String,
}

impl ParsedMessage {
    /// What it has beyond the parse of a shorter part of the same text.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            reasoning: self.reasoning[earlier.reasoning.len()..].to_owned(),
            content: self.content[earlier.content.len()..].to_owned(),
            tool_calls: self.tool_calls[earlier.tool_calls.len()..].to_vec(),
        }
    }
}

#[derive(Clone, Copy)]
pub struct MessageParser<'a> {
    pub reasoning: Reasoning,
    pub tool_call_format: Option<ToolCallFormat>,
    pub tool_names: &'a [String],
    /// Whether the text is whole.
    pub is_finished: bool,
}

/// What stands where a call may begin.
enum Candidate<'t> {
    /// With the text after it.
    Call(ToolCall, &'t str),
    Incomplete,
    /// It stays in the content, so that nothing is lost.
    NotACall,
}

#[derive(Deserialize)]
struct WrittenCall<'t> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'t RawValue>,
}

/// Whether JSON failed only because its text ends. A number that is cut after its sign or its point
/// is reported as invalid, and a digit tells the two apart.
fn is_cut_short(text: &str, error: &serde_json::Error) -> bool {
    error.is_eof()
        || serde_json::from_str::<&RawValue>(&format!("{text}0")).is_err_and(|error| error.is_eof())
}

impl MessageParser<'_> {
    pub fn parse(self, text: &str) -> ParsedMessage {
        let (reasoning, answer) = self.split_reasoning(text);
        let (content, tool_calls) = match self.tool_call_format {
            Some(ToolCallFormat::Qwen) => self.qwen_answer(answer),
            Some(ToolCallFormat::Llama3) => self.llama_answer(answer),
            None => (answer.to_owned(), Vec::new()),
        };
        ParsedMessage { reasoning: reasoning.to_owned(), content, tool_calls }
    }

    /// Leaves out any end of the text that may grow into `tag`.
    fn before_partial<'t>(self, text: &'t str, tag: &str) -> &'t str {
        let mut starts = (1..tag.len()).rev().filter(|_| !self.is_finished);
        starts.find_map(|length| text.strip_suffix(&tag[..length])).unwrap_or(text)
    }

    fn split_reasoning(self, text: &str) -> (&str, &str) {
        let thoughts = match (self.reasoning, text.strip_prefix(THINK_START)) {
            (Reasoning::Absent, _) => return ("", text),
            (_, Some(thoughts)) => thoughts,
            _ if !self.is_finished && THINK_START.starts_with(text) => return ("", ""),
            (Reasoning::Open, None) => text,
            (Reasoning::Optional, None) => return ("", text),
        };
        let unclosed = (self.before_partial(thoughts, THINK_END), "");
        let (thoughts, answer) = thoughts.split_once(THINK_END).unwrap_or(unclosed);
        (thoughts.trim_matches('\n'), answer.trim_start_matches('\n'))
    }

    /// Reads a call's JSON from the start of the text.
    fn read_call(self, text: &str) -> Candidate<'_> {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        let json = match values.next() {
            _ if !text.trim_start().starts_with('{') && !text.trim().is_empty() => {
                return Candidate::NotACall;
            }
            Some(Ok(json)) => json.get(),
            Some(Err(error)) if !is_cut_short(text, &error) => return Candidate::NotACall,
            _ if self.is_finished => return Candidate::NotACall,
            _ => return Candidate::Incomplete,
        };
        let Ok(WrittenCall { name, arguments }) = serde_json::from_str(json) else {
            return Candidate::NotACall;
        };
        let arguments = arguments.map_or("{}", RawValue::get);
        // Some models write the arguments as a string that holds them.
        let arguments = serde_json::from_str(arguments).unwrap_or_else(|_| arguments.to_owned());
        let is_object = serde_json::from_str::<&RawValue>(&arguments)
            .is_ok_and(|value| value.get().starts_with('{'));
        if !is_object || !self.tool_names.contains(&name) {
            return Candidate::NotACall;
        }
        Candidate::Call(ToolCall { name, arguments }, &text[values.byte_offset()..])
    }

    /// `text` follows a `<tool_call>`. A model that stops before the closing tag has still made its call.
    fn read_tagged_call(self, text: &str) -> Candidate<'_> {
        match self.read_call(text) {
            Candidate::Call(call, rest) => match rest.trim_start().strip_prefix(TOOL_CALL_END) {
                Some(rest) => Candidate::Call(call, rest),
                None if !TOOL_CALL_END.starts_with(rest.trim_start()) => Candidate::NotACall,
                None if self.is_finished => Candidate::Call(call, ""),
                None => Candidate::Incomplete,
            },
            other => other,
        }
    }

    /// The blanks before a call, and at the end of an answer that has one, are not content.
    fn qwen_answer(self, mut rest: &str) -> (String, Vec<ToolCall>) {
        let mut content = String::new();
        let mut calls = Vec::new();
        while let Some((before, after)) = rest.split_once(TOOL_CALL_START) {
            rest = match self.read_tagged_call(after) {
                Candidate::Call(call, rest) => {
                    content += before.trim_end();
                    calls.push(call);
                    rest
                }
                Candidate::Incomplete => return (content + before.trim_end(), calls),
                Candidate::NotACall => {
                    content.extend([before, TOOL_CALL_START]);
                    after
                }
            };
        }
        let is_plain = self.is_finished && calls.is_empty();
        content +=
            if is_plain { rest } else { self.before_partial(rest, TOOL_CALL_START).trim_end() };
        (content, calls)
    }

    /// Calls begin the answer, with semicolons or blanks between them.
    fn llama_answer(self, mut rest: &str) -> (String, Vec<ToolCall>) {
        let mut calls = Vec::new();
        loop {
            let start = rest.trim_start();
            let start = start
                .strip_prefix(if calls.is_empty() { PYTHON_TAG } else { ";" })
                .unwrap_or(start);
            if !self.is_finished && PYTHON_TAG.starts_with(start) {
                return (String::new(), calls);
            }
            match self.read_call(start) {
                Candidate::Call(call, after) => {
                    calls.push(call);
                    rest = after;
                }
                Candidate::Incomplete => return (String::new(), calls),
                Candidate::NotACall if calls.is_empty() => return (rest.to_owned(), calls),
                Candidate::NotACall => return (start.trim_start().to_owned(), calls),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn parse(
        text: &str,
        reasoning: Reasoning,
        format: ToolCallFormat,
        is_finished: bool,
    ) -> ParsedMessage {
        let tool_names = ["add".to_owned()];
        MessageParser {
            reasoning,
            tool_call_format: Some(format),
            tool_names: &tool_names,
            is_finished,
        }
        .parse(text)
    }

    fn message(reasoning: &str, content: &str, arguments: &[&str]) -> ParsedMessage {
        let call = |arguments: &&str| ToolCall {
            name: "add".to_owned(),
            arguments: arguments.to_string(),
        };
        let tool_calls = arguments.iter().map(call).collect();
        ParsedMessage { reasoning: reasoning.to_owned(), content: content.to_owned(), tool_calls }
    }

    #[test]
    fn qwens_answers_are_split() {
        let call = |arguments| {
            format!("<tool_call>\n{{\"name\": \"add\", \"arguments\": {arguments}}}\n</tool_call>")
        };
        let tricky = r#"{"a": "</tool_call>", "b": 12345678901234567890123.0}"#;
        let unknown = call("{}").replace("add", "sub");
        let cut = "<tool_call>\n{\"name\": \"add\", \"argu";
        let cases = [
            ("Hi. \n".to_owned(), message("", "Hi. \n", &[])),
            ("<think>\nHm.\n</think>\n\nHi.".to_owned(), message("Hm.", "Hi.", &[])),
            ("<think>\nHm </thi".to_owned(), message("Hm </thi", "", &[])),
            ("Say <think>.".to_owned(), message("", "Say <think>.", &[])),
            (format!("<think>{}</think>No.", call("{}")), message(&call("{}"), "No.", &[])),
            (
                format!("So:\n{}\n{}\n", call("{}"), call(tricky)),
                message("", "So:", &["{}", tricky]),
            ),
            (call(r#""{\"a\": 1}""#), message("", "", &[r#"{"a": 1}"#])),
            (call("{}").replace("</tool_call>", ""), message("", "", &["{}"])),
            (call("[1]"), message("", &call("[1]"), &[])),
            (unknown.clone(), message("", &unknown, &[])),
            (cut.to_owned(), message("", cut, &[])),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(&text, Reasoning::Optional, ToolCallFormat::Qwen, true), expected);
        }
        let opened = parse("Hm.\n</think>\n\nHi.", Reasoning::Open, ToolCallFormat::Qwen, true);
        assert_eq!(opened, message("Hm.", "Hi.", &[]));
    }

    #[test]
    fn llamas_answers_are_split() {
        let call = r#"{"type": "function", "name": "add", "parameters": {"a": 1}}"#;
        let arguments = r#"{"a": 1}"#;
        let cases = [
            (format!("<|python_tag|>{call}; {call}\n"), message("", "", &[arguments; 2])),
            (format!("{call} Done."), message("", "Done.", &[arguments])),
            (r#"{"name": "Ada"}"#.to_owned(), message("", r#"{"name": "Ada"}"#, &[])),
            (format!("Use {call}"), message("", &format!("Use {call}"), &[])),
        ];
        for (text, expected) in cases {
            assert_eq!(parse(&text, Reasoning::Absent, ToolCallFormat::Llama3, true), expected);
        }
    }

    const PIECES: [&str; 17] = [
        THINK_START,
        THINK_END,
        TOOL_CALL_START,
        TOOL_CALL_END,
        PYTHON_TAG,
        r#"{"name": "add", "arguments": {"a": -1.5e+3, "b": "\u00e9\ud83d\ude00", "c": true}}"#,
        r#"<tool_call>{"name": "add"}</tool_call>"#,
        r#"{"name": "add", "arguments": "#,
        "{",
        "}",
        "\"",
        "\n",
        " ",
        ";",
        "<",
        "é",
        "e",
    ];

    proptest! {
        #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..Config::default() })]

        #[test]
        fn each_part_only_grows(
            pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..8),
            reasoning in prop::sample::select(vec![Reasoning::Absent, Reasoning::Optional, Reasoning::Open]),
            format in prop::sample::select(vec![ToolCallFormat::Qwen, ToolCallFormat::Llama3]),
        ) {
            let text = pieces.concat();
            let ends = text.char_indices().map(|(end, _)| (end, false));
            let mut earlier = ParsedMessage::default();
            for (end, is_finished) in ends.chain([(text.len(), false), (text.len(), true)]) {
                let now = parse(&text[..end], reasoning, format, is_finished);
                let has_grown = now.reasoning.starts_with(&earlier.reasoning)
                    && now.content.starts_with(&earlier.content)
                    && now.tool_calls.starts_with(&earlier.tool_calls);
                prop_assert!(has_grown, "{earlier:?} became {now:?} at {:?}", &text[..end]);
                earlier = now;
            }
        }
    }
}
