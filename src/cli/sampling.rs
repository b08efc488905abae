//! The flags that say how the tokens of an answer are chosen, and where it ends.

use clap::{Args, builder::NonEmptyStringValueParser};
use shardstep::Job;
use shardstep::models::{Pretrained, Prompt, Result, Sampling, Tokenizer};

#[derive(Args, Clone)]
#[command(next_help_heading = "Choosing tokens")]
pub struct Choosing {
    /// Take the settings of the model's generation_config.json, except where another flag gives one
    #[arg(long)]
    sample: bool,
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "X", value_parser = number("a number, 0 or more", |x| x >= 0.0))]
    temperature: Option<f32>,
    /// Sample only from this many of the likeliest tokens; 0 keeps all
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Sample only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "X", value_parser = number("a number above 0, at most 1", |x| x > 0.0 && x <= 1.0))]
    top_p: Option<f32>,
    /// Sample only from tokens that are at least this fraction as likely as the likeliest
    #[arg(long, value_name = "X", value_parser = number("a number from 0 to 1", |x| (0.0..=1.0).contains(&x)))]
    min_p: Option<f32>,
    /// Subtract this from the logit of each token that the answer already has
    #[arg(long, value_name = "X", value_parser = number("a number", |_| true))]
    presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that the answer has it
    #[arg(long, value_name = "X", value_parser = number("a number", |_| true))]
    frequency_penalty: Option<f32>,
    /// Make the tokens of the prompt and the answer less likely by this factor on their logits; 1 changes nothing
    #[arg(long, value_name = "X", value_parser = number("a number above 0", |x| x > 0.0))]
    repetition_penalty: Option<f32>,
    /// The seed for sampling
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// End an answer just before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    pub stop: Vec<String>,
    /// Go on past the end-of-text token
    #[arg(long)]
    ignore_eos: bool,
    /// With --json, report each token's log-probability, and those of the N likeliest tokens in its place
    #[arg(long, value_name = "N", requires = "json", value_parser = clap::value_parser!(u8).range(..=Sampling::MOST_LOGPROBS as i64))]
    logprobs: Option<u8>,
}

impl Choosing {
    /// A prompt with these settings and no ids yet.
    pub fn pattern(&self, job: &Job, source: &Pretrained, max_new_tokens: usize) -> Result<Prompt> {
        let mut sampling = if self.sample { source.sampling()? } else { Sampling::default() };
        let filters = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        if sampling.temperature == 0.0 && filters {
            sampling.temperature = 1.0;
        }
        if self.sample && self.temperature.is_none() && sampling.temperature == 0.0 && job.rank() == 0 {
            eprintln!(
                "note: the model's generation_config.json asks for greedy decoding; --temperature samples anyway"
            );
        }
        for (setting, flag) in [
            (&mut sampling.temperature, self.temperature),
            (&mut sampling.top_p, self.top_p),
            (&mut sampling.min_p, self.min_p),
            (&mut sampling.presence_penalty, self.presence_penalty),
            (&mut sampling.frequency_penalty, self.frequency_penalty),
            (&mut sampling.repetition_penalty, self.repetition_penalty),
        ] {
            *setting = flag.unwrap_or(*setting);
        }
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        (sampling.seed, sampling.logprobs) = (self.seed, self.logprobs.map(usize::from));

        let mut pattern = Prompt::new(vec![0], max_new_tokens);
        pattern.end_ids = if self.ignore_eos { Vec::new() } else { source.end_ids()? };
        pattern.sampling = sampling;
        // A setting that the engine would refuse is refused before the model is loaded.
        pattern.check(&source.config, source.config.context)?;
        pattern.ids.clear();
        Ok(pattern)
    }

    /// Refuses stop strings where there is no text to find them in.
    pub fn check(&self, tokenizer: Option<&Tokenizer>) -> Result {
        match tokenizer {
            None if !self.stop.is_empty() => {
                Err("the model has no tokenizer.json, which --stop needs".into())
            }
            _ => Ok(()),
        }
    }
}

/// A parser of finite numbers that fit.
fn number(expected: &'static str, fits: fn(f32) -> bool) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| {
        text.parse().ok().filter(|&x: &f32| x.is_finite() && fits(x)).ok_or(format!("expected {expected}"))
    }
}
