use std::collections::HashMap;

use fastrand::Rng;
use serde::Deserialize;
use shardstep::{Array, AttentionOptions, DType, Device, Job, Keep, ReduceDims, Tensor};

use super::{Along, Case, assert_no_more_bytes, counted, read, run};
use crate::{
    sharding::{
        spread::{indices, random},
        values::Values,
    },
    support::{Outcome, on},
};

#[derive(Clone, Debug, Deserialize)]
struct Call {
    op: String,
    args: Arguments,
    shapes: Vec<Vec<usize>>,
    placements: Vec<Along>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Arguments {
    scalar: Option<f64>,
    dims: Vec<isize>,
    keepdim: bool,
    dim: isize,
    dim0: isize,
    dim1: isize,
    shape: Vec<usize>,
    start: usize,
    end: usize,
    step: usize,
    causal: bool,
}

impl Call {
    fn inputs(&self, rng: &mut Rng) -> Vec<Values> {
        let input = |(at, shape): (usize, &Vec<usize>)| match (&*self.op, at) {
            ("embedding", 1) => indices(shape, self.shapes[0][0], rng),
            _ => random(shape, DType::F32, rng),
        };
        self.shapes.iter().enumerate().map(input).collect()
    }

    fn apply(&self, x: &[Tensor]) -> Tensor {
        let Arguments { dim, ref dims, ref shape, .. } = self.args;
        let dims: ReduceDims = if self.args.keepdim { Keep(&dims[..]).into() } else { dims[..].into() };
        let other = || self.args.scalar.map_or_else(|| x[1], |scalar| Tensor::full((), scalar, DType::F32));
        match &*self.op {
            "mm" | "bmm" => x[0].matmul(x[1]),
            "addmm" => x[0] + x[1].matmul(x[2]),
            "neg" => -x[0],
            "relu" => x[0].relu(),
            "exp" => x[0].exp(),
            "tanh" => x[0].tanh(),
            "gelu" => x[0].gelu(),
            "silu" => x[0].silu(),
            "add" => x[0] + other(),
            "sub" => x[0] - other(),
            "mul" => x[0] * other(),
            "div" => x[0] / other(),
            "sum" => x[0].sum(dims),
            "mean" => x[0].mean(dims),
            "amax" => x[0].max(dims),
            "softmax" => x[0].softmax(dim),
            "log_softmax" => x[0].log_softmax(dim),
            "layer_norm" if self.shapes[1].len() == 1 => x[0].layer_norm(x[1], x[2], 1e-5),
            "layer_norm" => {
                let last = || Keep(Vec::from_iter(-(self.shapes[1].len() as isize)..0));
                let centred = x[0] - x[0].mean(last());
                centred * (centred.square().mean(last()) + 1e-5).rsqrt() * x[1] + x[2]
            }
            "embedding" => x[0].take(0, x[1]),
            "view" | "reshape" => x[0].reshape(shape),
            "transpose" => x[0].transpose(self.args.dim0, self.args.dim1),
            "cat" => Tensor::cat(x, dim),
            "slice" => {
                let end = x[0].dim(dim).min(self.args.end);
                x[0].slice(dim, end.min(self.args.start), end, self.args.step)
            }
            "sdpa" if self.args.causal => x[0].attention(x[1], x[2], AttentionOptions::new().causal()),
            "sdpa" => x[0].attention(x[1], x[2], AttentionOptions::new()),
            other => panic!("the oracle has the op {other}"),
        }
    }

    /// The result, and the bytes that this rank sent for it.
    fn run(&self, job: &Job, inputs: &Vec<Array>) -> Outcome<(Values, u64)> {
        let call = self.clone();
        let mut step = job.step(move |x: &Vec<Tensor>| call.apply(x)).keep_pending();
        let (result, sent) = counted(job, || step.run(inputs))?;
        Ok((Values::gather(&result)?, sent))
    }
}

#[test]
fn oracle_ops_equal_the_unsharded_ones_and_send_no_more_than_dtensor() {
    let cases = read::<Call>("strategies.jsonl");
    let unsharded = on(Device::Cpu, "a=1", |job| {
        let result = |Case { id, given, .. }: &Case<Call>| {
            let inputs = given.inputs(&mut Rng::with_seed(*id));
            let inputs = inputs.iter().map(|input| input.place(job, &Vec::new())).collect::<Outcome<_>>()?;
            Ok((*id, given.run(job, &inputs)?.0))
        };
        cases.iter().map(result).collect::<Outcome<HashMap<_, _>>>()
    });
    let sent = run(Device::Cpu, &cases, |job, Case { id, given, .. }| {
        let mut rng = Rng::with_seed(*id);
        let inputs = given.inputs(&mut rng).into_iter().zip(&given.placements);
        let inputs =
            inputs.map(|(input, along)| input.spread(job, &along.0, &mut rng)).collect::<Outcome<_>>()?;
        let (result, sent) = given.run(job, &inputs)?;
        result.check(&unsharded[id], 1e-4).map(|()| sent)
    });
    assert_no_more_bytes(&cases, &sent);
}
