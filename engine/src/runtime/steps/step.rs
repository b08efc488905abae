//! A compiled function, and the typed front of its calls.

use std::{panic::Location, rc::Rc};

use super::{call::Variants, op_info::OpInfo, plan::Plan, trace::Outcome, variant::Delivery};
use crate::{
    error::Result,
    ir::size::Size,
    passes::options::{MemoryLimit, Pipeline},
    runtime::{
        arrays::array::Array,
        pools::pool::Pool,
        trees::{
            argument::Argument,
            audit::{Holdings, Owner},
            tree::{self, Data, Feed, Held, Inputs, Output, Param},
            walker::Walker,
        },
    },
    trace::{handle::Tensor, tensor::custom::Operation},
};

/// The parameters of a traced function: a tuple of up to eight [`Param`]s.
pub trait Params: 'static {
    #[doc(hidden)]
    type Held;
    #[doc(hidden)]
    const COUNT: usize;
    #[doc(hidden)]
    fn updates(held: &Self::Held) -> Walker<Tensor>;
}

/// A function or closure that takes the parameters `P` and returns `R`.
///
/// It runs only while it is traced, so it may not capture anything that could change between calls.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be traced",
    note = "a step is a function of up to eight parameters, with their types written out, that captures only \
            owned, thread-safe values"
)]
pub trait Traceable<P: Params, R>: Send + Sync + 'static {
    #[doc(hidden)]
    fn trace(&self, held: &mut P::Held) -> R;
}

type TracedResult<R> = <<R as Output>::Data as Data>::Traced;

/// A compiled function, made by [`Job::step`](crate::Job::step). All ranks call it together.
///
/// The first call traces and compiles the function. Later calls replay that work for as long as the
/// arguments keep their structure, plain values, types, placements and the sizes that do not
/// [`vary`](Step::vary); any other arguments compile another variant.
pub struct Step<P: Params, R: Output> {
    function: Box<dyn Traceable<P, R>>,
    variants: Variants<TracedResult<R>>,
    /// What the last `view` lent.
    viewed: Option<R::Data>,
}

impl<P: Params, R: Output> Step<P, R> {
    pub(crate) fn new(
        pool: Rc<Pool>,
        function: impl Traceable<P, R>,
        line: &'static Location<'static>,
    ) -> Self {
        let variants = Variants::new(pool, P::COUNT, line);
        Step { function: Box::new(function), variants, viewed: None }
    }

    /// Names the parameters, for paths such as `batch.x`. Without names they are `0`, `1` and so on.
    #[must_use]
    pub fn names<S: Into<String>>(mut self, names: impl IntoIterator<Item = S>) -> Self {
        self.variants.declare().names = names.into_iter().map(Into::into).collect();
        self
    }

    /// Lets dimension `dim` of the tensors at `path` be any value of `size` without compiling again.
    ///
    /// `*` in the path matches any text. Sizes with one name are one size, and must be equal in each call.
    #[must_use]
    pub fn vary(mut self, path: &str, dim: usize, size: &Size) -> Self {
        self.variants.declare().varied.push((path.into(), dim, size.clone()));
        self
    }

    /// Gives the [`Dim`](crate::Dim) parameter at `path` its name and range.
    ///
    /// Without one it has no bound, which is enough unless the size of a buffer depends on it.
    #[must_use]
    pub fn size(mut self, path: &str, size: &Size) -> Self {
        self.variants.declare().sized.push((path.into(), size.clone()));
        self
    }

