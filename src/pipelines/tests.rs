//! Every family's full-size names, shapes and defaults, against records of the reference libraries.

use std::collections::BTreeMap;

use super::*;
use crate::checkpoint::{Checkpoint, Keys, Tokenizer, TokenizerClass};
use crate::progress::SILENT;
use crate::testing;

/// A published model's configurations, with a twin's tokenizers.
fn full_size(model: &str, plan: &mut Plan) -> Pipeline {
    let files = std::fs::read_to_string(testing::record(&format!("published/{model}/files.json")));
    let checkpoint = Checkpoint::random(model, &files.unwrap(), SILENT).unwrap();
    index::build(&checkpoint, &Selection::Needed { text_encoders: true, vae: true }, plan).unwrap()
}

#[test]
fn full_size_names_and_shapes_are_those_of_the_reference_models() {
    let models: Vec<_> = std::fs::read_dir(testing::record("published")).unwrap().collect();
    assert_eq!(models.len(), 25);
    for model in models.into_iter().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let mut plan = Plan::default();
        let has_coefficients = !full_size(&model, &mut plan).calibrations.is_empty();
        let calibrated = ["flux.1-dev", "qwen-image", "wan2.1-1.3b", "wan2.1-14b"];
        assert_eq!(has_coefficients, calibrated.contains(&model.as_str()), "{model}");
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
    let tokenizer = Tokenizer::open(&checkpoint.folder("qwen"), TokenizerClass::Qwen2).unwrap();
    let tokens = tokenizer.encode(qwen_image::PREFIX, 99).unwrap();
    assert_eq!(tokens.unpadded.len(), qwen_image::PREFIX_TOKENS);
}

/// A prompt with images of these sizes, and the ids that diffusers gives its text encoder.
#[derive(serde::Deserialize)]
struct TemplateCase {
    prompt: String,
    sizes: Vec<Size>,
    dropped: usize,
    /// Each id, with how often it comes in a row.
    runs: Vec<(u32, usize)>,
}

#[test]
fn templates_and_their_images_give_the_token_ids_of_diffusers() {
    let Some(checkpoint) = testing::real_tokenizers() else { return };
    let qwen = Tokenizer::open(&checkpoint.folder("qwen"), TokenizerClass::Qwen2).unwrap();
    let mistral = Tokenizer::of_processor(&checkpoint.folder("mistral")).unwrap();
    let ids_of = |text: &str| qwen.all_ids(text).unwrap();
    let records: BTreeMap<String, Vec<TemplateCase>> = testing::json("templates.json");
    assert_eq!(records.len(), 5);
    for (model, cases) in records {
        let pipeline = full_size(&model, &mut Plan::default());
        let with_images = |template: &qwen_vl::Template, case: &TemplateCase| {
            let dropped = template.dropped_tokens.unwrap_or(ids_of(&template.system_turn()).len());
            assert_eq!(dropped, case.dropped);
            let mut ids = Vec::new();
            for (index, part) in template.parts(&case.prompt, case.sizes.len()).iter().enumerate() {
                if let Some(&source) = index.checked_sub(2).map(|image| &case.sizes[image]) {
                    let size = pipeline.reference_size(source, references::REFERENCE_RESOLUTION);
                    let tokens = pipeline.vision_encoder().unwrap().num_tokens(source, size);
                    ids.extend(ids_of("<|image_pad|>").repeat(tokens));
                }
                ids.extend(ids_of(part));
            }
            ids
        };
        for case in &cases {
            let ours = match model.as_str() {
                "qwen-image-edit" => with_images(&qwen_image::EDIT, case),
                "qwen-image-edit-2511" => with_images(&qwen_image::EDIT_PLUS, case),
                "qwen-image-2.1" => with_images(&qwen_image21::TEMPLATE, case),
                "flux.2-dev" => mistral.encode(&flux2::dev_chat(&case.prompt), 512).unwrap().ids,
                _ => {
                    let source = std::fs::read_to_string(checkpoint.path("qwen3.jinja").unwrap());
                    let files = serde_json::json!({"tokenizer_config.json": {"chat_template": source.unwrap()}});
                    let folder = Checkpoint::random("qwen3", &files.to_string(), SILENT).unwrap();
                    let template = crate::checkpoint::ChatTemplate::open(&folder).unwrap();
                    qwen.encode(&z_image::chat(&template, &case.prompt).unwrap(), 512).unwrap().ids
                }
            };
            let theirs = Vec::from_iter(case.runs.iter().flat_map(|&(id, count)| vec![id; count]));
            assert!(ours == theirs, "{model}: {:?} with {:?}", case.prompt, case.sizes);
        }
    }
}

