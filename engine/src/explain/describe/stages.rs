//! Describes a plan's pipeline: what each stage holds, and when it works.

use shardstep_sharding::Cost;

use crate::{
    explain::{
        memory::MemoryReport,
        pipeline::{PipelineReport, SlotRow, Stage},
    },
    passes::{global::pipeline::schedule::Timing, shard::plan::ShardingPlan},
};

impl ShardingPlan {
    /// The `seconds` of the whole step are shared out among the slots as the chunks' own costs are.
    pub(super) fn pipeline(&self, seconds: f64, memories: &[MemoryReport]) -> Option<PipelineReport> {
        let stages = self.module.stages.as_ref()?;
        let (schedule, count) = (&stages.schedule, stages.count());
        let timings = schedule.timings(|chunk| stages.chunks.get(chunk).map_or(0, |chunk| chunk.cost));
        let end = timings.iter().map(|timing| timing.end).max().unwrap_or(0);
        let busy: Cost = timings.iter().map(|timing| timing.end - timing.start).sum();
        // Without micro-batches, one stage works at a time.
        let share = if busy == 0 { 1.0 } else { end as f64 / busy as f64 };
        let time = |time: Cost| seconds * (time as f64 / end.max(1) as f64);
        let stage = |(stage, &memory): (usize, &MemoryReport)| {
            let weights = stages.chunks.iter().skip(stage).step_by(count).filter_map(|chunk| chunk.weights);
            let slot = |&Timing { slot, start, end }: &Timing| SlotRow {
                backward: slot.is_backward,
                micro_batch: slot.micro_batch,
                chunk: slot.chunk,
                start_seconds: time(start),
                end_seconds: time(end),
            };
            Stage {
                weights: weights
                    .map(|ends| ends.map(|input| self.module.graph.inputs[input].1.clone()))
                    .collect(),
                slots: timings.iter().filter(|timing| timing.slot.chunk % count == stage).map(slot).collect(),
                memory,
            }
        };
        Some(PipelineReport {
            axis: stages.mesh.names()[stages.axis].clone(),
            schedule: match (schedule.micro_batches, schedule.interleave) {
                (0, _) => "forward only",
                (_, 1) => "1F1B",
                _ => "interleaved 1F1B",
            },
            micro_batches: schedule.micro_batches,
            bubble: 1.0 - 1.0 / (share * count as f64),
            seconds,
            stages: memories.iter().enumerate().map(stage).collect(),
        })
    }
}
