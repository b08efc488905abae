//! Reading an array, or this rank's shard of it, on the host.

use std::rc::Rc;

use ndarray::ArrayD;

use super::{
    array::Array,
    form::{Form, ShardRegion},
};
use crate::{
    boxes::{self, Position, dense_strides},
    convert,
    element::Element,
    error::{Error, Result},
    passes::module::Module,
    runtime::pools::lockstep::{Stance, digest},
    trace::function::trace,
};

const GATHER: &str = "a gather";

impl Array {
    /// The whole array on the host. `T` is its element type, or a wider one of the same kind.
    ///
    /// If the array is split, all ranks call this together. If it is replicated, any may do so alone.
    pub fn gather<T: Element>(&self) -> Result<ArrayD<T>> {
        let dtype = self.dtype();
        if !convert::widens(dtype, T::DTYPE) {
            return Err(Error::new(format!("an array of {dtype} cannot be read as {}", T::DTYPE)));
        }
        let mut bytes = self.gather_bytes()?;
        if dtype != T::DTYPE {
            let mut wide = vec![0; bytes.len() / dtype.bytes() * T::DTYPE.bytes()];
            convert::convert(dtype, &bytes, T::DTYPE, &mut wide);
            bytes = wide;
        }
        ArrayD::from_shape_vec(self.shape(), T::from_bytes(&bytes)).map_err(Error::internal)
    }

    /// The only element of the array, read as by [`Array::gather`].
    pub fn item<T: Element>(&self) -> Result<T> {
        if self.shape().iter().any(|&extent| extent != 1) {
            return Err(Error::new(format!("`item` needs one element, but the shape is {:?}", self.shape())));
        }
        self.gather()?.first().copied().ok_or_else(|| Error::internal("an item is missing"))
    }

    /// This rank's shard, row-major.
    pub(crate) fn shard_bytes(&self) -> Result<Vec<u8>> {
        if self.window.is_some() {
            return self.copy()?.shard_bytes();
        }
        let mut stored = vec![0; self.form.storage.bytes];
        self.pool.executor.read(self.block()?, 0, &mut stored)?;
        let mut dense = vec![0; self.local_bytes()];
        if dense.len() == stored.len() {
            return Ok(stored);
        }
        let runs = self.form.moves(self.position(), Position::origin(&dense_strides(self.local_shape())));
        boxes::copy(&runs, &stored, &mut dense);
        Ok(dense)
    }

    /// The whole array, row-major.
    pub(crate) fn gather_bytes(&self) -> Result<Vec<u8>> {
        let (pool, form) = (&self.pool, &self.form);
        let _span = tracing::debug_span!("gather", rank = pool.rank()).entered();
        if self.window.is_some() {
            return self.copy()?.gather_bytes();
        }
        if form.layout.partial().is_some() {
            return self.completed()?.gather_bytes();
        }
        let mut shard = vec![0; form.storage.bytes];
        pool.executor.read(self.block()?, 0, &mut shard)?;
        let dense = dense_strides(&form.shape);
        let mut whole = vec![0; form.global_bytes()];
        let mut place = |region: &ShardRegion, shard: &[u8]| {
            let (from, to) = (Position::origin(&form.storage.strides), Position::at(&region.starts, &dense));
            boxes::copy(&boxes::runs(&region.extents, form.dtype.bytes(), from, to), shard, &mut whole);
        };
        if form.layout.is_replicated(&pool.mesh) {
            place(&form.region, &shard);
            return Ok(whole);
        }
        self.agree_on_gather()?;
        let cutting: Vec<_> = form.layout.placements().iter().map(|entry| entry.1).collect();
        let mut senders = pool.mesh.group(0, &cutting);
        senders.retain(|&rank| form.layout.is_held_at(&pool.mesh.coords(rank)));
        let shards =
            pool.ranks.all_gather(GATHER, if senders.contains(&pool.rank()) { &shard } else { &[] })?;
        for rank in senders {
            place(&ShardRegion::new(&form.shape, &form.layout, &pool.mesh, rank), &shards[rank]);
        }
        Ok(whole)
    }

    fn agree_on_gather(&self) -> Result {
        let (pool, form) = (&self.pool, &self.form);
        let (details, claims) =
            (|| vec![form.describe(&pool.mesh)], Vec::from_iter(self.claim.get().map(|claim| (0, claim))));
        let stance = Stance::new(digest(&(form.dtype, &form.shape, &form.layout)), &details);
        pool.ranks.agree_on(GATHER, &Stance { claims: &claims, ..stance }).map(drop)
    }

    /// The same values, with no reduction pending.
    fn completed(&self) -> Result<Array> {
        let (pool, Form { dtype, shape, layout, .. }) = (&self.pool, &*self.form);
        let block = self.block()?.clone();
        self.agree_on_gather()?;
        let extents = shape.iter().map(|&extent| extent.into()).collect();
        let graph = trace(|inputs| Ok(vec![(inputs.tensor("array", extents, *dtype)?, None)]))?.graph;
        let result = Array::allocate(
            pool,
            Rc::new(Form::new(*dtype, shape.clone(), layout.completed(), pool)),
            GATHER,
        )?;
        let module =
            Module { results: vec![layout.completed()], ..pool.module(graph).with_inputs([layout.clone()]) };
        pool.run_once(GATHER, &module, &[block], &[result.block()?.clone()])?;
        Ok(result)
    }
}
