//! The trees that need no derive: tensors, plain values and the standard containers.

use std::collections::BTreeMap;

use super::{
    argument::{Argument, Passing},
    stored::Stored,
    tree::{Arrays, Data, Feed, Held, Inputs, Param, Tree, Visitor, visit_part},
    walker::Walker,
};
use crate::{
    code::Code,
    dtype::DType,
    error::Result,
    runtime::arrays::array::Array,
    trace::{dim::Dim, handle::Tensor, tensor::windows::WindowOptions},
};

/// The body of `Param` for a type that is passed by value. A blanket impl would overlap with references.
macro_rules! by_value {
    () => {
        type Held = Self;
        type Lent<'a> = Self;

        fn lend(held: &mut Held<Self>) -> Self {
            held.take()
        }
    };
}

impl Param for Dim {
    by_value!();
}

impl Param for Vec<Dim> {
    by_value!();
}

impl Param for Tensor {
    by_value!();
}

impl Tree for Tensor {
    type Data = Array;

    fn tensors(&self, walker: &mut Walker<Tensor>) {
        walker.leaf(*self);
    }

    fn to_data(&self, leaves: &mut Arrays) -> Array {
        leaves.0.next().expect("there is an array for each tensor that was walked")
    }

    fn rebuild(&self, leaves: &mut Inputs) -> Self {
        leaves.tensor()
    }

    fn stored(file: &mut Stored) -> Result<Self> {
        file.tensor()
    }
}

impl Data for Array {
    type Traced = Tensor;
}

impl<T: Tree> Param for &'static T {
    type Held = T;
    type Lent<'a> = &'a T;

    fn lend(held: &mut Held<T>) -> &T {
        held.borrow()
    }
}

impl<T: Tree> Param for &'static mut T {
    type Held = T;
    type Lent<'a> = &'a mut T;

    fn lend(held: &mut Held<T>) -> &mut T {
        held.borrow()
    }

    fn updates(held: &Held<T>, walker: &mut Walker<Tensor>) {
        held.0.iter().for_each(|tree| tree.tensors(walker));
    }
}

macro_rules! references {
    ($($access:ident: $($mutable:ident)?;)*) => {$(
        impl<T: Tree, D: Data<Traced = T>> Feed<&'static $($mutable)? T> for &$($mutable)? D {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                let first = walker.leaves.len();
                D::arguments(self, walker);
                for leaf in &mut walker.leaves[first..] {
                    if let Argument::Tensor(access, _) = leaf {
                        *access = Passing::$access;
                    }
                }
            }

            fn to_traced(&self, leaves: &mut Inputs) -> T {
                D::to_traced(self, leaves)
            }
        }
    )*};
}

references!(Read: ; Update: mut;);

/// Plain values, each with the method that gives its identity.
macro_rules! plain {
    ($identity:ident: $($ty:ty),*) => {$(
        impl Param for $ty {
            by_value!();
        }

        impl Tree for $ty {
            type Data = Self;

            fn tensors(&self, walker: &mut Walker<Tensor>) {
                walker.plain(self.$identity(), self);
            }

            fn to_data(&self, _: &mut Arrays) -> Self {
                self.to_owned()
            }

            fn rebuild(&self, _: &mut Inputs) -> Self {
                self.to_owned()
            }
        }

        impl Data for $ty {
            type Traced = Self;
        }

        impl Feed<$ty> for $ty {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                walker.plain(self.$identity(), self);
            }

            fn to_traced(&self, _: &mut Inputs) -> Self {
                self.to_owned()
            }
        }
    )*};
}

plain!(to_owned: (), bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, Code, DType, WindowOptions);
plain!(to_bits: f32, f64);
plain!(as_str: String);

impl<T: Tree> Param for Option<T> {
    by_value!();
}

impl<T: Tree> Tree for Option<T> {
    type Data = Option<T::Data>;

    fn tensors(&self, walker: &mut Walker<Tensor>) {
        walker.plain(self.is_some(), self.as_ref().map(|_| ..));
        self.iter().for_each(|tree| tree.tensors(walker));
    }

    fn to_data(&self, leaves: &mut Arrays) -> Self::Data {
        self.as_ref().map(|tree| tree.to_data(leaves))
    }

    fn rebuild(&self, leaves: &mut Inputs) -> Self {
        self.as_ref().map(|tree| tree.rebuild(leaves))
    }

    fn parts(&mut self, walker: &mut Walker<()>, visit: &mut Visitor) {
        self.iter_mut().for_each(|tree| visit_part(tree, walker, visit));
    }

    fn stored(file: &mut Stored) -> Result<Self> {
        file.optional(T::stored)
    }
}

impl<D: Data> Data for Option<D> {
    type Traced = Option<D::Traced>;
}

impl<T: Tree, F: Feed<T>> Feed<Option<T>> for Option<F> {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walker.plain(self.is_some(), self.as_ref().map(|_| ..));
        self.iter().for_each(|fed| fed.arguments(walker));
    }

    fn to_traced(&self, leaves: &mut Inputs) -> Option<T> {
        self.as_ref().map(|fed| fed.to_traced(leaves))
    }
}

impl<T: Tree> Param for Vec<T> {
    by_value!();
}

impl<T: Tree> Tree for Vec<T> {
    type Data = Vec<T::Data>;

