//! Shapes large enough for tiles, splits and partial results, against the same work in `f64` on the CPU.

use std::{env, process::Command, thread};

use shardstep::{
    AttentionOptions, DType, Device, Dim, Job, Keep, Size, Tensor, WindowOptions, ndarray::ArrayD,
};

use crate::support::{Outcome, on, output_of};

const BOUND: usize = 3000;
/// Falling as well as rising, so that what one call leaves behind is the padding of the next.
const LIVE: [usize; 4] = [BOUND, 1, 777, 200];

/// Each with its tolerance.
const TYPES: [(DType, f64); 2] = [(DType::F32, 2e-5), (DType::BF16, 2e-2)];

/// A name, the shapes of the inputs, and a function of them and of a live size up to `BOUND`.
type Case = (&'static str, &'static [&'static [usize]], fn(&[Tensor], Dim) -> Tensor);

fn by_rows(x: Tensor, weight: Tensor) -> Tensor {
    Tensor::einsum("bk,nk->bn", x, weight)
}

fn attend(x: &[Tensor], live: Dim) -> Tensor {
    let [keys, values] = [x[1], x[2]].map(|all| all.narrow(-2, 0, live));
    (x[0] * 8.0).attention(keys, values, AttentionOptions::new().causal())
}

const PRODUCTS: &[Case] = &[
    ("many tiles", &[&[1, 1024], &[BOUND * 4, 1024]], |x, _| by_rows(x[0], x[1])),
    ("live rows", &[&[3, 2048], &[BOUND, 2048]], |x, n| by_rows(x[0], x[1].narrow(0, 0, n))),
    ("live depth", &[&[2, BOUND], &[70, BOUND]], |x, n| by_rows(x[0].narrow(1, 0, n), x[1].narrow(1, 0, n))),
    ("odd sizes", &[&[1, 1001], &[333, 1001]], |x, _| by_rows(x[0], x[1])),
    ("a long vector", &[&[1, 40_000], &[33, 40_000]], |x, _| by_rows(x[0], x[1])),
    ("columns", &[&[2, 96], &[96, 48_000]], |x, _| x[0].matmul(x[1])),
    ("long columns", &[&[4, 4100], &[4100, 520]], |x, _| x[0].matmul(x[1])),
    ("odd columns", &[&[1, 300], &[300, 1001]], |x, _| x[0].matmul(x[1])),
    ("live columns", &[&[1, BOUND], &[BOUND, BOUND]], |x, n| {
        x[0].narrow(1, 0, n).matmul(x[1].narrow(0, 0, n).narrow(1, 0, n))
    }),
    ("a batch", &[&[5, 1, 700], &[5, 700, 264]], |x, _| x[0].matmul(x[1])),
    ("a gated layer", &[&[2, 768], &[768], &[768, 2048], &[768, 2048], &[2048, 768]], |x, _| {
        let normed = x[0].layer_norm(x[1], x[1], 1e-5);
        x[0] + (normed.matmul(x[2]).gelu() * normed.matmul(x[3])).matmul(x[4])
    }),
    ("rows by themselves", &[&[3, 520]], |x, _| by_rows(x[0], x[0])),
    ("the library", &[&[BOUND, 72], &[72, 136]], |x, n| x[0].narrow(0, 0, n).matmul(x[1])),
    ("a bias and a residual", &[&[2, BOUND, 72], &[72, 72], &[2, 72]], |x, n| {
        let (rows, bias) = (x[0].narrow(1, 0, n), x[2].narrow(0, 1, 1));
        let first = rows + (rows.matmul(x[1]) + bias);
        first.matmul(x[1].transpose(0, 1)) + rows.matmul(x[1]) + bias
    }),
    ("a bias down columns", &[&[40, 72], &[72, 136], &[136], &[40, 1]], |x, _| {
        (Tensor::einsum("mk,kn->nm", x[0], x[1]) + x[2].unsqueeze(1) + x[3].squeeze(1)).transpose(0, 1)
    }),
];

/// The gradient of a weight, for which the batch and the live length are summed.
fn of_weight(x: &[Tensor], live: Dim) -> Tensor {
    let [a, b] = [x[0], x[1]].map(|all| all.narrow(1, 0, live / 6 + 1));
    Tensor::einsum("btm,btn->mn", a, b)
}

const TILES: &[Case] = &[
    ("five rows", &[&[5, 1032], &[520, 1032]], |x, _| by_rows(x[0], x[1])),
    ("a skinny layer", &[&[37, 264], &[264], &[328, 264], &[328, 264], &[264, 328]], |x, _| {
        let normed = x[0].rms_norm(x[1], 1e-5);
        x[0] + by_rows(by_rows(normed, x[2]).silu() * by_rows(normed, x[3]), x[4])
    }),
    ("skinny columns", &[&[100, 200], &[200, 328], &[328]], |x, _| (x[0].matmul(x[1]) + x[2]).gelu()),
    ("skinny and odd", &[&[9, 136], &[333, 136]], |x, _| by_rows(x[0], x[1]).cast(DType::F32) * 2.0),
    ("skinny and turned", &[&[700, 72], &[72, 24]], |x, _| x[0].matmul(x[1])),
    ("skinny live rows", &[&[128, 256], &[80, 256]], |x, n| by_rows(x[0].narrow(0, 0, n / 24 + 1), x[1])),
    ("rotated heads", &[&[12, 128], &[3, 64, 128], &[2, 64, 128], &[12, 1, 32]], |x, _| {
        let rotated = |weight: Tensor| {
            let heads = Tensor::einsum("tw,hdw->thd", x[0], weight);
            let [a, b] = [0, 32].map(|start| heads.narrow(2, start, 32));
            Tensor::cat([a * x[3] - b, b * x[3] + a], 2)
        };
        Tensor::cat([rotated(x[1]), rotated(x[2])], 1)
    }),
    ("live rows of a batch", &[&[5, 504, 136], &[328, 136], &[328], &[5, 504, 328]], |x, n| {
        let [rows, residual] = [x[0], x[3]].map(|all| all.narrow(1, 0, n / 6 + 1));
        residual + (rows.matmul(x[1].transpose(0, 1)) + x[2])
    }),
    ("a live layer and back", &[&[3, 504, 136], &[200, 136], &[200]], |x, n| {
        let inputs = vec![x[0].narrow(1, 0, n / 6 + 1), x[1]];
        let out = (inputs[0].matmul(x[1].transpose(0, 1)) + x[2]).tanh();
        let of = out.square().sum(..).grad(&inputs);
        Tensor::cat([of[0].sum(0) * 0.5, x[1] - of[1] / (n / 6 + 1)], 0)
    }),
    ("few live rows of a batch", &[&[3, 24, 520], &[520, 72]], |x, n| {
        x[0].narrow(1, 0, n / 150 + 1).matmul(x[1]).relu()
    }),
    ("a live sum", &[&[3, 504, 136], &[3, 504, 328]], of_weight),
    ("a live sum of odd rows", &[&[2, 504, 131], &[2, 504, 77]], of_weight),
    ("a live sum along rows", &[&[140, BOUND], &[200, BOUND]], |x, n| {
        by_rows(x[0].narrow(1, 0, n), x[1].narrow(1, 0, n)) / n
    }),
    ("all sides live", &[&[2, 304, 304], &[2, 304, 304]], |x, n| {
        let [a, b] = [x[0], x[1]].map(|all| all.narrow(1, 0, n / 10 + 1).narrow(2, 0, n / 10 + 1));
        a.matmul(b)
    }),
    ("the library at the bound", &[&[2, BOUND, 520], &[520, 400]], |x, n| {
        let rows = x[0].narrow(1, 0, n);
        rows.transpose(1, 2).matmul(rows.matmul(x[1])).sum(0) / n
    }),
    ("infinities", &[&[128, BOUND], &[64, BOUND]], |x, n| {
        let rows = x[0].narrow(1, 0, n).abs() + 1;
        let weights = Tensor::arange(n).eq(0).select(f64::INFINITY, x[1].narrow(1, 0, n));
        by_rows(rows, weights).eq(f64::INFINITY).cast(x[0].dtype())
    }),
    ("heads that lie between tokens", &[&[3, 72, 5, 40], &[3, 201, 5, 40], &[72, 201]], |x, _| {
        (Tensor::einsum("bihk,bjhk->bhij", x[0], x[1]) * x[2]).tanh()
    }),
    ("a shallow batch and back", &[&[150, 100, 48], &[150, 48, 56], &[150, 100, 1]], |x, n| {
        let inputs = vec![x[0].narrow(0, 0, n / 21 + 1), x[1].narrow(0, 0, n / 21 + 1)];
        let out = (inputs[0] * x[2].narrow(0, 0, n / 21 + 1)).matmul(inputs[1]).sin();
        let of = out.square().sum(..).grad(&inputs);
        Tensor::cat([of[0], of[1].transpose(1, 2)], 1)
    }),
    ("a shallow batch of live sums", &[&[9, 250, 64], &[9, 250, 328], &[9, 64, 328]], |x, n| {
        let [a, b] = [x[0], x[1]].map(|all| all.narrow(1, 0, n / 13 + 1));
        x[2] - a.transpose(1, 2).matmul(b)
    }),
    ("an odd result", &[&[300, 72], &[135, 72]], |x, _| by_rows(x[0], x[1])),
];

/// The gradient of the rows `[tokens, heads, width]`, and below it that of the gain.
fn norm_and_back(x: &[Tensor], live: Dim) -> Tensor {
    let inputs = vec![x[0].narrow(0, 0, live.min(x[0].dim(0))), x[1]];
    // Running sums keep other work out of the gradient's nests.
    let out = inputs[0].rms_norm(x[1], 1e-5);
    let of = (out * (out + inputs[0]).cumsum(1).stop_gradient()).sum(..).grad(&inputs);
    let rows = of[0].cumsum(1).reshape([of[0].dim(0) * of[0].dim(1), of[0].dim(2)]);
    Tensor::cat([rows, (of[1] / live).unsqueeze(0)], 0)
}

const REDUCTIONS: &[Case] = &[
    ("softmax", &[&[BOUND, 300]], |x, n| (x[0].narrow(0, 0, n) * 4.0).softmax(-1)),
    ("long rows", &[&[3, 100_001]], |x, _| x[0].square().mean(-1)),
    ("a long softmax", &[&[2, 50_000]], |x, _| (x[0] * 4.0).softmax(-1)),
    ("huge rows", &[&[70, 40_008]], |x, _| (x[0] * 4.0).softmax(-1)),
    ("everything", &[&[BOUND, 129]], |x, n| x[0].narrow(0, 0, n).abs().mean(..)),
    ("down columns", &[&[BOUND, 136]], |x, n| x[0] - x[0].narrow(0, 0, n).max(Keep(0))),
    ("sums of columns", &[&[BOUND, 3, 64], &[BOUND, 3, 64]], |x, n| {
        let [a, b] = [x[0], x[1]].map(|all| all.narrow(0, 0, n));
        a.abs().sum(0) + (a * b).max(0)
    }),
    ("odd columns", &[&[4, BOUND, 37]], |x, n| x[0].narrow(1, 0, n).square().mean(1)),
    ("live columns", &[&[300, BOUND]], |x, n| x[0].narrow(1, 0, n).abs().mean(0)),
    ("live rows in packs", &[&[9, BOUND]], |x, n| (x[0].narrow(1, 0, n) * 4.0).softmax(-1)),
    ("a norm and back", &[&[BOUND, 768], &[768], &[768]], |x, n| {
        let inputs = vec![x[0].narrow(0, 0, n), x[1], x[2]];
        let out = inputs[0].layer_norm(x[1], x[2], 1e-5);
        let of = (out * 0.5).sin().sum(..).grad(&inputs);
        Tensor::cat([out, of[0], (of[1] / n).unsqueeze(0), (of[2] / n).unsqueeze(0)], 0)
    }),
    ("norms of heads and back", &[&[BOUND, 3, 72], &[72]], norm_and_back),
    ("a wide norm and back", &[&[2100, 1, 1032], &[1032]], norm_and_back),
    ("a loss over padded rows", &[&[200, 40], &[1031, 40]], |x, _| {
        let inputs = x.to_vec();
        let of = by_rows(x[0], x[1]).cross_entropy(Tensor::arange(200) * 5, Some(15)).sum(..).grad(&inputs);
        Tensor::cat(of, 0)
    }),
    ("a mean loss over rows that are kept", &[&[70, 8], &[20_003, 8]], |x, _| {
        let targets = Tensor::arange(70) * 289;
        let loss = by_rows(x[0], x[1]).cross_entropy(targets, Some(289)).sum(..) / targets.ne(289).sum(..);
        loss.grad(&x[0]) * 70.0 + (loss - 9.9)
    }),
    ("rows that are looked up", &[&[700, 512], &[90, 8, 1]], |x, _| {
        (x[0].take(0, ((Tensor::arange(720) * 37) & 511).reshape([90, 8])) * x[1]).sum(1)
    }),
    ("a scatter", &[&[700, 70], &[BOUND, 70]], |x, n| {
        let at = Tensor::arange(n);
        x[0].index_add(0, (at * at) & 511, x[1].narrow(0, 0, n))
    }),
    ("a scatter of one row", &[&[9, 70], &[1, 70]], |x, _| x[0].index_add(0, Tensor::arange(1) + 5, x[1])),
    ("positions against far numbers", &[&[3, BOUND]], |x, _| {
        let (at, far) = (Tensor::arange(BOUND), ((Tensor::arange(3) - 1) * (1i64 << 32) + 40).unsqueeze(1));
        at.lt(far).select(x[0], 2.0) + at.eq(far).select(3.0, x[0])
    }),
    ("a running sum", &[&[300, BOUND]], |x, n| x[0].narrow(1, 0, n).cumsum(1)),
];

const ATTENTION: &[Case] = &[
    ("one query", &[&[8, 1, 64], &[2, BOUND, 64], &[2, BOUND, 64]], attend),
    ("odd heads", &[&[3, 2, 10], &[3, BOUND, 10], &[3, BOUND, 7]], attend),
    ("wide heads", &[&[1, 1, 384], &[1, BOUND, 384], &[1, BOUND, 384]], attend),
    ("a batch of groups", &[&[5, 12, 1, 128], &[5, 2, BOUND, 128], &[5, 2, BOUND, 128]], attend),
    ("a few queries in groups", &[&[6, 19, 72], &[2, BOUND, 72], &[2, BOUND, 40]], attend),
    ("many queries", &[&[2, 300, 32], &[2, BOUND, 32], &[2, BOUND, 32]], attend),
];

/// The output and all gradients, side by side, for as many queries as keys. The inputs are `[batch, tokens, heads, width]`.
fn attend_and_back(x: &[Tensor], live: Dim, options: AttentionOptions) -> Tensor {
    let inputs = Vec::from_iter(x.iter().map(|all| all.narrow(1, 0, live / 8 + 2)));
    let [q, k, v] = [0, 1, 2].map(|at| inputs[at].transpose(1, 2));
    let out = (q * 8.0).attention(k, v, options).transpose(1, 2);
    let parts = [vec![out], (out * 3.0).sin().sum(..).grad(&inputs)].concat();
    Tensor::cat(
        Vec::from_iter(
            parts.iter().map(|part| part.reshape([part.dim(0), part.dim(1), part.dim(2) * part.dim(3)])),
        ),
        2,
    )
}

const GRADIENTS: &[Case] = &[
    ("causal", &[&[2, 400, 3, 64], &[2, 400, 3, 64], &[2, 400, 3, 64]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal())
    }),
    ("grouped heads", &[&[1, 400, 4, 128], &[1, 400, 2, 128], &[1, 400, 2, 48]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new())
    }),
    ("wide heads", &[&[1, 400, 2, 128], &[1, 400, 1, 128], &[1, 400, 1, 128]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal().first_key(Tensor::arange(1) + 1))
    }),
    ("unequal widths", &[&[1, 400, 2, 64], &[1, 400, 2, 64], &[1, 400, 2, 128]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().scale(-0.125))
    }),
    ("padding on the left", &[&[3, 400, 1, 32], &[3, 400, 1, 32], &[3, 400, 1, 32]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal().first_key(Tensor::arange(3) * 75))
    }),
    ("heads of 72", &[&[1, 400, 2, 72], &[1, 400, 2, 72], &[1, 400, 2, 72]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new())
    }),
    ("heads of 256", &[&[1, 400, 1, 256], &[1, 400, 1, 256], &[1, 400, 1, 256]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal())
    }),
    ("latent heads", &[&[1, 400, 1, 192], &[1, 400, 1, 192], &[1, 400, 1, 128]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal())
    }),
    ("short rows in groups", &[&[700, 49, 2, 16], &[700, 49, 1, 16], &[700, 49, 1, 16]], |x, n| {
        attend_and_back(x, n / 8, AttentionOptions::new().causal())
    }),
    ("odd widths", &[&[1, 400, 2, 10], &[1, 400, 2, 10], &[1, 400, 2, 37]], |x, n| {
        attend_and_back(x, n, AttentionOptions::new().causal())
    }),
];

