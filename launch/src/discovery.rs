//! Reading a process's rank from the variables that its launcher set.

use std::{env, fs::File, process};

use crate::{Error, Result};

/// A launcher's name, then its variables for the number of ranks and the rank.
///
/// Slurm comes last, because its variables are also set around an `mpirun`. A batch script has a rank but
/// no step, so it is no launch.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["Open MPI", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"],
    ["a PMI launcher", "PMI_SIZE", "PMI_RANK"],
    ["Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"],
];

/// A process's place among several that were started together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub launcher: &'static str,
    pub size: usize,
    pub rank: usize,
}

impl Launch {
    pub fn of_this_process() -> Result<Option<Self>> {
        Self::discover(|name| env::var(name).ok(), process::id(), || File::open("/dev/tty").is_ok())
    }

    /// A process that was started alone is no launch, so that it can still run threads.
    fn discover(
        variable: impl Fn(&str) -> Option<String>,
        pid: u32,
        has_terminal: impl Fn() -> bool,
    ) -> Result<Option<Self>> {
        let number = |name: &str| {
            let invalid =
                |text| Error::Other(format!("the variable {name} must be a number, but is {text:?}"));
            variable(name).map(|text| text.parse::<usize>().map_err(|_| invalid(text))).transpose()
        };
        // What is typed into the shell of `srun --pty` inherits the variables of that step's first task. Another step
        // that starts there inherits the port too, but its tasks have no terminal.
        let is_task = |task: String| task == pid.to_string() || !has_terminal();
        let is_in_shell = variable("SLURM_PTY_PORT").is_some()
            && variable("SLURM_PROCID").is_some_and(|rank| rank == "0")
            && !variable("SLURM_TASK_PID").is_some_and(is_task);
        // Slurm may set PMI's variables as well, but not this one of MPICH's `mpirun`.
        let inherited = if variable("MPI_LOCALRANKID").is_some() { 1 } else { 2 };
        let launchers = LAUNCHERS.len() - if is_in_shell { inherited } else { 0 };
        for [launcher, size_name, rank_name] in LAUNCHERS.into_iter().take(launchers) {
            let Some(size) = number(size_name)? else { continue };
            let Some(rank) = number(rank_name)?.filter(|&rank| rank < size) else {
                return Err(Error::Other(format!(
                    "{size_name} is {size}, so {rank_name} must be a rank below that"
                )));
            };
            return Ok((size > 1).then_some(Launch { launcher, size, rank }));
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Fields = (&'static str, usize, usize);

    /// The process has the number 77, and a terminal if `TERMINAL` is set.
    fn discover(variables: &str) -> Result<Option<Fields>> {
        let value =
            |name: &str| variables.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
        let launch =
            Launch::discover(|name| value(name).map(String::from), 77, || value("TERMINAL").is_some())?;
        Ok(launch.map(|launch| (launch.launcher, launch.size, launch.rank)))
    }

    const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_LOCAL_RANK=1";
    const MPICH: &str = "PMI_SIZE=4 PMI_RANK=3 PMI_FD=6 MPI_LOCALRANKID=2";
    const SLURM: &str = "SLURM_STEP_NUM_TASKS=16 SLURM_PROCID=9 SLURM_LOCALID=1";

    #[test]
    fn finds_each_launcher() {
        assert_eq!(discover(OPEN_MPI), Ok(Some(("Open MPI", 8, 5))));
        assert_eq!(discover(MPICH), Ok(Some(("a PMI launcher", 4, 3))));
        assert_eq!(discover(SLURM), Ok(Some(("Slurm", 16, 9))));
        assert_eq!(discover("PMI_SIZE=2 PMI_RANK=1"), Ok(Some(("a PMI launcher", 2, 1))));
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

    const PTY: &str = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=4000";

    #[test]
    fn the_shell_of_srun_is_no_launch_but_may_start_one() {
        let shell = format!("{PTY} SLURM_TASK_PID=50 TERMINAL=");
        for variables in [PTY, &shell, &format!("{shell} PMI_SIZE=4 PMI_RANK=0")] {
            assert_eq!(discover(variables), Ok(None), "{variables}");
        }
        for inner in [OPEN_MPI, MPICH, SLURM] {
            assert_eq!(discover(&format!("{inner} {shell}")), discover(inner));
        }
        // A task that is the program itself, and a script that a step without a terminal runs.
        for task in ["SLURM_TASK_PID=77 TERMINAL=", "SLURM_TASK_PID=77", "SLURM_TASK_PID=76"] {
            assert_eq!(discover(&format!("{PTY} {task}")), Ok(Some(("Slurm", 4, 0))), "{task}");
        }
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
