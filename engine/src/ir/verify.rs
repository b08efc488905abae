//! What makes a graph or a kernel well formed. [`super::program::verify`] checks a program's buffers and streams.

use std::fmt::Display;
use std::rc::Rc;

use super::{
    dag::{Dag, DagNode},
    graph::{Graph, Node, factors, op::Op, scalar::MapOp},
    kernel::{Def, Kernel, Nest},
    local::{LocalGraph, LocalNode, LocalOp},
    loops::Looping,
    program::{Action, Buffer, Program},
    results::Arity,
};
use crate::dtype::DType;

/// What is wrong, if anything.
type Finding = Result<(), String>;

/// A representation that can tell whether a pass has left it broken.
pub(crate) trait Verify: Display {
    fn verify(&self) -> Finding;
}

impl<T: Verify> Verify for Rc<T> {
    fn verify(&self) -> Finding {
        T::verify(self)
    }
}

fn require(holds: bool, problem: &str) -> Finding {
    if holds { Ok(()) } else { Err(problem.into()) }
}

/// Checks the edges of a graph, and then each node by `check`.
fn each_node<O: Arity + Looping>(dag: &Dag<O>, check: impl Fn(&DagNode<O>) -> Finding) -> Finding {
    for (id, node) in dag.nodes.iter().enumerate() {
        let reads_rightly = |&input: &usize| dag.nodes[input].op.is_producer() == node.op.picks().is_some();
        let is_in_reach = |&input: &usize| {
            let within = dag.nodes[input].source.within;
            within.is_none_or(|within| dag.loops_around(dag.loop_of(node)).any(|own| own == within))
        };
        require(node.inputs.iter().all(|&input| input < id), "precedes an input")
            .and_then(|()| {
                require(node.inputs.iter().all(reads_rightly), "mistakes an op's results for a tensor")
            })
            .and_then(|()| {
                require(node.inputs.iter().all(is_in_reach), "reads a value of a loop that it is not in")
            })
            .and_then(|()| check(node))
            .map_err(|problem| format!("%{id}, from {}, {problem}", node.source))?;
    }
    let mut ends = dag.outputs.iter().map(|output| output.node).chain(dag.inputs.iter().map(|input| input.0));
    require(
        ends.all(|id| dag.nodes.get(id).is_some_and(|node| !node.op.is_producer())),
        "an input or an output is no tensor",
    )
}

/// Checks the number and the types of the operands of an elementwise op that gives `result`.
fn map_types(op: MapOp, operands: &[DType], result: DType) -> Finding {
    use MapOp::*;
    let fits = match (op, operands) {
        (Cast | Bitcast, [_]) => true,
        (Unpack(_), &[DType::I32, DType::I64]) => result.widened() == DType::F32,
        (Neg | Abs, &[x]) => x == result,
        (Exp | Log | Sqrt | Sin | Cos | Tanh | Erf | Floor, &[x]) => x == result && x.is_float(),
        (Pow | Add | Sub | Mul | Div | Max | Min | And | Or | Xor | Shl | Shr, &[x, y]) => {
            x == y && x == result
        }
        (Eq | Lt | Le, &[x, y]) => x == y && result == DType::Bool,
        (Select, &[condition, x, y]) => condition == DType::Bool && x == y && x == result,
        _ => false,
    };
    if fits { Ok(()) } else { Err(format!("makes {result} by {op:?} of {operands:?}")) }
}

fn input_types<O>(dag: &Dag<O>, node: &DagNode<O>) -> Vec<DType> {
    node.inputs.iter().map(|&input| dag.nodes[input].dtype).collect()
}

impl Verify for Graph {
    fn verify(&self) -> Finding {
        each_node(self, |node| match node.op {
            Op::Map(op) => {
                map_types(op, &input_types(self, node), node.dtype).and_then(|()| fits_its_rule(self, node))
            }
            _ => fits_its_rule(self, node),
        })
    }
}