/// The products of rows in `count` groups, some of them empty, and the rows' gradient. Below, that of the matrices.
fn in_groups(x: &[Tensor], live: Dim, count: usize, matrices: impl Fn(Tensor) -> Tensor) -> Tensor {
    let (inputs, at) = (vec![x[0].narrow(0, 0, live), x[1]], Tensor::arange(live));
    let groups = ((at * at) & 1023).cast(DType::F32) * (count as f64 / 1024.0);
    let out = inputs[0].grouped_matmul(matrices(x[1]), &groups.cast(DType::I64).group_by(count));
    let of = (out * 0.5).sin().sum(..).grad(&inputs);
    let flat = |x: Tensor| x.reshape([x.shape().into_iter().reduce(|a, b| a * b).unwrap()]);
    Tensor::cat([out, of[0], of[1] * 0.25].map(flat), 0)
}

/// The products of rows that are looked up in a table, in `count` groups.
fn looked_up_in_groups(x: &[Tensor], live: Dim, count: usize) -> Tensor {
    let at = Tensor::arange(live);
    let groups = (((at * 5) & 1023) * count / 1024).group_by(count);
    x[0].take(0, (groups.order() * 3) & 63).grouped_matmul(x[1], &groups)
}

/// A few rows, of which some share a group, through two products in turn.
fn few_in_groups(x: &[Tensor], live: Dim) -> Tensor {
    let groups = ((Tensor::arange(live.min(9)) * 16 + 7) & 31).group_by(36);
    let through = |rows: Tensor, matrices: Tensor| rows.grouped_matmul(matrices.transpose(1, 2), &groups);
    through(through(x[0].take(0, groups.order() / 2), x[1]).sin(), x[2])
}

