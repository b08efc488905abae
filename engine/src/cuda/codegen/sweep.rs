//! Running sums and scatters. Each line is one thread's, so the order of additions is fixed.

use shardstep_sharding::Expr;

use super::{
    THREADS,
    scalar::held_type,
    source::{Source, emit},
};
use crate::compile::{
    nest::Axis,
    program::{Scatter, Sweep},
};

/// Gives the number of blocks.
pub(super) fn write(source: &mut Source, sweep: &Sweep) -> usize {
    let mut lines = Axis::over(&sweep.shape);
    if Axis::points(&lines) == 0 {
        return 0;
    }
    let (input, out) = (sweep.input.at(&lines), sweep.out.at(&lines));
    let along = lines.remove(sweep.dim);
    let blocks = Axis::points(&lines).div_ceil(THREADS).min(source.target.blocks());
    let (count, step) = (source.points(&lines), blocks * THREADS);
    source.line("await_earlier_kernels();");
    emit!(source, "for (ix line = blockIdx.x * THREADS + threadIdx.x; line < {count}; line += {step}) {{");
    source.declare_point(&lines, "line");
    emit!(source, "{} sum = 0;", held_type(source.dtype(out.buffer)));
    emit!(source, "for (ix {0} = 0; {0} < {1}; {0}++) {{", along.var, source.expr(&along.extent));
    let input = source.address(&input);
    match &sweep.scatter {
        None => emit!(source, "*{} = sum = add(sum, *{input});", source.address(&out)),
        Some(Scatter { index, window, fault }) => {
            let stride = sweep.out.strides[sweep.dim];
            let line = source.pointer(out.buffer, &(out.at - Expr::from(along.var) * stride));
            let index = source.address(&index.at(&[along]));
            let [start, len, total] = [&window.start, &window.len, &window.total].map(|e| source.expr(e));
            emit!(source, "const ix k = locate(*{index}, {start}, {len}, {total}, status, {fault});");
            emit!(source, "if (k >= 0) {line}[k * {stride}] = add({line}[k * {stride}], *{input});");
        }
    }
    source.line("}");
    source.line("}");
    blocks
}
