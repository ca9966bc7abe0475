//! `rollflow calibrate`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::SamplingFlags;
use super::options::ModelFlags;
use super::prompts::{self, PromptFile};
use super::terminal::{self, Bars};
use super::{open_model, start_engine};
use crate::engine::{CALIBRATION_SAMPLES, GOOD_MEAN_PSNR, GOOD_PSNR, calibrate, take_settings};
use crate::error::{Result, require};
use crate::files::Outputs;
use crate::memory::Limits;
use crate::pipelines::fingerprint;
use crate::request::{self, RawRequest, RequestFields};

const PROMPTS: [&str; 4] = [
    "a red fox crossing a snowy field at dawn",
    "a portrait of an old fisherman in a yellow coat",
    "a small blue boat on a grey lake, seen from above",
    "a large green sign above a crowded night market",
];

#[derive(Args)]
pub struct Calibrate {
    /// A prompt; repeat it for more [default: four of our own]
    #[arg(long, value_name = "TEXT")]
    prompt: Vec<String>,
    /// Prompts as lines of text, or as JSON Lines, CSV or Parquet with a `prompt` column
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The format of --prompts, for a pipe [default: by its extension, or txt]
    #[arg(long, value_name = "FORMAT", requires = "prompts")]
    prompts_format: Option<prompts::Format>,
    /// The file to write, for --teacache-calibration; a model's folder finds its own teacache.json
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The thresholds to measure; each costs a run of 24 samples, or of -n for each prompt
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "0.05,0.1,0.2,0.3,0.4,0.6"
    )]
    thresholds: Vec<f64>,
    /// Print the calibration and the measurements as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    model: ModelFlags,
}

impl Calibrate {
    pub fn run(self) -> Result<()> {
        let mut options = self.model.config()?.engine_options()?;
        self.sampling.check_outputs(&[&self.output], &[self.prompts.as_deref()])?;
        let is_valid = |threshold: &f64| *threshold > 0.0 && threshold.is_finite();
        require!(self.thresholds.iter().all(is_valid), "--thresholds must be above 0");
        let mut request = self.request()?;
        options.ignores_calibration = true;
        let bars = Bars::default();
        let report = bars.reporter();
        let loader = open_model(&options, &mut request, self.sampling.images()?, &report)?;
        let pipeline = loader.model.pipeline()?;
        let mut calibration = take_settings(&mut request.fields, &fingerprint(&loader.plan))?;
        if calibration.use_ret_steps {
            pipeline.check_ret_mode()?;
        }
        let params = request::check(&loader.model, Limits::NONE, request.clone())?;
        let engine = start_engine(loader, &params)?;
        let trials = calibrate(&engine, request, &mut calibration, &self.thresholds, &report)?;
        bars.clear();

        let mut outputs = Outputs::default();
        outputs.add(&self.output, |file| writeln!(file, "{:#}", json!(calibration)))?;
        outputs.commit()?;
        if self.json {
            let results = json!({"calibration": calibration, "trials": trials});
            return terminal::print(&format!("{results:#}"));
        }
        let rows = trials.iter().map(|trial| {
            format!(
                "{:>9}  {:>7.2}×  {:>6.1} dB  {:>7.1} dB  {:>4} of {}\n",
                trial.threshold,
                trial.speed_up,
                trial.mean_psnr,
                trial.worst_psnr,
                trial.changed_samples,
                trial.samples
            )
        });
        let allowed = trials.first().map_or(0, |trial| trial.max_changed_samples());
        let advice = match calibration.threshold {
            0.0 => "no threshold both skips a step and".to_owned(),
            best => format!("{best} is the quickest that"),
        };
        let advice = format!(
            "{advice} keeps a mean of {GOOD_MEAN_PSNR} dB, with at most {allowed} of the samples below {GOOD_PSNR} dB"
        );
        let rows: String = rows.collect();
        terminal::print(&format!(
            "threshold  speed-up  mean PSNR  worst PSNR  below {GOOD_PSNR} dB\n{rows}{advice}"
        ))
    }

    fn request(&self) -> Result<RawRequest> {
        let PromptFile { prompts, negatives } = match &self.prompts {
            Some(path) => prompts::read(path, self.prompts_format)?,
            None if self.prompt.is_empty() => {
                PromptFile { prompts: PROMPTS.map(str::to_owned).to_vec(), negatives: None }
            }
            None => PromptFile { prompts: self.prompt.clone(), negatives: None },
        };
        let num_prompts = prompts.len();
        let mut fields = RequestFields {
            prompts: Some(prompts),
            negative_prompts: negatives,
            samples_per_prompt: Some(CALIBRATION_SAMPLES.div_ceil(num_prompts.max(1))),
            seed: Some(0),
            ..RequestFields::default()
        };
        self.sampling.apply(&mut fields, num_prompts);
        require!(fields.teacache.is_none(), "calibrate takes --thresholds, not --teacache");
        Ok(fields.into())
    }
}