    /// Takes only a plan in which a rank's arguments, results and scratch space fit in `bytes`.
    /// Activations are recomputed where that is needed or cheaper. If there is no such plan, the error gives the
    /// smallest limit that would do.
    #[must_use]
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        let uncounted = self.variants.pool.target.runtime_bytes;
        self.variants.declare().options.memory_limit =
            Some(MemoryLimit { bytes: bytes.saturating_add(uncounted), uncounted });
        self
    }

    /// As [`memory_limit`](Step::memory_limit), but `bytes` must also hold what CUDA and its libraries take on a GPU. So it
    /// bounds the plan's [`peak`](Plan::peak).
    #[must_use]
    pub fn peak_limit(mut self, bytes: usize) -> Self {
        self.variants.declare().options.memory_limit = Some(MemoryLimit { bytes, uncounted: 0 });
        self
    }

    /// Cuts the function into stages, each of which runs on its own ranks.
    ///
    /// A [plan](Step::plan) for arrays without data also says which stage holds each, so that
    /// [`Create::follow`](crate::Create::follow) makes them there alone. Results lie on every stage.
    #[must_use]
    pub fn pipeline(mut self, pipeline: Pipeline) -> Self {
        self.variants.declare().options.pipeline = Some(pipeline);
        self
    }

    /// Splits the queries and the keys of every [`attention`](Tensor::attention) over the mesh axis named `axis`,
    /// forward and backward. The keys and values go round a ring, and all ranks get the same share of causal work.
    ///
    /// Split the sequence where it enters, with [`keep_sharded`](Tensor::keep_sharded), so that the other ops follow.
    #[must_use]
    pub fn context_parallel(mut self, axis: &str) -> Self {
        self.variants.declare().options.context_axis = Some(axis.into());
        self
    }

    /// Has each argument that is split over the mesh axis named `axis` stay so in all that is computed from it, as
    /// [`Tensor::keep_sharded`] does. For weights this is tensor parallelism: they are never gathered, however large the batch.
    #[must_use]
    pub fn keep_sharded(mut self, axis: &str) -> Self {
        self.variants.declare().options.kept_axes.push(axis.into());
        self
    }

    /// Saves only what goes into each [`scope`](crate::scope) that matches `pattern`, and computes the rest again
    /// in the backward pass. `*` matches any text, and the pattern must match something.
    #[must_use]
    pub fn recompute(mut self, pattern: &str) -> Self {
        self.variants.declare().options.recomputed.push(pattern.into());
        self
    }

    /// Parks saved activations in pinned host memory until the backward pass needs them: as many as the link to the
    /// host can carry while the step computes.
    #[must_use]
    pub fn offload(mut self) -> Self {
        self.variants.declare().options.offload = true;
        self
    }

    /// Runs `plan` as it is, instead of searching again. It must be a plan of this function, for arguments
    /// that lie as these do.
    #[must_use]
    pub fn follow(mut self, plan: &Plan) -> Self {
        self.variants.declare().options.solution = Some(plan.solution.clone());
        self
    }

    /// Lets results keep a pending reduction, for a later step or a gather to complete. The step then computes on
    /// each rank's part of a sum as DTensor does, so it may also multiply or divide the parts instead of their sum.
    #[must_use]
    pub fn keep_pending(mut self) -> Self {
        self.variants.declare().options.keep_pending = true;
        self
    }

    /// In this step only, lets the planner run `rule` in the place of the [`Operation`] that has its name.
    #[must_use]
    pub fn rule(mut self, rule: Operation) -> Self {
        self.variants.declare().options.rules.push(std::sync::Arc::new(rule));
        self
    }

    /// Keeps at most `count` variants, 16 by default. A further one replaces the one that was called longest ago.
    #[must_use]
    pub fn most_variants(mut self, count: usize) -> Self {
        self.variants.declare().most_variants = count;
        self
    }

    /// Leaves the ops that fail `predicate` out of CUDA graphs. Their kernels, with any ops that are fused into
    /// those, are launched between the graphs. The results have the same bits.
    #[must_use]
    pub fn capture_if(mut self, predicate: impl Fn(&OpInfo) -> bool + 'static) -> Self {
        self.variants.declare().capture_if = Some(Box::new(predicate));
        self
    }

    /// Calls the function. Gives the tree that it returned when it was traced, and an array for each tensor of that.
    pub(crate) fn start(
        &mut self,
        arguments: &impl ArgumentTuple<P>,
        delivery: Delivery,
    ) -> Result<(&TracedResult<R>, Vec<Array>)> {
        let walk = |names: &[String], walker: &mut _| arguments.arguments(names, walker);
        let trace = |inputs| trace(&*self.function, arguments, inputs);
        self.variants.call(&walk, &trace, delivery)
    }

    fn call(&mut self, arguments: &impl ArgumentTuple<P>, delivery: Delivery) -> Result<R::Data> {
        self.start(arguments, delivery).map(|(tree, arrays)| tree::fill(tree, arrays))
    }

    fn lend(&mut self, arguments: &impl ArgumentTuple<P>) -> Result<&R::Data> {
        self.viewed = None;
        let results = self.call(arguments, Delivery::Lend)?;
        Ok(self.viewed.insert(results))
    }

    fn describe(&self, arguments: &impl ArgumentTuple<P>) -> Result<Plan> {
        let walk = |names: &[String], walker: &mut _| arguments.arguments(names, walker);
        self.variants.plan(&walk, &|inputs| trace(&*self.function, arguments, inputs))
    }
}

impl<P: Params, R: Output> Owner for Step<P, R> {
    fn holdings(&self, name: usize, into: &mut Holdings) {
        into.0.extend(
            self.variants.blocks().map(|block| (format!("memory of the step `{name}`"), Some(block.clone()))),
        );
        self.viewed.holdings(name, into);
    }
}

