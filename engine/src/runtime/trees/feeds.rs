//! What a caller may pass for a `Tensor` or a `Dim`.

use ndarray::{ArrayBase, ArrayRef, Dimension};

use super::{
    argument::{Argument, Passing, TensorArgument},
    tree::{Feed, Inputs},
    walker::Walker,
};
use crate::{
    element::Element,
    runtime::arrays::{array::Array, host::Host, slice::Slice},
    trace::{dim::Dim, handle::Tensor},
};

impl Feed<Dim> for usize {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walker.leaf(Argument::Dim(*self));
    }

    fn to_traced(&self, leaves: &mut Inputs) -> Dim {
        leaves.dim()
    }
}

impl Feed<Vec<Dim>> for &[usize] {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walker.plain(self.len(), format_args!("a list of {}", self.len()));
        self.iter()
            .enumerate()
            .for_each(|(at, &size)| walker.field(at, |walker| walker.leaf(Argument::Dim(size))));
    }

    fn to_traced(&self, leaves: &mut Inputs) -> Vec<Dim> {
        self.iter().map(|_| leaves.dim()).collect()
    }
}

macro_rules! feeds_tensor {
    ([$($generics:tt)*] $ty:ty, |$fed:ident| $value:expr) => {
        impl<$($generics)*> Feed<Tensor> for $ty {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                let $fed = self;
                walker.leaf(Argument::Tensor(Passing::ByValue, $value));
            }

            fn to_traced(&self, leaves: &mut Inputs) -> Tensor {
                leaves.tensor()
            }
        }
    };
}

feeds_tensor!([] Array, |array| TensorArgument::Array(array));
feeds_tensor!([] & Array, |array| TensorArgument::Array(array));
feeds_tensor!([T: Element] T, |number| TensorArgument::Host(Host::number(number)));
feeds_tensor!([T: Element, D: Dimension] &ArrayRef<T, D>, |array| TensorArgument::Host(Host::new(array)));
feeds_tensor!([S: ndarray::Data<Elem: Element>, D: Dimension] &ArrayBase<S, D>, |array| TensorArgument::Host(Host::new(array)));

macro_rules! slice_feeds {
    ($($param:ty: $access:ident, <$($generic:ident)?> $borrow:ty;)*) => {$(
        impl<$($generic)?> Feed<$param> for Slice<$borrow> {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                walker.leaf(Argument::Tensor(Passing::$access, TensorArgument::Array(self)));
            }

            fn to_traced(&self, leaves: &mut Inputs) -> Tensor {
                leaves.tensor()
            }
        }
    )*};
}

slice_feeds! {
    Tensor: ByValue, <A> A;
    &'static Tensor: Read, <A> A;
    &'static mut Tensor: Update, <> &mut Array;
}
