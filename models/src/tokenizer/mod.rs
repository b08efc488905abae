//! Text to token ids, and ids back to text as they arrive.

mod document;
mod literal;
mod settings;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod windows;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub(crate) use document::Document;
pub(crate) use literal::Controls;
use settings::Settings;
pub use stream::TextStream;
use tokenizers::{Encoding, Token};

use crate::{Result, config::read_text, end_ids};

/// A checkpoint's `tokenizer.json`, with what the files beside it add.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    folder: PathBuf,
    /// The spellings of the special tokens that have a name, such as `bos_token`.
    named: BTreeMap<String, String>,
    /// The ids that the tokenizer puts before every text, such as Llama's BOS, and those that it puts after it.
    opening: Vec<u32>,
    closing: Vec<u32>,
}

impl Tokenizer {
    /// Reads the tokenizer in a folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let Some(mut inner) = read_bare(folder)? else { return Ok(None) };
        let named = Settings::read(folder)?.apply(&mut inner)?;
        const TEXT: u32 = u32::MAX;
        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let framed = inner.post_process(text, None, true)?;
        let mut parts = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
        let (opening, closing) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        Ok(Some(Tokenizer { inner, folder: folder.into(), named, opening, closing }))
    }

    /// The ids of a text, with any that the tokenizer puts around a text, unless the text spells those out.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encode_verbatim(text)?;
        Ok([self.missing_opening(&ids), &ids, self.missing_closing(&ids)].concat())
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

    /// The spelling of each special token that has a name.
    pub(crate) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named
    }

    /// The ids that end a text: that of `eos_token`, and then those at which generation stops.
    pub(crate) fn end_ids(&self) -> Result<Vec<u32>> {
        let own = self.named.get("eos_token").and_then(|token| self.inner.token_to_id(token));
        let ids = own.into_iter().chain(end_ids(&self.folder)?);
        Ok(ids.filter(|&id| self.inner.id_to_token(id).is_some()).collect())
    }

    /// Reads `tokenizer.json` again, without the files beside it.
    pub(crate) fn bare(&self) -> Result<Option<tokenizers::Tokenizer>> {
        read_bare(&self.folder)
    }
}

fn read_bare(folder: &Path) -> Result<Option<tokenizers::Tokenizer>> {
    let path = folder.join("tokenizer.json");
    let Some(text) = read_text(&path)? else { return Ok(None) };
    let mut tokenizer: tokenizers::Tokenizer =
        text.parse().map_err(|error| format!("{} is not a tokenizer: {error}", path.display()))?;
    // Settings left over from training would cut or pad a prompt in silence.
    tokenizer.with_padding(None).with_truncation(None)?;
    Ok(Some(tokenizer))
}