    fn tensors(&self, walker: &mut Walker<Tensor>) {
        walker.plain(self.len(), format_args!("a list of {}", self.len()));
        self.iter().enumerate().for_each(|(i, tree)| walker.field(i, |walker| tree.tensors(walker)));
    }

    fn to_data(&self, leaves: &mut Arrays) -> Self::Data {
        self.iter().map(|tree| tree.to_data(leaves)).collect()
    }

    fn rebuild(&self, leaves: &mut Inputs) -> Self {
        self.iter().map(|tree| tree.rebuild(leaves)).collect()
    }

    fn parts(&mut self, walker: &mut Walker<()>, visit: &mut Visitor) {
        self.iter_mut()
            .enumerate()
            .for_each(|(i, tree)| walker.field(i, |walker| visit_part(tree, walker, visit)));
    }

    fn stored(file: &mut Stored) -> Result<Self> {
        (0..file.list_len()?).map(|i| file.field(i, T::stored)).collect()
    }
}

impl<D: Data> Data for Vec<D> {
    type Traced = Vec<D::Traced>;
}

impl<T: Tree, F: Feed<T>> Feed<Vec<T>> for Vec<F> {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walker.plain(self.len(), format_args!("a list of {}", self.len()));
        self.iter().enumerate().for_each(|(i, fed)| walker.field(i, |walker| fed.arguments(walker)));
    }

    fn to_traced(&self, leaves: &mut Inputs) -> Vec<T> {
        self.iter().map(|fed| fed.to_traced(leaves)).collect()
    }
}

impl<T: Tree> Param for BTreeMap<String, T> {
    by_value!();
}

impl<T: Tree> Tree for BTreeMap<String, T> {
    type Data = BTreeMap<String, T::Data>;

    fn tensors(&self, walker: &mut Walker<Tensor>) {
        walk_entries(self, walker, T::tensors);
    }

    fn to_data(&self, leaves: &mut Arrays) -> Self::Data {
        self.iter().map(|(key, tree)| (key.clone(), tree.to_data(leaves))).collect()
    }

    fn rebuild(&self, leaves: &mut Inputs) -> Self {
        self.iter().map(|(key, tree)| (key.clone(), tree.rebuild(leaves))).collect()
    }

    fn parts(&mut self, walker: &mut Walker<()>, visit: &mut Visitor) {
        self.iter_mut().for_each(|(key, tree)| walker.field(key, |walker| visit_part(tree, walker, visit)));
    }
}

impl<D: Data> Data for BTreeMap<String, D> {
    type Traced = BTreeMap<String, D::Traced>;
}

impl<T: Tree, F: Feed<T>> Feed<BTreeMap<String, T>> for BTreeMap<String, F> {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        walk_entries(self, walker, F::arguments);
    }

    fn to_traced(&self, leaves: &mut Inputs) -> BTreeMap<String, T> {
        self.iter().map(|(key, fed)| (key.clone(), fed.to_traced(leaves))).collect()
    }
}

fn walk_entries<'a, V, L>(
    map: &'a BTreeMap<String, V>,
    walker: &mut Walker<L>,
    walk: fn(&'a V, &mut Walker<L>),
) {
    walker.plain(map.len(), format_args!("a map of {}", map.len()));
    for (key, value) in map {
        walker.plain(key, key);
        walker.field(key, |walker| walk(value, walker));
    }
}

macro_rules! tuple {
    ($($i:tt $tree:ident $fed:ident),*) => {
        impl<$($tree: Tree),*> Param for ($($tree,)*) {
            by_value!();
        }

        impl<$($tree: Tree),*> Tree for ($($tree,)*) {
            type Data = ($($tree::Data,)*);

            fn tensors(&self, walker: &mut Walker<Tensor>) {
                $(walker.field($i, |walker| self.$i.tensors(walker));)*
            }

            fn to_data(&self, leaves: &mut Arrays) -> Self::Data {
                ($(self.$i.to_data(leaves),)*)
            }

            fn rebuild(&self, leaves: &mut Inputs) -> Self {
                ($(self.$i.rebuild(leaves),)*)
            }

            fn parts(&mut self, walker: &mut Walker<()>, visit: &mut Visitor) {
                $(walker.field($i, |walker| visit_part(&mut self.$i, walker, visit));)*
            }

            fn stored(file: &mut Stored) -> Result<Self> {
                Ok(($(file.field($i, $tree::stored)?,)*))
            }
        }

        impl<$($fed: Data),*> Data for ($($fed,)*) {
            type Traced = ($($fed::Traced,)*);
        }

        impl<$($tree: Tree, $fed: Feed<$tree>),*> Feed<($($tree,)*)> for ($($fed,)*) {
            fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
                $(walker.field($i, |walker| self.$i.arguments(walker));)*
            }

            fn to_traced(&self, leaves: &mut Inputs) -> ($($tree,)*) {
                ($(self.$i.to_traced(leaves),)*)
            }
        }
    };
}

tuple!(0 A FA);
tuple!(0 A FA, 1 B FB);
tuple!(0 A FA, 1 B FB, 2 C FC);
tuple!(0 A FA, 1 B FB, 2 C FC, 3 D FD);
tuple!(0 A FA, 1 B FB, 2 C FC, 3 D FD, 4 E FE);
tuple!(0 A FA, 1 B FB, 2 C FC, 3 D FD, 4 E FE, 5 F FF);
