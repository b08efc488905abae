//! Local tensors with explicit collectives, ops of a user's own, and sub-meshes.

use shardstep::{
    DType, Device, Dim, Job, Operation, Placement, Reduce, Size, Tensor,
    ndarray::{Axis, arr0, arr1},
};

use crate::support::{Outcome, assert_fails, collectives, counting, job, on};

fn check_collectives(job: &Job) -> Outcome {
    let explicit = |x: Tensor| {
        let (rows, shard) = (x.dim(0), x.local(&[(0, "a"), (1, "b")]));
        let ranks = Tensor::ones([1], DType::F32) * Dim::coordinate("a");
        vec![
            shard.sum(0).all_reduce(Reduce::Sum, "a").global([5], &[(0, "b")]),
            shard.all_gather(0, "a").all_gather(1, "b").global(x.shape(), &[]),
            shard.all_gather(1, "b").all_to_all(0, 1, "a").global(x.shape(), &[(1, "a")]),
            shard.max(1).reduce_scatter(Reduce::Max, 0, "b").global([rows], &[(0, "a"), (0, "b")]),
            ranks.all_gather(0, "a").global([3], &[]),
            shard.sum(..).global((), Placement::new().pending(Reduce::Sum, "a").pending(Reduce::Sum, "b")),
        ]
    };
    let mut step = job.step(explicit).vary("0", 0, &Size::new("rows", 1..=8));
    for x in [counting(7, 5), counting(1, 5)] {
        let found = step.run(&x)?.iter().map(|array| array.gather::<f32>()).collect::<Result<Vec<_>, _>>()?;
        let (whole, last) = (x.clone().into_dyn(), x.column(4).to_owned().into_dyn());
        let sums = x.sum_axis(Axis(0)).into_dyn();
        assert_eq!(
            found,
            [sums, whole.clone(), whole, last, arr1(&[0.0, 1.0, 2.0]).into_dyn(), arr0(x.sum()).into_dyn()]
        );
    }
    Ok(())
}

/// Each row's sum up to and including its diagonal.
fn lower_sums() -> Operation {
    Operation::new("lower sums", "ij->i", |x, part| {
        let position = |letter, dim| Tensor::arange(x[0].dim(dim)) + part.start(letter);
        position('j', 1).le(position('i', 0).unsqueeze(1)).select(x[0], 0.0).sum(1)
    })
}

fn check_operation(job: &Job) -> Outcome {
    let x = counting(7, 5);
    let want =
        arr1(&Vec::from_iter((0..7).map(|row| x.row(row).iter().take(row + 1).sum::<f32>()))).into_dyn();
    let mut step = job.step(|x: Tensor| lower_sums().apply([x]));
    for splits in [&[][..], &[(0, "a"), (1, "b")], &[(1, "b"), (1, "a")]] {
        assert_eq!(step.run(&job.array(&x, splits)?)?.gather::<f32>()?, want);
    }
    Ok(())
}

fn check_sub_meshes(job: &Job) -> Outcome {
    let stage = |coordinate, dim| Placement::new().only(coordinate, "a").shard(dim, "b");
    let x = counting(7, 5);
    let mut hand_on = job.step(move |x: &Tensor| x.place(stage(2, 1)));
    let first = job.array(&x, stage(0, 0))?;
    let before = job.usage().sent_bytes;
    let last = hand_on.run(&first)?;
    assert_eq!(job.usage().sent_bytes - before, [4 * 5 * 4, 3 * 5 * 4, 0, 0, 0, 0][job.rank()]);
    assert_eq!(last.placement(), "dim 1 over b, only at 2 of a");
    assert_eq!(last.gather::<f32>()?, x.clone().into_dyn());
    assert_eq!(job.step(|x: &Tensor| x.sum(..)).run(&last)?.item::<f32>()?, x.sum());
    Ok(())
}

fn check_all(job: &Job) -> Outcome {
    [check_collectives, check_operation, check_sub_meshes].into_iter().try_for_each(|check| check(job))
}

#[test]
fn collectives_operations_and_sub_meshes_work_on_threads() {
    on(Device::Cpu, "a=3,b=2", check_all);
}

#[test]
#[cfg(feature = "mpi")]
fn collectives_operations_and_sub_meshes_work_under_mpirun() {
    crate::support::under_mpirun(6, || on(Device::Cpu, "a=3,b=2", check_all));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_collectives_operations_and_sub_meshes() {
    on(Device::Cuda, "a=3,b=2", check_all);
}

#[test]
fn an_extra_rule_serves_only_the_step_that_has_it() {
    on(Device::Cpu, "a=2", |job| {
        let x = job.array(&counting(4, 6), &[(1, "a")])?;
        let step = || job.step(|x: Tensor| lower_sums().whole("j").apply([x])).keep_pending();
        let (mut plain, mut extended) = (step(), step().rule(lower_sums()));
        assert_eq!(extended.run(&x)?.placement(), "pending sum over a");
        assert_eq!(extended.run(&x)?.gather::<f32>()?, plain.run(&x)?.gather::<f32>()?);
        assert!(collectives(&extended.plan(&x)?.to_string()).is_empty());
        assert_eq!(collectives(&plain.plan(&x)?.to_string()).len(), 1);
        assert_fails(job.step(|x: Tensor| x).rule(lower_sums()).run(&x), &["`lower sums`", "no such op"]);
        Ok(())
    });
}

#[test]
fn mistakes_are_explained_with_their_lines() {
    fn identity(equation: &str, x: Tensor) -> Tensor {
        Operation::new("mine", equation, |x, _| x[0]).apply([x])
    }
    type Mistake = (fn(Tensor) -> Tensor, &'static str);
    let mistakes: [Mistake; 12] = [
        (|x| x.local(&[(0, "a")]), "call `global`"),
        (|x| x.local(&[(0, "a")]).shard(1, "a").global([3, 4], &[(0, "a")]), "is placed"),
        (|x| x * Dim::coordinate("a"), "leaves the step"),
        (|x| x.local(&[(0, "a")]).global([3, 4], &[]), "the shards of [3, 4]"),
        (|x| x.local(&[(0, "a")]).all_reduce(Reduce::Sum, "a"), "the shapes differ along `a`"),
        (|x| x.place(&[(0, "a"), (1, "a")]), "already splits dimension 0"),
        (|x| x.place(Placement::new().only(2, "a")), "no coordinate 2"),
        (|x| x.all_gather(0, "b"), "no axis `b`"),
        (|x| identity("i->i", x), "does not fit [3, 4]"),
        (|x| identity("ij->ik", x), "no operand has 'k'"),
        (|x| identity("ij->ji", x), "gives [3, 4], not [4, 3]"),
        (|x| Operation::new("mine", "ij->ij", |x, _| x[0] + Tensor::randn([1])).apply([x]), "random"),
    ];
    for (mistake, cause) in mistakes {
        let result =
            job(Device::Cpu, "a=2").run(|job| Ok(job.step(mistake).run(&counting(3, 4)).map(drop)?));
        assert_fails(result, &[cause, file!()]);
    }
}
