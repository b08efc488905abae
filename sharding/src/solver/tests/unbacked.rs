//! The order in which a plan is chosen when a size is unknown.

use super::{Graph, rows};
use crate::{
    Costs, Layout, Mesh, Origin,
    Placement::{self, Shard},
    SizeRange, SolvedPlan, solve,
};

/// The plan of `[rows, 256]` times `[256, 256]`, by bytes alone or else with arithmetic, and its result's layout.
fn product(placements: [Placement; 2], range: SizeRange, costs: fn(&Mesh) -> Costs) -> (SolvedPlan, Layout) {
    let (mut graph, mesh) = (Graph::default(), Mesh::parse("a=4", None).unwrap());
    let (x, weight) = (graph.input(rows(), 256, &placements[..1]), graph.input(256, 256, &placements[1..]));
    let y = graph.matmul(x, weight);
    graph.push(Origin::Result { may_be_partial: true }, &[y], graph.0[y].shape.clone());
    let plan = solve(&graph.0, &mesh, &costs(&mesh), &[range]);
    let layout = plan.choices[y].layout.clone();
    (plan, layout)
}

/// Below 256 rows it is cheaper to gather them than the weight.
fn gathers_rows(min: usize, max: Option<usize>, hint: Option<usize>) -> bool {
    product([Shard(0), Shard(1)], SizeRange { min, max, hint, is_divisible: true }, Costs::bytes_only).1
        == Layout::new(&[Shard(1)])
}

#[test]
fn a_candidate_without_communication_wins_even_where_another_is_cheaper() {
    let dear_arithmetic = |mesh: &Mesh| Costs { operation: 1_000_000, ..Costs::new(mesh) };
    let placements = [Placement::Partial(crate::Reduction::Sum), Placement::Replicate];
    let plan = |min, max| {
        product(placements, SizeRange { min, max, hint: Some(4096), is_divisible: true }, dear_arithmetic).0
    };
    assert!(plan(4096, Some(4096)).communicates());
    assert!(!plan(1024, Some(8192)).communicates() && !plan(0, None).communicates());
}

#[test]
fn a_candidate_that_is_cheapest_over_the_whole_range_wins() {
    assert!(gathers_rows(1, Some(32), None));
    assert!(!gathers_rows(2048, None, None));
}

#[test]
fn otherwise_the_hint_decides() {
    assert!(gathers_rows(0, Some(1 << 20), Some(8)) && gathers_rows(0, None, Some(8)));
    assert!(!gathers_rows(0, Some(2048), Some(2048)));
}

#[test]
fn without_a_hint_the_worst_regret_decides() {
    // With rows up to 400, gathering them loses less than gathering the weight does for a single row.
    let regretted = |max| {
        product(
            [Shard(0), Shard(1)],
            SizeRange { min: 0, max, hint: None, is_divisible: true },
            Costs::bytes_only,
        )
        .1
    };
    assert_ne!(regretted(Some(400)), Layout::new(&[Shard(0)]));
    assert_eq!(regretted(Some(4000)), Layout::new(&[Shard(0)]));
    assert_eq!(regretted(None), Layout::new(&[Shard(0)]));
}
