//! Element-wise operations that no GEMM has fused in, and copies of views.

use candle_core::{DType, Result, Storage, bail};
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::buffer::Output;
use super::simd::{load, store, vectors};
use super::{Isa, math};
use crate::operand::Floats;
use crate::{Activation, Residual, Tensor};

/// Values in a task: less than this is not worth waking a thread for.
const TASK_VALUES: usize = 1 << 14;

/// A tensor like `x`, whose rows `fill` is given a few at a time with the first one's index.
pub(super) fn by_rows(x: &Tensor, fill: impl Fn(usize, &mut [f32]) + Sync) -> Result<Tensor> {
    by_rows_of(x.dims(), fill)
}

pub(super) fn by_rows_of(
    shape: &[usize],
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<Tensor> {
    let width = shape.last().map_or(1, |&width| width.max(1));
    let mut output = vec![0.0; shape.iter().product()];
    let task_rows = TASK_VALUES.div_ceil(width);
    let tasks = output.par_chunks_mut(task_rows * width).enumerate();
    tasks.for_each(|(task, rows)| fill(task * task_rows, rows));
    Tensor::from_vec(output, shape)
}

pub(crate) fn activate(
    isa: Isa,
    x: &Tensor,
    activation: Activation,
    gate: Option<&Tensor>,
) -> Result<Tensor> {
    let width = x.dims2()?.1;
    let input = Floats::of(x)?;
    let gate = gate.map(Floats::of).transpose()?;
    by_rows(x, |first, rows| {
        vectorized!(isa, simd => for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            let x = input.row(row);
            let gate = gate.as_ref().map(|gate| gate.row(row));
            for i in vectors(width) {
                let mut value = math::activate(load(simd, x, i), activation);
                if let Some(gate) = gate {
                    value *= load(simd, gate, i);
                }
                store(value, y, i);
            }
        })
    })
}

pub(crate) fn add_residual(x: &Tensor, residual: Residual) -> Result<Tensor> {
    let width = x.dims2()?.1;
    let input = Floats::of(x)?;
    let values = Floats::of(residual.values)?;
    let gate = residual.gate.as_ref().map(|gate| gate.borrow()).transpose()?;
    by_rows(x, |first, rows| {
        for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            y.copy_from_slice(input.row(row));
            if let Some(gate) = &gate {
                y.iter_mut().zip(gate.row(row)).for_each(|(y, gate)| *y *= gate);
            }
            y.iter_mut().zip(values.row(row)).for_each(|(y, value)| *y += value);
        }
    })
}

pub(crate) fn rope_neox(x: &Tensor, cos_sin: &Tensor) -> Result<Tensor> {
    let ((_, width), (_, head_dim)) = (x.dims2()?, cos_sin.dims2()?);
    let input = Floats::of(x)?;
    let cos_sin = Floats::dense(cos_sin)?;
    by_rows(x, |first, rows| {
        for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            y.copy_from_slice(input.row(row));
            for (reals, imaginaries) in
                y.chunks_mut(head_dim).map(|head| head.split_at_mut(head_dim / 2))
            {
                let pairs = reals.iter_mut().zip(imaginaries);
                for ((x, y), [cosine, sine]) in pairs.zip(cos_sin.row(row).as_chunks().0) {
                    (*x, *y) = (*x * cosine - *y * sine, *x * sine + *y * cosine);
                }
            }
        }
    })
}

/// Matrices side by side, or with `axis` 0 one above the other. candle's own has one thread.
pub(crate) fn concat(parts: &[&Tensor], axis: usize) -> Result<Tensor> {
    let mut shape = [parts[0].dim(0)?, parts[0].dim(1)?];
    let mut starts = Vec::new();
    shape[axis] = 0;
    for part in parts {
        starts.push(shape[axis]);
        shape[axis] += part.dim(axis)?;
    }
    let is_large = shape[0] * shape[1] > parts.len() * TASK_VALUES;
    if parts.len() == 1 || !is_large || parts.iter().any(|part| part.dtype() != DType::F32) {
        return Tensor::cat(parts, axis)?.contiguous();
    }
    let output = Output::new(shape[0] * shape[1]);
    for (part, start) in parts.iter().zip(starts) {
        let first = start * [shape[1], 1][axis];
        let rows = part.dim(0)?;
        let part = contiguous(part)?;
        let part = Floats::of(&part)?;
        (0..rows).into_par_iter().with_min_len(TASK_VALUES.div_ceil(shape[1])).for_each(|row| {
            // SAFETY: each part has rows or columns of its own.
            unsafe { output.write(first + row * shape[1], part.row(row)) }
        });
    }
    // SAFETY: the parts agree on the other axis, so they covered it all.
    Tensor::from_vec(unsafe { output.into_values() }, &shape)
}

/// Any view as contiguous f32.
pub(crate) fn floats(x: &Tensor) -> Result<Tensor> {
    if x.dtype() != DType::F16 {
        return contiguous(&x.to_dtype(DType::F32)?);
    }
    // candle widens these one at a time, and asks for the CPU's features each time.
    let mut floats = vec![0.0; x.elem_count()];
    x.flatten_all()?.to_vec1::<f16>()?.convert_to_f32_slice(&mut floats);
    Tensor::from_vec(floats, x.shape())
}

/// A contiguous copy of any view of f32 values. candle's own has one thread.
pub(crate) fn contiguous(x: &Tensor) -> Result<Tensor> {
    if x.is_contiguous() {
        return Ok(x.clone());
    }
    let (storage, layout) = x.host()?.storage_and_layout();
    let Storage::Cpu(cpu) = &*storage else { bail!("a CPU kernel was given a GPU tensor") };
    let values = &cpu.as_slice::<f32>()?[layout.start_offset()..];
    let mut axes = layout.dims().iter().copied().zip(layout.stride().iter().copied()).rev();
    let (width, step) = axes.next().unwrap_or((1, 1));
    by_rows(x, |first, rows| {
        for (row, y) in (first..).zip(rows.chunks_mut(width)) {
            let (_, start) = axes.clone().fold((row, 0), |(rest, start), (size, stride)| {
                (rest / size, start + rest % size * stride)
            });
            match step {
                1 => y.copy_from_slice(&values[start..][..width]),
                _ => y.iter_mut().enumerate().for_each(|(i, y)| *y = values[start + i * step]),
            }
        }
    })
}
