//! Cuts the rows of a large matmul into chunks, where only a nest over those rows and further matmuls use its result.
//! So a loss over a large vocabulary, and its gradient, never have all logits in memory.

use shardstep_sharding::{Expr, Var};

use super::postpone::{dependents, parted};
use crate::ir::{
    kernel::{Axis, BufferId, Def, Nest},
    program::{Action, Buffer, Matmul, Program},
};

/// A chunk has at least so many bytes and rows, so that its matmuls keep their speed.
const LEAST_BYTES: usize = 256 << 20;
const LEAST_ROWS: usize = 2048;
/// A sum over the rows is rounded once for each chunk.
const MOST_CHUNKS: usize = 8;
/// How many instructions may lie between the first matmul and the last.
const REACH: usize = 24;

/// The start and the length along each axis of the rows.
type Chunk = Vec<(usize, usize)>;

/// Each kernel must have one nest.
pub(crate) fn cut_into_chunks(mut program: Program) -> Program {
    for at in (0..program.instructions.len()).rev() {
        if let Some(chain) = Chain::at(&program, at) {
            chain.cut(&mut program);
        }
    }
    program
}

/// A matmul, the nest that reads its result, and the matmuls that read what that makes of each element.
struct Chain {
    /// Their positions, in order.
    members: Vec<usize>,
    /// The result, and what the nest makes of it.
    large: Vec<BufferId>,
    rows: Vec<Axis>,
    /// Those of the rows in the large buffers.
    strides: Vec<usize>,
    chunks: Vec<Chunk>,
    /// For each instruction from the first member to the last, whether it needs a member's result.
    is_late: Vec<bool>,
}

impl Chain {
    fn at(program: &Program, first: usize) -> Option<Chain> {
        let Action::Matmul(maker) = &program.instructions[first].action else { return None };
        let result = maker.out.buffer;
        let bytes = Some(program.buffers[result].bytes()).filter(|&bytes| bytes >= 2 * LEAST_BYTES)?;
        let (near, far) = program.instructions.split_at((first + REACH + 1).min(program.instructions.len()));
        let readers = |buffer: BufferId| {
            Vec::from_iter((first..near.len()).filter(|&at| near[at].action.reads().contains(&buffer)))
        };
        let &[second] = &readers(result)[..] else { return None };
        let nest = program.instructions[second]
            .action
            .only_nest()
            .filter(|nest| nest.reductions().next().is_some())?;
        let wide = nest.stores.iter().filter(|(store, _)| !nest.inner.is_empty() && !nest.is_of_row(store));
        let large: Vec<_> = [result].into_iter().chain(wide.map(|(store, _)| store.buffer)).collect();
        let members: Vec<_> =
            [first, second].into_iter().chain(large[1..].iter().flat_map(|&made| readers(made))).collect();
        let is_kept = |&buffer: &BufferId| {
            program.outputs.iter().any(|output| output.0 == buffer)
                || program.buffers.iter().any(|other| other.base == Some(buffer))
                || program.buffers[buffer].len != program.buffers[result].len
        };
        let last = *members.last()?;
        if large.len() > 2 || large.iter().any(is_kept) || !Axis::are_fixed(&nest.outer) {
            return None;
        }
        let (rows, strides) = (nest.outer.clone(), row_strides(nest, &large, program.buffers[result].len)?);
        let count = (bytes / LEAST_BYTES).min(Axis::points(&rows) / LEAST_ROWS).min(MOST_CHUNKS);
        let span = &program.instructions[first..=last];
        let is_late = dependents(program, span, |at| members.contains(&(first + at)))?;
        let chain = Chain { members, large, chunks: chunks(&rows, count), rows, strides, is_late };
        let is_read_later =
            || far.iter().any(|later| later.action.reads().iter().any(|buffer| chain.large.contains(buffer)));
        (count > 1 && chain.can_cut(program, bytes - bytes / count) && !is_read_later()).then_some(chain)
    }

