//! Arrays and steps.

use shardstep::{
    DType, Device, Dim, Job, Size, Step, Tensor, Tree, bf16,
    ndarray::{Array2, arr1, s},
};

use super::{Mlp, counting, matrix, sharded_mlp};
use crate::support::{self, Outcome, assert_fails, on};

pub fn arrays_round_trip(job: &Job) -> Outcome {
    let whole = counting(5, 2);
    for splits in [&[][..], &[(0, "tp")], &[(1, "tp")]] {
        assert_eq!(matrix(&job.array(&whole, splits)?.copy()?), whole);
        assert_eq!(matrix(&job.array(&whole.t(), splits)?), whole.t());
    }
    let ranks = job.axis_size("tp").unwrap();
    let chunk = whole.nrows().div_ceil(ranks);
    let start = job.rank() % ranks * chunk;
    let shard = whole.slice(s![start..whole.nrows().min(start + chunk), ..]);
    let array = job.array_from_shard(&shard, whole.shape(), &[(0, "tp")])?;
    assert_eq!((array.local_shape(), matrix(&array)), (shard.shape(), whole.clone()));
    assert_eq!(matrix(&job.array(&whole.mapv(bf16::from_f32), &[(0, "tp")])?), whole);
    assert_eq!(job.array(&counting(0, 3), &[(1, "tp")])?.gather::<f64>()?.shape(), [0, 3]);
    Ok(())
}

