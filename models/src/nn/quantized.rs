//! Quantised weights: their scales and zeros, and how they are widened.

use shardstep::{Code, DType, Dim, Tensor, Tree};

/// How a matrix is quantised: `weight = (number - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
#[non_exhaustive]
pub struct Scheme {
    /// How its numbers are held.
    pub code: Code,
    /// So many neighbouring inputs share a scale, a multiple of 8. Without it, all of them do.
    pub group: Option<usize>,
    /// Whether each group has a zero of its own. Otherwise it is the middle of the code's range.
    pub has_zeros: bool,
    /// Whether the inputs are put into an order of their own first, as by GPTQ's `desc_act`.
    pub is_reordered: bool,
}

impl Scheme {
    /// With a scale for each `group`, and neither zeros nor an order.
    pub fn new(code: Code, group: Option<usize>) -> Self {
        Scheme { code, group, has_zeros: false, is_reordered: false }
    }

    /// The groups in a row of so many `inputs`, and the words of each. The last group is padded.
    pub(crate) fn groups(self, inputs: usize) -> [usize; 2] {
        let group = self.group.unwrap_or(inputs).min(inputs).max(1);
        [inputs.div_ceil(group), group.div_ceil(self.code.per_word())]
    }

    pub(crate) fn usual_zero(self) -> f32 {
        if self.code == Code::U4 { 8.0 } else { 0.0 }
    }
}

/// What goes with the words `[outputs.., groups, words]` of a quantised matrix.
#[derive(Clone, Tree)]
pub(crate) struct Quantized<T = Tensor> {
    /// `[outputs.., groups]`.
    weight_scale: T,
    weight_zero_point: Option<T>,
    /// The input that each column stands for.
    pub weight_order: Option<T>,
    scheme: Scheme,
    pub inputs: Vec<usize>,
}

impl Quantized {
    /// With its words, for a matrix of zeros.
    #[track_caller]
    pub fn new(scheme: Scheme, outputs: &[usize], inputs: &[usize]) -> (Tensor, Self) {
        let count = inputs.iter().product();
        let [groups, words] = scheme.groups(count);
        let each = Tensor::zeros([outputs, &[groups]].concat(), DType::F32);
        let own = Quantized {
            weight_scale: each,
            weight_zero_point: scheme.has_zeros.then(|| each + scheme.usual_zero()),
            weight_order: scheme.is_reordered.then(|| Tensor::arange(count).cast(DType::I32)),
            scheme,
            inputs: inputs.to_vec(),
        };
        (Tensor::zeros([outputs, &[groups, words]].concat(), DType::I32), own)
    }

    /// Gives random `words`, and scales with which the weights have about this standard `deviation`.
    pub fn randomize(&mut self, words: &mut Tensor, deviation: f64) {
        let half = || (Tensor::uniform(words.shape()) * 65536.0).cast(DType::I32);
        let spread = match self.scheme.code {
            Code::E4M3 => 110.0,
            _ => 4.0,
        };
        *words = half() * 65536 + half();
        self.weight_scale =
            Tensor::full(self.weight_scale.shape(), deviation / spread, self.weight_scale.dtype());
    }

    /// The matrix `[outputs.., inputs]`, with its columns in their own order.
    #[track_caller]
    pub fn widen(&self, words: Tensor, dtype: DType) -> Tensor {
        let spread = |each: Tensor| each.cast(dtype).unsqueeze(-1).unsqueeze(-1);
        let mut numbers = words.unpack(self.scheme.code, dtype);
        if self.scheme.code == Code::U4 {
            numbers -= spread(
                self.weight_zero_point.unwrap_or_else(|| Tensor::full([1], self.scheme.usual_zero(), dtype)),
            );
        }
        let mut shape = words.shape();
        let row = shape.split_off(shape.len().saturating_sub(2)).into_iter();
        shape.push(row.fold(Dim::from(self.scheme.code.per_word()), |all, one| all * one));
        (numbers * spread(self.weight_scale)).reshape(shape).narrow(
            -1,
            0,
            self.inputs.iter().product::<usize>(),
        )
    }
}
