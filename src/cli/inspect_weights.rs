//! What `rollflow inspect` says of a single file of weights. Only its header is read.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::checkpoint::{Shards, contents};
use crate::error::Result;

/// Longer values, such as a chat template, are left out.
const MAX_VALUE_BYTES: usize = 200;

/// `None` for a tensor message.
pub fn describe(file: &Shards, lists_tensors: bool) -> Result<Option<Value>> {
    if file.is_message() {
        return Ok(None);
    }
    let tensors = file.tensors()?;
    let parts = contents::parts(&tensors);
    let mut holds = Map::new();
    for part in &parts {
        let mut by_type = BTreeMap::<String, usize>::new();
        let mut parameters = 0;
        let weights = file.weights_of(part)?;
        for tensor in weights.values() {
            let scaled = if tensor.scales.is_some() { ", scaled" } else { "" };
            *by_type.entry(tensor.type_name() + scaled).or_default() += 1;
            parameters += tensor.shape.iter().product::<usize>();
        }
        let facts = json!({
            "kind": part.name(),
            "base_model": part.base_model(&tensors).ok(),
            "parameters": parameters,
            "tensors": by_type,
        });
        holds.insert(
            if part.prefix.is_empty() { "(no prefix)".to_owned() } else { part.prefix.clone() },
            facts,
        );
    }
    let scalars = file.gguf().into_iter().flat_map(|gguf| gguf.metadata.scalars.clone());
    let metadata: Map<_, _> =
        scalars.filter(|(_, value)| value.to_string().len() <= MAX_VALUE_BYTES).collect();
    let listed = tensors.iter().map(|(name, tensor)| {
        (name.clone(), json!({"dtype": tensor.type_name(), "shape": tensor.shape}))
    });
    Ok(Some(json!({
        "format": if file.gguf().is_some() { "gguf" } else { "safetensors" },
        "bytes": file.stamps().iter().map(|(length, _)| length).sum::<u64>(),
        "holds": holds,
        "metadata": (!metadata.is_empty()).then_some(metadata),
        "tensors": lists_tensors.then(|| listed.collect::<Map<_, _>>()),
    })))
}
