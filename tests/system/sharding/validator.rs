//! Tries every rule under every placement of its operands, on random data.
//!
//! Only bytes are priced and results may stay pending, so each way that a rule allows is the plan for the
//! placements that it takes as they are.

use fastrand::Rng;
use shardstep::{
    Array, AttentionOptions, DType, Device, Job, Keep, Links, Operation, Reduce, Tensor, WindowOptions,
};

use super::{
    spread::{On, indices, random},
    values::Values,
};
use crate::support::{Outcome, job, on};

/// An operand of this shape holds indices below 3.
const INDICES: &[usize] = &[5];
const X: &[usize] = &[3, 5];

type Op = (&'static str, &'static [&'static [usize]], fn(&[Tensor]) -> Tensor);

fn row_products() -> Operation {
    Operation::new("row products", "ij,ij->i", |x, _| (x[0] * x[1]).sum(1))
}

const OPS: &[Op] = &[
    ("neg", &[X], |x| -x[0]),
    ("abs", &[X], |x| x[0].abs()),
    ("exp", &[X], |x| x[0].exp()),
    ("floor", &[X], |x| x[0].floor()),
    ("cast", &[X], |x| x[0].cast(DType::I64)),
    ("add", &[X, X], |x| x[0] + x[1]),
    ("sub", &[X, &[3, 1]], |x| x[0] - x[1]),
    ("add a number", &[X], |x| x[0] + 2.0),
    ("mul", &[X, X], |x| x[0] * x[1]),
    ("div", &[X, X], |x| x[0] / x[1]),
    ("integer div", &[INDICES], |x| x[0] / 2),
    ("maximum", &[X, X], |x| x[0].maximum(x[1])),
    ("minimum", &[X, X], |x| x[0].minimum(x[1])),
    ("lt", &[X, X], |x| x[0].lt(x[1])),
    ("select", &[X, X], |x| Tensor::arange(5).lt(2).select(x[0], x[1])),
    ("transpose", &[X], |x| x[0].transpose(0, 1)),
    ("broadcast", &[&[3, 1]], |x| x[0].broadcast([2, 3, 4])),
    ("flatten", &[X], |x| x[0].reshape([15])),
    ("regroup", &[&[6, 2, 5]], |x| x[0].reshape([4, 3, 5])),
    ("slice", &[&[9, 2]], |x| x[0].slice(0, 1, 9, 3)),
    ("pad", &[X], |x| x[0].pad(1, 3, 1)),
    ("shift", &[X], |x| x[0].shift(1, -2)),
    ("cat", &[X, &[2, 5]], |x| Tensor::cat(x, 0)),
    ("update", &[X, &[3, 2]], |x| x[0].update(1, 2, x[1])),
    ("sum", &[X], |x| x[0].sum(1)),
    ("max", &[X], |x| x[0].max(Keep(0))),
    ("min", &[X], |x| x[0].min(1)),
    ("mean", &[X], |x| x[0].mean(..)),
    ("argmax", &[X], |x| x[0].argmax(1)),
    ("cumsum", &[X], |x| x[0].cumsum(1)),
    ("matmul", &[X, &[5, 2]], |x| x[0].matmul(x[1])),
    ("batched matmul", &[&[3, 1, 5], &[3, 5, 2]], |x| x[0].matmul(x[1])),
    ("take", &[X, INDICES], |x| x[0].take(0, x[1])),
    ("index_add", &[&[3, 2], INDICES, &[5, 2]], |x| x[0].index_add(0, x[1], x[2])),
    ("attention", &[&[3, 2, 4], &[3, 5, 4]], |x| {
        x[0].attention(x[1], x[1], AttentionOptions::new().causal())
    }),
    ("flip", &[X], |x| x[0].flip(1)),
    ("sort", &[X], |x| x[0].sort(1)),
    ("gather", &[X, INDICES], |x| x[0].gather(0, Tensor::stack([x[1], 2 - x[1]], 0))),
    ("scatter_add", &[X, INDICES], |x| x[0].scatter_add(0, x[1].broadcast([3, 5]), x[0])),
    ("conv1d", &[&[2, 3, 7], &[2, 3, 3]], |x| {
        x[0].conv1d(x[1], &WindowOptions::new().stride([2]).padding([1]))
    }),
    ("a user's op", &[X, X], |x| row_products().linear([0]).linear([1]).apply(x)),
];

/// Every placement of a tensor of `dims` dimensions on `axes` axes.
fn placements(dims: usize, axes: usize) -> Vec<Vec<On>> {
    let pending = [Reduce::Sum, Reduce::Max, Reduce::Min].map(On::Pending);
    let choices: Vec<_> =
        [On::Replicate].into_iter().chain((0..dims).map(On::Shard)).chain(pending).collect();
    let mut all = combinations(&vec![choices; axes]);
    all.retain(|along| pending.iter().filter(|kind| along.contains(kind)).count() <= 1);
    all
}

fn combinations<T: Clone>(choices: &[Vec<T>]) -> Vec<Vec<T>> {
    choices.iter().fold(vec![Vec::new()], |all, choices| {
        all.iter()
            .flat_map(|start| choices.iter().map(|next| [&start[..], std::slice::from_ref(next)].concat()))
            .collect()
    })
}

/// Tries up to `most` placements of the operands, and fails at the first wrong result.
fn validate(mesh: &str, &(name, shapes, function): &Op, most: usize) -> shardstep::Result {
    let draw = |shape: &&[usize], rng: &mut Rng| {
        if *shape == INDICES { indices(shape, 3, rng) } else { random(shape, DType::F32, rng) }
    };
    let mut rng = Rng::with_seed(7);
    let operands: Vec<_> = shapes.iter().map(|shape| draw(shape, &mut rng)).collect();
    let run = |job: &Job, along: &[Vec<On>], rng: &mut Rng| {
        let arrays = operands.iter().zip(along).map(|(values, along)| values.spread(job, along, rng));
        let arrays = arrays.collect::<Outcome<Vec<Array>>>()?;
        Values::gather(&job.step(move |x: &Vec<Tensor>| function(x)).keep_pending().run(&arrays)?)
    };
    let want = on(Device::Cpu, "a=1", |job| run(job, &vec![Vec::new(); shapes.len()], &mut Rng::new()));
    job(Device::Cpu, mesh).links(Links::bytes_only()).run(|job| {
        let mut rng = Rng::with_seed(8);
        let mut all = combinations(&Vec::from_iter(
            shapes.iter().map(|shape| placements(shape.len(), job.axes().len())),
        ));
        rng.shuffle(&mut all);
        for along in all.iter().take(most) {
            let checked = run(job, along, &mut rng)?.check(&want, 1e-5);
            checked.map_err(|problem| format!("{name} of {along:?}: {problem}"))?;
        }
        Ok(())
    })
}

#[test]
fn every_rule_is_right_under_every_placement() {
    for op in OPS {
        validate("a=2", op, usize::MAX).and_then(|()| validate("a=4", op, 50)).unwrap();
    }
}

#[test]
fn every_rule_is_right_on_two_axes() {
    OPS.iter().for_each(|op| validate("a=2,b=2", op, 40).unwrap());
}

#[test]
fn wrong_rules_do_not_pass() {
    const WRONG: &[Op] = &[
        ("jointly linear", &[X, X], |x| row_products().linear([0, 1]).apply(x)),
        ("another reduction", &[X, X], |x| row_products().reduce(Reduce::Max).apply(x)),
        ("linear where positive", &[X], |x| {
            Operation::new("abs", "ij->ij", |x, _| x[0].abs()).linear([0]).apply(x)
        }),
        ("not independent", &[X], |x| Operation::new("cumsum", "ij->ij", |x, _| x[0].cumsum(1)).apply(x)),
        ("a mean of means", &[X], |x| Operation::new("mean", "ij->i", |x, _| x[0].mean(1)).apply(x)),
    ];
    for op in WRONG {
        let error = validate("a=2", op, usize::MAX).expect_err(op.0);
        assert!(error.to_string().contains("but want"), "{error}");
    }
}
