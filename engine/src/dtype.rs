//! Element types. Each is one row of the table at the end of this file.

use std::{fmt, ops::RangeInclusive};

/// What kind of value an element is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NumberKind {
    Bool,
    Signed,
    Float,
}

/// One row of the table, without its Rust types.
struct DTypeRow {
    name: &'static str,
    bytes: usize,
    kind: NumberKind,
    widened: DType,
    stored: safetensors::Dtype,
    sent: shardstep_collectives::Element,
}

impl DType {
    /// The size of one element in bytes.
    pub fn bytes(self) -> usize {
        self.row().bytes
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.row().kind == NumberKind::Float
    }

    /// The type that arithmetic on this one is done in.
    pub(crate) fn widened(self) -> DType {
        self.row().widened
    }

    /// Whether this is a float that is computed in a wider type.
    pub(crate) fn is_half(self) -> bool {
        self != self.widened()
    }

    /// The values of a type that is not a float.
    pub(crate) fn integers(self) -> Option<RangeInclusive<i64>> {
        let unused = 64 - 8 * self.bytes();
        match self.row().kind {
            NumberKind::Bool => Some(0..=1),
            NumberKind::Signed => Some(i64::MIN >> unused..=i64::MAX >> unused),
            NumberKind::Float => None,
        }
    }

    /// What a safetensors file calls it.
    pub(crate) fn stored(self) -> safetensors::Dtype {
        self.row().stored
    }

    /// What the collectives send and reduce it as.
    pub(crate) fn sent(self) -> shardstep_collectives::Element {
        self.row().sent
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row().name)
    }
}

/// Makes the enum, its rows and the macros that range over it. `$d` is a dollar sign, for those inner macros.
macro_rules! dtypes {
    ($d:tt $(
        $(#[$doc:meta])*
        $variant:ident: $name:literal, $rust:ty, $plain:ty, $bytes:literal, $kind:ident, $widened:ident, $stored:ident, $sent:ident;
    )*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            pub(crate) const ALL: &[DType] = &[$(DType::$variant),*];

            #[inline]
            fn row(self) -> DTypeRow {
                match self {
                    $(DType::$variant => DTypeRow {
                        name: $name,
                        bytes: $bytes,
                        kind: NumberKind::$kind,
                        widened: DType::$widened,
                        stored: safetensors::Dtype::$stored,
                        sent: shardstep_collectives::Element::$sent,
                    },)*
                }
            }
        }

        /// `with_dtype!(dtype, T => body)` evaluates `body` with `T` as the Rust type of `dtype`. With `plain T`,
        /// that is a type for which all bits are valid, and so a bool is a `u8`.
        macro_rules! with_dtype {
            ($d dtype:expr, plain $d alias:ident => $d body:expr) => {
                match $d dtype {
                    $($crate::dtype::DType::$variant => { type $d alias = $plain; $d body })*
                }
            };
            ($d dtype:expr, $d alias:ident => $d body:expr) => {
                match $d dtype {
                    $($crate::dtype::DType::$variant => { type $d alias = $rust; $d body })*
                }
            };
        }

        /// Calls the macro `then` with each variant and its Rust type.
        macro_rules! for_each_dtype {
            ($d then:ident) => { $($d then!($variant, $rust);)* };
        }

        pub(crate) use {for_each_dtype, with_dtype};
    };
}

dtypes! { $
    //    name    Rust type   plain type  bytes  kind    widened  stored  sent
    /// True or false, in one byte.
    Bool: "bool", bool,       u8,         1,     Bool,   Bool,    BOOL,   U8;
    /// A 32-bit signed integer.
    I32:  "i32",  i32,        i32,        4,     Signed, I32,     I32,    I32;
    /// A 64-bit signed integer.
    I64:  "i64",  i64,        i64,        8,     Signed, I64,     I64,    I64;
    /// An IEEE half-precision float.
    F16:  "f16",  half::f16,  half::f16,  2,     Float,  F32,     F16,    F16;
    /// A bfloat16.
    BF16: "bf16", half::bf16, half::bf16, 2,     Float,  F32,     BF16,   BF16;
    /// A single-precision float.
    F32:  "f32",  f32,        f32,        4,     Float,  F32,     F32,    F32;
    /// A double-precision float.
    F64:  "f64",  f64,        f64,        8,     Float,  F64,     F64,    F64;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_columns_of_each_row_agree() {
        for &dtype in DType::ALL {
            let sizes = [
                with_dtype!(dtype, T => size_of::<T>()),
                with_dtype!(dtype, plain T => size_of::<T>()),
                dtype.stored().bitsize() / 8,
                dtype.sent().bytes(),
            ];
            assert_eq!(sizes, [dtype.bytes(); 4], "{dtype}");
            assert_eq!(dtype.to_string(), format!("{dtype:?}").to_lowercase());
            assert_eq!(dtype.widened().is_float(), dtype.integers().is_none(), "{dtype}");
        }
        assert_eq!(DType::I32.integers(), Some(i32::MIN.into()..=i32::MAX.into()));
        assert_eq!(DType::I64.integers(), Some(i64::MIN..=i64::MAX));
    }
}
