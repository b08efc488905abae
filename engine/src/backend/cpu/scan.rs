//! Scans (running sums) and scatters. One thread takes each line, in order.

use super::{
    cores::ELEMENT_WORK,
    element::{CpuElement, Lane},
    frame::Frame,
    grid::Grid,
    memory::Elements,
};
use crate::{
    dtype::with_dtype,
    error::Result,
    ir::program::{Indices, ScanScatter, Strided},
};

/// This many lines advance together, so that neighbours in memory are visited together.
const ABREAST: usize = 64;

pub(super) fn run(scan: &ScanScatter, frame: &Frame) -> Result {
    with_dtype!(frame.dtype(scan.out.buffer)?, plain E => run_as::<E>(scan, frame))
}

/// The lines of a tensor along the dimension of the scan or the scatter.
struct TensorLines<'a, E> {
    elements: Elements<'a, E>,
    starts: Grid,
    stride: i64,
}

impl<'a, E: CpuElement> TensorLines<'a, E> {
    fn new(frame: &Frame<'a>, tensor: &Strided, across: &[usize], dim: usize) -> Result<Self> {
        let (elements, starts) = (frame.elements(tensor.buffer)?, frame.grid(tensor, across)?);
        Ok(TensorLines { elements, starts, stride: tensor.strides[dim] as i64 })
    }

    fn address(&self, start: i64, position: i64) -> i64 {
        self.stride.wrapping_mul(position).wrapping_add(start)
    }
}

fn run_as<E: CpuElement>(scan: &ScanScatter, frame: &Frame) -> Result {
    let mut across = frame.shape(&scan.shape)?;
    let len = std::mem::replace(&mut across[scan.dim], 1);
    let input = TensorLines::<E>::new(frame, &scan.input, &across, scan.dim)?;
    let out = TensorLines::<E>::new(frame, &scan.out, &across, scan.dim)?;
    let targets = scan.scatter.as_ref().map(|scatter| Targets::new(scan, scatter, (&across, len), frame));
    let (targets, lines) = (targets.transpose()?, input.starts.len());
    let work = lines.saturating_mul(len).saturating_mul(4 * ELEMENT_WORK);
    frame.cores.share(lines, work, &|lines| {
        let starts: Vec<_> = lines.map(|line| (line, input.starts.at(line), out.starts.at(line))).collect();
        // SAFETY: each task has lines of its own. In a verified program they overlap no buffer that is read.
        starts.chunks(ABREAST).try_for_each(|starts| unsafe {
            match &targets {
                Some(targets) => scatter(&input, &out, starts, targets),
                None => accumulate(&input, &out, starts, len),
            }
        })
    })
}

/// For each element of a line, the position that it goes to, if this rank holds that.
struct Targets {
    places: Vec<Option<i64>>,
    len: usize,
    adds: bool,
    /// Where each line's places start. Lines share those where the index repeats.
    starts: Grid,
}

impl Targets {
    fn new(
        scan: &ScanScatter,
        scatter: &Indices,
        (across, len): (&[usize], usize),
        frame: &Frame,
    ) -> Result<Self> {
        let (mut distinct, mut steps, mut step) = (across.to_vec(), vec![0; across.len()], len);
        scan.slice_dims().into_iter().for_each(|dim| distinct[dim] = 1);
        for dim in (0..across.len()).rev().filter(|&dim| distinct[dim] > 1) {
            (steps[dim], step) = (step as i64, step * distinct[dim]);
        }
        let (distinct, dim) =
            if scatter.index.strides.len() == 1 { (&[1][..], 0) } else { (&distinct[..], scan.dim) };
        let index = TensorLines::<i64>::new(frame, &scatter.index, distinct, dim)?;
        let (locate, mut places) = (frame.locate(&scatter.window, scatter.fault)?, Vec::new());
        for start in (0..index.starts.len()).map(|line| index.starts.at(line)) {
            for position in 0..len as i64 {
                places.push(locate(index.elements.get(index.address(start, position))?));
            }
        }
        Ok(Targets {
            places,
            len,
            adds: scatter.adds,
            starts: Grid::new(0, across.iter().copied().zip(steps)),
        })
    }
}

/// # Safety
/// No other thread may use the lines of `out` at `starts` meanwhile.
unsafe fn scatter<E: CpuElement>(
    input: &TensorLines<E>,
    out: &TensorLines<E>,
    starts: &[(usize, i64, i64)],
    targets: &Targets,
) -> Result {
    let places = Vec::from_iter(starts.iter().map(|&(line, ..)| targets.starts.at(line) as usize));
    for position in 0..targets.len {
        for (&(_, from, to), first) in starts.iter().zip(&places) {
            let Some(target) = targets.places[first + position] else { continue };
            let (value, address) =
                (input.elements.get(input.address(from, position as i64))?, out.address(to, target));
            let value = if targets.adds { out.elements.get(address)?.plus(value) } else { value };
            // SAFETY: the address is on one of the lines.
            unsafe { out.elements.set(address, value) }?;
        }
    }
    Ok(())
}

/// # Safety
/// As for [`scatter`].
unsafe fn accumulate<E: CpuElement>(
    input: &TensorLines<E>,
    out: &TensorLines<E>,
    starts: &[(usize, i64, i64)],
    len: usize,
) -> Result {
    let mut totals = [<E::Lane as Lane>::Total::default(); ABREAST];
    for position in 0..len as i64 {
        for (&(_, from, to), total) in starts.iter().zip(&mut totals) {
            *total = total.plus(input.elements.get(input.address(from, position))?.into());
            // SAFETY: the address is on one of the lines.
            unsafe { out.elements.set(out.address(to, position), Lane::from_total(*total)) }?;
        }
    }
    Ok(())
}
