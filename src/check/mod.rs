//! What `rollflow check` runs: the kernels, and the guarantees of `docs/design.md`, on this device.

mod bench;
mod distance;
mod language;
mod layouts;
mod lifecycle;
mod promises;

use rollflow_kernels::Kernels;
use rollflow_kernels::check::{CASES, Finding, REAL_SIZE_CASES};
use serde::Serialize;

use crate::checkpoint::{Checkpoint, DEMO};
use crate::engine::Blueprint;
use crate::error::{Computed, Error, ErrorKind, Result};
use crate::options::{Device, EngineOptions};
use crate::progress::Report;
pub use bench::{Timing, time_kernels, time_model};
use distance::Distance;

/// Between them they have every layer of every family, at sizes that fit no tile and at sizes
/// that fit them.
const RANDOM_MODELS: [(&str, &str); 8] = [
    ("random ragged", include_str!("../../assets/random/ragged.json")),
    ("random wide", include_str!("../../assets/random/wide.json")),
    ("random FLUX.1", include_str!("../../assets/random/flux.json")),
    ("random Klein", include_str!("../../assets/random/klein.json")),
    ("random Qwen", include_str!("../../assets/random/qwen-image.json")),
    ("random A14B", include_str!("../../assets/random/wan-a14b.json")),
    ("random TI2V", include_str!("../../assets/random/wan-5b.json")),
    ("random MoE", include_str!("../../assets/random/qwen3-moe.json")),
];

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Pass,
    Miss,
    /// There was not enough memory.
    Skipped,
}

#[derive(Serialize)]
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
    fn new(subject: &str, check: &'static str, verdict: Verdict, note: Option<String>) -> Self {
        Self {
            subject: subject.to_owned(),
            check,
            verdict,
            error: None,
            limit: None,
            worst_error: None,
            worst_limit: None,
            note,
        }
    }

    fn exact(subject: &str, check: &'static str, same_bits: bool) -> Self {
        match same_bits {
            true => Self::new(subject, check, Verdict::Pass, None),
            false => Self::new(subject, check, Verdict::Miss, Some("the bits differ".to_owned())),
        }
    }

    /// A check that an error cut short.
    pub fn stopped(subject: &str, check: &'static str, error: &Error) -> Self {
        let verdict =
            if error.kind() == ErrorKind::TooLarge { Verdict::Skipped } else { Verdict::Miss };
        // Advice on sizing a request is of no use to whoever did not write it.
        let message = error.to_string();
        Self::new(subject, check, verdict, message.split("; ask for").next().map(str::to_owned))
    }

    /// Reports a check's row, or the error that cut it short.
    fn report(on_row: OnRow, subject: &str, check: &'static str, row: Result<Self>) {
        on_row(row.unwrap_or_else(|error| Self::stopped(subject, check, &error)));
    }

    fn within(self, error: f64, limit: f64) -> Self {
        let verdict = if error <= limit { self.verdict } else { Verdict::Miss };
        Self { verdict, error: Some(error), limit: Some(limit), ..self }
    }

    fn near(self, distance: Distance, limit: Distance) -> Self {
        Self {
            verdict: if distance.is_within(limit) { self.verdict } else { Verdict::Miss },
            error: Some(distance.rms),
            limit: Some(limit.rms),
            worst_error: Some(distance.worst),
            worst_limit: Some(limit.worst),
            ..self
        }
    }
}

/// Called with each result as soon as it is known, since a faulty GPU may hang on the next.
pub type OnRow<'a> = &'a mut (dyn FnMut(Row) + Send);

fn kernel_row(subject: &str, check: &'static str, finding: candle_core::Result<Finding>) -> Row {
    match finding.computed() {
        Ok(finding) => {
            Row::exact(subject, check, finding.same_bits).within(finding.error, finding.tolerance)
        }
        Err(error) => Row::stopped(subject, check, &error),
    }
}

pub fn kernels(kernels: &Kernels, on_row: OnRow) {
    CASES.iter().for_each(|case| on_row(kernel_row("kernels", case.name, case.hold(kernels))));
}

/// `shrink` divides the numbers of tokens and pixels.
pub fn kernels_at_real_sizes(kernels: &Kernels, shrink: usize, on_row: OnRow) {
    for case in REAL_SIZE_CASES {
        on_row(kernel_row("real sizes", case.name, case.hold_at_real_size(kernels, shrink)));
    }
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
        promises::run(name, &|| built_in(name, report), options, true, on_row)?;
    }
    layouts::run(options, report, on_row)
}

/// Fails at once if the model that `options` names could not be checked on any device.
pub fn find_model(options: &EngineOptions, report: Report) -> Result<()> {
    let options = EngineOptions { device: Device::Cpu, ..options.clone() };
    let model = Blueprint::open(&options, options.selection(true, true), report)?.model;
    let Ok(pipeline) = model.pipeline() else { return Ok(()) };
    pipeline.text_encoders().and(pipeline.vae().map(drop))
}

/// Checks the model that `options` names.
pub fn model(options: &EngineOptions, report: Report, on_row: OnRow) -> Result<()> {
    let open = || Checkpoint::open(&options.model, options.revision.as_deref(), report);
    promises::run(&options.model, &open, options, false, on_row)
}
