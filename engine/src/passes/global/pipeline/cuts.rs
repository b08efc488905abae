//! Chooses the chunk of each weight, and so of each op of the forward passes.

use std::collections::HashMap;

use shardstep_sharding::Cost;

use super::stages::Chunk;
use crate::passes::{
    global::forward::{Kind, Line},
    module::Module,
    options::Pipeline,
};

pub(super) struct Cuts {
    /// The chunk of each forward op, by its call.
    pub calls: HashMap<usize, usize>,
    /// The chunk that is the first to use each input.
    pub inputs: Vec<Option<usize>>,
    pub chunks: Vec<Chunk>,
}

/// `placed` has the stage of each input that already lies on one.
///
/// Whatever chose the weights' chunks, the ops follow them in one way. So a step cuts as its plan did, once the
/// weights lie as that says.
pub(super) fn choose(
    module: &Module,
    kinds: &[Kind],
    settings: &Pipeline,
    stages: usize,
    placed: &[Option<usize>],
) -> Result<Cuts, String> {
    let lines = Line::all(module, kinds);
    let first =
        lines.first().ok_or("the step has no forward pass through arrays that it takes by reference")?;
    let regions = module.graph.regions(&settings.marks).map_err(|error| error.to_string())?;
    let marks = |line: &Line| {
        let start = |at: usize| {
            regions.iter().any(|calls| calls.contains(&line.call(at)) && !calls.contains(&line.call(at - 1)))
        };
        Vec::from_iter((1..line.nodes.len()).filter(|&at| start(at)))
    };
    let wanted = stages * settings.interleave;
    let of_weights = if !settings.marks.is_empty() {
        marked(first, &marks(first), wanted, placed.len())?
    } else if first.uses.iter().any(|used| placed[used.weight].is_some()) {
        as_placed(first, placed, stages)
    } else {
        let byte = module.target.costs.links[module.mesh.axis(&settings.axis).unwrap_or(0)].byte;
        between(first, &balanced(first, wanted, byte)?, placed.len())
    };

    let count = of_weights.iter().flatten().max().map_or(1, |last| last + 1);
    let mut cuts = Cuts {
        calls: HashMap::new(),
        inputs: vec![None; placed.len()],
        chunks: vec![Chunk::default(); count],
    };
    let may_return = !module.graph.has_backward();
    for (number, line) in lines.iter().enumerate() {
        let chunks = follow(line, &of_weights, &marks(line), may_return);
        cuts.calls.extend(
            chunks
                .iter()
                .enumerate()
                .map(|(at, &chunk)| (module.graph.nodes[line.nodes[at]].source.call, chunk)),
        );
        line.uses.iter().for_each(|used| _ = cuts.inputs[used.weight].get_or_insert(chunks[used.at]));
        if number == 0 {
            chunks
                .iter()
                .enumerate()
                .for_each(|(at, &chunk)| cuts.chunks[chunk].cost += line.cost(at..at + 1));
            for used in line.uses.iter().filter(|used| used.is_first) {
                cuts.chunks[chunks[used.at]].weights.get_or_insert([used.weight; 2])[1] = used.weight;
            }
        }
    }
    Ok(cuts)
}

/// The chunk of each of `inputs` that the line uses, if it is cut at these positions.
fn between(line: &Line, cuts: &[usize], inputs: usize) -> Vec<Option<usize>> {
    let mut chunks = vec![None; inputs];
    for used in line.uses.iter().filter(|used| used.is_first) {
        chunks[used.weight] = Some(cuts.partition_point(|&cut| cut <= used.at));
    }
    chunks
}

fn marked(line: &Line, marks: &[usize], wanted: usize, inputs: usize) -> Result<Vec<Option<usize>>, String> {
    let marks =
        &marks[marks.partition_point(|&mark| line.uses.first().is_some_and(|first| mark <= first.at))..];
    if marks.len() + 1 != wanted {
        return Err(format!("it needs {wanted} chunks, but the marked cuts give {}", marks.len() + 1));
    }
    let chunks = between(line, marks, inputs);
    match (0..wanted).find(|&chunk| !chunks.contains(&Some(chunk))) {
        Some(chunk) => Err(format!("the marked cuts leave chunk {chunk} without a weight of its own")),
        None => Ok(chunks),
    }
}

fn as_placed(line: &Line, placed: &[Option<usize>], stages: usize) -> Vec<Option<usize>> {
    let (mut chunks, mut chunk) = (vec![None; placed.len()], 0);
    for used in line.uses.iter().filter(|used| used.is_first) {
        if let Some(stage) = placed[used.weight] {
            chunk += (stage + stages - chunk % stages) % stages;
            chunks[used.weight] = Some(chunk);
        }
    }
    chunks
}

/// The cuts into `count` chunks that have the least sum of squared costs. A chunk pays for each `byte` at its ends.
fn balanced(line: &Line, count: usize, byte: Cost) -> Result<Vec<usize>, String> {
    let narrow = line.narrow_cuts();
    let cuts = if narrow.len() + 1 >= count { narrow } else { line.cuts() };
    if cuts.len() + 1 < count {
        return Err(format!(
            "it needs {count} chunks, but the step's weights allow at most {}",
            cuts.len() + 1
        ));
    }
    let ends = [&[0], &cuts[..], &[line.nodes.len()]].concat();
    let square = |from: usize, to: usize| {
        let sent = line.crossing(ends[from]) + line.crossing(ends[to]);
        ((line.cost(ends[from]..ends[to]) + sent * byte) as f64).powi(2)
    };
    // For each number of chunks and each end, the least sum up to there, and where its last chunk starts.
    let mut best = vec![Vec::from_iter((0..ends.len()).map(|to| (square(0, to), 0)))];
    for earlier in 1..count {
        let extend = |to: usize| {
            let ways = (earlier..to).map(|from| (best[earlier - 1][from].0 + square(from, to), from));
            ways.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((f64::INFINITY, 0))
        };
        best.push((0..ends.len()).map(extend).collect());
    }
    let starts = best[1..].iter().rev().scan(ends.len() - 1, |end, row| {
        *end = row[*end].1;
        Some(ends[*end])
    });
    Ok(starts.collect::<Vec<_>>().into_iter().rev().collect())
}

/// The chunk of each position. An op that reads the weight of an earlier chunk goes there if it `may_return`.
fn follow(line: &Line, of_weights: &[Option<usize>], marks: &[usize], may_return: bool) -> Vec<usize> {
    let mut current = line.uses.iter().find_map(|used| of_weights[used.weight]).unwrap_or(0);
    let mut chunks = Vec::with_capacity(line.nodes.len());
    let ops: Vec<_> = line.uses.chunk_by(|a, b| a.at == b.at).collect();
    for pair in ops.windows(2) {
        let next = pair[1].iter().filter_map(|used| of_weights[used.weight]).max().unwrap_or(current);
        if next > current || (may_return && next < current) {
            chunks.resize(line.cut_between(pair[0][0].at, pair[1][0].at, marks), current);
            current = next;
        }
    }
    chunks.resize(line.nodes.len(), current);
    chunks
}
