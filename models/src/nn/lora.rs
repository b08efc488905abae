//! Low-rank adaptation.

use std::collections::BTreeMap;

use shardstep::{Error, Result, Tensor, Tree};

use super::linear::{Adapter, Linear};

/// Low-rank adapters (LoRA) for the [`Linear`] layers of any model, under peft's names, such as `up.lora_A.weight`.
///
/// They are a tree apart from the model. So a step takes the model by `&`, in any type, and trains only the adapters.
#[derive(Clone, Tree)]
pub struct Lora<T = Tensor> {
    #[tree(name = "")]
    matrices: BTreeMap<String, T>,
    groups: Vec<AdapterGroup>,
}

/// Linear layers that peft sees as one module, such as a joined `qkv_proj`. They share an `A`, and each has its rows of `B`.
#[derive(Clone, Debug, PartialEq, Tree)]
pub(crate) struct AdapterGroup {
    pub module: String,
    /// The path of each, and its number of outputs. The first holds the `A`.
    pub layers: Vec<(String, usize)>,
    pub inputs: usize,
    pub rank: usize,
    pub scale: f64,
}

/// The ends of the paths of an adapter's two matrices.
pub(crate) const MATRICES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The paths of the `A` and the `B` of a `layer`.
pub(crate) fn matrices_of(layer: &str) -> [String; 2] {
    MATRICES.map(|end| format!("{layer}{end}"))
}

impl AdapterGroup {
    /// One layer by itself, as yet without a rank.
    pub fn of(path: &str, layer: &Linear) -> Self {
        let [inputs, outputs] =
            layer.sides().map(|side| side.iter().filter_map(|size| size.known()).product());
        AdapterGroup {
            module: path.into(),
            layers: vec![(path.into(), outputs)],
            inputs,
            rank: 0,
            scale: 0.0,
        }
    }
}

impl Lora {
    /// An adapter of this `rank` for each linear layer of `model` whose path matches one of `patterns`, such as `"*.q_proj"`.
    /// What it adds is scaled by `alpha / rank`, and starts as zero. A pattern that matches no linear layer is an error.
    pub fn new(model: &impl Tree, patterns: &[&str], rank: usize, alpha: f64) -> Result<Self> {
        if rank == 0 || !alpha.is_finite() || patterns.is_empty() {
            return Err(Error::new("adapters need a pattern, a rank above 0 and a finite alpha"));
        }
        let layers = linear_layers(model);
        let weights = BTreeMap::from_iter(layers.iter().map(|(path, layer)| (path.clone(), layer.weight)));
        let paths =
            patterns.iter().map(|pattern| weights.matching_paths(pattern)).collect::<Result<Vec<_>>>();
        let paths = paths.map_err(|cause| Error::new(format!("among the linear layers, {cause}")))?.concat();
        let chosen = layers.iter().filter(|(path, _)| paths.contains(path));
        let groups = chosen.map(|(path, layer)| AdapterGroup {
            rank,
            scale: alpha / rank as f64,
            ..AdapterGroup::of(path, layer)
        });
        Ok(Lora::of_groups(model, &Vec::from_iter(groups)))
    }

    /// New adapters for those `groups` whose layers `model` has.
    pub(crate) fn of_groups(model: &impl Tree, groups: &[AdapterGroup]) -> Self {
        let (layers, mut matrices, mut groups) = (linear_layers(model), BTreeMap::new(), groups.to_vec());
        groups.retain(|group| group.layers.iter().all(|(path, _)| layers.contains_key(path)));
        for group in &groups {
            for (place, (path, _)) in group.layers.iter().enumerate() {
                let both = matrices_of(path).into_iter().zip(layers[path].new_adapter(group.rank));
                matrices.extend(both.skip(usize::from(place > 0)));
            }
        }
        Lora { matrices, groups }
    }

    /// `model` with the adapters beside its weights, which stay as they are.
    pub fn apply<M: Tree>(&self, model: &M) -> Result<M> {
        match self.attached(model) {
            (_, Some(path)) => Err(Error::new(format!(
                "there is an adapter for `{path}`, which is no linear layer of the model"
            ))),
            (adapted, None) => Ok(adapted),
        }
    }

    /// The same, with the path of any layer that `model` lacks.
    pub(crate) fn attached<M: Tree>(&self, model: &M) -> (M, Option<String>) {
        let (mut adapted, mut left) = (copy(model), BTreeMap::new());
        for AdapterGroup { layers, scale, .. } in &self.groups {
            let matrix = |path: &str, which: usize| self.matrices[&matrices_of(path)[which]];
            let adapter = |path| Adapter { a: matrix(&layers[0].0, 0), b: matrix(path, 1), scale: *scale };
            left.extend(layers.iter().map(|(path, _)| (path.clone(), adapter(path))));
        }
        adapted.visit(|path, layer: &mut Linear| {
            if let Some(adapter) = left.remove(path) {
                layer.merge_adapter();
                layer.adapter = Some(adapter);
            }
        });
        (adapted, left.into_keys().next())
    }

    /// `model` with the adapters added to its weights, as an export needs it.
    pub fn merge<M: Tree>(&self, model: &M) -> Result<M> {
        let mut merged = self.apply(model)?;
        merged.visit(|_, layer: &mut Linear| layer.merge_adapter());
        Ok(merged)
    }
}

fn copy<M: Tree>(model: &M) -> M {
    model.map_tensors(|_, tensor| tensor)
}

/// Those that can take an adapter, by their paths.
pub(crate) fn linear_layers(model: &impl Tree) -> BTreeMap<String, Linear> {
    let mut layers = BTreeMap::new();
    copy(model).visit(|path, layer: &mut Linear| {
        layers.extend((!layer.is_stack).then(|| (path.to_owned(), layer.clone())))
    });
    layers
}
