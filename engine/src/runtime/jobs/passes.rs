//! A function's forward and backward pass as two steps.

use std::{marker::PhantomData, panic::Location, rc::Rc};

use super::job::Job;
use crate::{
    error::{Error, Result},
    runtime::{
        arrays::array::Array,
        steps::{
            step::{Step, Traceable},
            variant::Delivery,
        },
        trees::{
            argument::Argument,
            tree::{self, Arrays, Data, Feed, Held, Inputs, Param, Tree, leaves},
            walker::Walker,
        },
    },
    trace::{gradient::detached::Backward, handle::Tensor},
};

/// What a forward pass leaves for its backward pass.
type Record<X> = (Vec<Tensor>, Recipe<X>);
type ForwardStep<P, X, R> = Step<(&'static P, X), Result<(R, Record<X>)>>;
type BackwardStep<P, X, R> = Step<(&'static P, &'static Record<X>, R), Result<(P, X)>>;

/// The forward and the backward pass of a function of parameters `P` and inputs `X`, as two steps between which
/// host code can run. [`Job::passes`] makes them.
///
/// The values that the backward pass needs stay in the forward step's memory, so each forward pass overwrites those of
/// the one before. Other steps leave them alone.
pub struct Passes<P: Tree, X: Tree, R: Tree> {
    forward: ForwardStep<P, X, R>,
    backward: BackwardStep<P, X, R>,
    /// Stands for this pair of steps.
    identity: Rc<()>,
    /// How many forward passes were started, and what the latest saved if it succeeded.
    calls: u64,
    record: Option<(Vec<Array>, Recipe<X>)>,
}

/// Proof of a forward pass. It borrows the parameters, as the backward pass must find them unchanged.
pub struct Saved<'a, D> {
    parameters: &'a D,
    identity: Rc<()>,
    call: u64,
}

impl Job {
    /// Makes the two passes of `function`. Each is traced and compiled at its first call.
    #[track_caller]
    pub fn passes<P: Tree, X: Tree, R: Tree>(
        &self,
        function: impl Fn(&P, X) -> R + Send + Sync + 'static,
    ) -> Passes<P, X, R> {
        let line = Location::caller();
        Passes {
            forward: Step::new(self.pool.clone(), ForwardPass(function, PhantomData), line)
                .names(["parameters", "inputs"]),
            backward: Step::new(self.pool.clone(), BackwardPass, line).names([
                "parameters",
                "saved",
                "gradients",
            ]),
            identity: Rc::default(),
            calls: 0,
            record: None,
        }
    }
}

impl<P: Tree, X: Tree, R: Tree> Passes<P, X, R> {
    /// Calls the function, as [`Step::run`] does.
    pub fn forward<'a>(
        &mut self,
        parameters: &'a P::Data,
        inputs: impl Feed<X>,
    ) -> Result<(R::Data, Saved<'a, P::Data>)> {
        (self.calls, self.record) = (self.calls + 1, None);
        let (tree, mut arrays) = self.forward.start(&(parameters, inputs), Delivery::Lend)?;
        for result in &mut arrays[..leaves(&tree.0).len()] {
            *result = result.copy()?;
        }
        let (results, record) = tree::fill(tree, arrays);
        self.record = Some(record);
        Ok((results, Saved { parameters, identity: self.identity.clone(), call: self.calls }))
    }

    /// From the `gradients` of the results of the latest forward pass, gives those of its parameters and its inputs.
    pub fn backward(
        &mut self,
        saved: &Saved<P::Data>,
        gradients: impl Feed<R>,
    ) -> Result<(P::Data, X::Data)> {
        if !Rc::ptr_eq(&saved.identity, &self.identity) {
            return Err(Error::new(
                "`backward` was given the saved values of another function's forward pass",
            ));
        }
        let (call, latest) = (saved.call, self.calls);
        let record = self.record.as_ref().filter(|_| call == latest).ok_or_else(|| {
            Error::new(format!(
                "the saved values of forward pass {call} were overwritten by forward pass {latest}"
            ))
        })?;
        self.backward.run(saved.parameters, record, gradients)
    }
}

struct ForwardPass<F, R>(F, PhantomData<fn() -> R>);

impl<P: Tree, X: Tree, R: Tree, F> Traceable<(&'static P, X), Result<(R, Record<X>)>> for ForwardPass<F, R>
where
    F: Fn(&P, X) -> R + Send + Sync + 'static,
{
    fn trace(&self, held: &mut (Held<P>, Held<X>)) -> Result<(R, Record<X>)> {
        let (parameters, inputs) = (held.0.take(), held.1.take());
        let results = self.0(&parameters, inputs.map_tensors(|_, tensor| tensor));
        let (backward, saved) = Backward::detach(&leaves(&results), &leaves(&parameters), &leaves(&inputs))?;
        Ok((results, (saved, Recipe(Rc::new((backward, inputs))))))
    }
}

struct BackwardPass;

impl<P: Tree, X: Tree, R: Tree> Traceable<(&'static P, &'static Record<X>, R), Result<(P, X)>>
    for BackwardPass
{
    fn trace(&self, held: &mut (Held<P>, Held<Record<X>>, Held<R>)) -> Result<(P, X)> {
        let (parameters, (saved, recipe), given) = (held.0.take(), held.1.take(), held.2.take());
        let (backward, inputs) = &*recipe.0;
        let gradients = backward.attach(&leaves(&parameters), &saved, &leaves(&given))?;
        let mut gradients = Inputs::new(gradients, Vec::new());
        Ok((parameters.rebuild(&mut gradients), inputs.rebuild(&mut gradients)))
    }
}

/// A backward pass and the structure of the inputs. It passes from one step to the other as a plain value.
struct Recipe<X>(Rc<(Backward, X)>);

impl<X: Tree> Recipe<X> {
    fn walk<L>(&self, walker: &mut Walker<L>) {
        let ((backward, inputs), mut shapes) = (&*self.0, Walker::new());
        inputs.tensors(&mut shapes);
        walker.plain((backward.digest, shapes.structure), format_args!("the pass {:016x}", backward.digest));
    }
}

impl<X: Tree> Param for Recipe<X> {
    type Held = Self;
    type Lent<'a> = Self;

    fn lend(held: &mut Held<Self>) -> Self {
        held.take()
    }
}

impl<X: Tree> Tree for Recipe<X> {
    type Data = Self;

    fn tensors(&self, walker: &mut Walker<Tensor>) {
        self.walk(walker);
    }

    fn to_data(&self, _: &mut Arrays) -> Self {
        Recipe(self.0.clone())
    }

    fn rebuild(&self, _: &mut Inputs) -> Self {
        Recipe(self.0.clone())
    }
}

impl<X: Tree> Data for Recipe<X> {
    type Traced = Self;
}

impl<X: Tree> Feed<Self> for Recipe<X> {
    fn arguments<'a>(&'a self, walker: &mut Walker<Argument<'a>>) {
        self.walk(walker);
    }

    fn to_traced(&self, _: &mut Inputs) -> Self {
        Recipe(self.0.clone())
    }
}
