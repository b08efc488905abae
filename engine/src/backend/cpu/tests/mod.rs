//! Traced functions, compiled and run on the CPU, against plain references.

mod arithmetic;
mod guards;
mod matmuls;
mod memory;
mod nests;
mod ranks;

use std::rc::Rc;

use ndarray::{ArrayD, ArrayViewD, Dimension, Slice};
use shardstep_launch::{Options, Rank};
use shardstep_sharding::{Expr, Layout, Mesh, Placement};

use super::{
    element::CpuElement,
    executor::Cpu,
    memory::lend,
    pool::{CpuPool, bytes_of},
};
use crate::{
    backend::executor::{Block, Executor, Invocation},
    dtype::{DType, with_dtype},
    error::Result,
    ir::{graph::Graph, local::storage, program::Program, size::Size},
    passes::{module::Module, samples::compiled, target::Target},
    trace::{function::trace, handle::Tensor},
};

type Values = ArrayD<f64>;

/// How far the bound of the unbacked size lies past its value.
const PADDING: usize = 5;

/// Whole numbers from -8 to 8 with no short period. Every type holds them, and their sums are exact.
fn numbers(shape: &[usize]) -> Values {
    let seed = shape.iter().fold(1u64, |seed, &extent| seed * 31 + extent as u64);
    let next = |state: &u64| Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1));
    let values =
        std::iter::successors(Some(seed), next).skip(1).map(|state| ((state >> 40) % 17) as f64 - 8.0);
    Values::from_shape_vec(shape, values.take(shape.iter().product()).collect()).unwrap()
}

fn list(values: &[f64]) -> Values {
    ndarray::arr1(values).into_dyn()
}

#[track_caller]
fn assert_close(actual: &Values, expected: &Values, tolerance: f64) {
    assert_eq!(actual.shape(), expected.shape());
    for ((index, &a), &e) in actual.indexed_iter().zip(expected) {
        let close = a == e || (a - e).abs() <= tolerance * e.abs().max(1.0) || (a.is_nan() && e.is_nan());
        assert!(close, "{a} is not {e} at {index:?}");
    }
}

#[derive(Clone)]
struct Input {
    dtype: DType,
    values: Values,
    /// The dimension whose extent is the unbacked size.
    unbacked: Option<usize>,
    layout: Layout,
}

fn input(dtype: DType, values: &Values) -> Input {
    Input { dtype, values: values.clone(), unbacked: None, layout: Layout::default() }
}

impl Input {
    fn unbacked(self, dim: usize) -> Self {
        Input { unbacked: Some(dim), ..self }
    }

    fn split(self, dim: usize) -> Self {
        Input { layout: Layout::new(&[Placement::Shard(dim)]), ..self }
    }
}

/// Where a function runs.
#[derive(Clone, Copy)]
struct Machine {
    ranks: usize,
    cores: usize,
}

/// The result of `f` on one rank with two threads.
fn run<const N: usize>(inputs: [Input; N], f: impl FnOnce([Tensor; N]) -> Tensor) -> Values {
    Machine { ranks: 1, cores: 2 }.run(inputs, f).unwrap()
}

/// A compiled function of one result, which every rank gets whole.
struct Function {
    graph: Graph,
    /// One for each rank.
    programs: Vec<Program>,
    inputs: Vec<Input>,
    size: usize,
}

impl Machine {
    fn mesh(self) -> Mesh {
        Mesh::parse("x=*", Some(self.ranks)).unwrap()
    }

    fn run<const N: usize>(
        self,
        inputs: [Input; N],
        f: impl FnOnce([Tensor; N]) -> Tensor,
    ) -> Result<Values> {
        self.call(&self.compile(inputs, f))
    }

    fn compile<const N: usize>(self, inputs: [Input; N], f: impl FnOnce([Tensor; N]) -> Tensor) -> Function {
        let size = inputs.iter().find_map(|input| Some(input.values.shape()[input.unbacked?])).unwrap_or(0);
        let traced = trace(|declare| {
            let symbol = Size::new("n", 0..=size + PADDING).0;
            let n = symbol.expr(0);
            declare.symbol(symbol)?;
            let tensors = inputs.each_ref().map(|input| {
                let mut shape: Vec<Expr> = input.values.shape().iter().map(|&extent| extent.into()).collect();
                if let Some(dim) = input.unbacked {
                    shape[dim] = n.clone();
                }
                declare.tensor("input", shape, input.dtype).unwrap()
            });
            Ok(vec![(f(tensors), None)])
        });
        let (graph, layouts) = (traced.unwrap().graph, inputs.each_ref().map(|input| input.layout.clone()));
        let (mesh, results) = (self.mesh(), vec![Layout::default()]);
        let costs = shardstep_sharding::Costs::new(&mesh);
        let module = Module {
            results,
            ..Module::new(graph.clone(), &mesh, Target::new(&costs)).with_inputs(layouts.to_vec())
        };
        let programs = (0..mesh.ranks()).map(|rank| compiled(&module, rank).unwrap().program).collect();
        Function { graph: Rc::unwrap_or_clone(graph), programs, inputs: inputs.into(), size }
    }

