//! From the body of a request for completions to the engine's prompts.

use std::{collections::BTreeMap, sync::LazyLock};

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use shardstep::models::{Prompt, Sampling, Tokenizer};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Server,
    fields::Fields,
    refusal::{Outcome, Refusal},
};
use crate::cli::{driver, loading::MAX_BYTES_PER_TOKEN};

/// OpenAI's default for `max_tokens`, except in a chat.
const COMPLETION_TOKENS: usize = 16;
const MAX_CHOICES: usize = 128;
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 256;
const TOO_LONG: &str = "context_length_exceeded";
const WHOLE: &str = "a whole number";

/// The fields that change no answer, with `true`, and those that change none at the listed values.
static HARMLESS: LazyLock<Value> = LazyLock::new(|| {
    json!({
        "metadata": true, "parallel_tool_calls": true, "prediction": true, "prompt_cache_key": true,
        "prompt_cache_options": true, "prompt_cache_retention": true, "safety_identifier": true, "service_tier": true,
        "user": true,
        "best_of": [1], "echo": [false], "function_call": ["none", "auto"], "functions": [[]], "min_tokens": [0],
        "modalities": [["text"]], "response_format": [{"type": "text"}], "store": [false], "suffix": [""],
        "tool_choice": ["none", "auto"], "tools": [[]], "verbosity": ["medium"],
    })
});

#[derive(Clone, Copy, PartialEq)]
pub enum Endpoint {
    Completions,
    Chat,
}

/// A request that has been checked and admitted.
pub struct Order {
    pub endpoint: Endpoint,
    /// One for each choice, so each of the request's prompts is here `n` times in a row.
    pub prompts: Vec<Prompt>,
    pub n: usize,
    pub stops: Vec<String>,
    pub streams: bool,
    pub streams_usage: bool,
    _room: OwnedSemaphorePermit,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> OneOrMany<T> {
    fn list(self) -> Vec<T> {
        match self {
            OneOrMany::Many(all) => all,
            OneOrMany::One(one) => vec![one],
        }
    }
}

/// A prompt as the client gave it.
#[derive(Deserialize)]
#[serde(untagged)]
enum Given {
    Text(String),
    Ids(Vec<u32>),
    #[serde(skip)]
    Conversation(Vec<Value>, Map<String, Value>),
}

impl Order {
    /// This tokenizes, which may take long.
    pub fn parse(server: &Server, endpoint: Endpoint, body: &[u8]) -> Outcome<Order> {
        let malformed = |error| {
            Refusal::new(StatusCode::BAD_REQUEST, format_args!("the body is not a JSON object: {error:.200}"))
        };
        let values = serde_json::from_slice(body).map_err(|error| malformed(error.to_string()))?;
        let fields = &mut Fields::new(String::new(), values);
        if let Some(model) = fields.take::<String>("model", "a string")?.filter(|model| *model != server.name)
        {
            return Err(Refusal::unknown_model(&model, &server.name));
        }
        let (source, given) = match endpoint {
            Endpoint::Completions => {
                let expected = "a string, a list of token ids, or a list of either";
                ("prompt", fields.require::<OneOrMany<Given>>("prompt", expected)?.list())
            }
            Endpoint::Chat => ("messages", vec![conversation(fields)?]),
        };
        if given.is_empty() {
            return Err(Refusal::field(source, "is empty"));
        }
        let most = most_tokens(endpoint, fields)?;
        let usual = if endpoint == Endpoint::Chat { server.length } else { COMPLETION_TOKENS };
        let mut pattern = Prompt::new(Vec::new(), most.map_or(usual, |(_, count)| count));
        pattern.sampling = sampling(server, endpoint, fields)?;
        pattern.end_ids = if fields.flag("ignore_eos")? { Vec::new() } else { server.end_ids.clone() };
        let n = fields.number("n", WHOLE, 1..=MAX_CHOICES)?.unwrap_or(1);
        let (stops, (streams, streams_usage)) = (stops(server, fields)?, streaming(fields)?);
        fields.finish(&HARMLESS)?;

        let (room, mut prompts) = (server.queue.reserve(given.len() * n)?, Vec::new());
        for given in given {
            let ids = given.into_ids(server, source)?;
            check_length(server, source, ids.len(), most)?;
            let refuse = |error| Refusal::new(StatusCode::BAD_REQUEST, error);
            server
                .config
                .check_prompt(&format!("`{source}`"), &ids)
                .map_err(|error| refuse(error).param(source))?;
            let first = prompts.len();
            prompts.extend((first..first + n).map(|place| driver::like(&pattern, ids.clone(), place as u32)));
            prompts[first].check(&server.config, server.length).map_err(refuse)?;
        }
        Ok(Order { endpoint, prompts, n, stops, streams, streams_usage, _room: room })
    }
}

impl Given {
    fn into_ids(self, server: &Server, source: &str) -> Outcome<Vec<u32>> {
        let tokenizer = |bytes: usize| match server.length {
            length if bytes / MAX_BYTES_PER_TOKEN <= length => tokenizer(server, source),
            length => {
                Err(Refusal::field(source, format_args!("has {bytes} bytes, too many for {length} tokens"))
                    .code(TOO_LONG))
            }
        };
        let ids = match self {
            Given::Ids(ids) => Ok(ids),
            Given::Text(text) => tokenizer(text.len())?.encode(&text),
            Given::Conversation(messages, variables) => {
                let bytes =
                    messages.iter().filter_map(|message| message["content"].as_str()).map(str::len).sum();
                tokenizer(bytes)?.chat_with(messages, variables)
            }
        };
        ids.map_err(|error| Refusal::field(source, format_args!("cannot be tokenized: {error}")))
    }
}

fn tokenizer<'a>(server: &'a Server, field: &str) -> Outcome<&'a Tokenizer> {
    let problem = "has text, but the model has no tokenizer.json, so it takes only token ids";
    server.tokenizer.as_ref().ok_or_else(|| Refusal::field(field, problem))
}

