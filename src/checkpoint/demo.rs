//! The demo model's files, built into the binary.

pub const STEPS: usize = 12;

macro_rules! embed {
    ($($name:literal,)*) => {
        [$(($name, include_bytes!(concat!("../../assets/demo/", $name)))),*]
    };
}

static FILES: &[(&str, &[u8])] = &embed![
    "model_index.json",
    "scheduler/scheduler_config.json",
    "teacache.json",
    "text_encoder/config.json",
    "text_encoder/model.safetensors",
    "text_encoder_2/config.json",
    "text_encoder_2/model.safetensors",
    "tokenizer/merges.txt",
    "tokenizer/tokenizer_config.json",
    "tokenizer/vocab.json",
    "tokenizer_2/merges.txt",
    "tokenizer_2/tokenizer_config.json",
    "tokenizer_2/vocab.json",
    "transformer/config.json",
    "transformer/diffusion_pytorch_model.safetensors",
    "vae/config.json",
    "vae/diffusion_pytorch_model.safetensors",
];

pub fn file(name: &str) -> Option<&'static [u8]> {
    FILES.iter().find(|(known, _)| *known == name).map(|(_, bytes)| *bytes)
}
