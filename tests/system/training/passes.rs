//! Forward and backward as two steps.

use shardstep::{Array, DType, Device, Job, Tensor};

use super::{Mlp, assert_near, split_mlp, values};
use crate::{
    calls::counting,
    support::{Outcome, assert_fails},
};

behaviours!(
    host_code_may_sit_between_the_passes,
    the_backward_pass_sees_the_forward_passs_random_numbers,
    misuse_is_refused
);

fn host_code_may_sit_between_the_passes(job: &Job) -> Outcome {
    let mlp = split_mlp(job, 1)?;
    let mut whole = job.step(|mlp: &Mlp, x: Tensor| mlp.forward(x).sin().sum(..).grad(&(Mlp { ..*mlp }, x)));
    let (mut passes, mut other) =
        (job.passes(Mlp::forward), job.step(|x: Tensor| x.exp().cumsum(0).cumsum(1).max(..)));
    let mut results = Vec::new();
    for (rows, first) in [(4, 0.0), (4, -9.0), (2, 3.0), (4, 1.0)] {
        let x = counting(rows, 5, first) / 20.0;
        let (y, saved) = passes.forward(&mlp, &x)?;
        let of_y = y.gather::<f32>()?.mapv(f32::cos);
        // This overwrites the pool's scratch space.
        other.run(&counting(64, 64, 0.0))?;
        let ((found, of_x), (expected, expected_of_x)) =
            (passes.backward(&saved, &of_y)?, whole.run(&mlp, &x)?);
        for (found, expected) in
            [(&found.up, &expected.up), (&found.down, &expected.down), (&of_x, &expected_of_x)]
        {
            assert_near(&values(found), &values(expected));
        }
        assert_eq!(found.up.placement(), mlp.up.placement());
        results.push((values(&y), y));
    }
    results.iter().for_each(|(then, y)| assert_eq!(*then, values(y)));
    Ok(())
}

fn the_backward_pass_sees_the_forward_passs_random_numbers(job: &Job) -> Outcome {
    let weights = job.create(|| Tensor::ones([6], DType::F32)).shard("*", 0, "tp").init(0)?;
    let mut passes = job.passes(|weights: &Tensor, (): ()| (*weights * Tensor::randn([6])).sum(..));
    let before = job.usage();
    for _ in 0..3 {
        let (sum, saved) = passes.forward(&weights, ())?;
        assert_near(&[values(&passes.backward(&saved, 1.0f32)?.0).iter().sum()], &values(&sum));
    }
    let graphs = if job.device() == Device::Cuda { 2 } else { 0 };
    assert_eq!((job.usage().compiles, job.usage().captures), (before.compiles + 2, before.captures + graphs));
    Ok(())
}

fn misuse_is_refused(job: &Job) -> Outcome {
    let (mlp, x, ones): (Mlp<Array>, _, _) = (split_mlp(job, 1)?, counting(2, 5, 0.0), counting(2, 3, 1.0));
    let [mut passes, mut unused] = [(); 2].map(|()| job.passes(Mlp::forward));
    let (first, second) = (passes.forward(&mlp, &x)?.1, passes.forward(&mlp, &x)?.1);
    assert_fails(passes.backward(&first, &ones), &["forward pass 1 were overwritten by forward pass 2"]);
    assert_fails(unused.backward(&second, &ones), &["another function's forward pass"]);
    assert_fails(
        passes.backward(&second, &x),
        &["the gradients are f32[2, 5], but the forward pass gave f32[2, 3]"],
    );
    let [once, again] = [(); 2].map(|()| values(&passes.backward(&second, &ones).unwrap().0.up));
    assert_eq!(once, again);
    assert_fails(passes.forward(&mlp, &ones), &["`matmul`"]);
    assert_fails(passes.backward(&second, &ones), &["overwritten by forward pass 3"]);
    Ok(())
}
