//! What follows from a graph's structure, whatever its sizes are.

use rustc_hash::FxHashMap;

use super::{Origin, Value};
use crate::{Mesh, Rule};

/// A small graph has at most this many values.
pub(super) const SMALL_VALUES: usize = 64;

pub(super) struct Outline<'a> {
    pub values: &'a [Value],
    pub mesh: &'a Mesh,
    /// The distinct users of each value.
    pub users: Vec<Vec<usize>>,
    /// For an op with several results, the values that are those.
    pub projections: Vec<Vec<usize>>,
    /// For each value, the first one with the same shape, element size and loops.
    pub alike: Vec<usize>,
    /// For each value, the first one that also has the same origin, and alike operands and results.
    pub twin: Vec<usize>,
    /// For each value, whether it is an argument that the user placed, or is made from one alone.
    pub is_resident: Vec<bool>,
}

impl<'a> Outline<'a> {
    pub fn new(values: &'a [Value], mesh: &'a Mesh) -> Self {
        let (mut shapes, mut ops) = (FxHashMap::default(), FxHashMap::default());
        let (mut users, mut alike, mut twin) = (vec![Vec::new(); values.len()], Vec::new(), Vec::new());
        let (mut projections, mut is_resident) = (users.clone(), Vec::new());
        let mut results = vec![Vec::new(); values.len()];
        for (id, value) in values.iter().enumerate() {
            alike.push(*shapes.entry((&value.shape, value.element_bytes, &value.loops)).or_insert(id));
            if let Origin::Projection { producer, result } = value.origin {
                projections[producer].push(id);
                results[producer].push((result, alike[id], value.life));
            }
        }
        for ((id, value), results) in values.iter().enumerate().zip(results) {
            is_resident.push(match value.operands[..] {
                [only] => is_resident[only],
                _ => value.argument().is_some(),
            });
            let tensors: Vec<_> = value.operands.iter().chain([&id]).map(|&id| alike[id]).collect();
            let arguments: Vec<_> = value.operands.iter().map(|&id| values[id].argument()).collect();
            twin.push(*ops.entry((&value.origin, value.life, tensors, arguments, results)).or_insert(id));
            for &operand in &value.operands {
                if users[operand].last() != Some(&id) {
                    users[operand].push(id);
                }
            }
        }
        Outline { values, mesh, users, projections, alike, twin, is_resident }
    }

    /// The value whose strategy decides the layouts of value `id`.
    pub fn decider(&self, id: usize) -> usize {
        self.producer(self.model(id))
    }

    /// The value that value `id` lies like, or else that value itself.
    pub fn model(&self, id: usize) -> usize {
        if let Origin::Like(other) = self.values[id].origin { other } else { id }
    }

    /// The op of which value `id` is one of several results, or else that value itself.
    pub fn producer(&self, id: usize) -> usize {
        if let Origin::Projection { producer, .. } = self.values[id].origin { producer } else { id }
    }

    /// Value `id` and its projections: all that one of its strategies makes.
    pub fn results(&self, id: usize) -> impl Iterator<Item = usize> {
        [id].into_iter().chain(self.projections[id].iter().copied())
    }

    /// The rules of value `id`; none unless an op computes it.
    pub fn rules(&self, id: usize) -> &'a [Rule] {
        if let Origin::Computed(rules) = &self.values[id].origin { rules } else { &[] }
    }

    /// The mesh axes that have several ranks.
    pub fn axes(&self) -> Vec<usize> {
        (0..self.mesh.sizes().len()).filter(|&axis| self.mesh.sizes()[axis] > 1).collect()
    }
}
