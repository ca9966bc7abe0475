//! A row's request: its prompt, seeds and input images, with the flags' settings.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::FolderRun;
use super::layout::SampleId;
use super::spool::Spool;
use crate::cli::flags::read_input_files;
use crate::cli::prompts::{Row, column, find};
use crate::cli::use_chat_defaults;
use crate::error::{Error, Result, invalid, listed, require};
use crate::memory::Limits;
use crate::pipelines::Model;
use crate::request::{self, InputFiles, Keep, Params, RawRequest, RequestFields, attach_images};
use crate::samplers::noise::{SEED_LIMIT, row_seed};

const IMAGE_NAMES: [&str; 2] = ["image", "images"];
const MASK_NAMES: [&str; 1] = ["mask"];
const SEED_NAMES: [&str; 1] = ["seed"];

/// Columns that look as if they would change a row's request.
const UNUSED_NAMES: [&str; 8] =
    ["width", "height", "size", "frames", "steps", "cfg_scale", "guidance_scale", "strength"];

/// pandas stores integers as floats if any is missing, which is exact below this.
const EXACT_FLOATS: f64 = (1u64 << 53) as f64;

/// Some of one prompt's samples, by their numbers among all of the folder's.
pub struct Job {
    pub row: Row,
    pub samples: Vec<usize>,
}

pub struct Requests {
    model: Model,
    /// What the flags set.
    fields: RequestFields,
    shared_files: InputFiles,
    prompts: PathBuf,
    has_negatives: bool,
    /// The first sample's.
    pub seed: u64,
    pub group_size: usize,
    pub num_samples: usize,
}

impl Requests {
    /// `default_seed` applies without `--seed`.
    pub fn new(run: &FolderRun, spool: &Spool, model: Model, default_seed: u64) -> Result<Self> {
        let FolderRun { sampling, prompts, .. } = *run;
        let mut fields = RequestFields::default();
        sampling.apply(&mut fields, 1);
        let file = prompts.display();
        let has = |names: &[&str]| find(spool.columns.names(), names).is_some();
        let has_seed = |row: Result<Row>| row.is_ok_and(|row| cell(&row, &SEED_NAMES).is_some());
        for (flag, what, is_in_conflict) in [
            ("negative", "negative prompts", sampling.negative.is_some() && spool.has_negatives),
            ("image", "images", !sampling.image.is_empty() && has(&IMAGE_NAMES)),
            ("mask", "masks", sampling.mask.is_some() && has(&MASK_NAMES)),
            ("seed", "a seed in each row", fields.seed.is_some() && spool.rows().all(has_seed)),
        ] {
            require!(!is_in_conflict, "{file} has {what}, so --{flag} cannot apply");
        }
        let unused = Vec::from_iter(UNUSED_NAMES.into_iter().filter(|name| has(&[name])));
        if !unused.is_empty() {
            let unused = listed(&unused);
            tracing::warn!(
                "{file}: the columns [{unused}] are only copied; flags set these for all rows"
            );
        }
        let seed = fields.seed.take().unwrap_or(default_seed);
        require!(seed < SEED_LIMIT, "seeds must be below 2^63, unlike {seed}");
        let group_size = fields.group_size();
        require!(group_size > 0, "-n must be at least 1");
        let num_samples = spool.num_rows.checked_mul(group_size).filter(|&count| count < 1 << 32);
        Ok(Self {
            num_samples: num_samples
                .ok_or_else(|| invalid!("a folder has fewer than 2^32 samples"))?,
            shared_files: sampling.images()?,
            prompts: prompts.to_owned(),
            has_negatives: spool.has_negatives,
            model,
            fields,
            seed,
            group_size,
        })
    }

    pub fn id(&self, sample: usize) -> SampleId {
        SampleId { prompt_index: sample / self.group_size, sample_index: sample % self.group_size }
    }