const GROUPS: &[Case] = &[
    ("few rows", &[&[5, 520], &[36, 72, 520], &[36, 70, 72]], few_in_groups),
    ("few long rows", &[&[5, 2312], &[36, 8, 2312], &[36, 2, 8]], few_in_groups),
    ("looked up, large", &[&[64, 136], &[3, 136, 264]], |x, n| looked_up_in_groups(x, n, 3)),
    ("looked up, small", &[&[64, 72], &[200, 72, 24]], |x, n| looked_up_in_groups(x, n, 200)),
    ("looked up, odd", &[&[64, 9], &[3, 9, 7]], |x, n| looked_up_in_groups(x, n, 3)),
    ("large groups", &[&[BOUND, 136], &[5, 136, 328]], |x, n| in_groups(x, n, 5, |all| all)),
    ("large groups, transposed", &[&[BOUND, 200], &[5, 264, 200]], |x, n| {
        in_groups(x, n, 5, |all| all.transpose(1, 2))
    }),
    ("small groups", &[&[BOUND, 72], &[200, 24, 72]], |x, n| in_groups(x, n, 200, |all| all.transpose(1, 2))),
    ("odd widths", &[&[BOUND, 9], &[3, 9, 7]], |x, n| in_groups(x, n, 3, |all| all)),
    ("filtered rows", &[&[BOUND, 72], &[72, 136]], |x, n| {
        let out = x[0].filter(0, (Tensor::arange(BOUND) * 7 / 8).lt(n), None).matmul(x[1]);
        Tensor::cat([out, out.sin().sum(..).grad(&x[1]) / 16], 0)
    }),
];

