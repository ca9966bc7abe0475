//! Fuzzes the header. `PROPTEST_CASES` asks for a longer run.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;
use crate::checkpoint::Tensors;

/// A file, and where each of its integers lies and how wide it is.
#[derive(Default)]
struct Sample {
    bytes: Vec<u8>,
    integers: Vec<(usize, usize)>,
}

impl Sample {
    fn integer(&mut self, value: u64, width: usize) -> &mut Self {
        self.integers.push((self.bytes.len(), width));
        self.bytes.extend(&value.to_le_bytes()[..width]);
        self
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.integer(text.len() as u64, 8).bytes.extend(text.as_bytes());
        self
    }

    fn key(&mut self, key: &str, value_type: u32) -> &mut Self {
        self.string(key).integer(value_type.into(), 4)
    }

    fn llama() -> Self {
        let texts = [
            ("general.architecture", "llama"),
            ("tokenizer.ggml.model", "gpt2"),
            ("tokenizer.ggml.pre", "llama-bpe"),
        ];
        let numbers = [
            ("general.alignment", 32),
            ("tokenizer.ggml.bos_token_id", 0),
            ("llama.block_count", 1),
            ("llama.context_length", 9),
            ("llama.embedding_length", 32),
            ("llama.feed_forward_length", 32),
            ("llama.attention.head_count", 2),
            ("llama.attention.layer_norm_rms_epsilon", 0),
        ];
        let tensors: [(&str, &[u64], u64); 4] = [
            ("token_embd.weight", &[32, 3], 8),
            ("blk.0.attn_q.weight", &[32, 4], 2),
            ("blk.0.attn_norm.weight", &[32], 1),
            ("rope_freqs.weight", &[8], 0),
        ];
        let mut file = Self { bytes: MAGIC.to_vec(), ..Self::default() };
        file.integer(3, 4)
            .integer(tensors.len() as u64, 8)
            .integer((texts.len() + numbers.len() + 3) as u64, 8);
        texts.iter().for_each(|(key, text)| _ = file.key(key, STRING).string(text));
        numbers.iter().for_each(|(key, number)| _ = file.key(key, 10).integer(*number, 8));
        for (key, items) in
            [("tokenizer.ggml.tokens", &["a", "b", "ab"][..]), ("tokenizer.ggml.merges", &["a b"])]
        {
            file.key(key, ARRAY).integer(STRING.into(), 4).integer(items.len() as u64, 8);
            items.iter().for_each(|item| _ = file.string(item));
        }
        file.key("comfy.gguf.orig_shape.token_embd.weight", ARRAY).integer(5, 4).integer(2, 8);
        file.integer(3, 4).integer(32, 4);
        for (index, (name, axes, id)) in (0..).zip(tensors) {
            file.string(name).integer(axes.len() as u64, 4);
            axes.iter().for_each(|&axis| _ = file.integer(axis, 8));
            file.integer(id, 4).integer(128 * index, 8);
        }
        file.bytes.resize(file.bytes.len().next_multiple_of(32) + 128 * tensors.len(), 0);
        file
    }
}

/// All that is done with a header, and a read of the last byte that it gives each tensor.
fn open(bytes: &[u8]) -> Result<usize> {
    let file = Tensors::of_weights("a".to_owned(), Bytes::Memory(bytes.into()))?;
    let gguf = file.gguf().ok_or_else(|| invalid!("it is no GGUF"))?;
    let tensors = file.by_name();
    for tensor in tensors.values() {
        let count: usize = tensor.shape.iter().product();
        let plain = count * tensor.dtype.bitsize() / 8;
        let length = tensor.blocks.map_or(plain, |kind| count / kind.weights() * kind.bytes());
        tensor.read(length - 1, &mut [0]).unwrap();
    }
    language_model_files(gguf, &tensors)?;
    Ok(to_transformers(gguf, tensors)?.len())
}

#[test]
fn no_header_panics_or_allocates_more_than_its_file_justifies() {
    let Sample { bytes, integers } = Sample::llama();
    assert_eq!(open(&bytes).unwrap(), 3);
    assert!((0..bytes.len() - 96).all(|length| open(&bytes[..length]).is_err()));

    let near_a_power = (0..64u32, -1..=1i64)
        .prop_map(|(power, offset)| (1u64 << power).wrapping_add_signed(offset));
    let value = prop_oneof![0..40u64, near_a_power, Just(u64::MAX), any::<u64>()];
    let place = prop_oneof![3 => prop::sample::select(integers), 1 => (0..bytes.len(), Just(1))];
    let cases = Config::default().cases.max(4000);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome =
        TestRunner::new(config).run(&prop::collection::vec((place, value), 1..4), |edits| {
            let mut bytes = bytes.clone();
            for ((start, width), value) in edits {
                bytes[start..start + width].copy_from_slice(&value.to_le_bytes()[..width]);
            }
            let taken = allocation_counter::measure(|| _ = open(&bytes)).bytes_max;
            prop_assert!(taken <= 100 * bytes.len() as u64, "{taken} bytes");
            Ok(())
        });
    outcome.unwrap();
}
