//! The settings for sampling in `generation_config.json`.

use serde_json::{Value, json};

use super::Fields;
use crate::{Result, models::Sampling, pretrained::Pretrained};

/// What transformers samples from unless the file says otherwise.
const TOP_K: usize = 50;

/// The fields that change transformers' tokens and that we lack, each with the value at which it changes nothing.
fn lacking() -> Value {
    json!({
        "bad_words_ids": [], "begin_suppress_tokens": [], "constraints": [], "diversity_penalty": 0,
        "dola_layers": null, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
        "epsilon_cutoff": 0, "eta_cutoff": 0, "exponential_decay_length_penalty": null, "force_words_ids": [],
        "forced_bos_token_id": null, "forced_eos_token_id": null, "guidance_scale": 1, "max_time": null,
        "min_length": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0, "num_beam_groups": 1, "num_beams": 1,
        "num_return_sequences": 1, "penalty_alpha": 0, "sequence_bias": [], "stop_strings": [],
        "suppress_tokens": [], "token_healing": false, "top_h": null, "typical_p": 1, "watermarking_config": null,
    })
}

impl Pretrained {
    /// The settings of its `generation_config.json`, with transformers' defaults: the temperature is 0 unless `do_sample`
    /// is true, and `top_k` is 50. A field that would change the tokens and that [`Sampling`] lacks is an error.
    pub fn sampling(&self) -> Result<Sampling> {
        let fields = Fields::read(&self.folder.join("generation_config.json"))?
            .ok_or_else(|| format!("{} has no generation_config.json", self.folder.display()))?;
        for (name, neutral) in lacking().as_object().into_iter().flatten() {
            let is_neutral =
                |value: &Value| value == neutral || value.is_number() && value.as_f64() == neutral.as_f64();
            if !fields.get(name).is_none_or(is_neutral) {
                return Err(fields.refuse(name, "which is not supported"));
            }
        }
        let number = |name, default, expected, fits: fn(&f32) -> bool| {
            fields.read_as(name, Some(default), expected, |value| Some(value.as_f64()? as f32).filter(fits))
        };
        let temperature = number("temperature", 1.0, "0 or more", |x| (0.0..f32::INFINITY).contains(x))?;
        let samples = fields.read_as("do_sample", Some(false), "true or false", Value::as_bool)?;
        Ok(Sampling {
            temperature: if samples { temperature } else { 0.0 },
            top_k: fields.whole("top_k", TOP_K, u32::MAX as usize)?,
            top_p: number("top_p", 1.0, "above 0 and at most 1", |&x| x > 0.0 && x <= 1.0)?,
            min_p: number("min_p", 0.0, "from 0 to 1", |x| (0.0..=1.0).contains(x))?,
            repetition_penalty: fields.positive("repetition_penalty", Some(1.0))? as f32,
            ..Sampling::default()
        })
    }
}
