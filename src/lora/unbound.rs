//! Keys that name nothing in the model: which of them a file may have, and why the rest are refused.

use std::collections::HashSet;

use safetensors::Dtype;

use super::KeyMap;
use super::keys::{self, Role};
use crate::checkpoint::Stored;
use crate::error::{Error, Result, invalid, listed};

/// A piece of a key, and the option or method that writes such keys.
const FEATURES: [(&str, &str); 11] = [
    (".lokr_t2", "a Tucker decomposition"),
    (".hada_t", "a Tucker decomposition"),
    (".lora_embedding_", "an embedding among target_modules"),
    ("trainable_tokens", "trainable_token_indices"),
    (".lora_diag", "kasa_config"),
    (".lora_velora_", "velora_config"),
    (".lora_monteclora_", "monteclora_config"),
    ("embed_tokens.weight", "a saved embedding (save_embedding_layers, modules_to_save)"),
    ("lm_head.weight", "a saved embedding (save_embedding_layers, modules_to_save)"),
    (".base_layer.weight", "a saved embedding (save_embedding_layers)"),
    (".bias", "a trained bias (bias)"),
];

pub fn refusal(keys: &[&str]) -> Error {
    let unknown = || keys.iter().filter(|key| keys::split(key).is_none());
    let feature = FEATURES.iter().find(|(mark, _)| unknown().any(|key| key.contains(mark)));
    let hint = feature.map_or(String::new(), |(_, name)| format!(", and {name} is not supported"));
    let count = keys.len();
    invalid!("{count} keys bind to no linear layer of a loaded component{hint}: {}", listed(keys))
}

/// The `unbound` keys that would change the result if they were left out. The others add
/// zero, or are for layers that only related models have.
pub fn needed<'a>(
    unbound: &[&'a str],
    tensors: &[(&'a str, Stored)],
    key_map: KeyMap,
) -> Result<Vec<&'a str>> {
    // A bias or a magnitude counts whatever its pair's matrices hold, so it is judged alone.
    let layer_of = |key| {
        keys::split(key)
            .filter(|(_, role)| !matches!(role, Role::Bias | Role::Magnitude))
            .map_or(key, |(stem, _)| stem)
    };
    let candidates: HashSet<&str> = unbound.iter().copied().collect();
    let mut unchanged = HashSet::new();
    for &(key, tensor) in tensors.iter().filter(|(key, _)| candidates.contains(key)) {
        let is_factor = keys::split(key).is_some_and(|(_, role)| role.method().is_some());
        if (is_factor || keys::dense(key).is_some()) && is_zero(tensor)? {
            unchanged.insert(layer_of(key));
        }
    }
    let is_absent = |key| key_map.absent.iter().any(|layer| keys::mentions(key, layer));
    let is_needed = |&key: &&'a str| !is_absent(key) && !unchanged.contains(layer_of(key));
    Ok(unbound.iter().copied().filter(is_needed).collect())
}

fn is_zero(tensor: Stored) -> Result<bool> {
    const CHUNK_BYTES: usize = 1 << 16;
    let size = match tensor.dtype {
        Dtype::F32 => 4,
        Dtype::BF16 | Dtype::F16 => 2,
        Dtype::F8_E4M3 | Dtype::F8_E5M2 => 1,
        _ => return Ok(false),
    };
    // The last byte of a number holds its sign.
    let is_zero_number = |bytes: &[u8]| {
        bytes[size - 1] & 0x7f == 0 && bytes[..size - 1].iter().all(|&byte| byte == 0)
    };
    let length = size * tensor.shape.iter().product::<usize>();
    for start in (0..length).step_by(CHUNK_BYTES) {
        let mut chunk = vec![0; CHUNK_BYTES.min(length - start)];
        tensor.read(start, &mut chunk)?;
        if !chunk.chunks(size).all(is_zero_number) {
            return Ok(false);
        }
    }
    Ok(true)
}
