//! Parts of an array, as arguments that are read or updated without making an array of their own.

use std::{
    cell::Cell,
    marker::PhantomData,
    ops::{Deref, Range},
    rc::Rc,
};

use super::{
    array::{Array, ShardWindow},
    form::Form,
};
use crate::error::{Error, Result};

/// Part of an [`Array`], which it borrows as `A`: `&Array` or `&mut Array`.
///
/// It feeds a `Tensor` or a `&Tensor` and, if it borrows mutably, a `&mut Tensor`. A call copies it in, and
/// out again if it is updated. Otherwise it reads as an array does.
#[derive(Debug)]
pub struct Slice<A> {
    part: Array,
    borrows: PhantomData<A>,
}

impl Array {
    /// Every `step`th position of `range` along `dim`, which no mesh axis may split.
    pub fn slice(&self, dim: usize, range: Range<usize>, step: usize) -> Result<Slice<&Array>> {
        Slice::new(self, dim, range, step)
    }

    /// As [`Array::slice`], for a step to update.
    pub fn slice_mut(&mut self, dim: usize, range: Range<usize>, step: usize) -> Result<Slice<&mut Array>> {
        Slice::new(self, dim, range, step)
    }
}

impl<A> Slice<A> {
    /// A slice of this slice.
    pub fn slice(self, dim: usize, range: Range<usize>, step: usize) -> Result<Self> {
        Slice::new(&self.part, dim, range, step)
    }

    fn new(whole: &Array, dim: usize, range: Range<usize>, step: usize) -> Result<Self> {
        let Form { dtype, shape, layout, .. } = &*whole.form;
        let why = match shape.get(dim) {
            None => "it has no such dimension",
            Some(_) if layout.axes(dim).any(|axis| whole.pool.mesh.sizes()[axis] > 1) => {
                "a mesh axis splits it"
            }
            Some(&size) if range.start > range.end || range.end > size => "the range does not fit",
            Some(_) if step == 0 => "the step is 0",
            Some(_) => {
                let (position, mut shape) = (whole.position(), shape.clone());
                let mut window = ShardWindow { offset: position.offset, strides: position.strides.into() };
                shape[dim] = range.len().div_ceil(step);
                window.offset += range.start * window.strides[dim];
                window.strides[dim] *= step.min(range.len().max(1));
                let form = Rc::new(Form::new(*dtype, shape, layout.clone(), &whole.pool));
                let claim = Cell::new(whole.claim.get());
                let part = Array {
                    window: Some(window),
                    claim,
                    ..Array::new(&whole.pool, form, whole.block.clone())
                };
                return Ok(Slice { part, borrows: PhantomData });
            }
        };
        Err(Error::new(format!("cannot slice {range:?} by {step} along dimension {dim} of {whole:?}: {why}")))
    }
}

impl<A> Deref for Slice<A> {
    type Target = Array;

    fn deref(&self) -> &Array {
        &self.part
    }
}
