//! Windows that slide over an image, which convolutions and pools are made of.

use shardstep_sharding::Expr;

use crate::{
    error::{Error, Result},
    ir::graph::op::{Op, Slide},
    trace::{build::require, dim::Dim, handle::Tensor},
};

/// No setting may be greater.
const LIMIT: usize = 1 << 20;

/// How the windows of a convolution or a pool slide, as in PyTorch. Each setting takes one number for all dimensions of
/// positions, or one for each: `WindowOptions::new().stride([2]).padding([1, 0])`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct WindowOptions {
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
}

impl WindowOptions {
    /// No padding and no dilation. The stride is 1 in a convolution, and a window's size in a pool.
    pub fn new() -> Self {
        Self::default()
    }

    /// How far each window is from the one before it.
    pub fn stride(self, stride: impl AsRef<[usize]>) -> Self {
        WindowOptions { stride: stride.as_ref().into(), ..self }
    }

    /// How many positions are added at both ends of the input.
    pub fn padding(self, padding: impl AsRef<[usize]>) -> Self {
        WindowOptions { padding: padding.as_ref().into(), ..self }
    }

    /// How far each position of a window is from the one before it.
    pub fn dilation(self, dilation: impl AsRef<[usize]>) -> Self {
        WindowOptions { dilation: dilation.as_ref().into(), ..self }
    }

    /// For windows of these `sizes` over positions of these `lens`.
    pub(super) fn sliding(&self, lens: &[Expr], sizes: &[usize], is_pool: bool) -> Result<Sliding> {
        let mut sliding = Sliding::default();
        for (dim, (len, &taps)) in lens.iter().zip(sizes).enumerate() {
            let setting = |name: &str, given: &[usize], usual: usize, least: usize| {
                let count = given.len();
                ensure!(
                    count <= 1 || count == lens.len(),
                    "the {name} has {count} numbers for {} dimensions",
                    lens.len()
                );
                let value = given.get(dim).or(given.first()).copied().unwrap_or(usual);
                ensure!(
                    (least..=LIMIT).contains(&value),
                    "the {name}, {value}, is not from {least} to {LIMIT}"
                );
                Ok::<_, Error>(value)
            };
            let slide = Slide {
                taps: setting("size of a window", &[], taps, 1)?,
                stride: setting("stride", &self.stride, if is_pool { taps } else { 1 }, 1)?,
                dilation: setting("dilation", &self.dilation, 1, 1)?,
                before: setting("padding", &self.padding, 0, 0)? as i64,
            };
            ensure!(!is_pool || 2 * slide.before as usize <= taps, "the padding is more than half a window");
            let padded = len + 2 * slide.before;
            require("the least size of an image", 1, len)?;
            require("the size of a window", slide.span(), &padded)?;
            sliding.counts.push((padded - slide.span()).div_floor(slide.stride).at_least(0) + 1);
            sliding.slides.push(slide);
        }
        Ok(sliding)
    }
}

/// The windows along each dimension of positions.
#[derive(Clone, Default)]
pub(super) struct Sliding {
    pub slides: Vec<Slide>,
    pub counts: Vec<Expr>,
}

/// How the windows along one dimension add up again. Each of the `stride` phases of the positions gets the sum of a
/// window of those windows, so no zeros have to be put between them.
pub(super) struct Phases {
    /// Over the windows. Its taps take the turns of [`Phases::of_taps`] backwards.
    pub slide: Slide,
    pub count: Expr,
    forward: Slide,
    len: Expr,
}

impl Phases {
    /// For the windows of `forward` over `len` positions.
    pub fn new(forward: Slide, len: &Expr) -> Self {
        let stride = forward.stride as i64;
        let (taps, dilation) = if stride == 1 {
            (forward.taps, forward.dilation)
        } else {
            (forward.span().div_ceil(forward.stride), 1)
        };
        let before = ((taps - 1) * dilation) as i64 - forward.before.div_euclid(stride);
        let count = (len + forward.before.rem_euclid(stride)).div_ceil(forward.stride);
        Phases { slide: Slide { taps, stride: 1, dilation, before }, count, forward, len: len.clone() }
    }