/// Weights that the matmul computes as it loads them.
fn scaled(x: &[Tensor], weight: usize) -> Tensor {
    (x[weight].cast(DType::F32) * x[x.len() - 1].cast(DType::F32) + 0.125).cast(x[0].dtype())
}

/// Attention on caches of 256 pages, `[page, token, head, width]`. A single one has keys and values side by side.
fn attend_in_pages(x: &[Tensor], live: Dim, options: AttentionOptions) -> Tensor {
    let (batch, count) = (x[0].dim(0), (x[1].dim(1) + BOUND - 1) / x[1].dim(1));
    let pages = ((Tensor::arange(batch * count) * 37) & 255).reshape([batch, count]);
    let tokens = |cache: Tensor| {
        let rows = cache.take(0, pages).reshape([batch, count * cache.dim(1), cache.dim(2), cache.dim(3)]);
        rows.narrow(1, 0, live).transpose(1, 2)
    };
    let [keys, values] = match x {
        [_, keys, values] => [*keys, *values].map(tokens),
        _ => {
            let both = tokens(x[1]);
            [0.into(), x[0].dim(3)].map(|start| both.narrow(3, start, x[0].dim(3)))
        }
    };
    (x[0] * 8.0).attention(keys, values, options.causal())
}

/// Two attentions on a cache `[slot, head, width]`, whose slots they look up one by one in the same list. Those run on within pages
/// of 16, except in the second row's every 97th. The third row starts within a page, and the fourth has its pages in order.
fn attend_in_slots(x: &[Tensor], live: Dim) -> Tensor {
    let (row, at, width) = (Tensor::arange(x[0].dim(0)), Tensor::arange(live), x[0].dim(3));
    let slots = (((at / 16 + row.unsqueeze(1)) * 37) & 255) * 16 + (at & 15);
    let slots = (row.eq(1).unsqueeze(1) & (at / 97 * 97).eq(at)).select(5, slots);
    // What a scan gives is stored.
    let slots = row.eq(3).unsqueeze(1).select(at, slots).unsqueeze(2).cumsum(2).squeeze(2);
    let first = row.eq(2).select(Tensor::full((), 3, DType::I64).minimum(live - 1), 0);
    let attend = |queries: Tensor, starts: [Dim; 2]| {
        let [keys, values] = starts.map(|start| x[1].narrow(2, start, width).take(0, slots).transpose(1, 2));
        (queries * 8.0).attention(keys, values, AttentionOptions::new().causal().first_key(first))
    };
    attend(x[0], [0.into(), width]) + attend(x[0], [width, 0.into()])
}

