//! Telling a run that has diverged from one that has met a bad batch.

use std::ops::Range;

use shardstep_training::Progress;

/// So many bad steps in a row end a run.
const PATIENCE: usize = 10;
/// A loss is bad above this, and above twice the run's first. Guessing among the most ids that a model may have gives 17.
const HIGH_LOSS: f32 = 20.0;

/// What a run's steps have shown of its weights.
pub struct Health {
    /// The loss of a model that gives every id the same logit.
    uniform_loss: f32,
    pub first_loss: Option<f32>,
    /// The positions of the rows in the latest good step.
    pub good_rows: Option<Range<u64>>,
    /// What was bad about the latest step, if anything.
    pub symptom: Option<String>,
    /// How many steps since the latest good one were bad.
    bad_steps: usize,
}

impl Health {
    pub fn new(vocab: usize, first_loss: Option<f32>) -> Self {
        Health { uniform_loss: (vocab as f32).ln(), first_loss, good_rows: None, symptom: None, bad_steps: 0 }
    }

    /// What is bad about a step, if anything.
    pub fn diagnose(&self, &Progress { loss, grad_norm, skipped, .. }: &Progress) -> Option<String> {
        if !loss.is_finite() {
            Some(format!("the loss is {loss}"))
        } else if skipped {
            Some(format!("the norm of the gradients is {grad_norm}"))
        } else if grad_norm == 0.0 && (loss / self.uniform_loss - 1.0).abs() < 0.01 {
            // Activations whose squares overflow leave a norm as zeros.
            Some("the model's output and its gradients are all 0".into())
        } else {
            let first = self.first_loss.filter(|first| loss > HIGH_LOSS.max(2.0 * first))?;
            Some(format!("the loss has grown from {first:.2} to {loss:.3e}"))
        }
    }

    /// Takes in a step on the rows at `positions`.
    pub fn observe(&mut self, progress: &Progress, positions: Range<u64>) {
        self.symptom = self.diagnose(progress);
        if self.symptom.is_some() {
            self.bad_steps += 1;
        } else {
            self.first_loss.get_or_insert(progress.loss);
            (self.good_rows, self.bad_steps) = (Some(positions), 0);
        }
    }

    pub fn is_hopeless(&self) -> bool {
        self.bad_steps >= PATIENCE
    }
}
