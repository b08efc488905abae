//! The bytes of a stored matrix, as numbers.

use half::{bf16, f16};
use shardstep::{Checkpoint, DType};

use crate::Result;

/// One of the matrices of a stored tensor.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub bytes: &'a [u8],
    /// `None` for bytes that are no type of ours.
    pub dtype: Option<DType>,
    /// How many elements apart its rows and its columns lie.
    pub strides: [usize; 2],
}

/// The tensor `name`, which must have one of these `types`.
pub(super) struct Wanted<'a> {
    pub checkpoint: &'a Checkpoint,
    pub name: String,
    pub types: &'static [&'static str],
}

pub(super) const FLOATS: &[&str] = &["BF16", "F16", "F32", "F64"];

impl<'a> Wanted<'a> {
    pub fn shape(&self) -> Option<&'a [usize]> {
        self.checkpoint.shape(&self.name)
    }

    /// Its matrices, if it has this `shape`. Each has so many `columns`, and there is one unless they are `stacked`.
    pub fn tables(&self, stacked: Option<usize>, shape: &[usize], columns: usize) -> Result<Vec<Table<'a>>> {
        let (name, needed) = (&self.name, Vec::from_iter(stacked.into_iter().chain(shape.iter().copied())));
        let (found, (kind, bytes)) = self
            .shape()
            .zip(self.checkpoint.bytes(name))
            .ok_or_else(|| format!("there is no tensor `{name}`"))?;
        if found != needed {
            return Err(format!("`{name}` has shape {found:?}, but {needed:?} is needed").into());
        }
        if !self.types.contains(&kind.as_str()) {
            return Err(format!(
                "`{name}` has type {}, but {} is needed",
                kind.to_lowercase(),
                self.types.join(" or ").to_lowercase()
            )
            .into());
        }
        let (dtype, each) = (self.checkpoint.dtype(name), bytes.len() / stacked.unwrap_or(1));
        Ok(bytes
            .chunks_exact(each.max(1))
            .map(|bytes| Table { bytes, dtype, strides: [columns, 1] })
            .collect())
    }
}

impl Table<'_> {
    pub fn transposed(self) -> Self {
        Table { strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn width(&self) -> usize {
        self.dtype.map_or(1, DType::bytes)
    }

    /// The bytes from an element on.
    pub fn from(&self, row: usize, column: usize) -> &[u8] {
        &self.bytes[(row * self.strides[0] + column * self.strides[1]) * self.width()..]
    }

    pub fn bits(&self, row: usize, column: usize) -> u64 {
        self.from(row, column)[..self.width()].iter().rfold(0, |bits, &byte| (bits << 8) | u64::from(byte))
    }

    /// A plain byte stands for a power of two, as the scales of MXFP4 do.
    pub fn float(&self, row: usize, column: usize) -> f32 {
        let bits = self.bits(row, column);
        match self.dtype {
            Some(DType::F16) => f16::from_bits(bits as u16).into(),
            Some(DType::BF16) => bf16::from_bits(bits as u16).into(),
            Some(DType::F64) => f64::from_bits(bits) as f32,
            Some(_) => f32::from_bits(bits as u32),
            None => 2f32.powi(bits as i32 - 127),
        }
    }

    /// Fills `out` with the elements of a row, from `column` on.
    pub fn copy(&self, row: usize, column: usize, out: &mut [u8]) {
        if self.strides[1] == 1 {
            return out.copy_from_slice(&self.from(row, column)[..out.len()]);
        }
        for (out, column) in out.chunks_exact_mut(self.width()).zip(column..) {
            out.copy_from_slice(&self.from(row, column)[..out.len()]);
        }
    }
}
