//! The sampling that a checkpoint's makers recommend, which people expect of a chat.

use serde_json::json;

use super::raw::RawRequest;
use crate::error::{Result, from_json};
use crate::pipelines::{DefaultLength, GenerationConfig};

impl RawRequest {
    /// Fills in what the request leaves open from `generation_config.json`. `length` applies if
    /// neither of the two gives one.
    pub(crate) fn use_generation_config(
        &mut self,
        config: &GenerationConfig,
        length: DefaultLength,
    ) -> Result<()> {
        config.check_supported()?;
        let fields = &mut self.fields;
        let temperature =
            if config.do_sample == Some(false) { Some(0.0) } else { config.temperature };
        fields.temperature = fields.temperature.or(temperature);
        fields.top_k = fields.top_k.or(config.top_k.filter(|&count| count > 0));
        fields.top_p = fields.top_p.or(config.top_p);
        fields.min_p = fields.min_p.or(config.min_p);
        if fields.repetition_penalty.is_none() && config.repetition_penalty.is_some() {
            fields.repetition_penalty = config.repetition_penalty;
            // The makers chose it for transformers, which counts the prompt.
            fields.penalize_prompt = None;
        }
        let at_least =
            config.min_new_tokens.map(|count| count.min(fields.max_new_tokens.unwrap_or(count)));
        fields.min_new_tokens = fields.min_new_tokens.or(at_least);
        if fields.stop.is_none() {
            let stops = &config.stop_strings;
            fields.stop = from_json(if stops.is_string() { json!([stops]) } else { stops.clone() })
                .map_err(|error| error.within("stop_strings in generation_config.json"))?;
        }
        self.options.default_length = Some(match (config.max_new_tokens, config.max_length) {
            (Some(new_tokens), _) => DefaultLength::new_tokens(new_tokens),
            (None, Some(total_tokens)) => DefaultLength { total_tokens, ..length },
            (None, None) => length,
        });
        Ok(())
    }
}
