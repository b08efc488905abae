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
    adapters: BTreeMap<String, Adapter<T>>,
}

impl Lora {
    /// An adapter of this `rank` for each linear layer of `model` whose path matches one of `patterns`, such as `"*.q_proj"`.
    /// What it adds is scaled by `alpha / rank`, and starts as zero. A pattern that matches no linear layer is an error.
    pub fn new(model: &impl Tree, patterns: &[&str], rank: usize, alpha: f64) -> Result<Self> {
        if rank == 0 || !alpha.is_finite() || patterns.is_empty() {
            return Err(Error::new("adapters need a pattern, a rank above 0 and a finite alpha"));
        }
        let mut layers = BTreeMap::new();
        copy(model).visit(|path, layer: &mut Linear| {
            layers.extend((!layer.is_stack).then(|| (path.to_owned(), layer.clone())))
        });
        let weights = BTreeMap::from_iter(layers.iter().map(|(path, layer)| (path.clone(), layer.weight)));
        let mut adapters = BTreeMap::new();
        for pattern in patterns {
            let paths = weights
                .matching_paths(pattern)
                .map_err(|cause| Error::new(format!("among the linear layers, {cause}")))?;
            for (path, layer) in layers.iter().filter(|(path, _)| paths.contains(path)) {
                adapters.insert(path.clone(), layer.new_adapter(rank, alpha / rank as f64));
            }
        }
        Ok(Lora { adapters })
    }

    /// `model` with the adapters beside its weights, which stay as they are.
    pub fn apply<M: Tree>(&self, model: &M) -> Result<M> {
        let (mut adapted, mut left) = (copy(model), self.adapters.clone());
        adapted.visit(|path, layer: &mut Linear| {
            if let Some(adapter) = left.remove(path) {
                layer.merge_adapter();
                layer.adapter = Some(adapter);
            }
        });
        match left.into_keys().next() {
            Some(path) => Err(Error::new(format!(
                "there is an adapter for `{path}`, which is no linear layer of the model"
            ))),
            None => Ok(adapted),
        }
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
