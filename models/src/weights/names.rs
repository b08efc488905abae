//! The names under which a checkpoint may store a model's tensors.

use std::path::Path;

use shardstep::Checkpoint;

use crate::{
    config::{Config, quantization::Format},
    families::{FAMILIES, Form},
};

pub(crate) const HEAD: &str = "lm_head.weight";
/// Stands for the number of each expert.
pub(crate) const EXPERT: &str = "{}";
/// What the names of a text model may begin with. A checkpoint that was saved without its head has nothing there.
const ROOTS: [&str; 5] = ["model.language_model.", "language_model.model.", "model.", "transformer.", ""];
/// Layers that stay wide where only a config says that the weights are quantised.
const USUALLY_PLAIN: [&str; 5] = ["lm_head", ".gate", "_gate", "in_proj_a", "in_proj_b"];

/// A name under which a tensor may be stored, and its place among the parts of that.
#[derive(Clone)]
pub(crate) struct Candidate {
    pub name: String,
    pub form: Form,
    pub place: usize,
}

/// Whether `name` is that of a model's token embedding.
pub(crate) fn is_embedding(name: &str) -> bool {
    ROOTS.iter().any(|root| {
        name.strip_prefix(root).is_some_and(|rest| ["embed_tokens.weight", "wte.weight"].contains(&rest))
    })
}

/// `name` without its root.
pub(crate) fn within_root(name: &str) -> &str {
    ROOTS
        .iter()
        .chain(&["language_model."])
        .filter_map(|root| name.strip_prefix(root))
        .min_by_key(|rest| rest.len())
        .unwrap_or(name)
}

/// What the names of a checkpoint's text model begin with.
#[derive(Clone, Copy)]
pub(crate) struct Root(&'static str);

impl Root {
    /// That of a `checkpoint`, or else the usual one.
    pub fn of(config: &Config, checkpoint: Option<&Checkpoint>) -> Root {
        let has = |root: &&str| {
            let is_own = |name: &str| {
                name.strip_prefix(root)
                    .is_some_and(|rest| rest.starts_with("layers.0.") || rest.starts_with("h.0."))
            };
            checkpoint.is_some_and(|checkpoint| checkpoint.names().any(is_own))
        };
        Root(ROOTS.into_iter().find(has).unwrap_or(Root::of_class(config).0))
    }

    /// That of the modules in transformers, which peft's adapters have.
    pub fn of_class(config: &Config) -> Root {
        Root(if config.is_wrapped {
            ROOTS[0]
        } else if config.is_gpt2() {
            ROOTS[3]
        } else {
            ROOTS[2]
        })
    }

    /// The same, with a head, for a checkpoint that may have had none.
    pub fn or_class(self, config: &Config) -> Root {
        if self.0.is_empty() { Root::of_class(config) } else { self }
    }

    pub fn holds(self, name: &str) -> bool {
        name.starts_with(self.0) || within_root(name).starts_with("lm_head.")
    }

    /// The names that the model's tensor at `path` may have, the most usual first.
    pub fn candidates(self, config: &Config, path: &str) -> Vec<Candidate> {
        let own = match path.starts_with("lm_head.") {
            true => format!("{}{path}", if self.0 == ROOTS[1] { "language_model." } else { "" }),
            false => format!("{}{}", self.0, within_root(path)),
        };
        let families = FAMILIES.iter().filter(|family| family.name == config.family);
        let aliases = families.flat_map(|family| family.aliases.iter().copied().flatten()).enumerate();
        let renamed = aliases.filter_map(|(place, alias)| {
            let (start, end) = own.split_once(&format!(".{}.", alias.own))?;
            let name = match (alias.form, end) {
                (Form::Layer, _) => format!("{start}.{}.{end}", alias.stored),
                (_, "weight") => format!("{start}.{}", alias.stored),
                _ => format!("{start}.{}_{end}", alias.stored),
            };
            Some(Candidate { name, form: alias.form, place })
        });
        let mut all: Vec<_> = renamed.collect();
        all.push(Candidate { name: own, form: Form::Layer, place: 0 });
        all
    }
}

/// The stored tensor that has the numbers of the weight `name`, whether that is quantised or not.
pub(crate) fn numbers_of(checkpoint: &Checkpoint, name: &str) -> Option<String> {
    let name = name.replace(EXPERT, "0");
    let others = [format!("{name}_packed"), format!("{name}_blocks"), name.replace(".weight", ".qweight")];
    [name].into_iter().chain(others).find(|name| checkpoint.shape(name).is_some())
}

/// The matrices of floats that are stored in `folder`, without their root, if it has any weights.
pub(crate) fn plain_matrices(folder: &Path) -> Option<Vec<String>> {
    let checkpoint = Checkpoint::open(folder).ok()?;
    let is_plain = |name: &&str| {
        checkpoint.dtype(name).is_some_and(|dtype| dtype.is_float())
            && (name.ends_with(".weight") || name.ends_with("_proj"))
            && checkpoint.shape(name).is_some_and(|shape| shape.len() > 1)
    };
    Some(checkpoint.names().filter(is_plain).map(|name| within_root(name).to_owned()).collect())
}

/// Whether the linear `layer` of a model with quantised weights has such.
pub(crate) fn is_quantized(config: &Config, layer: &str) -> bool {
    match (&config.quantization.plain, config.quantization.stored) {
        (Some(plain), _) => !Root("model.")
            .candidates(config, &format!("{layer}.weight"))
            .iter()
            .any(|own| plain.iter().any(|name| *name == within_root(&own.name).replace(EXPERT, "0"))),
        (None, Some((Format::Mxfp4, _))) => layer.contains(".experts."),
        (None, _) => layer.contains(".layers.") && !USUALLY_PLAIN.iter().any(|end| layer.ends_with(end)),
    }
}
