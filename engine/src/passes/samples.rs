//! Programs for the tests of passes and generators.

use std::{cell::RefCell, rc::Rc};

use shardstep_sharding::{Costs, Layout, Mesh, Placement};

use super::{Compiled, budget, compile, module::Module, options::Options, target::Target};
use crate::{
    dtype::DType::{self, BF16},
    error::Result,
    ir::{graph::Graph, program::Program, size::Size},
    runtime::trees::control::{cond, scan, while_loop},
    trace::{
        dim::{Dim, Shape},
        function::{Declarations, trace},
        handle::Tensor,
        tensor::attention::options::AttentionOptions,
    },
};

/// Declares the inputs of a sample.
pub(crate) struct Tracing<'a> {
    /// A size from 1 to 1,000.
    pub n: Dim,
    inputs: RefCell<&'a mut Declarations>,
}

impl Tracing<'_> {
    pub fn input(&self, shape: impl Into<Shape>, dtype: DType) -> Tensor {
        self.inputs.borrow_mut().tensor("x", shape.into().exprs().unwrap(), dtype).unwrap()
    }
}

/// The program of one rank. `body` gives the results.
pub(crate) fn program(body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Program {
    updating(0, body)
}

/// As [`program`], but the first `updates` outputs are the new values of the first inputs.
pub(crate) fn updating(updates: usize, body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Program {
    let mesh = Mesh::parse("tp=1", None).unwrap();
    compiled(&Module::new(graph(updates, body), &mesh, Target::new(&Costs::new(&mesh))), 0).unwrap().program
}

/// As [`program`], with the rows of every input split over two ranks.
pub(crate) fn split(body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Program {
    let (graph, mesh) = (graph(0, body), Mesh::parse("tp=2", None).unwrap());
    let (costs, inputs) = (Costs::new(&mesh), vec![Layout::new(&[Placement::Shard(0)]); graph.inputs.len()]);
    compiled(&Module::new(graph, &mesh, Target::new(&costs)).with_inputs(inputs), 0).unwrap().program
}

/// As [`program`], with offload.
pub(crate) fn offloading(body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Program {
    with_options("tp=1", Options { offload: true, ..Options::default() }, body).swap_remove(0)
}

/// The program of each of so many `ranks`, which split the context.
pub(crate) fn in_a_ring(ranks: usize, body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Vec<Program> {
    with_options(
        &format!("cp={ranks}"),
        Options { context_axis: Some("cp".into()), ..Options::default() },
        body,
    )
}

fn with_options(mesh: &str, options: Options, body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Vec<Program> {
    let mesh = Mesh::parse(mesh, None).unwrap();
    let module = Module { options, ..Module::new(graph(0, body), &mesh, Target::new(&Costs::new(&mesh))) };
    (0..mesh.ranks()).map(|rank| compiled(&module, rank).unwrap().program).collect()
}

pub(crate) fn graph(updates: usize, body: impl FnOnce(&Tracing) -> Vec<Tensor>) -> Rc<Graph> {
    let traced = trace(|inputs| {
        let n = inputs.symbol(Size::new("n", 1..=1000).0)?;
        let outputs = body(&Tracing { n, inputs: RefCell::new(inputs) }).into_iter().enumerate();
        Ok(outputs.map(|(i, output)| (output, (i < updates).then_some(i))).collect())
    });
    traced.unwrap().graph
}

/// A recurrence over `n` steps with its gradient, and then a loop with a branch in it.
pub(crate) fn loops() -> Program {
    program(|t| {
        let (weight, xs) = (t.input([64, 64], BF16), t.input([t.n, 32.into(), 64.into()], BF16));
        let (last, ()) =
            scan(t.input([32, 64], BF16), &xs, |hidden, x| ((x + hidden.matmul(weight)).tanh(), ()));
        let halved = |x: Tensor| cond(x.max(..).gt(8), || x / 8, || x / 2);
        vec![while_loop(9, last.cast(DType::F32).sum(..).grad(&weight), |x| x.max(..).gt(1), halved)]
    })
}

/// One new token through a transformer layer with rotary positions, a cache and a gated MLP.
pub(crate) fn decode_layer(dtype: DType, batch: usize) -> Program {
    let (width, hidden, heads, group, head) = (2048, 8192, 8, 4, 64);
    updating(2, |t| {
        let input = |shape: &[usize]| t.input(shape, dtype);
        let [keys, values] = [0, 1].map(|_| input(&[batch, heads, 1, 1001, head]));
        let (x, cos, sin) = (input(&[batch, width]), input(&[head / 2]), input(&[head / 2]));
        let turn = |x: Tensor| {
            let (a, b) = (x.narrow(-1, 0, head / 2), x.narrow(-1, head / 2, head / 2));
            Tensor::cat([a * cos - b * sin, b * cos + a * sin], -1)
        };
        let normed = x.rms_norm(input(&[width]), 1e-5);
        let project = |group| Tensor::einsum("bw,kgdw->bkgd", normed, input(&[heads, group, head, width]));
        let q = turn(project(group)).unsqueeze(3);
        let keys = keys.update(3, t.n, turn(project(1)).unsqueeze(3));
        let values = values.update(3, t.n, project(1).unsqueeze(3));
        let [k, v] = [keys, values].map(|cache| cache.narrow(3, 0, t.n + 1));
        let mixed = q.attention(k, v, AttentionOptions::new().causal()).squeeze(3);
        let x = x + Tensor::einsum("bkgd,wkgd->bw", mixed, input(&[width, heads, group, head]));

        let normed = x.rms_norm(input(&[width]), 1e-5);
        let [gate, up] = [0, 1].map(|_| Tensor::einsum("bw,hw->bh", normed, input(&[hidden, width])));
        vec![keys, values, x + Tensor::einsum("bh,wh->bw", gate.silu() * up, input(&[width, hidden]))]
    })
}

/// The program of `rank`, by the module's best plan.
pub(crate) fn compiled(module: &Module, rank: usize) -> Result<Compiled> {
    compile(module, budget::plan(module)?, rank)
}
