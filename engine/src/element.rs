//! The Rust types of elements.

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};

use crate::dtype::DType;

/// A Rust type that an array's elements can have: `bool`, `i32`, `i64`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: sealed::ElementBytes + Copy + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait ElementBytes: Sized {
        fn as_bytes(values: &[Self]) -> &[u8];
        fn from_bytes(bytes: &[u8]) -> Vec<Self>;
    }
}

macro_rules! elements {
    ($($ty:ty: $dtype:ident, $read:expr;)*) => {$(
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::ElementBytes for $ty {
            fn as_bytes(values: &[Self]) -> &[u8] {
                bytemuck::cast_slice(values)
            }

            fn from_bytes(bytes: &[u8]) -> Vec<Self> {
                bytes.chunks_exact(size_of::<Self>()).map($read).collect()
            }
        }
    )*};
}

elements! {
    bool: Bool, |byte| byte[0] != 0;
    i32: I32, pod_read_unaligned;
    i64: I64, pod_read_unaligned;
    f16: F16, pod_read_unaligned;
    bf16: BF16, pod_read_unaligned;
    f32: F32, pod_read_unaligned;
    f64: F64, pod_read_unaligned;
}
