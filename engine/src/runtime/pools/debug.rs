//! The debug mode: the first op at which a NaN appears, or two replicas or two runs differ.

use std::{
    cell::RefCell,
    fs::File,
    io::{BufRead, BufReader, BufWriter, Lines, Write},
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use shardstep_sharding::Mesh;

use super::lockstep::Lockstep;
use crate::{
    error::{Error, Result},
    passes::instruments::Sighting,
};

const VERSION: u32 = 1;

/// What [`Launch::debug`](crate::Launch::debug) checks. Each op of a step then runs by itself, and its result
/// is hashed on the host. The first op that fails a check is named in the error of the call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// No argument or result has a NaN, and ranks that hold the same shard have the same bits.
    Values,
    /// The same, and rank 0 writes the hashes to this file.
    Record(PathBuf),
    /// The same, and the hashes equal those that an earlier run on this mesh recorded in this file.
    Compare(PathBuf),
}

/// The first line of a file of hashes.
#[derive(Serialize, Deserialize)]
struct Header {
    shardstep_hashes: u32,
    #[serde(default)]
    mesh: String,
}

/// Any later line.
#[derive(Serialize, Deserialize)]
struct HashedOp {
    step: u64,
    call: u64,
    op: String,
    source: String,
    /// By rank, in hexadecimal.
    hashes: Vec<String>,
}

/// Where rank 0 keeps the hashes.
enum Log {
    None,
    Writing(PathBuf, BufWriter<File>),
    Reading(PathBuf, Lines<BufReader<File>>),
}

pub(crate) struct Debugger(RefCell<Log>);

impl Debugger {
    /// All ranks call this together.
    pub fn new(ranks: &Lockstep, mesh: &Mesh, check: &Check) -> Result<Self> {
        let mut log = Log::None;
        ranks.do_on_first_rank(|| Log::open(check, &mesh.to_string()).map(|opened| log = opened))?;
        Ok(Debugger(RefCell::new(log)))
    }

    /// Judges what the ranks saw in one call of a step. All of them call this together.
    pub fn judge(
        &self,
        ranks: &Lockstep,
        label: &str,
        (step, call): (u64, u64),
        seen: &[Sighting],
    ) -> Result {
        let words = seen
            .iter()
            .flat_map(|sighting| [sighting.hash, sighting.has_nan.into(), sighting.replica as u64]);
        let all = ranks.share_words(label, words)?;
        let verdict = || {
            let mut log = self.0.borrow_mut();
            for (at, Sighting { source, argument, .. }) in seen.iter().enumerate() {
                let views: Vec<[u64; 3]> = all.iter().map(|words| words.as_chunks().0[at]).collect();
                let hashes = views.iter().map(|[hash, ..]| format!("{hash:016x}")).collect();
                let (op, line) = match argument {
                    Some(path) => (format!("argument {path}"), String::new()),
                    None => (source.op.into(), source.line.to_string()),
                };
                if let Some(finding) =
                    log.enter(&HashedOp { step, call, op, source: line, hashes })?.or(find(&views))
                {
                    let scope = source.in_scope();
                    let what = argument.as_ref().map_or(format!("the result of {source}{scope}"), |path| {
                        format!("the argument `{path}`")
                    });
                    log.flush()?;
                    return Err(Error::new(format!("{label}, call {call}: {what} {finding}")));
                }
            }
            log.flush()
        };
        ranks.do_on_first_rank(verdict)
    }
}

/// What is wrong with one result, given each rank's hash, whether it saw a NaN, and its first replica.
fn find(views: &[[u64; 3]]) -> Option<String> {
    if let Some(rank) = views.iter().position(|[_, has_nan, _]| *has_nan != 0) {
        return Some(format!("has a NaN on rank {rank}"));
    }
    let rank = views.iter().position(|&[hash, _, replica]| hash != views[replica as usize][0])?;
    Some(format!("differs between its replicas on ranks {} and {rank}", views[rank][2]))
}

impl Log {
    fn open(check: &Check, mesh: &str) -> Result<Log> {
        match check {
            Check::Values => Ok(Log::None),
            Check::Record(path) => {
                let mut file = BufWriter::new(File::create(path).map_err(|cause| unusable(path, cause))?);
                write_line(path, &mut file, &Header { shardstep_hashes: VERSION, mesh: mesh.into() })?;
                Ok(Log::Writing(path.clone(), file))
            }
            Check::Compare(path) => {
                let mut lines =
                    BufReader::new(File::open(path).map_err(|cause| unusable(path, cause))?).lines();
                let why = match read_line::<Header>(path, &mut lines)? {
                    None => "it is empty".into(),
                    Some(Header { shardstep_hashes: VERSION, mesh: recorded }) if recorded == mesh => {
                        return Ok(Log::Reading(path.clone(), lines));
                    }
                    Some(Header { shardstep_hashes: VERSION, mesh: recorded }) => {
                        format!("it was recorded on the mesh `{recorded}`, not `{mesh}`")
                    }
                    Some(header) => format!("its version is {}, not {VERSION}", header.shardstep_hashes),
                };
                Err(unusable(path, why))
            }
        }
    }

    /// Writes `entry`, or says how it differs from the recorded one. Source lines may have moved.
    fn enter(&mut self, entry: &HashedOp) -> Result<Option<String>> {
        let (path, recorded) = match self {
            Log::None => return Ok(None),
            Log::Writing(path, file) => return write_line(path, file, entry).map(|()| None),
            Log::Reading(path, lines) => (path.display(), read_line::<HashedOp>(path, lines)?),
        };
        Ok(match recorded {
            None => Some(format!("lies past the end of the run in {path}")),
            Some(HashedOp { step, call, op, .. })
                if (step, call, &op) != (entry.step, entry.call, &entry.op) =>
            {
                Some(format!("comes where the run in {path} has `{op}`, in call {call} of step {step}"))
            }
            Some(recorded) => (0..entry.hashes.len())
                .find(|&rank| recorded.hashes.get(rank) != entry.hashes.get(rank))
                .map(|rank| format!("differs on rank {rank} from the run in {path}")),
        })
    }

    fn flush(&mut self) -> Result {
        let Log::Writing(path, file) = self else { return Ok(()) };
        file.flush().map_err(|cause| unusable(path, cause))
    }
}

fn write_line(path: &Path, file: &mut impl Write, line: &impl Serialize) -> Result {
    let text = serde_json::to_string(line).map_err(Error::internal)?;
    writeln!(file, "{text}").map_err(|cause| unusable(path, cause))
}

fn read_line<T: for<'a> Deserialize<'a>>(
    path: &Path,
    lines: &mut Lines<BufReader<File>>,
) -> Result<Option<T>> {
    let line = lines.next().transpose().map_err(|cause| unusable(path, cause))?;
    line.map(|line| serde_json::from_str(&line).map_err(|cause| unusable(path, cause))).transpose()
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cannot use {} as a file of hashes: {cause}", path.display()))
}
