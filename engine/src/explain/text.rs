//! A plan as lines of text.

use std::fmt;

use super::{
    CollectiveRow, Report, TensorRow,
    fold::{grouped, heaviest, pattern},
    kernels,
    pipeline::PipelineReport,
    units::seconds_text,
};

/// Longer lists are folded, and then cut to their heaviest rows.
const MOST_TENSORS: usize = 12;
const MOST_COLLECTIVES: usize = 12;

impl Report {
    pub(super) fn mesh_text(&self) -> String {
        self.mesh.iter().map(|axis| format!("{}={}", axis.name, axis.size)).collect::<Vec<_>>().join(",")
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = self.summary_lines();
        lines.extend(self.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines.push(format!("mesh {}", self.mesh_text()));
        lines.extend(self.sizes.iter().map(|size| format!("size {}", size.text())));
        let planned = |input: &TensorRow| if input.planned { ", planned".into() } else { String::new() };
        lines.extend(tensor_lines("input", self.inputs.iter().collect(), planned));
        lines.extend(self.collective_lines());
        let (mut outputs, updates): (Vec<_>, Vec<_>) =
            self.outputs.iter().partition(|output| output.updates.is_none());
        let are_few = updates.len() <= MOST_TENSORS;
        outputs.extend(updates.iter().filter(|_| are_few));
        let updated = |output: &TensorRow| {
            output.updates.as_ref().map(|path| format!(", updates {path}")).unwrap_or_default()
        };
        lines.extend(tensor_lines("output", outputs, updated));
        lines.extend((!are_few).then(|| format!("and {} inputs are updated where they lie", updates.len())));
        lines.extend(kernels::lines(&self.kernels));
        lines.extend(self.pipeline.iter().flat_map(PipelineReport::lines));
        lines
    }

    fn collective_lines(&self) -> Vec<String> {
        let time = |&(collective, count): &(&CollectiveRow, usize)| collective.seconds * count as f64;
        let all = match self.collectives.len() {
            ..=MOST_COLLECTIVES => self.collectives.iter().map(|collective| (collective, 1)).collect(),
            _ => self.folded_collectives(),
        };
        let ([shown, others], mut lines) = (heaviest(all, MOST_COLLECTIVES, time), Vec::new());
        for (collective @ CollectiveRow { kind, axes, bytes, source, scope, moves_input, .. }, count) in shown
        {
            let path = |path: &String| if count > 1 { pattern(path) } else { path.clone() };
            let scope = if scope.is_empty() { String::new() } else { format!("in {} ", path(scope)) };
            let moves = moves_input
                .as_ref()
                .map(|input| format!(", moves input {}", path(input)))
                .unwrap_or_default();
            let times = collective.times * count as u128;
            let times = if times > 1 { format!(" {times} times") } else { String::new() };
            lines.push(format!(
                "{kind} over {}: {bytes} bytes{times}, {scope}at {source}{moves}",
                axes.join(",")
            ));
            lines.push(format!("  runner-up: {}", collective.runner_up_text()));
        }
        if !others.is_empty() {
            let count: usize = others.iter().map(|other| other.1).sum();
            let seconds = seconds_text(others.iter().map(time).sum());
            lines.push(format!(
                "and {count} lighter collectives of {seconds} in all, which the JSON and the page list"
            ));
        }
        lines
    }
}

/// Of many tensors, those of one type and placement share a line.
fn tensor_lines(role: &str, tensors: Vec<&TensorRow>, remark: impl Fn(&TensorRow) -> String) -> Vec<String> {
    let all = match tensors.len() {
        ..=MOST_TENSORS => tensors.into_iter().map(|tensor| (tensor, 1)).collect(),
        _ => grouped(tensors, |tensor| (&tensor.dtype, &tensor.shape, &tensor.splits)),
    };
    let [shown, others] =
        heaviest(all, MOST_TENSORS, |(tensor, count)| tensor.shard_bytes as f64 * *count as f64);
    let line = |(tensor, count): (&TensorRow, usize)| {
        let more = if count > 1 { format!(" and {} like it", count - 1) } else { String::new() };
        format!(
            "{role} {}{more}: {}, {}{}",
            tensor.name,
            tensor.type_text(),
            tensor.placement,
            remark(tensor)
        )
    };
    let count: usize = others.iter().map(|other| other.1).sum();
    let rest = (count > 0).then(|| format!("and {count} smaller {role}s, which the JSON and the page list"));
    shown.into_iter().map(line).chain(rest).collect()
}

/// Control characters in names are escaped, so that no name can pass for a line of its own.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for line in self.lines() {
            for letter in line.chars() {
                if letter.is_control() {
                    write!(f, "{}", letter.escape_default())
                } else {
                    write!(f, "{letter}")
                }?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
