mod brute_force;
mod unbacked;

use super::{Life, Origin, SizeRange, SolvedPlan, Value, solve};
use crate::{
    Costs, Expr, Factor, Layout, Linear, Mesh, Pin,
    Placement::{self, Replicate, Shard},
    Reduction::Sum,
    Role, Rule, Shared, Span, Var,
};

/// A graph of `f32` tensors, whose only unbacked size is [`rows`].
#[derive(Default)]
struct Graph(Vec<Value>);

fn rows() -> Expr {
    Var::below(Role::Size, 0, 1 << 20).into()
}

fn linear(operands: &[usize]) -> Linear {
    Linear { operands: operands.to_vec(), over: &[Sum] }
}

impl Graph {
    fn push(&mut self, origin: Origin, operands: &[usize], shape: Vec<Expr>) -> usize {
        self.0.push(Value {
            loops: Vec::new(),
            origin,
            operands: operands.to_vec(),
            shape,
            element_bytes: 4,
            is_backward: false,
            life: Life::Short,
        });
        self.0.len() - 1
    }

    fn input(&mut self, rows: impl Into<Expr>, columns: usize, placements: &[Placement]) -> usize {
        self.push(Origin::at(Layout::new(placements)), &[], vec![rows.into(), columns.into()])
    }

    fn output(&mut self, x: usize, placements: &[Placement]) {
        self.push(Origin::at(Layout::new(placements)), &[x], self.0[x].shape.clone());
    }

    fn map(&mut self, operands: &[usize], rule: Rule) -> usize {
        let shape = self.0[operands[0]].shape.clone();
        self.push(Origin::Computed(vec![Rule { work: shape.iter().product(), ..rule }]), operands, shape)
    }

    fn relu(&mut self, x: usize) -> usize {
        self.map(&[x], Rule::elementwise(1, 2))
    }

    fn add(&mut self, a: usize, b: usize) -> usize {
        self.map(&[a, b], Rule { linear: vec![linear(&[0, 1])], ..Rule::elementwise(2, 2) })
    }

    fn matmul(&mut self, a: usize, b: usize) -> usize {
        let shape = vec![self.0[a].shape[0].clone(), self.0[b].shape[1].clone()];
        let rule = Rule {
            factors: vec![Factor::Free, Factor::Free, Factor::Reduced(Sum)],
            operands: vec![vec![Some(0), Some(2)], vec![Some(2), Some(1)]],
            linear: vec![linear(&[0]), linear(&[1])],
            work: &shape[0] * &shape[1] * &self.0[a].shape[1],
            ..Rule::elementwise(0, 2)
        };
        self.push(Origin::Computed(vec![rule]), &[a, b], shape)
    }

    /// One op that gives `a b`, the transpose of `a`, and the sum of each column of `b` as a row.
    fn three_results(&mut self, a: usize, b: usize) -> [usize; 3] {
        let [m, k, n] = [(a, 0), (a, 1), (b, 1)].map(|(x, dim)| self.0[x].shape[dim].clone());
        let rule = Rule {
            factors: vec![Factor::Free, Factor::Free, Factor::Reduced(Sum)],
            operands: vec![vec![Some(0), Some(2)], vec![Some(2), Some(1)]],
            results: vec![vec![Some(0), Some(1)], vec![Some(2), Some(0)], vec![None, Some(1)]],
            work: &m * &k * &n,
            ..Rule::default()
        };
        let producer = self.push(Origin::Computed(vec![rule]), &[a, b], Vec::new());
        let shapes = [[m.clone(), n.clone()], [k, m], [1.into(), n]];
        [0, 1, 2]
            .map(|result| self.push(Origin::Projection { producer, result }, &[], shapes[result].to_vec()))
    }

    /// `relu(x up) down`, with the weights split over the axis after those of `outer`.
    fn mlp(&mut self, x: usize, outer: &[Placement]) -> usize {
        let up = self.input(256, 1024, &[outer, &[Shard(1)]].concat());
        let down = self.input(1024, 256, &[outer, &[Shard(0)]].concat());
        let hidden = self.matmul(x, up);
        let hidden = self.relu(hidden);
        self.matmul(hidden, down)
    }

    fn plan(&self, mesh: &Mesh, rows: usize) -> SolvedPlan {
        solve(
            &self.0,
            mesh,
            &Costs::new(mesh),
            &[SizeRange { min: rows, max: Some(rows), hint: None, is_divisible: true }],
        )
    }

    /// The plan's collectives, such as `all-reduce tp`.
    fn collectives(&self, mesh: &str, rows: usize) -> Vec<String> {
        let mesh = Mesh::parse(mesh, None).unwrap();
        let reshards = self.plan(&mesh, rows).choices.into_iter().flat_map(|choice| choice.operands);
        let steps = reshards.flat_map(|reshard| reshard.steps);
        steps
            .filter_map(|step| Some(format!("{} {}", step.collective()?, mesh.describe(&step.axes))))
            .collect()
    }
}

