//! One layer of the decoder, under the names that transformers gives its parts.

use shardstep::{DType, Tensor, Tree};

use super::{memory::Memory, sequences::Sequences};
use crate::{
    config::{
        Config,
        layer::{DeltaConfig, ExpertsConfig, HeadNorms, Heads, LayerConfig, Mixer, Norms},
    },
    nn::{
        Attention, Buffer, DeltaNet, Dispatch, Dropout, Experts, GatedMlp, LatentAttention, Linear,
        Projections, RmsNorm, Rotary, Routing,
    },
};

#[derive(Clone, Tree)]
pub(super) struct Layer<T = Tensor> {
    input_layernorm: Option<RmsNorm<T>>,
    #[tree(name = "")]
    mixer: MixerLayer<T>,
    /// It follows the mixer if the MLP is followed by a norm too, and otherwise precedes the MLP.
    post_attention_layernorm: RmsNorm<T>,
    pre_feedforward_layernorm: Option<RmsNorm<T>>,
    mlp: Option<GatedMlp<T>>,
    block_sparse_moe: Option<Experts<T>>,
    shared_experts: Option<GatedMlp<T>>,
    shared_expert_gate: Option<Linear<T>>,
    #[tree(name = "")]
    beside: Option<Beside<T>>,
    post_feedforward_layernorm: Option<RmsNorm<T>>,
    #[tree(name = "")]
    own_input: Option<OwnInput<T>>,
    layer_scalar: Option<Buffer<T>>,
}

#[derive(Clone, Tree)]
enum MixerLayer<T = Tensor> {
    Attention { self_attn: Attention<T> },
    Latent { self_attn: LatentAttention<T> },
    Delta { linear_attn: DeltaNet<T> },
}

/// What experts have that work beside a dense MLP.
#[derive(Clone, Tree)]
struct Beside<T = Tensor> {
    #[tree(name = "router.scale")]
    router_gain: T,
    #[tree(name = "router.per_expert_scale")]
    expert_gains: T,
    post_feedforward_layernorm_1: RmsNorm<T>,
    pre_feedforward_layernorm_2: RmsNorm<T>,
    post_feedforward_layernorm_2: RmsNorm<T>,
}

/// A last block, which lets in the layer's own embedding of each token.
#[derive(Clone, Tree)]
struct OwnInput<T = Tensor> {
    per_layer_input_gate: Linear<T>,
    per_layer_projection: Linear<T>,
    post_per_layer_input_norm: RmsNorm<T>,
}

/// What all layers of a pass read.
pub(super) struct Shared<'a> {
    pub config: &'a Config,
    pub sequences: &'a Sequences,
    pub dispatch: &'a Dispatch,
    pub rotaries: Vec<Rotary>,
}

/// What one layer reads and changes.
#[derive(Clone, Tree)]
pub(super) struct Flow<T = Tensor> {
    pub x: T,
    pub memory: Memory<T>,
    pub dropout: Dropout<T>,
    /// The keys and values that it attends to. It sets them unless it borrows them.
    pub remembered: Vec<T>,
    pub own_input: Option<T>,
    pub routing: Option<Routing<T>>,
}

impl Config {
    pub(super) fn norm(&self, shape: &[usize]) -> RmsNorm {
        RmsNorm::with_offset(shape, self.epsilon, self.norm_offset)
    }
}

