//! Ops of a user's own with several results, gradients and kernels, and the check of their rules.

use shardstep::{
    DType, Device, Keep, Operation, Reduce, Shards, Size, Tensor,
    ndarray::{Array1, Array2, Axis, Ix2},
};

use crate::support::{Outcome, assert_fails, counting, job, on};

on_each_device!(a_kernel_gives_several_results_on_any_shards, a_kernel_passes_its_check_in_half_floats);

const CUDA: &str = "
template <class T>
__device__ void kernel(Shard<const T, 2> x, Shard<T, 2> lower, Shard<float, 1> sums) {
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < x.size[0]; i += gridDim.x * blockDim.x) {
        float sum = 0;
        for (long long j = 0; j < x.size[1]; j++) {
            const float kept = x.start[1] + j <= x.start[0] + i ? x(i, j) : 0;
            lower(i, j) = kept, sum += kept;
        }
        sums(i) = sum;
    }
}";

/// The lower triangle, and the sum of each of its rows.
fn lower(dtype: DType) -> Operation {
    let cpu = |shards: &mut Shards| -> Outcome {
        let (mut x, start) =
            (shards.operand::<f32>(0)?.into_dimensionality::<Ix2>()?, shards.start(0)?.to_vec());
        x.indexed_iter_mut().filter(|((i, j), _)| start[1] + j > start[0] + i).for_each(|(_, x)| *x = 0.0);
        shards.set_result(0, &x)?;
        Ok(shards.set_result(1, &x.sum_axis(Axis(1)))?)
    };
    // SAFETY: its loops stay within the sizes.
    unsafe { Operation::kernel("lower", "ij->ij,i", [dtype, DType::F32], CUDA, cpu) }.linear([0])
}

fn a_kernel_gives_several_results_on_any_shards(device: Device) {
    on(device, "a=3,b=2", |job| {
        let work = |x: Tensor| {
            let op = lower(DType::F32).gradient(|_, _, g| vec![(g[0] + g[1].unsqueeze(1)).tril(0)]);
            let [kept, sums] = op.results([x.shard(0, "a").shard(1, "b")]);
            let only_sums = op.results::<2>([x * 2.0])[1];
            let found = [kept, sums, only_sums, (sums.square().sum(..) + kept.sum(..)).grad(&x)];
            let sums = x.tril(0).sum(1);
            let wanted = [x.tril(0), sums, sums * 2.0, (sums.square().sum(..) + x.tril(0).sum(..)).grad(&x)];
            Tensor::stack(Vec::from_iter(found.into_iter().zip(wanted).map(|(a, b)| a.eq(b).min(..))), 0)
        };
        let mut step = job.step(work).vary("0", 0, &Size::new("rows", 0..=40));
        for rows in [40, 7, 2, 0] {
            assert_eq!(
                step.run(&counting(rows, 9))?.gather::<bool>()?,
                Array1::from_elem(4, true).into_dyn()
            );
        }
        assert_eq!(job.usage().compiles, 1);
        Ok(())
    });
}

fn a_kernel_passes_its_check_in_half_floats(device: Device) {
    on(device, "a=2,b=2", |job| {
        Ok(lower(DType::BF16).check(job, || Tensor::randn([3, 5]).cast(DType::BF16))?)
    });
}

#[test]
fn a_function_with_several_results_has_their_gradient() {
    on(Device::Cpu, "a=2", |job| {
        let both = |x: Tensor| [x.square(), x.sum(0)];
        let op = Operation::new("both", "ij->ij,j", move |x, _| both(x[0]));
        op.check(job, || Tensor::randn([3, 5]))?;
        let mut step = job.step(move |x: Tensor| {
            let gradient = |[squares, sums]: [Tensor; 2]| (squares * sums).sum(..).grad(&x);
            (gradient(op.results([x.shard(0, "a")])), gradient(both(x)))
        });
        let (found, wanted) = step.run(&counting(5, 3))?;
        assert_eq!(found.gather::<f32>()?, wanted.gather::<f32>()?);
        Ok(())
    });
}

#[test]
fn the_check_names_the_case_in_which_a_rule_is_wrong() {
    let of = |equation, function: fn(Tensor) -> Tensor| {
        Operation::new("mine", equation, move |x, _| function(x[0]))
    };
    let wrong = [
        (of("ij->ij", |x| x.cumsum(1)), "result 0 changes when `a` cuts 'j'"),
        (of("ij->ij", |x| x - x.max(Keep(0))).whole("j"), "`a` cuts 'i'"),
        (of("ij->i", |x| x.mean(1)), "cuts 'j'"),
        (of("ij->i", |x| x.sum(1)).reduce(Reduce::Max), "cuts 'j'"),
        (of("ij->ij", Tensor::abs).linear([0]), "its operands [0] are taken in parts"),
    ];
    on(Device::Cpu, "a=2,b=2", |job| {
        for (op, cause) in &wrong {
            assert_fails(op.check(job, || Tensor::randn([3, 5])), &["the rule of mine", cause]);
        }
        of("ij->i", |x| x.max(1)).reduce(Reduce::Max).check(job, || Tensor::randn([3, 5]))?;
        Ok(of("ij->ij", |x| x.cumsum(1)).whole("j").linear([0]).check(job, || Tensor::randn([3, 5]))?)
    });
    assert_fails(
        job(Device::Cpu, "a=1").run(|job| Ok(wrong[0].0.check(job, || Tensor::randn([3, 5]))?)),
        &["several ranks"],
    );
}

/// It is applied to `x`, and has the Rust function `cpu`.
fn broken(x: Tensor, cpu: fn(&mut Shards) -> Outcome) -> Tensor {
    // SAFETY: the source does not compile.
    unsafe {
        Operation::kernel("broken", "ij->ij", [DType::F32], "\n__device__ void kernel(nonsense x) {}", cpu)
    }
    .apply([x])
}

#[test]
fn mistakes_in_kernels_are_explained() {
    type Mistake = (fn(Tensor) -> Tensor, &'static str);
    let mistakes: [Mistake; 7] = [
        (|x| lower(DType::F32).apply([x]), "it has 2 results, not 1"),
        (|x| lower(DType::F32).results::<2>([x])[0].sum(..).grad(&x), "a kernel has no gradient"),
        (
            |x| lower(DType::F32).gradient(|_, _, g| g.into()).results::<2>([x])[0].sum(..).grad(&x),
            "2 gradients for 1",
        ),
        (|x| broken(x, |_| Ok(())), "it has not set result 0"),
        (|x| broken(x, |_| Err("my own error".into())), "my own error"),
        (|x| broken(x, |shards| Ok(shards.operand::<i64>(0).map(drop)?)), "f32 does not convert to i64"),
        (|x| broken(x, |shards| Ok(shards.set_result(0, &Array2::<f32>::ones((1, 1)))?)), "not [1, 1]"),
    ];
    for (mistake, cause) in mistakes {
        let result =
            job(Device::Cpu, "a=2").run(|job| Ok(job.step(mistake).run(&counting(3, 4)).map(drop)?));
        assert_fails(result, &[cause, file!()]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_source_that_does_not_compile_is_an_error_with_its_line() {
    let work = |x: Tensor| broken(x, |_| Ok(()));
    let result = job(Device::Cuda, "a=1").run(|job| Ok(job.step(work).run(&counting(3, 4)).map(drop)?));
    assert_fails(result, &["broken(2)", "nonsense"]);
}
