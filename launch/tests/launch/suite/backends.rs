//! Running the cases on host memory, and on GPU memory both from a graph and directly.

use std::{rc::Rc, slice};

use shardstep_collectives::{Collective, Element, Piece};
use shardstep_device::{DeviceMemory, Gpu, Graph, HostMemory, Stream};
use shardstep_launch::{Rank, Result};

use super::{
    cases::{Case, cases},
    reference::Trial,
};

pub fn check_host_group(rank: &Rank, ranks: &[usize]) -> Result {
    let group = rank.host_group(ranks)?;
    for case in &cases(ranks.len(), true) {
        let trial = Trial { case, ranks, member: group.member(), round: 0 };
        let mut output = trial.blank_output();
        if let Some(collective) = &case.parts[group.member()] {
            group.run(collective, case.element, &trial.input(), &mut output)?;
        }
        trial.check(&output);
    }
    Ok(())
}

/// All cases run back to back, with no wait on the host between them.
pub fn check_device_group(rank: &Rank, stream: &Stream, ranks: &[usize]) -> Result {
    let (gpu, group) = (rank.gpu().unwrap(), Rc::new(rank.device_group(ranks)?));
    let member = group.member();
    let cases = cases(ranks.len(), group.reads_counts());
    let bytes = |case: &Case| case.length * case.element.bytes();
    let buffers =
        cases.iter().map(|case| Ok([Buffer::new(&gpu, bytes(case))?, Buffer::new(&gpu, bytes(case))?]));
    let buffers = Rc::new(buffers.collect::<Result<Vec<_>>>()?);
    rank.keep_until_end((Rc::clone(&buffers), Rc::clone(&group)));
    for (case, [input, output]) in cases.iter().zip(buffers.iter()) {
        if let Some(collective) = &case.parts[member] {
            let (input, output) = ((&input.device).into(), (&output.device).into());
            // SAFETY: the rank keeps the buffers and the group.
            unsafe { group.warm_up(stream, collective, case.element, input, output) }?;
        }
    }
    // SAFETY: the rank keeps the buffers and the group, and each copy is between equal sizes.
    let enqueue_all = || unsafe {
        for (case, [input, output]) in cases.iter().zip(buffers.iter()) {
            for buffer in [input, output] {
                stream.copy(buffer.host.address(), buffer.device.address(), buffer.host.bytes())?;
            }
            if let Some(collective) = &case.parts[member] {
                group.enqueue(
                    stream,
                    collective,
                    case.element,
                    (&input.device).into(),
                    (&output.device).into(),
                )?;
            }
            // No other rank may still be reading the input.
            stream.fill(input.device.address(), 0xff, input.device.bytes())?;
            stream.copy(output.device.address(), output.host.address(), output.host.bytes())?;
        }
        Result::<()>::Ok(())
    };
    let graph = Rc::new(Graph::capture(stream, enqueue_all)?);
    graph.upload(stream)?;
    rank.keep_until_end(Rc::clone(&graph));
    for (round, is_replay) in [true, false, true].into_iter().enumerate() {
        let trials: Vec<_> = cases.iter().map(|case| Trial { case, ranks, member, round }).collect();
        for (trial, [input, output]) in trials.iter().zip(buffers.iter()) {
            input.write(&trial.input());
            output.write(&trial.blank_output());
        }
        rank.barrier("the start of a round")?;
        if is_replay {
            // SAFETY: the rank keeps all that the graph uses.
            unsafe { graph.launch(stream) }?
        } else {
            enqueue_all()?
        }
        rank.wait("the GPU", || Ok(stream.is_idle()?))?;
        rank.barrier("the end of a round")?;
        trials.iter().zip(buffers.iter()).for_each(|(trial, [_, output])| trial.check(&output.read()));
    }
    Ok(())
}

/// One graph of an all-to-all moves only as much of each piece as the counts on the device say.
pub fn check_live_counts(rank: &Rank, stream: &Stream, ranks: &[usize]) -> Result {
    const ROOM: usize = 100_000;
    let (gpu, group, size) = (rank.gpu().unwrap(), Rc::new(rank.device_group(ranks)?), ranks.len());
    if !group.reads_counts() {
        return Ok(());
    }
    let pieces = Vec::from_iter((0..size).map(|member| Piece { offset: member * ROOM, count: ROOM }));
    let (collective, own) = (Collective::AllToAll { send: pieces.clone(), receive: pieces }, group.member());
    let [input, output, counts] =
        [size * ROOM, size * ROOM, 2 * size * size_of::<i64>()].map(|bytes| Buffer::new(&gpu, bytes));
    let buffers = Rc::new([input?, output?, counts?]);
    rank.keep_until_end((Rc::clone(&buffers), Rc::clone(&group)));
    let [input, output, counts] = &*buffers;
    let slices = [(&input.device).into(), (&output.device).into()];
    // SAFETY: the rank keeps the buffers and the group.
    let graph = Rc::new(unsafe {
        group.warm_up(stream, &collective, Element::U8, slices[0], slices[1])?;
        let counts = Some(counts.device.address());
        Graph::capture(stream, || group.enqueue_live(stream, &collective, Element::U8, slices, counts))?
    });
    graph.upload(stream)?;
    rank.keep_until_end(Rc::clone(&graph));
    let finish =
        |call: &str| rank.wait("the GPU", || Ok(stream.is_idle()?)).and_then(|()| rank.barrier(call));
    for round in 0..3 {
        let count = |from: usize, to: usize| [0, 3, ROOM, 40_001][(from + 2 * to + round) % 4];
        let all = (0..size).map(|to| count(own, to)).chain((0..size).map(|from| count(from, own)));
        counts.write(&Vec::from_iter(all.flat_map(|count| (count as i64).to_ne_bytes())));
        input.write(&vec![(1 + own + round) as u8; size * ROOM]);
        output.write(&vec![0; size * ROOM]);
        // SAFETY: the rank keeps all that the graph uses, and each copy is between equal sizes.
        unsafe {
            for buffer in buffers.iter() {
                stream.copy(buffer.host.address(), buffer.device.address(), buffer.host.bytes())?;
            }
            finish("the upload")?;
            graph.launch(stream)?;
            finish("the all-to-all")?;
            stream.copy(output.device.address(), output.host.address(), output.host.bytes())?;
            finish("the download")?;
        }
        for (from, piece) in output.read().chunks(ROOM).enumerate() {
            let (live, rest) = piece.split_at(count(from, own));
            assert!(
                live.iter().all(|&byte| byte == (1 + from + round) as u8)
                    && rest.iter().all(|&byte| byte == 0)
            );
        }
    }
    Ok(())
}

/// GPU memory with a copy on the host, which the test touches only while its stream is idle.
struct Buffer {
    host: HostMemory,
    device: DeviceMemory,
}

impl Buffer {
    fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Ok(Buffer { host: HostMemory::new(gpu, bytes)?, device: DeviceMemory::new(gpu, bytes)? })
    }

    fn write(&self, bytes: &[u8]) {
        // SAFETY: the slice is the whole allocation, and nothing else uses it now.
        unsafe { slice::from_raw_parts_mut(self.host.as_ptr(), self.host.bytes()) }.copy_from_slice(bytes);
    }

    fn read(&self) -> Vec<u8> {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts(self.host.as_ptr(), self.host.bytes()) }.to_vec()
    }
}
