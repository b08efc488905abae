//! An answer, put together from the engine's events.

use shardstep::DType;
use shardstep::models::{Event, Logprobs, Result, Stop, TextStream, Tokenizer};

/// What a prompt has been continued with so far.
pub struct Answer<'a> {
    stream: Option<TextStream<'a>>,
    pub ids: Vec<u32>,
    /// Those of each token, if they were asked for.
    pub logprobs: Vec<Logprobs>,
    /// The text that nobody has taken yet. Without a tokenizer, this lists the ids.
    pub text: String,
    /// Why it has ended. A stop string counts as the end of the text.
    pub stop: Option<Stop>,
}

impl<'a> Answer<'a> {
    /// An answer whose text goes on from that of the tokens in `context`, and ends before any of the `stops`.
    pub fn new(tokenizer: Option<&'a Tokenizer>, context: &[u32], stops: &[String]) -> Self {
        let stream = tokenizer.map(|tokenizer| tokenizer.stream(context).stop_at(stops));
        Answer { stream, ids: Vec::new(), logprobs: Vec::new(), text: String::new(), stop: None }
    }

    /// Takes the next event, and tells whether the engine must be told to cancel. Events after a stop string are ignored,
    /// so the answer does not depend on when the cancel arrives.
    pub fn record(&mut self, event: Event) -> Result<bool> {
        if self.stop.is_some() {
            return Ok(false);
        }
        if let Some(id) = event.token {
            match &mut self.stream {
                Some(_) if event.stop == Some(Stop::EndOfText) => {}
                Some(stream) => self.text += &stream.push(id)?,
                None => self.text += &format!("{}{id}", if self.ids.is_empty() { "" } else { "," }),
            }
            self.ids.push(id);
            self.logprobs.extend(event.logprobs);
        }
        if let (Some(stream), Some(_)) = (&mut self.stream, event.stop) {
            self.text += &stream.finish()?;
        }
        let is_cut = self.stream.as_ref().is_some_and(TextStream::is_stopped);
        self.stop = if is_cut { Some(Stop::EndOfText) } else { event.stop };
        Ok(is_cut && event.stop.is_none())
    }

    /// OpenAI's word for why it has ended.
    pub fn finish_reason(&self) -> Option<&'static str> {
        self.stop.map(|stop| if stop == Stop::EndOfText { "stop" } else { "length" })
    }

    /// Fails if the model's numbers have. The message names the prompt by its `number`.
    pub fn check(&self, number: usize, dtype: DType) -> Result {
        self.stop.map_or(Ok(()), |stop| stop.check(number, dtype))
    }
}

/// A log-probability as JSON can hold it. OpenAI has this number for a token that is all but impossible.
pub fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}
