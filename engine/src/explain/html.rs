//! A plan as one page that needs no other file, and runs no script. `maud` escapes every name.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{
    CollectiveRow, Report, TensorRow,
    fold::{grouped, pattern},
    kernels,
    memory::bytes_text,
    units::seconds_text,
};

const COLOURS: [&str; 6] = ["#2f7de1", "#e08a1e", "#2fa36b", "#b65ad1", "#d9534f", "#6c7a89"];
/// The mesh is drawn up to this many rows and columns, and a tensor with up to this many cuts a side.
const MOST_CELLS: usize = 16;
const CELL: usize = 34;
const SHARD_SIDE: [f64; 2] = [48.0, 96.0];

fn colour(position: usize) -> &'static str {
    COLOURS[position % COLOURS.len()]
}

fn bar(parts: &[(f64, &str)], whole: f64) -> Markup {
    html! { div.bar { @for (part, colour) in parts {
        i style=(format!("width:{:.2}%;background:{colour}", 100.0 * part / whole.max(f64::MIN_POSITIVE))) {}
    } } }
}

/// A bar of `parts`, each with its name, its size and that as text, and a key to it.
fn shares(parts: &[(&str, f64, String)], whole: f64) -> Markup {
    html! {
        (bar(&Vec::from_iter(parts.iter().enumerate().map(|(at, part)| (part.1, colour(at)))), whole))
        @for (at, (name, _, text)) in parts.iter().enumerate() { div { (key(colour(at))) (name) " " (text) } }
    }
}

fn key(colour: &str) -> Markup {
    html! { span.key style={ "background:" (colour) } {} }
}