const SLOTS: &[Case] = &[
    ("scaled weights, one row", &[&[1, 1024], &[520, 1024], &[520, 1]], |x, _| by_rows(x[0], scaled(x, 1))),
    ("scaled columns, two rows", &[&[2, 200], &[200, 328], &[328]], |x, _| x[0].matmul(scaled(x, 1))),
    ("scaled weights, gated", &[&[37, 264], &[328, 264], &[328, 264], &[328, 1]], |x, _| {
        by_rows(x[0], scaled(x, 1)).silu() * by_rows(x[0], x[2])
    }),
    ("scaled columns", &[&[100, 200], &[200, 328], &[328]], |x, _| x[0].matmul(scaled(x, 1))),
    ("a live part of scaled weights", &[&[9, BOUND], &[70, BOUND], &[BOUND]], |x, n| {
        by_rows(x[0].narrow(1, 0, n), scaled(x, 1).narrow(1, 0, n))
    }),
    ("scaled live rows", &[&[24, 72], &[2, BOUND, 72], &[72]], |x, n| {
        scaled(&[x[0], x[1].narrow(1, 0, n), x[2]], 1).matmul(x[0].transpose(0, 1))
    }),
    ("weights that are looked up", &[&[12, 136], &[256, 136]], |x, n| {
        by_rows(x[0], x[1].take(0, (Tensor::arange(n) * 37) & 255))
    }),
    ("a depth that is looked up", &[&[12, BOUND], &[256, 136]], |x, n| {
        x[0].narrow(1, 0, n).matmul(x[1].take(0, (Tensor::arange(n) * 37) & 255))
    }),
    ("filtered rows", &[&[BOUND, 200], &[200, 328]], |x, n| {
        x[0].filter(0, (Tensor::arange(BOUND) * 7 / 8).lt(n), None).matmul(x[1])
    }),
    ("one query in pages", &[&[1, 4, 1, 64], &[256, 16, 2, 64], &[256, 16, 2, 32]], |x, n| {
        attend_in_pages(x, n, AttentionOptions::new())
    }),
    ("a batch in pages", &[&[5, 8, 1, 128], &[256, 16, 2, 256]], |x, n| {
        attend_in_pages(x, n, AttentionOptions::new())
    }),
    ("a prompt in single tokens", &[&[1, 2, 150, 72], &[256, 1, 1, 72], &[256, 1, 1, 72]], |x, n| {
        attend_in_pages(x, n, AttentionOptions::new())
    }),
    ("a batch in slots", &[&[4, 8, 1, 128], &[4096, 2, 256]], attend_in_slots),
    ("one row in slots", &[&[1, 2, 1, 64], &[4096, 1, 128]], attend_in_slots),
    ("narrow heads in slots", &[&[20, 16, 1, 72], &[4096, 8, 144]], attend_in_slots),
    ("a window on odd pages", &[&[1, 1, 2, 24], &[256, 7, 1, 48]], |x, n| {
        attend_in_pages(x, n, AttentionOptions::new().window(100))
    }),
];

