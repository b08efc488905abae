//! Where arguments lie: other arrays, slices, and memory of the user's own.

use std::{ffi::c_void, slice, time::Duration};

use shardstep::{
    Dim, Job, Placement, Size, Tensor,
    ndarray::{Array2, ArrayViewMut2, ShapeBuilder, s},
};
use shardstep_device::{DeviceMemory, Gpu, HostMemory, Stream};

use super::{by_rows, counting, graphs, matrix, spent, total};
use crate::support::{Outcome, assert_fails};

behaviours! {
    other_storage_gives_the_new_result,
    an_input_is_copied_once_or_not_at_all,
    strided_and_unaligned_views_are_read_and_updated,
    a_weight_may_be_replaced_on_one_rank,
    the_users_memory_is_a_shard,
    a_shard_has_a_pointer,
}

fn other_storage_gives_the_new_result(job: &Job) -> Outcome {
    let mut step = job.step(|lent: &Tensor, given: Tensor| total(*lent - given));
    // The second is too large to be copied when it is passed by value.
    for columns in [3, 1 << 18] {
        let filled = |value: f32| by_rows(job, &Array2::from_elem((4, columns), value));
        let kept = [filled(1.0)?, filled(2.0)?];
        for (a, b) in [(0, 1), (1, 0), (1, 1)] {
            assert_eq!(
                step.run(&kept[a], &kept[b])?.item::<f32>()?,
                (a as f32 - b as f32) * (4 * columns) as f32
            );
            assert_eq!(
                step.run(&filled(a as f32 + 2.0)?, &filled(1.0)?)?.item::<f32>()?,
                ((a + 1) * 4 * columns) as f32
            );
        }
    }
    Ok(())
}

fn an_input_is_copied_once_or_not_at_all(job: &Job) -> Outcome {
    let host = counting(4, 8, 0.0);
    let (small, large) = (by_rows(job, &host)?, by_rows(job, &Array2::ones((4, 1 << 18)))?);
    let (mut given, mut lent) = (job.step(|x: Tensor| total(x + x)), job.step(|x: &Tensor| total(*x)));
    for _ in 0..2 {
        assert_eq!(spent(job, || Ok(given.view(&host).map(drop)?))?.copied_bytes, 4 * 8 * 4);
        assert_eq!(spent(job, || Ok(given.view(&small).map(drop)?))?.copied_bytes, 2 * 8 * 4);
        assert_eq!(spent(job, || Ok(given.view(&large).map(drop)?))?.copied_bytes, 0);
        assert_eq!(spent(job, || Ok(lent.view(&small).map(drop)?))?.copied_bytes, 0);
    }
    // A result is lent where it lies, even if its rows are shorter than their bound.
    let mut cut = job
        .step(|x: &Tensor, n: Dim| x.narrow(1, 0, n) * 2)
        .names(["x", "n"])
        .size("n", &Size::new("n", 0..=8));
    assert_eq!(spent(job, || Ok(cut.view(&small, 3).map(drop)?))?.copied_bytes, 0);
    assert_eq!(matrix(cut.view(&small, 3)?), &host.slice(s![.., ..3]) * 2.0);
    Ok(())
}

fn strided_and_unaligned_views_are_read_and_updated(job: &Job) -> Outcome {
    // Small copies and large ones take different ways.
    for columns in [11, 3001] {
        let mut expected = counting(3, columns, 0.0) % 17.0;
        let mut x = by_rows(job, &expected)?;
        let mut read = job.step(total);
        let mut update = job.step(|x: &mut Tensor| *x += x.max(..));
        assert_eq!(
            read.run(&expected.slice(s![..;-1, 1..;3]))?.item::<f32>()?,
            expected.slice(s![.., 1..;3]).sum()
        );
        for (range, step) in [(1..columns, 1), (1..columns - 1, 3), (2..3, 99)] {
            let mut part = expected.slice_mut(s![.., range.clone();step]);
            assert_eq!(matrix(&*x.slice(1, range.clone(), step)?), part);
            assert_eq!(read.run(x.slice(1, range.clone(), step)?)?.item::<f32>()?, part.sum());
            update.run(x.slice_mut(1, range, step)?)?;
            part += part.fold(0.0f32, |most, &value| most.max(value));
            assert_eq!(matrix(&x), expected);
        }
        assert_eq!(matrix(&*x.slice(1, 1..11, 2)?.slice(1, 1..5, 2)?), expected.slice(s![.., 3..11;4]));
        assert_eq!(matrix(&*x.slice(1, columns..columns, 1)?).dim(), (3, 0));
        assert_fails(x.slice(0, 0..1, 1), &["a mesh axis splits it"]);
        assert_fails(x.slice(1, 0..columns + 1, 1), &["does not fit"]);
        assert_fails(x.slice(1, 0..1, 0), &["step is 0"]);
        assert_fails(x.slice(2, 0..1, 1), &["no such dimension"]);
    }
    Ok(())
}

fn a_weight_may_be_replaced_on_one_rank(job: &Job) -> Outcome {
    let mut weight = by_rows(job, &counting(2, 2, 0.0))?;
    let mut step = job.step(|weight: &Tensor| total(*weight));
    let cost = spent(job, || {
        assert_eq!(step.run(&weight)?.item::<f32>()?, 6.0);
        if job.rank() == 1 {
            weight = job.array_from_shard(&counting(1, 2, 10.0), &[2, 2], &[(0, "tp")])?;
        }
        for _ in 0..2 {
            assert_eq!(step.run(&weight)?.item::<f32>()?, 22.0);
        }
        Ok(())
    })?;
    assert_eq!((cost.compiles, cost.captures), (1, graphs(job, 2)));
    Ok(())
}

