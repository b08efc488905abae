//! What to generate, and within which limits.

use serde::{Deserialize, Serialize};
use shardstep::DType;

use crate::{Result, config::Config, decoder::paged::PAGE};

const MOST_RUNNING: usize = 256;
/// Where nothing says how much text there will be, weights and meshes are chosen for so many answers of this length.
const USUAL_SHAPE: [usize; 2] = [32, 2048];
/// If those do not fit, one answer of this length will do.
pub(super) const LEAST_LENGTH: usize = 256;

/// How the tokens of an answer are chosen. The default is greedy.
///
/// The penalties and the bias change the logits first. Then come the temperature, top-k, top-p and min-p, in that order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sampling {
    /// What the logits are divided by. At 0, the likeliest token is chosen.
    pub temperature: f32,
    /// Keeps only so many of the likeliest tokens, and any tied with them. At 0, it keeps all.
    pub top_k: usize,
    /// Keeps only the fewest of the likeliest tokens that together have this probability.
    pub top_p: f32,
    /// Keeps only the tokens that have this share of the likeliest one's probability.
    pub min_p: f32,
    /// Is taken from the logit of each token that the answer has so far.
    pub presence_penalty: f32,
    /// Is taken from it once for each time that the answer has the token.
    pub frequency_penalty: f32,
    /// Divides the positive logits of the tokens in the prompt and the answer, and multiplies their negative ones.
    pub repetition_penalty: f32,
    /// Tokens, and what is added to the logit of each.
    pub logit_bias: Vec<(u32, f32)>,
    /// The same seed gives the same tokens, on any mesh.
    pub seed: u64,
    /// Has each event give the token's log-probability, and those of so many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// One text to continue. [`Prompt::new`] makes one, whose fields you can then set.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Prompt {
    /// Its token ids.
    pub ids: Vec<u32>,
    /// The most tokens to add.
    pub max_new_tokens: usize,
    /// The tokens that end a text, such as those of [`Pretrained::end_ids`](crate::pretrained::Pretrained::end_ids).
    pub end_ids: Vec<u32>,
    /// How its answer's tokens are chosen.
    pub sampling: Sampling,
    /// Prompts with one seed draw other random numbers if they differ in this.
    pub place: u32,
}

/// Prompts that are continued in the same way. [`Request::new`] makes one, whose fields you can then set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The token ids of each prompt.
    pub prompts: Vec<Vec<u32>>,
    /// The most tokens to add to each.
    pub max_new_tokens: usize,
    /// The tokens that end a text.
    pub end_ids: Vec<u32>,
    /// How tokens are chosen. Each prompt draws random numbers of its own.
    pub sampling: Sampling,
}

/// What an [`Engine`](super::Engine) is built for. The default suits a server.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The most answers that are under way at once, over all ranks. Further ones wait.
    pub running: usize,
    /// The most tokens of a prompt with its answer. By default it is the model's context, or what the cache holds if that is less.
    pub length: Option<usize>,
    /// The most tokens in the cache, though it always has room for `length`. By default it takes the memory that is free.
    pub cache_tokens: Option<usize>,
    /// The tokens of all prompts together, if they are known.
    pub(super) prompt_tokens: Option<usize>,
}

/// Why a text ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Its last token is one of the prompt's `end_ids`.
    EndOfText,
    /// It has `max_new_tokens`.
    Length,
    /// With its prompt, it fills the model's context, or has the engine's [`length`](super::Engine::length).
    Context,
    /// The model has given NaN or infinity for it.
    NotFinite,
}

impl Stop {
    /// Fails for [`Stop::NotFinite`], with a message that names the prompt by its `number`, and the type that the model computes in.
    pub fn check(self, number: usize, dtype: DType) -> Result {
        if self != Stop::NotFinite {
            return Ok(());
        }
        Err(format!("the model gives NaN or infinity for prompt {number}: its weights are damaged, or overflow {dtype}").into())
    }
}

impl Default for Sampling {
    fn default() -> Self {
        Sampling {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
            logprobs: None,
        }
    }
}

impl Sampling {
    /// The most that `logprobs` may ask for.
    pub const MOST_LOGPROBS: usize = 20;

    fn check(&self, config: &Config) -> Result {
        let &Sampling { temperature, top_p, min_p, repetition_penalty, .. } = self;
        let numbers = [
            ("temperature", temperature, temperature >= 0.0, "0 or more"),
            ("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1"),
            ("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1"),
            ("presence_penalty", self.presence_penalty, true, "finite"),
            ("frequency_penalty", self.frequency_penalty, true, "finite"),
            ("repetition_penalty", repetition_penalty, repetition_penalty > 0.0, "above 0"),
        ];
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, true, "finite"));
        if let Some((name, value, _, range)) =
            numbers.into_iter().chain(biases).find(|&(_, value, suits, _)| !suits || !value.is_finite())
        {
            return Err(format!("{name} is {value}, but must be {range}").into());
        }
        if let Some((id, _)) = self.logit_bias.iter().find(|(id, _)| *id as usize >= config.vocab) {
            return Err(format!(
                "logit_bias has the token id {id}, which is out of range for the model's vocabulary of {}",
                config.vocab
            )
            .into());
        }
        match self.logprobs.filter(|&count| count > Sampling::MOST_LOGPROBS) {
            Some(count) => {
                Err(format!("logprobs is {count}, but must be at most {}", Sampling::MOST_LOGPROBS).into())
            }
            None => Ok(()),
        }
    }
}

