//! Other forms of a graph, in which each rank keeps the rows that it has selected, however many those are.
//!
//! In such a form the mesh cuts the size of a selection raggedly, along one axis. The ranks' counts are further sizes
//! from the data. Each form is planned, and the cheapest plan wins.

use shardstep_sharding::{Cut, Expr, Mesh, Ragged, Role, SizeRange};

use crate::ir::{
    dag::NodeId,
    graph::{Graph, Node, op::Op},
    size::Symbol,
};

/// Each rank's count is a size, and takes a launch to set.
const MOST_RANKS: usize = 16;

/// A form for each axis, if the graph selects anything that may be ragged.
pub(crate) fn forms(graph: &Graph, mesh: &Mesh) -> Vec<(Graph, Mesh)> {
    let selections: Vec<_> =
        (0..graph.nodes.len()).filter(|&id| may_be_ragged(graph, &graph.nodes[id])).collect();
    let suits = |axis: &usize| !selections.is_empty() && (2..=MOST_RANKS).contains(&mesh.sizes()[*axis]);
    let form = |axis: usize| {
        let (mut graph, mut mesh) = (graph.clone(), mesh.clone());
        for &selection in &selections {
            let ragged = add_counts(&mut graph, &mesh, selection, axis);
            even_out_results(&mut graph, &ragged.extent);
            mesh = mesh.with_ragged(ragged);
        }
        (graph, mesh)
    };
    (0..mesh.sizes().len()).filter(suits).map(form).collect()
}

/// The size that `extent` is.
pub(crate) fn symbol_of(extent: &Expr) -> Option<usize> {
    let mut found = None;
    extent.for_each_var(&mut |var| {
        found = Some(var.id).filter(|_| var.role == Role::Size && Expr::from(*var) == *extent)
    });
    found
}

/// Users' code that sees shards expects equal chunks, and so does a sort.
fn may_be_ragged(graph: &Graph, node: &Node) -> bool {
    let has_it = |other: &Node| other.shape.iter().any(|extent| *extent == node.shape[0]);
    let sees_it = |user: &Node| {
        matches!(user.op, Op::Relabel { .. } | Op::Custom(_) | Op::Host(_) | Op::Sort)
            && (has_it(user) || user.inputs.iter().any(|&input| has_it(&graph.nodes[input])))
    };
    node.op == Op::Selection && symbol_of(&node.shape[0]).is_some() && !graph.nodes.iter().any(sees_it)
}

fn add_symbol(graph: &mut Graph, symbol: Symbol) -> Expr {
    let expr = symbol.expr(graph.symbols.len());
    graph.symbols.push(symbol);
    expr
}

fn add_counts(graph: &mut Graph, mesh: &Mesh, selection: NodeId, axis: usize) -> Ragged {
    let node = &graph.nodes[selection];
    let (extent, source) = (node.shape[0].clone(), &graph.nodes[node.inputs[1]].shape[0]);
    let (most, name) = (Cut::new(source, mesh, axis).len.bound().min(extent.bound()), graph.show(&extent));
    let count = |coord: usize| {
        let name = format!("{name} at {coord} of {}", mesh.names()[axis]);
        add_symbol(graph, Symbol { name, min: 0, max: Some(most), hint: None, is_from_data: true })
    };
    let counts = (0..mesh.sizes()[axis]).map(count).collect();
    Ragged { extent, axis, counts }
}

/// Arrays have equal chunks. So results get another size with the same value, which the mesh cuts so.
fn even_out_results(graph: &mut Graph, extent: &Expr) {
    let (Some(symbol), mut even) = (symbol_of(extent), None) else { return };
    for output in 0..graph.outputs.len() {
        while let Some(dim) =
            graph.nodes[graph.outputs[output].node].shape.iter().position(|other| other == extent)
        {
            let even = even.get_or_insert_with(|| {
                let setters = graph.nodes.iter().filter(|node| node.op == Op::SetSize(symbol));
                let twins: Vec<_> = setters
                    .map(|node| Node { op: Op::SetSize(graph.symbols.len()), ..node.clone() })
                    .collect();
                graph.nodes.extend(twins);
                add_symbol(graph, graph.symbols[symbol].clone())
            });
            let ragged = std::mem::replace(&mut graph.outputs[output].node, graph.nodes.len());
            let mut node = Node {
                op: Op::Slice { dim, start: 0.into(), step: 1 },
                inputs: vec![ragged],
                ..graph.nodes[ragged].clone()
            };
            node.shape[dim] = even.clone();
            graph.nodes.push(node);
        }
    }
}

/// The range at which a size is priced. Prices are for equal chunks, and ranks wait for the busiest, which may have
/// selected all that it can. So a ragged size counts as if every rank had.
pub(crate) fn priced_range(symbol: &Symbol, id: usize, mesh: &Mesh) -> SizeRange {
    let range = symbol.range();
    let Some(Ragged { counts, .. }) = mesh.ragged(&symbol.expr(id)) else { return range };
    let padded = |size: usize| size.min(counts[0].bound()) * counts.len();
    SizeRange { min: padded(range.min), max: range.max.map(padded), hint: range.hint.map(padded), ..range }
}
