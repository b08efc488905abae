//! The traits of a tree in its traced and its real form, and of what a step takes and returns.

use std::{any::Any, fmt::Display, vec};

use super::{
    argument::{Argument, TensorArgument},
    stored::Stored,
    walker::Walker,
};
use crate::{
    error::{Error, Result},
    runtime::arrays::array::Array,
    trace::{dim::Dim, handle::Tensor},
};

/// A structure of tensors and plain values, as a traced function sees it.
///
/// [`Tensor`], plain values (integers, floats, `bool`, `String`, [`DType`](crate::DType)), and any `Option`,
/// `Vec`, tuple or `BTreeMap<String, _>` of trees are trees. Make your own with `#[derive(Tree)]`; implementing the trait by hand
/// is not supported. Each tensor has a path of field names and positions, such as `layers.0.up`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tree of tensors and plain values",
    note = "put `#[derive(Tree)]` on your own types, and write their tensors as a parameter `<T = Tensor>`"
)]
pub trait Tree: Param<Held = Self> + Sized {
    /// The same structure with an [`Array`] for each tensor.
    type Data: Data<Traced = Self>;
    #[doc(hidden)]
    fn tensors(&self, walker: &mut Walker<Tensor>);
    #[doc(hidden)]
    fn to_data(&self, leaves: &mut Arrays) -> Self::Data;
    #[doc(hidden)]
    fn rebuild(&self, leaves: &mut Inputs) -> Self;
    /// Walks the parts within it.
    #[doc(hidden)]
    fn parts(&mut self, _walker: &mut Walker<()>, _visit: &mut Visitor) {}
    #[doc(hidden)]
    fn stored(file: &mut Stored) -> Result<Self> {
        Err(file.lacks_value())
    }

    /// Each tensor with its path. Trees of one structure list theirs in one order.
    fn named_tensors(&self) -> Vec<(String, Tensor)> {
        let mut walker = Walker::with_paths();
        self.tensors(&mut walker);
        walker.paths.into_iter().zip(walker.leaves).collect()
    }

    /// The paths that match `pattern`, in which `*` stands for any text. Matching none is an error.
    fn matching_paths(&self, pattern: &str) -> Result<Vec<String>> {
        let paths: Vec<_> = self.named_tensors().into_iter().map(|(path, _)| path).collect();
        Ok(crate::pattern::select(pattern, &paths)?.into_iter().map(|at| paths[at].clone()).collect())
    }

    /// The same structure, with what `change` makes of each path and tensor, in the order of
    /// [`named_tensors`](Tree::named_tensors).
    fn map_tensors(&self, mut change: impl FnMut(&str, Tensor) -> Tensor) -> Self {
        let changed = self.named_tensors().into_iter().map(|(path, tensor)| change(&path, tensor));
        self.rebuild(&mut Inputs::new(changed.collect(), Vec::new()))
    }

    /// As [`map_tensors`](Tree::map_tensors), with the tensor at the same path of `other` too, which must have the same paths:
    /// `weights.zip_tensors(&gradients, |_, w, g| w - 0.1 * g)`.
    #[track_caller]
    fn zip_tensors(&self, other: &Self, mut change: impl FnMut(&str, Tensor, Tensor) -> Tensor) -> Self {
        let (own, others) = (self.named_tensors(), other.named_tensors());
        let path = |list: &[(String, Tensor)], at: usize| {
            list.get(at).map_or("nothing".into(), |one| format!("`{}`", one.0))
        };
        if let Some(at) = (0..own.len().max(others.len())).find(|&at| path(&own, at) != path(&others, at)) {
            let failed = Tensor::mistake(
                "zip_tensors",
                format!("one tree has {} where the other has {}", path(&own, at), path(&others, at)),
            );
            return self.map_tensors(|_, _| failed);
        }
        let changed = own.into_iter().zip(others).map(|((path, a), (_, b))| change(&path, a, b));
        self.rebuild(&mut Inputs::new(changed.collect(), Vec::new()))
    }

    /// Lets `work` change each part of the tree that has the type `P`, and tells it that part's path:
    /// `model.visit(|_, norm: &mut LayerNorm| norm.eps = 1e-12)`.
    fn visit<P: Tree>(&mut self, mut work: impl FnMut(&str, &mut P)) {
        let mut visit = |path: &str, part: &mut dyn Any| {
            part.downcast_mut().into_iter().for_each(|part| work(path, part))
        };
        visit_part(self, &mut Walker::with_paths(), &mut visit);
    }
}

/// Is given each part of a tree with its path.
pub type Visitor<'a> = dyn FnMut(&str, &mut dyn Any) + 'a;

/// Visits `tree`, and then the parts within it.
pub fn visit_part(tree: &mut impl Tree, walker: &mut Walker<()>, visit: &mut Visitor) {
    visit(walker.path(), tree);
    tree.parts(walker, visit);
}

