//! How many bytes an instruction moves to and from memory.

use shardstep_sharding::Expr;

use crate::ir::{
    kernel::{Access, Axis, BufferId, Def, Nest},
    program::{Action, Attend, FlashPass, Groups, Matmul, Program, Strided},
};

/// Gives the value of an extent.
pub(crate) type Sizes<'a> = &'a dyn Fn(&Expr) -> f64;

/// The elements that an instruction touches in each buffer, perhaps in several entries.
struct Touched<'a> {
    size: Sizes<'a>,
    entries: Vec<(BufferId, f64)>,
}

/// What is touched twice comes from the cache the second time.
pub(super) fn bytes(program: &Program, action: &Action, size: Sizes) -> f64 {
    let mut touched = Touched { size, entries: Vec::new() };
    match action {
        Action::Kernel(kernel) => kernel.all_nests().for_each(|nest| touched.nest(nest)),
        Action::Matmul(matmul) => touched.matmul(matmul),
        Action::Attend(attend) => touched.attention(attend),
        Action::ScanScatter(scan) => {
            let points: f64 = scan.shape.iter().map(size).product();
            let passes = if scan.scatter.as_ref().is_some_and(|scatter| scatter.adds) { 2.0 } else { 1.0 };
            touched.entries.extend([(scan.input.buffer, points), (scan.out.buffer, passes * points)]);
        }
        _ => touched
            .entries
            .extend([action.reads(), action.writes()].concat().into_iter().map(|id| (id, f64::MAX))),
    }
    for slot in action.slots() {
        // Where only a part of its buffer is read, as of experts, only that part is loaded.
        let own = touched.entries.extract_if(.., |entry| slot.writes().any(|own| own == entry.0));
        let read: f64 = own.map(|entry| entry.1).sum();
        let (share, first) =
            (read / slot.outer.iter().map(|axis| size(&axis.extent)).product::<f64>(), touched.entries.len());
        touched.loads(slot);
        touched.entries[first..].iter_mut().for_each(|entry| entry.1 *= share.min(1.0));
    }
    touched.entries.sort_unstable_by_key(|entry| entry.0);
    let of_buffer = |entries: &[(BufferId, f64)]| {
        let buffer = &program.buffers[entries[0].0];
        entries.iter().map(|entry| entry.1).sum::<f64>().min(buffer.len as f64) * buffer.dtype.bytes() as f64
    };
    touched.entries.chunk_by(|a, b| a.0 == b.0).map(of_buffer).sum()
}

impl Touched<'_> {
    fn nest(&mut self, nest: &Nest) {
        self.loads(nest);
        nest.stores.iter().for_each(|(store, _)| self.access(store, nest.outer.iter().chain(&nest.inner)));
    }

    fn loads(&mut self, nest: &Nest) {
        let own = || nest.outer.iter().chain(&nest.inner);
        let mut axes = Vec::from_iter(own().chain(nest.reductions().flatten()));
        axes.sort_by_key(|axis| axis.var);
        axes.dedup_by_key(|axis| axis.var);
        for (id, value) in nest.values.iter().enumerate() {
            match &value.def {
                Def::Load(load) => self.access(load, axes.iter().copied()),
                Def::Lookup { table, .. } => {
                    let along = axes.iter().filter(|axis| nest.varying(axis)[id]);
                    self.entries.push((table.buffer, along.map(|axis| (self.size)(&axis.extent)).product()));
                }
                Def::Dot { axes, matrix, vector } => {
                    [matrix, vector].into_iter().for_each(|factor| self.access(factor, own().chain(axes)));
                }
                Def::Const(_) | Def::Index(_) | Def::Map(..) | Def::Reduce { .. } => {}
            }
        }
    }

    fn access<'x>(&mut self, access: &Access, axes: impl Iterator<Item = &'x Axis>) {
        let along = axes.filter(|axis| access.moves_along(axis));
        self.entries.push((access.buffer, along.map(|axis| (self.size)(&axis.extent)).product()));
    }

    fn strided<'x>(&mut self, tensor: &Strided, shape: impl IntoIterator<Item = &'x Expr>, times: f64) {
        let along = shape.into_iter().zip(&tensor.strides).filter(|(_, stride)| **stride > 0);
        self.entries
            .push((tensor.buffer, times * along.map(|(extent, _)| (self.size)(extent)).product::<f64>()));
    }

    fn matmul(&mut self, matmul: &Matmul) {
        let matrices = matmul.groups.as_deref().map_or(1.0, |groups| {
            // Rows that choose their groups at random leave some of those out.
            let (count, rows) = (
                (self.size)(&groups.count).max(1.0),
                (self.size)(&matmul.shape[groups.dim]) * matmul.usual_share(),
            );
            let left_out =
                if groups.dim == Groups::ROWS { power(1.0 - 1.0 / count, rows.ceil() as u64) } else { 0.0 };
            count * (1.0 - left_out)
        });
        for (at, tensor) in [&matmul.lhs, &matmul.rhs, &matmul.out].into_iter().enumerate() {
            let is_of_group = matmul.groups.as_ref().is_some_and(|groups| groups.steps[at] > 0);
            self.strided(tensor, &matmul.shape, if is_of_group { matrices } else { matmul.usual_share() });
        }
        matmul.addend.iter().for_each(|addend| self.strided(addend, &matmul.shape, 1.0));
    }

    fn attention(&mut self, attend: &Attend) {
        let of_queries = [(&attend.q, attend.key_width)]
            .into_iter()
            .chain(attend.given.iter().map(|given| (&given[0], attend.value_width)))
            .map(|(tensor, width)| (tensor, &attend.queries, width));
        let of_keys =
            [(&attend.k, &attend.keys, attend.key_width), (&attend.v, &attend.keys, attend.value_width)];
        let outs = attend.outs.iter().zip(attend.out_widths());
        let outs = outs.filter_map(|(out, width)| Some((out.as_ref()?, attend.out_rows(), width)));
        for (tensor, rows, width) in of_queries.chain(of_keys).chain(outs) {
            self.strided(tensor, attend.batch.iter().chain([rows]), width as f64);
        }
    }
}

/// The multiply-adds of a pass of attention, which skips the keys that no query of a tile sees.
pub(super) fn attention_work(attend: &Attend, size: Sizes) -> f64 {
    const HALF_TILE: f64 = 64.0;
    let (queries, keys) = (size(&attend.queries), size(&attend.keys));
    let hidden = (keys - size(&(&attend.reach + &attend.queries)) + queries - HALF_TILE).clamp(0.0, keys);
    let scores = queries * keys - (hidden * hidden - (hidden - queries).max(0.0) * (hidden - queries)) / 2.0;
    // Both backward passes compute the scores and their gradient.
    let [of_keys, of_values] = match attend.pass {
        FlashPass::Forward => [1, 1],
        FlashPass::Dq => [2, 1],
        FlashPass::DkDv => [2, 2],
    };
    let heads: f64 = attend.batch.iter().map(size).product();
    heads * scores * (of_keys * attend.key_width + of_values * attend.value_width) as f64
}

/// By multiplications alone, which give the same bits on every host.
fn power(base: f64, exponent: u64) -> f64 {
    (0..u64::BITS)
        .rev()
        .fold(1.0, |result, bit| result * result * if exponent >> bit & 1 == 1 { base } else { 1.0 })
}
