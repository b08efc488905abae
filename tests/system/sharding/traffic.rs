//! Plans along a split dimension move little more than the ranks lack.

use std::{collections::HashMap, ops::Range};

use fastrand::Rng;
use serde_json::Value;
use shardstep::{
    DType, Device, Dim, Job, Launch, Links, Plan, Size, Tensor,
    ndarray::{Array1, Array2, Axis},
    scan,
};

use crate::support::{Outcome, job, on, report};

const SIDE: usize = 4096;
const ROW: u64 = 8 * SIDE as u64;

fn planned(mesh: &str, plan: impl Fn(&Job) -> Outcome<Plan> + Sync) -> Value {
    report(&Launch::new(mesh).plan(plan).unwrap())
}

fn moved(plan: &Value) -> u64 {
    plan["collectives"].as_array().unwrap().iter().map(|step| step["moved_bytes"].as_u64().unwrap()).sum()
}

fn moved_in_grid(body: fn(Tensor) -> Tensor) -> u64 {
    moved(&planned("y=4", |job| {
        let mut grid = job.create(|| Tensor::zeros([SIDE, SIDE], DType::F64)).shard("*", 0, "y").shapes()?;
        Ok(job.step(move |u: &mut Tensor| *u = body(*u)).plan(&mut grid)?)
    }))
}

#[test]
fn updates_rolls_and_strided_gradients_move_their_edges() {
    assert_eq!(moved_in_grid(|u| u.update(0, 0, Tensor::ones([1, SIDE], DType::F64))), 0);
    assert_eq!(moved_in_grid(|u| u.update(0, 900, u.narrow(0, 900, 2000).tanh())), 0);
    assert_eq!(
        moved_in_grid(|u| u.update(0, 1, 0.5 * (u.narrow(0, 0, SIDE - 2) + u.narrow(0, 2, SIDE - 2)))),
        2 * ROW
    );
    assert_eq!(moved_in_grid(|u| u + u.roll(0, 1)), ROW);
    assert_eq!(moved_in_grid(|u| u.slice(0, 0, SIDE, 2).tanh().sum(..).grad(&u)), 0);
    assert_eq!(moved_in_grid(|u| u.pad(0, 1, 1).slice(0, 0, SIDE, 2).tanh().sum(..).grad(&u)), 2 * ROW);
}

#[test]
fn a_running_sum_takes_a_total_from_each_rank() {
    assert_eq!(moved_in_grid(|u| u.cumsum(0)), 3 * ROW);
    assert_eq!(moved_in_grid(|u| u.cumsum(0).tanh().sum(..).grad(&u)), 6 * ROW);
}

#[test]
fn a_stencil_holds_one_shard_and_its_halos() {
    let plan = planned("z=2,y=2,x=2", |job| {
        let cube = job.create(|| Tensor::zeros([512; 3], DType::F64));
        let mut cube = cube.shard("*", 0, "z").shard("*", 1, "y").shard("*", 2, "x").shapes()?;
        let sweep =
            |u: &mut Tensor| *u = (0..3).fold(*u, |sum, dim| sum + u.shift(dim, 1) + u.shift(dim, -1)) / 7.0;
        Ok(job.step(sweep).plan(&mut cube)?)
    });
    assert!(plan["memory"]["scratch"].as_u64().unwrap() < 136 << 20, "{}", plan["memory"]);
}

#[test]
fn a_large_table_stays_where_it_lies() {
    const IDS: usize = 65536;
    let moved_by = |mesh, axis: &'static str, updates: bool| {
        moved(&planned(mesh, |job| {
            let mut table =
                job.create(|| Tensor::zeros([10_000_000, 64], DType::F32)).shard("*", 0, "mp").shapes()?;
            let ids = job.create(|| Tensor::zeros([IDS], DType::I64)).shard("*", 0, axis).shapes()?;
            let step = job.step(move |table: &mut Tensor, ids: Tensor| {
                let ids = ids.keep_sharded(0, axis);
                let rows = table.take(0, ids);
                if updates {
                    *table = table.index_add(0, ids, -0.1 * rows.tanh().sum(..).grad(&rows));
                }
                rows
            });
            let plan = step.plan(&mut table, &ids)?;
            assert!(report(&plan)["outputs"][0]["splits"][0][0] == axis, "{plan}");
            Ok(plan)
        }))
    };
    let rows = (IDS * 64 * size_of::<f32>()) as u64;
    assert!(moved_by("mp=8", "mp", false) <= rows);
    assert!(moved_by("dp=2,mp=4", "dp", true) <= rows * 3 / 2);
}

