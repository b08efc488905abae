//! Random shapes of single ops. The sweep times them on a GPU, and a test checks the kernels that they get.

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use shardstep::{AttentionOptions, DType, Dim, Job, Size, Step, Tensor};

/// An op, with the sizes that its inputs follow from. Its `rows` or `tokens` may vary.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
pub enum Work {
    /// `[batch, rows, depth]` by a weight that is `[columns, depth]` if it is `transposed`, and else `[depth, columns]`.
    Matmul {
        batch: usize,
        rows: usize,
        columns: usize,
        depth: usize,
        transposed: bool,
    },
    /// With `decoding`, one query meets all the tokens. Of the last three, 0 is none: a `window`, `documents` of equal
    /// length, and the tokens in a `page` of a cache whose pages lie out of order.
    Attention {
        batch: usize,
        heads: usize,
        key_heads: usize,
        tokens: usize,
        width: usize,
        causal: bool,
        #[serde(default)]
        decoding: bool,
        #[serde(default)]
        window: usize,
        #[serde(default)]
        documents: usize,
        #[serde(default)]
        page: usize,
    },
    RmsNorm {
        rows: usize,
        width: usize,
    },
    LayerNorm {
        rows: usize,
        width: usize,
    },
    Softmax {
        rows: usize,
        width: usize,
    },
    Sum {
        rows: usize,
        width: usize,
        dim: isize,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Case {
    #[serde(flatten)]
    pub work: Work,
    #[serde(default)]
    pub f32: bool,
    /// Whether the gradients of all inputs are computed too.
    #[serde(default)]
    pub backward: bool,
    /// If given, the rows or tokens vary up to this.
    pub bound: Option<usize>,
}

/// For each of several copies of the work, its inputs and then the gradient of its result.
pub type Inputs<T = Tensor> = Vec<Vec<T>>;

/// A size from `least` to `most` whose logarithm is uniform. It is a multiple of `unit`, but one time in `odd` any number.
fn size(random: &mut Rng, least: usize, most: usize, unit: usize, odd: u8) -> usize {
    let size = (least as f64 * (most as f64 / least as f64).powf(random.f64())) as usize;
    if random.u8(..odd) == 0 { size } else { size.next_multiple_of(unit) }
}

impl Work {
    fn draw(random: &mut Rng) -> Work {
        let width = size(random, 32, 65_536, 64, 4);
        let rows = size(random, 1 << 18, 1 << 26, 1, 1).div_ceil(width);
        match random.u8(..10) {
            0..3 => Work::Matmul {
                batch: [1, 1, 4, 16][random.usize(..4)],
                rows: size(random, 1, 2048, 1, 1),
                columns: size(random, 128, 16_384, 64, 6),
                depth: size(random, 128, 8192, 64, 6),
                transposed: random.bool(),
            },
            3..6 => {
                let (decoding, key_heads) = (random.u8(..3) == 0, 1 << random.usize(..5));
                let tokens = size(random, 32, if decoding { 32_768 } else { 4096 }, 1, 1);
                Work::Attention {
                    batch: size(random, 1, (if decoding { 1 << 17 } else { 1 << 14 }) / tokens, 1, 1)
                        .min(256),
                    heads: key_heads * [1, 1, 2, 3, 4][random.usize(..5)],
                    key_heads,
                    tokens,
                    width: size(random, 16, 256, 32, 3).next_multiple_of(8),
                    causal: decoding || random.bool(),
                    decoding,
                    window: 0,
                    documents: 0,
                    page: 0,
                }
            }
            6 => Work::RmsNorm { rows, width },
            7 => Work::LayerNorm { rows, width },
            8 => Work::Softmax { rows, width },
            _ => Work::Sum { rows, width, dim: random.isize(0..2) },
        }
    }

    /// The size that may vary.
    pub fn live(self) -> usize {
        match self {
            Work::Attention { tokens, .. } => tokens,
            Work::Matmul { rows, .. }
            | Work::RmsNorm { rows, .. }
            | Work::LayerNorm { rows, .. }
            | Work::Softmax { rows, .. }
            | Work::Sum { rows, .. } => rows,
        }
    }

    /// The shapes of the inputs, and then of the result, in which 0 stands for the size that may vary.
    fn shapes(self) -> Vec<Vec<usize>> {
        match self {
            Work::Matmul { batch, columns, depth, transposed, .. } => {
                let weight = if transposed { vec![columns, depth] } else { vec![depth, columns] };
                vec![vec![batch, 0, depth], weight, vec![batch, 0, columns]]
            }
            Work::Attention { batch, heads, key_heads, tokens, width, decoding, page, .. } => {
                let queries = vec![batch, heads, decoding.into(), width];
                let keys = match page {
                    0 => vec![batch, key_heads, 0, width],
                    _ => vec![batch * tokens.div_ceil(page), page, key_heads, width],
                };
                vec![queries.clone(), keys.clone(), keys, queries]
            }
            Work::RmsNorm { width, .. } => vec![vec![0, width], vec![width], vec![0, width]],
            Work::LayerNorm { width, .. } => vec![vec![0, width], vec![width], vec![width], vec![0, width]],
            Work::Softmax { width, .. } => vec![vec![0, width]; 2],
            Work::Sum { width, dim, .. } => vec![vec![0, width], vec![if dim == 0 { width } else { 0 }]],
        }
    }

    fn apply(self, x: &[Tensor]) -> Tensor {
        match self {
            Work::Matmul { transposed, .. } => {
                x[0].matmul(if transposed { x[1].transpose(0, 1) } else { x[1] })
            }
            Work::Attention { batch, key_heads, tokens, width, causal, window, documents, page, .. } => {
                let mut options =
                    if causal { AttentionOptions::new().causal() } else { AttentionOptions::new() };
                if window > 0 {
                    options = options.window(window);
                }
                if documents > 0 {
                    options = options.documents(Tensor::arange(x[1].dim(2)) * documents / tokens);
                }
                let read = |cache: Tensor| {
                    let pages =
                        Tensor::arange(cache.dim(0)).reshape([tokens.div_ceil(page), batch]).transpose(0, 1);
                    let rows = cache.take(0, pages).reshape([
                        batch,
                        tokens.next_multiple_of(page),
                        key_heads,
                        width,
                    ]);
                    rows.narrow(1, 0, tokens).transpose(1, 2)
                };
                let [keys, values] = [x[1], x[2]].map(|cache| if page > 0 { read(cache) } else { cache });
                x[0].attention(keys, values, options)
            }
            Work::RmsNorm { .. } => x[0].rms_norm(x[1], 1e-5),
            Work::LayerNorm { .. } => x[0].layer_norm(x[1], x[2], 1e-5),
            Work::Softmax { .. } => x[0].softmax(-1),
            Work::Sum { dim, .. } => x[0].sum(dim),
        }
    }
}

impl Case {
    pub fn draw(seed: u64) -> Case {
        let random = &mut Rng::with_seed(seed);
        let work = Work::draw(random);
        let backward = random.bool() && !matches!(work, Work::Attention { decoding: true, .. });
        let bound = (random.u8(..3) == 0).then(|| work.live() + random.usize(..=work.live()));
        Case { work, f32: random.u8(..6) == 0, backward, bound }
    }

    fn bound(self) -> usize {
        self.bound.unwrap_or(self.work.live())
    }

    /// The work is repeated on so many inputs that those do not stay in the cache, and that a launch counts little.
    pub fn copies(self) -> usize {
        let count = |shape: &Vec<usize>| {
            shape.iter().map(|&n| if n == 0 { self.work.live() } else { n }).product::<usize>()
        };
        ((100 << 20) / self.work.shapes().iter().map(count).sum::<usize>()).clamp(1, 16)
    }

    pub fn inputs(self) -> Inputs {
        let input = |shape: &Vec<usize>| {
            let shape = Vec::from_iter(shape.iter().map(|&n| if n == 0 { self.bound() } else { n }));
            (Tensor::uniform(shape) - 0.5).cast(if self.f32 { DType::F32 } else { DType::BF16 })
        };
        Vec::from_iter((0..self.copies()).map(|_| self.work.shapes().iter().map(input).collect()))
    }

    /// It takes the inputs, and the live size.
    pub fn step(self, job: &Job) -> Step<(&'static Inputs, Dim), Inputs> {
        let one = move |whole: &Vec<Tensor>, live: Dim| {
            let cut = |(x, shape): (&Tensor, Vec<usize>)| match shape.iter().position(|&n| n == 0) {
                Some(dim) if self.bound.is_some() => x.narrow(dim as isize, 0, live),
                _ => *x,
            };
            let mut x: Vec<_> = whole.iter().zip(self.work.shapes()).map(cut).collect();
            let given = x.split_off(x.len() - 1);
            let out = self.work.apply(&x);
            let gradients =
                self.backward.then(|| out.sum(..).with_gradient([out], move |_| given.clone()).grad(&x));
            [out].into_iter().chain(gradients.into_iter().flatten()).collect()
        };
        let step =
            job.step(move |inputs: &Inputs, live: Dim| inputs.iter().map(|own| one(own, live)).collect());
        step.names(["inputs", "live"])
            .size("live", &Size::new("live", 1..=self.bound()).hint(self.work.live()))
    }
}