#[test]
fn a_tensor_parallel_block_costs_one_all_reduce() {
    let mut graph = Graph::default();
    let mut x = graph.input(rows(), 256, &[]);
    for _ in 0..3 {
        let normed = graph.relu(x);
        let change = graph.mlp(normed, &[]);
        x = graph.add(x, change);
    }
    graph.output(x, &[]);
    for (mesh, rows) in [("tp=2", 1), ("tp=3", 100), ("tp=4", 256), ("tp=512", 64)] {
        assert_eq!(graph.collectives(mesh, rows), ["all-reduce tp"; 3], "{mesh}, {rows} rows");
    }
    assert_eq!(graph.collectives("tp=1", 1024), [""; 0]);
}

#[test]
fn data_parallel_axes_add_no_collective() {
    let (mut graph, batch) = (Graph::default(), [Shard(0), Shard(0)]);
    let x = graph.input(rows(), 256, &batch);
    let y = graph.mlp(x, &[Replicate, Replicate]);
    graph.output(y, &batch);
    assert_eq!(graph.collectives("hosts=3,dp=2,tp=4", 1024), ["all-reduce tp"]);
}

#[test]
fn pending_sums_are_added_before_they_travel() {
    let mut graph = Graph::default();
    let x = graph.input(rows(), 256, &[]);
    let (a, b) = (graph.mlp(x, &[]), graph.mlp(x, &[]));
    let sum = graph.add(a, b);
    graph.output(sum, &[Shard(0)]);
    assert_eq!(graph.collectives("tp=4", 1024), ["reduce-scatter tp"]);
}

#[test]
fn a_sum_is_completed_before_a_nonlinear_op_and_only_once() {
    let mut graph = Graph::default();
    let x = graph.input(rows(), 256, &[]);
    let pending = graph.mlp(x, &[]);
    let (a, b) = (graph.relu(pending), graph.add(pending, x));
    graph.output(a, &[]);
    graph.output(b, &[]);
    assert_eq!(graph.collectives("tp=2", 1024), ["all-reduce tp"]);
}

#[test]
fn the_smaller_operand_moves_at_the_priced_size() {
    let mut graph = Graph::default();
    let (x, weight) = (graph.input(rows(), 256, &[Shard(0)]), graph.input(256, 256, &[Shard(1)]));
    let y = graph.matmul(x, weight);
    let mesh = Mesh::parse("a=4", None).unwrap();
    assert_eq!(graph.plan(&mesh, 8).choices[y].layout, Layout::new(&[Shard(1)]));
    assert_eq!(graph.plan(&mesh, 100_000).choices[y].layout, Layout::new(&[Shard(0)]));
}

#[test]
fn each_of_several_results_lies_as_the_one_strategy_leaves_it() {
    let mut graph = Graph::default();
    let (a, b) = (graph.input(8, 4096, &[Shard(1)]), graph.input(4096, 8, &[Shard(0)]));
    let results = graph.three_results(a, b);
    graph.output(results[0], &[]);
    graph.output(results[1], &[Shard(0)]);
    let plan = graph.plan(&Mesh::parse("a=4", None).unwrap(), 0);
    assert_eq!(
        results.map(|result| plan.choices[result].layout.placement(0)),
        [Placement::Partial(Sum), Shard(0), Placement::Partial(Sum)]
    );
    assert_eq!(graph.collectives("a=4", 0), ["all-reduce a"]);
}

#[test]
fn a_pin_holds_even_where_it_costs() {
    let mut graph = Graph::default();
    let x = graph.input(8, 8, &[Shard(0)]);
    let pinned =
        graph.map(&[x], Rule { pins: vec![Pin { axis: 0, factor: Some(1) }], ..Rule::elementwise(1, 2) });
    graph.output(pinned, &[Shard(0)]);
    assert_eq!(graph.collectives("a=2", 0), ["all-to-all a"; 2]);
}

#[test]
fn a_split_spreads_back_to_the_ops_that_make_a_whole_tensor() {
    let mut graph = Graph::default();
    let x = graph.input(8, 8, &[]);
    let first = graph.relu(x);
    let second = graph.relu(first);
    graph.output(second, &[Shard(1), Shard(1)]);
    let plan = graph.plan(&Mesh::parse("a=2,b=3", None).unwrap(), 0);
    assert_eq!(plan.choices[first].layout, Layout::new(&[Shard(1), Shard(1)]));
}

#[test]
fn a_reshape_exchanges_edges_only_where_the_chunks_disagree() {
    let flatten = |height: usize, mesh| {
        let mut graph = Graph::default();
        let x = graph.input(height, 2, &[Shard(0)]);
        let spans = [Span { unit: 2.into(), ..Span::plain(height.into()) }, Span::plain((height * 2).into())];
        let (operands, shared) = (vec![vec![Some(0), None]], vec![Shared { factor: 0, spans }]);
        let rule = Rule { operands, shared, ..Rule::elementwise(0, 1) };
        let flat = graph.push(Origin::Computed(vec![rule]), &[x], vec![(height * 2).into()]);
        graph.output(flat, &[Shard(0)]);
        let costs = |mesh: &Mesh| {
            solve(&graph.0, mesh, &Costs::bytes_only(mesh), &[]).cost / crate::Link::WITHIN_HOST.byte
        };
        costs(&Mesh::parse(mesh, None).unwrap())
    };
    assert_eq!([flatten(8, "a=4"), flatten(5, "a=3")], [0, 0]);
    // Chunks of 4, 4, 4 and 0 elements become chunks of 3.
    assert_eq!(flatten(6, "a=4"), 3 * 4);
}
