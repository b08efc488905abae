//! The code of an attention's mask and score function, which fills the slots that `heads.cuh` describes.

use shardstep_sharding::Expr;

use crate::{
    backend::cuda::codegen::{
        scalar::{self, held_type},
        source::{CudaSource, emit},
    },
    ir::{
        graph::score::{Formula, MASK_TILE, Term},
        kernel::Axis,
        program::Attend,
    },
};

/// Declares the functions that there are, and gives the mask, the cover and the score function as arguments.
pub(super) fn declare(source: &mut CudaSource, attend: &Attend) -> [&'static str; 3] {
    let axes = |counts: [Expr; 2]| Axis::over(&[&attend.batch[..], &counts].concat());
    let open = |source: &mut CudaSource, name: &str, axes: &[Axis], more: &str| {
        let [heads @ .., query, key] = axes else { return };
        emit!(source, "const auto {name} = [&](ix head, ix {}, ix {}{more}) {{", query.var, key.var);
        source.declare_point(heads, "head");
    };
    let (scores, mut slots) = (axes([attend.queries.clone(), attend.keys.clone()]), ["Absent{}"; 3]);
    if let (Some(mask), Some(cover)) = (&attend.function.mask, &attend.cover) {
        open(source, "is_seen", &scores, "");
        emit!(source, "return {};", write(source, attend, &scores, mask, 's'));
        source.line("};");
        let tiles = axes([&attend.queries, &attend.keys].map(|count| count.div_ceil(MASK_TILE)));
        open(source, "tile_cover", &tiles, "");
        emit!(source, "return *{};", source.address(&cover.at(&tiles)));
        source.line("};");
        emit!(source, "const Cover<{MASK_TILE}, decltype(tile_cover)> cover = {{tile_cover}};");
        [slots[0], slots[1]] = ["is_seen", "cover"];
    }
    if let Some([changed, slope]) = &attend.function.change {
        let real = held_type(source.dtype(attend.q.buffer));
        open(source, "change", &scores, &format!(", {real} score"));
        let [changed, slope] = [(changed, 'c'), (slope, 'd')]
            .map(|(formula, name)| write(source, attend, &scores, formula, name));
        emit!(source, "return ChangedScore<{real}>{{{changed}, {slope}}};");
        source.line("};");
        slots[2] = "change";
    }
    slots
}

/// Declares a variable for each term, and gives the last.
fn write(source: &mut CudaSource, attend: &Attend, axes: &[Axis], formula: &Formula, name: char) -> String {
    for (at, (term, dtype)) in formula.iter().enumerate() {
        let value = match term {
            Term::Score => "score".into(),
            Term::Operand(operand) => {
                format!("widen(*{})", source.address(&attend.operands[*operand].at(axes)))
            }
            Term::Const(value) => scalar::constant(*value, *dtype),
            Term::Map(op, of) => {
                let names: Vec<_> = of.iter().map(|at| format!("{name}{at}")).collect();
                scalar::rounded(&scalar::map(*op, &names, formula[of[of.len() - 1]].1, *dtype), *dtype)
            }
        };
        emit!(source, "const {} {name}{at} = {value};", held_type(*dtype));
    }
    format!("{name}{}", formula.len() - 1)
}