#[test]
fn kontext_has_the_sizes_of_diffusers() {
    let pipeline = full_size("flux.1-kontext", &mut Plan::default());
    let sizes: Vec<Size> = testing::json("kontext_sizes.json");
    assert_eq!(sizes.len(), 17);
    for (width, height) in sizes {
        assert_eq!(pipeline.reference_size((3 * width, 3 * height), 1024), (width, height));
    }
}

#[test]
fn z_images_two_checkpoints_have_their_own_defaults() {
    for (model, expected) in [("z-image", (50, 6.0)), ("z-image-turbo", (8, 1.0))] {
        let Defaults { steps, cfg_scale, .. } = full_size(model, &mut Plan::default()).defaults;
        assert_eq!((steps, cfg_scale), expected);
    }
}

#[test]
fn wans_prompts_are_cleaned_as_diffusers_cleans_them() {
    let cases: Vec<[String; 2]> = testing::json("cleaned.json");
    assert!(cases.len() > 10);
    cases.iter().for_each(|[text, clean]| assert_eq!(wan::clean_prompt(text), *clean));
}

#[test]
fn absent_keys_have_the_defaults_of_the_reference_classes() {
    use crate::models::denoisers::{flux, flux2, mmdit, qwen_image, qwen_image21, wan, z_image};
    use crate::models::text::{clip, decoder::classes as decoders, t5};
    use crate::models::vae::{causal, kl};
    use crate::models::vision;
    use crate::samplers::scheduler;

    let classes = [
        &mmdit::CLASS,
        &flux::CLASS,
        &flux2::CLASS,
        &qwen_image::CLASS,
        &qwen_image21::CLASS,
        &z_image::CLASS,
        &wan::CLASS,
        &causal::QWEN_IMAGE_21,
        &vision::clip::WITH_PROJECTION,
        &vision::qwen::QWEN2_5,
        &vision::qwen::QWEN3,
        &decoders::MISTRAL3,
        &decoders::QWEN3_VL,
        &kl::CLASS,
        &kl::FLUX2,
        &causal::WAN,
        &causal::QWEN_IMAGE,
        &clip::TEXT_MODEL,
        &clip::WITH_PROJECTION,
        &t5::CLASS,
        &t5::UMT5,
        &decoders::LLAMA,
        &decoders::QWEN2,
        &decoders::QWEN2_5_VL,
        &decoders::QWEN3,
        &decoders::QWEN3_MOE,
        &scheduler::EULER,
        &scheduler::UNIPC,
    ];
    let mut records: BTreeMap<String, Keys> = testing::json("defaults.json");
    for class in classes {
        let ours = class.defaults().unwrap();
        let theirs = records.remove(class.name).unwrap();
        for (key, value) in ours.iter().filter(|(key, _)| theirs.contains_key(*key)) {
            let is_same = *value == theirs[key] || value.as_f64().is_some_and(|x| theirs[key] == x);
            assert!(is_same, "{}: {key} is {value}, not {}", class.name, theirs[key]);
        }
        let is_supported = class.resolve(theirs).is_ok();
        assert_eq!(class.resolve(Keys::new()).is_ok(), is_supported, "{}", class.name);
    }
    assert!(records.is_empty());
}
