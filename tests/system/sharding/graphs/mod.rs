//! Random graphs with random shardings, unbacked sizes and updated arguments equal a plain reference exactly.
//!
//! Besides the planner, this tries fusion, memory planning and the executors on programs that nobody wrote.

mod draw;
mod op;

use std::{ops::Range, sync::Arc};

use draw::{Extent, Graph, Node, SIZES, SMALL};
use fastrand::Rng;
use shardstep::{Device, Job, Links, Size, Step, Tensor, ndarray::ArrayD};

use super::values::{Splits, Values, all_splits};
#[cfg(feature = "mpi")]
use crate::support::under_mpirun;
use crate::support::{Outcome, job};

/// The unbacked sizes in each call. The greatest come first, so that later calls find old data in their padding.
const CALLS: [[usize; 2]; 4] = [[5, 6], [3, 2], [0, 1], [1, 5]];

type Function = Step<(&'static mut Vec<Tensor>,), Vec<Tensor>>;

impl Graph {
    fn inputs(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.op.is_none())
    }

    /// Replaces `inputs` by their updates and gives the results, with `apply` making each node from its operands.
    fn evaluate<T: Clone>(&self, inputs: &mut Vec<T>, apply: impl Fn(&op::Op, &[T]) -> T) -> Vec<T> {
        let (mut values, mut given) = (Vec::<T>::new(), inputs.iter());
        for Node { op, operands, .. } in &self.nodes {
            let operands: Vec<_> = operands.iter().map(|&id| values[id].clone()).collect();
            values.push(op.as_ref().map_or_else(|| given.next().unwrap().clone(), |op| apply(op, &operands)));
        }
        *inputs = self.updates.iter().map(|&id| values[id].clone()).collect();
        self.results.iter().map(|&id| values[id].clone()).collect()
    }

    fn step(self: &Arc<Self>, job: &Job) -> Function {
        let graph = self.clone();
        let mut step = job.step(move |inputs: &mut Vec<Tensor>| graph.evaluate(inputs, op::Op::trace));
        for (position, input) in self.inputs().enumerate() {
            for (dim, extent) in input.shape.iter().enumerate().filter(|(_, extent)| SIZES.contains(extent)) {
                let size = Size::new(format!("up_to_{}", extent[1]), extent[0]..=extent[1]);
                step = step.vary(&format!("0.{position}"), dim, &size);
            }
        }
        step
    }

    fn data(&self, input: &Node, sizes: [usize; 2], rng: &mut Rng) -> Values {
        let size =
            |extent: &Extent| SIZES.iter().position(|size| size == extent).map_or(extent[0], |id| sizes[id]);
        let shape: Vec<_> = input.shape.iter().map(size).collect();
        Values {
            dtype: self.dtype,
            numbers: ArrayD::from_shape_simple_fn(shape, || rng.i32(-SMALL..=SMALL).into()),
        }
    }

    fn check(self: &Arc<Self>, job: &Job, splits: &[Splits], rng: &mut Rng) -> Outcome {
        let (mut step, compiles) = (self.step(job), job.usage().compiles);
        for sizes in CALLS {
            let mut inputs: Vec<_> = self.inputs().map(|input| self.data(input, sizes, rng)).collect();
            let placed = inputs.iter().zip(splits).map(|(input, splits)| input.place(job, splits));
            let mut arrays = placed.collect::<Outcome<Vec<_>>>()?;
            let results = step.run(&mut arrays)?;
            let wanted = self.evaluate(&mut inputs, |op, operands| {
                let operands: Vec<_> = operands.iter().map(|operand| &operand.numbers).collect();
                Values { dtype: self.dtype, numbers: op.reference(&operands) }
            });
            let nodes = self.results.iter().chain(&self.updates);
            for (node, (got, want)) in
                nodes.zip(results.iter().chain(&arrays).zip(wanted.iter().chain(&inputs)))
            {
                // All that this tolerance allows is the other sign of zero.
                let checked = Values::gather(got)?.check(want, f64::MIN_POSITIVE);
                checked.map_err(|problem| format!("node {node}, at the sizes {sizes:?}: {problem}"))?;
            }
        }
        assert_eq!(job.usage().compiles, compiles + 1);
        Ok(())
    }
}

fn check_seed(job: &Job, seed: u64) -> Outcome {
    let mut rng = Rng::with_seed(seed);
    let axes: Vec<_> = job.axes().into_iter().map(|(name, _)| name).collect();
    let graph = Arc::new(draw::draw(rng.usize(2..20), &axes, &mut rng));
    let choose = |input: &Node| rng.choice(all_splits(input.shape.len(), job)).unwrap();
    let splits: Vec<_> = graph.inputs().map(choose).collect();
    graph.check(job, &splits, &mut rng).map_err(|problem| {
        let nodes: String = graph.nodes.iter().enumerate().map(|(id, node)| format!("{id}: {node:?}\n")).collect();
        let Graph { dtype, results, updates, .. } = &*graph;
        format!("seed {seed}: {problem}\n{nodes}{dtype}, splits {splits:?}, results {results:?}, updates {updates:?}").into()
    })
}

fn check(device: Device, mesh: &str, seeds: Range<u64>) {
    // Without latency, the planner takes far more roundabout routes.
    for (links, parity) in [(Links::new(), 0), (Links::bytes_only(), 1)] {
        let seeds = seeds.clone().filter(|seed| seed % 2 == parity);
        let checked = job(device, mesh)
            .links(links)
            .run(|job| seeds.clone().try_for_each(|seed| check_seed(job, seed)));
        checked.unwrap_or_else(|error| panic!("on {mesh}: {error}"));
    }
}

#[test]
fn on_one_rank() {
    check(Device::Cpu, "a=1", 0..300);
}

#[test]
fn over_one_axis() {
    check(Device::Cpu, "a=2", 0..200);
    check(Device::Cpu, "a=3", 200..300);
    check(Device::Cpu, "a=4", 300..400);
}

#[test]
fn over_several_axes() {
    check(Device::Cpu, "a=2,b=2", 0..100);
    check(Device::Cpu, "a=3,b=1,c=2", 100..150);
    check(Device::Cpu, "a=2,b=2,c=2", 150..175);
}

#[test]
#[cfg(feature = "mpi")]
fn under_mpirun_over_two_axes() {
    under_mpirun(4, || check(Device::Cpu, "a=2,b=2", 400..430));
}

/// The CPU gives the reference's exact values for these seeds too, so the two devices agree.
#[test]
#[ignore = "needs a GPU"]
fn on_gpu_threads() {
    check(Device::Cuda, "a=1", 0..12);
    check(Device::Cuda, "a=2", 12..18);
    check(Device::Cuda, "a=2,b=2", 18..22);
}
