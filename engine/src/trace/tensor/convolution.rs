//! Convolutions and pools. A convolution is a matmul of an image's windows, and so are both its gradients.

use shardstep_sharding::Expr;

use super::{
    matmul::contraction,
    operand::{common_type, floating},
    reduce::Keep,
    windows::{Phases, Sliding, WindowOptions},
};
use crate::{
    dtype::DType,
    error::{Error, Result},
    trace::{
        build::{composite, show_size},
        handle::Tensor,
    },
};

/// In groups of so few channels, the products are too small for a matmul.
const FEW_CHANNELS: usize = 4;

impl Tensor {
    /// The convolution of these sequences `[batch, channels, length]` with `weight [outputs, channels / groups, size]`.
    /// It is as [`conv2d`](Tensor::conv2d) in all else.
    #[track_caller]
    pub fn conv1d(self, weight: Tensor, options: &WindowOptions) -> Tensor {
        composite("conv1d", &[self, weight], || self.convolve(weight, options, 1))
    }

    /// The convolution of these images `[batch, channels, height, width]` with `weight [outputs, channels / groups, rows,
    /// columns]`, as in PyTorch. The number of groups follows from the two shapes, and the padding is zeros.
    ///
    /// Ranks that split an image exchange only the edges that their windows share.
    #[track_caller]
    pub fn conv2d(self, weight: Tensor, options: &WindowOptions) -> Tensor {
        composite("conv2d", &[self, weight], || self.convolve(weight, options, 2))
    }

    /// The greatest element in each window of this `size` over the floats `[batch, channels, positions..]`. The first of
    /// equal ones gets the gradient, and padding never wins.
    #[track_caller]
    pub fn max_pool(self, size: impl AsRef<[usize]>, options: &WindowOptions) -> Tensor {
        let size = size.as_ref();
        composite("max_pool", &[self], || {
            ensure!(self.element()?.is_float(), "the input must be floats");
            let positions = [&[1.into(); 2], self.shape().get(2..).unwrap_or_default()].concat();
            let windows = self.pooled(size, options)?;
            let is_inside = Tensor::ones(positions, DType::Bool).pooled(size, options)?;
            let windows = is_inside.select(windows, f64::NEG_INFINITY);
            let is_first = windows.positions(size.len() + 1)?.eq(windows.argmax(-2).unsqueeze(-2));
            let top = windows.max(Keep(-2)).derived(windows, move |g| is_first.select(g, 0))?;
            top.squeeze(-2).channels_first()
        })
    }

    /// The mean of each window of this `size` over `[batch, channels, positions..]`, as a float. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool(self, size: impl AsRef<[usize]>, options: &WindowOptions) -> Tensor {
        let size = size.as_ref();
        composite("avg_pool", &[self], || {
            self.cast(floating(self.element()?)).pooled(size, options)?.mean(-2).channels_first()
        })
    }

    /// The windows `[batch, windows.., taps, channels]`.
    fn pooled(self, size: &[usize], options: &WindowOptions) -> Result<Tensor> {
        let shape = self.extents()?;
        let fits = (1..=2).contains(&size.len()) && shape.len() == size.len() + 2;
        ensure!(
            fits,
            "the size {size:?} must have a number for each of one or two dimensions after the channels"
        );
        let sliding = options.sliding(&shape[2..], size, true)?;
        let taps = size.iter().product::<usize>().into();
        self.channels_last()?
            .windows(&sliding)?
            .regroup([&shape[..1], &sliding.counts, &[taps], &shape[1..2]].concat())
    }

    fn convolve(self, weight: Tensor, options: &WindowOptions, dims: usize) -> Result<Tensor> {
        let (shape, filter, dtype) = (self.extents()?, weight.extents()?, common_type(&[self, weight])?);
        ensure!([shape.len(), filter.len()] == [dims + 2; 2], "both operands need {} dimensions", dims + 2);
        let fixed = |size: &Expr| {
            let varies = || {
                Error::new(format!(
                    "the channels and the weight must have fixed sizes, unlike {}",
                    show_size(size)
                ))
            };
            size.known().map(|_| size.bound()).ok_or_else(varies)
        };
        let (channels, filter) = (fixed(&shape[1])?, filter.iter().map(fixed).collect::<Result<Vec<_>>>()?);
        let groups = channels.checked_div(filter[1]).unwrap_or(1);
        ensure!(
            groups > 0 && groups * filter[1] == channels,
            "the {channels} channels are no groups of {}",
            filter[1]
        );
        ensure!(filter[0].is_multiple_of(groups), "the {} outputs are no {groups} equal groups", filter[0]);
        let convolution = Convolution {
            sliding: options.sliding(&shape[2..], &filter[2..], false)?,
            lens: shape[2..].into(),
            groups,
            is_elementwise: groups > 1 && filter[1] <= FEW_CHANNELS,
        };
        let (x, weight) = (self.cast(dtype), weight.cast(dtype));
        let y = convolution.forward(x, weight)?;
        y.marked(&[x, weight], move |g| {
            Ok(vec![convolution.of_input(g, weight)?, convolution.of_weight(g, x)?])
        })
    }
}