/// A few rows see nearly all keys, and the others few or none.
fn attend_unevenly(x: &[Tensor], live: Dim) -> Tensor {
    let row = Tensor::arange(x[0].dim(0));
    attend_in_pages(
        x,
        live,
        AttentionOptions::new().first_key((row & 31).eq(1).select(row, (row * -9 + live).maximum(0))),
    )
}

const UNEVEN: &[Case] = &[
    ("three rows", &[&[3, 8, 1, 128], &[256, 16, 2, 256]], attend_unevenly),
    ("more rows than blocks", &[&[300, 4, 1, 64], &[256, 16, 2, 128]], attend_unevenly),
];

/// The result of each case at each live size, from inputs that are rounded to `stored`.
/// A convolution of channels-last images, and its two gradients.
fn convolve_and_back(images: Tensor, weight: Tensor, options: WindowOptions) -> Tensor {
    let x = images.permute([0, 3, 1, 2]);
    let y = x.conv2d(weight, &options);
    let (of_images, of_weight) = y.square().sum(..).grad(&(images, weight));
    let flat = |part: Tensor| {
        (part / part.abs().max(..)).reshape([part.shape().into_iter().fold(1.into(), |a: Dim, b| a * b)])
    };
    Tensor::cat([y, of_images, of_weight].map(flat), 0)
}

