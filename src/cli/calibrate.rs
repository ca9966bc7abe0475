//! `rollflow calibrate`.

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use super::flags::SamplingFlags;
use super::options::ModelFlags;
use super::terminal::{self, Bars};
use super::{plan, prompts};
use crate::engine::GOOD_PSNR;
use crate::error::{Result, require};
use crate::files::Outputs;
use crate::pipelines::fingerprint;
use crate::rollout::Request;
use crate::rollout::request::Fields;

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
    /// Prompts as lines of text, JSON Lines, or CSV with a `prompt` column
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// The format of --prompts, for a pipe [default: by its extension, or txt]
    #[arg(long, value_name = "FORMAT", requires = "prompts")]
    prompts_format: Option<prompts::Format>,
    /// The file to write, for --teacache-calibration; a model's folder finds its own teacache.json
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The thresholds to measure; each costs a run of all the prompts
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
        let inputs = self
            .sampling
            .image
            .iter()
            .map(|path| Some(path.as_path()))
            .chain([self.prompts.as_deref()]);
        Outputs::check_distinct(&[&self.output], &inputs.collect::<Vec<_>>())?;
        require!(
            self.thresholds.iter().all(|own| *own > 0.0 && own.is_finite()),
            "--thresholds must be above 0"
        );
        let mut request = self.request()?;
        options.ignores_calibration = true;
        let bars = Bars::default();
        let report = bars.reporter();
        let blueprint =
            plan(&options, &mut request, self.sampling.pictures()?, &report, |model, _| {
                model.pipeline().map(drop)
            })?;
        let fingerprint = fingerprint(&blueprint.plan);
        let (calibration, trials) =
            blueprint.load()?.calibrate(&request, &fingerprint, &self.thresholds, &report)?;
        bars.clear();

        let mut outputs = Outputs::default();
        outputs.add(&self.output, |file| writeln!(file, "{:#}", json!(calibration)))?;
        outputs.commit()?;
        if self.json {
            return terminal::print(&format!(
                "{:#}",
                json!({"calibration": calibration, "trials": trials})
            ));
        }
        let rows = trials.iter().map(|own| {
            format!(
                "{:>9}  {:>7.2}×  {:>6.1} dB  {:>7.1} dB\n",
                own.threshold, own.speed_up, own.mean_psnr, own.worst_psnr
            )
        });
        let advice = match calibration.threshold {
            0.0 => format!(
                "no threshold both skips a step and keeps every sample above {GOOD_PSNR} dB"
            ),
            best => format!("{best} is the quickest that keeps every sample above {GOOD_PSNR} dB"),
        };
        terminal::print(&format!(
            "threshold  speed-up  mean PSNR  worst PSNR\n{}{advice}",
            rows.collect::<String>()
        ))
    }

    fn request(&self) -> Result<Request> {
        let (prompts, negative_prompts) = match &self.prompts {
            Some(path) => {
                let file = prompts::read(path, self.prompts_format)?;
                (file.prompts, file.negatives)
            }
            None if self.prompt.is_empty() => (PROMPTS.map(str::to_owned).to_vec(), None),
            None => (self.prompt.clone(), None),
        };
        let (groups, prompts) = (prompts.len(), Some(prompts));
        let mut fields = Fields { prompts, negative_prompts, seed: Some(0), ..Fields::default() };
        self.sampling.apply(&mut fields, groups);
        require!(fields.teacache.is_none(), "calibrate takes --thresholds, not --teacache");
        Ok(Request { fields, ..Request::default() })
    }
}