/// It works on images `[batch, positions.., groups, channels]` and filters `[groups, outputs, taps.., channels]`.
struct Convolution {
    sliding: Sliding,
    /// The input's positions.
    lens: Vec<Expr>,
    groups: usize,
    is_elementwise: bool,
}

impl Convolution {
    fn forward(&self, x: Tensor, weight: Tensor) -> Result<Tensor> {
        self.public(self.correlate(self.image(x)?, self.filter(weight)?, &self.sliding)?)
    }

    /// Each phase of the input's positions is one further output of a convolution of `g` with the filter turned round.
    fn of_input(&self, g: Tensor, weight: Tensor) -> Result<Tensor> {
        let all = Vec::from_iter(
            self.sliding.slides.iter().zip(&self.lens).map(|(&slide, len)| Phases::new(slide, len)),
        );
        let (dims, mut filter) = (all.len(), self.filter(weight)?);
        for (dim, phases) in all.iter().enumerate().rev() {
            filter = phases.of_taps(filter, dim + 2)?.flip(dim as isize + 2);
        }
        let taps = |first: usize| (first..).step_by(2).take(dims);
        let filter = filter
            .pick([0].into_iter().chain(taps(3)).chain([2 * dims + 2]).chain(taps(2)).chain([1]).collect())?;
        let shape = filter.extents()?;
        let outputs = &shape[1..dims + 2];
        let filter =
            filter.regroup([&shape[..1], &[outputs.iter().product()], &shape[dims + 2..]].concat())?;
        let (slides, counts) = all.iter().map(|phases| (phases.slide, phases.count.clone())).unzip();
        let sums = self.correlate(self.image(g)?, filter, &Sliding { slides, counts })?;
        let sums = sums.regroup(sums.extents_with(dims + 2, outputs.to_vec())?)?;
        self.public((1..).zip(&all).try_fold(sums, |x, (dim, phases)| phases.interleaved(x, dim, dims + 2))?)
    }

    fn of_weight(&self, g: Tensor, x: Tensor) -> Result<Tensor> {
        let [windows, filter, out] = self.labels();
        let sums =
            self.product((self.image(g)?, out), (self.image(x)?.windows(&self.sliding)?, windows), filter)?;
        let shape = sums.extents()?;
        sums.regroup([&[&shape[0] * &shape[1]], &shape[2..]].concat())?.channels_first()
    }

    fn correlate(&self, image: Tensor, filter: Tensor, sliding: &Sliding) -> Result<Tensor> {
        let [windows, of_filter, out] = self.labels();
        self.product((image.windows(sliding)?, windows), (filter, of_filter), out)
    }

    /// Those of the windows, of the filter and of the output.
    fn labels(&self) -> [Vec<usize>; 3] {
        let dims = self.lens.len();
        let (pixels, groups, outputs, taps) = (0..=dims, dims + 1, dims + 2, dims + 3..2 * dims + 4);
        [
            pixels.clone().chain([groups]).chain(taps.clone()).collect(),
            [groups, outputs].into_iter().chain(taps).collect(),
            pixels.chain([groups, outputs]).collect(),
        ]
    }

    /// The labels of each tensor must be rising.
    fn product(&self, a: (Tensor, Vec<usize>), b: (Tensor, Vec<usize>), out: Vec<usize>) -> Result<Tensor> {
        if !self.is_elementwise {
            return contraction(a, b, out);
        }
        let lacking =
            |own: &[usize]| Vec::from_iter((0..2 * self.lens.len() + 4).filter(|label| !own.contains(label)));
        let dtype = a.0.element()?;
        let [a, b] = [a, b].map(|(factor, own)| factor.cast(dtype.widened()).with_units(&lacking(&own)));
        Ok((a? * b?).sum(Vec::from_iter(lacking(&out).into_iter().map(|dim| dim as isize))).cast(dtype))
    }

    fn image(&self, x: Tensor) -> Result<Tensor> {
        x.channels_last()?.in_groups(self.lens.len() + 1, self.groups)
    }

    fn filter(&self, weight: Tensor) -> Result<Tensor> {
        weight.channels_last()?.in_groups(0, self.groups)
    }

    /// The inverse of [`Convolution::image`].
    fn public(&self, image: Tensor) -> Result<Tensor> {
        let mut shape = image.extents()?;
        let channels = shape.drain(self.lens.len() + 1..).product();
        shape.push(channels);
        image.regroup(shape)?.channels_first()
    }
}
