//! Scatters and gathers whose index broadcasts, as a paged cache has them.

use shardstep::{DType, Device, Size, Tensor, ndarray::Array4};

use crate::support::on;

/// Each case has the heads and the width of a table `[2, heads, 50, width]`, and the most slices that a call writes.
fn check(device: Device, mesh: &str) {
    on(device, mesh, |job| {
        for (heads, width, most, dtype) in [
            (3, 64, 70, DType::BF16),
            (2, 1200, 9, DType::F32),
            (2, 5, 40, DType::F16),
            (1, 1, 300, DType::I64),
        ] {
            let mut expected = Array4::<f64>::zeros((2, heads, 50, width));
            let table = job.create(|| Tensor::zeros([2, heads, 50, width], dtype));
            let mut table = table.shard("*", 0, "a").shard("*", 2, "b").init(0)?;
            let step = job.step(|table: &mut Tensor, slots: Tensor, new: Tensor| {
                *table = table.scatter(2, slots, new);
                (table.cast(DType::F64), table.gather(2, slots).cast(DType::F64))
            });
            let count = Size::new("count", 0..=most);
            let (mut step, mut random) =
                (step.vary("1", 2, &count).vary("2", 2, &count), fastrand::Rng::with_seed(0));
            for count in [most, 0, 1, most / 2] {
                let slots = Array4::from_shape_fn((2, 1, count, 1), |_| random.i64(0..50));
                let new = Array4::from_shape_fn((2, heads, count, width), |_| f64::from(random.u8(..)));
                let slot = |lane, at| slots[[lane, 0, at, 0]] as usize;
                new.indexed_iter().for_each(|((lane, head, at, column), &value)| {
                    expected[[lane, head, slot(lane, at), column]] = value
                });
                let (whole, read) = step.run(&mut table, &slots, &new)?;
                assert_eq!(whole.gather::<f64>()?, expected.clone().into_dyn());
                let wanted = Array4::from_shape_fn(new.dim(), |(lane, head, at, column)| {
                    expected[[lane, head, slot(lane, at), column]]
                });
                assert_eq!(read.gather::<f64>()?, wanted.into_dyn());
            }
        }
        Ok(())
    });
}

#[test]
fn the_last_slice_for_each_index_stays() {
    ["a=1,b=1", "a=2,b=3"].into_iter().for_each(|mesh| check(Device::Cpu, mesh));
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_the_last_slice_for_each_index_stays_on_one_rank() {
    check(Device::Cuda, "a=1,b=1");
}