pub fn an_mlp_matches_ndarray(job: &Job) -> Outcome {
    let (mlp, whole) = (sharded_mlp(job, 7)?, job.create(Mlp::new).init(7)?);
    assert_eq!(matrix(&mlp.up), matrix(&whole.up));
    assert_ne!(matrix(&mlp.up), matrix(&sharded_mlp(job, 8)?.up));
    let x = counting(3, 6) / 8.0;
    let expected = x.dot(&matrix(&whole.up)).mapv(|value| value.max(0.0)).dot(&matrix(&whole.down));
    let mut forward: Step<(&'static Mlp, Tensor), Tensor> = job.step(Mlp::forward);
    let from_host = forward.run(&mlp, &x)?;
    let from_shards = forward.view(&mlp, &job.array(&x, &[(0, "tp")])?)?;
    for y in [&from_host, from_shards] {
        assert!((matrix(y) - &expected).iter().all(|error| error.abs() < 1e-4));
    }
    Ok(())
}

pub fn updates_happen_in_place(job: &Job) -> Outcome {
    let start = counting(4, 3);
    let mut pair = (job.array(&start, &[(0, "tp")])?, job.array(&(&start * 2.0), &[(0, "tp")])?);
    let mut swap = job.step(|pair: &mut (Tensor, Tensor), step: Tensor| {
        *pair = (pair.1 + step, pair.0);
        pair.0.sum(..)
    });
    let first = swap.run(&mut pair, 1.0)?;
    let usage = job.usage();
    swap.run(&mut pair, 10.0)?;
    assert_eq!((matrix(&pair.0), matrix(&pair.1)), (&start + 10.0, &start * 2.0 + 1.0));
    assert_eq!(first.item::<f32>()?, start.sum() * 2.0 + 12.0);
    assert_eq!((job.usage().compiles, job.usage().captures), (usage.compiles, usage.captures));
    Ok(())
}

pub fn sizes_vary_without_compiling(job: &Job) -> Outcome {
    let compiles = job.usage().compiles;
    let grow = |x: &mut Tensor, skip: Dim| {
        *x += 1.0;
        (x.sum(..), x.narrow(1, skip, x.dim(1) - skip))
    };
    let mut grow = job.step(grow).names(["x", "skip"]).vary("x", 1, &Size::new("columns", 0..=9));
    grow = grow.size("skip", &Size::new("skip", 0..=2));
    for (columns, skip) in [(4, 1), (9, 0), (1, 1), (0, 0), (5, 2)] {
        let expected = counting(2, columns) + 1.0;
        let mut x = job.array(&counting(2, columns), &[(1, "tp")])?;
        let (sum, rest) = grow.view(&mut x, skip)?;
        assert_eq!(
            (sum.item::<f32>()?, matrix(rest)),
            (expected.sum(), expected.slice(s![.., skip..]).to_owned())
        );
        assert_eq!(matrix(&x), expected);
    }
    assert_eq!(job.usage().compiles, compiles + 1);
    Ok(())
}

#[derive(Tree)]
enum Layer<T = Tensor> {
    Scale(f64),
    Shift { by: T, again: Option<T> },
}

pub fn plain_values_select_variants(job: &Job) -> Outcome {
    let compiles = job.usage().compiles;
    let mut apply = job.step(|layers: Vec<Layer>, x: Tensor| {
        layers.into_iter().fold(x, |x, layer| match layer {
            Layer::Scale(factor) => x * factor,
            Layer::Shift { by, again } => again.into_iter().fold(x + by, |x, by| x + by),
        })
    });
    for (factor, by, again) in [(2.0, 1.0, None), (2.0, 5.0, None), (3.0, 5.0, Some(4.0)), (2.0, 7.0, None)] {
        let y = apply.run(vec![Layer::Scale(factor), Layer::Shift { by, again }], 10.0)?;
        assert_eq!(y.item::<f64>()?, 10.0 * factor + by + again.unwrap_or(0.0));
    }
    assert_eq!(job.usage().compiles, compiles + 2);
    Ok(())
}

/// The loop of a decoder, which reads its results only after it has started the later calls.
pub fn results_feed_later_calls(job: &Job) -> Outcome {
    let mut next = job.step(|x: Tensor, position: Dim| (x + position, Tensor::uniform([1])));
    let mut results = vec![next.run(&arr1(&[0i64]), 0)?];
    let usage = job.usage();
    for position in 1..20 {
        results.push(next.run(&results[position - 1].0, position)?);
    }
    assert_eq!((job.usage().compiles, job.usage().captures), (usage.compiles, usage.captures));
    for (position, pair) in (1..).zip(results.windows(2)) {
        assert_eq!(pair[1].0.item::<i64>()?, position * (position + 1) / 2);
        assert_ne!(pair[0].1.item::<f32>()?, pair[1].1.item::<f32>()?);
    }
    Ok(())
}

#[test]
fn a_plan_needs_only_shapes() {
    const WIDTH: usize = 1 << 18;
    on(Device::Cpu, "tp=2", |job| {
        let new = || Mlp { up: Tensor::randn([WIDTH, WIDTH]), down: Tensor::randn([WIDTH, WIDTH]) };
        let mlp = job.create(new).shard("up", 1, "tp").shard("down", 0, "tp").shapes()?;
        let x = job.create(|| Tensor::zeros([1, WIDTH], DType::F32)).shapes()?;
        let mut forward = job.step(Mlp::forward).names(["mlp", "x"]);
        let plan = forward.plan(&mlp, &x)?.to_string();
        assert!(plan.contains("input mlp.down: f32[262144, 262144], dim 0 over tp"), "{plan}");
        assert!(plan.contains("reduce-scatter over tp"), "{plan}");
        assert!(plan.starts_with("does not fit") && crate::support::collectives(&plan).len() == 1, "{plan}");
        assert!(job.usage().peak_bytes < WIDTH);
        assert_fails(forward.run(&mlp, &x), &["holds no data"]);
        assert_fails(x.gather::<f32>(), &["holds no data"]);
        Ok(())
    });
}

#[test]
fn a_rank_holds_only_its_shards() {
    on(Device::Cpu, "tp=4", |job| {
        let array = job.create(|| Tensor::randn([1024, 256])).shard("*", 0, "tp").init(0)?;
        assert_eq!((array.local_shape(), array.placement().as_str()), (&[256, 256][..], "dim 0 over tp"));
        let shard = 256 * 256 * size_of::<f32>();
        assert!((shard..2 * shard).contains(&job.usage().peak_bytes), "{:?}", job.usage());
        Ok(())
    });
}

#[test]
fn mistakes_in_arrays_are_explained() {
    on(Device::Cpu, "tp=2", |job| {
        let mlp = || job.create(Mlp::new);
        assert_fails(mlp().shard("op", 0, "tp").init(0), &["`op` matches nothing", "`up`, `down`"]);
        assert_fails(mlp().shard("up", 2, "tp").init(0), &["no dimension 2", "`up`", "[6, 10]"]);
        assert_fails(mlp().shard("up", 0, "dp").init(0), &["`dp`", "tp=2"]);
        assert_fails(mlp().shard("*", 0, "tp").shard("up", 1, "tp").init(0), &["already splits dimension 0"]);
        assert_fails(
            job.create(|| Tensor::zeros([1usize << 47], DType::F32)).init(0),
            &["cannot make an array"],
        );
        assert_fails(job.array_from_shard(&counting(3, 2), &[4, 2], &[(0, "tp")]), &["[2, 2], not [3, 2]"]);
        let array = job.array(&counting(2, 2), &[])?;
        assert_fails(array.gather::<i32>(), &["f32 cannot be read as i32"]);
        assert_fails(array.item::<f32>(), &["one element", "[2, 2]"]);
        Ok(())
    });
}

#[test]
fn mistakes_in_calls_are_explained_and_leave_the_step_usable() {
    on(Device::Cpu, "tp=2", |job| {
        let (mlp, x) = (sharded_mlp(job, 0)?, counting(2, 6));
        let forward = || job.step(Mlp::forward).names(["mlp", "x"]);
        assert_fails(
            forward().run(&mlp, &counting(2, 5)),
            &["`matmul` of f32[2, 5] and f32[6, 10]", "api.rs"],
        );
        assert_fails(forward().names(["x"]).run(&mlp, &x), &["2 different names"]);
        assert_fails(forward().vary("y", 0, &Size::new("n", ..4)).run(&mlp, &x), &["`y` matches nothing"]);
        assert_fails(forward().vary("x", 0, &Size::new("n", 1..)).run(&mlp, &x), &["`n` needs an end"]);

        let rows = Size::new("rows", 1..=4);
        let add = |a: Tensor, b: Tensor, row: Dim| (a + b).narrow(0, row, 1).sum(..);
        let mut add = job.step(add).names(["a", "b", "row"]).vary("*", 0, &rows);
        let (none, many) = (Array2::<f32>::zeros((0, 6)), counting(5, 6));
        assert_fails(add.run(&many, &many, 0), &["`rows` is 5 in `a`", "bound of 4"]);
        assert_fails(add.run(&none, &none, 0), &["minimum of 1"]);
        assert_fails(add.run(&x, &counting(3, 6), 0), &["`rows` is 3 in `b`, but 2 in `a`"]);
        assert_fails(add.run(&x, &x, 2), &["exceeds", "row = 2", "steps.rs"]);
        assert_eq!(add.run(&x, &x, 1)?.item::<f32>()?, 2.0 * x.row(1).sum());

        let mut list = vec![job.array(&x, &[])?];
        assert_fails(job.step(|list: &mut Vec<Tensor>| list.clear()).run(&mut list), &["not change its"]);
        let shrink = |list: &mut Vec<Tensor>| list[0] = list[0].sum(0);
        assert_fails(job.step(shrink).run(&mut list), &["must stay f32[2, 6]"]);
        assert_fails(job.step(|| Err::<Tensor, _>("no such layer")).run(), &["no such layer"]);
        Ok(())
    });
}

#[test]
fn a_fault_ends_the_job_even_if_no_result_is_read() {
    let result = support::job(Device::Cpu, "tp=2").run(|job| {
        let table = job.array(&counting(4, 2), &[(0, "tp")])?;
        job.step(|table: &Tensor, row: Tensor| table.take(0, row)).run(&table, &arr1(&[4i64]))?;
        Ok(())
    });
    assert_fails(result, &["out of range", "steps.rs"]);
}
