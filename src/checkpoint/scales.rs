//! Joining FP8 and int8 weights with their scales, in ComfyUI's two layouts and in Qwen3's.
//!
//! Files mix scaled, plain and 16-bit layers, so each layer is judged alone. A scale that is ignored
//! gives a white image, so each one either finds its weight or fails the load.

use rollflow_kernels::{ByteType, Scaled};
use safetensors::Dtype;
use serde_json::Value;

use super::{Keys, MAX_FEATURES, NamedTensors, Stored, Tensors};
use crate::error::{Result, from_json, invalid, require};
use crate::files;

const BLOCK_SCALE: &str = ".weight_scale_inv";
const SCALES: [&str; 3] = [".weight_scale", ".scale_weight", BLOCK_SCALE];
const LAYER_SETTINGS: &str = ".comfy_quant";

/// These concern FP8 activations, which we never round to, or only mark the file as scaled.
const UNUSED: [&str; 4] =
    ["scale_input", "input_scale", "full_precision_matrix_mult", "scaled_fp8"];

/// A part of a tensor's name, and the format that has such tensors. The first match counts.
const OTHER_FORMATS: [(&str, &str); 9] = [
    (".weight_scale_2", "nvfp4"),
    (".wscales", "Nunchaku"),
    (".g_idx", "GPTQ"),
    (".qweight", "AWQ or GPTQ"),
    (".absmax", "bitsandbytes"),
    (".quant_state", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".weight_packed", "compressed-tensors"),
    (".weight_zero_point", "compressed-tensors"),
];

const SUPPORTED: &str = "rollflow reads FP8, int8_tensorwise and GGUF";

/// A weight's scales, and how they divide it.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    dtype: Dtype,
    shape: &'a [usize],
    start: u64,
    within: &'a Tensors<'a>,
    /// Rows run along the weight's last axis.
    pub rows_per_scale: usize,
    pub group_size: Option<usize>,
    pub rotation: Option<usize>,
}

impl<'a> Scales<'a> {
    pub fn tensor(self) -> Stored<'a> {
        Stored::plain(self.dtype, self.shape, self.start, self.within)
    }
}

pub fn byte_type(dtype: Dtype) -> Option<ByteType> {
    match dtype {
        Dtype::I8 => Some(ByteType::Int8),
        Dtype::F8_E4M3 => Some(ByteType::Fp8E4M3),
        Dtype::F8_E5M2 => Some(ByteType::Fp8E5M2),
        _ => None,
    }
}

/// The rows and columns that share a scale, if `config.json` has a `quantization_config`.
pub fn block_size(config: &Keys) -> Result<Option<[usize; 2]>> {
    let Some(settings) = config.get("quantization_config").filter(|settings| !settings.is_null())
    else {
        return Ok(None);
    };
    let method = &settings["quant_method"];
    require!(
        method == "fp8",
        "quantization_config has the quant_method {:.80}, which is not supported; {SUPPORTED}",
        method.to_string()
    );
    let size: Option<[usize; 2]> = from_json(settings["weight_block_size"].clone())
        .map_err(|error| error.within("quantization_config.weight_block_size"))?;
    let size = size.unwrap_or(DEFAULT_BLOCK);
    let is_supported =
        size.iter().all(|side| (1..=MAX_FEATURES).contains(side)) && size[1].is_multiple_of(8);
    require!(is_supported, "quantization_config.weight_block_size needs a multiple of 8 columns");
    Ok(Some(size))
}

const DEFAULT_BLOCK: [usize; 2] = [128, 128];

#[derive(Default)]
pub struct Context<'a> {
    /// What the tensors' names have lost.
    pub prefix: &'a str,
    /// `_quantization_metadata`, which has settings for each layer.
    pub metadata: Value,
    /// Given if every FP8 weight must have scales.
    pub block_size: Option<[usize; 2]>,
}

/// Returns the weights alone.
pub fn attach<'a>(mut tensors: NamedTensors<'a>, context: &Context) -> Result<NamedTensors<'a>> {
    for (mark, format) in OTHER_FORMATS {
        if let Some(name) = tensors.keys().find(|name| name.contains(mark)) {
            return Err(invalid!(
                "tensor {name} belongs to {format}, which is not supported; {SUPPORTED}"
            ));
        }
    }
    tensors.retain(|name, _| !UNUSED.contains(&name.rsplit('.').next().unwrap_or(name)));
    let layers = tensors.keys().filter_map(|name| name.strip_suffix(".weight").map(str::to_owned));
    for layer in Vec::from_iter(layers) {
        let settings = match tensors.remove(&format!("{layer}{LAYER_SETTINGS}")) {
            Some(tensor) => read_json(tensor)
                .map_err(|error| error.within(format!("tensor {layer}{LAYER_SETTINGS}")))?,
            None => {
                let listed = &context.metadata["layers"];
                listed.get(&layer).unwrap_or(&listed[format!("{}{layer}", context.prefix)]).clone()
            }
        };
        let scale =
            SCALES.iter().find_map(|ending| tensors.remove_entry(&format!("{layer}{ending}")));
        let name = format!("{layer}.weight");
        let scales = scales_of(&name, tensors[&name], scale, &settings, context)?;
        tensors.entry(name).and_modify(|weight| weight.scales = scales);
    }
    let is_scale = |name: &&String| {
        SCALES.iter().chain([&LAYER_SETTINGS]).any(|ending| name.ends_with(ending))
    };
    match tensors.keys().find(is_scale) {
        Some(name) => Err(invalid!(
            "tensor {name} is a scale that nothing uses: its layer has no weight, or another scale"
        )),
        None => Ok(tensors),
    }
}