    /// As in one `rollout` of the whole file, or for a row with a seed, as in `generate --seed`.
    pub fn seed_of(&self, row: &Row, sample: usize) -> Result<u64> {
        let Some(value) = cell(row, &SEED_NAMES) else { return Ok(row_seed(self.seed, sample)) };
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let is_whole = |float: &f64| float.fract() == 0.0 && (0.0..EXACT_FLOATS).contains(float);
        let from_float = || text.parse().ok().filter(is_whole).map(|float| float as u64);
        let seed = text.parse().ok().or_else(from_float).filter(|&seed| seed < SEED_LIMIT);
        let seed = seed.ok_or_else(|| {
            invalid!("its seed must be a whole number from 0 and below 2^63, not {text:.40}")
        })?;
        Ok(row_seed(seed, sample % self.group_size))
    }

    pub fn job(&self, row: Row, samples: &[usize]) -> Result<(Job, Params)> {
        let params = self.check(&row, samples)?;
        Ok((Job { row, samples: samples.to_vec() }, params))
    }

    pub fn check(&self, row: &Row, samples: &[usize]) -> Result<Params> {
        let request = self.request(row, samples).map_err(|error| self.in_row(row, error))?;
        request::check(&self.model, Limits::NONE, request).map_err(|error| match error.field() {
            // Other fields come from flags, and no row is at fault.
            Some(field)
                if !["input_ids", "max_new_tokens", "mask"].contains(&field)
                    && !field.starts_with("image") =>
            {
                error
            }
            _ => self.in_row(row, error),
        })
    }

    pub fn in_row(&self, row: &Row, error: Error) -> Error {
        error.within(&row.place).within(self.prompts.display())
    }

    fn request(&self, row: &Row, samples: &[usize]) -> Result<RawRequest> {
        let seeds = samples.iter().map(|&sample| self.seed_of(row, sample));
        let mut request = RawRequest::from(RequestFields {
            prompts: Some(vec![row.prompt.clone()]),
            samples_per_prompt: Some(samples.len()),
            seeds: Some(seeds.collect::<Result<_>>()?),
            ..self.fields.clone()
        });
        if self.has_negatives {
            request.fields.negative_prompts = Some(vec![row.negative.clone().unwrap_or_default()]);
        }
        let files = self.input_files(row)?;
        match &self.model {
            Model::Diffusion(pipeline) => {
                request.fields.keep = Some(Keep::Positions(Vec::new()));
                attach_images(&mut request, pipeline, files)?;
            }
            Model::Language(language) => {
                let has_files = !files.images.is_empty() || files.mask.is_some();
                require!(!has_files, "an image or a mask applies only to a diffusion model");
                use_chat_defaults(&mut request, language)?;
            }
        }
        Ok(request)
    }

    fn input_files(&self, row: &Row) -> Result<InputFiles> {
        let (images, masks) = (self.paths(row, &IMAGE_NAMES)?, self.paths(row, &MASK_NAMES)?);
        require!(masks.len() <= 1, "it has {} masks, and only one can apply", masks.len());
        let mut files = read_input_files(&images, masks.first().map(PathBuf::as_path))?;
        files.images.extend_from_slice(&self.shared_files.images);
        files.mask = files.mask.or_else(|| self.shared_files.mask.clone());
        Ok(files)
    }

    /// A cell's path, or its list of them. They start from the prompt file's folder.
    fn paths(&self, row: &Row, names: &[&str]) -> Result<Vec<PathBuf>> {
        let folder = self.prompts.parent().filter(|folder| *folder != "");
        let path = |value: &Value| {
            let path = value.as_str().map(|path| folder.unwrap_or(Path::new(".")).join(path));
            let name = names[0];
            let advice = "to do without that column, name it in --drop-columns";
            let path = path.ok_or_else(|| invalid!("its {name} is not a file's path; {advice}"))?;
            let is_file = path.is_file();
            require!(
                is_file,
                "its {name}, {:.200}, is not a file; {advice}",
                path.to_string_lossy()
            );
            Ok(path)
        };
        match cell(row, names) {
            Some(Value::Array(values)) => values.iter().map(path).collect(),
            value => value.into_iter().map(path).collect(),
        }
    }
}

/// An empty cell counts as none.
fn cell<'a>(row: &'a Row, names: &[&str]) -> Option<&'a Value> {
    column(&row.columns, names).filter(|value| !value.is_null() && *value != "")
}
