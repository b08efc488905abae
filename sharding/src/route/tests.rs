use super::{Move, ReshardStep, route};
use crate::{
    Cargo, Costs, Layout, Mesh,
    Placement::{self, Only, Partial, Replicate, Shard},
    Reduction::{Max, Sum},
    Transfer,
};

/// Every layout of a matrix on `axes` axes, with every order of the axes that share a dimension.
fn layouts(axes: usize) -> Vec<Layout> {
    let mut all = vec![Layout::default()];
    for _ in 0..axes {
        let changes = |layout: Layout| {
            let placements = [Replicate, Shard(0), Shard(1), Only(1), Partial(Sum), Partial(Max)].into_iter();
            let allowed =
                |&to: &Placement| !matches!((to, layout.partial()), (Partial(a), Some(b)) if a != b);
            let on_each_axis = |to| (0..axes).map(move |axis| (axis, to));
            let pairs = placements.filter(allowed).flat_map(on_each_axis);
            pairs.map(|(axis, to)| layout.clone().with(axis, to)).collect::<Vec<_>>()
        };
        all = all.into_iter().flat_map(changes).collect();
        all.sort();
        all.dedup();
    }
    all
}

/// Whether the step's move can be made from its layout.
fn is_legal(ReshardStep { action, axes, from, to }: &ReshardStep) -> bool {
    axes.iter().all(|&axis| match *action {
        Move::Slice(_) => from.placement(axis) == Replicate,
        Move::Unreduce(op) => from.placement(axis) == Replicate && from.partial().is_none_or(|p| p == op),
        Move::AllReduce(op) | Move::ReduceScatter(op, _) => from.placement(axis) == Partial(op),
        Move::AllGather(dim) => from.axes(dim).last() == Some(axis),
        Move::AllToAll { join, cut } => from.axes(join).last() == Some(axis) && join != cut,
        Move::Exchange => from.partial() == to.partial() && !matches!(from.placement(axis), Partial(_)),
    })
}

fn steps(from: &Layout, to: &Layout, mesh: &Mesh) -> Vec<ReshardStep> {
    route(from, to, Cargo { shape: &[1200, 2400], element_bytes: 4, mesh, costs: &Costs::new(mesh) }).steps
}

fn moves(mesh: &str, from: &[Placement], to: &[Placement]) -> Vec<(Move, Vec<usize>)> {
    let steps = steps(&Layout::new(from), &Layout::new(to), &Mesh::parse(mesh, None).unwrap());
    steps.into_iter().map(|step| (step.action, step.axes.to_vec())).collect()
}

#[test]
fn legal_steps_lead_from_any_layout_to_any_other() {
    let (mesh, layouts) = (Mesh::parse("a=2,b=3,c=2", None).unwrap(), layouts(3));
    for (from, to) in layouts.iter().flat_map(|from| layouts.iter().map(move |to| (from, to))) {
        let steps = steps(from, to, &mesh);
        let mut now = from;
        for step in &steps {
            assert!(step.from == *now && is_legal(step), "{step:?}, on the way to {to:?}");
            now = &step.to;
        }
        assert_eq!(now, to, "from {from:?}");
        assert!(steps.len() <= 2 * mesh.sizes().len(), "{steps:?}");
    }
}

#[test]
fn one_axis_takes_the_named_collective() {
    for (from, to, want) in [
        (Replicate, Shard(1), Move::Slice(1)),
        (Shard(1), Replicate, Move::AllGather(1)),
        (Shard(0), Shard(1), Move::AllToAll { join: 0, cut: 1 }),
        (Partial(Max), Replicate, Move::AllReduce(Max)),
        (Partial(Sum), Shard(0), Move::ReduceScatter(Sum, 0)),
    ] {
        assert_eq!(moves("a=4", &[from], &[to]), [(want, vec![0])]);
        assert_eq!(moves("a=1", &[from], &[to]), []);
    }
}

#[test]
fn the_shard_shrinks_before_it_travels() {
    let found = moves("a=2,b=2,c=2", &[Shard(0), Partial(Sum), Replicate], &[Replicate, Replicate, Shard(1)]);
    let want = [(Move::Slice(1), vec![2]), (Move::AllReduce(Sum), vec![1]), (Move::AllGather(0), vec![0])];
    assert_eq!(found, want);
}

#[test]
fn one_all_reduce_spans_all_its_axes() {
    assert_eq!(moves("a=2,b=2", &[Partial(Sum); 2], &[]), [(Move::AllReduce(Sum), vec![0, 1])]);
}

#[test]
fn one_exchange_replaces_a_detour() {
    assert_eq!(
        moves("a=2,b=2", &[Shard(0), Shard(1)], &[Shard(1), Shard(0)]),
        [(Move::Exchange, vec![0, 1])]
    );
    assert_eq!(moves("a=2,b=2", &[Only(0), Shard(0)], &[Only(1), Shard(0)]), [(Move::Exchange, vec![0])]);
    assert_eq!(moves("a=2", &[Replicate], &[Only(1)]), [(Move::Exchange, vec![])]);
}

#[test]
fn the_price_of_a_transfer_counts_its_pieces() {
    let mesh = Mesh::parse("a=2,b=3,c=2", None).unwrap();
    let layouts: Vec<_> = layouts(3).into_iter().filter(|layout| layout.partial().is_none()).collect();
    for (from, to) in layouts.iter().flat_map(|from| layouts.iter().map(move |to| (from, to))).step_by(7) {
        let transfer = Transfer::between(from, to, &[7i128, 5]);
        let piece = |sender: usize, receiver: usize| {
            let pieces = transfer.pieces(&mesh.coords(sender), &mesh.coords(receiver), &mesh);
            let sent = pieces.iter().filter(|_| sender != receiver);
            sent.map(|piece| piece.runs.iter().map(|run| run.len as u128).product::<u128>()).sum()
        };
        let busiest = |load: &dyn Fn(usize, usize) -> u128| {
            let of = |rank| mesh.group(rank, &transfer.axes).into_iter().map(|other| load(rank, other)).sum();
            (0..mesh.ranks()).map(of).max().unwrap()
        };
        let traffic = transfer.traffic(&mesh);
        assert_eq!(
            (traffic.sent, traffic.received),
            (busiest(&piece), busiest(&|a, b| piece(b, a))),
            "{transfer:?}"
        );
    }
}