/// A structure of arrays and plain values: the real form of a [`Tree`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a tree of arrays and plain values")]
pub trait Data: Feed<<Self as Data>::Traced> + 'static {
    /// The same structure with a [`Tensor`] for each array.
    type Traced: Tree<Data = Self>;

    /// Each array with its path, in the order of [`Tree::named_tensors`].
    fn named_arrays(&self) -> Vec<(String, &Array)> {
        let mut walker = Walker::with_paths();
        self.arguments(&mut walker);
        let array = |(path, leaf)| match leaf {
            Argument::Tensor(_, TensorArgument::Array(array)) => Some((path, array)),
            _ => None,
        };
        walker.paths.into_iter().zip(walker.leaves).filter_map(array).collect()
    }
}

/// What a traced function may take: a [`Tree`] by value, by `&` or by `&mut`, or a [`Dim`].
#[diagnostic::on_unimplemented(
    message = "a step cannot take `{Self}`",
    note = "a parameter is a tree (by value, `&` or `&mut`) or a `Dim`"
)]
pub trait Param: 'static {
    /// What the tracer holds while the function runs.
    #[doc(hidden)]
    type Held;
    /// What the function receives.
    #[doc(hidden)]
    type Lent<'a>;
    #[doc(hidden)]
    fn lend(held: &mut Held<Self::Held>) -> Self::Lent<'_>;
    /// Walks the tensors that the function may replace.
    #[doc(hidden)]
    fn updates(_held: &Held<Self::Held>, _walker: &mut Walker<Tensor>) {}
}

/// What a caller may pass for the parameter `P`.
///
/// | Parameter | The caller passes |
/// |---|---|
/// | `Tensor` | `&Array`, `&` an ndarray that holds the global value, or a number |
/// | `&Mlp`, `&mut Mlp` | `&Mlp<Array>`, `&mut Mlp<Array>` |
/// | `Batch`, by value | a `Batch` of anything that feeds a `Tensor` |
/// | `Dim`, `Vec<Dim>` | a `usize`, a `&[usize]` |
/// | a plain value | the same; each new value is traced and compiled anew |
#[diagnostic::on_unimplemented(message = "`{Self}` cannot be passed for a parameter of type `{P}`")]
pub trait Feed<P: Param> {
    #[doc(hidden)]
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>);
    #[doc(hidden)]
    fn to_traced(&self, leaves: &mut Inputs) -> P::Held;
}

/// What a traced function may return: a [`Tree`], or a `Result` of one.
#[diagnostic::on_unimplemented(
    message = "a traced function returns a tree or a `Result` of one, not `{Self}`"
)]
pub trait Output: 'static {
    /// What the caller gets: the tree, with an [`Array`] for each tensor.
    type Data: Data;
    #[doc(hidden)]
    fn into_tree(self) -> Result<<Self::Data as Data>::Traced>;
}

impl<T: Tree> Output for T {
    type Data = T::Data;

    fn into_tree(self) -> Result<T> {
        Ok(self)
    }
}

impl<T: Tree, E: Display + 'static> Output for Result<T, E> {
    type Data = T::Data;

    fn into_tree(self) -> Result<T> {
        self.map_err(Error::new)
    }
}

/// One argument of a traced function, which is lent to it or given away once.
pub struct Held<T>(pub(super) Option<T>);

impl<T> Held<T> {
    pub(crate) fn new(value: T) -> Self {
        Held(Some(value))
    }

    /// Gives the argument away.
    pub fn take(&mut self) -> T {
        self.0.take().expect("an argument is passed once")
    }

    pub(super) fn borrow(&mut self) -> &mut T {
        self.0.as_mut().expect("a lent argument is never given away")
    }
}

/// The tensors of `tree`, in the order of its walk.
pub(crate) fn leaves(tree: &impl Tree) -> Vec<Tensor> {
    let mut walker = Walker::new();
    tree.tensors(&mut walker);
    walker.leaves
}

/// The arrays that fill a tree, in the order of its walk.
pub struct Arrays(pub(super) vec::IntoIter<Array>);

/// The real form of `tree`, given an array for each of its tensors.
pub(crate) fn fill<T: Tree>(tree: &T, arrays: Vec<Array>) -> T::Data {
    tree.to_data(&mut Arrays(arrays.into_iter()))
}

/// The traced values that stand for a call's arguments, in the order of their walk.
pub struct Inputs {
    tensors: vec::IntoIter<Tensor>,
    dims: vec::IntoIter<Dim>,
}

impl Inputs {
    pub(crate) fn new(tensors: Vec<Tensor>, dims: Vec<Dim>) -> Self {
        Inputs { tensors: tensors.into_iter(), dims: dims.into_iter() }
    }

    pub(crate) fn tensor(&mut self) -> Tensor {
        self.tensors.next().expect("there is an input for each tensor that was walked")
    }

    pub(crate) fn dim(&mut self) -> Dim {
        self.dims.next().expect("there is an input for each size that was walked")
    }
}
