//! AVX2 and AVX-512. Both round alike and sum in one order, so they give the same bits.

use std::{arch::x86_64::*, mem::transmute};

use half::{bf16, f16};

use super::vector::{Arithmetic, Simd, WIDTH};

/// Defines methods from intrinsics and from transmutes between arrays and vectors.
macro_rules! methods {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` proves that the processor has the instructions, none of which touches memory.
            // Every bit pattern is valid in the transmuted types.
            unsafe { $body }
        }
    )*};
}

/// Defines a type that exists only where the processor has all of the features.
macro_rules! proof {
    ($name:ident: $($feature:tt),*) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $name(());

        impl $name {
            #[inline]
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&*).then_some($name(()))
            }

            $(#[target_feature(enable = $feature)])*
            fn call<R>(body: impl FnOnce() -> R) -> R {
                body()
            }
        }
    };
}

#[inline(always)]
pub(super) fn prefetch<const HINT: i32>(address: usize) {
    // SAFETY: every x86-64 processor has this hint, which never faults.
    unsafe { _mm_prefetch::<HINT>(std::ptr::without_provenance(address)) }
}

proof!(Avx2: "avx2", "fma", "f16c");
proof!(Avx512: "avx512f", "avx512dq", "avx512bw", "avx512vl");

impl Arithmetic<f32> for Avx2 {
    type Vector = [__m256; 2];
    const REGISTERS: usize = 8;

    methods! {
        fn load(values: &[f32; WIDTH]) -> Self::Vector {
            transmute::<[f32; WIDTH], Self::Vector>(*values)
        }

        fn store(vector: Self::Vector) -> [f32; WIDTH] {
            transmute::<Self::Vector, [f32; WIDTH]>(vector)
        }

        fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector {
            [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
        }

        fn mul_add(a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
            [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])]
        }

        fn interleave(a: Self::Vector, b: Self::Vector) -> [Self::Vector; 2] {
            let mut halves = [a, b];
            for (i, half) in halves.iter_mut().enumerate() {
                let (low, high) = (_mm256_unpacklo_ps(a[i], b[i]), _mm256_unpackhi_ps(a[i], b[i]));
                *half = [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)];
            }
            halves
        }
    }
}

impl Simd for Avx2 {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the features.
        unsafe { Self::call(body) }
    }

    #[inline(always)]
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    methods! {
        fn load_bf16(values: &[bf16; WIDTH]) -> Self::Vector {
            let [low, high] = transmute::<[bf16; WIDTH], [__m128i; 2]>(*values);
            let low = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low));
            let high = _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high));
            [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
        }

        fn load_f16(values: &[f16; WIDTH]) -> Self::Vector {
            let [low, high] = transmute::<[f16; WIDTH], [__m128i; 2]>(*values);
            [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)]
        }

        fn sum(vector: Self::Vector) -> f32 {
            let eight = _mm256_add_ps(vector[0], vector[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Arithmetic<f32> for Avx512 {
    type Vector = __m512;
    const REGISTERS: usize = 32;
    const PREFETCHES: bool = true;

    methods! {
        fn load(values: &[f32; WIDTH]) -> __m512 {
            transmute::<[f32; WIDTH], __m512>(*values)
        }

        fn store(vector: __m512) -> [f32; WIDTH] {
            transmute::<__m512, [f32; WIDTH]>(vector)
        }

        fn add(a: __m512, b: __m512) -> __m512 {
            _mm512_add_ps(a, b)
        }

        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 {
            _mm512_fmadd_ps(a, b, c)
        }

        fn interleave(a: __m512, b: __m512) -> [__m512; 2] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }
}

impl Simd for Avx512 {
    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the processor has the features.
        unsafe { Self::call(body) }
    }

    #[inline(always)]
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    methods! {
        fn load_bf16(values: &[bf16; WIDTH]) -> __m512 {
            let wide = _mm512_cvtepu16_epi32(transmute::<[bf16; WIDTH], __m256i>(*values));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }

        fn load_f16(values: &[f16; WIDTH]) -> __m512 {
            _mm512_cvtph_ps(transmute::<[f16; WIDTH], __m256i>(*values))
        }

        fn sum(vector: __m512) -> f32 {
            Avx2(()).sum([_mm512_castps512_ps256(vector), _mm512_extractf32x8_ps::<1>(vector)])
        }
    }
}
