//! Copies, concatenation and embedding lookups. Models use these rather than candle's own, which on
//! a GPU would upload their strides at every call and so could not be part of a graph.

use candle_core::{DType, Result, bail};

use crate::{Kernels, Matrix, Tensor, cuda};

/// `x·scale + shift`, rounded to `rounding` and stored as `output`.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    pub scale: f32,
    pub shift: f32,
    pub rounding: DType,
    pub output: DType,
}

impl Conversion {
    pub fn to(output: DType) -> Self {
        // Adding minus zero changes nothing, not even a zero's sign.
        Self { scale: 1.0, shift: -0.0, rounding: DType::F32, output }
    }
}

fn check_rows(rows: &[u32], height: usize) -> Result<()> {
    match rows.iter().find(|&&row| row as usize >= height) {
        Some(row) => bail!("a table of {height} rows has no row {row}"),
        None => Ok(()),
    }
}

impl Kernels {
    /// A contiguous copy of any view, as activations.
    pub fn activations(&self, x: &Tensor) -> Result<Tensor> {
        self.convert(x, Conversion::to(self.activation_type()))
    }

    /// `x·scale + shift` of any view, as contiguous activations.
    pub fn affine(&self, x: &Tensor, scale: f32, shift: f32) -> Result<Tensor> {
        self.convert(x, Conversion { scale, shift, ..Conversion::to(self.activation_type()) })
    }

    /// A contiguous f32 copy of any view, with only the values that `rounding` can hold.
    pub fn floats(&self, x: &Tensor, rounding: DType) -> Result<Tensor> {
        self.convert(x, Conversion { rounding, ..Conversion::to(DType::F32) })
    }

    fn convert(&self, x: &Tensor, op: Conversion) -> Result<Tensor> {
        match self {
            Self::Cuda(gpu) => cuda::copy::convert(gpu, &gpu.resident(x)?, op),
            _ => {
                let mut x = crate::cpu::elementwise::floats(x)?;
                if (op.scale, op.shift) != (1.0, 0.0) {
                    x = x.map_host(|x| x.affine(op.scale.into(), op.shift.into()))?;
                }
                x.to_dtype(op.rounding)?.to_dtype(op.output)?.contiguous()
            }
        }
    }

    /// Activations that are all zero.
    pub fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        let Self::Cuda(gpu) = self else { return Tensor::zeros(shape, DType::F32) };
        let zeros = gpu.empty(shape, DType::BF16)?;
        gpu.clear(&zeros).map(|()| zeros)
    }

    /// Concatenates matrices along `axis`. The result is contiguous.
    pub fn concat(&self, parts: &[impl AsRef<Tensor>], axis: usize) -> Result<Tensor> {
        let parts: Vec<&Tensor> = parts.iter().map(AsRef::as_ref).collect();
        let fits = |part: &&Tensor| {
            part.rank() == 2 && axis < 2 && part.dims()[1 - axis] == parts[0].dims()[1 - axis]
        };
        if parts.is_empty() || !parts.iter().all(fits) {
            bail!("{} tensors cannot be joined along axis {axis}", parts.len());
        }
        match self {
            Self::Cuda(gpu) => cuda::copy::concat(gpu, &parts, axis),
            Self::Fast(_) => crate::cpu::elementwise::concat(&parts, axis),
            Self::Reference => Tensor::cat(&parts, axis)?.contiguous(),
        }
    }

    /// Rows of `table`, as activations. On a GPU this cannot be part of a graph.
    pub fn gather(&self, table: &Tensor, rows: &[u32]) -> Result<Tensor> {
        check_rows(rows, table.dims2()?.0)?;
        let index = Tensor::vector(rows.iter().copied())?;
        match self {
            Self::Cuda(gpu) if table.is_on_gpu() => {
                cuda::copy::gather(gpu, table, &gpu.upload(&index)?)
            }
            _ => self.upload(&table.map_host(|table| table.index_select(index.host()?, 0))?),
        }
    }

    /// Like `gather`, for an embedding that is quantized, or is also a linear layer's weight.
    pub fn gather_packed(&self, table: &Matrix, rows: &[u32]) -> Result<Tensor> {
        check_rows(rows, table.outputs())?;
        match (self, table.quantization()) {
            (Self::Cuda(_), None) => self.gather(table.plain()?, rows),
            (Self::Cuda(gpu), Some(quantization)) if table.plain()?.is_on_gpu() => {
                let index = gpu.upload(&Tensor::vector(rows.iter().copied())?)?;
                cuda::dequantize::rows(gpu, table, quantization, Some(&index))
            }
            _ => self.activations(&table.gather_rows(rows)?),
        }
    }

    /// `x − other`, for matrices.
    pub fn subtract(&self, x: &Tensor, other: &Tensor) -> Result<Tensor> {
        self.add(x, &self.affine(other, -1.0, -0.0)?)
    }

    /// Each row of `x` times a vector of activations.
    pub fn multiply(&self, x: &Tensor, vector: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        crate::operand::check_vector(Some(vector), width)?;
        let Self::Cuda(gpu) = self else { return x.map_host(|x| x.broadcast_mul(vector.host()?)) };
        let (table, index) = (vector.unsqueeze(0)?, vec![0; rows]);
        let gate = Some(crate::Rows::indexed(&table, &index));
        cuda::elementwise::Elementwise { gate, ..Default::default() }.run(gpu, x)
    }

    /// The sum of two matrices, in the type of the first.
    pub fn add(&self, x: &Tensor, other: &Tensor) -> Result<Tensor> {
        if x.dims2()? != other.dims2()? {
            bail!("{:?} cannot be added to {:?}", other.dims(), x.dims());
        }
        match self {
            Self::Cuda(_) if x.dtype() == DType::F32 => self.mix(&[
                (&self.floats(x, DType::F32)?, 1.0),
                (&self.floats(other, DType::F32)?, 1.0),
            ]),
            Self::Cuda(gpu) => {
                let residual = Some(crate::Rows::each(other));
                cuda::elementwise::Elementwise { residual, ..Default::default() }.run(gpu, x)
            }
            _ => x.map_host(|x| x + other.host()?),
        }
    }
}