    fn call(self, function: &Function) -> Result<Values> {
        self.on_each_rank(|cpu| {
            let Function { graph, programs, inputs, size } = function;
            let (mesh, rank, sizes) = (&cpu.mesh, cpu.rank.index(), [*size as i64]);
            let upload = |(input, (node, _)): (&Input, &(usize, String))| {
                let region = input.layout.region(input.values.shape(), mesh, rank);
                let shard =
                    input.values.slice_each_axis(|axis| Slice::from(region[axis.axis.index()].clone()));
                let shape = input.layout.local_shape(&graph.nodes[*node].shape, mesh);
                let stored = Stored::new(cpu, input.dtype, &shape)?;
                stored.write(&shard)?;
                Ok(stored.block)
            };
            let inputs = inputs.iter().zip(&graph.inputs).map(upload).collect::<Result<Vec<_>>>()?;
            let node = &graph.nodes[graph.outputs[0].node];
            let result = Stored::new(cpu, node.dtype, &node.shape)?;
            let call =
                Invocation { inputs: &inputs, results: std::slice::from_ref(&result.block), sizes: &sizes };
            cpu.load(programs[rank].clone())?.launch(&call)?;
            cpu.finish()?;
            let shape: Vec<_> = node.shape.iter().map(|extent| extent.eval(&|_| sizes[0]) as usize).collect();
            let values = result.read(&shape)?;
            let bits: Vec<_> = values.iter().flat_map(|value| value.to_ne_bytes()).collect();
            assert!(
                cpu.rank.all_gather("comparing", &bits)?.iter().all(|other| *other == bits),
                "ranks differ"
            );
            Ok(values)
        })
    }

    fn on_each_rank<T: Send>(self, work: impl Fn(&Cpu) -> Result<T> + Sync) -> Result<T> {
        let options = Options { threads: Some(self.ranks), ..Options::default() };
        shardstep_launch::run(&options, |rank: Rc<Rank>| {
            work(&Cpu { rank, mesh: self.mesh(), pool: Rc::new(CpuPool::new(self.cores)?) })
        })
    }
}

/// A lane that tests read and write as `f64`.
trait Number {
    fn of(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! number {
    ($($type:ty),*) => {$(
        impl Number for $type {
            fn of(value: f64) -> Self {
                value as $type
            }

            fn value(self) -> f64 {
                self as f64
            }
        }
    )*};
}

number!(f32, f64, i64);

/// A block that holds one shard.
struct Stored {
    block: Block,
    dtype: DType,
    strides: Vec<usize>,
    len: usize,
}

impl Stored {
    fn new(cpu: &Cpu, dtype: DType, shape: &[Expr]) -> Result<Self> {
        let (strides, len) = storage(shape);
        Ok(Stored { block: cpu.alloc(len * dtype.bytes())?, dtype, strides, len })
    }

    fn address(&self, index: &[usize]) -> i64 {
        index.iter().zip(&self.strides).map(|(position, stride)| (position * stride) as i64).sum()
    }

    fn write(&self, values: &ArrayViewD<f64>) -> Result {
        let span = bytes_of(&self.block)?.span(0, self.len, self.dtype)?;
        lend(&[span], |mut buffers| {
            let loan = buffers.loan(&[0]);
            values.indexed_iter().try_for_each(|(index, &value)| {
                let address = self.address(index.slice());
                // SAFETY: no other thread has the loan.
                with_dtype!(self.dtype, plain E => unsafe { loan.elements::<E>(0)?.set(address, Number::of(value)) })
            })
        })
    }

    fn read(&self, shape: &[usize]) -> Result<Values> {
        let span = bytes_of(&self.block)?.span(0, self.len, self.dtype)?;
        lend(&[span], |mut buffers| {
            let (loan, mut values) = (buffers.loan(&[]), Values::zeros(shape));
            for (index, value) in values.indexed_iter_mut() {
                let address = self.address(index.slice());
                *value = with_dtype!(self.dtype, plain E => loan.elements::<E>(0)?.get(address)?.value());
            }
            Ok(values)
        })
    }
}

/// `values`, rounded to `dtype`.
fn rounded(dtype: DType, values: &Values) -> Values {
    values.mapv(|value| with_dtype!(dtype, plain E => E::narrow(Number::of(value)).widen().value()))
}

/// A plain einsum.
fn einsum(equation: &str, a: &Values, b: &Values) -> Values {
    let lists: Vec<&str> = equation.split([',', '-', '>']).filter(|list| !list.is_empty()).collect();
    let labelled = lists[0].chars().zip(a.shape()).chain(lists[1].chars().zip(b.shape()));
    let extents: std::collections::BTreeMap<_, _> =
        labelled.map(|(label, &extent)| (label, extent)).collect();
    let out = lists.get(2).copied().unwrap_or("");
    let mut result = Values::zeros(out.chars().map(|label| extents[&label]).collect::<Vec<_>>());
    let strides = |list: &str, values: &Values| -> Vec<usize> {
        extents
            .keys()
            .map(|&label| list.find(label).map_or(0, |dim| values.strides()[dim] as usize))
            .collect()
    };
    let strides = [strides(lists[0], a), strides(lists[1], b), strides(out, &result)];
    let (a, b, sums) = (a.as_slice().unwrap(), b.as_slice().unwrap(), result.as_slice_mut().unwrap());
    for index in ndarray::indices(extents.values().copied().collect::<Vec<_>>()) {
        let at = |side: usize| index.slice().iter().zip(&strides[side]).map(|(i, s)| i * s).sum::<usize>();
        sums[at(2)] += a[at(0)] * b[at(1)];
    }
    result
}
