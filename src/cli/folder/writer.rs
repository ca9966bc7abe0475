//! Saving finished samples, which come in the folder's order.

use std::collections::HashSet;

use super::layout::SampleFiles;
use super::metadata::Metadata;
use super::requests::{Job, Requests};
use crate::error::Result;
use crate::progress::{Progress, Report, Unit};
use crate::request::{Pixels, Trajectory};

const MAX_WARNINGS: usize = 32;

pub struct Writer<'a, 'b> {
    metadata: &'b mut Metadata<'a>,
    files: Option<&'a SampleFiles>,
    requests: &'a Requests,
    done: usize,
    /// Every request has much the same ones, so each is logged once.
    warnings: HashSet<String>,
}

impl<'a, 'b> Writer<'a, 'b> {
    pub fn new(
        metadata: &'b mut Metadata<'a>,
        files: Option<&'a SampleFiles>,
        requests: &'a Requests,
        done: usize,
    ) -> Self {
        Self { metadata, files, requests, done, warnings: HashSet::new() }
    }

    pub fn write(&mut self, job: &Job, trajectory: &Trajectory) -> Result<()> {
        let header = &trajectory.header;
        for warning in &header.warnings {
            if self.warnings.len() < MAX_WARNINGS && self.warnings.insert(warning.clone()) {
                tracing::warn!("{warning}");
            }
        }
        if let Some(files) = self.files {
            let (pixels, seeds) = (Pixels::of(trajectory)?, header.request.sample_seeds());
            for (index, (&sample, &seed)) in job.samples.iter().zip(seeds).enumerate() {
                files.write(self.requests.id(sample), &job.row, &pixels, index, seed)?;
                self.metadata.record_until(sample + 1)?;
            }
        }
        for completion in header.completions.iter().flatten() {
            self.metadata.record_next(Some(completion))?;
        }
        self.done += job.samples.len();
        Ok(())
    }

    pub fn report(&self, report: Report) {
        let (done, total) = (self.done as u64, self.requests.num_samples as u64);
        report(Progress { task: "generating", done, total, unit: Unit::Samples });
    }
}
