//! Attention whose sequence is split, against the same on whole sequences.

use shardstep::{AttentionOptions, DType, Device, Job, Size, Step, Tensor, ndarray::Array1};

use super::{plans::collectives, values};
use crate::support::{Outcome, assert_fails, on};

type Attend = Step<(&'static Vec<Tensor>, Tensor), (Tensor, Vec<Tensor>)>;

/// Two rows of four heads, of which each two share their keys.
fn operands(queries: usize, keys: usize) -> Vec<Tensor> {
    vec![Tensor::randn([2, 4, queries, 16]), Tensor::randn([2, 2, keys, 16]), Tensor::randn([2, 2, keys, 32])]
}

fn attend(job: &Job, causal: bool, dtype: DType) -> Attend {
    job.step(move |operands: &Vec<Tensor>, first: Tensor| {
        let [q, k, v] = [0, 1, 2].map(|at| operands[at].keep_sharded(2, "cp").cast(dtype));
        let options = AttentionOptions::new().first_key(first);
        let out = q.attention(k, v, if causal { options.causal() } else { options }).cast(DType::F32);
        (out, out.sin().sum(..).grad(operands))
    })
}

fn compare(steps: &mut [Attend; 2], job: &Job, (queries, keys): (usize, usize), tolerance: f32) -> Outcome {
    let operands = job.create(|| operands(queries, keys)).init(7)?;
    let first = Array1::from(vec![0, keys as i64 / 2]);
    let mut all = Vec::new();
    for step in steps {
        let (out, gradients) = step.run(&operands, &first)?;
        all.push(Vec::from_iter([out].iter().chain(&gradients).flat_map(values)));
    }
    let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= tolerance * b.abs().max(1.0);
    assert!(all[0].len() == all[1].len() && all[0].iter().zip(&all[1]).all(is_near), "{queries} on {keys}");
    Ok(())
}

on_each_device!(any_lengths_and_masks_agree, long_half_floats_agree, lengths_may_vary);

fn any_lengths_and_masks_agree(device: Device) {
    for (mesh, lengths, causal) in [
        ("cp=2", (8, 8), true),
        ("cp=3", (7, 7), false),
        ("cp=4", (3, 10), true),
        ("cp=3,tp=2", (5, 2), true),
    ] {
        on(device, mesh, |job| {
            let mut steps =
                [attend(job, causal, DType::F32).context_parallel("cp"), attend(job, causal, DType::F32)];
            compare(&mut steps, job, lengths, 2e-5)
        });
    }
}

/// On a GPU, these run on the tensor cores.
fn long_half_floats_agree(device: Device) {
    on(device, "cp=3", |job| {
        let mut steps =
            [attend(job, true, DType::BF16).context_parallel("cp"), attend(job, true, DType::BF16)];
        compare(&mut steps, job, (401, 401), 0.06)
    });
}

fn lengths_may_vary(device: Device) {
    on(device, "cp=2", |job| {
        let varying = || attend(job, true, DType::F32).vary("0.*", 2, &Size::new("tokens", 0..=12));
        let mut steps = [varying().context_parallel("cp"), varying()];
        [12, 5, 1, 0].into_iter().try_for_each(|tokens| compare(&mut steps, job, (tokens, tokens), 2e-5))
    });
}

#[test]
fn only_a_step_that_asks_gets_the_ring_and_no_plan_crosses_over() {
    on(Device::Cpu, "cp=2", |job| {
        let (operands, first) = (job.create(|| operands(8, 8)).init(7)?, Array1::<i64>::zeros(2));
        let step = |asks: bool| {
            let step = attend(job, true, DType::F32);
            if asks { step.context_parallel("cp") } else { step }
        };
        for asks in [true, false, true] {
            let plan = step(asks).plan(&operands, &first)?;
            assert_eq!(collectives(&plan).iter().any(|one| one["kind"] == "ring"), asks);
            step(asks).follow(&plan).run(&operands, &first)?;
            assert_fails(
                step(!asks).follow(&plan).run(&operands, &first),
                &["the plan to follow is for another"],
            );
        }
        let (mut late, compiles) = (step(false), job.usage().compiles);
        late.run(&operands, &first)?;
        late.context_parallel("cp").run(&operands, &first)?;
        assert_eq!(job.usage().compiles, compiles + 2);
        assert_fails(step(false).context_parallel("seq").plan(&operands, &first), &["has no axis `seq`"]);
        Ok(())
    });
}
