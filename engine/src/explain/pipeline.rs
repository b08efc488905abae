//! A pipeline's schedule and stages, as text and as a picture.

use maud::{Markup, html};
use serde::Serialize;

use super::{fold::heaviest, memory::MemoryReport};

const WIDTH: f64 = 640.0;
const ROW: f64 = 22.0;
/// A slot that is narrower than this is drawn without its number.
const LEAST_LABELLED: f64 = 14.0;
/// The text lists no more stages than this, and no more slots of each than that.
const MOST_STAGES: usize = 4;
const MOST_SLOTS: usize = 32;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct PipelineReport {
    pub axis: String,
    pub schedule: &'static str,
    pub micro_batches: usize,
    /// The share of its time that the average stage is idle.
    pub bubble: f64,
    #[serde(skip)]
    pub seconds: f64,
    pub stages: Vec<Stage>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Stage {
    /// The first and the last weight of each of its chunks.
    pub weights: Vec<[String; 2]>,
    pub slots: Vec<SlotRow>,
    pub memory: MemoryReport,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct SlotRow {
    pub backward: bool,
    pub micro_batch: usize,
    pub chunk: usize,
    pub start_seconds: f64,
    pub end_seconds: f64,
}

impl Stage {
    fn weights_text(&self) -> String {
        let chunks: Vec<_> = self.weights.iter().map(|[first, last]| format!("{first} to {last}")).collect();
        if chunks.is_empty() { "no weights".into() } else { chunks.join(", and ") }
    }
}

impl PipelineReport {
    fn summary(&self) -> String {
        let PipelineReport { axis, schedule, micro_batches, bubble, .. } = self;
        let batches =
            if *micro_batches > 0 { format!(", micro-batches {micro_batches}") } else { String::new() };
        format!("pipeline along {axis}: {schedule}{batches}, bubble {:.1}%", 100.0 * bubble)
    }

    /// Such as `F3`, or `B3.1` for the second chunk of a stage that has several.
    fn name(&self, slot: &SlotRow) -> String {
        let is_interleaved = self.stages[0].slots.len() > 2 * self.micro_batches;
        let chunk =
            if is_interleaved { format!(".{}", slot.chunk / self.stages.len()) } else { String::new() };
        format!("{}{}{chunk}", if slot.backward { 'B' } else { 'F' }, slot.micro_batch)
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let mut lines = vec![self.summary()];
        let stages = self.stages.iter().enumerate().collect();
        let [shown, others] = heaviest(stages, MOST_STAGES, |(_, stage)| stage.memory.total as f64);
        for (number, stage) in shown {
            lines.push(format!("stage {number}: {}", stage.weights_text()));
            if !stage.slots.is_empty() {
                let order: Vec<_> = stage.slots.iter().take(MOST_SLOTS).map(|slot| self.name(slot)).collect();
                let more = if stage.slots.len() > MOST_SLOTS { " and so on" } else { "" };
                lines.push(format!("  runs {}{more}", order.join(" ")));
            }
            lines.push(format!("  holds {}", stage.memory.text()));
        }
        if !others.is_empty() {
            lines.push(format!(
                "and {} stages that hold no more, which the JSON and the page list",
                others.len()
            ));
        }
        lines
    }

    /// Time runs across, and the stages down.
    pub(super) fn section(&self) -> Markup {
        let x = |seconds: f64| (WIDTH * seconds / self.seconds.max(f64::MIN_POSITIVE) * 10.0).round() / 10.0;
        html! {
            p { (self.summary()) }
            @if self.micro_batches > 0 {
                div.scroll { svg width=(WIDTH) height=(ROW * self.stages.len() as f64) role="img" aria-label="The schedule" {
                    @for (row, stage) in self.stages.iter().enumerate() {
                        @for slot in &stage.slots {
                            @let (left, width) = (x(slot.start_seconds), x(slot.end_seconds - slot.start_seconds));
                            @let (top, fill) = (ROW * row as f64, if slot.backward { "#e08a1e80" } else { "#2f7de180" });
                            rect x=(left) y=(top) width=((width - 1.0).max(0.5)) height=(ROW - 2.0) fill=(fill) { title { (self.name(slot)) } }
                            @if width >= LEAST_LABELLED { text x=(left + width / 2.0) y=(top + ROW / 2.0) { (slot.micro_batch) } }
                        }
                    }
                } }
                small { "A row for each stage. Forward passes are blue, and backward passes orange." }
            }
            @for (number, stage) in self.stages.iter().enumerate() {
                div { "Stage " (number) " holds " (stage.memory.text()) small { (stage.weights_text()) } }
            }
        }
    }
}