/// Memory on a job's device that shardstep did not make.
pub enum Foreign {
    Cpu(Box<[f32]>),
    Gpu(DeviceMemory),
}

impl Foreign {
    pub fn new(job: &Job, values: &[f32]) -> Outcome<Self> {
        let mut memory = match job.gpu() {
            None => Foreign::Cpu(values.into()),
            Some(gpu) => Foreign::Gpu(DeviceMemory::new(&Gpu::open(gpu)?, size_of_val(values))?),
        };
        access(job, memory.pointer().cast(), values.len(), |room| room.copy_from_slice(values))?;
        Ok(memory)
    }

    pub fn pointer(&mut self) -> *mut f32 {
        match self {
            Foreign::Cpu(values) => values.as_mut_ptr(),
            Foreign::Gpu(memory) => memory.address() as *mut f32,
        }
    }
}

/// Lends the `len` values at `pointer` on the job's device, once its work has ended.
fn access(job: &Job, pointer: *mut c_void, len: usize, change: impl FnOnce(&mut [f32])) -> Outcome {
    job.wait()?;
    let Some(gpu) = job.gpu() else {
        // SAFETY: the tests pass ranges that they own.
        change(unsafe { slice::from_raw_parts_mut(pointer.cast(), len) });
        return Ok(());
    };
    let gpu = Gpu::open(gpu)?;
    let (stream, host) = (Stream::new(&gpu)?, HostMemory::new(&gpu, len * 4)?);
    // SAFETY: as above, and each copy has ended before the host goes on.
    unsafe {
        stream.copy(pointer as u64, host.address(), len * 4)?;
        stream.finish(Duration::from_secs(60))?;
        change(slice::from_raw_parts_mut(host.as_ptr().cast(), len));
        stream.copy(host.address(), pointer as u64, len * 4)?;
    }
    Ok(stream.finish(Duration::from_secs(60))?)
}

fn the_users_memory_is_a_shard(job: &Job) -> Outcome {
    const LEN: usize = 64;
    let mut step = job.step(|x: &mut Tensor| *x += total(*x));
    // As a shard lies, four bytes off that, with gaps, and by columns.
    for (offset, strides) in [(0, [4, 1]), (1, [4, 1]), (3, [20, 2]), (0, [1, 3])] {
        let mut expected: Vec<_> = (0..LEN).map(|i| i as f32).collect();
        let mut memory = Foreign::new(job, &expected)?;
        let start = memory.pointer();
        // SAFETY: the shard lies in the memory, which outlives the array and the wait for its work.
        let mut x = unsafe { job.wrap(start.wrapping_add(offset), &strides, &[6, 4], &[(0, "tp")]) }?;
        assert_eq!((x.pointer()?, x.strides()), (start.wrapping_add(offset).cast(), &strides[..]));
        let cost = spent(job, || Ok(step.run(&mut x)?))?;
        let is_in_place = strides == [4, 1] && (offset == 0 || job.gpu().is_none());
        assert_eq!(cost.copied_bytes, if is_in_place { 0 } else { 2 * 12 * 4 });

        let shape = (3, 4).strides((strides[0], strides[1]));
        let mut shard = ArrayViewMut2::from_shape(shape, &mut expected[offset..])?;
        shard += 2.0 * shard.sum();
        assert_eq!(matrix(&x).slice(s![3.., ..]), shard);
        access(job, start.cast(), LEN, |found| assert_eq!(found, expected))?;
    }

    let mut memory = Foreign::new(job, &[0.0; LEN])?;
    let start = memory.pointer();
    // SAFETY: no array is made.
    let wrap = |pointer: *mut f32, strides: &[usize]| unsafe {
        job.wrap(pointer, strides, &[3, 4], Placement::new())
    };
    assert_fails(wrap(std::ptr::null_mut(), &[4, 1]), &["null"]);
    assert_fails(wrap(start.wrapping_byte_add(2), &[4, 1]), &["not aligned"]);
    assert_fails(wrap(start, &[4]), &["one stride"]);
    assert_fails(wrap(start, &[3, 1]), &["overlap"]);
    assert_fails(wrap(start, &[usize::MAX, 1]), &["too large"]);
    if job.gpu().is_some() {
        assert_fails(wrap(vec![0.0; LEN].as_mut_ptr(), &[4, 1]), &["not memory of a GPU"]);
    }
    Ok(())
}

fn a_shard_has_a_pointer(job: &Job) -> Outcome {
    let x = by_rows(job, &counting(4, 2, 0.0))?;
    let mut step = job.step(|x: &Tensor| total(*x));
    assert_eq!((step.run(&x)?.item::<f32>()?, x.strides()), (28.0, &[2, 1][..]));
    access(job, x.pointer()?, 4, |shard| {
        assert_eq!(shard[0], 4.0 * job.rank() as f32);
        shard.fill(1.0);
    })?;
    assert_eq!(step.run(&x)?.item::<f32>()?, 8.0);
    Ok(())
}
