//! Fusion: from a rank graph to loop nests and library calls.
//!
//! Nodes are visited last to first. By the time a node is reached, every nest that reads it has said which
//! elements it wants, so [`policy`] can count what computing it in those nests would repeat. A node that is
//! not computed there gets a buffer. The first nest that reads it may fill that on the side; otherwise it gets a
//! nest of its own, which in turn makes demands on earlier nodes.

mod addends;
pub(crate) mod chunks;
mod cover;
mod dot_dims;
mod draft;
mod fuser;
mod library;
mod lower;
mod memory_order;
mod order;
mod policy;
mod postpone;
mod prepare;
pub(crate) mod rematerialize;
mod rewriter;
mod shared_keys;
mod simplify;
pub(crate) mod slots;
mod storage;
mod views;
mod windows;

use std::collections::HashSet;

use self::{fuser::Fuser, storage::count_readers};
use crate::{
    error::Result,
    ir::{
        dag::NodeId,
        local::LocalGraph,
        program::{Action, Instruction, Place, Program},
    },
    passes::target::Processor,
};

/// A program with one nest in each kernel, whose buffers have no places yet. Its faults follow the given `faults`.
pub(super) fn fuse(mut graph: LocalGraph, faults: Vec<String>, processor: Processor) -> Result<Program> {
    let nodes = &prepare::prepare(&mut graph, processor);
    let readers = count_readers(nodes, &graph.outputs);
    let mut fuser = Fuser {
        nodes,
        symbols: &graph.symbols,
        traits: policy::traits(nodes, &readers, processor),
        readers,
        demands: nodes.iter().map(|_| Vec::new()).collect(),
        drafts: Vec::new(),
        stored: vec![None; nodes.len()],
        needed_at: vec![NodeId::MAX; nodes.len()],
        vectors: HashSet::new(),
        buffers: Vec::new(),
        faults,
    };
    let inputs = graph.inputs.iter().map(|(node, _)| fuser.buffer(*node)).collect();
    let products = nodes.padded_products.iter().map(|product| (product, product));
    for (&read, &stored) in nodes.windows.iter().chain(products) {
        if fuser.readers[read] > 0 {
            fuser.buffer(stored);
        }
    }
    let mut results = 0..;
    let outputs = graph.outputs.iter().map(|output| {
        let place = output.updates.map_or_else(|| Place::Result(results.next().unwrap_or(0)), Place::Input);
        (fuser.buffer(output.node), place)
    });
    let outputs = outputs.collect();

    let mut actions = Vec::new();
    for id in (0..nodes.len()).rev() {
        let instruction = |action| (id, Instruction::new(action, nodes[id].source.clone()));
        actions.extend(fuser.visit(id)?.into_iter().map(instruction));
    }
    actions.extend(fuser.drafts.into_iter().map(|mut draft| {
        let (root, source) = (draft.root, |id: NodeId| nodes[id].source.clone());
        let fused = draft.inlined.drain(..).map(source).collect();
        let action = Action::from(draft.finish());
        (root, Instruction { fused, ..Instruction::new(action, source(root)) })
    }));
    actions.sort_by_key(|(id, _)| *id);
    Ok(Program {
        name: String::new(),
        instructions: actions.into_iter().map(|(_, instruction)| instruction).collect(),
        buffers: fuser.buffers,
        faults: fuser.faults,
        inputs,
        outputs,
        scratch_bytes: 0,
        host_bytes: 0,
        symbols: graph.symbols,
    })
}
