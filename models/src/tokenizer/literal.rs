//! Keeping a user's text from becoming the control tokens that give a conversation its structure.
//!
//! Where a message spells such a token, a private-use character stands in for the spelling's first character. The
//! template renders that message, the tokenizer finds the template's own tokens, and the characters are put back
//! before the text between those tokens is tokenized.

use std::collections::{BTreeMap, BTreeSet};

use tokenizers::{Encoding, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

use super::Tokenizer;
use crate::Result;

/// The tokens that only a chat template may write.
pub(crate) struct Controls<'a> {
    tokenizer: &'a Tokenizer,
    spellings: BTreeMap<u32, &'a str>,
}

/// For each character that is hidden, the one that stands in for it.
pub(super) type StandIns = BTreeMap<char, char>;

impl<'a> Controls<'a> {
    /// The special tokens, and the other added tokens that `template` uses as markup, such as `<think>`.
    pub fn new(tokenizer: &'a Tokenizer, template: &str) -> Self {
        let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        let is_markup = |spelling: &str| {
            spelling.contains(|c: char| c.is_ascii_punctuation())
                && spelling.len() > 1
                && template.contains(spelling)
        };
        let is_named = |spelling: &str| tokenizer.named.values().any(|named| named == spelling);
        let spellings = added
            .filter(|(_, token)| token.special || is_named(&token.content) || is_markup(&token.content))
            .filter(|(_, token)| !token.content.trim().is_empty())
            .map(|(&id, token)| (id, token.content.as_str()));
        Controls { tokenizer, spellings: spellings.collect() }
    }

    /// The ids of what `render` makes of a user's `texts`, with control tokens only where `render` wrote them.
    pub fn encode(
        &self,
        texts: &[&str],
        render: impl FnOnce(&[String]) -> Result<String>,
    ) -> Result<Vec<u32>> {
        let (texts, stand_ins) = Controls::hide(&Vec::from_iter(texts.iter().map(|&text| (text, self))))?;
        Ok(self.tokens(&render(&texts)?, &stand_ins)?.get_ids().to_vec())
    }

    /// Each text, with the spellings of the tokens beside it hidden.
    pub(super) fn hide(texts: &[(&str, &Controls)]) -> Result<(Vec<String>, StandIns)> {
        let (texts, starts): (Vec<_>, Vec<_>) =
            texts.iter().map(|&(text, own)| (text, own.starts(text))).unzip();
        if starts.iter().all(BTreeSet::is_empty) {
            return Ok((texts.into_iter().map(str::to_owned).collect(), StandIns::new()));
        }
        let firsts = texts
            .iter()
            .zip(&starts)
            .flat_map(|(text, starts)| starts.iter().filter_map(|&at| text[at..].chars().next()));
        let (hidden, used) =
            (BTreeSet::from_iter(firsts), BTreeSet::from_iter(texts.iter().flat_map(|text| text.chars())));
        let unused = ('\u{f0000}'..=char::MAX).filter(|stand_in| !used.contains(stand_in));
        let stand_ins = BTreeMap::from_iter(hidden.iter().copied().zip(unused));
        if stand_ins.len() < hidden.len() {
            return Err("it has every private-use character".into());
        }
        let hide = |(text, starts): (&&str, &BTreeSet<usize>)| {
            text.char_indices()
                .map(|(at, own)| if starts.contains(&at) { stand_ins[&own] } else { own })
                .collect()
        };
        Ok((Vec::from_iter(texts.iter().zip(&starts).map(hide)), stand_ins))
    }

    /// The tokens of a text that was `rendered` from hidden ones, with the bytes of it that each covers.
    pub(super) fn tokens(&self, rendered: &str, stand_ins: &StandIns) -> Result<Encoding> {
        let reveal = |found| stand_ins.iter().find(|pair| *pair.1 == found).map_or(found, |pair| *pair.0);
        let (mut text, model) = (self.split(rendered), self.tokenizer.inner.get_model());
        if !stand_ins.is_empty() {
            text.normalize(|part| {
                part.map(reveal);
                Ok(())
            })?;
        }
        self.tokenizer
            .inner
            .get_pre_tokenizer()
            .iter()
            .try_for_each(|cutter| cutter.pre_tokenize(&mut text))?;
        text.tokenize(|word| {
            if stand_ins.is_empty() { model.tokenize(word.get()) } else { self.plain_tokens(word.get()) }
        })?;
        text.into_encoding(None, 0, OffsetType::Byte)
    }

    pub(super) fn has(&self, id: u32) -> bool {
        self.spellings.contains_key(&id)
    }

    /// `text`, normalized and cut at the added tokens.
    fn split(&self, text: &str) -> PreTokenizedString {
        let tokenizer = &self.tokenizer.inner;
        tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text)
    }

    /// Where control tokens start in `text`, as it is or once it is normalized.
    fn starts(&self, text: &str) -> BTreeSet<usize> {
        let present = self.spellings.values().filter(|spelling| text.contains(**spelling));
        let mut starts = Vec::from_iter(present.flat_map(|spelling| {
            text.char_indices().map(|(at, _)| at).filter(move |&at| text[at..].starts_with(spelling))
        }));
        for (_, (start, _), tokens) in
            self.split(text).get_splits(OffsetReferential::Original, OffsetType::Byte)
        {
            if tokens.iter().flatten().any(|token| self.spellings.contains_key(&token.id)) {
                starts.push(start);
            }
        }
        starts.into_iter().map(|start| text.len() - text[start..].trim_start().len()).collect()
    }

    /// The tokens of a word. A control token that the vocabulary itself would make is spelt by its characters.
    fn plain_tokens(&self, word: &str) -> Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.inner.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            let source = word.get(token.offsets.0..token.offsets.1).unwrap_or_default();
            if self.spellings.get(&token.id) == Some(&source) {
                for character in source.split_inclusive(|_| true) {
                    tokens.extend(
                        model
                            .tokenize(character)?
                            .into_iter()
                            .map(|own| Token { offsets: token.offsets, ..own }),
                    );
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}
