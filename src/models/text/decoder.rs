//! The decoder-only transformer of Qwen2, Qwen2.5-VL's text tower and Qwen3.

use candle_core::{Result, Tensor};
use rollflow_kernels::{Activation, Attention, Rows, Span, Stream};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::checkpoint::{self, MOST_FEATURES, MOST_LAYERS, check_sizes};
use crate::error::require;
use crate::layers::{Embedding, Linear, Norm, Pass, Rotary};
use crate::weights::Scope;

#[derive(Clone, Deserialize)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    model_type: Kind,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: usize,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    hidden_act: String,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    #[serde(default)]
    rope_scaling: Value,
    #[serde(default)]
    rope_parameters: Value,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    /// With biases on queries, keys and values.
    #[serde(alias = "qwen2_5_vl", alias = "qwen2_5_vl_text")]
    Qwen2,
    /// With a norm on each head of queries and keys.
    Qwen3,
}

/// A `config.json`, in which a multimodal model may nest its decoder's.
pub struct File(pub Config);

impl<'de> Deserialize<'de> for File {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let mut fields = serde_json::Map::deserialize(deserializer)?;
        if let Some(Value::Object(nested)) = fields.remove("text_config") {
            fields.extend(nested);
        }
        crate::error::from_json(fields.into()).map(Self).map_err(serde::de::Error::custom)
    }
}

impl Config {
    fn head_width(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    fn theta(&self) -> Option<f64> {
        self.rope_parameters["rope_theta"].as_f64().or(self.rope_theta)
    }
}

impl checkpoint::Config for File {
    fn check(&self) -> crate::Result<()> {
        let Self(own) = self;
        let (heads, key_heads) = (own.num_attention_heads, own.num_key_value_heads);
        let counts = [
            ("num_hidden_layers", own.num_hidden_layers),
            ("num_attention_heads", heads),
            ("num_key_value_heads", key_heads),
        ];
        check_sizes(MOST_LAYERS, &counts)?;
        check_sizes(MOST_LAYERS, &[("head_dim", own.head_width())])?;
        let widths = [
            ("vocab_size", own.vocab_size),
            ("hidden_size", own.hidden_size),
            ("intermediate_size", own.intermediate_size),
        ];
        check_sizes(MOST_FEATURES, &widths)?;
        require!(
            heads.is_multiple_of(key_heads),
            "num_key_value_heads does not divide {heads} heads"
        );
        require!(own.head_width().is_multiple_of(2), "head_dim must be even");
        require!(
            own.hidden_act == "silu",
            "hidden_act `{}` is not supported, only `silu`",
            own.hidden_act
        );
        require!(!own.use_sliding_window, "use_sliding_window is not supported");
        require!(own.theta().is_some_and(|theta| theta > 0.0), "rope_theta must be above 0");
        for rope in [&own.rope_scaling, &own.rope_parameters] {
            // For plain text, multimodal positions are the ordinary ones.
            let kind = rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default");
            require!(["default", "mrope"].contains(&kind), "rope_type `{kind}` is not supported");
        }
        Ok(())
    }
}

/// For a model that is used as an encoder, which needs no vision tower and no output layer.
pub fn published_name(stored: &str) -> Option<String> {
    let is_unused =
        ["visual.", "model.visual.", "lm_head."].iter().any(|start| stored.starts_with(start));
    let name = stored.strip_prefix("model.").unwrap_or(stored);
    (!is_unused).then(|| format!("model.{}", name.strip_prefix("language_model.").unwrap_or(name)))
}

pub struct Decoder {
    tokens: Embedding,
    rotary: Rotary,
    layers: Vec<Layer>,
    /// Absent when the last layers are.
    final_norm: Option<Norm>,
}

/// What the layers are told of one sequence.
struct Sequence {
    turns: Tensor,
    /// Tokens after these are padding, which sees them and nothing else.
    real: usize,
}

impl Decoder {
    /// The first `layers` of the model.
    pub fn new(scope: &Scope, config: &Config, layers: usize) -> Self {
        let (model, width) = (scope.at("model"), config.hidden_size);
        Self {
            tokens: Embedding::new(model.at("embed_tokens"), config.vocab_size, width),
            rotary: Rotary::in_single_precision(
                &[config.head_width()],
                config.theta().unwrap_or(1.0),
            ),
            layers: (0..layers)
                .map(|index| Layer::new(&model.at("layers").at(index), config))
                .collect(),
            final_norm: (layers == config.num_hidden_layers)
                .then(|| Norm::rms(model.at("norm"), width, config.rms_norm_eps)),
        }
    }

    pub fn depth(&self) -> usize {
        self.layers.len()
    }

