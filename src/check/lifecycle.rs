//! The checks of weight updates, adapters and sleep. They leave the engine as they found it.

use candle_core::DType;
use rollflow_kernels::Tensor;
use serde_json::json;

use super::distance::Distance;
use super::model::{reproduces, same_tensors};
use super::{Reporter, Row};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::engine::{AdapterEdit, Change, Engine};
use crate::error::{Computed, Result, failed};
use crate::request::{Array, Arrays, Lora, Message, RawRequest, Trajectory, values};

const DENOISER: &str = "transformer";
const ADAPTER: &str = "rollflow check";

struct Lifecycle<'a> {
    engine: &'a mut Engine,
    /// A request for one step of the base model, and its result.
    step: RawRequest,
    before: Trajectory,
    /// The name and weight of the denoiser's linear layer with the fewest outputs, a plain one if any.
    layer: String,
    weight: Tensor,
    /// Whether that layer is quantized, in which case a sync would round its weight or refuse it.
    is_quantized: bool,
}

pub fn run(
    engine: &mut Engine,
    step: RawRequest,
    checkpoint: &Checkpoint,
    limit: Distance,
    checks: &mut Reporter,
) {
    let mut lifecycle = match Lifecycle::new(engine, step) {
        Ok(lifecycle) => lifecycle,
        Err(error) => return checks.row("every check of the lifecycle", Err(error)),
    };
    checks.exact("an unchanged sync", lifecycle.unchanged(checkpoint));
    if !lifecycle.is_quantized {
        checks.row("a mutated sync, and back", lifecycle.mutated());
        checks.near("an adapter's scale, against merged weights", lifecycle.scale(), limit);
    }
    checks.exact("sleep and wake, with an adapter", lifecycle.sleep());
}

fn message(tensors: &[(String, &Tensor)]) -> Result<Tensors<'static>> {
    let array =
        |(name, x): &(String, &Tensor)| Ok((name.clone(), Array::from_f32(x.dims(), &values(x)?)?));
    let tensors = tensors.iter().map(array).collect::<Result<Arrays>>()?;
    let mut bytes = Vec::new();
    Message::write(&json!({}), &tensors, &mut bytes).map_err(|error| failed!("{error}"))?;
    Ok(Tensors::message(bytes.into())?.0)
}

impl<'a> Lifecycle<'a> {
    fn new(engine: &'a mut Engine, step: RawRequest) -> Result<Self> {
        let before = engine.rollout(&step)?;
        let catalog = &engine.updater.catalog;
        let params = catalog.params_of(catalog.component(DENOISER)?);
        let linears = params.filter(|(_, entry)| entry.is_linear() && entry.spec.shape.len() == 2);
        let smallest = linears
            .min_by_key(|(_, entry)| (entry.spec.quantization.is_some(), entry.spec.shape[0]));
        let (index, entry) = smallest.ok_or_else(|| failed!("the denoiser has no linear layer"))?;
        let weight = engine.parameter(index)?.to_dtype(DType::F32).computed()?;
        let layer = format!("{DENOISER}.{}", entry.module());
        let is_quantized = entry.spec.quantization.is_some();
        Ok(Self { engine, step, before, layer, weight, is_quantized })
    }

    /// Commits the layer's weight times `factor`, and runs the step.
    fn sync(&mut self, factor: f64) -> Result<Trajectory> {
        let weight = self.weight.map_host(|weight| weight * factor).computed()?;
        let tensors = message(&[(format!("{}.weight", self.layer), &weight)])?;
        let staged = self.engine.updater.catalog.stage(&tensors, None)?;
        self.engine.change(Change::Weights(staged, None))?;
        self.engine.rollout(&self.step)
    }

    /// A model with random weights has no files, so only the one layer is synced.
    fn unchanged(&mut self, checkpoint: &Checkpoint) -> Result<bool> {
        if checkpoint.random_files().is_none() {
            let catalog = &self.engine.updater.catalog;
            let staged = catalog.stage_checkpoint(checkpoint, Some(&[DENOISER.to_owned()]))?;
            self.engine.change(Change::Weights(staged, None))?;
        }
        let after =
            if self.is_quantized { self.engine.rollout(&self.step) } else { self.sync(1.0) };
        Ok(same_tensors(&after?, &self.before))
    }

    fn mutated(&mut self) -> Result<Row> {
        let mutated = self.sync(-1.0);
        let restored = self.sync(1.0)?;
        Ok(match same_tensors(&mutated?, &self.before) {
            true => Row::miss("nothing changed"),
            false => Row::exact(same_tensors(&restored, &self.before)),
        })
    }

    /// Runs `work` with a request for an adapter that doubles the layer, if its alpha is honoured.
    fn adapted<T>(&mut self, work: impl FnOnce(&mut Engine, RawRequest) -> Result<T>) -> Result<T> {
        let rank = self.weight.dims()[0];
        let diagonal = |index| if index % (rank + 1) == 0 { 0.5f32 } else { 0.0 };
        let up = Tensor::from_vec((0..rank * rank).map(diagonal).collect(), (rank, rank));
        let key = |half| format!("{}.lora_{half}.weight", self.layer);
        let tensors = message(&[(key('A'), &self.weight), (key('B'), &up.computed()?)])?;
        let config = json!({"r": rank, "lora_alpha": 2 * rank});
        let loader = self.engine.updater.adapter_loader.unrestricted();
        let add = vec![loader.load_tensors(ADAPTER, &tensors, &config)?];
        self.engine
            .change(Change::Adapters(AdapterEdit { add, ..AdapterEdit::default() }, None))?;
        let mut request = self.step.clone();
        request.fields.lora = Some(vec![Lora { name: ADAPTER.to_owned(), scale: 1.0 }]);
        let outcome = work(self.engine, request);
        self.engine.unload_adapter(ADAPTER).and(outcome)
    }

    fn scale(&mut self) -> Result<Distance> {
        let adapted = self.adapted(|engine, request| engine.rollout(&request))?;
        let merged = self.sync(2.0);
        self.sync(1.0)?;
        Ok(Distance::between_steps(&adapted, &merged?))
    }

    fn sleep(&mut self) -> Result<bool> {
        self.adapted(|engine, mut request| {
            request.fields.outputs = None;
            let before = engine.rollout(&request)?;
            engine.sleep()?;
            let is_refused = engine.rollout(&request).is_err();
            engine.wake()?;
            Ok(is_refused && reproduces(engine, &request, &before)?)
        })
    }
}
