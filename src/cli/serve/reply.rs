//! Completions and their chunks in OpenAI's shapes.

use serde::Serialize;
use serde_json::{Map, Value, json};
use shardstep::models::Logprobs;

use super::{
    Server, now,
    refusal::{Outcome, Refusal},
    request::{Endpoint, Order},
};
use crate::cli::answer::{Answer, finite};

/// What all parts of one response have in common.
pub struct Reply<'a> {
    server: &'a Server,
    id: String,
    created: u64,
    endpoint: Endpoint,
    streams: bool,
    streams_usage: bool,
    has_logprobs: bool,
}

/// A whole completion, or a chunk of one.
#[derive(Serialize)]
pub struct Completion<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<Choice>,
    /// Null in the other chunks of a stream that ends with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Content {
    Text(String),
    Message {
        role: &'static str,
        content: String,
        refusal: (),
    },
    Delta {
        #[serde(skip_serializing_if = "Option::is_none")]
        role: Option<&'static str>,
        content: String,
    },
}

/// An answer, and how much of it the client has.
pub struct Progress<'a> {
    pub answer: Answer<'a>,
    pub cached_tokens: usize,
    has_begun: bool,
    /// The characters of the tokens whose log-probabilities were sent.
    characters: usize,
}

impl<'a> Progress<'a> {
    pub fn new(answer: Answer<'a>) -> Self {
        Progress { answer, cached_tokens: 0, has_begun: false, characters: 0 }
    }
}

impl<'a> Reply<'a> {
    pub fn new(server: &'a Server, order: &Order) -> Self {
        let &Order { endpoint, streams, streams_usage, .. } = order;
        let id = format!(
            "{}-{:032x}",
            if endpoint == Endpoint::Chat { "chatcmpl" } else { "cmpl" },
            fastrand::u128(..)
        );
        let has_logprobs = order.prompts[0].sampling.logprobs.is_some();
        Reply { server, id, created: now(), endpoint, streams, streams_usage, has_logprobs }
    }

    pub fn completion(&self, choices: Vec<Choice>, usage: Option<Value>) -> Completion<'_> {
        let object = match self.endpoint {
            Endpoint::Completions => "text_completion",
            Endpoint::Chat if self.streams => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
        };
        let usage = usage.or(self.streams_usage.then_some(Value::Null));
        Completion { id: &self.id, object, created: self.created, model: &self.server.name, choices, usage }
    }

    /// Takes what the client does not have yet of an answer.
    pub fn choice(&self, index: usize, progress: &mut Progress) -> Outcome<Choice> {
        let content = std::mem::take(&mut progress.answer.text);
        let is_first = !std::mem::replace(&mut progress.has_begun, true);
        let content = match self.endpoint {
            Endpoint::Completions => Content::Text(content),
            Endpoint::Chat if self.streams => {
                Content::Delta { role: is_first.then_some("assistant"), content }
            }
            Endpoint::Chat => Content::Message { role: "assistant", content, refusal: () },
        };
        let logprobs = self.has_logprobs.then(|| self.logprobs(progress)).transpose()?;
        Ok(Choice { index, content, logprobs, finish_reason: progress.answer.finish_reason() })
    }

    fn logprobs(&self, progress: &mut Progress) -> Outcome<Value> {
        let Progress { answer, characters, .. } = progress;
        let all = std::mem::take(&mut answer.logprobs);
        let read = |(&id, logprobs): (&u32, &Logprobs)| {
            let top = logprobs.top.iter().map(|&(id, logprob)| self.token(id, logprob));
            Ok((self.token(id, logprobs.chosen)?, top.collect::<Outcome<Vec<_>>>()?))
        };
        let places = answer.ids[answer.ids.len() - all.len()..]
            .iter()
            .zip(&all)
            .map(read)
            .collect::<Outcome<Vec<_>>>()?;
        if self.endpoint == Endpoint::Chat {
            let entry = |(Token { token, logprob, bytes }, top): &(Token, Vec<Token>)| json!({"token": token, "logprob": logprob, "bytes": bytes, "top_logprobs": top});
            return Ok(json!({"content": Vec::from_iter(places.iter().map(entry)), "refusal": null}));
        }
        let chosen = || places.iter().map(|(chosen, _)| chosen);
        let offset = |token: &Token| {
            let own = token.bytes.iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
            std::mem::replace(characters, *characters + own)
        };
        let top = |(chosen, top): &(Token, Vec<Token>)| {
            Map::from_iter(
                top.iter().chain([chosen]).map(|token| (token.token.clone(), token.logprob.into())),
            )
        };
        Ok(json!({
            "tokens": Vec::from_iter(chosen().map(|token| &token.token)),
            "token_logprobs": Vec::from_iter(chosen().map(|token| token.logprob)),
            "top_logprobs": Vec::from_iter(places.iter().map(top)),
            "text_offset": Vec::from_iter(chosen().map(offset)),
        }))
    }

    fn token(&self, id: u32, logprob: f32) -> Outcome<Token> {
        let bytes = match &self.server.tokenizer {
            Some(tokenizer) => tokenizer.token_bytes(id).map_err(Refusal::internal)?,
            None => id.to_string().into(),
        };
        let spelt = |_| bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
        Ok(Token {
            token: str::from_utf8(&bytes).map_or_else(spelt, str::to_owned),
            logprob: finite(logprob),
            bytes,
        })
    }
}

#[derive(Serialize)]
struct Token {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
}

/// Each prompt counts once, however many choices it has.
pub fn usage(order: &Order, choices: &[Progress]) -> Value {
    let prompt: usize = order.prompts.iter().step_by(order.n).map(|prompt| prompt.ids.len()).sum();
    let cached: usize =
        choices.chunks(order.n).filter_map(|own| own.iter().map(|choice| choice.cached_tokens).min()).sum();
    let new: usize = choices.iter().map(|choice| choice.answer.ids.len()).sum();
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}
