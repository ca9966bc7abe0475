//! Running the text encoders once for each prompt, and the VAE and any vision encoder once for each
//! image, whichever requests they come in.

use std::sync::Mutex;

use rollflow_kernels::{ComputeDtype, Tensor};
use sha2::{Digest, Sha256};

use crate::cache::LruCache;
use crate::error::{Computed, Result};
use crate::media::{Filter, resize};
use crate::pipelines::{EXPERTS, EncodedPrompt, ImageFeatures, Prompt, Size};
use crate::request::{ElementType, Slice, repainted, to_image};
use crate::runner::ModelRunner;
use crate::sync::lock;
use crate::weights::LoraStack;

/// About fifty of SD3's prompts.
const MAX_BYTES: usize = 256 << 20;

/// A SHA-256 of a tensor.
type Checksum = [u8; 32];

fn checksum(tensor: Slice) -> Checksum {
    let layout = format!("{} {:?}", tensor.element, tensor.shape);
    Sha256::new_with_prefix(layout).chain_update(tensor.bytes).finalize().into()
}

#[derive(Clone, Copy, PartialEq)]
struct ImageKey {
    pixels: Checksum,
    size: Size,
}

/// An input image's pixels, and the size at which the VAE encodes them.
#[derive(Clone, Copy)]
pub struct InputImage<'a> {
    pixels: Slice<'a>,
    key: ImageKey,
}

impl<'a> InputImage<'a> {
    pub fn new(pixels: Slice<'a>, size: Size) -> Self {
        Self { pixels, key: ImageKey { pixels: checksum(pixels), size } }
    }

    /// In ±1. Only an image that must be resized is rounded to 8 bits, as it is in diffusers.
    fn normalized(self) -> Result<Tensor> {
        let normalized = |pixels: Slice| {
            let white = if pixels.element == ElementType::U8 { 255.0 } else { 1.0 };
            pixels.tensor()?.map_host(|x| x.affine(2.0 / white, -1.0)).computed()
        };
        let Self { pixels, key: ImageKey { size: (width, height), .. } } = self;
        let shape = &[height, width, pixels.shape[2]];
        if pixels.shape == shape {
            return normalized(pixels);
        }
        let resized = resize(to_image(pixels), (width, height), Filter::Lanczos);
        normalized(Slice { element: ElementType::U8, shape, bytes: resized.as_bytes() })
    }
}

#[derive(PartialEq)]
enum Input {
    Prompt { text: String, length: usize, images: Vec<ImageKey> },
    Vision(ImageKey),
    Vae { image: ImageKey, mask: Option<Checksum>, frames: usize },
}

#[derive(PartialEq)]
struct Key {
    input: Input,
    /// The cache key and the scale's bits of each adapter that changes an encoder.
    adapters: Vec<(String, u32)>,
    compute_dtype: ComputeDtype,
}

#[derive(Clone)]
enum Output {
    Prompt(EncodedPrompt),
    Vision(ImageFeatures),
    Latent(Tensor),
}

pub struct EncoderCache(Mutex<LruCache<Key, Output>>);

impl EncoderCache {
    pub fn new(max_bytes: usize) -> Self {
        Self(Mutex::new(LruCache::new(max_bytes.min(MAX_BYTES))))
    }

    pub fn limit_entries(&self, max_entries: usize) {
        lock(&self.0).max_entries = max_entries;
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

/// The encoders as one request runs them.
#[derive(Clone, Copy)]
pub struct Encoders<'a> {
    pub cache: &'a EncoderCache,
    pub runner: &'a ModelRunner,
    pub lora: &'a LoraStack,
    pub compute_dtype: ComputeDtype,
}

impl Encoders<'_> {
    fn key(self, input: Input) -> Key {
        let adapters = self.lora.0.iter().filter_map(|&(slot, scale)| {
            let metadata = self.runner.weights.adapters.read()[slot].metadata.clone();
            let changes_encoder = metadata.components.iter().any(|name| !EXPERTS.contains(name));
            changes_encoder.then(|| (metadata.cache_key.clone(), scale.to_bits()))
        });
        Key { input, adapters: adapters.collect(), compute_dtype: self.compute_dtype }
    }

    fn get(self, key: &Key) -> Option<Output> {
        lock(&self.cache.0).get(key)
    }

    fn insert(self, key: Key, output: Output) {
        let (encoder, values) = match &output {
            Output::Prompt(prompt) => {
                ("text", prompt.conditions.values().map(Tensor::byte_count).sum())
            }
            Output::Vision(image) => ("vision", image.levels.iter().map(Tensor::byte_count).sum()),
            Output::Latent(latent) => ("vae", latent.byte_count()),
        };
        tracing::debug!(encoder, "ran an encoder");
        let text = if let Input::Prompt { text, .. } = &key.input { text.len() } else { 0 };
        lock(&self.cache.0).insert(key, output, text + values);
    }

    /// `images` count only if the model has a vision encoder. `features` keeps theirs for the group's
    /// other prompt, since three large images' outgrow the cache.
    pub fn prompt(
        self,
        text: &str,
        length: usize,
        images: &[InputImage],
        features: &mut Vec<ImageFeatures>,
    ) -> Result<EncodedPrompt> {
        let pipeline = self.runner.model.pipeline()?;
        let vision = pipeline.vision_encoder();
        let seen = Vec::from_iter(images.iter().filter(|_| vision.is_some()));
        let image_keys = seen.iter().map(|image| image.key).collect();
        let key = self.key(Input::Prompt { text: text.to_owned(), length, images: image_keys });
        if let Some(Output::Prompt(encoded)) = self.get(&key) {
            return Ok(encoded);
        }
        let ctx = self.runner.local_context(self.lora).with_compute_dtype(self.compute_dtype);
        for (vision, image) in vision.into_iter().cycle().zip(seen).skip(features.len()) {
            let key = self.key(Input::Vision(image.key));
            features.push(match self.get(&key) {
                Some(Output::Vision(cached)) => cached,
                _ => {
                    let encoded = vision.encode(ctx, to_image(image.pixels), image.key.size)?;
                    self.insert(key, Output::Vision(encoded.clone()));
                    encoded
                }
            });
        }
        let encoded = pipeline.encode_prompt(ctx, Prompt { text, length, images: features })?;
        self.insert(key, Output::Prompt(encoded.clone()));
        Ok(encoded)
    }

    /// The image's latent, for a sample of this many frames. `mask` is given only if it changes that.
    pub fn latent(self, image: InputImage, mask: Option<Slice>, frames: usize) -> Result<Tensor> {
        let key = self.key(Input::Vae { image: image.key, mask: mask.map(checksum), frames });
        if let Some(Output::Latent(latent)) = self.get(&key) {
            return Ok(latent);
        }
        let mask = mask.map(|mask| Tensor::from_vec(repainted(mask), mask.shape));
        let mask = mask.transpose().computed()?;
        let ctx = self.runner.local_context(self.lora);
        let pipeline = self.runner.model.pipeline()?;
        let latent = pipeline.encode_image(ctx, &image.normalized()?, mask.as_ref(), frames)?;
        self.insert(key, Output::Latent(latent.clone()));
        Ok(latent)
    }
}