fn padded(stride: usize, padding: usize) -> WindowOptions {
    WindowOptions::new().stride([stride]).padding([padding])
}

/// Most are large enough for the TMA.
const CONVOLUTIONS: &[Case] = &[
    ("3 x 3", &[&[3, 21, 19, 64], &[64, 64, 3, 3]], |x, _| convolve_and_back(x[0], x[1], padded(1, 1))),
    ("strided", &[&[5, 15, 16, 128], &[256, 128, 3, 3]], |x, _| convolve_and_back(x[0], x[1], padded(2, 1))),
    ("1 x 1", &[&[2, 25, 24, 64], &[72, 64, 1, 1]], |x, _| convolve_and_back(x[0], x[1], padded(2, 0))),
    ("uneven", &[&[1, 40, 33, 64], &[24, 64, 2, 3]], |x, _| {
        convolve_and_back(x[0], x[1], WindowOptions::new().stride([1, 3]).padding([3, 0]).dilation([2, 1]))
    }),
    ("a live batch", &[&[13, 9, 9, 64], &[64, 64, 3, 3]], |x, n| {
        convolve_and_back(x[0].narrow(0, 0, n / 250 + 1), x[1], padded(1, 1))
    }),
    ("padded channels", &[&[2, 31, 30, 43], &[72, 43, 3, 2]], |x, _| {
        convolve_and_back(x[0], x[1], padded(1, 1))
    }),
    ("three channels", &[&[2, 30, 30, 3], &[32, 3, 7, 7]], |x, _| {
        convolve_and_back(x[0], x[1], padded(2, 3))
    }),
    ("groups", &[&[2, 9, 11, 48], &[32, 24, 3, 3]], |x, _| convolve_and_back(x[0], x[1], padded(1, 1))),
    ("a sequence", &[&[2, 700, 64], &[40, 64, 5]], |x, _| {
        x[0].transpose(1, 2).conv1d(x[1], &padded(2, 2)).relu()
    }),
];

