//! Times an all-reduce of 8 KB in a CUDA graph. The argument is the number of ranks.

use std::{env, rc::Rc, time::Instant};

use shardstep_collectives::{Collective, Element, Reduce};
use shardstep_device::{DeviceMemory, Graph, Stream};
use shardstep_launch::{Device, Error, Options, Rank, Result};

const BYTES: usize = 8 << 10;
const PER_GRAPH: u32 = 200;
const REPLAYS: usize = 9;

fn main() -> Result {
    let ranks = env::args().nth(1).and_then(|text| text.parse().ok());
    let ranks = ranks.ok_or_else(|| Error::Other("usage: all_reduce_latency RANKS".into()))?;
    shardstep_launch::run(
        &Options { threads: Some(ranks), device: Device::Cuda, ..Options::default() },
        measure,
    )
}

fn measure(rank: Rc<Rank>) -> Result {
    let (gpu, group) =
        (rank.gpu().expect("the job runs on CUDA"), rank.device_group(&Vec::from_iter(0..rank.size()))?);
    let buffers = [DeviceMemory::new(&gpu, BYTES)?, DeviceMemory::new(&gpu, BYTES)?];
    let [input, output] = buffers.each_ref().map(Into::into);
    let (stream, sum) = (Stream::new(&gpu)?, Collective::AllReduce { op: Reduce::Sum, count: BYTES / 2 });
    // SAFETY: the buffers outlive the wait, and freeing them waits for aborted work.
    unsafe { group.warm_up(&stream, &sum, Element::BF16, input, output) }?;
    // SAFETY: the rank keeps the buffers and the group until the job has ended.
    let enqueue = |_| unsafe { group.enqueue(&stream, &sum, Element::BF16, input, output) };
    let graph = Graph::capture(&stream, || (0..PER_GRAPH).try_for_each(enqueue))?;
    rank.keep_until_end((buffers, group));

    let mut times = Vec::new();
    for _ in 0..REPLAYS {
        rank.barrier("a replay")?;
        let start = Instant::now();
        // SAFETY: as above.
        unsafe { graph.launch(&stream) }?;
        rank.wait("the GPU", || Ok(stream.is_idle()?))?;
        times.push(start.elapsed() / PER_GRAPH);
    }
    times.sort();
    if rank.index() == 0 {
        println!("{} ranks on {}: {:.1?}", rank.size(), gpu.properties().name, times[REPLAYS / 2]);
    }
    Ok(())
}