/// Calls the function on traced inputs, and notes what it did to its `&mut` arguments.
fn trace<P: Params, R: Output>(
    function: &dyn Traceable<P, R>,
    arguments: &impl ArgumentTuple<P>,
    mut inputs: Inputs,
) -> Result<Outcome<TracedResult<R>>> {
    let mut held = arguments.to_traced(&mut inputs);
    let before = P::updates(&held);
    let tree = function.trace(&mut held).into_tree()?;
    Ok(Outcome { results: tree::leaves(&tree), tree, before, after: P::updates(&held) })
}

/// The arguments of one call, as a tuple.
pub(crate) trait ArgumentTuple<P: Params> {
    fn arguments<'a>(&'a self, names: &[String], walker: &mut Walker<Argument<'a>>);
    fn to_traced(&self, inputs: &mut Inputs) -> P::Held;
}

macro_rules! arity {
    ($count:literal $(, $i:tt $name:ident $param:ident $fed:ident)*) => {
        #[allow(unused_variables, unused_mut, clippy::unused_unit, reason = "there may be no parameters")]
        const _: () = {
            impl<$($param: Param),*> Params for ($($param,)*) {
                type Held = ($(Held<$param::Held>,)*);
                const COUNT: usize = $count;

                fn updates(held: &Self::Held) -> Walker<Tensor> {
                    let mut walker = Walker::new();
                    $($param::updates(&held.$i, &mut walker);)*
                    walker
                }
            }

            // The first `Fn` bound infers the parameters; the second lets the tracer lend its locals.
            impl<Function, R, $($param: Param),*> Traceable<($($param,)*), R> for Function
            where
                Function: Fn($($param),*) -> R + for<'a> Fn($($param::Lent<'a>),*) -> R + Send + Sync + 'static,
            {
                fn trace(&self, held: &mut ($(Held<$param::Held>,)*)) -> R {
                    fn call<R, $($param),*>(f: impl Fn($($param),*) -> R, lent: ($($param,)*)) -> R {
                        f($(lent.$i),*)
                    }
                    call::<R, $($param::Lent<'_>),*>(self, ($($param::lend(&mut held.$i),)*))
                }
            }

            impl<$($param: Param, $fed: Feed<$param>),*> ArgumentTuple<($($param,)*)> for ($($fed,)*) {
                fn arguments<'a>(&'a self, names: &[String], walker: &mut Walker<Argument<'a>>) {
                    $(walker.field(&names[$i], |walker| self.$i.arguments(walker));)*
                }

                fn to_traced(&self, inputs: &mut Inputs) -> ($(Held<$param::Held>,)*) {
                    ($(Held::new(self.$i.to_traced(inputs)),)*)
                }
            }
        };

        #[allow(clippy::too_many_arguments, reason = "there is one for each parameter of the function")]
        impl<R: Output, $($param: Param),*> Step<($($param,)*), R> {
            /// Calls the function. The results are new arrays, which later calls leave alone.
            ///
            /// On a GPU this only starts the work. Reading a result waits for it, and reports its faults.
            pub fn run(&mut self $(, $name: impl Feed<$param>)*) -> Result<R::Data> {
                self.call(&($($name,)*), Delivery::Copy)
            }

            /// Calls the function and lends its results, in the step's own memory, until the next call.
            pub fn view(&mut self $(, $name: impl Feed<$param>)*) -> Result<&R::Data> {
                self.lend(&($($name,)*))
            }

            /// The plan for these arguments. Nothing runs, so the arrays need hold no data.
            pub fn plan(&self $(, $name: impl Feed<$param>)*) -> Result<Plan> {
                self.describe(&($($name,)*))
            }
        }
    };
}

arity!(0);
arity!(1, 0 a A FA);
arity!(2, 0 a A FA, 1 b B FB);
arity!(3, 0 a A FA, 1 b B FB, 2 c C FC);
arity!(4, 0 a A FA, 1 b B FB, 2 c C FC, 3 d D FD);
arity!(5, 0 a A FA, 1 b B FB, 2 c C FC, 3 d D FD, 4 e E FE);
arity!(6, 0 a A FA, 1 b B FB, 2 c C FC, 3 d D FD, 4 e E FE, 5 f F FF);
arity!(7, 0 a A FA, 1 b B FB, 2 c C FC, 3 d D FD, 4 e E FE, 5 f F FF, 6 g G FG);
arity!(8, 0 a A FA, 1 b B FB, 2 c C FC, 3 d D FD, 4 e E FE, 5 f F FF, 6 g G FG, 7 h H FH);
