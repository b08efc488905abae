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
    let targets = scan.scatter.as_ref().map(|scatter| targets(scatter, len, frame)).transpose()?;
    let lines = input.starts.len();
    let work = lines.saturating_mul(len).saturating_mul(4 * ELEMENT_WORK);
    frame.cores.share(lines, work, &|lines| {
        let starts: Vec<_> = lines.map(|line| (input.starts.at(line), out.starts.at(line))).collect();
        // SAFETY: each task has lines of its own. In a verified program they overlap no buffer that is read.
        starts.chunks(ABREAST).try_for_each(|starts| unsafe {
            match &targets {
                Some(targets) => scatter(&input, &out, starts, targets),
                None => accumulate(&input, &out, starts, len),
            }
        })
    })
}

/// For each position of the input, the position that it is added to, if this rank holds it.
fn targets(scatter: &Indices, len: usize, frame: &Frame) -> Result<Vec<Option<i64>>> {
    let mut indices = vec![0; len];
    frame.elements::<i64>(scatter.index.buffer)?.load(&frame.grid(&scatter.index, &[len])?, &mut indices)?;
    Ok(indices.into_iter().map(frame.locate(&scatter.window, scatter.fault)?).collect())
}

/// # Safety
/// No other thread may use the lines of `out` at `starts` meanwhile.
unsafe fn scatter<E: CpuElement>(
    input: &TensorLines<E>,
    out: &TensorLines<E>,
    starts: &[(i64, i64)],
    targets: &[Option<i64>],
) -> Result {
    for (position, target) in (0..).zip(targets) {
        let Some(target) = *target else { continue };
        for &(from, to) in starts {
            let (value, address) =
                (input.elements.get(input.address(from, position))?, out.address(to, target));
            // SAFETY: the address is on one of the lines.
            unsafe { out.elements.set(address, out.elements.get(address)?.plus(value)) }?;
        }
    }
    Ok(())
}

/// # Safety
/// As for [`scatter`].
unsafe fn accumulate<E: CpuElement>(
    input: &TensorLines<E>,
    out: &TensorLines<E>,
    starts: &[(i64, i64)],
    len: usize,
) -> Result {
    let mut totals = [<E::Lane as Lane>::Total::default(); ABREAST];
    for position in 0..len as i64 {
        for (&(from, to), total) in starts.iter().zip(&mut totals) {
            *total = total.plus(input.elements.get(input.address(from, position))?.into());
            // SAFETY: the address is on one of the lines.
            unsafe { out.elements.set(out.address(to, position), Lane::from_total(*total)) }?;
        }
    }
    Ok(())
}
