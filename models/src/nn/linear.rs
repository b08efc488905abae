//! The linear layer, and the low-rank adapter that it may carry.

use shardstep::{DType, Dim, Shape, Tensor, Tree, einsum};

use super::quantized::{Quantized, Scheme};

/// PyTorch's initial values for a layer in which each output has `fan_in` inputs.
#[track_caller]
pub(super) fn initial(shape: impl Into<Shape>, fan_in: usize) -> Tensor {
    (Tensor::uniform(shape) * 2.0 - 1.0) / (fan_in.max(1) as f64).sqrt()
}

/// A product with a weight, and perhaps a bias.
#[derive(Clone, Tree)]
pub struct Linear<T = Tensor> {
    /// `[outputs.., inputs..]`, unless the layer is [transposed](Linear::transposed) or [quantised](Linear::quantized).
    pub weight: T,
    /// `[outputs..]`.
    pub bias: Option<T>,
    #[tree(name = "")]
    pub(super) adapter: Option<Adapter<T>>,
    #[tree(name = "")]
    pub(crate) quantized: Option<Quantized<T>>,
    /// Whether it is a matrix for each expert, which takes no adapter.
    #[tree(default = false)]
    pub(crate) is_stack: bool,
    #[tree(default = 1)]
    input_dims: usize,
    #[tree(default = false)]
    is_transposed: bool,
}

/// Adds `scale * b a` to a weight, under peft's names.
#[derive(Clone, Tree)]
pub(super) struct Adapter<T = Tensor> {
    /// `[rank, inputs..]`.
    #[tree(name = "lora_A.weight")]
    pub a: T,
    /// `[outputs.., rank]`.
    #[tree(name = "lora_B.weight")]
    pub b: T,
    pub scale: f64,
}

/// A layer's input `x`, and its product with the `a` of that layer's adapter.
#[derive(Clone, Copy)]
pub(super) struct Input {
    x: Tensor,
    low: Option<Tensor>,
}