fn read_json(tensor: Stored) -> Result<Value> {
    const MAX_BYTES: usize = 1 << 16;
    let (Dtype::U8, None, &[length @ ..=MAX_BYTES]) = (tensor.dtype, tensor.blocks, tensor.shape)
    else {
        return Err(invalid!("it must be a short JSON text, as U8"));
    };
    let mut bytes = vec![0; length];
    tensor.read(0, &mut bytes)?;
    files::parse_json(files::decode_text(&bytes)?.as_str())
}

fn scales_of<'a>(
    name: &str,
    weight: Stored,
    scale: Option<(String, Stored<'a>)>,
    settings: &Value,
    context: &Context,
) -> Result<Option<Scales<'a>>> {
    let format = settings["format"].as_str().or(settings.as_str());
    let byte = byte_type(weight.dtype);
    if let Some(format) = format {
        let named = match format {
            "float8_e4m3fn" => ByteType::Fp8E4M3,
            "float8_e5m2" => ByteType::Fp8E5M2,
            "int8_tensorwise" => ByteType::Int8,
            _ => {
                return Err(invalid!(
                    "tensor {name} is in {format:?}, which is not supported; {SUPPORTED}"
                ));
            }
        };
        require!(
            byte == Some(named),
            "tensor {name} is {}, but its format is {format}",
            weight.dtype
        );
    }
    let Some((scale_name, scale)) = scale else {
        let needs_scale =
            format.is_some() || context.block_size.is_some() || byte == Some(ByteType::Int8);
        require!(
            byte.is_none() || !needs_scale,
            "tensor {name} is {}, and its scale is missing",
            weight.dtype
        );
        return Ok(None);
    };
    let is_exponent = matches!(scale.dtype, Dtype::U8 | Dtype::F8_E8M0) && scale.blocks.is_none();
    require!(
        !is_exponent,
        "tensor {scale_name} belongs to mxfp8, which is not supported; {SUPPORTED}"
    );
    if byte.is_none() {
        require!(
            weight.dtype != Dtype::U8,
            "tensor {name} has 4- or 6-bit weights, which are not supported; {SUPPORTED}"
        );
        require!(
            is_one(scale)?,
            "tensor {scale_name} is a scale that nothing uses: {name} is {}, not FP8 or int8",
            weight.dtype
        );
        return Ok(None);
    }

    let (&inputs, outer) = weight.shape.split_last().unwrap_or((&1, &[]));
    let rows: usize = outer.iter().product();
    let count: usize = scale.shape.iter().product();
    let [block_rows, block_columns] = context.block_size.unwrap_or(DEFAULT_BLOCK);
    let blocks = [rows.div_ceil(block_rows), inputs.div_ceil(block_columns)];
    let (rows_per_scale, group_size) = match () {
        () if scale_name.ends_with(BLOCK_SCALE) && scale.shape == blocks => {
            (block_rows, Some(block_columns))
        }
        () if count == 1 && (scale.shape.len() < 2 || !scale_name.ends_with(BLOCK_SCALE)) => {
            (usize::MAX, None)
        }
        () if count > 0 && outer.first() == Some(&count) && scale.shape.first() == Some(&count) => {
            (rows / count, None)
        }
        () => {
            return Err(invalid!(
                "tensor {scale_name} has shape {:?}, which fits no layout of scales for a weight of shape {:?}",
                scale.shape,
                weight.shape
            ));
        }
    };
    let rotation =
        rotation(settings, inputs).map_err(|error| error.within(format!("tensor {name}")))?;
    let can_rotate = byte == Some(ByteType::Int8) && group_size.is_none();
    require!(
        rotation.is_none() || can_rotate,
        "tensor {name} has convrot, which only int8_tensorwise takes"
    );
    let Stored { dtype, shape, start, within, .. } = scale;
    Ok(Some(Scales { dtype, shape, start, within, rows_per_scale, group_size, rotation }))
}

/// Some converters give every layer a scale, and the ones that they left alone a scale of 1.
fn is_one(scale: Stored) -> Result<bool> {
    let mut bytes = [0; 4];
    let is_scalar = scale.dtype == Dtype::F32 && scale.shape.iter().all(|&axis| axis == 1);
    Ok(is_scalar && scale.read(0, &mut bytes).map(|()| f32::from_le_bytes(bytes))? == 1.0)
}

fn rotation(settings: &Value, inputs: usize) -> Result<Option<usize>> {
    let setting = |key| settings.get(key).unwrap_or(&settings["params"][key]);
    if from_json::<Option<bool>>(setting("convrot").clone())
        .map_err(|error| error.within("convrot"))?
        != Some(true)
    {
        return Ok(None);
    }
    let given = setting("convrot_groupsize");
    let size = if given.is_null() { 256 } else { given.as_u64().unwrap_or(0) as usize };
    let is_supported =
        [4, 16, 64, Scaled::MAX_ROTATION].contains(&size) && inputs.is_multiple_of(size);
    require!(
        is_supported,
        "convrot_groupsize is {size}; it must be 4, 16, 64 or 256, and divide the {inputs} inputs"
    );
    Ok(Some(size))
}
