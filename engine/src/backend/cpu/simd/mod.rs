//! The choice of vector instructions at run time.

pub(super) mod portable;
pub(crate) mod vector;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

/// Asks for the memory at `address` in the first cache. Any address will do.
#[inline(always)]
pub(super) fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address);
}

/// The same, in the second cache.
#[inline(always)]
pub(super) fn prefetch_far(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    x86::prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address);
}

/// Evaluates `$body` with `$simd` as the best [`Simd`](vector::Simd) that the processor has, and with it enabled.
macro_rules! with_simd {
    ($simd:pat => $body:expr) => {
        'chosen: {
            #[cfg(target_arch = "x86_64")]
            if let Some(simd) = $crate::backend::cpu::simd::x86::Avx512::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            } else if let Some(simd) = $crate::backend::cpu::simd::x86::Avx2::detect() {
                break 'chosen with_simd!(simd, $simd => $body);
            }
            break 'chosen with_simd!($crate::backend::cpu::simd::portable::Portable, $simd => $body);
        }
    };
    ($chosen:expr, $simd:pat => $body:expr) => {{
        let $simd = $chosen;
        $crate::backend::cpu::simd::vector::Simd::enable($chosen, #[inline(always)] || $body)
    }};
}

pub(super) use with_simd;
