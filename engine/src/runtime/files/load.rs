//! Reading each rank's shards from a checkpoint.

use std::{path::Path, rc::Rc};

use rayon::prelude::*;

use super::{
    checkpoint::{Checkpoint, Piece},
    format::POSITION,
    named::{Named, agree_on_arrays, require_values},
};
use crate::{
    backend::executor::Rows,
    boxes::{self, Position, dense_strides},
    convert,
    dtype::DType,
    error::{Error, Result},
    pattern,
    runtime::{
        arrays::{array::Array, form::Form},
        pools::pool::Pool,
    },
};

/// A shard is read in parts of at most this many elements, [`PARTS_AT_ONCE`] at a time.
const PART: usize = 1 << 20;
const PARTS_AT_ONCE: usize = 8;

/// The elements of a tensor that no file holds as it is, for [`Create::derive`](crate::Create::derive).
pub struct Elements<'a> {
    dtype: DType,
    read: Box<Read<'a>>,
}

type Read<'a> = dyn Fn(usize, &mut [u8]) + Sync + 'a;

impl<'a> Elements<'a> {
    /// `read(start, bytes)` fills `bytes` with elements of type `dtype`, from number `start` on in row-major order. Each rank asks
    /// only for those of its own shard, on several threads.
    pub fn new(dtype: DType, read: impl Fn(usize, &mut [u8]) + Sync + 'a) -> Self {
        Elements { dtype, read: Box::new(read) }
    }
}

/// An array to load, and the name that it is stored under unless it is `derived`.
pub(crate) struct Wanted<'a> {
    pub name: String,
    pub form: Rc<Form>,
    pub derived: Option<Elements<'a>>,
}

/// Checks everything that is wanted, then reads it. `progress` gets this rank's bytes so far and in all.
pub(crate) fn load(
    pool: &Rc<Pool>,
    checkpoint: &Checkpoint,
    wanted: &[Wanted],
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Vec<Array>> {
    let sources = StoredTensor::find_all(pool, checkpoint, wanted)?;
    let shard_bytes = |form: &Form| form.region.extents.iter().product::<usize>() * form.dtype.bytes();
    let total = wanted.iter().map(|wanted| shard_bytes(&wanted.form) as u64).sum();
    let mut done = 0;
    progress(done, total);
    let mut reader = Reader::new(pool);
    let mut advance = |bytes: usize| {
        done += bytes as u64;
        progress(done, total);
    };
    sources.iter().zip(wanted).map(|(source, wanted)| reader.read(source, wanted, &mut advance)).collect()
}

/// Replaces the values of `arrays`, once every rank has found all that it needs. All ranks call this together.
pub(crate) fn restore(pool: &Rc<Pool>, path: &Path, arrays: Vec<Named>) -> Result {
    const ACTION: &str = "a restore";
    let _span = tracing::info_span!("restore", rank = pool.rank()).entered();
    agree_on_arrays(pool, ACTION, &arrays)?;
    require_values(&arrays)?;
    let wanted =
        |(name, array): &Named| Wanted { name: name.clone(), form: array.form.clone(), derived: None };
    let wanted: Vec<_> = arrays.iter().map(wanted).collect();
    let checkpoint = pool.ranks.slowly(ACTION, || Checkpoint::open(path))?;
    let sources = pool.ranks.slowly(ACTION, || StoredTensor::find_all(pool, &checkpoint, &wanted))?;
    let mut reader = Reader::new(pool);
    pool.ranks.slowly(ACTION, || {
        for ((source, wanted), (_, old)) in sources.iter().zip(&wanted).zip(arrays) {
            let new = reader.read(source, wanted, &mut |_| {})?;
            pool.copy(new.block()?, old.block()?, &old.form.moves(new.position(), old.position()))?;
            old.claim.set(None);
        }
        Ok(())
    })?;
    pool.random.update(|own| checkpoint.random.unwrap_or(own));
    Ok(())
}

/// Makes arrays, through buffers on the host that it keeps.
struct Reader<'a> {
    pool: &'a Rc<Pool>,
    buffers: Vec<Vec<u8>>,
}