    /// `x` with its taps along `dim` as turns and then phases.
    pub fn of_taps(&self, mut x: Tensor, dim: usize) -> Result<Tensor> {
        let Slide { taps, stride, dilation, .. } = self.forward;
        if stride > 1 {
            let spread = x.with_units(&[dim + 1])?.resized(dim + 1, 0, dilation.into())?;
            x = spread.regroup(x.extents_with(dim, [(taps * dilation).into()])?)?;
            x = x.resized(dim, 0, (self.slide.taps * self.reached()).into())?;
        }
        x.regroup(x.extents_with(dim, [self.slide.taps.into(), self.reached().into()])?)
    }

    /// How many phases have a tap. The later ones lie between two windows.
    fn reached(&self) -> usize {
        self.forward.stride.min(self.forward.span())
    }

    /// The positions, from `x` with the sums along `dim`, and their phases along the later dimension `phases`.
    pub fn interleaved(&self, x: Tensor, dim: usize, phases: usize) -> Result<Tensor> {
        let mut order = Vec::from_iter((0..x.extents()?.len()).filter(|&other| other != phases));
        order.insert(dim + 1, phases);
        let x = x.pick(order)?.resized(dim + 1, 0, self.forward.stride.into())?;
        let mut shape = x.extents()?;
        shape.splice(dim..dim + 2, [&self.count * self.forward.stride]);
        x.regroup(shape)?.resized(
            dim,
            -self.forward.before.rem_euclid(self.forward.stride as i64),
            self.len.clone(),
        )
    }
}

impl Tensor {
    /// [`Op::Windows`].
    pub(super) fn windows(self, Sliding { slides, counts }: &Sliding) -> Result<Tensor> {
        let (mut shape, dims) = (self.extents()?, 1..=slides.len());
        let is_plain = shape[dims.clone()] == *counts
            && slides.iter().all(|slide| (slide.taps, slide.stride, slide.before) == (1, 1, 0));
        shape.splice(dims, counts.iter().cloned());
        shape.splice(shape.len() - 1..shape.len() - 1, slides.iter().map(|slide| slide.taps.into()));
        if is_plain { self.regroup(shape) } else { self.derive(Op::Windows(slides.clone()), shape) }
    }

    /// These windows, added up where they overlap, as an image of `shape`. That is their gradient.
    pub(crate) fn folded(mut self, slides: &[Slide], shape: &[Expr]) -> Result<Tensor> {
        let taps = shape.len() - 1;
        for (dim, &slide) in (1..).zip(slides) {
            let phases = Phases::new(slide, &shape[dim]);
            let (x, Slide { taps: turns, dilation, before, .. }) =
                (phases.of_taps(self, taps)?, phases.slide);
            let term = |turn: usize| {
                let own = x.narrow(taps as isize, turns - 1 - turn, 1).squeeze(taps as isize);
                own.resized(dim, before - (turn * dilation) as i64, phases.count.clone())
            };
            let sum = (1..turns).try_fold(term(0)?, |sum, turn| Ok::<_, Error>(sum + term(turn)?))?;
            self = phases.interleaved(sum, dim, taps)?;
        }
        Ok(self)
    }

    /// `len` positions along `dim`, of which this tensor's start at `before`. The others are zeros.
    fn resized(self, dim: usize, before: i64, len: Expr) -> Result<Tensor> {
        let (own, shape) = (self.locate(dim as isize)?.1, self.extents_with(dim, [len.clone()])?);
        match before {
            0 if own == len => Ok(self),
            ..=0 if (own + before - len).range().0 >= 0 => {
                self.derive(Op::Slice { dim, start: (-before).into(), step: 1 }, shape)
            }
            _ => self.derive(Op::Pad { dim, before: before.into() }, shape),
        }
    }

    /// `[batch, channels, positions..]` as `[batch, positions.., channels]`.
    pub(super) fn channels_last(self) -> Result<Tensor> {
        self.pick([0].into_iter().chain(2..self.extents()?.len()).chain([1]).collect())
    }

    pub(super) fn channels_first(self) -> Result<Tensor> {
        let last = self.extents()?.len() - 1;
        self.pick([0, last].into_iter().chain(1..last).collect())
    }

    /// This tensor with `dim` as that many `groups` and what each has.
    pub(super) fn in_groups(self, dim: usize, groups: usize) -> Result<Tensor> {
        let each = Dim::new(self.locate(dim as isize)?.1)? / groups;
        self.regroup(self.extents_with(dim, [groups.into(), each.expr()?])?)
    }
}
