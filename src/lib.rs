//! Sharded tensors, placed by cost and replayed from CUDA graphs in lockstep.
//!
//! Write a model once, as if for one device, and say how a few arrays are split over a mesh of ranks.
//! shardstep places everything else, and compiles each rank's share with the collectives inside. The same
//! `main` runs as threads of one process, or as one rank per process under `mpirun`.
//!
//! ```
//! use shardstep::{Tensor, Tree, launch, ndarray::Array2};
//!
//! #[derive(Tree)]
//! struct Mlp<T = Tensor> {
//!     up: T,
//!     down: T,
//! }
//!
//! let y = launch("tp=2", |job| {
//!     let new = || Mlp { up: Tensor::randn([8, 32]), down: Tensor::randn([32, 8]) };
//!     let mlp = job.create(new).shard("up", 1, "tp").shard("down", 0, "tp").init(42)?;
//!     let mut forward = job.step(|mlp: &Mlp, x: Tensor| x.matmul(mlp.up).gelu().matmul(mlp.down));
//!     Ok(forward.run(&mlp, &Array2::<f32>::ones((4, 8)))?.gather::<f32>()?)
//! })?;
//! assert_eq!(y.shape(), [4, 8]);
//! # Ok::<(), shardstep::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | start ranks | [`launch`], [`Launch`], [`Job`] |
//! | write a model | [`nn`], [`Tensor`], [`Dim`], [`Tree`](trait@Tree), [`scope`] |
//! | load, call and run a language model | [`models`] |
//! | make, load and save its data | [`Job::create`], [`Array`], [`Checkpoint`], [`Job::save`] |
//! | steer and read its plan | [`Placement`], [`Plan`], [`Links`], [`Launch::plan`], [`Create::unplaced`], [`Job::fastest`] |
//! | add ops, kernels and collectives | [`Operation`], [`Tensor::local`] |
//! | run it | [`Job::step`], [`Step`], [`Feed`], [`Size`], [`Slice`] |
//! | train it | [`Tensor::grad`], [`Optimizer`], [`Schedule`], [`Job::passes`], [`Job::checkpoint`] |
//! | fit a large model or a long sequence | [`Pipeline`], [`Step::context_parallel`], [`Step::recompute`], [`Step::offload`] |
//! | share memory and streams with other code | [`Job::wrap`], [`Array::pointer`], [`Pool`] |
//! | look inside | [`Launch::debug`], [`Launch::trace`], [`Tensor::print`], [`Pool::audit`] |

#[doc(hidden)]
pub use shardstep_engine::__private;
pub use shardstep_engine::{
    Array, AttentionOptions, Candidate, Check, Checkpoint, Code, Create, DType, Data, Device, Dim, Element,
    Elements, Error, Feed, Groups, Job, Keep, Launch, Links, OpInfo, Operand, Operation, OutOfRange, Output,
    Owner, Param, Params, Part, Passes, Pipeline, Placement, Plan, Pool, Reduce, ReduceDims, Result, Saved,
    Shape, Shards, Size, Slice, Step, Tensor, Traceable, Tree, Usage, WindowOptions, bf16, cond, einsum, f16,
    launch, ndarray, scan, scope, traced_once, while_loop,
};
#[doc(inline)]
pub use shardstep_models::{Optimizer, OptimizerState, Schedule, Update, models, nn};

#[cfg(doctest)]
mod refused;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../docs/api.md")]
#[doc = include_str!("../docs/replay.md")]
#[doc = include_str!("../docs/gradients.md")]
#[doc = include_str!("../docs/attention.md")]
#[doc = include_str!("../docs/loops.md")]
#[doc = include_str!("../docs/large.md")]
#[doc = include_str!("../docs/from-dtensor-or-jax.md")]
mod manual {}

#[cfg(doctest)]
#[doc = include_str!("../docs/tutorial.md")]
#[doc = include_str!("../docs/nn.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/kernels.md")]
mod guides {}

#[cfg(doctest)]
#[doc = include_str!("../docs/sharding.md")]
#[doc = include_str!("../docs/planning.md")]
#[doc = include_str!("../docs/data-sizes.md")]
mod placements {}
