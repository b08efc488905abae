//! Load slots that stand for the windows of an image, as `passes/fuse/windows.rs` writes them.

use shardstep_sharding::Expr;

use super::slot::Slot;
use crate::ir::{
    graph::{op::Slide, scalar::MapOp},
    kernel::{Access, Axis, BufferId, Def, ValueId},
    local::clamped,
};

/// The windows along one dimension of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Side {
    pub len: usize,
    pub windows: usize,
    pub slide: Slide,
}

impl Side {
    /// How far the start of the first window lies past the first position, and that of the last one past the last.
    pub fn corners(self) -> [i64; 2] {
        let Side { len, windows, slide } = self;
        [-slide.before, ((windows - 1) * slide.stride) as i64 - slide.before - (len as i64 - 1)]
    }
}

/// A matrix with a line for each window of dense images `[batch, height, width, channels]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ImageWindows {
    pub images: BufferId,
    pub batch: Expr,
    pub sides: [Side; 2],
    pub channels: usize,
}

/// A load that gives zero unless all its comparisons hold, each of which is of two indices.
struct GuardedLoad<'a> {
    access: &'a Access,
    guards: Vec<(MapOp, [&'a Expr; 2])>,
}

impl<'a> Slot<'a> {
    /// Whether it loads the taps of windows. Those are many times their image, or skip much of it.
    pub fn has_windows(&self) -> bool {
        let slides = |at: &Expr| {
            let steps = self.axes.iter().filter_map(|(axis, _)| at.stride(&axis.var));
            steps.sum::<i64>() > 1
        };
        self.guarded_load().is_some_and(|load| load.guards.iter().any(|(_, [at, _])| slides(at)))
    }

    /// What it is a matrix of, if its lines are `pitch` long and its images have fixed sides.
    pub fn image_windows(&self, pitch: usize) -> Option<ImageWindows> {
        let GuardedLoad { access, guards } = self.guarded_load()?;
        let fixed = |size: &Expr| usize::try_from(size.known()?).ok();
        let (&(channel, _), rest) = self.axes.split_last()?;
        let (outer, inner) = rest.split_at(rest.partition_point(|&(_, stride)| stride >= pitch));
        let ends = Vec::from_iter(guards.iter().filter(|guard| guard.0 == MapOp::Lt).map(|guard| guard.1));
        let mut batch = outer
            .iter()
            .map(|pair| pair.0)
            .filter(|axis| !ends.iter().any(|end| axis.moves(&[end[0].clone()])));
        let (image, batch) =
            batch.next().map_or((0.into(), 1.into()), |axis| (axis.var.into(), axis.extent.clone()));

        // The addresses that such a matrix would have are built up, to compare them with the slot's own.
        let (mut pixel, mut line, mut tap): (Expr, Expr, Expr) = (Expr::clone(&image), image, 0.into());
        let (mut sides, mut starts) = (Vec::new(), Vec::new());
        for &[at, len] in &ends {
            let along =
                |axes: &[(&Axis, usize)]| match axes.iter().find(|(axis, _)| at.stride(&axis.var) != Some(0))
                {
                    Some((axis, _)) => Some((
                        axis.var.into(),
                        fixed(&axis.extent)?,
                        usize::try_from(at.stride(&axis.var)?).ok()?,
                    )),
                    None => Some((Expr::default(), 1, 1)),
                };
            let ((window, windows, stride), (own_tap, taps, dilation)) = (along(outer)?, along(inner)?);
            let before = (&window * stride + &own_tap * dilation - at).known()?;
            sides.push(Side { len: fixed(len)?, windows, slide: Slide { taps, stride, dilation, before } });
            starts.extend((before > 0).then_some(at));
            (pixel, line, tap) =
                (pixel * len + clamped(at, len), line * windows + window, tap * taps + own_tap);
        }
        let channels = fixed(&channel.extent)?;
        let flat = Side { len: 1, windows: 1, slide: Slide { taps: 1, stride: 1, dilation: 1, before: 0 } };
        let sides = match sides[..] {
            [width] => [flat, width],
            [height, width] => [height, width],
            _ => return None,
        };
        let found_starts = guards.iter().filter(|guard| guard.0 == MapOp::Le).map(|guard| guard.1);
        let is_such = access.at == pixel * channels + channel.var
            && self.nest.stores[0].0.at == line * pitch + tap * channels + channel.var
            && pitch == sides[0].slide.taps * sides[1].slide.taps * channels
            && found_starts
                .map(|[zero, at]| (zero.known(), at))
                .eq(starts.into_iter().map(|at| (Some(0), at)));
        is_such.then_some(ImageWindows { images: access.buffer, batch, sides, channels })
    }

    fn guarded_load(&self) -> Option<GuardedLoad<'a>> {
        let def = |id: ValueId| &self.nest.values[id].def;
        let Def::Map(MapOp::Select, operands) = def(self.value) else { return None };
        let (Def::Load(access), Def::Const(fill)) = (def(operands[1]), def(operands[2])) else { return None };
        let (mut open, mut guards) = (vec![operands[0]], Vec::new());
        while let Some(condition) = open.pop() {
            match def(condition) {
                Def::Map(MapOp::And, both) => open.extend(both.iter().rev()),
                &Def::Map(op @ (MapOp::Lt | MapOp::Le), ref both) => {
                    let (Def::Index(a), Def::Index(b)) = (def(both[0]), def(both[1])) else { return None };
                    guards.push((op, [a, b]));
                }
                _ => return None,
            }
        }
        (fill.to_f64().to_bits() == 0).then_some(GuardedLoad { access, guards })
    }
}
