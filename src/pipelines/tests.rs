use std::collections::BTreeMap;

use super::*;
use crate::checkpoint::{Tokenizer, TokenizerClass};
use crate::progress::SILENT;
use crate::testing;

/// A published model's configurations, with a twin's tokenizers.
fn full_size(model: &str, plan: &mut Plan) -> Pipeline {
    let files = std::fs::read_to_string(testing::record(&format!("published/{model}/files.json")));
    let checkpoint = Checkpoint::random(model, &files.unwrap(), SILENT).unwrap();
    build(&checkpoint, &Selection::Needed { text_encoders: true, vae: true }, plan).unwrap()
}

#[test]
fn full_size_names_and_shapes_are_those_of_the_reference_models() {
    let models: Vec<_> = std::fs::read_dir(testing::record("published")).unwrap().collect();
    assert_eq!(models.len(), 15);
    for model in models.into_iter().map(|own| own.unwrap().file_name().into_string().unwrap()) {
        let mut plan = Plan::default();
        let has_coefficients = full_size(&model, &mut plan).calibration.is_some();
        assert_eq!(
            has_coefficients,
            ["flux.1-dev", "qwen-image", "wan2.1-1.3b", "wan2.1-14b"].contains(&model.as_str()),
            "{model}"
        );
        assert!(plan.components.len() >= 3, "{model}");
        for (component, parameters) in plan.components {
            let stored = testing::published_shapes(&model, component.name).into_iter();
            let expected: BTreeMap<_, _> = stored
                .filter_map(|(name, shape)| Some(((component.published_name)(&name)?, shape)))
                .collect();
            let asked: BTreeMap<_, _> =
                parameters.into_iter().map(|tensor| (tensor.name, tensor.shape)).collect();
            assert_eq!(asked, expected, "{model}: {}", component.name);
        }
    }
}

#[test]
fn qwen_images_prefix_is_34_tokens_of_the_real_vocabulary() {
    let Some(checkpoint) = testing::real_tokenizers() else { return };
    let tokens = Tokenizer::open(&checkpoint.folder("qwen"), TokenizerClass::Qwen2)
        .unwrap()
        .encode(qwen_image::PREFIX, 99)
        .unwrap();
    assert_eq!(tokens.real.len(), qwen_image::PREFIX_TOKENS);
}

#[test]
fn wans_prompts_are_cleaned_as_diffusers_cleans_them() {
    let cases: Vec<[String; 2]> = testing::json("cleaned.json");
    assert!(cases.len() > 10);
    cases.iter().for_each(|[text, clean]| assert_eq!(wan::cleaned(text), *clean));
}
