//! Where the parts of a graph are, once it is cut into a pipeline.

use shardstep_sharding::{Cost, Layout, Mesh, Placement};

use super::{schedule::Schedule, trips::Turns};

/// Where the parts of a module's graph are. `None` stands for every stage.
pub(crate) struct Stages {
    /// The job's own, in which the axis has its true size.
    pub mesh: Mesh,
    pub axis: usize,
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<Option<usize>>,
    pub nodes: Vec<Option<usize>>,
    pub schedule: Schedule,
    pub chunks: Vec<Chunk>,
    /// If the micro-batches are the trips of a loop.
    pub turns: Option<Turns>,
}

/// A part of a forward pass. Chunk `c` is on stage `c % stages`.
#[derive(Clone, Default)]
pub(crate) struct Chunk {
    pub cost: Cost,
    /// The first and the last weight that it is the first to use.
    pub weights: Option<[usize; 2]>,
}

impl Stages {
    pub fn count(&self) -> usize {
        self.mesh.sizes()[self.axis]
    }

    /// The stage of `rank`, and its number within that.
    pub fn seat(&self, rank: usize) -> (usize, usize) {
        let mut coords = self.mesh.coords(rank);
        let stage = std::mem::take(&mut coords[self.axis]);
        (stage, self.mesh.without(self.axis).rank(&coords))
    }

    /// The first rank of each stage.
    pub fn first_ranks(&self) -> Vec<usize> {
        self.mesh.group(0, &[self.axis])
    }

    /// Whether `layout` lies on another stage than `rank` is.
    pub fn is_elsewhere(&self, layout: &Layout, rank: usize) -> bool {
        matches!(layout.placement(self.axis), Placement::Only(stage) if stage != self.seat(rank).0)
    }

    /// `layout`, on `stage` alone.
    pub fn confine(&self, layout: Layout, stage: Option<usize>) -> Layout {
        layout.with(self.axis, stage.map_or(Placement::Replicate, Placement::Only))
    }
}
