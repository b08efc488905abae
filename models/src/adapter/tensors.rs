//! `adapter_model.safetensors`, which has an `A [rank, inputs]` and a `B [outputs, rank]` for each module.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use shardstep::{Array, Checkpoint, Create, DType, Data, Elements, Job};

use super::settings::AdapterSettings;
use crate::{
    Result,
    config::Config,
    hub::ADAPTER_WEIGHTS,
    nn::{
        Lora,
        lora::{AdapterGroup, MATRICES, matrices_of},
    },
    pretrained::Pretrained,
    weights::{
        names::within_root,
        write::{Entry, gathered, stored_type, write_file},
    },
};

/// Begins each stored name.
const WRAPPER: &str = "base_model.model.";

fn stored_names(module: &str) -> [String; 2] {
    matrices_of(&format!("{WRAPPER}{module}"))
}

impl AdapterGroup {
    fn shapes(&self) -> [Vec<usize>; 2] {
        [vec![self.rank, self.inputs], vec![self.layers.iter().map(|layer| layer.1).sum(), self.rank]]
    }
}

/// Those of a model's `modules` that `file` adapts, under the names that they have there.
pub(super) fn groups(
    file: &Checkpoint,
    modules: Vec<AdapterGroup>,
    settings: &AdapterSettings,
) -> Result<Vec<AdapterGroup>, String> {
    let module_of = |name| {
        let module = MATRICES.iter().find_map(|end| str::strip_prefix(name, WRAPPER)?.strip_suffix(end));
        module.ok_or_else(|| format!("`{name}` is no `lora_A` or `lora_B` of a linear layer"))
    };
    let mut groups = Vec::new();
    for module in file.names().map(module_of).collect::<Result<BTreeSet<_>, _>>()? {
        let names = stored_names(module);
        let Some(own) = modules.iter().find(|own| within_root(&own.module) == within_root(module)) else {
            // Training on text leaves the adapters of a model for images at zero.
            if file.bytes(&names[1]).is_some_and(|(_, bytes)| bytes.iter().all(|&byte| byte == 0)) {
                continue;
            }
            return Err(format!("`{module}` is no layer of it that can take an adapter"));
        };
        let rank = file.shape(&names[0]).and_then(<[usize]>::first).map_or(1, |&rank| rank.max(1));
        let group = AdapterGroup { module: module.into(), rank, ..own.clone() };
        for (name, shape) in names.iter().zip(group.shapes()) {
            let found = file.shape(name).ok_or_else(|| format!("`{name}` is missing"))?;
            if found != shape || !file.dtype(name).is_some_and(DType::is_float) {
                return Err(format!(
                    "`{name}` has the shape {found:?}, and must be floats of the shape {shape:?}"
                ));
            }
        }
        groups.push(AdapterGroup { scale: settings.scale(module, rank)?, ..group });
    }
    if groups.is_empty() { Err("it adapts none of its layers".into()) } else { Ok(groups) }
}

impl Config {
    /// The `A` and the `B` of each adapted layer in `file`, by their paths in a model.
    pub(crate) fn adapter_elements<'a>(&self, file: &'a Checkpoint) -> BTreeMap<String, Elements<'a>> {
        let from = |name: &str, first: usize| {
            let (dtype, (_, bytes)) = (file.dtype(name)?, file.bytes(name)?);
            let read = move |at: usize, out: &mut [u8]| {
                out.copy_from_slice(&bytes[(first + at) * dtype.bytes()..][..out.len()])
            };
            Some(Elements::new(dtype, read))
        };
        let mut all = BTreeMap::new();
        for group in &self.adapters {
            let ([a, b], mut row) = (stored_names(&group.module), 0);
            for (layer, rows) in &group.layers {
                let both = matrices_of(layer).into_iter().zip([from(&a, 0), from(&b, row * group.rank)]);
                all.extend(both.filter_map(|(path, elements)| Some((path, elements?))));
                row += rows;
            }
        }
        all
    }

    /// Writes its [adapter](Config::lora) to `folder` as peft does, in `f32`. All ranks call this together.
    pub fn save_adapter(&self, job: &Job, lora: &Lora<Array>, folder: &Path) -> Result {
        let (arrays, mut entries) = (&BTreeMap::from_iter(lora.named_arrays()), Vec::new());
        for group in &self.adapters {
            for (which, (name, shape)) in
                stored_names(&group.module).into_iter().zip(group.shapes()).enumerate()
            {
                let parts =
                    group.layers.iter().filter_map(move |(layer, _)| arrays.get(&matrices_of(layer)[which]));
                let bytes = move || {
                    Ok(parts
                        .clone()
                        .map(|part| gathered(part, DType::F32))
                        .collect::<Result<Vec<_>>>()?
                        .concat())
                };
                entries.push(Entry {
                    names: vec![name],
                    shape,
                    dtype: stored_type(DType::F32),
                    bytes: Box::new(bytes),
                });
            }
        }
        write_file(job, &folder.join(ADAPTER_WEIGHTS), &mut entries)
    }
}

impl Pretrained {
    /// Loads its adapter into a [`Config::lora`] that you have placed, or else draws a new one from `seed`.
    pub fn fill_adapter(&self, lora: Create<'_, Lora<Array>>, seed: u64) -> Result<Lora<Array>> {
        let Some(path) = self.adapter.as_ref().and_then(|adapter| adapter.file.as_ref()) else {
            return Ok(lora.init(seed)?);
        };
        let file = Checkpoint::open(path)?;
        let mut elements = self.config.adapter_elements(&file);
        for (borrower, _) in self.config.adapters.iter().flat_map(|group| &group.layers[1..]) {
            elements.remove(&matrices_of(borrower)[0]);
        }
        let lora = elements.into_iter().fold(lora, |lora, (path, elements)| lora.derive(path, elements));
        Ok(lora.load(path)?)
    }
}