/// The gradient of a mean over four micro-batches, which are trips of a scan or are written out.
fn accumulated(weight: &Tensor, x: Tensor, scans: bool) -> Tensor {
    let part = |x: Tensor| {
        let product = x.keep_sharded(0, "dp").cast(DType::BF16).matmul(weight.cast(DType::BF16));
        product.cast(DType::F32).sum(..).grad(weight)
    };
    if scans {
        return scan(weight.zeros_like() + 1, &x, |total, x| (total + part(x), ())).0 - 1;
    }
    (0..4).map(|at| part(x.narrow(0, at, 1).squeeze(0))).reduce(|total, part| total + part).unwrap()
}

fn micro_batches_are_reduced_once(device: Device) {
    on(device, "dp=2,tp=2", |job| {
        let weight = job.create(|| Tensor::randn([512, 512])).shard("*", 1, "tp").init(0)?;
        let x = Array2::from_shape_fn((4 * 6, 512), |(row, column)| ((row + column) % 3) as f32);
        let sums = x.sum_axis(Axis(0)).insert_axis(Axis(1)).broadcast((512, 512)).unwrap().to_owned();
        let x = x.into_shape_with_order((4, 6, 512))?;
        for scans in [false, true] {
            let mut step = job.step(move |weight: &Tensor, x: Tensor| accumulated(weight, x, scans));
            let plan = report(&step.plan(&weight, &x)?);
            let times =
                plan["collectives"].as_array().unwrap().iter().map(|step| step["times"].as_u64().unwrap());
            assert_eq!(times.sum::<u64>(), 1, "{:#}", plan["collectives"]);
            assert_eq!(step.run(&weight, &x)?.gather::<f32>()?, sums.clone().into_dyn());
        }
        Ok(())
    });
}

/// One op of a chain on the rows of a matrix. `Other` rows are those of a second matrix.
#[derive(Clone, Debug)]
enum Link {
    Narrow(usize, usize),
    Pad(usize, usize),
    Roll(usize),
    Double,
    /// Joins these rows of the other matrix, before the chain's or after them.
    Join(usize, usize, bool),
    /// Puts those in the place of the rows from here on.
    Update(usize, usize, usize),
}

/// Where a row of a chain comes from: its matrix and its position there, or among those looked up, and its factor. `None` stands for zeros.
type Row = Option<(usize, usize, f64)>;

#[derive(Clone, Debug)]
struct Chain {
    lens: [usize; 2],
    /// The rows of the first matrix that it begins with, unless it begins with all.
    ids: Option<Vec<i64>>,
    links: Vec<Link>,
    rows: Vec<Row>,
}

impl Chain {
    const WIDTH: usize = 6;

