//! A random graph with its arguments and the reference's results, and the check of a job against them.

use std::sync::Arc;

use fastrand::Rng;
use shardstep::{
    Array, DType, Job, Size, Step, Tensor,
    ndarray::{ArrayD, Zip},
};

use super::{
    super::values::{Splits, Values, all_splits},
    draw::{Extent, Graph, Node, SIZES, SMALL, draw},
    op::Op,
    tape::{Number, Tape},
};
use crate::support::Outcome;

/// The unbacked sizes in each call. The greatest come first, so that later calls find old data in their padding.
const CALLS: [[usize; 2]; 4] = [[5, 6], [3, 2], [0, 1], [1, 5]];
/// Safely below the greatest `f16`.
const MOST_IN_F16: f64 = 50_000.0;

type Function = Step<(&'static mut Vec<Tensor>,), Vec<Tensor>>;

pub struct Case {
    pub seed: u64,
    graph: Arc<Graph>,
    calls: Vec<Call>,
    /// Chooses how the arguments are split.
    rng: Rng,
}

struct Call {
    sizes: [usize; 2],
    inputs: Vec<Values>,
    /// The results, and then the updated arguments.
    wanted: Vec<Wanted>,
}

/// Each element's value, and how far rounding may move it.
#[derive(Clone)]
struct Wanted(ArrayD<(f64, f64)>);

impl Case {
    pub fn new(seed: u64, axes: &[String]) -> Case {
        let mut rng = Rng::with_seed(seed);
        loop {
            let graph = Arc::new(draw(rng.usize(2..20), axes, &mut rng));
            if let Some(calls) = CALLS.into_iter().map(|sizes| graph.call(sizes, &mut rng)).collect() {
                return Case { seed, graph, calls, rng };
            }
        }
    }

    fn splits(&self, job: &Job) -> Vec<Splits> {
        let mut rng = self.rng.clone();
        self.graph.inputs().map(|input| rng.choice(all_splits(input.shape.len(), job)).unwrap()).collect()
    }

    pub fn check(&self, job: &Job) -> Outcome {
        let (graph, splits) = (&self.graph, self.splits(job));
        let (mut step, compiles) = (graph.step(job), job.usage().compiles);
        for Call { sizes, inputs, wanted } in &self.calls {
            let placed = inputs.iter().zip(&splits).map(|(input, splits)| input.place(job, splits));
            let mut arrays = placed.collect::<Outcome<Vec<_>>>()?;
            let results = step.run(&mut arrays)?;
            for (id, (got, want)) in graph.outputs().zip(results.iter().chain(&arrays).zip(wanted)) {
                let checked = want.check(got, graph.dtype);
                checked.map_err(|problem| format!("value {id}, at the sizes {sizes:?}: {problem}"))?;
            }
        }
        assert_eq!(job.usage().compiles, compiles + 1);
        Ok(())
    }

    pub fn describe(&self, job: &Job) -> String {
        let Graph { dtype, nodes, scored, sources, results, updates, .. } = &*self.graph;
        let nodes: String = nodes.iter().enumerate().map(|(id, node)| format!("{id}: {node:?}\n")).collect();
        let splits = self.splits(job);
        format!(
            "{nodes}{dtype}, splits {splits:?}, scored {scored:?}, sources {sources:?}, \
             results {results:?}, updates {updates:?}"
        )
    }
}

impl Wanted {
    fn check(&self, array: &Array, dtype: DType) -> Outcome {
        let (got, mut numbers) = (Values::gather(array)?, self.0.mapv(|(value, _)| value));
        if got.numbers.shape() == numbers.shape() {
            Zip::from(&mut numbers).and(&got.numbers).and(&self.0).for_each(|want, &got, &(value, slack)| {
                *want = if (got - value).abs() <= slack { got } else { value };
            });
        }
        got.check(&Values { dtype, numbers }, 0.0)
    }
}

impl Graph {
    fn inputs(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| node.op.is_none())
    }

    fn outputs(&self) -> impl Iterator<Item = usize> {
        self.results.iter().chain(&self.updates).copied()
    }

    /// The value of each node, which `apply` makes from its operands.
    fn evaluate<T: Clone>(&self, inputs: &[T], apply: impl Fn(&Op, &[T]) -> T) -> Vec<T> {
        let (mut values, mut given) = (Vec::<T>::new(), inputs.iter());
        for Node { op, operands, .. } in &self.nodes {
            let operands: Vec<_> = operands.iter().map(|&id| values[id].clone()).collect();
            values.push(op.as_ref().map_or_else(|| given.next().unwrap().clone(), |op| apply(op, &operands)));
        }
        values
    }

    fn trace(&self, inputs: &mut Vec<Tensor>) -> Vec<Tensor> {
        let mut values = self.evaluate(inputs, Op::trace);
        let terms = self.scored.iter().map(|(id, op)| op.trace(&[values[*id]]).sum(..));
        if let Some(loss) = terms.reduce(|loss, term| loss + term) {
            values.extend(loss.grad(&Vec::from_iter(self.sources.iter().map(|&id| values[id]))));
        }
        *inputs = self.updates.iter().map(|&id| values[id]).collect();
        self.results.iter().map(|&id| values[id]).collect()
    }

    fn step(self: &Arc<Self>, job: &Job) -> Function {
        let graph = self.clone();
        let mut step = job.step(move |inputs: &mut Vec<Tensor>| graph.trace(inputs));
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

    /// Drawing tries only three pairs of sizes, at which a product of both may be even by chance.
    fn splits_evenly(&self, inputs: &[Values]) -> bool {
        let given: Vec<_> = inputs.iter().map(|input| input.numbers.shape().to_vec()).collect();
        let shapes =
            self.evaluate(&given, |op, shapes| op.shape(&Vec::from_iter(shapes.iter().map(Vec::as_slice))));
        self.nodes.iter().all(|node| match node.op {
            Some(Op::Split(dim, size)) => shapes[node.operands[0]][dim].is_multiple_of(size),
            _ => true,
        })
    }

    /// Random arguments and what they give, unless the sizes do not suit the graph or a gradient might overflow.
    fn call(&self, sizes: [usize; 2], rng: &mut Rng) -> Option<Call> {
        let inputs: Vec<_> = self.inputs().map(|input| self.data(input, sizes, rng)).collect();
        if !self.splits_evenly(&inputs) {
            return None;
        }
        let tape = Tape::default();
        let given: Vec<_> =
            inputs.iter().map(|input| input.numbers.mapv(|value| tape.constant(value))).collect();
        let nodes = self.evaluate(&given, |op, operands| op.reference(operands, &tape));
        let terms: Vec<Number> =
            self.scored.iter().flat_map(|(id, op)| op.reference(&nodes[*id..=*id], &tape)).collect();
        let derivatives = tape.differentiate(tape.sum(&terms), self.limit as f64);
        if self.dtype == DType::F16 && derivatives.0.iter().any(|sum| sum.magnitude > MOST_IN_F16) {
            return None;
        }
        let wanted = |id: usize| match id.checked_sub(nodes.len()) {
            None => nodes[id].mapv(|number| (number.value, 0.0)),
            Some(source) => nodes[self.sources[source]]
                .mapv(|number| derivatives.by(number))
                .mapv(|sum| (sum.value, sum.slack)),
        };
        Some(Call { sizes, inputs, wanted: self.outputs().map(wanted).map(Wanted).collect() })
    }
}
