//! Products through cuBLASLt, against a plain sum.

use half::{bf16, f16};
use shardstep_device::{DeviceMemory, Element, Gemm, Graph, Matrix, Operands, Stream};

use crate::{TIMEOUT, download, stream, upload};

const WORKSPACE: usize = 1 << 20;

fn encode(element: Element, values: &[f64]) -> Vec<u8> {
    let bytes = |&value: &f64| match element {
        Element::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        Element::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        Element::F32 => (value as f32).to_le_bytes().to_vec(),
        Element::F64 => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

/// A batch of matrices, with `gap` elements before it and after each line.
fn matrix(rows: usize, columns: usize, by_rows: bool, gap: usize) -> Matrix {
    let (row_stride, column_stride) = if by_rows { (columns + gap, 1) } else { (1, rows + gap) };
    Matrix { row_stride, column_stride, batch_stride: (rows + gap) * (columns + gap), alignment: 256 }
}

/// Bit 0, 1 and 2 of `orders` say whether the left, right and output matrices are stored by rows.
fn gemm(element: Element, [batch, m, n, k]: [usize; 4], orders: u8, gap: usize) -> Gemm {
    let alignment = 256 + encode(element, &vec![0.0; gap]).len();
    let matrix =
        |rows, columns, bit: u8| Matrix { alignment, ..matrix(rows, columns, orders >> bit & 1 == 1, gap) };
    Gemm {
        element,
        out_element: element,
        batch,
        m,
        n,
        k,
        lhs: matrix(m, k, 0),
        rhs: matrix(k, n, 1),
        out: matrix(m, n, 2),
        adds: false,
        has_bias: false,
    }
}

/// Runs `gemm`, directly and from a graph. Every sum is exact in f32, and the left input is not in TF32.
fn check(stream: &Stream, gemm: Gemm, gap: usize) {
    let Gemm { element, batch, m, n, k, lhs, rhs, out, .. } = gemm;
    let at = |x: Matrix, b, i, j| gap + b * x.batch_stride + i * x.row_stride + j * x.column_stride;
    let fine = if matches!(element, Element::F32 | Element::F64) { 1.0 / 4096.0 } else { 0.0 };
    let left: Vec<_> =
        (0..=at(lhs, batch - 1, m - 1, k - 1)).map(|i| (i * i % 7) as f64 - 2.0 + fine).collect();
    let right: Vec<_> =
        (0..=at(rhs, batch - 1, k - 1, n - 1)).map(|i| (i * i % 11 % 3) as f64 - 1.0).collect();
    let blank = vec![99.0; at(out, batch, m, n)];
    let mut expected = blank.clone();
    for (b, i, j) in (0..batch * m * n).map(|x| (x / (m * n), x / n % m, x % n)) {
        expected[at(out, b, i, j)] =
            (0..k).fold(0.0, |sum, s| sum + left[at(lhs, b, i, s)] * right[at(rhs, b, s, j)]);
    }
    let plan = gemm.plan(stream.gpu(), WORKSPACE).unwrap().unwrap_or_else(|| panic!("no plan for {gemm:?}"));
    let workspace = DeviceMemory::new(stream.gpu(), plan.workspace_bytes()).unwrap();
    let [left, right, direct, replayed] =
        [left, right, blank.clone(), blank].map(|x| upload(stream, &encode(element, &x)));
    let launch = |out: &DeviceMemory| {
        let [lhs, rhs, out] = [&left, &right, out].map(|x| x.address() + gemm.out.alignment as u64 - 256);
        // SAFETY: the matrices are as planned, and outlive the downloads.
        unsafe { plan.launch(stream, Operands { lhs, rhs, out, addend: out, bias: 0 }, workspace.address()) }
    };
    launch(&direct).unwrap();
    stream.finish(TIMEOUT).unwrap();
    // SAFETY: as above.
    unsafe { Graph::capture(stream, || launch(&replayed)).unwrap().launch(stream) }.unwrap();
    for out in [direct, replayed] {
        assert!(download(stream, out.address(), out.bytes()) == encode(element, &expected), "{gemm:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_multiplies_in_every_type_order_and_alignment() {
    let stream = stream();
    for element in [Element::F16, Element::BF16, Element::F32, Element::F64] {
        for (orders, gap) in (0..8).flat_map(|orders| [(orders, 0), (orders, 1)]) {
            for shape in [[1, 32, 48, 64], [3, 5, 7, 9], [2, 1, 16, 24], [1, 6, 1, 8]] {
                check(&stream, gemm(element, shape, orders, gap), gap);
            }
        }
        check(&stream, gemm(element, [1, 8, 8, 2048], 7, 0), 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_repeats_an_input_over_the_batch() {
    let stream = stream();
    for element in [Element::BF16, Element::F32] {
        let whole = gemm(element, [3, 16, 24, 32], 5, 0);
        check(&stream, Gemm { lhs: Matrix { batch_stride: 0, ..whole.lhs }, ..whole }, 0);
        check(&stream, Gemm { rhs: Matrix { batch_stride: 0, ..whole.rhs }, ..whole }, 0);
    }
}

#[test]
fn only_what_blas_can_describe_is_expressible() {
    let plain = gemm(Element::F32, [2, 3, 4, 5], 7, 0);
    let with_lhs =
        |row_stride, column_stride| Gemm { lhs: Matrix { row_stride, column_stride, ..plain.lhs }, ..plain };
    assert!(plain.is_expressible() && Gemm { m: 1, ..with_lhs(0, 2) }.is_expressible());
    let (empty, many) = (Gemm { k: 0, ..plain }, Gemm { batch: 1 << 16, ..plain });
    for gemm in [with_lhs(10, 2), with_lhs(0, 1), with_lhs(4, 1), empty, many] {
        assert!(!gemm.is_expressible(), "{gemm:?}");
    }
}

#[test]
fn a_long_extent_that_ends_unaligned_is_cut_where_the_pitches_are_aligned() {
    let rows = |row_stride| Matrix { row_stride, column_stride: 1, batch_stride: 0, alignment: 256 };
    let plain = gemm(Element::BF16, [1, 40, 64, 1031], 0, 0);
    let padded = Gemm { lhs: rows(1088), rhs: rows(64), out: rows(64), ..plain };
    let pieces =
        |gemm: Gemm| Vec::from_iter(gemm.pieces().into_iter().map(|(piece, at)| (piece.k, piece.adds, at)));
    assert_eq!(pieces(padded), [(7, false, [2048, 2048 * 64, 0]), (1024, true, [0; 3])]);
    assert_eq!(pieces(Gemm { lhs: rows(1031), ..padded }), [(1031, false, [0; 3])]);
}