/// An op's factor rule is also the statement of its shapes: the dimensions of one factor have one size.
fn fits_its_rule(graph: &Graph, node: &Node) -> Finding {
    let rule = factors::of(graph, node).map_err(|error| error.to_string())?;
    let operands = graph.operands_behind(node);
    require(operands.len() == rule.operands.len(), "has another number of operands than its rule")?;
    // These ops cut, pad or regroup the dimensions that their factors split.
    let is_resized = !rule.shared.is_empty() || matches!(node.op, Op::Relabel { .. });
    let tensors = operands.iter().map(|&operand| &graph.nodes[operand].shape).zip(&rule.operands);
    let mut sizes = vec![None; rule.factors.len()];
    for (shape, dims) in tensors.chain([(&node.shape, &rule.result)]) {
        require(shape.len() == dims.len(), "has a tensor with another number of dimensions than its rule")?;
        for (size, factor) in shape.iter().zip(dims) {
            let agrees = factor.is_none_or(|factor| *sizes[factor].get_or_insert(size) == size);
            require(agrees || is_resized, "has dimensions of one factor whose sizes differ")?;
        }
    }
    Ok(())
}

impl Verify for LocalGraph {
    fn verify(&self) -> Finding {
        each_node(self, |node: &LocalNode| {
            let dims: Vec<_> = node.inputs.iter().map(|&input| self.nodes[input].shape.len()).collect();
            let (types, own) = (input_types(self, node), node.shape.len());
            let keeps_type = || types.iter().all(|&dtype| dtype == node.dtype);
            let fits = match &node.op {
                LocalOp::Map(op) => {
                    map_types(*op, &types, node.dtype).map(|()| dims.iter().all(|&n| n == own))?
                }
                LocalOp::View(index) => dims == [index.len()] && keeps_type(),
                LocalOp::Concat { .. } | LocalOp::Update { .. } | LocalOp::Cumsum { .. } => {
                    dims.iter().all(|&n| n == own) && keeps_type()
                }
                LocalOp::Reduce { dims: reduced, .. } => dims == [own + reduced.len()] && keeps_type(),
                LocalOp::Contract(labels) => {
                    dims == [labels.lhs.len(), labels.rhs.len()] && own == labels.out.len()
                }
                LocalOp::Assemble(spots) => {
                    spots.iter().map(|spot| spot.strides.len()).eq(dims.iter().copied()) && keeps_type()
                }
                _ => true,
            };
            require(fits, "has operands that do not fit it")
        })
    }
}

/// Checks the kernels, which needs no places for the buffers.
impl Verify for Program {
    fn verify(&self) -> Finding {
        self.instructions.iter().try_for_each(|instruction| {
            let kernel = if let Action::Kernel(kernel) = &instruction.action { Some(kernel) } else { None };
            let mut nests = kernel.into_iter().flat_map(Kernel::all_nests).chain(instruction.action.slots());
            let checked = nests.try_for_each(|nest| is_well_typed(nest, &self.buffers));
            checked.map_err(|problem| format!("the kernel for {instruction} {problem}"))
        })
    }
}

fn is_well_typed(nest: &Nest, buffers: &[Buffer]) -> Finding {
    for (id, value) in nest.values.iter().enumerate() {
        let earlier = |operand: &usize| {
            nest.values[..id].get(*operand).map(|value| value.dtype).ok_or("uses a value before it is made")
        };
        let fits = match &value.def {
            Def::Const(_) => true,
            Def::Index(_) => value.dtype == DType::I64,
            Def::Load(access) => buffers[access.buffer].dtype == value.dtype,
            Def::Lookup { table, index, .. } => {
                buffers[table.buffer].dtype == value.dtype && earlier(index)? == DType::I64
            }
            Def::Map(op, operands) => {
                map_types(*op, &operands.iter().map(earlier).collect::<Result<Vec<_>, _>>()?, value.dtype)
                    .map(|()| true)?
            }
            Def::Reduce { body, .. } => earlier(body)? == value.dtype,
            Def::Dot { matrix, vector, .. } => {
                let dtype = buffers[matrix.buffer].dtype;
                require(
                    nest.inner.is_empty() && nest.reductions().next().is_none(),
                    "mixes a GEMV with other loops",
                )?;
                buffers[vector.buffer].dtype == dtype && [dtype, dtype.widened()].contains(&value.dtype)
            }
        };
        require(fits, "has a value of the wrong type")?;
    }
    let fits = nest.stores.iter().all(|(access, value)| {
        nest.values.get(*value).is_some_and(|value| value.dtype == buffers[access.buffer].dtype)
    });
    require(fits, "stores a value in a buffer of another type")
}
