//! Element types, and reductions over them on the host.

use bytemuck::Pod;
use half::{bf16, f16};

/// The type of the elements that a collective moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names are Rust's")]
pub enum Element {
    U8,
    I32,
    I64,
    F16,
    BF16,
    F32,
    F64,
}

impl Element {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Element::U8 => 1,
            Element::F16 | Element::BF16 => 2,
            Element::I32 | Element::F32 => 4,
            Element::I64 | Element::F64 => 8,
        }
    }
}

/// How the members' elements are combined. Every member gets the same bits, on every run.
///
/// Except under NCCL, which has its own rules, members are combined in order, half floats accumulate
/// in `f32`, and a NaN wins a maximum or minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduce {
    /// The sum. Integers wrap.
    Sum,
    /// The maximum.
    Max,
    /// The minimum.
    Min,
}

/// Combines `parts`, which are each as long as `output`. No buffer needs to be aligned.
pub(crate) fn reduce(op: Reduce, element: Element, parts: &[&[u8]], output: &mut [u8]) {
    match element {
        Element::U8 => reduce_as::<u8>(op, parts, output),
        Element::I32 => reduce_as::<i32>(op, parts, output),
        Element::I64 => reduce_as::<i64>(op, parts, output),
        Element::F16 => reduce_as::<f16>(op, parts, output),
        Element::BF16 => reduce_as::<bf16>(op, parts, output),
        Element::F32 => reduce_as::<f32>(op, parts, output),
        Element::F64 => reduce_as::<f64>(op, parts, output),
    }
}

/// An element, and the type that it accumulates in.
trait Number: Pod {
    type Wide: Copy + Default + PartialOrd;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
    fn add(a: Self::Wide, b: Self::Wide) -> Self::Wide;
}

macro_rules! number {
    ($narrow:ty, $wide:ty, $from_wide:expr, $add:expr) => {
        impl Number for $narrow {
            type Wide = $wide;
            fn widen(self) -> $wide {
                self.into()
            }
            fn narrow(wide: $wide) -> Self {
                $from_wide(wide)
            }
            fn add(a: $wide, b: $wide) -> $wide {
                $add(a, b)
            }
        }
    };
}

number!(u8, u8, u8::from, u8::wrapping_add);
number!(i32, i32, i32::from, i32::wrapping_add);
number!(i64, i64, i64::from, i64::wrapping_add);
number!(f16, f32, f16::from_f32, std::ops::Add::add);
number!(bf16, f32, bf16::from_f32, std::ops::Add::add);
number!(f32, f32, f32::from, std::ops::Add::add);
number!(f64, f64, f64::from, std::ops::Add::add);

fn reduce_as<T: Number>(op: Reduce, parts: &[&[u8]], output: &mut [u8]) {
    let is_nan = |x: T::Wide| x.partial_cmp(&x).is_none();
    match op {
        Reduce::Sum => fold::<T>(parts, output, T::add),
        Reduce::Max => fold::<T>(parts, output, |a, b| if b > a || is_nan(b) { b } else { a }),
        Reduce::Min => fold::<T>(parts, output, |a, b| if b < a || is_nan(b) { b } else { a }),
    }
}

fn fold<T: Number>(parts: &[&[u8]], output: &mut [u8], combine: impl Fn(T::Wide, T::Wide) -> T::Wide) {
    const TILE: usize = 512;
    let size = size_of::<T>();
    let mut totals = [T::Wide::default(); TILE];
    for (tile, output) in output.chunks_mut(TILE * size).enumerate() {
        for (member, part) in parts.iter().enumerate() {
            let elements = part[tile * TILE * size..].chunks_exact(size);
            for (total, bytes) in totals.iter_mut().zip(elements) {
                let value = bytemuck::pod_read_unaligned::<T>(bytes).widen();
                *total = if member == 0 { value } else { combine(*total, value) };
            }
        }
        for (bytes, &total) in output.chunks_exact_mut(size).zip(&totals) {
            bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(total)));
        }
    }
}
