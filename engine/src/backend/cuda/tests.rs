//! The executor on a GPU, with programs that are written out and need no generated kernel.

use std::{panic::Location, rc::Rc, time::Duration};

use shardstep_launch::{Device, Options, Rank};
use shardstep_sharding::{Expr, Mesh, Role, Var};

use crate::{
    backend::executor::{Block, Executable, Executor, Invocation, Rows},
    dtype::DType,
    error::{Error, Result},
    ir::{
        graph::op::ReduceOp,
        local::{Pattern, Pieces},
        program::{Action, Buffer, Collective, Instruction, Matmul, Place, Program, Strided},
        provenance::{Phase, Provenance},
        size::Symbol,
    },
    passes::{
        select::select,
        target::{GpuSpec, Processor},
    },
};

const MOST_ROWS: usize = 500;
const WIDTH: usize = 256;

fn on_threads(
    ranks: usize,
    capture: bool,
    work: impl Fn(&Rc<Rank>, &dyn Executor) -> Result + Sync,
) -> Result {
    let options = Options {
        threads: Some(ranks),
        device: Device::Cuda,
        timeout: Duration::from_secs(20),
        capture,
        peer_memory: false,
    };
    let mesh = Mesh::parse("tp=*", Some(ranks)).unwrap();
    shardstep_launch::run(&options, |rank| work(&rank, &*super::executor(&rank, &mesh)?))
}

fn upload<T: bytemuck::Pod>(pool: &dyn Executor, values: &[T]) -> Result<Block> {
    let block = pool.alloc(size_of_val(values))?;
    pool.write(&block, 0, bytemuck::cast_slice(values))?;
    Ok(block)
}

fn download<T: bytemuck::Pod>(pool: &dyn Executor, block: &Block, len: usize) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); len];
    pool.read(block, 0, bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|i| ((i + seed) % 251) as u8).collect()
}

/// `x @ w @ w`, summed over the ranks, for up to [`MOST_ROWS`] rows.
fn program() -> Program {
    let rows = Expr::from(Var { role: Role::Size, id: 0, min: 0, max: MOST_ROWS as i64 });
    let len = MOST_ROWS * WIDTH;
    let buffer = |len, place| Buffer { dtype: DType::F32, len, place, base: None };
    let operand = |buffer, strides: [usize; 3]| Strided { buffer, offset: 0.into(), strides: strides.into() };
    let matmul = |from, to| {
        let (lhs, rhs, out) =
            (operand(from, [WIDTH, 0, 1]), operand(1, [0, 1, WIDTH]), operand(to, [WIDTH, 1, 0]));
        Action::Matmul(Matmul::new(vec![rows.clone(), WIDTH.into(), WIDTH.into()], 1, [lhs, rhs, out]))
    };
    let (pattern, count) = (Pattern::AllReduce(ReduceOp::Sum), &rows * WIDTH);
    let sum = Action::Collective(Collective {
        pattern,
        axes: vec![0],
        input: 3,
        output: 4,
        pieces: Pieces::Pitched { pitch: len, count },
        counts: None,
    });
    let source = Provenance {
        line: Location::caller(),
        scope: "".into(),
        op: "shift",
        call: 0,
        phase: Phase::FIRST,
        forward: None,
        within: None,
    };
    let mut program = Program {
        name: "a test".into(),
        buffers: vec![
            buffer(len, Place::Input(0)),
            buffer(WIDTH * WIDTH, Place::Input(1)),
            buffer(len, Place::Scratch(0)),
            buffer(len, Place::Result(0)),
            buffer(len, Place::Result(1)),
        ],
        instructions: [matmul(0, 2), matmul(2, 3), sum]
            .map(|action| Instruction::new(action, source.clone()))
            .into(),
        inputs: vec![0, 1],
        outputs: vec![(3, Place::Result(0)), (4, Place::Result(1))],
        scratch_bytes: len * size_of::<f32>(),
        host_bytes: 0,
        symbols: vec![Symbol {
            name: "rows".into(),
            min: 0,
            max: Some(MOST_ROWS),
            hint: None,
            is_from_data: false,
        }],
        faults: Vec::new(),
    };
    select(&mut program, Processor::Gpu(GpuSpec::H100));
    program
}

