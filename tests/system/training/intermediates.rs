//! Gradients by tensors that a function has computed. The expected values are those of PyTorch's rules.

use shardstep::{
    DType, Device, Tensor,
    ndarray::{arr1, arr2},
};

use crate::support::on;

type Case = (fn(Tensor) -> Tensor, [f32; 3]);

fn a_gradient_counts_only_its_own_tensors_uses(device: Device) {
    let cases: [Case; 9] = [
        (
            |x| {
                let (a, b) = (x * 2.0, x * 2.0);
                (a + 10.0 * b).sum(..).grad(&a)
            },
            [1.0; 3],
        ),
        (
            |x| {
                let (a, b) = (x * 2.0, x * 2.0);
                (a + 10.0 * b).sum(..).grad(&x)
            },
            [22.0; 3],
        ),
        (
            |x| {
                let (a, b) = (x.stop_gradient(), x.stop_gradient());
                (a * b).sum(..).grad(&a)
            },
            [1.0, 2.0, 3.0],
        ),
        (
            |x| {
                let (a, b) = (x.relu(), x.relu());
                (a.relu() + 10.0 * b.relu()).sum(..).grad(&b)
            },
            [10.0; 3],
        ),
        // An op that changes nothing still gives a new tensor.
        (
            |x| {
                let same = x.reshape([3]);
                (same * x).sum(..).grad(&same)
            },
            [1.0, 2.0, 3.0],
        ),
        // The sum has already made this cast for itself.
        (
            |x| {
                let half = x.cast(DType::BF16);
                let (total, wide) = (half.sum(..), half.cast(DType::F32));
                (total + 3.0 * wide.sum(..)).grad(&wide)
            },
            [3.0; 3],
        ),
        (
            |x| {
                let (a, b) = (x.topk(3, 0).0, x.topk(3, 0).0);
                (a + 10.0 * b).sum(..).grad(&a)
            },
            [1.0; 3],
        ),
        // The first gradient is 2a + 20b.
        (
            |x| {
                let (a, b) = (-x, -x);
                (a.square() + 10.0 * b.square()).sum(..).grad(&x).sum(..).grad(&a)
            },
            [-2.0; 3],
        ),
        (
            |table| {
                let ids = Tensor::arange(2) * 2;
                let (wide, deep) = (table.take(0, ids), table.take(0, ids));
                let (of_wide, of_deep) = (wide.sum(..) + deep.square().sum(..)).grad(&(wide, deep));
                table.index_add(0, ids, -0.25 * of_wide).index_add(0, ids, -0.25 * of_deep)
            },
            [0.25, 2.0, 1.25],
        ),
    ];
    on(device, "tp=2", |job| {
        let x = job.array(&arr1(&[1f32, 2.0, 3.0]), &[(0, "tp")])?;
        for (number, (function, expected)) in cases.into_iter().enumerate() {
            let found = job.step(move |x: Tensor| function(x)).run(&x)?.gather::<f32>()?;
            assert_eq!(found, arr1(&expected).into_dyn(), "case {number}");
        }
        Ok(())
    });
}

fn an_ignored_row_has_no_gradient_whatever_it_holds(device: Device) {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    let logits = arr2(&[[-infinity, -infinity], [nan, 1.0], [3.0, 3.0], [infinity, 0.0]]);
    let expected = arr2(&[[0.0, 0.0], [0.0, 0.0], [0.5, -0.5], [0.0, 0.0]]).into_dyn();
    for (mesh, dtype) in [("tp=1", DType::F32), ("tp=1", DType::BF16), ("tp=2", DType::F32)] {
        on(device, mesh, |job| {
            let mut step = job.step(move |x: Tensor, targets: Tensor| {
                x.cast(dtype).cross_entropy(targets, Some(-100)).sum(..).grad(&x)
            });
            let found = step.run(&job.array(&logits, &[(1, "tp")])?, &arr1(&[-100i64, -100, 1, -100]))?;
            assert_eq!(found.gather::<f32>()?, expected);
            Ok(())
        });
    }
}

on_each_device!(
    a_gradient_counts_only_its_own_tensors_uses,
    an_ignored_row_has_no_gradient_whatever_it_holds
);

#[test]
fn masks_that_are_computed_alike_select_equally_many() {
    on(Device::Cpu, "tp=1", |job| {
        let mut step = job.step(|x: Tensor| {
            x.filter(0, (x * 2.0).gt(3), None) + (-x).filter(0, (x * 2.0).gt(3), None).square()
        });
        assert_eq!(step.run(&arr1(&[1f32, 2.0, 3.0]))?.gather::<f32>()?, arr1(&[6.0, 12.0]).into_dyn());
        Ok(())
    });
}
