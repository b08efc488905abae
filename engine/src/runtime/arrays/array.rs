//! Real data, sharded over a job's ranks.

use std::{
    cell::Cell,
    fmt::{self, Display},
    rc::Rc,
};

use ndarray::{ArrayViewD, Slice};

use super::{
    form::{Form, ShardRegion},
    host::Host,
};
use crate::{
    backend::executor::Block,
    boxes::Position,
    dtype::DType,
    element::Element,
    error::{Error, Result},
    runtime::pools::{lockstep::Claim, pool::Pool},
    trace::placement::Placement,
};

/// Real data, of which each rank of a job holds a shard on its device.
///
/// An array has one owner, so a step that takes it by `&mut` can update it where it lies.
pub struct Array {
    pub(crate) form: Rc<Form>,
    /// `None` if the array stands only for its shape.
    pub(crate) block: Option<Block>,
    /// Where the shard lies, if not as a program needs it.
    pub(crate) window: Option<ShardWindow>,
    /// Until the ranks have compared the values that the user gave it.
    pub(crate) claim: Cell<Option<Claim>>,
    /// Whether a plan may split it further.
    pub(crate) is_unplaced: bool,
    pub(crate) pool: Rc<Pool>,
}

/// The offset and the strides of a shard in its block, in elements.
pub(crate) struct ShardWindow {
    pub offset: usize,
    pub strides: Vec<usize>,
}

impl Array {
    /// The shape of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.form.shape
    }

    /// The shape of this rank's shard. Outside the array's sub-mesh, every extent is 0.
    pub fn local_shape(&self) -> &[usize] {
        &self.form.region.extents
    }

    /// The bytes of the whole array's elements.
    pub fn bytes(&self) -> usize {
        self.form.global_bytes()
    }

    /// The bytes of the elements in this rank's shard.
    pub fn local_bytes(&self) -> usize {
        self.local_shape().iter().product::<usize>() * self.dtype().bytes()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    /// How the array lies on the mesh, for people to read: `replicated`, or such as `dim 0 over tp`.
    pub fn placement(&self) -> String {
        self.form.layout.describe(&self.pool.mesh)
    }

    /// A new array with the same values and placement.
    pub fn copy(&self) -> Result<Array> {
        let copy = Array::copied(&self.pool, self.form.clone(), self.block()?, self.position(), "`copy`")?;
        copy.claim.set(self.claim.get());
        Ok(copy)
    }

    pub(crate) fn new(pool: &Rc<Pool>, form: Rc<Form>, block: Option<Block>) -> Array {
        Array { form, block, window: None, claim: Cell::new(None), is_unplaced: false, pool: pool.clone() }
    }

    /// An array with unspecified contents. Errors and audits say that it is from `origin`.
    pub(crate) fn allocate(pool: &Rc<Pool>, form: Rc<Form>, origin: impl Display + 'static) -> Result<Array> {
        let shown = form.clone();
        let purpose = move |mesh: &_| format!("an array of {} from {origin}", shown.describe(mesh));
        let block = pool.allocate(form.storage.bytes, purpose)?;
        Ok(Array::new(pool, form, Some(block)))
    }

    /// A copy of the shard that lies in `from` at `position`.
    pub(crate) fn copied(
        pool: &Rc<Pool>,
        form: Rc<Form>,
        from: &Block,
        position: Position,
        origin: impl Display + 'static,
    ) -> Result<Array> {
        let array = Array::allocate(pool, form, origin)?;
        pool.copy(from, array.block()?, &array.form.moves(position, array.position()))?;
        Ok(array)
    }

    /// Where the shard lies in its block.
    pub(crate) fn position(&self) -> Position<'_> {
        match &self.window {
            Some(ShardWindow { offset, strides }) => Position { offset: *offset, strides },
            None => self.form.storage.position(),
        }
    }

    pub(crate) fn from_global<T: Element>(
        pool: &Rc<Pool>,
        whole: ArrayViewD<T>,
        placement: &Placement,
    ) -> Result<Array> {
        let form = placed(pool, T::DTYPE, whole.shape(), placement)?;
        if form.layout.partial().is_some() {
            return Err(Error::new(
                "the parts of a pending reduction differ by rank: use `array_from_shard`",
            ));
        }
        let ShardRegion { starts, extents } = &form.region;
        let part = |dim: usize| Slice::from(starts[dim]..starts[dim] + extents[dim]);
        let shard = whole.slice_each_axis(|dim| part(dim.axis.index()));
        let claim = (pool.ranks.size() > 1)
            .then(|| Claim::new(&pool.ranks, None, Host::new(&whole).bytes()))
            .flatten();
        let array = Array::upload(pool, form, &Host::new(&shard))?;
        array.claim.set(claim);
        Ok(array)
    }

    pub(crate) fn from_shard<T: Element>(
        pool: &Rc<Pool>,
        shard: ArrayViewD<T>,
        shape: &[usize],
        placement: &Placement,
    ) -> Result<Array> {
        let form = placed(pool, T::DTYPE, shape, placement)?;
        if shard.shape() != form.region.extents {
            let (rank, whole, held) = (pool.rank(), form.describe(&pool.mesh), &form.region.extents);
            let given = shard.shape();
            return Err(Error::new(format!(
                "rank {rank}'s shard of {whole} has shape {held:?}, not {given:?}"
            )));
        }
        let (shard, replica) = (Host::new(&shard), form.layout.first_replica(&pool.mesh, pool.rank()));
        let array = Array::upload(pool, form, &shard)?;
        array.claim.set(Claim::new(&pool.ranks, Some(replica), shard.bytes()));
        Ok(array)
    }

    fn upload(pool: &Rc<Pool>, form: Form, shard: &Host) -> Result<Array> {
        let array = Array::allocate(pool, Rc::new(form), "the host")?;
        shard.write(pool, array.block()?, &array.form.storage.strides)?;
        Ok(array)
    }

    pub(crate) fn block(&self) -> Result<&Block> {
        let why = "an array that was made by `shapes` holds no data, and can only be given to `plan`";
        self.block.as_ref().ok_or_else(|| Error::new(why))
    }
}

pub(crate) fn placed(pool: &Pool, dtype: DType, shape: &[usize], placement: &Placement) -> Result<Form> {
    let layout = placement.resolve(shape.len(), dtype, &pool.mesh);
    let layout = layout.map_err(|cause| Error::new(format!("an array of {dtype}{shape:?}: {cause}")))?;
    Ok(Form::new(dtype, shape.to_vec(), layout, pool))
}

/// Shows the type, shape and placement, since the values may lie on other ranks.
impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.form.describe(&self.pool.mesh))
    }
}