    /// The states after each of the `wanted` layers, which count from 1. As in transformers, the
    /// model's very last are normalised. All but the first `real` ids are padding.
    pub fn states(
        &self,
        pass: Pass,
        ids: &[u32],
        real: usize,
        wanted: &[usize],
    ) -> Result<Vec<Tensor>> {
        let turns = self.rotary.turns(pass, (0..ids.len() as isize).map(|position| [position]))?;
        let (sequence, mut states) = (Sequence { turns, real }, Vec::new());
        let mut x = self.tokens.lookup(pass, ids.iter().copied())?;
        for (number, layer) in (1..).zip(&self.layers) {
            x = layer.forward(pass, &x, &sequence)?;
            if let Some(norm) = self.final_norm.as_ref().filter(|_| number == self.layers.len()) {
                x = norm.forward(pass, &x)?;
            }
            states.extend(wanted.contains(&number).then(|| x.clone()));
        }
        Ok(states)
    }
}

struct Layer {
    attention_norm: Norm,
    query: Projection,
    key: Projection,
    value: Linear,
    output: Linear,
    attention: Attention<'static>,
    mlp_norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// Of queries or keys.
struct Projection {
    linear: Linear,
    norm: Option<Norm>,
    heads: usize,
}

impl Projection {
    fn forward(&self, pass: Pass, x: &Tensor, turns: &Tensor) -> Result<Tensor> {
        let mut x = self.linear.forward(pass, x)?;
        if let Some(norm) = &self.norm {
            x = norm.in_parts(pass, &x, self.heads, None)?;
        }
        pass.kernels.rotate_halves(&x, turns)
    }
}

impl Layer {
    fn new(scope: &Scope, config: &Config) -> Self {
        let (width, head, eps) = (config.hidden_size, config.head_width(), config.rms_norm_eps);
        let (heads, key_heads) = (config.num_attention_heads, config.num_key_value_heads);
        let (attention, mlp) = (scope.at("self_attn"), scope.at("mlp"));
        let has_bias = config.attention_bias || config.model_type == Kind::Qwen2;
        let linear =
            |name, heads| Linear::biased_if(has_bias, attention.at(name), width, heads * head);
        let projection = |name, norm, heads| Projection {
            linear: linear(name, heads),
            norm: (config.model_type == Kind::Qwen3)
                .then(|| Norm::rms(attention.at(norm), head, eps)),
            heads,
        };
        let biases_output = config.attention_bias && config.model_type == Kind::Qwen3;
        Self {
            attention_norm: Norm::rms(scope.at("input_layernorm"), width, eps),
            query: projection("q_proj", "q_norm", heads),
            key: projection("k_proj", "k_norm", key_heads),
            value: linear("v_proj", key_heads),
            output: Linear::biased_if(biases_output, attention.at("o_proj"), heads * head, width),
            attention: Attention { key_heads, ..Attention::new(heads, head) },
            mlp_norm: Norm::rms(scope.at("post_attention_layernorm"), width, eps),
            gate: Linear::without_bias(mlp.at("gate_proj"), width, config.intermediate_size),
            up: Linear::without_bias(mlp.at("up_proj"), width, config.intermediate_size),
            down: Linear::without_bias(mlp.at("down_proj"), config.intermediate_size, width),
        }
    }

    fn forward(&self, pass: Pass, x: &Tensor, sequence: &Sequence) -> Result<Tensor> {
        let mixed = self.attend(pass, &self.attention_norm.forward(pass, x)?, sequence)?;
        let x = self.output.added_to(pass, &mixed, Rows::each(x), None)?;
        let normed = self.mlp_norm.forward(pass, &x)?;
        let up = self.up.forward(pass, &normed)?;
        let hidden = self.gate.activated(pass, &normed, Activation::Silu, Some(Rows::each(&up)))?;
        self.down.added_to(pass, &hidden, Rows::each(&x), None)
    }

    fn attend(
        &self,
        pass: Pass,
        x: &Tensor,
        Sequence { turns, real }: &Sequence,
    ) -> Result<Tensor> {
        let (seen, seen_turns) = (x.narrow(0, 0, *real)?, turns.narrow(0, 0, *real)?);
        let stream = Stream {
            query: Some(&self.query.forward(pass, x, turns)?),
            key: &self.key.forward(pass, &seen, &seen_turns)?,
            value: &self.value.forward(pass, &seen)?,
            spans: &[Span::from(0..*real)],
        };
        let mut mixed =
            pass.kernels.attention(&[stream], Attention { causal: true, ..self.attention })?;
        if *real < x.dim(0)? {
            let padding = [Span::from(*real..x.dim(0)?)];
            mixed.extend(
                pass.kernels.attention(
                    &[stream],
                    Attention { queries: Some(&padding), ..self.attention },
                )?,
            );
        }
        pass.kernels.concat(&mixed, 0)
    }
}