/// [`program`], with a `w` that moves each column one to the right.
struct Shifter {
    executable: Box<dyn Executable>,
    inputs: [Block; 2],
    results: [Block; 2],
}

impl Shifter {
    fn new(pool: &dyn Executor) -> Result<Self> {
        let w: Vec<_> = (0..WIDTH * WIDTH).map(|i| f32::from((i / WIDTH + 1) % WIDTH == i % WIDTH)).collect();
        let block = || upload(pool, &vec![f32::NAN; MOST_ROWS * WIDTH]);
        let (inputs, results) = ([block()?, upload(pool, &w)?], [block()?, block()?]);
        Ok(Shifter { executable: pool.load(program())?, inputs, results })
    }

    /// Runs on `rows` rows, as a step does, and checks the sum.
    fn check(&mut self, rank: &Rank, pool: &dyn Executor, rows: usize) -> Result {
        let x: Vec<_> = (0..rows * WIDTH).map(|i| (i + rows + rank.index()) as f32).collect();
        pool.write(&self.inputs[0], 0, bytemuck::cast_slice(&x))?;
        let call = Invocation { inputs: &self.inputs, results: &self.results, sizes: &[rows as i64] };
        if rank.all_gather("a vote", &[self.executable.is_stale(&call).into()])?.concat().contains(&1) {
            let before = download::<u32>(pool, &self.inputs[0], WIDTH)?;
            rank.barrier("a warm-up")?;
            self.executable.prepare(&call)?;
            rank.barrier("a warm-up")?;
            assert_eq!(download::<u32>(pool, &self.inputs[0], WIDTH)?, before, "the warm-up wrote an input");
            assert!(!self.executable.is_stale(&call));
        }
        self.executable.launch(&call)?;
        let source = |i: usize| i - i % WIDTH + (i + WIDTH - 2) % WIDTH;
        let sum = |i: usize| (0..rank.size()).map(|other| source(i) + rows + other).sum::<usize>() as f32;
        let expected: Vec<_> = (0..x.len()).map(sum).collect();
        assert!(download::<f32>(pool, &self.results[1], x.len())? == expected, "with {rows} rows");
        Ok(())
    }
}

