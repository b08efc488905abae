//! What the files beside `tokenizer.json` add to it, in the order in which transformers applies them.

use std::{collections::BTreeMap, path::Path};

use serde_json::{Map, Value, json};
use tokenizers::{
    AddedToken, ModelWrapper, NormalizerWrapper,
    pre_tokenizers::metaspace::{Metaspace, PrependScheme},
};

use crate::{Result, config::read_text};

type Object = Map<String, Value>;

/// The special tokens that a class of transformers has, unless its files name others.
const DEFAULTS: [(&str, [(&str, &str); 3]); 3] = [
    ("llama", [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]),
    ("gpt2", [("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)]),
    ("qwen2", [("pad_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("unk_token", END_OF_TEXT)]),
];
const END_OF_TEXT: &str = "<|endoftext|>";

pub(super) struct Settings {
    /// `tokenizer_config.json`, with `special_tokens_map.json` over it if it has no `added_tokens_decoder`.
    fields: Object,
    /// `added_tokens.json`, on the same condition: each token's id by its spelling.
    added: Object,
    model_type: String,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let read = |file: &str| -> Result<Object> {
            let path = folder.join(file);
            let object = read_text(&path)?.map_or(Ok(Object::new()), |text| serde_json::from_str(&text));
            Ok(object.map_err(|error| format!("{} is not a JSON object: {error}", path.display()))?)
        };
        let (mut fields, mut added) = (read("tokenizer_config.json")?, Object::new());
        if !fields.contains_key("added_tokens_decoder") {
            fields.extend(read("special_tokens_map.json")?);
            added = read("added_tokens.json")?;
        }
        let model_type = read("config.json")?.get("model_type").and_then(Value::as_str).unwrap_or("").into();
        Ok(Settings { fields, added, model_type })
    }

    /// Changes `tokenizer` as the settings say, and gives the spelling of each special token that has a name.
    pub fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<BTreeMap<String, String>> {
        self.place_space_marks(tokenizer)?;
        let named = self.named(tokenizer);
        let lists =
            ["additional_special_tokens", "extra_special_tokens"].map(|name| self.get(name).as_array());
        let unnamed = lists.into_iter().flatten().flatten().filter_map(|value| token(value, true));
        let special: Vec<_> = named.values().cloned().chain(unnamed).collect();

        let decoder = self.get("added_tokens_decoder").as_object().into_iter().flatten();
        let decoder: BTreeMap<u64, _> =
            decoder.filter_map(|(id, value)| Some((id.parse().ok()?, token(value, false)?))).collect();
        tokenizer.add_tokens(decoder.into_values())?;
        let added = self.added.iter().map(|(spelling, id)| {
            (id.as_u64(), AddedToken::from(spelling, special.iter().any(|token| token.content == *spelling)))
        });
        add_new(tokenizer, BTreeMap::from_iter(added).into_values())?;
        add_new(tokenizer, special)?;
        Ok(named.into_iter().map(|(name, token)| (name, token.content)).collect())
    }

    fn get(&self, name: &str) -> &Value {
        self.fields.get(name).unwrap_or(&Value::Null)
    }

    /// The class that transformers would choose: `llama` for `LlamaTokenizerFast`, and so on. `None` stands for the
    /// one that adds nothing to the files.
    fn class(&self) -> Option<String> {
        match (self.model_type.as_str(), self.get("tokenizer_class").as_str()) {
            ("mixtral", _) => None,
            ("qwen2", _) | ("qwen3", None) => Some("qwen2".into()),
            ("gpt2", None) => Some("gpt2".into()),
            (_, name) => Some(name?.trim_end_matches("Fast").trim_end_matches("Tokenizer").to_lowercase()),
        }
    }

    fn named(&self, tokenizer: &tokenizers::Tokenizer) -> BTreeMap<String, AddedToken> {
        let class = self.class();
        let defaults =
            DEFAULTS.iter().filter(|entry| class.as_deref() == Some(entry.0)).flat_map(|entry| entry.1);
        let mut values: Object = defaults
            .filter(|(_, spelling)| tokenizer.token_to_id(spelling).is_some())
            .map(|(name, spelling)| (name.into(), json!(spelling)))
            .collect();
        let own = self.fields.iter().filter(|(name, _)| name.ends_with("_token"));
        let extra = self.get("extra_special_tokens").as_object().into_iter().flatten();
        values.extend(own.chain(extra).map(|(name, value)| (name.clone(), value.clone())));
        values.into_iter().filter_map(|(name, value)| Some((name, token(&value, true)?))).collect()
    }

    /// `LlamaTokenizer` decides by its settings, not by `tokenizer.json`, whether text after a special token starts
    /// with a space mark.
    fn place_space_marks(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result {
        let is_sentencepiece =
            matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.byte_fallback);
        if is_sentencepiece && self.class().is_some_and(|class| class == "llama") {
            let scheme = match (self.get("add_prefix_space").as_bool(), self.get("legacy").as_bool()) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            let marks = Metaspace::new('▁', scheme, false);
            tokenizer.with_normalizer(None::<NormalizerWrapper>)?.with_pre_tokenizer(Some(marks));
        }
        Ok(())
    }
}

/// A token that is given as its spelling, or as an object with that and its flags.
fn token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let spelling = value.get("content").unwrap_or(value).as_str().filter(|spelling| !spelling.is_empty())?;
    let flag = |name: &str| value[name] == true;
    let token = AddedToken::from(spelling, is_special || flag("special"));
    let normalized = value["normalized"].as_bool().unwrap_or(token.normalized);
    Some(
        token
            .normalized(normalized)
            .lstrip(flag("lstrip"))
            .rstrip(flag("rstrip"))
            .single_word(flag("single_word")),
    )
}

/// Adds the tokens that have not been added yet. The others keep their flags.
fn add_new(tokenizer: &mut tokenizers::Tokenizer, tokens: impl IntoIterator<Item = AddedToken>) -> Result {
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let new: Vec<_> = tokens.into_iter().filter(|token| !known.contains_key(&token.content)).collect();
    tokenizer.add_tokens(new).map(drop)
}
