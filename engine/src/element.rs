//! The Rust types of elements.

use crate::dtype::{DType, for_each_dtype};

/// A Rust type that an array's elements can have: `bool`, `i32`, `i64`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: sealed::Bytes + Copy + 'static {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Bytes: Sized {
        fn as_bytes(values: &[Self]) -> &[u8];
        fn from_bytes(bytes: &[u8]) -> Vec<Self>;
    }
}

macro_rules! element {
    ($dtype:ident, $ty:ty) => {
        impl Element for $ty {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Bytes for $ty {
            fn as_bytes(values: &[Self]) -> &[u8] {
                bytemuck::cast_slice(values)
            }

            fn from_bytes(bytes: &[u8]) -> Vec<Self> {
                bytes.chunks_exact(size_of::<Self>()).map(element!(read $dtype)).collect()
            }
        }
    };
    (read Bool) => {
        |byte| byte[0] != 0
    };
    (read $number:ident) => {
        bytemuck::pod_read_unaligned
    };
}

for_each_dtype!(element);
