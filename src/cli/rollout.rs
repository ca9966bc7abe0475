//! `rollflow rollout`.

use std::path::{Path, PathBuf};

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, ValueEnum};

use super::flags::{SamplingFlags, set};
use super::options::ModelFlags;
use super::terminal::{self, Bars};
use super::{open_model, prompts, read, roll_out};
use crate::error::{Result, from_json, invalid, require};
use crate::files::{self, Outputs};
use crate::media::Format;
use crate::memory::Limits;
use crate::request::{
    self, CfgBranch, Every, Keep, Message, Output, PixelType, Pixels, RawRequest, is_image,
};
use crate::samplers::rules::Rule;
use crate::weights::Precision;

#[derive(Args)]
#[command(group(ArgGroup::new("input").required(true).multiple(true)))]
pub struct Rollout {
    /// A JSON request or a tensor message (.safetensors), or - for standard input; flags override its fields
    #[arg(group = "input")]
    request: Option<PathBuf>,
    /// The format of the request, for a pipe [default: by its extension, or json]
    #[arg(long, value_name = "FORMAT", requires = "request")]
    request_format: Option<RequestFormat>,
    /// A prompt; repeat it for more groups
    #[arg(long, value_name = "TEXT", group = "input")]
    prompt: Vec<String>,
    /// Prompts as lines of text, or as JSON Lines, CSV or Parquet with a `prompt` column
    #[arg(long, value_name = "FILE", group = "input", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The format of --prompts, for a pipe [default: by its extension, or txt]
    #[arg(long, value_name = "FORMAT", requires = "prompts")]
    prompts_format: Option<prompts::Format>,
    /// The trajectory file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Also draw the groups as a contact sheet (.png, .jpg or .webp)
    #[arg(long, value_name = "FILE")]
    sheet: Option<PathBuf>,
    /// Take stochastic steps by this rule, and record their log-probabilities
    #[arg(long, value_name = "RULE")]
    sde: Option<Rule>,
    /// The rule's noise level [default: 0.7]
    #[arg(long, allow_negative_numbers = true)]
    noise_level: Option<f64>,
    /// The stochastic steps, such as 0,1,2 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    sde_steps: Option<Vec<usize>>,
    /// The first step that runs, from the request's initial_latents
    #[arg(long, value_name = "STEP")]
    start_step: Option<usize>,
    /// The first step that does not run
    #[arg(long, value_name = "STEP")]
    stop_step: Option<usize>,
    /// Start a prompt's samples from the same noise
    #[arg(long)]
    shared_noise: bool,
    /// The type that latents are rounded to and stored in [default: f32]
    #[arg(long, value_parser = PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| from_json::<Precision>(name.into())))]
    latent_dtype: Option<Precision>,
    /// Positions to keep beside the last and those that replay needs: all, none or a list [default: all]
    #[arg(long, value_name = "LIST", value_parser = parse_keep)]
    keep: Option<Keep>,
    /// Any of pixels, conditions, means and velocities, or none [default: pixels]
    #[arg(long, value_name = "LIST", value_parser = parse_outputs)]
    outputs: Option<OutputList>,
    /// The type of the pixels [default: u8]
    #[arg(long)]
    pixel_dtype: Option<PixelType>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum RequestFormat {
    Json,
    Safetensors,
}

fn parse_request(bytes: &[u8], format: Option<RequestFormat>) -> Result<RawRequest> {
    let text = match format {
        Some(RequestFormat::Safetensors) => {
            return Message::parse(bytes).and_then(RawRequest::from_message);
        }
        Some(RequestFormat::Json) => files::decode_text(bytes)?,
        None => files::decode_text(bytes).map_err(|error| {
            invalid!("{error}, or for a tensor message pass --request-format safetensors")
        })?,
    };
    RawRequest::from_json(&text)
}

/// Named, because clap reads a plain `Vec` as a flag that repeats.
type OutputList = Vec<Output>;

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(move |item| !item.is_empty() && list != "none")
}

fn parse_keep(text: &str) -> Result<Keep, String> {
    if text == "all" {
        return Ok(Keep::Every(Every::All));
    }
    let positions =
        items(text).map(|item| item.parse().map_err(|_| format!("`{item}` is not a position")));
    positions.collect::<Result<_, _>>().map(Keep::Positions)
}

fn parse_outputs(text: &str) -> Result<OutputList, String> {
    let unknown = |item| format!("`{item}` is not pixels, conditions, means or velocities");
    items(text).map(|item| Output::from_str(item, false).map_err(|_| unknown(item))).collect()
}

