//! The value of one step at each point of a tile.

use crate::{
    backend::cpu::{element::Lane, lines::Lines},
    dtype::DType,
    ir::graph::scalar::Scalar,
};

/// Lanes of any one [`Lane`] type.
#[derive(Clone, Default)]
pub(crate) struct Register {
    lines: Lines,
    /// How many lanes are valid.
    len: usize,
    /// Whether all points of the tile have the value of the first lane, which alone need be valid.
    pub uniform: bool,
}

impl Register {
    pub fn lanes<L: Lane>(&self) -> &[L] {
        self.lines.values(self.len)
    }

    pub fn lanes_mut<L: Lane>(&mut self) -> &mut [L] {
        self.lines.values_mut(self.len)
    }

    /// The value of all points, if they have one.
    pub fn single<L: Lane>(&self) -> Option<L> {
        self.uniform.then(|| self.lanes()[0])
    }

    /// Makes room for a value of `len` lanes. One lane stands for any number.
    pub fn resize(&mut self, len: usize) -> &mut Self {
        self.lines.reserve::<u64>(len);
        (self.len, self.uniform) = (len, len == 1);
        self
    }

    /// Makes a uniform value valid in `len` lanes.
    pub fn expand(&mut self, dtype: DType, len: usize) {
        if self.uniform && self.len < len {
            let first = self.lanes::<i64>()[0];
            if dtype.widened() == DType::F32 {
                self.resize(len).lanes_mut().fill(bytemuck::cast::<i64, [f32; 2]>(first)[0]);
            } else {
                self.resize(len).lanes_mut().fill(first);
            }
            self.uniform = true;
        }
    }

    pub fn copy(&mut self, dtype: DType, from: &Register) {
        let len = if from.uniform { 1 } else { from.len };
        let bytes = len * if dtype.widened() == DType::F32 { 4 } else { 8 };
        self.resize(len).lines.values_mut::<u8>(bytes).copy_from_slice(from.lines.values(bytes));
    }

    pub fn set(&mut self, dtype: DType, scalar: Scalar) {
        self.resize(1);
        match (dtype.widened(), scalar) {
            (DType::F32, _) => self.lanes_mut()[0] = scalar.to_f64() as f32,
            (DType::F64, _) => self.lanes_mut()[0] = scalar.to_f64(),
            (_, Scalar::Int(value)) => self.lanes_mut()[0] = value,
            (_, Scalar::Float(_)) => self.lanes_mut()[0] = scalar.to_f64() as i64,
        }
    }

    /// Repeats each of the `rows` lanes of `from` in a row of `columns` lanes.
    pub fn spread<L: Lane>(&mut self, from: &Register, rows: usize, columns: usize) {
        let (rows, columns) = if from.uniform { (1, 1) } else { (rows, columns) };
        let out = self.resize(rows * columns).lanes_mut::<L>();
        if columns == 1 {
            return out.copy_from_slice(&from.lanes()[..rows]);
        }
        for (row, &value) in out.chunks_exact_mut(columns).zip(from.lanes()) {
            row.fill(value);
        }
    }
}
