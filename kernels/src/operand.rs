//! Borrowing tensors as slices, with the shape checks that the fast kernels rely on.

use std::ops::Range;

use candle_core::{Result, Storage, StorageRef, bail};

use crate::{HostTensor, Tensor};

/// A matrix that supplies one row to each row of an operation's output.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub(crate) table: &'a Tensor,
    pub(crate) index: Option<&'a [u32]>,
}

impl<'a> Rows<'a> {
    /// Output row `r` uses row `r` of `table`.
    pub fn each(table: &'a Tensor) -> Self {
        Self { table, index: None }
    }

    /// Output row `r` uses row `index[r]`, so what many tokens share is never broadcast.
    pub fn indexed(table: &'a Tensor, index: &'a [u32]) -> Self {
        Self { table, index: Some(index) }
    }

    /// The part of its table that serves these rows and columns of the output, and the index to read
    /// it [`through`](Self::through).
    pub fn narrow(self, rows: &Range<usize>, columns: &Range<usize>) -> Result<(Tensor, Self)> {
        let table = self.table.narrow(1, columns.start, columns.len())?;
        Ok(match self.index {
            Some(index) => (table, Self { index: index.get(rows.clone()).or(Some(&[])), ..self }),
            None => (table.narrow(0, rows.start, rows.len())?, self),
        })
    }

    pub fn through(self, table: &'a Tensor) -> Self {
        Self { table, ..self }
    }

    pub(crate) fn check(&self, rows: usize, width: usize) -> Result<()> {
        let (height, found) = self.table.dims2()?;
        let covers = self.index.map_or(height == rows, |index| {
            index.len() == rows && index.iter().all(|&row| (row as usize) < height)
        });
        if found != width || !covers {
            bail!("a {height}×{found} operand does not cover a {rows}×{width} output");
        }
        Ok(())
    }

    pub(crate) fn gather(&self) -> Result<HostTensor> {
        let table = self.table.host()?.contiguous()?;
        match self.index {
            Some(index) => table.index_select(&HostTensor::new(index, table.device())?, 0),
            None => Ok(table),
        }
    }

    pub(crate) fn borrow(&self) -> Result<Floats<'a>> {
        Ok(Floats { index: self.index, ..Floats::of(self.table)? })
    }
}

/// A read lock on an f32 CPU tensor that is contiguous, or a matrix with gaps between its rows.
pub(crate) struct Floats<'a> {
    storage: StorageRef<'a>,
    range: Range<usize>,
    width: usize,
    stride: usize,
    index: Option<&'a [u32]>,
}

impl<'a> Floats<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.host()?.storage_and_layout();
        let Storage::Cpu(cpu) = &*storage else { bail!("a CPU kernel was given a GPU tensor") };
        cpu.as_slice::<f32>()?;
        let width = layout.dims().last().copied().unwrap_or(1);
        let (stride, length) = match (layout.dims(), layout.stride()) {
            _ if layout.is_contiguous() => (width, tensor.elem_count()),
            (&[rows @ (1..), _], &[stride, 1]) => (stride, (rows - 1) * stride + width),
            _ => bail!("a kernel needs contiguous rows, not strides {:?}", layout.stride()),
        };
        let range = layout.start_offset()..layout.start_offset() + length;
        Ok(Self { storage, range, width, stride, index: None })
    }

    /// Borrows a tensor that the caller will walk as one slice.
    pub fn dense(tensor: &'a Tensor) -> Result<Self> {
        if !tensor.is_contiguous() {
            bail!("a kernel needs a contiguous tensor, not strides {:?}", tensor.stride());
        }
        Self::of(tensor)
    }

    pub fn values(&self) -> &[f32] {
        match &*self.storage {
            Storage::Cpu(candle_core::CpuStorage::F32(values)) => &values[self.range.clone()],
            _ => unreachable!("the device and type were checked when borrowing"),
        }
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        let row = self.index.map_or(row, |index| index[row] as usize);
        &self.values()[row * self.stride..][..self.width]
    }
}

pub(crate) fn check_vector(vector: Option<&Tensor>, length: usize) -> Result<()> {
    match vector {
        Some(vector) if vector.dims() != [length] => {
            bail!("expected {length} values, got shape {:?}", vector.dims())
        }
        _ => Ok(()),
    }
}
