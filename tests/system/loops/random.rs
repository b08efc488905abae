//! Random programs of nested loops and branches equal the same programs written out, and so do their gradients.

use std::{env, ops::Range};

use fastrand::Rng;
use shardstep::{Device, Job, Links, Placement, Size, Tensor, cond, scan, while_loop};

use super::{difference, noise, unrolled};
use crate::support::{Outcome, job};

const SHAPE: [usize; 2] = [5, 6];
const MOST_TRIPS: usize = 3;
const MESHES: [&str; 5] = ["a=1", "a=2", "a=2,b=2", "a=3", "a=2"];

/// Adds values of `SHAPE` to those that are in reach. A number picks one of those, counted from the latest.
#[derive(Clone, Debug)]
enum Statement {
    /// The kind, and two operands.
    Plain(usize, [usize; 2]),
    Place(usize, isize, String),
    /// The carried values, the stack that is scanned over, and the body. It also adds a stack.
    Scan(Vec<usize>, usize, Block),
    /// The sum of a stack.
    Total(usize),
    Cond(usize, [Block; 2]),
    While(Vec<usize>, Block),
}

#[derive(Clone, Debug)]
struct Block {
    statements: Vec<Statement>,
    results: Vec<usize>,
}

impl Block {
    fn new(random: &mut Rng, depth: usize, results: usize, axes: &[String]) -> Block {
        let picks =
            |random: &mut Rng, count: usize| Vec::from_iter((0..count).map(|_| random.usize(..4).pow(2) % 7));
        let statement = |_| {
            let (count, kind) = (random.usize(1..=3), random.usize(..if depth == 0 { 6 } else { 12 }));
            let own = picks(random, count + 1);
            let mut block = |results| Block::new(random, depth - 1, results, axes);
            match kind {
                0 => Statement::Total(own[0]),
                6..=8 => Statement::Scan(own[1..].to_vec(), own[0], block(count + 1)),
                9 | 10 => Statement::Cond(own[0], [block(count), block(count)]),
                11 => Statement::While(own[1..].to_vec(), block(count)),
                1 => Statement::Place(own[0], random.isize(0..2), axes[random.usize(..axes.len())].clone()),
                _ => Statement::Plain(random.usize(..8), [own[0], own[1]]),
            }
        };
        let statements = (0..=depth + results % 3).map(statement).collect();
        Block { statements, results: picks(random, results) }
    }
}

/// What a statement can read.
#[derive(Clone)]
struct Reach {
    is_written_out: bool,
    weight: Tensor,
    values: Vec<Tensor>,
    stacks: Vec<Tensor>,
}

fn pick(tensors: &[Tensor], number: usize) -> Tensor {
    tensors[tensors.len() - 1 - number % tensors.len()]
}

fn holds(value: Tensor) -> Tensor {
    value.sum(..).gt(-0.321)
}

impl Reach {
    fn all(&self, numbers: &[usize]) -> Vec<Tensor> {
        numbers.iter().map(|&number| pick(&self.values, number)).collect()
    }

    fn run(&self, block: &Block, given: &[Tensor]) -> Vec<Tensor> {
        let mut inner = Reach { values: [&self.values, given].concat(), ..self.clone() };
        block.statements.iter().for_each(|statement| inner.add(statement));
        inner.all(&block.results)
    }

    fn plain(&self, kind: usize, [a, b]: [Tensor; 2]) -> Tensor {
        match kind {
            0 => a.matmul(self.weight).tanh(),
            1 => (a + b) * 0.5,
            2 => (a * b).sin(),
            3 => a.silu(),
            4 => a.softmax(-1) - b.mean(0),
            5 => a.matmul(b.transpose(0, 1)).matmul(a).tanh(),
            6 => a.sin().with_gradient([a], move |gradient| vec![gradient * a.cos() * b.cos()]),
            _ => a.layer_norm(b.sum(0), self.weight.sum(1), 0.1).tanh(),
        }
    }

