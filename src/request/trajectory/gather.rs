//! Slicing and joining trajectories. Both gather rows from their sources into a new one.

use std::collections::HashSet;

use serde_json::Value;

use super::file::Trajectory;
use super::validate::Axis;
use crate::error::{Result, invalid, require};
use crate::request::array::{Array, Arrays};
use crate::request::fields::RequestFields;
use crate::request::header::Header;

/// A row of one of the sources.
#[derive(Clone, Copy)]
struct Row<'a> {
    source: &'a Trajectory,
    part: usize,
    index: usize,
}

impl Row<'_> {
    fn prompt(self) -> Self {
        Self { index: self.index / self.source.header.request.group_size(), ..self }
    }
}

impl Trajectory {
    /// The given rows, in the given order. A row may not be named twice.
    pub fn select(&self, rows: &[usize]) -> Result<Self> {
        require!(!rows.is_empty(), "a selection needs at least one row");
        let mut seen = HashSet::new();
        let count = self.rows();
        for &row in rows {
            require!(row < count, "row {row} is not among the trajectory's {count} rows");
            require!(seen.insert(row), "row {row} is selected twice");
        }
        let rows: Vec<Row> =
            rows.iter().map(|&index| Row { source: self, part: 0, index }).collect();
        gather(self.header.clone(), &rows)
    }

    /// All rows of all parts, which must have the same tensors, settings, schedule, model name
    /// and weight version.
    pub fn concat(parts: &[Self]) -> Result<Self> {
        let (first, rest) =
            parts.split_first().ok_or_else(|| invalid!("there are no trajectories to join"))?;
        let mut header = first.header.clone();
        for (index, part) in (1..).zip(rest) {
            check_alike(first, part)
                .map_err(|error| error.within(format!("trajectories 0 and {index}")))?;
            header.denoiser_evaluations =
                header.denoiser_evaluations.saturating_add(part.header.denoiser_evaluations);
            header.warnings.extend_from_slice(&part.header.warnings);
            for (stage, seconds) in &part.header.timings {
                *header.timings.entry(stage.clone()).or_default() += seconds;
            }
        }
        let rows = parts.iter().enumerate();
        let rows = rows.flat_map(|(part, source)| {
            (0..source.rows()).map(move |index| Row { source, part, index })
        });
        gather(header, &rows.collect::<Vec<_>>())
    }
}

fn check_alike(first: &Trajectory, other: &Trajectory) -> Result<()> {
    let [ours, theirs] = [first, other].map(|part| common_settings(&part.header));
    for name in ours.keys().chain(theirs.keys()) {
        require!(ours.get(name) == theirs.get(name), "they differ in `{name}`");
    }
    for name in first.tensors.keys().chain(other.tensors.keys()) {
        let (Some(ours), Some(theirs)) = (first.tensor(name), other.tensor(name)) else {
            return Err(invalid!("only one of them has tensor {name}"));
        };
        let same_type = ours.element_type() == theirs.element_type();
        let alike = match Axis::of(name) {
            Some(Axis::Shared) => ours == theirs,
            Some(Axis::Windows) if ours.shape().len() == 1 => ours == theirs,
            _ => same_type && ours.shape()[1..] == theirs.shape()[1..],
        };
        require!(alike, "they differ in tensor {name} ({ours:?} and {theirs:?})");
    }
    Ok(())
}

/// What all rows of a trajectory have in common. Of a per-row list, that is whether it is there.
fn common_settings(header: &Header) -> serde_json::Map<String, Value> {
    let request = RequestFields {
        id: None,
        priority: None,
        samples_per_prompt: None,
        seed: None,
        seeds: None,
        shared_noise: None,
        initial_seeds: None,
        ..header.request.with_empty_lists()
    };
    let rest = serde_json::json!({"text_encoders": header.text_encoders, "given": header.given, "teacache_calibration": header.teacache_calibration});
    let parts = [serde_json::json!(request), serde_json::json!(header.provenance), rest];
    parts.iter().filter_map(Value::as_object).flat_map(Clone::clone).collect()
}

fn gather(mut header: Header, rows: &[Row]) -> Result<Trajectory> {
    // Groups must be equal in size, so they are cut to the largest size that divides every run
    // of one prompt's samples. A prompt is then listed once for each of its groups.
    let runs = rows.chunk_by(|a, b| (a.part, a.prompt().index) == (b.part, b.prompt().index));
    let group = runs.map(<[Row]>::len).fold(0, greatest_common_divisor);
    let prompts: Vec<Row> = rows.iter().step_by(group).map(|row| row.prompt()).collect();

    let any =
        |has: fn(&RequestFields) -> bool| rows.iter().any(|row| has(&row.source.header.request));
    let seeds = list(rows, |request| request.seeds.as_ref());
    // A row without an initial seed of its own starts from its seed, so that can stand in.
    let initial_seeds =
        list(rows, |request| request.initial_seeds.as_ref().or(request.seeds.as_ref()));
    let all_share_noise = !any(|request| request.shared_noise != Some(true));
    header.request = RequestFields {
        samples_per_prompt: Some(group),
        prompts: list(&prompts, |request| request.prompts.as_ref()),
        negative_prompts: list(&prompts, |request| request.negative_prompts.as_ref()),
        seed: header.request.seed.filter(|_| seeds == header.request.seeds),
        seeds,
        shared_noise: header.request.shared_noise.and(Some(all_share_noise)),
        input_ids: list(&prompts, |request| request.input_ids.as_ref()),
        messages: list(&prompts, |request| request.messages.as_ref()),
        initial_seeds: initial_seeds.filter(|_| any(|request| request.initial_seeds.is_some())),
        step_seeds: list(rows, |request| request.step_seeds.as_ref()),
        ..header.request
    };
    header.request.set_per_prompt_windows(list(&prompts, RequestFields::per_prompt_windows));

    let completion = |row: &Row| Some(row.source.header.completions.as_ref()?[row.index].clone());
    header.completions = rows.iter().map(completion).collect();

    let mut tensors = Arrays::new();
    for (name, array) in &rows[0].source.tensors {
        let gathered = match Axis::of(name) {
            Some(Axis::Samples) => stack(name, array, rows)?,
            Some(Axis::Prompts) => stack(name, array, &prompts)?,
            Some(Axis::Windows) if array.shape().len() > 1 => stack(name, array, &prompts)?,
            _ => array.clone(),
        };
        tensors.insert(name.clone(), gathered);
    }
    Trajectory::assemble(header, tensors)
}

fn list<T: Clone>(rows: &[Row], field: fn(&RequestFields) -> Option<&Vec<T>>) -> Option<Vec<T>> {
    rows.iter().map(|row| Some(field(&row.source.header.request)?[row.index].clone())).collect()
}

fn stack(name: &str, like: &Array, rows: &[Row]) -> Result<Array> {
    let slices = rows.iter().map(|row| Ok(row.source.required(name)?.at(&[row.index]).bytes));
    let bytes = slices.collect::<Result<Vec<_>>>()?.concat();
    Array::new(like.element_type(), &[&[rows.len()], &like.shape()[1..]].concat(), bytes)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