impl<'a> Reader<'a> {
    fn new(pool: &'a Rc<Pool>) -> Self {
        Reader { pool, buffers: vec![Vec::new(); PARTS_AT_ONCE] }
    }

    /// `advance` is told each further number of bytes.
    fn read(
        &mut self,
        source: &StoredTensor,
        wanted: &Wanted,
        advance: &mut dyn FnMut(usize),
    ) -> Result<Array> {
        let array =
            Array::allocate(self.pool, wanted.form.clone(), format!("the load of `{}`", wanted.name))?;
        let (form, dtype, block) = (&*array.form, array.dtype(), array.block()?);
        if source.pieces.len() != 1 && wanted.derived.is_none() {
            let shard = &mut self.buffers[0];
            shard.resize(form.storage.bytes, 0);
            for (piece, data) in &source.pieces {
                overlap(piece, form).iter().for_each(|run| source.convert(data, run, dtype, shard));
            }
            self.pool.executor.write(block, 0, shard)?;
            advance(form.region.extents.iter().product::<usize>() * dtype.bytes());
            return Ok(array);
        }
        let (derived, data) =
            (wanted.derived.as_ref(), source.pieces.first().map_or(&[][..], |piece| piece.1));
        for parts in parts(form).chunks(PARTS_AT_ONCE) {
            parts.par_iter().zip(&mut self.buffers).for_each(|(part, buffer)| {
                buffer.resize((boxes::end(part) - part.to.0) * dtype.bytes(), 0);
                let Some(Elements { dtype: own, read }) = derived else {
                    return source.convert(data, &Rows { to: (0, part.to.1), ..*part }, dtype, buffer);
                };
                let mut line = vec![0; part.bytes * own.bytes()];
                for row in 0..part.rows {
                    read(part.from.0 + row * part.from.1, &mut line);
                    let output = &mut buffer[row * part.to.1 * dtype.bytes()..][..part.bytes * dtype.bytes()];
                    convert::convert(*own, &line, dtype, output);
                }
            });
            for (part, buffer) in parts.iter().zip(&self.buffers) {
                self.pool.executor.write(block, part.to.0 * dtype.bytes(), buffer)?;
            }
            advance(parts.iter().map(|part| part.rows * part.bytes * dtype.bytes()).sum());
        }
        Ok(array)
    }
}

/// The runs from one of several pieces to this rank's shard, in elements.
fn overlap(piece: &Piece, Form { region, storage, .. }: &Form) -> Vec<Rows> {
    let each = |value: &dyn Fn(usize) -> usize| (0..piece.starts.len()).map(value).collect::<Vec<_>>();
    let starts = each(&|dim| piece.starts[dim].max(region.starts[dim]));
    let ends =
        each(&|dim| (piece.starts[dim] + piece.extents[dim]).min(region.starts[dim] + region.extents[dim]));
    let [from, to] = [&piece.starts, &region.starts].map(|origin| each(&|dim| starts[dim] - origin[dim]));
    let (extents, dense) =
        (each(&|dim| ends[dim].saturating_sub(starts[dim])), dense_strides(&piece.extents));
    boxes::runs(&extents, 1, Position::at(&from, &dense), Position::at(&to, &storage.strides))
}

/// The runs from the stored array to this rank's shard. They count elements, as the two types may differ.
fn parts(form: &Form) -> Vec<Rows> {
    let dense = dense_strides(&form.shape);
    let (from, to) = (Position::at(&form.region.starts, &dense), Position::origin(&form.storage.strides));
    boxes::runs(&form.region.extents, 1, from, to).iter().flat_map(|run| boxes::split(run, PART)).collect()
}

/// A stored tensor that fits what is wanted.
struct StoredTensor<'a> {
    dtype: DType,
    pieces: Vec<(Piece, &'a [u8])>,
}