impl Report {
    pub fn to_html(&self) -> String {
        let title = format!("Plan on {}", self.mesh_text());
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (title) }
                    p.warning[!self.fits] { b { (self.verdict()) } }
                    @for warning in &self.warnings { p.warning { "Warning: " (warning) } }
                    h2 { "Time" } (self.time_section())
                    h2 { "Memory of a rank" } (self.memory_section())
                    @if !self.candidates.is_empty() { h2 { "Candidates" } (self.candidate_section()) }
                    h2 { "Mesh" } (self.mesh_section())
                    @if let Some(pipeline) = &self.pipeline { h2 { "Pipeline" } (pipeline.section()) }
                    h2 { "Collectives" } (self.cost_section())
                    h2 { "Kernels" } (kernels::section(&self.kernels))
                    h2 { "Inputs" } (self.tensor_table(self.inputs.iter().collect()))
                    h2 { "Results" } (self.tensor_table(self.outputs.iter().filter(|o| o.updates.is_none()).collect()))
                }
            }
        };
        page.into_string()
    }

    /// The position and the size of a mesh axis.
    fn axis(&self, name: &str) -> (usize, usize) {
        let position = self.mesh.iter().position(|axis| axis.name == name).unwrap_or(0);
        (position, self.mesh[position].size)
    }

    /// The last axis runs across, and the others down.
    fn mesh_section(&self) -> Markup {
        let Some((last, others)) = self.mesh.split_last() else { return html! {} };
        let rows: usize = others.iter().map(|axis| axis.size).product();
        let shown = [rows, last.size].map(|count| count.min(MOST_CELLS));
        let starts_group = |row: usize| {
            let inner = |axis: usize| others[axis + 1..].iter().map(|axis| axis.size).product::<usize>();
            (0..others.len()).find(|&axis| row.is_multiple_of(inner(axis)))
        };
        html! {
            svg width=(shown[1] * CELL + 2) height=(shown[0] * CELL + 2) role="img" aria-label="The ranks of the mesh" {
                @for row in 0..shown[0] { @for column in 0..shown[1] {
                    @let (x, y) = (column * CELL + 1, row * CELL + 1);
                    rect.rank.first[row + column == 0] x=(x) y=(y) width=(CELL) height=(CELL) {}
                    text x=(x + CELL / 2) y=(y + CELL / 2) { (row * last.size + column) }
                    @if column > 0 { path d={ "M" (x) " " (y) "v" (CELL) } stroke=(colour(others.len())) stroke-width="2" {} }
                    @if let Some(axis) = starts_group(row).filter(|_| row > 0) {
                        path d={ "M" (x) " " (y) "h" (CELL) } stroke=(colour(axis)) stroke-width="2" {}
                    }
                } }
            }
            @if shown != [rows, last.size] { small { (shown[0] * shown[1]) " of " (rows * last.size) " ranks are drawn." } }
            @for (position, axis) in self.mesh.iter().enumerate() {
                div {
                    (key(colour(position))) code { (axis.name) "=" (axis.size) }
                    span.soft { " " (seconds_text(axis.latency_seconds)) ", " (format!("{:.1}", axis.bytes_per_second / 1e9)) " GB/s" }
                }
            }
        }
    }

    fn time_section(&self) -> Markup {
        let parts =
            Vec::from_iter(self.time_parts().map(|(name, seconds)| (name, seconds, seconds_text(seconds))));
        html! {
            (self.speed()) (shares(&parts, self.seconds))
            @for size in &self.sizes { div.soft { "size " (size.text()) } }
            @for line in self.further_plans() { div.soft { (line) } }
        }
    }

    fn memory_section(&self) -> Markup {
        let (memory, text) = (self.memory, |bytes: usize| bytes_text(bytes as u128));
        let parts = Vec::from_iter(memory.parts().map(|(name, bytes)| (name, bytes as f64, text(bytes))));
        html! {
            (text(memory.total)) " of " (text(self.room())) (shares(&parts, self.room().max(memory.total) as f64))
            @if memory.host > 0 { div.soft { "And " (text(memory.host)) " of pinned host memory." } }
        }
    }

    fn cost_section(&self) -> Markup {
        let mut groups = self.folded_collectives();
        let time = |&(collective, count): &(&CollectiveRow, usize)| collective.seconds * count as f64;
        groups.sort_by(|a, b| time(b).total_cmp(&time(a)));
        let longest = groups.first().map_or(0.0, time).max(self.seconds);
        html! { div.scroll { table {
            tr { th { "Work" } th { "Times" } th { "Bytes" } th { "Time in all" } th { "Cause, and runner-up" } }
            @for group @ (collective, count) in &groups {
                tr {
                    td {
                        (collective.kind) " over " (collective.axes.join(","))
                        small { (collective.tensor) ": " (collective.from) " → " (collective.to) }
                    }
                    td.figure { (*count as u128 * collective.times) }
                    td.figure[collective.bytes.len() < 20] { code { (collective.bytes) } }
                    td.figure {
                        (seconds_text(time(group)))
                        (bar(&[(time(group), colour(self.axis(&collective.axes[0]).0))], longest))
                    }
                    td {
                        code { (collective.source) } @if !collective.scope.is_empty() { " in " (collective.scope) }
                        @if let Some(path) = &collective.moves_input { ", moves " code { (pattern(path)) } }
                        small { "Runner-up: " (collective.runner_up_text()) }
                    }
                }
            }
        } } }
    }

    fn tensor_table(&self, tensors: Vec<&TensorRow>) -> Markup {
        let groups = grouped(tensors, |tensor| (pattern(&tensor.name), &tensor.shape, &tensor.placement));
        html! { div.scroll { table {
            tr { th { "Shards" } th { "Tensor" } th { "Count" } th { "Placement" } th { "A rank holds" } }
            @for (tensor, count) in groups {
                tr {
                    td { (self.shards(tensor)) }
                    td { code { @if count > 1 { (pattern(&tensor.name)) } @else { (tensor.name) } } small { (tensor.type_text()) } }
                    td.figure { (count) }
                    td { (tensor.placement) @if tensor.planned { small { "chosen by the planner" } } }
                    td.figure { (bytes_text(tensor.shard_bytes as u128 * count as u128)) }
                }
            }
        } } }
    }

    /// The first dimension runs down, and the others across. The first rank's part is filled.
    fn shards(&self, tensor: &TensorRow) -> Markup {
        let (first, rest) = tensor.splits.split_at(tensor.splits.len().min(1));
        let [height, width] = SHARD_SIDE;
        let (mut lines, mut own) = (Vec::new(), SHARD_SIDE);
        for (side, dims) in [first, rest].into_iter().enumerate() {
            let mut parts = 1;
            for (axis, size) in dims.iter().flatten().map(|name| self.axis(name)) {
                let drawn =
                    if parts * size > MOST_CELLS { (MOST_CELLS / parts).max(2).min(size) } else { size };
                parts *= drawn;
                own[side] = SHARD_SIDE[side] / parts as f64;
                for at in (1..parts.min(2 * MOST_CELLS))
                    .filter(|at| at % drawn != 0)
                    .map(|at| at as f64 * own[side])
                {
                    let path = if side == 0 {
                        format!("M0 {at:.1}h{width}")
                    } else {
                        format!("M{at:.1} 0v{height}")
                    };
                    lines.push((path, colour(axis)));
                }
            }
        }
        html! {
            svg width=(width) height=(height) role="img" aria-label=(tensor.placement) {
                rect.first width=(own[1]) height=(own[0]) {}
                rect.rank width=(width) height=(height) {}
                @for (path, colour) in lines { path d=(path) stroke=(colour) {} }
            }
        }
    }
}
