//! `adapter_config.json`. A setting that changes the result is honoured, or refused by its name.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::ends_with_name;
use crate::{Result, config::read_text, hub::ADAPTER};

const BASE: &str = "base_model_name_or_path";
/// Those that change nothing, or only which tensors are stored and with which shapes.
const HARMLESS: [&str; 17] = [
    BASE,
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
];

#[derive(Clone, Debug)]
pub(super) struct AdapterSettings {
    path: PathBuf,
    fields: Map<String, Value>,
}

impl AdapterSettings {
    pub fn new(rank: usize, alpha: f64, targets: &[&str], is_transposed: bool) -> Self {
        let fields = [
            ("peft_type", json!("LORA")),
            ("task_type", json!("CAUSAL_LM")),
            ("r", json!(rank)),
            ("lora_alpha", if alpha.fract() == 0.0 { json!(alpha as u64) } else { json!(alpha) }),
            ("lora_dropout", json!(0.0)),
            ("bias", json!("none")),
            ("target_modules", json!(targets)),
            ("fan_in_fan_out", json!(is_transposed)),
            ("inference_mode", json!(true)),
        ];
        AdapterSettings {
            path: ADAPTER.into(),
            fields: fields.map(|(name, value)| (name.into(), value)).into_iter().collect(),
        }
    }

    /// Those in `folder`, if it has any.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(ADAPTER);
        let Some(text) = read_text(&path)? else { return Ok(None) };
        let fields = serde_json::from_str(&text);
        let fields = fields.map_err(|error| format!("{} is not a JSON object: {error}", path.display()))?;
        let settings = AdapterSettings { path, fields };
        for name in
            ["peft_type", "target_parameters"].into_iter().chain(settings.fields.keys().map(String::as_str))
        {
            if !is_supported(name, settings.get(name)) {
                return Err(settings.refusal(name, "merge the adapter with peft's merge_and_unload").into());
            }
        }
        Ok(Some(settings))
    }

    fn get(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    fn refusal(&self, name: &str, remedy: &str) -> String {
        let (path, value) = (self.path.display(), self.get(name).to_string());
        format!("in {path}, `{}` is {value:.80}, which is not supported; {remedy}", name.escape_debug())
    }

    /// The name of the base model.
    pub fn base(&self) -> Result<&str> {
        const REMEDY: &str = "give the base as --model, and this folder as --adapter";
        if self.get("revision").as_str().is_some_and(|revision| revision != "main") {
            return Err(self.refusal("revision", REMEDY).into());
        }
        Ok(self
            .get(BASE)
            .as_str()
            .filter(|name| !name.is_empty())
            .ok_or_else(|| self.refusal(BASE, REMEDY))?)
    }

    /// What the adapter of `module`, whose tensors have this `rank`, is multiplied by.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f64, String> {
        // The default is peft's.
        let number = |name: &str| self.get(name).as_f64().unwrap_or(8.0);
        if is_unset(self.get("rank_pattern")) && number("r") != rank as f64 {
            return Err(format!("`r` is {}, but `{module}` has the rank {rank}", number("r")));
        }
        let patterns = self.get("alpha_pattern").as_object().into_iter().flatten();
        let own =
            Vec::from_iter(patterns.filter(|(key, _)| ends_with_name(module, key)).map(|(_, alpha)| alpha));
        if own.iter().any(|alpha| *alpha != own[0]) {
            return Err(format!("`alpha_pattern` has several values for `{module}`"));
        }
        let alpha = own.first().and_then(|alpha| alpha.as_f64()).unwrap_or(number("lora_alpha"));
        Ok(alpha / if *self.get("use_rslora") == true { (rank as f64).sqrt() } else { rank as f64 })
    }

    /// The file for this adapter once it is trained on `base`.
    pub fn for_training(&self, base: &str) -> Result<Vec<u8>> {
        if self.get("lora_dropout").as_f64().is_some_and(|rate| rate != 0.0) {
            return Err(self.refusal("lora_dropout", "set it to 0 to train without it").into());
        }
        let mut fields = self.fields.clone();
        fields.remove("revision");
        fields.insert(BASE.into(), base.into());
        Ok(serde_json::to_vec_pretty(&fields)?)
    }
}

fn is_unset(value: &Value) -> bool {
    [Value::Null, json!(false), json!([]), json!({})].contains(value)
}

fn is_supported(name: &str, value: &Value) -> bool {
    let is_name = |key: &str| key.chars().all(|c| c.is_alphanumeric() || "_.".contains(c));
    match name {
        "peft_type" => value == "LORA",
        "r" | "lora_alpha" => value.is_number(),
        _ if is_unset(value) => true,
        "task_type" => value == "CAUSAL_LM",
        "bias" => value == "none",
        "use_rslora" => value.is_boolean(),
        // The other ways to begin also change the base's weights.
        "init_lora_weights" => {
            *value == true || ["gaussian", "eva", "orthogonal"].iter().any(|way| value == way)
        }
        "alpha_pattern" => value
            .as_object()
            .is_some_and(|all| all.iter().all(|(key, alpha)| is_name(key) && alpha.is_number())),
        _ => HARMLESS.contains(&name),
    }
}
