//! What `rollflow check` runs: the kernels, and the guarantees of `docs/design.md`, on this device.

mod bench;
mod distance;
mod layouts;
mod lifecycle;
mod llm;
mod model;

use rollflow_kernels::Kernels;
use rollflow_kernels::check::{Finding, REAL_SIZE_CASES, cases};
use serde::Serialize;

use crate::checkpoint::{Checkpoint, DEMO};
use crate::engine::Engine;
use crate::error::{Computed, Error, ErrorKind, Result};
use crate::options::{Device, EngineOptions};
use crate::pipelines::Selection;
use crate::progress::Report;
use crate::runner::{Hardware, ModelLoader};
pub use bench::{Timing, time_kernels, time_model};
use distance::Distance;

/// Between them they have every layer of every family, at sizes that fit no tile and at sizes
/// that fit them.
const RANDOM_MODELS: [(&str, &str); 10] = [
    ("random ragged", include_str!("../../assets/random/ragged.json")),
    ("random wide", include_str!("../../assets/random/wide.json")),
    ("random FLUX.1", include_str!("../../assets/random/flux.json")),
    ("random Klein", include_str!("../../assets/random/klein.json")),
    ("random Qwen", include_str!("../../assets/random/qwen-image.json")),
    ("random Qwen 2.1", include_str!("../../assets/random/qwen-image-2.1.json")),
    ("random Z-Image", include_str!("../../assets/random/z-image.json")),
    ("random A14B", include_str!("../../assets/random/wan-a14b.json")),
    ("random TI2V", include_str!("../../assets/random/wan-5b.json")),
    ("random MoE", include_str!("../../assets/random/qwen3-moe.json")),
];

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    #[default]
    Pass,
    Miss,
    /// There was not enough memory.
    Skipped,
}

/// The result of one check.
#[derive(Default, Serialize)]
pub struct Row {
    pub subject: String,
    pub check: &'static str,
    pub verdict: Verdict,
    /// The distance from the reference and its limit, for checks that have one.
    pub error: Option<f64>,
    pub limit: Option<f64>,
    /// The same for the worst element, where `error` is a root mean square.
    pub worst_error: Option<f64>,
    pub worst_limit: Option<f64>,
    /// What went wrong, or why nothing was run.
    pub note: Option<String>,
}

impl Row {
    fn miss(why: &str) -> Self {
        Self { verdict: Verdict::Miss, note: Some(why.to_owned()), ..Self::default() }
    }

    fn exact(same_bits: bool) -> Self {
        if same_bits { Self::default() } else { Self::miss("the bits differ") }
    }

    /// A check that an error cut short.
    pub fn stopped(subject: &str, check: &'static str, error: &Error) -> Self {
        let verdict =
            if error.kind() == ErrorKind::TooLarge { Verdict::Skipped } else { Verdict::Miss };
        // Advice on sizing a request is of no use to whoever did not write it.
        let note = error.to_string().split("; ask for").next().map(str::to_owned);
        Self { subject: subject.to_owned(), check, verdict, note, ..Self::default() }
    }

    fn within(self, error: f64, limit: f64) -> Self {
        let verdict = if error <= limit { self.verdict } else { Verdict::Miss };
        Self { verdict, error: Some(error), limit: Some(limit), ..self }
    }

    fn near(self, distance: Distance, limit: Distance) -> Self {
        let verdict = if distance.is_within(limit) { self.verdict } else { Verdict::Miss };
        let row = self.within(distance.rms, limit.rms);
        Self { verdict, worst_error: Some(distance.worst), worst_limit: Some(limit.worst), ..row }
    }
}

/// Called with each result as soon as it is known, since a faulty GPU may hang on the next.
pub type OnRow<'a> = &'a mut (dyn FnMut(Row) + Send);

/// Reports the checks of one subject. A check's error becomes its row, and ends no other check.
struct Reporter<'a> {
    subject: &'a str,
    on_row: OnRow<'a>,
}

impl Reporter<'_> {
    fn row(&mut self, check: &'static str, row: Result<Row>) {
        (self.on_row)(match row {
            Ok(row) => Row { subject: self.subject.to_owned(), check, ..row },
            Err(error) => Row::stopped(self.subject, check, &error),
        });
    }

    /// Returns the value that later checks need. An error becomes the row of them all.
    fn prerequisite<T>(&mut self, checks: &'static str, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.row(checks, Err(error))).ok()
    }

    fn exact(&mut self, check: &'static str, same_bits: Result<bool>) {
        self.row(check, same_bits.map(Row::exact));
    }

    fn near(&mut self, check: &'static str, distance: Result<Distance>, limit: Distance) {
        self.row(check, distance.map(|distance| Row::default().near(distance, limit)));
    }

    fn kernel(&mut self, check: &'static str, finding: candle_core::Result<Finding>) {
        let row = |found: Finding| Row::exact(found.same_bits).within(found.error, found.tolerance);
        self.row(check, finding.computed().map(row));
    }
}

pub fn kernels(kernels: &Kernels, on_row: OnRow) {
    kernels.prove_afresh();
    let mut reporter = Reporter { subject: "kernels", on_row };
    cases(kernels).for_each(|case| reporter.kernel(case.name, case.check(kernels)));
}

/// `shrink` divides the numbers of tokens and pixels.
pub fn kernels_at_real_sizes(kernels: &Kernels, shrink: usize, on_row: OnRow) {
    kernels.prove_afresh();
    let mut reporter = Reporter { subject: "real sizes", on_row };
    for case in REAL_SIZE_CASES {
        reporter.kernel(case.name, case.check_at_real_size(kernels, shrink));
    }
}

fn start_engine(
    checkpoint: Checkpoint,
    options: &EngineOptions,
    selection: &Selection,
) -> Result<Engine> {
    Engine::start(ModelLoader::new(checkpoint, Hardware::open(options)?, options, selection)?)
}

fn built_in<'a>(name: &str, report: Report<'a>) -> Result<Checkpoint<'a>> {
    match RANDOM_MODELS.iter().find(|(known, _)| *known == name) {
        Some((_, files)) => Checkpoint::random(name, files, report),
        None => Checkpoint::open(name, None, report),
    }
}

/// Checks the demo model and the random ones, on one rank and then on two.
pub fn built_in_models(options: &EngineOptions, report: Report, on_row: OnRow) -> Result<()> {
    for name in [DEMO].into_iter().chain(RANDOM_MODELS.map(|(name, _)| name)) {
        let reporter = &mut Reporter { subject: name, on_row };
        model::run(&|| built_in(name, report), options, true, reporter)?;
    }
    layouts::run(options, report, on_row)
}

/// Fails at once if the model that `options` names could not be checked on any device.
pub fn find_model(options: &EngineOptions, report: Report) -> Result<()> {
    let options = EngineOptions { device: Device::Cpu, ..options.clone() };
    let model = ModelLoader::open(&options, options.selection(true, true), report)?.model;
    let Ok(pipeline) = model.pipeline() else { return Ok(()) };
    pipeline.text_encoders().and(pipeline.vae().map(drop))
}

/// Checks the model that `options` names.
pub fn model(options: &EngineOptions, report: Report, on_row: OnRow) -> Result<()> {
    let open = || {
        let mut checkpoint = Checkpoint::open(&options.model, options.revision.as_deref(), report)?;
        checkpoint.replace_components(&options.component_paths()?).map(|()| checkpoint)
    };
    model::run(&open, options, false, &mut Reporter { subject: &options.model, on_row })
}
