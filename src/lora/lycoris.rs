//! LoKr and LoHa, as LyCORIS, ai-toolkit and PEFT write them. Neither is ever multiplied out.

use std::sync::Arc;

use super::keys::{Factor, Role, Target};
use super::layer::LayerTensors;
use crate::error::{Result, invalid, require};
use crate::weights::{Kronecker, LoraPair, TensorSource};

/// Gives the scale for a rank, or for a layer that has none.
pub type ScaleOf<'s> = &'s dyn Fn(Option<usize>) -> Result<f32>;

/// With all axes after the first flattened.
#[derive(Clone)]
struct Dense {
    values: Arc<[f32]>,
    rows: usize,
    columns: usize,
}

impl Dense {
    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.columns + column]
    }
}

fn read(tensors: &LayerTensors, role: Role) -> Result<Option<Dense>> {
    let Some((key, tensor)) = tensors.get(role) else { return Ok(None) };
    let is_matrix = tensor.shape.len() > 1 && !tensor.shape.contains(&0);
    require!(is_matrix, "{key} has shape {:?}, but must be a matrix", tensor.shape);
    let (rows, columns) = (tensor.shape[0], tensor.shape[1..].iter().product());
    let values = TensorSource::new(key, tensor)?.floats(rows * columns)?.into();
    Ok(Some(Dense { values, rows, columns }))
}

/// The two halves of a product, whose tensors' names end in `{name}_a` and `{name}_b`.
fn halves(tensors: &LayerTensors, name: &str, role: impl Fn(Factor) -> Role) -> Result<[Dense; 2]> {
    let stem = tensors.stem;
    let both = read(tensors, role(Factor::A))?.zip(read(tensors, role(Factor::B))?);
    let (a, b) = both.ok_or_else(|| invalid!("{stem} lacks {name}_a or {name}_b"))?;
    require!(
        a.columns == b.rows,
        "{stem}'s {name}_a has rank {}, but {name}_b has rank {}",
        a.columns,
        b.rows
    );
    Ok([a, b])
}

pub fn lokr<'a>(
    tensors: &LayerTensors<'a>,
    &(layer, rows): &Target<'a>,
    scale_of: ScaleOf,
) -> Result<Kronecker<'a>> {
    let stem = tensors.stem;
    let mut rank = None;
    let mut factor = |index: usize| {
        let name = format!("lokr_w{}", index + 1);
        let role = |factor| Role::LoKr(index, factor);
        if let Some(whole) = read(tensors, role(Factor::Whole))? {
            let is_alone =
                [Factor::A, Factor::B].iter().all(|&half| tensors.get(role(half)).is_none());
            require!(is_alone, "{stem} has {name} both whole and as a product");
            let shape = [whole.rows, whole.columns];
            return Ok((TensorSource::computed(stem, move |at| whole.values[at]), shape));
        }
        let [a, b] = halves(tensors, &name, role)?;
        rank = Some(b.rows);
        let shape = [a.rows, b.columns];
        let product = move |at: usize| {
            (0..b.rows).map(|k| a.at(at / b.columns, k) * b.at(k, at % b.columns)).sum()
        };
        Ok((TensorSource::computed(stem, product), shape))
    };
    let factors = [factor(0)?, factor(1)?];
    let [left, right] = [factors[0].1, factors[1].1];
    let needed = [rows.total, layer.1.spec.inputs()];
    require!(
        [0, 1].map(|axis| left[axis].saturating_mul(right[axis])) == needed,
        "{stem} is the Kronecker product of {left:?} and {right:?}, but its layer needs {needed:?}"
    );
    Ok(Kronecker { layer, scale: scale_of(rank)?, factors, rows })
}

/// `(A₁·B₁) ⊙ (A₂·B₂)` is a LoRA with a column of up and a row of down for each pair of ranks.
pub fn loha<'a>(
    tensors: &LayerTensors<'a>,
    &(layer, rows): &Target<'a>,
    scale_of: ScaleOf,
) -> Result<LoraPair<'a>> {
    let stem = tensors.stem;
    let [first_up, first_down] = halves(tensors, "hada_w1", |factor| Role::LoHa(0, factor))?;
    let [second_up, second_down] = halves(tensors, "hada_w2", |factor| Role::LoHa(1, factor))?;
    let inputs = layer.1.spec.inputs();
    let needed = [rows.total, inputs];
    for shape in [[first_up.rows, first_down.columns], [second_up.rows, second_down.columns]] {
        require!(
            shape == needed,
            "{stem} has a product of shape {shape:?}, but its layer needs {needed:?}"
        );
    }
    let scale = scale_of(Some(first_down.rows))?;
    let (second_rank, rank) = (second_down.rows, first_down.rows * second_down.rows);
    let down = TensorSource::computed(stem, move |at| {
        let (pair, input) = (at / inputs, at % inputs);
        first_down.at(pair / second_rank, input) * second_down.at(pair % second_rank, input)
    });
    let up = TensorSource::computed(stem, move |at| {
        let (row, pair) = ((rows.first + at / rank) % rows.total, at % rank);
        first_up.at(row, pair / second_rank) * second_up.at(row, pair % second_rank)
    });
    Ok(LoraPair { layer, rank, scale, down, up, bias: None })
}
