//! On random small graphs, the search finds a plan as cheap as the best of all.

use fastrand::Rng;

use super::Graph;
use crate::{
    Cost, Costs, Layout, Mesh, Origin,
    Placement::{Partial, Replicate, Shard},
    Reduction::Sum,
    Rule,
    solver::{
        outline::Outline,
        prices::{LayoutId, Prices, SETTLED},
        solve,
    },
};

/// A value's own cost, the layouts in which it takes its operands, and the one that it makes, or those of
/// its several results.
type Candidate = (Cost, Vec<LayoutId>, Vec<LayoutId>);

/// Only with four `kinds` of ops does one have several results.
fn random_graph(ops: usize, kinds: u8, axes: usize, rng: &mut Rng) -> Graph {
    let (mut graph, sides) = (Graph::default(), [0; 2].map(|_| [1, 3, 64, 1000, 4096][rng.usize(..5)]));
    let placements = |rng: &mut Rng| {
        Vec::from_iter((0..axes).map(|_| [Replicate, Shard(0), Shard(1), Partial(Sum)][rng.usize(..4)]))
    };
    let operand = |graph: &mut Graph, shape: [usize; 2], rng: &mut Rng| {
        let fitting = (0..graph.0.len()).filter(|&id| graph.0[id].shape == shape.map(Into::into));
        let known = rng.choice(fitting.collect::<Vec<_>>()).filter(|_| rng.u8(..4) > 0);
        known.unwrap_or_else(|| graph.input(shape[0], shape[1], &placements(rng)))
    };
    let mut made = Vec::new();
    for _ in 0..ops {
        let [m, k, n] = [0; 3].map(|_| sides[rng.usize(..2)]);
        let a = operand(&mut graph, [m, k], rng);
        match rng.u8(..kinds) {
            0 => made.push(graph.relu(a)),
            1 => {
                let b = operand(&mut graph, [m, k], rng);
                made.push(graph.add(a, b));
            }
            2 => {
                let b = operand(&mut graph, [k, n], rng);
                made.push(graph.matmul(a, b));
            }
            _ => {
                let b = operand(&mut graph, [k, n], rng);
                made.extend(graph.three_results(a, b));
            }
        }
    }
    for id in made {
        if rng.u8(..4) == 0 && !matches!(graph.0[id].origin, Origin::Projection { .. }) {
            graph.0[id].loops = vec![rng.usize(2..1000).into()];
        }
        match rng.u8(..3) {
            0 => graph.output(id, &placements(rng)),
            1 => drop(graph.push(Origin::Result { may_be_partial: false }, &[id], graph.0[id].shape.clone())),
            _ => {}
        }
    }
    graph
}

fn all_candidates(prices: &mut Prices, id: usize) -> Vec<Candidate> {
    let (value, whole) = (&prices.outline.values[id], prices.id(Layout::default()));
    let of_rule = |rule: &Rule, prices: &mut Prices| {
        let extend =
            |all: Vec<_>, axis| all.iter().flat_map(|strategy| rule.extend(strategy, axis)).collect();
        let strategies = prices.outline.axes().into_iter().fold(vec![Vec::new()], extend);
        let candidate = |strategy| {
            let needs =
                (0..value.operands.len()).map(|at| prices.id(rule.operand_layout(at, strategy))).collect();
            let only = rule.results.is_empty().then(|| rule.result_layout(strategy));
            let made = rule.result_layouts(strategy).chain(only).map(|layout| prices.id(layout)).collect();
            (prices.op(id, rule, strategy), needs, made)
        };
        strategies.iter().map(candidate).collect()
    };
    match &value.origin {
        Origin::Computed(rules) => of_rule(&rules[0], prices),
        Origin::Fixed { result, .. } => {
            vec![(0, vec![prices.id(result.clone())], vec![prices.id(result.clone())])]
        }
        Origin::Projection { .. } => vec![(0, Vec::new(), Vec::new())],
        _ => vec![(0, vec![SETTLED], vec![whole])],
    }
}

/// The cost of `chosen`, with the best shared layout for each value.
fn total(prices: &mut Prices, menus: &[Vec<Candidate>], chosen: &[&Candidate]) -> Cost {
    let (values, whole) = (prices.outline.values, prices.id(Layout::default()));
    let mut sum: Cost = chosen.iter().map(|candidate| candidate.0).sum();
    for (id, value) in values.iter().enumerate() {
        let made = match value.origin {
            Origin::Projection { producer, result } => chosen[producer].2[result],
            _ => chosen[id].2[0],
        };
        let uses = |user: usize| {
            values[user]
                .operands
                .iter()
                .enumerate()
                .filter(move |(_, v)| **v == id)
                .map(move |(at, _)| (user, at))
        };
        let uses: Vec<_> = (0..values.len()).flat_map(uses).collect();
        let mut needs: Vec<_> = uses.iter().map(|&(user, at)| (user, chosen[user].1[at])).collect();
        needs.dedup();
        let offered =
            uses.iter().flat_map(|&(user, at)| menus[user].iter().map(move |candidate| candidate.1[at]));
        let is_shared = prices.outline.users[id].len() > 1;
        let mut offered: Vec<_> =
            offered.filter(|_| is_shared).map(|need| if need == SETTLED { whole } else { need }).collect();
        offered.sort();
        offered.dedup();
        let through = |shared: LayoutId| -> Cost {
            let onward = needs
                .iter()
                .map(|&(_, need)| prices.fetch(id, made, need).min(prices.fetch(id, shared, need)));
            onward.sum::<Cost>() + prices.fetch(id, made, shared)
        };
        sum += offered.into_iter().chain([made]).map(through).min().unwrap();
    }
    sum
}

fn cheapest(graph: &Graph, mesh: &Mesh, costs: &Costs) -> Cost {
    let outline = Outline::new(&graph.0, mesh);
    let mut prices = Prices::new(&outline, costs, &[]);
    let menus: Vec<_> = (0..graph.0.len()).map(|id| all_candidates(&mut prices, id)).collect();
    let combination = |mut number: usize| {
        let chosen = menus.iter().map(|menu| {
            let candidate = &menu[number % menu.len()];
            number /= menu.len();
            candidate
        });
        total(&mut prices, &menus, &chosen.collect::<Vec<_>>())
    };
    (0..menus.iter().map(Vec::len).product()).map(combination).min().unwrap()
}

#[test]
fn no_plan_of_a_random_small_graph_is_cheaper() {
    /// The femtoseconds with which ties are broken.
    const TIES: Cost = 16;
    for (text, ops, kinds, seeds) in [
        ("a=4", 5, 3, 0..60),
        ("a=2,b=3", 3, 3, 60..100),
        ("a=2,b=2,c=2", 2, 3, 100..110),
        ("a=4", 5, 4, 110..150),
        ("a=2,b=3", 3, 4, 150..180),
    ] {
        let mesh = Mesh::parse(text, None).unwrap();
        for seed in seeds {
            let graph = random_graph(ops, kinds, mesh.sizes().len(), &mut Rng::with_seed(seed));
            let costs = if seed % 2 == 0 { Costs::new(&mesh) } else { Costs::bytes_only(&mesh) };
            let (found, best) = (solve(&graph.0, &mesh, &costs, &[]).cost, cheapest(&graph, &mesh, &costs));
            assert!(found.abs_diff(best) <= TIES, "seed {seed} on {text}: {found} against {best}");
        }
    }
}