impl Prompt {
    /// Greedy, and with no token that ends a text.
    pub fn new(ids: Vec<u32>, max_new_tokens: usize) -> Self {
        Prompt { ids, max_new_tokens, end_ids: Vec::new(), sampling: Sampling::default(), place: 0 }
    }

    /// Refuses ids or settings that are out of range, and a prompt that leaves no room in `length` tokens.
    /// A message about a setting begins with the name of its field.
    pub fn check(&self, config: &Config, length: usize) -> Result {
        config.check_prompt("the prompt", &self.ids)?;
        if self.ids.len() >= length {
            return Err(format!(
                "the prompt has {} tokens, which leaves no room within the limit of {length}",
                self.ids.len()
            )
            .into());
        }
        self.sampling.check(config)
    }
}

impl Request {
    /// Greedy, and with no token that ends a text.
    pub fn new(prompts: Vec<Vec<u32>>, max_new_tokens: usize) -> Self {
        Request { prompts, max_new_tokens, end_ids: Vec::new(), sampling: Sampling::default() }
    }

    pub(super) fn checked(&self, config: &Config) -> Result<Vec<Prompt>> {
        if self.prompts.is_empty() {
            return Err("there is no prompt".into());
        }
        self.sampling.check(config)?;
        let prompt = |(ids, place): (&Vec<u32>, u32)| {
            config.check_prompt(&format!("prompt {}", place + 1), ids)?;
            let (end_ids, sampling) = (self.end_ids.clone(), self.sampling.clone());
            Ok(Prompt { end_ids, sampling, place, ..Prompt::new(ids.clone(), self.max_new_tokens) })
        };
        self.prompts.iter().zip(0..).map(prompt).collect()
    }
}

impl Default for Limits {
    fn default() -> Self {
        Limits { running: MOST_RUNNING, length: None, cache_tokens: None, prompt_tokens: None }
    }
}

impl Limits {
    /// Just enough for these `prompts`.
    pub fn of(prompts: &[Prompt]) -> Self {
        let length = |prompt: &Prompt| {
            prompt.ids.len().saturating_add(prompt.max_new_tokens.max(1)).min(u32::MAX as usize)
        };
        let mut lengths = Vec::from_iter(prompts.iter().map(length));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        lengths.truncate(MOST_RUNNING);
        let cache_tokens =
            Some(lengths.iter().map(|length| length.next_multiple_of(PAGE)).sum::<usize>().max(1));
        Limits {
            running: lengths.len().max(1),
            length: Some(lengths.first().copied().unwrap_or(1)),
            cache_tokens,
            prompt_tokens: Some(prompts.iter().map(|prompt| prompt.ids.len()).sum()),
        }
    }

    /// For so many `rows` that all have this `length`.
    pub(super) fn of_shape(rows: usize, length: usize) -> Self {
        let cache_tokens = Some(rows.saturating_mul(length.div_ceil(PAGE)).saturating_mul(PAGE));
        Limits { running: rows, length: Some(length), cache_tokens, prompt_tokens: None }
    }

    /// What `attempt` gives for these without an open end, or if that fails, for the same with room for just one answer.
    pub(super) fn usual_or_least<T>(
        &self,
        config: &Config,
        attempt: impl Fn(&Limits) -> Result<T>,
    ) -> Result<T> {
        let length = |open: usize| self.length.unwrap_or(open).min(config.context);
        let (usual, least) = (length(USUAL_SHAPE[1]), length(LEAST_LENGTH));
        let tokens = self.cache_tokens.unwrap_or(self.running.min(USUAL_SHAPE[0]) * usual);
        let usual = Limits { length: Some(usual), cache_tokens: Some(tokens), ..*self };
        let least =
            Limits { running: 1, length: Some(least), cache_tokens: Some(tokens.min(least)), ..*self };
        attempt(&usual).or_else(|error| if least == usual { Err(error) } else { attempt(&least) })
    }
}

impl Config {
    /// Refuses a prompt that this model cannot continue. `place` names the prompt in the message.
    pub fn check_prompt(&self, place: &str, ids: &[u32]) -> Result {
        let (length, &Config { vocab, context, .. }) = (ids.len(), self);
        let problem = if length == 0 {
            "is empty".to_owned()
        } else if length >= context {
            format!("has {length} tokens, which leaves no room in the model's context of {context}")
        } else if let Some(id) = ids.iter().find(|&&id| id as usize >= vocab) {
            format!("has the token id {id}, which is out of range for the model's vocabulary of {vocab}")
        } else {
            return Ok(());
        };
        Err(format!("{place} {problem}").into())
    }
}