    fn draw(seed: u64) -> Chain {
        let mut rng = Rng::with_seed(seed);
        let lens = [rng.usize(2..200), rng.usize(2..200)];
        let ids = (rng.usize(..5) == 0)
            .then(|| Vec::from_iter((0..rng.usize(1..lens[0])).map(|_| rng.i64(0..lens[0] as i64))));
        let firsts = 0..ids.as_ref().map_or(lens[0], Vec::len);
        let (mut rows, mut links) = (Vec::from_iter(firsts.map(|at| Some((0, at, 1.0)))), Vec::new());
        let other = |start: usize, len: usize| (start..start + len).map(|at| Some((1, at, 1.0)));
        for _ in 0..rng.usize(1..=5) {
            let len = rows.len();
            let mut run = |most: usize, within: usize| {
                let len = rng.usize(1..=most);
                (rng.usize(..=within - len), len)
            };
            let ([own, foreign], put) =
                ([run(len, len), run(lens[1], lens[1])], run(len.min(lens[1]), lens[1]));
            let link = match rng.usize(..6) {
                0 => Link::Narrow(own.0, own.1),
                1 => Link::Pad(rng.usize(..20), rng.usize(..20)),
                2 => Link::Roll(own.0),
                3 => Link::Double,
                4 => Link::Join(foreign.0, foreign.1, rng.bool()),
                _ => Link::Update(put.0, put.1, rng.usize(..=len - put.1)),
            };
            match link {
                Link::Narrow(start, len) => rows = rows[start..start + len].into(),
                Link::Pad(before, after) => rows = [vec![None; before], rows, vec![None; after]].concat(),
                Link::Roll(by) => rows.rotate_right(by),
                Link::Double => rows.iter_mut().flatten().for_each(|row| row.2 *= 2.0),
                Link::Join(start, len, false) => rows.extend(other(start, len)),
                Link::Join(start, len, true) => rows = other(start, len).chain(rows).collect(),
                Link::Update(start, len, at) => drop(rows.splice(at..at + len, other(start, len))),
            }
            links.push(link);
        }
        Chain { lens, ids, links, rows }
    }

    fn trace(&self, first: Tensor, other: Tensor, ids: Tensor) -> Tensor {
        let start = if self.ids.is_some() { first.take(0, ids.keep_sharded(0, "a")) } else { first };
        let end = self.links.iter().fold(start, |x, link| match *link {
            Link::Narrow(start, len) => x.narrow(0, start, len),
            Link::Pad(before, after) => x.pad(0, before, after),
            Link::Roll(by) => x.roll(0, by as isize),
            Link::Double => x * 2.0,
            Link::Join(start, len, false) => Tensor::cat([x, other.narrow(0, start, len)], 0),
            Link::Join(start, len, true) => Tensor::cat([other.narrow(0, start, len), x], 0),
            Link::Update(start, len, at) => x.update(0, at, other.narrow(0, start, len)),
        });
        end.shard(0, "a")
    }

    fn value(matrix: usize, row: usize, column: usize) -> f64 {
        (1 + 10_000 * matrix + 10 * row + column) as f64
    }

    /// The most rows of each matrix that one of the `ranks` lacks or must give, added up. Only a run knows where a lookup's
    /// rows lie, so any rank may have to give all of them, and gets their ids.
    fn lacking(&self, ranks: usize) -> usize {
        let lens = [self.ids.as_ref().map_or(self.lens[0], Vec::len), self.lens[1]];
        let (owner, mut counts) =
            (|row: usize, len: usize| row / len.div_ceil(ranks), HashMap::<_, usize>::new());
        for (at, (matrix, row, _)) in self.rows.iter().enumerate().filter_map(|(at, row)| Some((at, (*row)?)))
        {
            let ends = [owner(row, lens[matrix]), owner(at, self.rows.len())];
            for end in ends.into_iter().enumerate().filter(|_| ends[0] != ends[1]) {
                *counts.entry((matrix, end)).or_default() += 1;
            }
        }
        let most = |matrix: usize| {
            counts.iter().filter(|(key, _)| key.0 == matrix).map(|(_, &count)| count).max().unwrap_or(0)
        };
        most(0) + most(1) + self.ids.as_ref().map_or(0, |ids| ids.len().next_multiple_of(ranks))
    }

