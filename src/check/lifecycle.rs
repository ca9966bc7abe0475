//! The checks of weight updates, adapters and sleep. They leave the engine as they found it.

use candle_core::DType;
use rollflow_kernels::Tensor;
use serde_json::json;

use super::distance::Distance;
use super::promises::same_tensors;
use super::{OnRow, Row, Verdict};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::{Change, Edit, Engine};
use crate::error::{Computed, Result, failed};
use crate::rollout::request::Lora;
use crate::rollout::{Array, Arrays, Message, Request, Trajectory, values};

const DENOISER: &str = "transformer";
const ADAPTER: &str = "rollflow check";

pub struct Lifecycle<'a> {
    pub subject: &'a str,
    pub engine: &'a mut Engine,
    /// One step of the base model.
    pub step: Request,
    pub limit: Distance,
}

/// The denoiser's linear layer with the fewest outputs.
struct Layer {
    name: String,
    weight: Tensor,
}

pub fn run(lifecycle: &mut Lifecycle, checkpoint: &Checkpoint, on_row: OnRow) {
    let start = lifecycle
        .engine
        .rollout(&lifecycle.step)
        .and_then(|before| Ok((before, lifecycle.layer()?)));
    let (before, layer) = match start {
        Ok(start) => start,
        Err(error) => {
            return on_row(Row::stopped(lifecycle.subject, "every check of the lifecycle", &error));
        }
    };
    type Check<'a> = &'a dyn Fn(&mut Lifecycle, &'static str) -> Result<Row>;
    let checks: [(&str, Check); 4] = [
        ("an unchanged sync", &|lifecycle, check| {
            lifecycle.unchanged(check, checkpoint, &layer, &before)
        }),
        ("a mutated sync, and back", &|lifecycle, check| lifecycle.mutated(check, &layer, &before)),
        ("an adapter's scale, against merged weights", &|lifecycle, check| {
            lifecycle.scale(check, &layer)
        }),
        ("sleep and wake, with an adapter", &|lifecycle, check| lifecycle.sleep(check, &layer)),
    ];
    for (check, run_check) in checks {
        Row::report(on_row, lifecycle.subject, check, run_check(lifecycle, check));
    }
}

fn message(tensors: &[(String, &Tensor)]) -> Result<Tensors<'static>> {
    let array =
        |(name, x): &(String, &Tensor)| Ok((name.clone(), Array::from_f32(x.dims(), &values(x)?)?));
    let tensors = tensors.iter().map(array).collect::<Result<Arrays>>()?;
    let mut bytes = Vec::new();
    Message::write(&json!({}), &tensors, &mut bytes).map_err(|error| failed!("{error}"))?;
    Ok(Tensors::message(bytes.into())?.0)
}

impl Lifecycle<'_> {
    fn layer(&self) -> Result<Layer> {
        let catalog = &self.engine.stager.catalog;
        let linears = catalog
            .of(catalog.component(DENOISER)?)
            .filter(|(_, entry)| entry.is_linear() && entry.form.shape.len() == 2);
        let (index, entry) = linears
            .min_by_key(|(_, entry)| entry.form.shape[0])
            .ok_or_else(|| failed!("the denoiser has no linear layer"))?;
        let weight = self.engine.published(index)?.to_dtype(DType::F32).computed()?;
        Ok(Layer { name: format!("{DENOISER}.{}", entry.module()), weight })
    }

    fn sync(&mut self, layer: &Layer, factor: f64) -> Result<Trajectory> {
        let weight = layer.weight.map_host(|weight| weight * factor).computed()?;
        let staged = self
            .engine
            .stager
            .catalog
            .stage(&message(&[(format!("{}.weight", layer.name), &weight)])?, None)?;
        self.engine.change(Change::Weights(staged, None))?;
        self.engine.rollout(&self.step)
    }

    /// A model with random weights has no files, so one layer stands for it.
    fn unchanged(
        &mut self,
        check: &'static str,
        checkpoint: &Checkpoint,
        layer: &Layer,
        before: &Trajectory,
    ) -> Result<Row> {
        if checkpoint.random_files().is_none() {
            let staged = self
                .engine
                .stager
                .catalog
                .stage_checkpoint(checkpoint, Some(&[DENOISER.to_owned()]))?;
            self.engine.change(Change::Weights(staged, None))?;
        }
        Ok(Row::exact(self.subject, check, same_tensors(&self.sync(layer, 1.0)?, before)))
    }

    fn mutated(&mut self, check: &'static str, layer: &Layer, before: &Trajectory) -> Result<Row> {
        let mutated = self.sync(layer, -1.0);
        let restored = self.sync(layer, 1.0)?;
        Ok(match same_tensors(&mutated?, before) {
            true => {
                Row::new(self.subject, check, Verdict::Miss, Some("nothing changed".to_owned()))
            }
            false => Row::exact(self.subject, check, same_tensors(&restored, before)),
        })
    }

    /// Runs `work` with a request for an adapter that doubles the layer, if its alpha is honoured.
    fn adapted<T>(
        &mut self,
        layer: &Layer,
        work: impl FnOnce(&mut Engine, &Request) -> Result<T>,
    ) -> Result<T> {
        let rank = layer.weight.dims()[0];
        let half = Tensor::from_vec(
            (0..rank * rank)
                .map(|index| if index % (rank + 1) == 0 { 0.5f32 } else { 0.0 })
                .collect(),
            (rank, rank),
        )
        .computed()?;
        let key = |half| format!("{}.lora_{half}.weight", layer.name);
        let tensors = message(&[(key('A'), &layer.weight), (key('B'), &half)])?;
        let binder = self.engine.stager.binder.unrestricted();
        let add = vec![binder.load_tensors(
            ADAPTER,
            &tensors,
            &json!({"r": rank, "lora_alpha": 2 * rank}),
        )?];
        self.engine.change(Change::Adapters(Edit { add, ..Edit::default() }, None))?;
        let mut request = self.step.clone();
        request.fields.lora = Some(vec![Lora { name: ADAPTER.to_owned(), scale: 1.0 }]);
        let outcome = work(self.engine, &request);
        self.engine.unload_adapter(ADAPTER).and(outcome)
    }

    fn scale(&mut self, check: &'static str, layer: &Layer) -> Result<Row> {
        let adapted = self.adapted(layer, |engine, request| engine.rollout(request))?;
        let merged = self.sync(layer, 2.0);
        self.sync(layer, 1.0)?;
        Ok(Row::exact(self.subject, check, true)
            .near(Distance::between_steps(&adapted, &merged?), self.limit))
    }

    fn sleep(&mut self, check: &'static str, layer: &Layer) -> Result<Row> {
        let holds = self.adapted(layer, |engine, request| {
            let mut request = request.clone();
            request.fields.outputs = None;
            let before = engine.rollout(&request)?;
            engine.sleep()?;
            let is_refused = engine.rollout(&request).is_err();
            engine.wake()?;
            Ok(is_refused && same_tensors(&engine.rollout(&request)?, &before))
        })?;
        Ok(Row::exact(self.subject, check, holds))
    }
}
