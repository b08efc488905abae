//! Reading each rank's shards from a checkpoint.

use std::rc::Rc;

use rayon::prelude::*;

use super::Checkpoint;
use crate::{
    DType, Error, Result,
    boxes::{self, Position, dense_strides},
    executor::Rows,
    run::{Array, element, form::Form, pattern, pool::Pool},
};

/// A shard is read in parts of at most this many elements, [`PARTS_AT_ONCE`] at a time.
const PART: usize = 1 << 20;
const PARTS_AT_ONCE: usize = 8;

/// An array to load, and the name that it is stored under.
pub(in crate::run) struct Wanted {
    pub name: String,
    pub form: Rc<Form>,
}

/// Checks everything that is wanted, then reads it. `progress` gets this rank's bytes so far and in all.
pub(in crate::run) fn load(
    pool: &Rc<Pool>,
    checkpoint: &Checkpoint,
    wanted: &[Wanted],
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Vec<Array>> {
    let sources = wanted.iter().map(|wanted| Source::find(checkpoint, wanted)).collect::<Result<Vec<_>>>()?;
    let shard_bytes = |form: &Form| form.region.extents.iter().product::<usize>() * form.dtype.bytes();
    let total = wanted.iter().map(|wanted| shard_bytes(&wanted.form) as u64).sum();
    let mut done = 0;
    progress(done, total);
    let mut buffers = vec![Vec::new(); PARTS_AT_ONCE];
    let mut read = |(source, wanted): (&Source, &Wanted)| {
        let array = Array::allocate(pool, wanted.form.clone(), format!("the load of `{}`", wanted.name))?;
        let dtype = array.dtype();
        for parts in parts(&array.form).chunks(PARTS_AT_ONCE) {
            parts.par_iter().zip(&mut buffers).for_each(|(part, buffer)| source.read(part, dtype, buffer));
            for (part, buffer) in parts.iter().zip(&buffers) {
                pool.executor.write(array.block()?, part.to.0 * dtype.bytes(), buffer)?;
                done += (part.rows * part.bytes * dtype.bytes()) as u64;
            }
            progress(done, total);
        }
        Ok(array)
    };
    sources.iter().zip(wanted).map(&mut read).collect()
}

/// The runs from the stored array to this rank's shard. They count elements, as the two types may differ.
fn parts(form: &Form) -> Vec<Rows> {
    let dense = dense_strides(&form.shape);
    let (from, to) = (Position::at(&form.region.starts, &dense), Position::origin(&form.storage.strides));
    boxes::runs(&form.region.extents, 1, from, to).iter().flat_map(|run| boxes::split(run, PART)).collect()
}

/// A stored tensor that fits what is wanted.
struct Source<'a> {
    dtype: DType,
    data: &'a [u8],
}

impl<'a> Source<'a> {
    fn find(checkpoint: &'a Checkpoint, Wanted { name, form }: &Wanted) -> Result<Self> {
        let path = checkpoint.path.display();
        let Some(stored) = checkpoint.tensors.get(name) else {
            let found = pattern::sample(checkpoint.tensors.keys());
            return Err(Error::new(format!("{path} has no tensor `{name}`; it has {found}")));
        };
        if !merges(&form.shape, &stored.shape) {
            let (found, needed) = (&stored.shape, &form.shape);
            return Err(Error::new(format!(
                "`{name}` in {path} has shape {found:?}, but {needed:?} is needed"
            )));
        }
        match checkpoint.dtype(name).filter(|&dtype| element::converts(dtype, form.dtype)) {
            Some(dtype) => Ok(Source { dtype, data: checkpoint.data(stored) }),
            None => {
                let (found, needed) = (stored.dtype.to_string().to_lowercase(), form.dtype);
                Err(Error::new(format!(
                    "`{name}` in {path} has type {found}, which does not load as {needed}"
                )))
            }
        }
    }

    /// Makes `buffer` the stretch of the shard that `part` spans.
    fn read(&self, part: &Rows, dtype: DType, buffer: &mut Vec<u8>) {
        let (stored, width) = (self.dtype.bytes(), dtype.bytes());
        buffer.resize((boxes::end(part) - part.to.0) * width, 0);
        for row in 0..part.rows {
            let input = &self.data[(part.from.0 + row * part.from.1) * stored..][..part.bytes * stored];
            let output = &mut buffer[row * part.to.1 * width..][..part.bytes * width];
            element::convert(self.dtype, input, dtype, output);
        }
    }
}

/// Whether each dimension of `stored` is the product of one or more consecutive ones of `declared`.
fn merges(declared: &[usize], stored: &[usize]) -> bool {
    let Some((&first, rest)) = stored.split_first() else { return declared.is_empty() };
    let product = |count: usize| declared[..count].iter().try_fold(1usize, |all, &one| all.checked_mul(one));
    (1..=declared.len()).any(|count| product(count) == Some(first) && merges(&declared[count..], rest))
}

#[cfg(test)]
mod tests {
    use super::merges;

    #[test]
    fn stored_shapes_may_merge_dimensions() {
        for stored in [&[2, 1, 3, 8][..], &[6, 8], &[2, 24], &[2, 3, 8], &[48]] {
            assert!(merges(&[2, 1, 3, 8], stored), "{stored:?}");
        }
        for stored in [&[8, 6][..], &[3, 16], &[6], &[6, 8, 1], &[6, 2, 4], &[]] {
            assert!(!merges(&[2, 1, 3, 8], stored), "{stored:?}");
        }
    }
}