impl Rollout {
    pub fn run(self) -> Result<()> {
        let options = self.model.config()?.engine_options()?;
        let sheet = self.sheet.as_deref().zip(self.sheet.as_deref().map(Format::of).transpose()?);
        require!(
            Format::of(&self.output).is_err(),
            "-o takes the trajectory, a .safetensors file; use --sheet for an image"
        );
        let written: Vec<&Path> =
            [&self.output].into_iter().chain(&self.sheet).map(Path::new).collect();
        self.sampling
            .check_outputs(&written, &[self.request.as_deref(), self.prompts.as_deref()])?;
        let mut request = self.request()?;
        let has_pixels = request.fields.wants(Output::Pixels);
        require!(sheet.is_none() || has_pixels, "--sheet needs pixels among the outputs");
        let bars = Bars::default();
        let report = bars.reporter();
        let loader = open_model(&options, &mut request, self.sampling.images()?, &report)?;
        if sheet.is_some() {
            loader.model.pipeline().map_err(|error| error.within("--sheet"))?;
        }
        let params = request::check(&loader.model, Limits::NONE, request)?;
        let trajectory = roll_out(loader, params, &bars)?;

        let mut outputs = Outputs::default();
        outputs.add(&self.output, |file| trajectory.write(file))?;
        if let Some((path, format)) = sheet {
            let image = Pixels::of(&trajectory)?.sheet().into();
            outputs.add(path, |file| format.write(&image, None, file))?;
        }
        outputs.commit()?;
        let header = &trajectory.header;
        let work = match trajectory.tensor("lengths") {
            Some(lengths) => {
                format!("tokens {}", lengths.to_f32().into_iter().map(f64::from).sum::<f64>())
            }
            None => format!(
                "steps {} ({} stochastic), denoiser evaluations {}",
                header.request.step_range().len(),
                header.request.num_sde_steps(),
                header.denoiser_evaluations
            ),
        };
        let seconds: f64 = header.timings.values().sum();
        tracing::info!("done: samples {}, {work}, {seconds:.2} s", trajectory.rows());
        terminal::print_paths(&written)
    }

    fn request(&self) -> Result<RawRequest> {
        let mut request = RawRequest::default();
        if let Some(path) = &self.request {
            let by_extension = RequestFormat::from_str(&files::extension(path), false).ok();
            let parsed = parse_request(&read(path)?, self.request_format.or(by_extension));
            request = parsed.map_err(|error| error.within(path.display()))?;
        }
        let has_prompts = self.prompts.is_some() || !self.prompt.is_empty();
        let has_negative = self.sampling.negative.is_some();
        for (branch, has_flag) in
            [(CfgBranch::Positive, has_prompts), (CfgBranch::Negative, has_negative)]
        {
            let is_overridden = has_flag && branch.is_given(&request.tensors);
            let tensors = branch.tensor("*");
            require!(!is_overridden, "the request's {tensors} would win over the prompt flags");
        }
        require!(
            self.sampling.image.is_empty() || !request.tensors.keys().any(|name| is_image(name)),
            "the request has images of its own, so --image cannot apply"
        );
        let fields = &mut request.fields;
        if has_prompts {
            fields.input_ids = None;
            fields.messages = None;
        }
        if let Some(path) = &self.prompts {
            let file = prompts::read(path, self.prompts_format)?;
            require!(
                file.negatives.is_none() || !has_negative,
                "{} has negative prompts, so --negative cannot apply",
                path.display()
            );
            fields.prompts = Some(file.prompts);
            set(&mut fields.negative_prompts, &file.negatives);
        } else if !self.prompt.is_empty() {
            fields.prompts = Some(self.prompt.clone());
        }
        if self.sde.is_some() || self.noise_level.is_some() || self.sde_steps.is_some() {
            let sde = fields.sde.get_or_insert_default();
            set(&mut sde.rule, &self.sde);
            set(&mut sde.noise_level, &self.noise_level);
            set(&mut sde.steps, &self.sde_steps.clone().map(request::SdeSteps::Shared));
        }
        set(&mut fields.start_step, &self.start_step);
        set(&mut fields.stop_step, &self.stop_step);
        set(&mut fields.shared_noise, &self.shared_noise.then_some(true));
        set(&mut fields.latent_dtype, &self.latent_dtype);
        set(&mut fields.keep, &self.keep);
        set(&mut fields.outputs, &self.outputs);
        set(&mut fields.pixel_dtype, &self.pixel_dtype);
        let num_prompts = fields.num_prompts(&request.tensors);
        self.sampling.apply(fields, num_prompts);
        Ok(request)
    }
}
