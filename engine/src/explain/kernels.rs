//! The kernels of a plan, with those that repeat folded into one row.

use std::{
    borrow::Cow,
    collections::{BTreeSet, HashMap},
    panic::Location,
};

use maud::{Markup, html};
use serde::Serialize;
use shardstep_sharding::Expr;

use super::{fold::heaviest, units::seconds_text};
use crate::{
    cost::timeline::Event,
    ir::program::{Program, choice::KernelKind},
};

/// A slow kernel is worth a warning from this many multiply-adds in one launch.
const HEAVY: f64 = (1u64 << 30) as f64;
/// The text lists no more rows than this, and no more ops in a row than that.
const MOST_LINES: usize = 16;
const MOST_OPS: usize = 12;

/// Kernels of one kind, for the same ops at the same line.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct KernelRow {
    pub kind: &'static str,
    /// Each op that is fused into it, once.
    pub ops: Vec<&'static str>,
    pub source: String,
    pub count: usize,
    pub reason: Cow<'static, str>,
    pub slow: bool,
    /// The most of any one launch, at the priced sizes.
    pub multiply_adds: f64,
    /// That of all launches.
    pub seconds: f64,
}

/// The line, the ops, the kind and the reason.
type RowKey = (&'static Location<'static>, BTreeSet<&'static str>, &'static str, Cow<'static, str>);

/// Gathers rows in the order in which their first kernels run.
#[derive(Default)]
pub(crate) struct KernelTable {
    pub rows: Vec<KernelRow>,
    positions: HashMap<RowKey, usize>,
}

impl KernelTable {
    /// Adds the kernels that were selected for `program`, which runs this many `times` at the `priced` sizes.
    pub fn add(&mut self, program: &Program, events: &[Event], priced: &dyn Fn(&Expr) -> f64, times: usize) {
        for (instruction, event) in
            program.instructions.iter().zip(events).filter(|(own, _)| own.choice.kind != KernelKind::None)
        {
            let (choice, line, ops) = (&instruction.choice, instruction.source.line, instruction.ops());
            let (kind, reason) = (choice.kind.name(), &choice.reason);
            let key = (line, ops.iter().copied().collect(), kind, reason.clone());
            let position = *self.positions.entry(key).or_insert_with(|| {
                let mut seen = BTreeSet::new();
                self.rows.push(KernelRow {
                    kind,
                    ops: ops.into_iter().filter(|&op| seen.insert(op)).collect(),
                    source: line.to_string(),
                    count: 0,
                    reason: reason.clone(),
                    slow: choice.is_slow,
                    multiply_adds: 0.0,
                    seconds: 0.0,
                });
                self.rows.len() - 1
            });
            let row = &mut self.rows[position];
            row.count += times;
            row.seconds += event.time.total() * times as f64;
            row.multiply_adds = row.multiply_adds.max(instruction.action.multiply_adds(priced));
        }
    }

    /// A line for each source line and cause that leaves heavy work to a slow kernel.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for KernelRow { kind, ops, source, reason, .. } in
            self.rows.iter().filter(|row| row.is_heavy_and_slow())
        {
            let warning =
                format!("`{}` at {source} falls to a slow kernel ({kind}): {reason}", ops.join(", "));
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        warnings
    }
}

impl KernelRow {
    fn is_heavy_and_slow(&self) -> bool {
        self.slow && self.multiply_adds >= HEAVY
    }

    fn text(&self) -> String {
        let KernelRow { kind, ops, source, count, reason, .. } = self;
        let more =
            if ops.len() > MOST_OPS { format!(" and {} more", ops.len() - MOST_OPS) } else { String::new() };
        let ops = ops[..ops.len().min(MOST_OPS)].join(", ");
        format!("kernel {count} x {kind}: {ops}{more} at {source}; {reason}")
    }
}

/// Of too many rows, those that take longest are kept.
pub(super) fn lines(rows: &[KernelRow]) -> Vec<String> {
    let [shown, hidden] = heaviest(rows.iter().collect(), MOST_LINES, |row| row.seconds);
    let mut lines: Vec<_> = shown.into_iter().map(KernelRow::text).collect();
    if !hidden.is_empty() {
        let count: usize = hidden.into_iter().map(|row| row.count).sum();
        lines.push(format!("kernel {count} x others, which the JSON and the page list"));
    }
    lines
}

pub(super) fn section(rows: &[KernelRow]) -> Markup {
    html! { div.scroll { table {
        tr { th { "Kernel" } th { "Times" } th { "Time in all" } th { "Fused ops, and their line" } th { "Reason" } }
        @for row in rows {
            tr {
                td { (row.kind) @if row.slow { small { "a slow, general kernel" } } }
                td.figure { (row.count) }
                td.figure { (seconds_text(row.seconds)) }
                td { (row.ops.join(", ")) small { code { (row.source) } } }
                td { (row.reason) }
            }
        }
    } } }
}
