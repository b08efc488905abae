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
    /// For each value, the first one with the same shape and element size.
    pub alike: Vec<usize>,
    /// For each value, the first one that also has the same origin and alike operands.
    pub twin: Vec<usize>,
    /// For each value, whether it is an argument that the user placed, or is made from one alone.
    pub is_resident: Vec<bool>,
}

impl<'a> Outline<'a> {
    pub fn new(values: &'a [Value], mesh: &'a Mesh) -> Self {
        let (mut shapes, mut ops) = (FxHashMap::default(), FxHashMap::default());
        let (mut users, mut alike, mut twin) = (vec![Vec::new(); values.len()], Vec::new(), Vec::new());
        let mut is_resident = Vec::new();
        for (id, value) in values.iter().enumerate() {
            is_resident.push(match value.operands[..] {
                [only] => is_resident[only],
                _ => value.argument().is_some(),
            });
            alike.push(*shapes.entry((&value.shape, value.element_bytes)).or_insert(id));
            let tensors: Vec<_> = value.operands.iter().chain([&id]).map(|&id| alike[id]).collect();
            let arguments: Vec<_> = value.operands.iter().map(|&id| values[id].argument()).collect();
            twin.push(*ops.entry((&value.origin, value.life, tensors, arguments)).or_insert(id));
            for &operand in &value.operands {
                if users[operand].last() != Some(&id) {
                    users[operand].push(id);
                }
            }
        }
        Outline { values, mesh, users, alike, twin, is_resident }
    }

    /// The value whose way decides the layouts of value `id`.
    pub fn decider(&self, id: usize) -> usize {
        if let Origin::Like(other) = self.values[id].origin { other } else { id }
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
