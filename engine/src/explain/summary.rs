//! The verdict on a plan: whether it fits, how fast it is, where time and memory go, and what it was chosen from.

use maud::{Markup, html};

use super::{CandidateRow, IntervalRow, Report, SizeRow, StepRow, memory::bytes_text, units::seconds_text};

/// The text lists no more candidates than this.
const MOST_CANDIDATES: usize = 8;
const CHART: [f64; 2] = [640.0, 240.0];
const MARGIN: f64 = 24.0;

/// Such as `4.20 ms, 238 tokens a second`.
fn speed_text(seconds: f64, tokens_per_second: Option<f64>) -> String {
    let Some(rate) = tokens_per_second else { return seconds_text(seconds) };
    let digits = format!("{rate:.0}");
    let groups = Vec::from_iter(digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy));
    let rate = if rate < 10.0 { format!("{rate:.2}") } else { groups.join(",") };
    format!("{}, {rate} tokens a second", seconds_text(seconds))
}

impl CandidateRow {
    fn name(&self) -> String {
        format!("{} {}", self.mesh, self.settings).trim_end().into()
    }

    fn text(&self) -> String {
        let memory = bytes_text(self.memory as u128);
        format!("{}: {}, {memory}", self.name(), speed_text(self.seconds, self.tokens_per_second))
    }
}

impl Report {
    /// The bytes that a rank may hold.
    pub(super) fn room(&self) -> usize {
        self.memory.limit.unwrap_or(self.gpu.memory)
    }

    /// Counts what other work on the same arguments holds, which is `total` bytes in all.
    pub fn make_room(&mut self, total: usize) {
        self.memory.other_steps += total.saturating_sub(self.memory.total);
        self.memory.total = self.memory.total.max(total);
        self.fits = self.memory.total <= self.room();
    }

    /// The report of a step that runs these `parts` in the place of this plan, if there are any. It is that of the part in
    /// which this one is priced, with the whole ranges and a row for each part.
    pub fn of_intervals(sizes: Vec<SizeRow>, mut parts: Vec<Report>) -> Option<Report> {
        let row = |part: &Report| IntervalRow {
            sizes: part.sizes.clone(),
            seconds: part.seconds,
            moved_bytes: part.collectives.iter().map(|collective| collective.moved_bytes).sum(),
            memory: part.memory.total,
        };
        let intervals = Vec::from_iter(parts.iter().map(row));
        let is_usual = |part: &Report| {
            part.sizes.iter().zip(&sizes).all(|(own, whole)| (own.min..=own.max).contains(&whole.priced_at))
        };
        let usual = parts.iter().position(is_usual)?;
        let mut report = Report { sizes, intervals, ..parts.swap_remove(usual) };
        parts.iter().for_each(|part| report.make_room(part.memory.total));
        Some(report)
    }

    pub(super) fn verdict(&self) -> String {
        let [total, room] = [self.memory.total, self.room()].map(|bytes| bytes_text(bytes as u128));
        let room = match self.memory.limit {
            Some(_) => format!("a limit of {room}, on the GPU {}", self.gpu.name),
            None => format!("the {room} of the GPU {}", self.gpu.name),
        };
        format!("{}: a rank needs {total} of {room}", if self.fits { "fits" } else { "does not fit" })
    }

    /// The name and the seconds of each part of the time that has any.
    pub(super) fn time_parts(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let time = self.time;
        let parts = [
            ("matmuls", time.matmuls),
            ("attention", time.attention),
            ("other kernels", time.other_kernels),
            ("communication", time.communication),
            ("waiting for other stages", time.idle),
        ];
        parts.into_iter().filter(|part| part.1 > 1e-9)
    }

    pub(super) fn speed(&self) -> String {
        speed_text(self.seconds, self.tokens_per_second)
    }

    /// A line for each other step, and for each interval.
    pub(super) fn further_plans(&self) -> Vec<String> {
        let step =
            |step: &StepRow| format!("{} {}", step.name, speed_text(step.seconds, step.tokens_per_second));
        let interval = |own: &IntervalRow| {
            let narrower = own
                .sizes
                .iter()
                .zip(&self.sizes)
                .filter(|(own, whole)| (own.min, own.max) != (whole.min, whole.max));
            let sizes = Vec::from_iter(narrower.map(|(own, _)| own.text())).join("; ");
            format!("interval {sizes}: {}, moves {}", seconds_text(own.seconds), bytes_text(own.moved_bytes))
        };
        self.other_steps.iter().map(step).chain(self.intervals.iter().map(interval)).collect()
    }

    pub(super) fn summary_lines(&self) -> Vec<String> {
        let share = |(name, seconds): (&str, f64)| format!("{:.0}% {name}", 100.0 * seconds / self.seconds);
        let shares = Vec::from_iter(self.time_parts().map(share)).join(", ");
        let time = format!("time {}: {shares}", self.speed()).trim_end_matches([':', ' ']).into();
        let mut lines = vec![self.verdict(), time, format!("memory {}", self.memory.text())];
        lines.extend(self.further_plans());
        let candidate = |(at, own): (usize, &CandidateRow)| format!("candidate {}: {}", at + 1, own.text());
        lines.extend(self.candidates.iter().take(MOST_CANDIDATES).enumerate().map(candidate));
        lines
    }

    /// Memory runs across, and speed up.
    pub(super) fn candidate_section(&self) -> Markup {
        let ([width, height], best) = (CHART, self.candidates.first().map_or(0.0, |best| best.seconds));
        let x = |bytes: usize| (MARGIN + (width - 2.0 * MARGIN) * bytes as f64 / self.room() as f64).round();
        let y = |seconds: f64| (height - MARGIN - (height - 2.0 * MARGIN) * best / seconds).round();
        html! {
            div.scroll { svg width=(width) height=(height) role="img" aria-label="The speed and the memory of each candidate" {
                path.rank d=(format!("M{MARGIN} {MARGIN}V{}H{}V{MARGIN}", height - MARGIN, width - MARGIN)) {}
                text x=(MARGIN) y=(height - MARGIN / 2.0) { "0" }
                text x=(width - 1.5 * MARGIN) y=(height - MARGIN / 2.0) { (bytes_text(self.room() as u128)) }
                @for (at, own) in self.candidates.iter().enumerate().rev() {
                    circle cx=(x(own.memory)) cy=(y(own.seconds)) r="9" fill=(if at == 0 { "#2fa36bc0" } else { "#2f7de160" }) {
                        title { (own.text()) }
                    }
                    text x=(x(own.memory)) y=(y(own.seconds)) { (at + 1) }
                }
            } }
            small { "A rank's memory runs across, up to what there is. Speed runs up, from none to that of the best." }
            div.scroll { table {
                tr { th {} th { "Mesh and settings" } th { "Speed" } th { "Memory" } }
                @for (at, own) in self.candidates.iter().enumerate() {
                    tr {
                        td.figure { (at + 1) }
                        td { code { (own.name()) } }
                        td.figure { (speed_text(own.seconds, own.tokens_per_second)) }
                        td.figure { (bytes_text(own.memory as u128)) }
                    }
                }
            } }
        }
    }
}
