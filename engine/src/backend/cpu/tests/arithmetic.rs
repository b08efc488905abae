//! Conversions, functions and vector instructions, against the standard ones.

use half::{bf16, f16};

use super::{input, list, run};
use crate::{
    backend::cpu::{
        ahead::Ahead,
        element::CpuElement,
        gemv::{Column, Matrix, Packed, multiply_packed},
        lines::Lines,
        math,
        memory::{HostBlock, lend},
        packed::{PanelMatmul, StridedSlice, pack},
        simd::{portable::Portable, vector::Simd},
    },
    dtype::DType::{BF16, F64, I64},
};

/// Floats of every sign and exponent.
fn floats() -> impl Iterator<Item = f32> {
    (0..=u32::MAX).step_by(0x1001).map(f32::from_bits).chain([0.0, f32::INFINITY, f32::NEG_INFINITY])
}

#[test]
fn half_floats_convert_as_in_their_crate() {
    let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    assert!((0..=u16::MAX).map(f16::from_bits).all(|half| same(half.widen(), half.to_f32())));
    let ties = (0..=u32::from(u16::MAX)).map(|high| f32::from_bits(high << 16 | 0x8000));
    assert!(
        floats().chain(ties).all(|value| same(bf16::narrow(value).widen(), bf16::from_f32(value).to_f32()))
    );
}

#[test]
fn wide_values_are_rounded_only_once() {
    // Each is just past a tie between two bfloat16s, and exactly on it as an `f32`.
    let (float, integer) = (257.0 + 1e-9, 257.0 * 2f64.powi(30) + 1.0);
    assert_eq!(run([input(F64, &list(&[float]))], |[x]| x.cast(BF16)), list(&[258.0]));
    assert_eq!(run([input(I64, &list(&[integer]))], |[x]| x.cast(BF16)), list(&[258.0 * 2f64.powi(30)]));
}

#[test]
fn functions_are_within_their_stated_error() {
    let within = |ours: f32, exact: f64, units: u32| match exact.is_nan() {
        true => ours.is_nan(),
        false => ours.to_bits().abs_diff((exact as f32).to_bits()) <= units,
    };
    for x in floats() {
        assert!(within(math::exp(x), f64::from(x).exp(), 2), "exp({x:e})");
        assert!(within(math::tanh(x), f64::from(x).tanh(), 4), "tanh({x:e})");
    }
}

fn check_products<E: Packed>(simd: impl Simd) {
    const SIDE: usize = 39;
    let entry = |address: usize| (address * 7 % 23) as f32 - 11.0;
    let entries: Vec<_> = (0..SIDE * SIDE).map(|address| E::narrow(entry(address))).collect();
    let vector: [f32; SIDE] = std::array::from_fn(|depth| depth as f32 - 9.0);
    let block = HostBlock::new(size_of_val(&entries[..]), &Default::default()).unwrap();
    let span = block.span(0, entries.len(), E::DTYPE).unwrap();
    span.write(bytemuck::cast_slice(&entries)).unwrap();
    for (across, down) in [(SIDE, 1), (1, SIDE)] {
        let mut sums = [0.0; SIDE];
        let multiplied = lend(&[span], |mut buffers| {
            let loan = buffers.loan(&[]);
            let (rows, depth) = ((SIDE, across as i64), (SIDE, down as i64));
            let matrix = Matrix { elements: loan.elements::<E>(0)?, start: 0, rows, depth };
            multiply_packed(simd, matrix, &mut [Column { vector: &vector, sums: &mut sums }])
        });
        multiplied.unwrap();
        let expected = |row| (0..SIDE).map(|depth| entry(row * across + depth * down) * vector[depth]).sum();
        assert_eq!(sums, std::array::from_fn::<f32, SIDE, _>(expected));
    }
}

/// Covers whole and ragged blocks of every shape, with operands that lie along their depth, across it, and spread out.
fn check_panels<E: Packed>(simd: impl Simd) {
    let entry = |address: usize| (address * address % 23) as f32 - 11.0;
    let elements: Vec<_> = (0..1 << 13).map(|address| E::narrow(entry(address))).collect();
    for [rows, columns, depth] in [[1, 1, 1], [16, 48, 16], [21, 32, 35], [39, 67, 18], [7, 96, 3]] {
        for [across, down] in [[37, 1], [1, 97], [71, 2]] {
            let [mut first, mut second] = <[Lines; 2]>::default();
            let source =
                |start: usize, rows| StridedSlice::new(&elements[start..], (rows, across), (depth, down));
            let a = pack(simd, source(0, rows).unwrap(), &mut first);
            let b = pack(simd, source(5, columns).unwrap(), &mut second);
            let mut sums = vec![f32::NAN; rows * columns];
            for adds in [false, true] {
                PanelMatmul { a, b, sums: &mut sums, adds, ahead: &mut Ahead::default() }.run(simd);
            }
            for (index, sum) in sums.into_iter().enumerate() {
                let (a, b) = (index / columns * across, 5 + index % columns * across);
                let expected: f32 = (0..depth).map(|at| entry(a + at * down) * entry(b + at * down)).sum();
                assert_eq!(sum, 2.0 * expected, "sum {index} of {rows} x {columns} x {depth}");
            }
        }
    }
}

#[test]
fn every_instruction_set_multiplies() {
    fn check(simd: impl Simd) {
        check_products::<f32>(simd);
        check_products::<bf16>(simd);
        check_products::<f16>(simd);
        check_panels::<f32>(simd);
        check_panels::<bf16>(simd);
        check_panels::<f16>(simd);
    }
    check(Portable);
    #[cfg(target_arch = "x86_64")]
    {
        use crate::backend::cpu::simd::x86::{Avx2, Avx512};
        Avx2::detect().into_iter().for_each(check);
        Avx512::detect().into_iter().for_each(check);
    }
}