    /// Whether all members can be cut, and then take no more than the `freed` bytes for their sums.
    fn can_cut(&self, program: &Program, freed: usize) -> bool {
        let action = |at: usize| &program.instructions[at].action;
        let late = (self.members[0]..).zip(&self.is_late).filter(|pair| *pair.1).map(|pair| pair.0);
        let late: Vec<_> =
            late.flat_map(|at| action(at).writes()).filter(|made| !self.large.contains(made)).collect();
        self.members.iter().all(|&at| match action(at) {
            _ if action(at).reads().iter().any(|buffer| late.contains(buffer)) => false,
            // A sum over the rows has two buffers while it grows.
            Action::Matmul(matmul) => self.dims_in(matmul).is_some_and(|dims| {
                !sums_over(matmul, dims[0]) || program.buffers[matmul.out.buffer].bytes() <= freed / 2
            }),
            _ => at == self.members[1],
        })
    }

    /// The dimensions of `matmul` that are the rows. All are summed, or none is.
    fn dims_in(&self, matmul: &Matmul) -> Option<Vec<usize>> {
        let tensors = [&matmul.lhs, &matmul.rhs, &matmul.out].into_iter().chain(&matmul.addend);
        let [large] = Vec::from_iter(tensors.filter(|tensor| self.large.contains(&tensor.buffer)))[..] else {
            return None;
        };
        let dim = |(axis, &stride): (&Axis, &usize)| {
            (0..matmul.shape.len())
                .find(|&dim| large.strides[dim] == stride && matmul.shape[dim] == axis.extent)
        };
        let dims: Vec<_> = self.rows.iter().zip(&self.strides).map(dim).collect::<Option<_>>()?;
        let suits = matmul.groups.is_none()
            && large.offset.known() == Some(0)
            && matmul.shape.iter().all(|extent| extent.known().is_some())
            && dims.iter().all(|&dim| sums_over(matmul, dim) == sums_over(matmul, dims[0]));
        suits.then_some(dims)
    }

    fn cut(&self, program: &mut Program) {
        let (first, mut pieces) = (self.members[0], Vec::new());
        let mut members: Vec<_> = self.members.iter().map(|&at| program.instructions[at].clone()).collect();
        let mut names: Vec<_> = (0..program.buffers.len()).collect();
        for (number, chunk) in self.chunks.iter().enumerate() {
            let span: usize =
                chunk.iter().zip(&self.strides).map(|(&(_, len), stride)| (len - 1) * stride).sum();
            for &buffer in &self.large {
                let len = span + self.strides[self.strides.len() - 1];
                names[buffer] = add(program, Buffer { len, ..program.buffers[buffer].clone() });
            }
            for member in &mut members {
                let mut piece = member.clone();
                match (&mut piece.action, &mut member.action) {
                    (Action::Matmul(piece), Action::Matmul(rest)) => {
                        let is_summed = self.narrow_matmul(piece, chunk);
                        if is_summed && number + 1 < self.chunks.len() {
                            piece.out.buffer = add(program, program.buffers[rest.out.buffer].clone());
                            (rest.addend, rest.bias) = (Some(piece.out.clone()), None);
                        }
                    }
                    (Action::Kernel(kernel), _) => self.narrow_nest(&mut kernel.nests[0], chunk),
                    _ => {}
                }
                names.extend(names.len()..program.buffers.len());
                piece.action.rename(&names);
                pieces.push(piece);
            }
        }
        self.large.iter().for_each(|&unused| program.buffers[unused].len = 0);
        let span = first..first + self.is_late.len();
        let is_other = |at: &usize| !self.members.contains(at);
        let others: Vec<_> =
            span.clone().filter(is_other).map(|at| program.instructions[at].clone()).collect();
        let moves: Vec<_> = span.clone().filter(is_other).map(|at| self.is_late[at - first]).collect();
        let [before, after] = parted(&others, &moves);
        program.instructions.splice(span, [before, pieces, after].concat());
    }