/// The most new tokens, after the name of the field that says so.
fn most_tokens(endpoint: Endpoint, fields: &mut Fields) -> Outcome<Option<(&'static str, usize)>> {
    let mut read = |name| Ok(fields.take(name, "a whole number, 0 or more")?.map(|count| (name, count)));
    let older = read("max_tokens")?;
    Ok(if endpoint == Endpoint::Chat { read("max_completion_tokens")?.or(older) } else { older })
}

fn check_length(server: &Server, source: &str, tokens: usize, most: Option<(&str, usize)>) -> Outcome {
    let limit = format!("a prompt and its answer may have {} together", server.length);
    let refusal = match most {
        _ if tokens >= server.length => {
            Refusal::field(source, format_args!("has {tokens} tokens, but {limit}"))
        }
        Some((name, count)) if count > server.length - tokens => {
            Refusal::field(name, format_args!("is {count} and the prompt has {tokens} tokens, but {limit}"))
        }
        _ => return Ok(()),
    };
    Err(refusal.code(TOO_LONG))
}

fn sampling(server: &Server, endpoint: Endpoint, fields: &mut Fields) -> Outcome<Sampling> {
    let mut sampling = Sampling::default();
    for (setting, name, range, usual) in [
        (&mut sampling.temperature, "temperature", 0.0..=2.0, 1.0),
        (&mut sampling.top_p, "top_p", 0.0..=1.0, 1.0),
        (&mut sampling.min_p, "min_p", 0.0..=1.0, 0.0),
        (&mut sampling.presence_penalty, "presence_penalty", -2.0..=2.0, 0.0),
        (&mut sampling.frequency_penalty, "frequency_penalty", -2.0..=2.0, 0.0),
        (&mut sampling.repetition_penalty, "repetition_penalty", 0.01..=100.0, 1.0),
    ] {
        *setting = fields.number(name, "a number", range)?.unwrap_or(usual);
    }
    sampling.top_k = fields.number("top_k", WHOLE, -1..=i32::MAX)?.map_or(0, |count| count.max(0) as usize);
    if sampling.top_p == 0.0 {
        (sampling.temperature, sampling.top_p) = (0.0, 1.0);
    }
    // A negative seed has the bits of a large one.
    let seed = fields.number("seed", WHOLE, i128::from(i64::MIN)..=u64::MAX.into())?;
    sampling.seed = seed.map_or_else(|| fastrand::u64(..), |seed| seed as u64);

    let expected =
        format!("an object from token ids below {} to numbers from -100 to 100", server.config.vocab);
    let bias: BTreeMap<u32, f32> = fields.take("logit_bias", &expected)?.unwrap_or_default();
    if bias.iter().any(|(&id, bias)| id as usize >= server.config.vocab || bias.abs() > 100.0) {
        return Err(fields.refuse("logit_bias", format_args!("must be {expected}")));
    }
    sampling.logit_bias = Vec::from_iter(bias);

    let counts = 0..=Sampling::MOST_LOGPROBS;
    sampling.logprobs = match endpoint {
        Endpoint::Completions => fields.number("logprobs", WHOLE, counts)?,
        Endpoint::Chat => match (fields.flag("logprobs")?, fields.number("top_logprobs", WHOLE, counts)?) {
            (false, Some(1..)) => return Err(fields.refuse("top_logprobs", "needs `logprobs` to be true")),
            (is_wanted, count) => is_wanted.then_some(count.unwrap_or(0)),
        },
    };
    Ok(sampling)
}

