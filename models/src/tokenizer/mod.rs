//! Text to token ids, and ids back to text as they arrive.

mod bytes;
mod document;
mod examples;
mod literal;
mod settings;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod windows;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::OnceLock,
};

pub use document::Document;
pub use examples::Examples;
use literal::Controls;
use serde_json::{Map, Value};
use settings::Settings;
pub use stream::TextStream;
use tokenizers::{Encoding, Token};

use crate::{
    Result,
    chat::ChatTemplate,
    config::{end_ids, read_text},
};

/// A checkpoint's `tokenizer.json`, with what the files beside it add.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    folder: PathBuf,
    /// The spellings of the special tokens that have a name, such as `bos_token`.
    pub(crate) named: BTreeMap<String, String>,
    /// The ids that the tokenizer puts before every text, such as Llama's BOS, and those that it puts after it.
    opening: Vec<u32>,
    closing: Vec<u32>,
    /// These two are read when they are first needed.
    end_ids: OnceLock<Result<Vec<u32>, String>>,
    chat: OnceLock<Result<ChatTemplate, String>>,
}

impl Tokenizer {
    /// Reads the tokenizer in a folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join("tokenizer.json");
        let Some(text) = read_text(&path)? else { return Ok(None) };
        let mut inner: tokenizers::Tokenizer =
            text.parse().map_err(|error| format!("{} is not a tokenizer: {error}", path.display()))?;
        // Settings left over from training would cut or pad a prompt in silence.
        inner.with_padding(None).with_truncation(None)?;
        let named = Settings::read(folder)?.apply(&mut inner)?;
        const TEXT: u32 = u32::MAX;
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let framed = inner.post_process(text, None, true)?;
        let mut parts = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
        let (opening, closing) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        Ok(Some(Tokenizer {
            inner,
            folder: folder.into(),
            named,
            opening,
            closing,
            end_ids: OnceLock::new(),
            chat: OnceLock::new(),
        }))
    }

    /// The ids of a text, with any that the tokenizer puts around a text, unless the text spells those out.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encode_verbatim(text)?;
        Ok([self.missing_opening(&ids), &ids, self.missing_closing(&ids)].concat())
    }

    /// The ids of a conversation in the model's chat template, from each message's role and text: `&[("user", "Hello")]`.
    /// Unless the assistant has the last word, the start of its answer follows. A special token's spelling within a message
    /// stays text. All conversations get the date of the first.
    pub fn chat(&self, messages: &[(&str, &str)]) -> Result<Vec<u32>> {
        let template = self.template()?;
        let texts = Vec::from_iter(messages.iter().flat_map(|&(role, text)| [role, text]));
        Controls::new(self, &template.source).encode(&texts, |texts| template.render(texts.as_chunks().0))
    }

    /// The ids that ask for the assistant's next turn, with the date of this moment. The `messages` are objects with a `role`,
    /// a `content` and any other fields, and the template also gets the `variables`, such as `enable_thinking`. A special
    /// token's spelling stays text in both. The assistant's own turns keep markup such as `<think>`, as in training.
    pub fn chat_with(&self, mut messages: Vec<Value>, mut variables: Map<String, Value>) -> Result<Vec<u32>> {
        let template = self.template()?;
        let (controls, special) = (Controls::new(self, &template.source), Controls::new(self, ""));
        let mut places = Vec::new();
        for value in messages.iter_mut().chain(variables.values_mut()) {
            let own = if value["role"] == "assistant" { &special } else { &controls };
            examples::texts_in(value, &mut |text| places.push((text, own)));
        }
        let (hidden, stand_ins) =
            Controls::hide(&Vec::from_iter(places.iter().map(|(text, own)| (text.as_str(), *own))))?;
        places.into_iter().zip(hidden).for_each(|((text, _), hidden)| *text = hidden);
        Ok(controls.tokens(&template.render_now(&messages, &variables)?, &stand_ins)?.get_ids().to_vec())
    }

    fn template(&self) -> Result<&ChatTemplate> {
        let read = || ChatTemplate::read(&self.folder, &self.named).map_err(|error| error.to_string());
        Ok(self.chat.get_or_init(read).as_ref().map_err(String::clone)?)
    }

    /// An encoder for prompts and conversations with the answers to train on.
    pub fn examples(&self) -> Result<Examples<'_>> {
        Examples::new(self)
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        self.inner.decode(ids, true)
    }

    /// An encoder for a document to train on, which may be too long to hold.
    pub fn document(&self) -> Result<Document<'_>> {
        Ok(Document::new(self, self.end_ids()?))
    }

    /// The folder that it was read from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false)?.get_ids().to_vec())
    }

    fn missing_opening(&self, ids: &[u32]) -> &[u32] {
        if ids.starts_with(&self.opening) { &[] } else { &self.opening }
    }

    fn missing_closing(&self, ids: &[u32]) -> &[u32] {
        if ids.ends_with(&self.closing) { &[] } else { &self.closing }
    }

    /// A decoder for the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[u32]) -> TextStream<'_> {
        TextStream::new(&self.inner, prompt)
    }

    /// The ids that end a text: that of `eos_token`, and then those at which generation stops.
    pub(crate) fn end_ids(&self) -> Result<&[u32]> {
        let read = || {
            let own = self.named.get("eos_token").and_then(|token| self.inner.token_to_id(token));
            let ids = own.into_iter().chain(end_ids(&self.folder).map_err(|error| error.to_string())?);
            Ok(ids.filter(|&id| self.inner.id_to_token(id).is_some()).collect())
        };
        Ok(self.end_ids.get_or_init(read).as_ref().map_err(String::clone)?)
    }
}
