//! A plan as lines of text.

use std::fmt;

use super::{CollectiveRow, Report, kernels, pipeline::PipelineReport, seconds_text};

impl Report {
    pub(super) fn mesh_text(&self) -> String {
        self.mesh.iter().map(|axis| format!("{}={}", axis.name, axis.size)).collect::<Vec<_>>().join(",")
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("mesh {}", self.mesh_text())];
        lines.extend(self.sizes.iter().map(|size| format!("size {}", size.text())));
        for input in &self.inputs {
            let planned = if input.planned { ", planned" } else { "" };
            lines.push(format!("input {}{planned}", input.text()));
        }
        for collective @ CollectiveRow { kind, axes, bytes, source, scope, moves_input, .. } in
            &self.collectives
        {
            let scope = if scope.is_empty() { String::new() } else { format!("in {scope} ") };
            let moves = moves_input.as_ref().map(|path| format!(", moves input {path}")).unwrap_or_default();
            let times =
                if collective.times > 1 { format!(" {} times", collective.times) } else { String::new() };
            lines.push(format!(
                "{kind} over {}: {bytes} bytes{times}, {scope}at {source}{moves}",
                axes.join(",")
            ));
            lines.push(format!("  runner-up: {}", collective.runner_up_text()));
        }
        for output in &self.outputs {
            let updates = output.updates.as_ref().map(|path| format!(", updates {path}")).unwrap_or_default();
            lines.push(format!("output {}{updates}", output.text()));
        }
        lines.extend(kernels::lines(&self.kernels));
        lines.extend(self.pipeline.iter().flat_map(PipelineReport::lines));
        lines.push(format!("memory {}", self.memory.text()));
        let talking = self.collectives.iter().fold(0.0, |sum, collective| sum + collective.seconds);
        let (all, count) = (seconds_text(self.seconds), self.collectives.len());
        let whose = if self.pipeline.is_some() { "and on all stages together" } else { "of which" };
        lines.push(format!("cost {all}, {whose} {} in collectives ({count})", seconds_text(talking)));
        lines.extend(self.warnings.iter().map(|warning| format!("warning: {warning}")));
        lines
    }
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