fn stops(server: &Server, fields: &mut Fields) -> Outcome<Vec<String>> {
    let expected = format!("a string of 1 to {MAX_STOP_BYTES} bytes, or a list of up to {MAX_STOPS} such");
    let stops: Vec<String> = fields.take("stop", &expected)?.map(OneOrMany::list).unwrap_or_default();
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
        return Err(fields.refuse("stop", format_args!("must be {expected}")));
    }
    if !stops.is_empty() {
        tokenizer(server, "stop")?;
    }
    Ok(stops)
}

/// Whether to stream, and whether the stream ends with the usage.
fn streaming(fields: &mut Fields) -> Outcome<(bool, bool)> {
    let streams = fields.flag("stream")?;
    let Some(options) = fields.value("stream_options") else { return Ok((streams, false)) };
    let options = &mut Fields::within("stream_options".into(), options)?;
    let has_usage = options.flag("include_usage")?;
    options.finish(&json!({"include_obfuscation": true, "continuous_usage_stats": [false]}))?;
    Ok((streams, has_usage))
}

fn conversation(fields: &mut Fields) -> Outcome<Given> {
    let messages: Vec<Value> = fields.require("messages", "a list of messages")?;
    if messages.is_empty() {
        return Err(fields.refuse("messages", "is empty"));
    }
    let read = |(index, value)| message(&mut Fields::within(format!("messages[{index}]"), value)?);
    let messages = messages.into_iter().enumerate().map(read).collect::<Outcome<_>>()?;
    let variables: Map<_, _> = fields.take("chat_template_kwargs", "an object")?.unwrap_or_default();
    if let Some(name) = ["messages", "add_generation_prompt", "continue_final_message"]
        .iter()
        .find(|name| variables.contains_key(**name))
    {
        return Err(Refusal::field(&format!("chat_template_kwargs.{name}"), "is not supported"));
    }
    Ok(Given::Conversation(messages, variables))
}

/// A message as chat templates expect it.
fn message(fields: &mut Fields) -> Outcome<Value> {
    const ROLES: &str = "system, developer, user or assistant";
    let role = match &*fields.require::<String>("role", ROLES)? {
        "system" | "developer" => "system",
        "user" => "user",
        "assistant" => "assistant",
        _ => return Err(fields.refuse("role", format_args!("must be {ROLES}; tools are not supported"))),
    };
    let (content, name) = (fields.value("content"), fields.take::<String>("name", "a string")?);
    fields.finish(&json!({"annotations": true, "tool_calls": [[]]}))?;
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let read =
                |(index, value)| part(&mut Fields::within(fields.name(&format!("content[{index}]")), value)?);
            parts.into_iter().enumerate().map(read).collect::<Outcome<_>>()?
        }
        _ => return Err(fields.refuse("content", "must be a string or a list of text parts")),
    };
    let fields =
        [("role", role.into()), ("content", content)].into_iter().chain(name.map(|name| ("name", name)));
    Ok(Value::from_iter(fields))
}

fn part(fields: &mut Fields) -> Outcome<String> {
    let kind: String = fields.require("type", "\"text\"")?;
    if kind != "text" {
        return Err(fields.refuse("type", format_args!("is `{kind:.40}`, but only text is supported")));
    }
    let text = fields.require("text", "a string")?;
    fields.finish(&json!({"cache_control": true, "prompt_cache_breakpoint": true})).map(|()| text)
}