    fn add(&mut self, statement: &Statement) {
        let value = |&number: &usize| pick(&self.values, number);
        let chosen = |condition: Tensor, [a, b]: [Vec<Tensor>; 2]| {
            Vec::from_iter(a.into_iter().zip(b).map(|(a, b)| condition.select(a, b)))
        };
        let new = match statement {
            Statement::Plain(kind, operands) => vec![self.plain(*kind, operands.each_ref().map(value))],
            Statement::Place(operand, dim, axis) => vec![value(operand).shard(*dim, axis)],
            Statement::Total(stack) => vec![pick(&self.stacks, *stack).sum(0).tanh()],
            Statement::Scan(carried, stack, block) => {
                let body = |carry: Vec<Tensor>, x: Tensor| {
                    let mut next = self.run(block, &[carry, vec![x]].concat());
                    let y = next.remove(0);
                    (next, y)
                };
                let (init, xs) = (self.all(carried), pick(&self.stacks, *stack));
                let (last, ys) =
                    if self.is_written_out { unrolled(init, xs, body) } else { scan(init, &xs, body) };
                self.stacks.push(ys);
                last
            }
            Statement::Cond(condition, [first, second]) => match self.is_written_out {
                true => chosen(holds(value(condition)), [self.run(first, &[]), self.run(second, &[])]),
                false => cond(holds(value(condition)), || self.run(first, &[]), || self.run(second, &[])),
            },
            Statement::While(carried, block) => {
                let trip = |carry: Vec<Tensor>, _| chosen(holds(carry[0]), [self.run(block, &carry), carry]);
                let last = match self.is_written_out {
                    true => (0..MOST_TRIPS).fold(self.all(carried), trip),
                    false => while_loop(
                        MOST_TRIPS,
                        self.all(carried),
                        |all| holds(all[0]),
                        |all| self.run(block, &all),
                    ),
                };
                last.into_iter().map(Tensor::stop_gradient).collect()
            }
        };
        self.values.extend(new);
    }
}

fn check(job: &Job, seed: u64) -> Outcome {
    let (mut random, axes) =
        (Rng::with_seed(seed), Vec::from_iter(job.axes().into_iter().map(|axis| axis.0)));
    let block = Block::new(&mut random, 1 + usize::from(!seed.is_multiple_of(3)), 3, &axes);
    let (orders, varies) = (random.usize(..5).min(2), random.bool());
    let step = |is_written_out: bool| {
        let block = block.clone();
        job.step(move |state: &mut Tensor, weight: Tensor, x: Tensor, xs: Tensor| {
            let reach = Reach { is_written_out, weight, values: vec![*state, x], stacks: vec![xs] };
            let mut results = reach.run(&block, &[]);
            for _ in 0..orders {
                let loss = results.iter().map(|result| result.sin().sum(..)).reduce(|a, b| a + b).unwrap();
                results.extend(loss.grad(&vec![*state, weight, x, xs]));
            }
            *state = results[0];
            results
        })
    };
    let mut place = |shape: &[usize]| {
        let split = |placement: Placement, axis: &String| match random.usize(..=shape.len()) {
            0 => placement,
            dim => placement.shard(dim - 1, axis),
        };
        axes.iter().fold(Placement::new(), split)
    };
    let placements = [place(&SHAPE), place(&[6, 6]), place(&SHAPE), place(&[0, 5, 6])];
    let array =
        |at: usize, shape: &[usize]| job.array(&noise(shape, seed + at as u64), placements[at].clone());
    let (mut rolled, mut states) = (step(false), [array(0, &SHAPE)?, array(0, &SHAPE)?]);
    if varies {
        rolled = rolled.vary("3", 0, &Size::new("trips", 0..=MOST_TRIPS));
    }
    for trips in [[MOST_TRIPS, 1], [2, 0]][seed as usize % 2] {
        let (weight, x, xs) = (array(1, &[6, 6])?, array(2, &SHAPE)?, array(3, &[trips, 5, 6])?);
        let mut found = rolled.run(&mut states[0], &weight, &x, &xs)?;
        let mut expected = step(true).run(&mut states[1], &weight, &x, &xs)?;
        found.push(states[0].copy()?);
        expected.push(states[1].copy()?);
        if let Some(difference) = difference(&found, &expected, 1e-7) {
            return Err(format!("with {trips} trips, {difference}\n{block:?}").into());
        }
    }
    Ok(())
}

fn seeds(count: u64) -> Range<u64> {
    let variable = |name: &str| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = variable("SHARDSTEP_FIRST_SEED").unwrap_or(0);
    first..first + variable("SHARDSTEP_CASES").unwrap_or(count)
}

fn check_seeds(device: Device, seeds: impl IntoIterator<Item = u64>) {
    let failure = |seed: u64| {
        let mesh = MESHES[seed as usize % MESHES.len()];
        let links = if seed % 7 < 4 { Links::new() } else { Links::bytes_only() };
        let error = job(device, mesh).links(links).run(|job| check(job, seed)).err()?;
        Some(format!("seed {seed} on {mesh}: {error}"))
    };
    let failures: Vec<_> = seeds.into_iter().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn on_cpu() {
    check_seeds(Device::Cpu, seeds(60));
}

#[test]
fn the_gradient_of_an_inner_loop_reads_the_outer_trip_that_is_worked_out_again() {
    check_seeds(Device::Cpu, [611, 875, 971, 1006, 1022]);
}

#[test]
#[ignore = "needs a GPU"]
fn on_gpu_threads() {
    check_seeds(Device::Cuda, seeds(6));
}