impl Layer {
    pub fn new(config: &Config, own: &LayerConfig) -> Self {
        let (width, norm) = (config.width, || config.norm(&[config.width]));
        let mlp = |hidden| {
            let mut mlp = GatedMlp::new(width, hidden, config.activation);
            mlp.visit(|_, linear: &mut Linear| linear.bias = linear.bias.filter(|_| own.mlp_bias));
            mlp
        };
        let mixer = match own.mixer {
            Mixer::Attention(heads) => MixerLayer::Attention { self_attn: attention(config, heads) },
            Mixer::Latent(sizes) => MixerLayer::Latent { self_attn: LatentAttention::new(width, sizes) },
            Mixer::Delta(DeltaConfig { heads, group, key, value, taps }) => {
                let mut linear_attn =
                    DeltaNet::new(width, [heads, group], [key, value], taps, config.epsilon);
                linear_attn.activation = config.activation;
                MixerLayer::Delta { linear_attn }
            }
        };
        Layer {
            input_layernorm: (config.norms != Norms::After).then(norm),
            mixer,
            post_attention_layernorm: norm(),
            pre_feedforward_layernorm: (config.norms == Norms::Around).then(norm),
            mlp: own.hidden.map(mlp),
            block_sparse_moe: own.experts.map(|own| experts(config, own)),
            shared_experts: own.experts.and_then(|experts| experts.shared).map(mlp),
            shared_expert_gate: own
                .experts
                .filter(|experts| experts.gates_shared)
                .map(|_| Linear::new(width, 1).without_bias()),
            beside: own.hidden.and(own.experts).map(|experts| Beside {
                router_gain: Tensor::ones([width], DType::F32),
                expert_gains: Tensor::ones([experts.count], DType::F32),
                post_feedforward_layernorm_1: norm(),
                pre_feedforward_layernorm_2: norm(),
                post_feedforward_layernorm_2: norm(),
            }),
            post_feedforward_layernorm: (config.norms != Norms::Before).then(norm),
            own_input: config.layer_inputs.map(|(_, size)| OwnInput {
                per_layer_input_gate: Linear::new(width, size).without_bias(),
                per_layer_projection: Linear::new(size, width).without_bias(),
                post_per_layer_input_norm: norm(),
            }),
            layer_scalar: config.scales_layers.then(|| Buffer { value: Tensor::ones([1], DType::F32) }),
        }
    }

    pub fn forward(&self, own: &LayerConfig, shared: &Shared, mut flow: Flow) -> Flow {
        let (config, between) = (shared.config, Some(&self.post_attention_layernorm));
        let (after_mixer, before_mlp) = match config.norms {
            Norms::Before => (None, between),
            _ => (between, self.pre_feedforward_layernorm.as_ref()),
        };
        let add = |flow: &mut Flow, output: Tensor| {
            let output = flow.dropout.forward(output);
            flow.x += if config.block_scale == 1.0 { output } else { output * config.block_scale };
        };
        let mixed = self.mix(own, shared, normed(self.input_layernorm.as_ref(), flow.x), &mut flow);
        add(&mut flow, normed(after_mixer, mixed));
        let answer = self.feed_forward(shared, normed(before_mlp, flow.x), &mut flow);
        add(&mut flow, normed(self.post_feedforward_layernorm.as_ref(), answer));
        if let Some((block, input)) = self.own_input.as_ref().zip(flow.own_input) {
            let gate = config.activation.forward(block.per_layer_input_gate.forward(flow.x));
            flow.x +=
                block.post_per_layer_input_norm.forward(block.per_layer_projection.forward(gate * input));
        }
        self.layer_scalar.iter().for_each(|scalar| flow.x *= scalar.value.cast(flow.x.dtype()));
        flow
    }

    fn mix(
        &self,
        own: &LayerConfig,
        Shared { sequences, rotaries, .. }: &Shared,
        x: Tensor,
        flow: &mut Flow,
    ) -> Tensor {
        match &self.mixer {
            MixerLayer::Attention { self_attn } => {
                let rotary = own.rope.map(|rope| &rotaries[rope]);
                let Projections { queries, gate, keys_and_values } = self_attn.project(x, rotary);
                if let Some(new) = keys_and_values {
                    flow.remembered = sequences.remember(own, &mut flow.memory, &new);
                }
                if flow.remembered.is_empty() {
                    return Tensor::mistake("pass", "a layer borrows the keys of one that was skipped");
                }
                let mix =
                    |queries, seen: &[Tensor], options| self_attn.mix(queries, [seen[0], seen[1]], options);
                self_attn.output(sequences.attend(own, queries, &flow.remembered, &mix), gate)
            }
            MixerLayer::Latent { self_attn } => {
                let remembered =
                    sequences.remember(own, &mut flow.memory, &[self_attn.latents(x, &rotaries[0])]);
                let mix = |queries, seen: &[Tensor], options| self_attn.mix(queries, seen[0], options);
                self_attn.output(sequences.attend(own, self_attn.queries(x, &rotaries[0]), &remembered, &mix))
            }
            MixerLayer::Delta { linear_attn } => sequences.recur(linear_attn, &mut flow.memory, x),
        }
    }

