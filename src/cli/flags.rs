//! The sampling flags that several commands share. Most come from the table of request fields.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::error::Result;
use crate::files::Outputs;
use crate::media::{MaskConvention, decode_image, read_mask};
use crate::options::value::parse_size;
use crate::request::{FieldFlags, InputFiles, RequestFields};

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// Width and height, such as 1024x768 [default: the model's]
    #[arg(long, value_name = "WxH", value_parser = parse_size)]
    size: Option<(usize, usize)>,
    /// An image to start from, to edit or to animate; repeat it for more references
    #[arg(long, value_name = "FILE")]
    pub image: Vec<PathBuf>,
    /// Repaint only this part of the first image: the mask's transparent part if it has one, or else its white part
    #[arg(long, value_name = "FILE")]
    pub mask: Option<PathBuf>,
    /// What guidance steers away from
    #[arg(long, value_name = "TEXT")]
    pub negative: Option<String>,
    /// Turn on skip-layer guidance for these blocks, such as 7,8,9
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    skip_layers: Option<Vec<usize>>,
    #[arg(long, hide = true, value_parser = |_: &str| Err::<f64, _>("it is ambiguous between model families; use --cfg-scale"))]
    guidance_scale: Option<f64>,
    #[command(flatten)]
    fields: FieldFlags,
}

/// Replaces `field` if its flag was given.
pub fn set<T: Clone>(field: &mut Option<T>, flag: &Option<T>) {
    if flag.is_some() {
        field.clone_from(flag);
    }
}

pub fn read_input_files(images: &[PathBuf], mask: Option<&Path>) -> Result<InputFiles> {
    let read = |path: &Path| {
        decode_image(&super::read(path)?).map_err(|error| error.within(path.display()))
    };
    let to_mask = |path: &Path| {
        read_mask(read(path)?, MaskConvention::Either).map_err(|error| error.within(path.display()))
    };
    Ok(InputFiles {
        images: images.iter().map(|path| read(path)).collect::<Result<_>>()?,
        mask: mask.map(to_mask).transpose()?,
    })
}

impl SamplingFlags {
    pub fn images(&self) -> Result<InputFiles> {
        read_input_files(&self.image, self.mask.as_deref())
    }

    /// Refuses outputs that would overwrite each other, an image or one of the other `inputs`.
    pub fn check_outputs(&self, outputs: &[&Path], inputs: &[Option<&Path>]) -> Result<()> {
        let images = self.image.iter().chain(&self.mask).map(|path| Some(path.as_path()));
        Outputs::check_distinct(outputs, &Vec::from_iter(images.chain(inputs.iter().copied())))
    }

    /// Overrides the fields whose flags were given.
    pub fn apply(&self, fields: &mut RequestFields, num_prompts: usize) {
        self.fields.apply(fields);
        set(&mut fields.width, &self.size.map(|(width, _)| width));
        set(&mut fields.height, &self.size.map(|(_, height)| height));
        let negatives = self.negative.clone().map(|text| vec![text; num_prompts]);
        set(&mut fields.negative_prompts, &negatives);
        if self.skip_layers.is_some() {
            fields.skip_layer_guidance.get_or_insert_default().layers.clone_from(&self.skip_layers);
        }
        if self.fields.seed.is_some() {
            // Lists of seeds in a request file would win over it.
            fields.seeds = None;
            fields.initial_seeds = None;
            fields.step_seeds = None;
        }
    }
}