impl Input {
    /// For `layers` that all take `x`. One product serves all their adapters, so they pass over `x` and its gradient once.
    #[track_caller]
    pub fn shared<const N: usize>(layers: [Option<&Linear>; N], x: Tensor) -> [Input; N] {
        let matrices = layers.map(|layer| Some(layer?.adapter.as_ref()?.a));
        let present = Vec::from_iter(matrices.into_iter().flatten());
        let all = layers.into_iter().flatten().next().filter(|_| !present.is_empty()).map(|layer| {
            let [inputs, ..] = layer.letters();
            einsum(
                &format!("...{inputs},r{inputs}->...r"),
                [x, Tensor::cat(&present, 0).cast(computed_in(x))],
            )
        });
        let mut end = Dim::from(0);
        matrices.map(|a| {
            let low = all.zip(a).map(|(all, a)| {
                end = end + a.dim(0);
                all.narrow(-1, end - a.dim(0), a.dim(0))
            });
            Input { x, low }
        })
    }
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Self::with_shapes(&[inputs], &[outputs])
    }

    /// The same where the inputs or the outputs have several dimensions, such as `[heads, size]`, so that a mesh axis can
    /// split whole heads. Its weight loads from a file that has it as a matrix.
    #[track_caller]
    pub fn with_shapes(inputs: &[usize], outputs: &[usize]) -> Self {
        let fan_in = inputs.iter().copied().fold(1, usize::saturating_mul);
        let (weight, bias) = (initial([outputs, inputs].concat(), fan_in), Some(initial(outputs, fan_in)));
        Linear {
            weight,
            bias,
            adapter: None,
            quantized: None,
            is_stack: false,
            input_dims: inputs.len(),
            is_transposed: false,
        }
    }

    /// This layer without its bias.
    pub fn without_bias(self) -> Self {
        Linear { bias: None, ..self }
    }

    /// This layer with its weight as `[inputs.., outputs..]`, which is how GPT-2 stores it.
    #[track_caller]
    pub fn transposed(self) -> Self {
        let [inputs, outputs, weight] = self.letters();
        Linear {
            weight: einsum(&format!("{weight}->{inputs}{outputs}"), [self.weight]),
            is_transposed: true,
            ..self
        }
    }

    /// A layer of this shape to load quantised weights into. Its `weight` is then the `i32` words `[outputs.., groups, words]`,
    /// beside a `weight_scale` and perhaps a `weight_zero_point` `[outputs.., groups]`. They get no gradient.
    #[track_caller]
    pub fn quantized(self, scheme: Scheme) -> Self {
        let [inputs, outputs] =
            self.sides().map(|side| Vec::from_iter(side.iter().filter_map(|size| size.known())));
        let (weight, quantized) = Quantized::new(scheme, &outputs, &inputs);
        Linear { weight, quantized: Some(quantized), is_transposed: false, ..self }
    }

    /// The weight in `dtype`, widened if it is quantised, and with what an adapter adds.
    #[track_caller]
    pub fn matrix(&self, dtype: DType) -> Tensor {
        let ([inputs, outputs], letters) = (self.sides(), self.letters());
        let widened = |quantized: &Quantized| {
            let matrix = quantized.widen(self.weight, dtype);
            let matrix = quantized.weight_order.map_or(matrix, |order| matrix.take(-1, order.argsort(0)));
            matrix.reshape([outputs, inputs].concat())
        };
        let matrix = self.quantized.as_ref().map_or_else(|| self.weight.cast(dtype), widened);
        let Some(Adapter { a, b, scale, .. }) = self.adapter else { return matrix };
        let [inputs, outputs, weight] = letters;
        (matrix + einsum(&format!("{outputs}r,r{inputs}->{weight}"), [b, a]) * scale).cast(dtype)
    }

    /// The layer that gives only one `position` of the first dimension of the outputs, such as the queries of a joint
    /// projection to `[3, heads, size]`. Each part's product can then go straight to its own place.
    #[track_caller]
    pub fn part(&self, position: usize) -> Self {
        let part = |x: Tensor, dim: usize| x.narrow(dim as isize, position, 1).squeeze(dim as isize);
        Linear {
            weight: part(self.weight, if self.is_transposed { self.input_dims } else { 0 }),
            bias: self.bias.map(|bias| part(bias, 0)),
            adapter: self.adapter.clone().map(|adapter| Adapter { b: part(adapter.b, 0), ..adapter }),
            quantized: self.quantized.as_ref().map(|all| {
                all.map_tensors(|_, each| if each.shape().len() > 1 { part(each, 0) } else { each })
            }),
            ..*self
        }
    }

    /// From `x [.., inputs..]` to `[.., outputs..]`.
    #[track_caller]
    pub fn forward(&self, x: Tensor) -> Tensor {
        let [input] = Input::shared([Some(self)], x);
        self.forward_from(input)
    }

    #[track_caller]
    pub(super) fn forward_from(&self, Input { x, low }: Input) -> Tensor {
        let ([inputs, outputs, weight], dtype) = (self.letters(), computed_in(x));
        // This comes first, so that the large matmul adds it to its own result, which hides a pass over that.
        let change = self.adapter.as_ref().zip(low).map(|(&Adapter { b, scale, .. }, low)| {
            einsum(&format!("...r,{outputs}r->...{outputs}"), [low, (b * scale).cast(dtype)])
        });
        let mut y = match &self.quantized {
            Some(quantized) => {
                let matrix = quantized.widen(self.weight, dtype);
                let mut shape = x.shape();
                shape.truncate(shape.len().saturating_sub(self.input_dims));
                let flat = x.reshape([shape, vec![matrix.dim(-1)]].concat());
                let flat = quantized.weight_order.map_or(flat, |order| flat.take(-1, order));
                einsum(&format!("...a,{outputs}a->...{outputs}"), [flat, matrix])
            }
            None => einsum(&format!("...{inputs},{weight}->...{outputs}"), [x, self.weight.cast(dtype)]),
        };
        if let Some(bias) = self.bias {
            y += bias.cast(dtype);
        }
        change.map_or(y, |change| y + change)
    }

    /// The two matrices of an adapter that changes nothing yet.
    pub(super) fn new_adapter(&self, rank: usize) -> [Tensor; 2] {
        let [inputs, outputs] = self.sides();
        let (fan_in, rank) = (inputs.iter().filter_map(|size| size.known()).product(), [Dim::from(rank)]);
        [
            initial([&rank, &inputs[..]].concat(), fan_in),
            Tensor::zeros([&outputs[..], &rank].concat(), DType::F32),
        ]
    }

    /// Moves its adapter into its weight, which is then not quantised.
    pub(super) fn merge_adapter(&mut self) {
        if let Some(Adapter { a, .. }) = self.adapter {
            let dtype = if self.quantized.is_some() { a.dtype() } else { self.weight.dtype() };
            (self.weight, self.adapter, self.quantized) = (self.matrix(dtype), None, None);
        }
    }

    /// The shapes of the inputs and of the outputs.
    pub(crate) fn sides(&self) -> [Vec<Dim>; 2] {
        let mut shape = self.weight.shape();
        if let Some(Quantized { inputs, .. }) = &self.quantized {
            shape.truncate(shape.len().saturating_sub(2));
            return [inputs.iter().map(|&size| size.into()).collect(), shape];
        }
        let cut =
            if self.is_transposed { self.input_dims } else { shape.len().saturating_sub(self.input_dims) };
        let last = shape.split_off(cut.min(shape.len()));
        if self.is_transposed { [shape, last] } else { [last, shape] }
    }

    /// Those of the inputs, of the outputs and of the weight.
    fn letters(&self) -> [String; 3] {
        let inputs = String::from_iter(('a'..='h').take(self.input_dims));
        let outputs = String::from_iter(('i'..='p').take(self.sides()[1].len()));
        let weight =
            if self.is_transposed { format!("{inputs}{outputs}") } else { format!("{outputs}{inputs}") };
        [inputs, outputs, weight]
    }
}

/// The type in which a layer works on `x`.
pub(super) fn computed_in(x: Tensor) -> DType {
    Some(x.dtype()).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32)
}
