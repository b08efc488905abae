//! The description of one layer.

use shardstep::Tree;

use crate::nn::{LatentSizes, Scoring};

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct LayerConfig {
    pub mixer: Mixer,
    /// Which of the model's rotary embeddings its attention has.
    pub rope: Option<usize>,
    /// How many tokens its attention sees, if not all.
    pub window: Option<usize>,
    /// What the scores of its attention are multiplied by, if not the usual, and their soft cap.
    pub scale: Option<f64>,
    pub cap: Option<f64>,
    /// The size inside its dense MLP.
    pub hidden: Option<usize>,
    pub mlp_bias: bool,
    pub experts: Option<ExpertsConfig>,
}

/// Where a layer's two blocks have their norms.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum Norms {
    Before,
    Around,
    After,
}

/// What lets a token see the earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum Mixer {
    Attention(Heads),
    Latent(LatentSizes),
    Delta(DeltaConfig),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Tree)]
pub(crate) struct Heads {
    pub key_heads: usize,
    /// How many query heads share each key head.
    pub group: usize,
    pub size: usize,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub norms: HeadNorms,
    pub normalises_values: bool,
    pub keys_are_values: bool,
    /// The earlier layer whose keys and values it takes.
    pub lender: Option<usize>,
    pub is_gated: bool,
    pub has_sinks: bool,
}

/// The norms of the queries and of the keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Tree)]
pub(crate) enum HeadNorms {
    #[default]
    None,
    OfEachHead,
    OfAllHeads,
}

#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) struct DeltaConfig {
    pub heads: usize,
    pub group: usize,
    pub key: usize,
    pub value: usize,
    pub taps: usize,
}

/// Several MLPs, of which a token passes through a few.
#[derive(Clone, Copy, Debug, Default, PartialEq, Tree)]
pub(crate) struct ExpertsConfig {
    pub count: usize,
    pub chosen: usize,
    pub hidden: usize,
    pub scoring: Scoring,
    pub has_choice_bias: bool,
    /// Whether the router and the experts have biases.
    pub has_biases: bool,
    pub clamp: Option<(f64, f64)>,
    pub jitter: f64,
    /// The size inside an MLP that all tokens pass through, and whether that has a gate.
    pub shared: Option<usize>,
    pub gates_shared: bool,
}

impl Mixer {
    /// Its groups of heads, and the heads of each.
    pub fn heads(&self) -> [usize; 2] {
        match *self {
            Mixer::Attention(Heads { key_heads, group, .. }) => [key_heads, group],
            Mixer::Latent(LatentSizes { heads, .. }) => [heads, 1],
            Mixer::Delta(DeltaConfig { heads, group, .. }) => [heads, group],
        }
    }
}

impl LayerConfig {
    /// With full attention and a dense MLP.
    pub fn new(heads: Heads, hidden: Option<usize>) -> Self {
        let mixer = Mixer::Attention(heads);
        LayerConfig {
            mixer,
            rope: Some(0),
            window: None,
            scale: None,
            cap: None,
            hidden,
            mlp_bias: false,
            experts: None,
        }
    }

    /// Changes its attention, if it has the plain kind.
    pub fn change_heads(&mut self, change: impl FnOnce(&mut Heads)) {
        if let Mixer::Attention(heads) = &mut self.mixer {
            change(heads);
        }
    }

    pub fn lender(&self) -> Option<usize> {
        if let Mixer::Attention(heads) = self.mixer { heads.lender } else { None }
    }
}