    /// Tells whether it sums over the rows.
    fn narrow_matmul(&self, matmul: &mut Matmul, chunk: &Chunk) -> bool {
        let dims = self.dims_in(matmul).unwrap_or_default();
        for (&dim, &(start, len)) in dims.iter().zip(chunk) {
            matmul.shape[dim] = len.into();
            let Matmul { lhs, rhs, out, bias, addend, .. } = matmul;
            let tensors = [lhs, rhs, out].into_iter().chain(bias).chain(addend);
            for tensor in tensors.filter(|tensor| !self.large.contains(&tensor.buffer)) {
                tensor.offset = &tensor.offset + start * tensor.strides[dim];
            }
        }
        sums_over(matmul, dims[0])
    }

    fn narrow_nest(&self, nest: &mut Nest, chunk: &Chunk) {
        let axis = |(old, &(_, len)): (&Axis, &(usize, usize))| Axis {
            var: Var { max: len as i64 - 1, ..old.var },
            extent: len.into(),
        };
        let axes: Vec<_> = self.rows.iter().zip(chunk).map(axis).collect();
        let moved = |var: &Var| {
            let at = self.rows.iter().position(|axis| axis.var == *var)?;
            Some(Expr::from(axes[at].var) + chunk[at].0)
        };
        nest.exprs_mut().into_iter().for_each(|expr| *expr = expr.substitute(&moved));
        let start: usize = chunk.iter().zip(&self.strides).map(|(&(start, _), stride)| start * stride).sum();
        let loads = nest
            .values
            .iter_mut()
            .filter_map(|value| if let Def::Load(load) = &mut value.def { Some(load) } else { None });
        for access in loads.chain(nest.stores.iter_mut().map(|store| &mut store.0)) {
            if self.large.contains(&access.buffer) {
                access.at = &access.at - start;
            }
        }
        nest.outer = axes.into_iter().filter(|axis| axis.extent.bound() > 1).collect();
    }
}

fn sums_over(matmul: &Matmul, dim: usize) -> bool {
    dim >= matmul.shape.len() - matmul.summed
}

fn add(program: &mut Program, buffer: Buffer) -> BufferId {
    program.buffers.push(buffer);
    program.buffers.len() - 1
}

/// The stride of each outer axis, if the rows fill the `large` buffers in order and the nest stays within each row.
fn row_strides(nest: &Nest, large: &[BufferId], len: usize) -> Option<Vec<usize>> {
    let pitch = len.checked_div(Axis::points(&nest.outer)).filter(|_| !nest.outer.is_empty())?;
    let strides: Vec<_> =
        (1..=nest.outer.len()).map(|next| pitch * Axis::points(&nest.outer[next..])).collect();
    let row: Expr =
        nest.outer.iter().zip(&strides).map(|(axis, &stride)| Expr::from(axis.var) * stride).sum();
    let loads = nest
        .values
        .iter()
        .filter_map(|value| if let Def::Load(load) = &value.def { Some(load) } else { None });
    let accesses: Vec<_> = loads
        .chain(nest.stores.iter().map(|store| &store.0))
        .filter(|access| large.contains(&access.buffer))
        .collect();
    let stays = accesses.iter().all(|access| {
        let (least, most) = (&access.at - &row).range();
        least >= 0 && most < pitch as i64
    });
    let mentions = nest.reads().chain(nest.writes()).filter(|buffer| large.contains(buffer)).count();
    (stays && mentions == accesses.len() && pitch * Axis::points(&nest.outer) == len).then_some(strides)
}

/// About `count` boxes, each of which is a run of the rows.
fn chunks(axes: &[Axis], count: usize) -> Vec<Chunk> {
    let Some((outer, inner)) = axes.split_first() else { return vec![Vec::new()] };
    let extent = outer.extent.bound();
    let (parts, rests) = (count.clamp(1, extent), chunks(inner, (count / extent).max(1)));
    let edge = |part: usize| extent * part / parts;
    let with = |part: usize| {
        rests.iter().map(move |rest| [&[(edge(part), edge(part + 1) - edge(part))], &rest[..]].concat())
    };
    (0..parts).flat_map(with).collect()
}