impl<'a> StoredTensor<'a> {
    fn find_all(pool: &Pool, checkpoint: &'a Checkpoint, wanted: &[Wanted]) -> Result<Vec<Self>> {
        checkpoint.verify(pool.rank(), pool.ranks.size())?;
        wanted.iter().map(|wanted| StoredTensor::find(checkpoint, wanted)).collect()
    }

    fn find(checkpoint: &'a Checkpoint, Wanted { name, form, derived }: &Wanted) -> Result<Self> {
        if let &Some(Elements { dtype, .. }) = derived {
            let refusal = || {
                Error::new(format!("`{name}` is derived as {dtype}, which does not load as {}", form.dtype))
            };
            return convert::converts(dtype, form.dtype)
                .then_some(StoredTensor { dtype, pieces: Vec::new() })
                .ok_or_else(refusal);
        }
        let Some((&count, shape)) = form.shape.split_first().filter(|_| name.contains(POSITION)) else {
            return StoredTensor::find_one(checkpoint, name, &form.shape, form.dtype);
        };
        let mut stack = StoredTensor { dtype: form.dtype, pieces: Vec::new() };
        for at in 0..count {
            let name = name.replace(POSITION, &at.to_string());
            let StoredTensor { dtype, pieces } =
                StoredTensor::find_one(checkpoint, &name, shape, form.dtype)?;
            if std::mem::replace(&mut stack.dtype, dtype) != dtype && at > 0 {
                let path = checkpoint.path.display();
                return Err(Error::new(format!(
                    "`{name}` in {path} has type {dtype}, unlike those before it"
                )));
            }
            let is_whole = pieces.len() == 1;
            stack.pieces.extend(pieces.into_iter().map(|(mut piece, data)| {
                if is_whole {
                    (piece.starts, piece.extents) = (vec![0; shape.len()], shape.into());
                }
                piece.starts.insert(0, at);
                piece.extents.insert(0, 1);
                (piece, data)
            }));
        }
        Ok(stack)
    }

    fn find_one(checkpoint: &'a Checkpoint, name: &str, shape: &[usize], needed: DType) -> Result<Self> {
        let path = checkpoint.path.display();
        let Some(stored) = checkpoint.tensors.get(name) else {
            let found = pattern::sample(checkpoint.tensors.keys());
            return Err(Error::new(format!("{path} has no tensor `{name}`; it has {found}")));
        };
        if !stored.is_complete() {
            return Err(Error::new(format!("{path} has only a part of `{name}`")));
        }
        if shape != stored.shape && (stored.pieces.len() > 1 || !merges(shape, &stored.shape)) {
            let (found, needed) = (&stored.shape, shape);
            return Err(Error::new(format!(
                "`{name}` in {path} has shape {found:?}, but {needed:?} is needed"
            )));
        }
        match checkpoint.dtype(name).filter(|&dtype| convert::converts(dtype, needed)) {
            Some(dtype) => Ok(StoredTensor {
                dtype,
                pieces: stored.pieces.iter().map(|piece| (piece.clone(), checkpoint.data(piece))).collect(),
            }),
            None => {
                let found = stored.dtype.to_string().to_lowercase();
                Err(Error::new(format!(
                    "`{name}` in {path} has type {found}, which does not load as {needed}"
                )))
            }
        }
    }

    /// Carries out `run` from the `data` of a piece to `buffer`, which holds `dtype`.
    fn convert(&self, data: &[u8], run: &Rows, dtype: DType, buffer: &mut [u8]) {
        let (stored, width) = (self.dtype.bytes(), dtype.bytes());
        for row in 0..run.rows {
            let input = &data[(run.from.0 + row * run.from.1) * stored..][..run.bytes * stored];
            let output = &mut buffer[(run.to.0 + row * run.to.1) * width..][..run.bytes * width];
            convert::convert(self.dtype, input, dtype, output);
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