fn results(job: &Job, cases: &'static [Case], stored: DType, computed: DType) -> Outcome<Vec<ArrayD<f64>>> {
    let input = |shape: &&[usize]| (Tensor::uniform(*shape) - 0.5).cast(stored).cast(computed);
    let inputs =
        || Vec::from_iter(cases.iter().map(|(_, shapes, _)| Vec::from_iter(shapes.iter().map(input))));
    let inputs = job.create(inputs).init(1)?;
    let all = move |inputs: &Vec<Vec<Tensor>>, live: Dim| {
        Vec::from_iter(cases.iter().zip(inputs).map(|((.., function), inputs)| function(inputs, live)))
    };
    let mut step = job.step(all).names(["inputs", "live"]).size("live", &Size::new("live", 1..=BOUND));
    let mut results = Vec::new();
    for live in LIVE {
        for array in step.run(&inputs, live)? {
            results.push(array.gather()?);
        }
    }
    Ok(results)
}

fn check(device: Device, cases: &'static [Case], types: &[(DType, f64)]) {
    let norm = |values: &ArrayD<f64>| values.abs().into_iter().max_by(f64::total_cmp).unwrap();
    for &(dtype, tolerance) in types {
        let found = on(device, "tp=1", |job| results(job, cases, dtype, dtype));
        let exact = on(Device::Cpu, "tp=1", |job| results(job, cases, dtype, DType::F64));
        let labels = LIVE.iter().flat_map(|live| cases.iter().map(move |(name, ..)| (name, live)));
        for ((found, exact), (name, live)) in found.iter().zip(&exact).zip(labels) {
            let error = norm(&(found - exact)) / norm(exact);
            assert!(error <= tolerance, "{name} in {dtype}, at {live}: the relative error is {error}");
        }
    }
}

#[test]
fn large_shapes_on_the_cpu() {
    [PRODUCTS, TILES, REDUCTIONS, ATTENTION, GRADIENTS, GROUPS, SLOTS]
        .into_iter()
        .for_each(|cases| check(Device::Cpu, cases, &TYPES));
}

#[test]
fn convolutions_on_the_cpu() {
    check(Device::Cpu, CONVOLUTIONS, &TYPES[1..2]);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_large_shapes_on_one_rank() {
    [PRODUCTS, TILES, REDUCTIONS, GROUPS].into_iter().for_each(|cases| check(Device::Cuda, cases, &TYPES));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_long_attention_on_one_rank() {
    [ATTENTION, GRADIENTS].into_iter().for_each(|cases| check(Device::Cuda, cases, &TYPES));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_uneven_rows_on_one_rank() {
    check(Device::Cuda, UNEVEN, &TYPES);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_load_slots_on_one_rank() {
    check(Device::Cuda, SLOTS, &TYPES);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_convolutions_on_one_rank() {
    check(Device::Cuda, CONVOLUTIONS, &TYPES);
}

/// Cards before compute capability 9.0, and after it, multiply warp by warp and load without the TMA.
#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_of_other_cards_on_one_rank() {
    if env::var_os("SHARDSTEP_CAPABILITY").is_some() {
        return [TILES, GROUPS, ATTENTION, GRADIENTS, SLOTS, &CONVOLUTIONS[..2]]
            .into_iter()
            .for_each(|cases| check(Device::Cuda, cases, &TYPES[1..]));
    }
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["--ignored", "--exact", thread::current().name().unwrap()]).env("SHARDSTEP_CAPABILITY", "86");
    assert!(output_of(&mut again).contains("1 passed"));
}
