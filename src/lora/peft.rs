//! PEFT's configuration: the scales that it gives, and the features that we refuse.

use regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use crate::error::{Result, invalid, require};

/// Fields that we read, or that cannot change what an adapter's tensors compute.
const HARMLESS_FIELDS: [&str; 17] = [
    "r",
    "lora_alpha",
    "lora_bias",
    "auto_mapping",
    "base_model_name_or_path",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// Settings for initializing the matrices. `init_lora_weights` says whether they were used.
const INIT_SETTINGS: [&str; 5] =
    ["astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"];

/// Those of LoKr and LoHa that only bear on training, or on the tensors' shapes.
const LYCORIS_FIELDS: [&str; 8] = [
    "alpha",
    "decompose_both",
    "decompose_factor",
    "init_weights",
    "module_dropout",
    "rank_dropout",
    "rank_dropout_scale",
    "use_effective_conv2d",
];

const EXTENDED: [&str; 3] = ["use_rslora", "rank_pattern", "alpha_pattern"];

/// Other values of `init_lora_weights`, such as PiSSA, change the base model too.
const HARMLESS_INITS: [&str; 5] = ["gaussian", "eva", "mica", "nora", "orthogonal"];

const MAX_PATTERNS: usize = 4096;
const MAX_PATTERN_BYTES: usize = 64 << 10;

pub struct PeftConfig {
    rank: f64,
    alpha: f64,
    use_rslora: bool,
    pub uses_dora: bool,
    /// `lora_bias`, if it is given.
    pub has_bias: Option<bool>,
    ranks: Patterns,
    alphas: Patterns,
}

struct Patterns(Vec<(Regex, f64)>);

fn is_active(field: &str, value: &Value) -> bool {
    match (field, value) {
        (_, Value::Null | Value::Bool(false)) | ("init_lora_weights", Value::Bool(true)) => false,
        ("init_lora_weights", Value::String(how)) => {
            !HARMLESS_INITS.contains(&how.to_lowercase().as_str())
        }
        ("bias", Value::String(which)) => which != "none",
        ("peft_type", Value::String(kind)) => {
            !["LORA", "PEFTTYPE.LORA"].contains(&kind.to_uppercase().as_str())
        }
        (_, Value::Array(items)) => !items.is_empty(),
        (_, Value::Object(fields)) => !fields.is_empty(),
        _ => true,
    }
}

impl PeftConfig {
    /// A file's, which may also be DoRA's, LoKr's or LoHa's. Its tensors then show the method.
    pub fn parse_file(mut config: Value) -> Result<Self> {
        let method = config["peft_type"].as_str().unwrap_or_default().to_uppercase();
        let is_lycoris = ["LOKR", "LOHA"].contains(&method.trim_start_matches("PEFTTYPE."));
        let is_known = is_lycoris || !is_active("peft_type", &config["peft_type"]);
        require!(
            is_known,
            "peft_type is {}; only LORA, LOKR and LOHA are supported",
            config["peft_type"]
        );
        let uses_dora = config["use_dora"] == true;
        if let Some(fields) = config.as_object_mut() {
            if is_lycoris {
                fields.insert(
                    "lora_alpha".to_owned(),
                    fields.get("alpha").cloned().unwrap_or_default(),
                );
                fields.retain(|field, _| !LYCORIS_FIELDS.contains(&field.as_str()));
            }
            fields.retain(|field, _| field != "peft_type" && field != "use_dora");
        }
        Ok(Self { uses_dora, ..Self::parse(&config, true)? })
    }

    pub fn parse(config: &Value, is_extended: bool) -> Result<Self> {
        let fields = config.as_object().ok_or_else(|| invalid!("it must be an object"))?;
        // Another method's configuration has many fields that would be refused less clearly.
        let method = &config["peft_type"];
        require!(
            !is_active("peft_type", method),
            "peft_type is {method}; only LORA can be sent as tensors"
        );
        let is_plain =
            |field: &str| HARMLESS_FIELDS.contains(&field) || INIT_SETTINGS.contains(&field);
        for (field, value) in fields.iter().filter(|(field, _)| !is_plain(field)) {
            if is_active(field, value) {
                let is_known = EXTENDED.contains(&field.as_str());
                require!(is_known, "{field} is {value}, which is not plain LoRA");
                require!(is_extended, "{field} needs --lora-scaling extended");
            }
        }
        let number =
            |field| config[field].as_f64().ok_or_else(|| invalid!("{field} must be a number"));
        let flag = |field| match config[field] {
            Value::Null => Ok(None),
            Value::Bool(is_on) => Ok(Some(is_on)),
            _ => Err(invalid!("{field} must be true or false")),
        };
        Ok(Self {
            rank: number("r")?,
            alpha: number("lora_alpha")?,
            use_rslora: flag("use_rslora")? == Some(true),
            uses_dora: false,
            has_bias: flag("lora_bias")?,
            ranks: Patterns::parse(fields, "rank_pattern")?,
            alphas: Patterns::parse(fields, "alpha_pattern")?,
        })
    }

    /// The scale of a layer that has these `names` and whose tensors have this rank, if they show one.
    pub fn scale(&self, names: &[&str], rank: Option<usize>, alpha: Option<f64>) -> Result<f64> {
        let configured = self.ranks.find(names).unwrap_or(self.rank);
        if let Some(rank) = rank.filter(|&rank| rank as f64 != configured) {
            return Err(invalid!(
                "{} has rank {rank}, but r and rank_pattern give it {configured}",
                names[0]
            ));
        }
        let alpha = alpha.or(self.alphas.find(names)).unwrap_or(self.alpha);
        Ok(alpha / if self.use_rslora { configured.sqrt() } else { configured })
    }
}

impl Patterns {
    /// As in PEFT, a pattern matches whole components at the end of a name, and the first wins.
    fn parse(fields: &Map<String, Value>, field: &str) -> Result<Self> {
        let Some(value) = fields.get(field).filter(|value| is_active(field, value)) else {
            return Ok(Self(Vec::new()));
        };
        let patterns = value.as_object().filter(|patterns| patterns.len() <= MAX_PATTERNS);
        let patterns = patterns
            .ok_or_else(|| invalid!("{field} must map up to {MAX_PATTERNS} names to numbers"))?;
        let compile = |(pattern, value): (&String, &Value)| {
            let anchored = format!(r"^(.*\.)?({pattern})$");
            let regex = RegexBuilder::new(&anchored).size_limit(MAX_PATTERN_BYTES).build();
            regex.ok().zip(value.as_f64()).ok_or_else(|| {
                invalid!(
                    "{field} needs regular expressions with numbers, not {pattern:?} with {value}"
                )
            })
        };
        patterns.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    fn find(&self, names: &[&str]) -> Option<f64> {
        let found = self.0.iter().find(|(regex, _)| names.iter().any(|name| regex.is_match(name)));
        found.map(|(_, value)| *value)
    }
}