    fn feed_forward(&self, shared: &Shared, x: Tensor, flow: &mut Flow) -> Tensor {
        let dense = self.mlp.as_ref().or(self.shared_experts.as_ref()).map(|mlp| mlp.forward(x));
        let Some(experts) = &self.block_sparse_moe else { return dense.unwrap_or(x) };
        if let Some((beside, dense)) = self.beside.as_ref().zip(dense) {
            let config = shared.config;
            let mut routing = experts
                .router
                .forward(flow.x.rms_norm(beside.router_gain, config.epsilon) / (config.width as f64).sqrt());
            routing.shares *= beside.expert_gains.take(0, routing.choices);
            let answer = experts.answer(
                beside.pre_feedforward_layernorm_2.forward(flow.x),
                flow.routing.insert(routing),
                shared.dispatch,
            );
            return beside.post_feedforward_layernorm_1.forward(dense)
                + beside.post_feedforward_layernorm_2.forward(answer);
        }
        let noisy = flow.dropout.jitter(x, experts.jitter);
        let answer =
            experts.answer(noisy, flow.routing.insert(experts.router.forward(noisy)), shared.dispatch);
        let gated = |dense| {
            self.shared_expert_gate.iter().fold(dense, |dense, gate| dense * gate.forward(x).sigmoid())
        };
        dense.map_or(answer, |dense| answer + gated(dense))
    }
}

#[track_caller]
fn normed(norm: Option<&RmsNorm>, x: Tensor) -> Tensor {
    match norm {
        Some(norm) => norm.forward(x),
        None => x,
    }
}

fn attention(config: &Config, heads: Heads) -> Attention {
    let Heads { key_heads, group, size, .. } = heads;
    let mut layer = Attention::new(config.width, key_heads, group, size);
    if heads.is_gated {
        layer.q_proj = Linear::with_shapes(&[config.width], &[key_heads, group, 2 * size]);
    }
    layer.k_proj = layer.k_proj.filter(|_| heads.lender.is_none());
    layer.v_proj = layer.v_proj.filter(|_| heads.lender.is_none() && !heads.keys_are_values);
    (layer.q_norm, layer.k_norm) = match heads.norms {
        HeadNorms::None => (None, None),
        HeadNorms::OfEachHead => {
            (Some(config.norm(&[size])), heads.lender.is_none().then(|| config.norm(&[size])))
        }
        HeadNorms::OfAllHeads => {
            (Some(config.norm(&[key_heads, group, size])), Some(config.norm(&[key_heads, size])))
        }
    };
    layer.value_eps = heads.normalises_values.then_some(config.epsilon);
    layer.sinks = heads.has_sinks.then(|| Tensor::zeros([key_heads, group], DType::F32));
    layer.visit(|path, linear: &mut Linear| {
        linear.bias =
            linear.bias.filter(|_| if path == "o_proj" { heads.output_bias } else { heads.qkv_bias });
    });
    layer
}

fn experts(config: &Config, own: ExpertsConfig) -> Experts {
    let mut experts = Experts::new(config.width, own.hidden, own.count, own.chosen, config.activation);
    (experts.jitter, experts.clamp, experts.router.scoring) = (own.jitter, own.clamp, own.scoring);
    experts.router.e_score_correction_bias =
        own.has_choice_bias.then(|| Buffer { value: Tensor::zeros([own.count], DType::F32) });
    experts.visit(|_, linear: &mut Linear| {
        linear.bias = own.has_biases.then(|| Tensor::zeros(linear.sides()[1].clone(), DType::F32))
    });
    experts
}
