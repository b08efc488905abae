//! Choosing each token's experts.

use shardstep::{DType, Keep, Tensor, Tree};

use super::{buffer::Buffer, linear::Linear, norms::widened};

/// How the scores of a [`Router`] become choices and shares. The default is Mixtral's.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
#[non_exhaustive]
pub struct Scoring {
    /// Whether each score passes through a sigmoid of its own, in `f32`. Otherwise all pass through a softmax.
    pub is_sigmoid: bool,
    /// Whether the shares of the chosen experts are scaled to add up to 1.
    pub normalises: bool,
    /// What the shares are multiplied by after that.
    pub factor: f64,
    /// With `(all, kept)`, the experts form `all` groups, and only those of the `kept` groups with the best two are chosen.
    pub groups: Option<(usize, usize)>,
}

impl Default for Scoring {
    fn default() -> Self {
        Scoring { is_sigmoid: false, normalises: true, factor: 1.0, groups: None }
    }
}

/// Gives each token a score for each expert, and chooses the best.
#[derive(Clone, Tree)]
#[non_exhaustive]
pub struct Router<T = Tensor> {
    /// To the scores.
    #[tree(name = "")]
    pub linear: Linear<T>,
    /// What is added to the scores for the choice, but not for the shares.
    pub e_score_correction_bias: Option<Buffer<T>>,
    /// How many experts each token chooses.
    pub chosen: usize,
    /// How it does so.
    pub scoring: Scoring,
}

/// Where a [`Router`] sends each token.
#[derive(Clone, Copy, Tree)]
#[non_exhaustive]
pub struct Routing<T = Tensor> {
    /// `[.., experts]`, before any softmax.
    pub scores: T,
    /// `[.., chosen]`.
    pub choices: T,
    /// The share of each choice in the token's answer.
    pub shares: T,
}

impl Router {
    /// Without any bias.
    #[track_caller]
    pub fn new(width: usize, experts: usize, chosen: usize) -> Self {
        let linear = Linear::new(width, experts).without_bias();
        Router { linear, e_score_correction_bias: None, chosen, scoring: Scoring::default() }
    }

    /// For `x [.., width]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Routing {
        let Scoring { is_sigmoid, normalises, factor, groups } = self.scoring;
        let scores = self.linear.forward(if is_sigmoid { widened(x) } else { x });
        let weights = if is_sigmoid { scores.sigmoid() } else { widened(scores).softmax(-1) };
        let (mut shares, choices) = if !is_sigmoid
            && groups.is_none()
            && self.e_score_correction_bias.is_none()
        {
            // The softmax of the top scores equals the top of all scores' softmax, scaled to add up to 1.
            let (best, choices) = scores.topk(self.chosen, -1);
            let share_of_all = || (widened(best) - widened(scores).logsumexp(Keep(-1))).exp();
            (if normalises { widened(best).softmax(-1) } else { share_of_all() }, choices)
        } else {
            let merits =
                self.e_score_correction_bias.into_iter().fold(weights, |weights, bias| weights + bias.value);
            let choices =
                groups.into_iter().fold(merits.stop_gradient(), of_best_groups).topk(self.chosen, -1).1;
            let shares = weights.gather(-1, choices);
            (if normalises { shares / (shares.sum(Keep(-1)) + 1e-20) } else { shares }, choices)
        };
        if factor != 1.0 {
            shares *= factor;
        }
        Routing { scores, choices, shares }
    }
}

impl Routing {
    /// How often each expert is chosen, and the sum of its probabilities, both `[experts]`. A token counts by its weight in
    /// `weights [batch, tokens]`. Transformers' balancing loss is the experts' number times the product of the two means.
    #[track_caller]
    pub fn load(&self, weights: Tensor) -> [Tensor; 2] {
        let picks =
            self.choices.unsqueeze(-1).eq(Tensor::arange(self.scores.dim(-1))).sum(2).cast(DType::F32);
        [picks, widened(self.scores).softmax(-1)].map(|each| (each * weights.unsqueeze(-1)).sum([0, 1]))
    }
}

/// `merits`, with minus infinity outside the `kept` best of `all` groups.
fn of_best_groups(merits: Tensor, (all, kept): (usize, usize)) -> Tensor {
    let mut shape = merits.shape();
    let size = merits.dim(-1) / all;
    shape.splice(shape.len().saturating_sub(1).., [all.into(), size]);
    let grouped = merits.reshape(shape);
    let best = grouped.topk(2, -1).0.sum(-1).topk(kept, -1).1;
    let is_kept = best.unsqueeze(-2).eq(Tensor::arange(all).unsqueeze(1)).sum(Keep(-1)).gt(0);
    is_kept.select(grouped, f64::NEG_INFINITY).reshape(merits.shape())
}
