//! Engines, weights and adapters for the tests.

use candle_core::DType;
use serde_json::json;

use crate::checkpoint::Tensors;
use crate::engine::{Activation, AdapterEdit, Change, Engine};
use crate::options::{Device, EngineOptions};
use crate::request::{Array, Arrays, Lora, Message, values};
use crate::runner::WeightUpdater;
use crate::weights::{Adapter, StagedWeights};

pub fn engine() -> Engine {
    Engine::load(&EngineOptions { device: Device::Cpu, ..<_>::default() }).unwrap()
}

pub fn message(tensors: &Arrays) -> Tensors<'static> {
    let mut bytes = Vec::new();
    Message::write(&json!({}), tensors, &mut bytes).unwrap();
    Tensors::message(bytes.into()).unwrap().0
}

/// These weights of the demo model, times `factor`.
pub fn scaled(names: &[&str], factor: f64) -> StagedWeights {
    static ORIGINAL: std::sync::LazyLock<Engine> = std::sync::LazyLock::new(engine);
    let array = |name: &&str| {
        let weight = ORIGINAL.parameter(ORIGINAL.updater.catalog.index_of(name).unwrap()).unwrap();
        let weight = weight.map_host(|weight| weight.to_dtype(DType::F32)? * factor).unwrap();
        (name.to_string(), Array::from_f32(weight.dims(), &values(&weight).unwrap()).unwrap())
    };
    ORIGINAL.updater.catalog.stage(&message(&names.iter().map(array).collect()), None).unwrap()
}

fn waves(shape: &[usize], phase: usize) -> Array {
    let values =
        (phase..).map(|index| 0.1 * (1.7 * index as f32).sin()).take(shape.iter().product());
    Array::from_f32(shape, &values.collect::<Vec<_>>()).unwrap()
}

/// On every linear layer of every component.
pub fn adapter(updater: &WeightUpdater, name: &str, phase: usize) -> Adapter {
    let pairs = updater.catalog.linears().flat_map(|(_, parameter)| {
        let key = |half| {
            format!("{}.{}.lora_{half}.weight", parameter.component.name, parameter.module())
        };
        let down = [&[2], &parameter.spec.shape[1..]].concat();
        [(key('A'), waves(&down, phase)), (key('B'), waves(&[parameter.spec.shape[0], 2], phase))]
    });
    let config = json!({"r": 2, "lora_alpha": 1});
    updater.adapter_loader.load_tensors(name, &message(&pairs.collect()), &config).unwrap()
}

pub fn put(adapter: Adapter) -> Change {
    let activation =
        Activation::Only(vec![Lora { name: adapter.metadata.name.clone(), scale: 1.0 }]);
    Change::Adapters(AdapterEdit { add: vec![adapter], remove: None, activation }, None)
}
