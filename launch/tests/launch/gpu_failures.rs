//! Kernels that wait for another rank end when the job fails.

use std::{
    env,
    process::{self, Command},
    rc::Rc,
    thread,
    time::Duration,
};

use shardstep_collectives::{Collective, Element, Reduce};
use shardstep_device::{DeviceMemory, Graph, Stream};
use shardstep_launch::{Device, Error, Options, Rank, Result, run};

use crate::support::{assert_fails, options, start, stay_away, words};

/// A captured all-reduce over all ranks.
struct Sum {
    graph: Graph,
    stream: Stream,
    _buffers: [DeviceMemory; 2],
}

impl Sum {
    fn new(rank: &Rank, count: usize) -> Result<Rc<Self>> {
        let (gpu, group) = (rank.gpu().unwrap(), rank.device_group(&Vec::from_iter(0..rank.size()))?);
        let (stream, collective) = (Stream::new(&gpu)?, Collective::AllReduce { op: Reduce::Sum, count });
        let buffers = [DeviceMemory::new(&gpu, count)?, DeviceMemory::new(&gpu, count)?];
        let [input, output] = buffers.each_ref().map(Into::into);
        // SAFETY: the buffers outlive the wait, and freeing them waits for aborted work.
        unsafe { group.warm_up(&stream, &collective, Element::U8, input, output) }?;
        // SAFETY: the rank keeps the buffers and the group until the job has ended.
        let enqueue = || unsafe { group.enqueue(&stream, &collective, Element::U8, input, output) };
        let sum = Rc::new(Sum { graph: Graph::capture(&stream, enqueue)?, stream, _buffers: buffers });
        rank.keep_until_end((Rc::clone(&sum), group));
        rank.patiently(|| rank.barrier("a capture")).map(|()| sum)
    }

    fn launch(&self) -> Result {
        // SAFETY: all that the graph uses is kept until the job has ended.
        Ok(unsafe { self.graph.launch(&self.stream) }?)
    }

    /// The host has no deadline here, so only the kernel's can pass.
    fn finish(&self, rank: &Rank) -> Result {
        rank.patiently(|| rank.wait("the GPU", || Ok(self.stream.is_idle()?)))
    }
}

/// The words that make a program's threads share a GPU.
fn on_one_gpu() -> Vec<String> {
    let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".into());
    words(&format!("env CUDA_VISIBLE_DEVICES={}", visible.split(',').next().unwrap()))
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_stop_waiting_for_a_rank_that_fails() {
    assert_fails(&options(2, Device::Cuda), "the disk is full", |rank| {
        let sum = Sum::new(&rank, 64)?;
        if rank.index() == 1 {
            rank.barrier("a launch")?;
            return Err(Error::Other("the disk is full".into()));
        }
        sum.launch()?;
        rank.barrier("a launch")?;
        sum.finish(&rank)
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_kernels_time_out() {
    let options = Options { timeout: Duration::from_secs(1), ..options(2, Device::Cuda) };
    let work = |rank: Rc<Rank>| {
        let sum = Sum::new(&rank, 64)?;
        if rank.index() == 1 { stay_away(&rank) } else { sum.launch().and_then(|()| sum.finish(&rank)) }
    };
    start(&on_one_gpu(), || run(&options, work))
        .assert_one_error("rank 0 timed out after 1s, waiting for rank 1 in a collective on the GPU");
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_kernels_wait_through_a_suspension() {
    let options = Options { timeout: Duration::from_secs(2), ..options(2, Device::Cuda) };
    let work = |rank: Rc<Rank>| {
        let sum = Sum::new(&rank, 64)?;
        if rank.index() == 1 {
            thread::sleep(Duration::from_millis(200));
            let script = format!("kill -STOP {0}; sleep 4; kill -CONT {0}", process::id());
            assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
        }
        sum.launch().and_then(|()| sum.finish(&rank))
    };
    start(&on_one_gpu(), || run(&options, work)).assert_success();
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_peer_kernels_notice_different_sizes() {
    let work = |rank: Rc<Rank>| {
        let sum = Sum::new(&rank, 64 << rank.index())?;
        sum.launch().and_then(|()| sum.finish(&rank))
    };
    start(&on_one_gpu(), || run(&options(2, Device::Cuda), work)).assert_one_error("out of step");
}
