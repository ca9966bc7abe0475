//! Checking every row's request before the weights load, and what that shows of the whole run.

use serde_json::json;
use sha2::{Digest, Sha256};

use super::FolderRun;
use super::layout::SampleFiles;
use super::requests::Requests;
use super::spool::Spool;
use crate::engine::samples_per_batch;
use crate::error::{Result, failed};
use crate::progress::{Progress, Report, Unit};
use crate::request::{Params, RequestFields};
use crate::runner::ModelLoader;

pub struct Survey {
    /// The first row's first sample.
    pub first: Params,
    /// Absent for a language model, whose completions go in `metadata.jsonl`.
    pub files: Option<SampleFiles>,
    /// For the row that takes the most memory.
    pub batch_size: usize,
    /// Of the longest prompt with its completion.
    pub max_tokens: usize,
    /// Of all rows' fields. A default can depend on the row, as the size does on its image.
    pub requests_sha256: String,
    pub input_images_sha256: Option<String>,
}

impl Survey {
    pub fn of(
        run: &FolderRun,
        spool: &Spool,
        requests: &Requests,
        loader: &ModelLoader,
        report: Report,
    ) -> Result<Self> {
        let row =
            spool.rows().next().ok_or_else(|| failed!("the copy of the prompts is empty"))??;
        let first = requests.check(&row, &[0])?;
        let files = SampleFiles::new(run, &loader.model, first.fields(), requests)?;
        let (mut batch_size, mut max_tokens) = (samples_per_batch(loader, &first)?, 0);
        let (mut all_fields, mut images) = (Sha256::new(), None);
        let mut longest_text = 0;
        for (index, row) in spool.rows().enumerate() {
            let row = row?;
            let in_row = |error| requests.in_row(&row, error);
            let params = requests.check(&row, &[index * requests.group_size])?;
            let fields = params.fields();
            files.iter().try_for_each(|files| files.check(fields)).map_err(in_row)?;
            all_fields.update(json!(RequestFields { id: None, ..fields.clone() }).to_string());
            max_tokens =
                max_tokens.max(fields.longest_prompt() + fields.max_new_tokens.unwrap_or(0));
            // Only an image or a longer text can need more memory than the rows before.
            let mut may_be_larger = row.prompt.len() > longest_text;
            longest_text = longest_text.max(row.prompt.len());
            if let Params::Diffusion(params) = &params {
                for (name, image) in &params.tensors {
                    let hasher = images.get_or_insert_with(Sha256::new);
                    hasher.update(format!("{index} {name} {:?}", image.shape()));
                    hasher.update(image.bytes());
                    may_be_larger = true;
                }
            }
            if may_be_larger {
                batch_size = batch_size.min(samples_per_batch(loader, &params).map_err(in_row)?);
            }
            let (done, total) = (index as u64 + 1, spool.num_rows as u64);
            report(Progress { task: "checking the prompts", done, total, unit: Unit::Items });
        }
        let digest = |hasher: Sha256| format!("{:x}", hasher.finalize());
        Ok(Self {
            first,
            files,
            batch_size,
            max_tokens,
            requests_sha256: digest(all_fields),
            input_images_sha256: images.map(digest),
        })
    }
}