    fn check(&self, job: &Job) -> Outcome {
        let matrix = |at: usize| {
            Array2::from_shape_fn((self.lens[at], Chain::WIDTH), |(row, column)| {
                Chain::value(at, row, column)
            })
        };
        let placement = Vec::from_iter(
            [(0, "a"), (1, "b")].into_iter().filter(|(_, axis)| job.axis_size(axis).is_some()),
        );
        let (first, other) = (job.array(&matrix(0), &placement[..])?, job.array(&matrix(1), &placement[..])?);
        let (chain, ids) = (self.clone(), Array1::from(self.ids.clone().unwrap_or_default()));
        let mut step =
            job.step(move |first: Tensor, other: Tensor, ids: Tensor| chain.trace(first, other, ids));
        let (plan, before) = (step.plan(&first, &other, &ids)?, job.usage().sent_bytes);
        let found = step.run(&first, &other, &ids)?;
        let (planned, sent) = (moved(&report(&plan)), job.usage().sent_bytes - before);
        let row = Chain::WIDTH / job.axis_size("b").unwrap_or(1) * size_of::<f64>();
        let needed = (self.lacking(job.axis_size("a").unwrap()) * row) as u64;
        assert!(
            sent <= planned && 2 * planned <= 3 * needed,
            "{sent} of {planned} for {needed}: {:?} {:?}\n{plan}",
            self.lens,
            self.links
        );

        let position = |matrix: usize, row: usize| {
            self.ids.as_ref().filter(|_| matrix == 0).map_or(row, |ids| ids[row] as usize)
        };
        let wanted = Array2::from_shape_fn((self.rows.len(), Chain::WIDTH), |(row, column)| {
            self.rows[row].map_or(0.0, |(matrix, row, factor)| {
                factor * Chain::value(matrix, position(matrix, row), column)
            })
        });
        assert_eq!(found.gather::<f64>()?, wanted.into_dyn(), "{self:?}");
        Ok(())
    }
}

fn check_chains(device: Device, mesh: &str, seeds: Range<u64>) {
    let run = |job: &Job| seeds.clone().try_for_each(|seed| Chain::draw(seed).check(job));
    job(device, mesh).links(Links::bytes_only()).run(run).unwrap();
}

#[test]
fn random_chains_send_about_what_the_ranks_lack() {
    check_chains(Device::Cpu, "a=4", 0..300);
    check_chains(Device::Cpu, "a=7", 300..400);
    check_chains(Device::Cpu, "a=3,b=2", 400..500);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_random_chains_send_about_what_the_ranks_lack() {
    check_chains(Device::Cuda, "a=3", 0..12);
}

/// With uneven and empty shards, and one program for all lengths and offsets.
fn sizes_of_chains_may_vary(device: Device) {
    let work = |job: &Job| {
        let chains = |x: Tensor, at: Dim| {
            let inner = x.narrow(0, at, x.dim(0) - at);
            let tails = x.cumsum(0).square().sum(..).grad(&x);
            vec![x.update(0, 0, inner * 3.0), Tensor::cat([inner, x], 0), x.roll(0, 2), x.cumsum(0), tails]
        };
        let step = job.step(chains).names(["x", "at"]).vary("x", 0, &Size::new("rows", 1..=300));
        let mut step = step.size("at", &Size::new("at", 0..=40));
        for (rows, at) in [(300, 40), (41, 1), (2, 2), (1, 0)] {
            let x = Vec::from_iter((0..rows).map(|row| (row % 7) as f64));
            let running = |x: &mut dyn Iterator<Item = f64>| {
                Vec::from_iter(x.scan(0.0, |sum, own| Some(*sum + own).inspect(|&all| *sum = all)))
            };
            let (sums, mut rolled) = (running(&mut x.iter().copied()), x.clone());
            rolled.rotate_right(2 % rows);
            let updated = x[at..].iter().map(|own| own * 3.0).chain(x[rows - at..].iter().copied());
            let tails = running(&mut sums.iter().rev().map(|sum| 2.0 * sum)).into_iter().rev().collect();
            let wanted = [updated.collect(), [&x[at..], &x].concat(), rolled, sums, tails];
            let found = step.run(&job.array(&Array1::from(x), &[(0, "a")])?, at)?;
            for (found, wanted) in found.iter().zip(wanted) {
                assert_eq!(found.gather::<f64>()?, Array1::from(wanted).into_dyn(), "{rows} rows from {at}");
            }
        }
        Ok(())
    };
    job(device, "a=4").links(Links::bytes_only()).run(work).unwrap();
}

on_each_device!(micro_batches_are_reduced_once, sizes_of_chains_may_vary);
