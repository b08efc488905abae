//! Reading a process's rank from the variables that its launcher set.

use crate::{Error, Result};

/// A launcher's name, then its variables for the number of ranks, the rank, and the rank on its host.
///
/// Slurm comes last, because its variables are also set around an `mpirun`. A batch script has a rank but
/// no step, so it is no launch.
const LAUNCHERS: [[&str; 4]; 3] = [
    ["Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["a PMI launcher", "PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"],
    ["Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"],
];

/// A process's place among several that were started together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub launcher: &'static str,
    pub size: usize,
    pub rank: usize,
    pub local_rank: Option<usize>,
}

impl Launch {
    pub fn of_this_process() -> Result<Option<Self>> {
        Self::discover(|name| std::env::var(name).ok())
    }

    /// A process that was started alone is no launch, so that it can still run threads.
    fn discover(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let number = |name: &str| {
            let invalid =
                |text| Error::Other(format!("the variable {name} must be a number, but is {text:?}"));
            variable(name).map(|text| text.parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        for [launcher, size_name, rank_name, local_name] in LAUNCHERS {
            let Some(size) = number(size_name)? else { continue };
            let Some(rank) = number(rank_name)?.filter(|&rank| rank < size) else {
                return Err(Error::Other(format!(
                    "{size_name} is {size}, so {rank_name} must be a rank below that"
                )));
            };
            return Ok((size > 1).then_some(Launch {
                launcher,
                size,
                rank,
                local_rank: number(local_name)?,
            }));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Fields = (&'static str, usize, usize, Option<usize>);

    fn discover(variables: &str) -> Result<Option<Fields>> {
        let value =
            |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let launch = Launch::discover(|name| value(name).map(String::from))?;
        Ok(launch.map(|launch| (launch.launcher, launch.size, launch.rank, launch.local_rank)))
    }

    const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1";
    const MPICH: &str = "PMI_SIZE=4 PMI_RANK=3 PMI_FD=6 MPI_LOCALRANKID=2";
    const SLURM: &str = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1";

    #[test]
    fn finds_each_launcher() {
        assert_eq!(discover(OPEN_MPI), Ok(Some(("Open MPI", 8, 5, Some(1)))));
        assert_eq!(discover(MPICH), Ok(Some(("a PMI launcher", 4, 3, Some(2)))));
        assert_eq!(discover(SLURM), Ok(Some(("Slurm", 16, 9, Some(1)))));
        assert_eq!(discover("PMI_SIZE=2 PMI_RANK=1"), Ok(Some(("a PMI launcher", 2, 1, None))));
    }

    #[test]
    fn mpirun_wins_over_the_slurm_step_around_it() {
        for inner in [OPEN_MPI, MPICH, "OMPI_COMM_WORLD_SIZE=1 OMPI_COMM_WORLD_RANK=0"] {
            assert_eq!(discover(&format!("{SLURM} {inner}")), discover(inner));
        }
    }

    #[test]
    fn a_lone_process_is_no_launch() {
        assert_eq!(discover(""), Ok(None));
        assert_eq!(discover("SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0"), Ok(None));
        assert_eq!(discover("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"), Ok(None));
    }

    #[test]
    fn names_a_bad_variable() {
        for (variables, name) in [
            ("PMI_SIZE=four PMI_RANK=0", "PMI_SIZE"),
            ("PMI_SIZE=4 PMI_RANK=-1", "PMI_RANK"),
            ("PMI_SIZE=4 PMI_RANK=4", "PMI_RANK"),
            ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK"),
        ] {
            assert!(discover(variables).unwrap_err().to_string().contains(name), "{variables}");
        }
    }
}