fn check_buckets(ranks: usize) {
    for capture in [true, false] {
        let work = |rank: &Rc<Rank>, pool: &dyn Executor| {
            let mut shifter = Shifter::new(pool)?;
            for (rows, captures) in [(33, 1), (64, 1), (300, 2), (1, 3), (40, 3), (500, 3)] {
                shifter.check(rank, pool, rows)?;
                assert_eq!(pool.usage().captures, captures * usize::from(capture));
            }
            if rank.index() == 0 {
                shifter.inputs[0] = pool.alloc(shifter.inputs[0].bytes())?;
            }
            shifter.check(rank, pool, 50)?;
            assert_eq!(pool.usage().captures, 4 * usize::from(capture), "a block has moved");
            Ok(())
        };
        on_threads(ranks, capture, work).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_bucket_is_captured_once_on_one_rank() {
    check_buckets(1);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_bucket_is_captured_once_on_threads() {
    check_buckets(2);
    check_buckets(4);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_threads_may_free_and_load_between_launches() {
    let work = |rank: &Rc<Rank>, pool: &dyn Executor| {
        let mut shifter = Shifter::new(pool)?;
        shifter.check(rank, pool, 8)?;
        for turn in 0..12 {
            let call = Invocation { inputs: &shifter.inputs, results: &shifter.results, sizes: &[8] };
            shifter.executable.launch(&call)?;
            if turn % rank.size() == rank.index() {
                drop(super::executor(rank, &Mesh::parse("tp=4", None).unwrap())?);
            }
        }
        shifter.check(rank, pool, 7)
    };
    on_threads(4, true, work).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_launch_that_fails_on_one_thread_ends_all() {
    let work = |rank: &Rc<Rank>, pool: &dyn Executor| {
        let mut shifter = Shifter::new(pool)?;
        shifter.check(rank, pool, 8)?;
        if rank.index() == 1 {
            shifter.inputs[1] = pool.alloc(4)?;
        }
        shifter.executable.launch(&Invocation {
            inputs: &shifter.inputs,
            results: &shifter.results,
            sizes: &[8],
        })?;
        Err(Error::new("the launch went on"))
    };
    let message = on_threads(2, true, work).unwrap_err().to_string();
    assert!(message.contains("do not fit a block of 4"), "{message}");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_failed_capture_leaves_the_pool_usable() {
    let work = |rank: &Rc<Rank>, pool: &dyn Executor| {
        let mut shifter = Shifter::new(pool)?;
        shifter.check(rank, pool, 8)?;
        // The collective refuses these, after the matmuls have been recorded.
        let results = [0, 0].map(|result| shifter.results[result].clone());
        let failure = shifter.executable.prepare(&Invocation {
            inputs: &shifter.inputs,
            results: &results,
            sizes: &[8],
        });
        assert!(failure.is_err_and(|error| error.to_string().contains("overlap")));
        shifter.check(rank, pool, 8)?;
        assert_eq!(pool.usage().captures, 2);
        Ok(())
    };
    on_threads(2, true, work).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_transfers_keep_their_order_on_one_rank() {
    let work = |_: &Rc<Rank>, pool: &dyn Executor| {
        // Each way of writing and copying, on both sides of its limit.
        for len in [0, 1, 13, 512, 513, 4096, 4097, (9 << 20) + 5] {
            let (block, whole) =
                (pool.alloc(len + 3)?, Rows { from: (3, 0), to: (0, 0), bytes: len, rows: 1 });
            let mut copies = Vec::new();
            for seed in 0..if len < 1 << 20 { 40 } else { 3 } {
                pool.write(&block, 3, &pattern(len, seed))?;
                copies.push(pool.alloc(len)?);
                pool.copy(&block, &copies[seed], &[whole])?;
            }
            drop(block);
            let _reused = upload(pool, &vec![0u8; len + 3])?;
            for (seed, copy) in copies.iter().enumerate() {
                assert!(download::<u8>(pool, copy, len)? == pattern(len, seed), "copy {seed} of {len} bytes");
            }
        }
        for (bytes, rows) in [(5, 7), (100, 90)] {
            let data = pattern(rows * 128, 0);
            let (from, to) = (upload(pool, &data)?, pool.alloc(rows * bytes)?);
            pool.copy(&from, &to, &[Rows { from: (2, 128), to: (0, bytes), bytes, rows }])?;
            let expected: Vec<_> = data.chunks(128).flat_map(|row| &row[2..2 + bytes]).copied().collect();
            assert_eq!(download::<u8>(pool, &to, rows * bytes)?, expected);
            assert!(pool.write(&to, 1, &expected).is_err());
        }
        Ok(())
    };
    on_threads(1, true, work).unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_freed_blocks_are_reused_and_a_huge_one_is_refused() {
    let work = |rank: &Rc<Rank>, pool: &dyn Executor| {
        let total = rank.gpu().unwrap().properties().total_bytes;
        (0..256).try_for_each(|_| pool.alloc(total / 64).map(drop))?;
        assert_eq!(pool.usage().peak_bytes, total / 64);
        assert!(pool.alloc(total + 1).is_err_and(|error| error.to_string().contains("out of GPU memory")));
        pool.finish()
    };
    on_threads(1, true, work).unwrap();
}
