//! Running a test on many ranks, and finding the data and the programs that it needs.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use shardstep::{Device, Job, Launch, Plan, ndarray::Array2};

/// What the work of a rank returns.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Far longer than any wait in a test that passes, even on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);

/// The settings of a test's job.
pub fn job(device: Device, mesh: &str) -> Launch {
    Launch::new(mesh).device(device).timeout(PATIENCE)
}

/// Runs `work` on every rank of `mesh`: as threads, or as processes inside `under_mpirun`.
#[track_caller]
pub fn on<T: Send>(device: Device, mesh: &str, work: impl Fn(&Job) -> Outcome<T> + Sync) -> T {
    match job(device, mesh).run(work) {
        Ok(value) => value,
        Err(error) => panic!("on {device}, with the mesh {mesh}: {error}"),
    }
}

/// Makes two tests of each function of a [`Device`], in a module of its name.
macro_rules! on_each_device {
    ($($check:ident),* $(,)?) => {$(
        mod $check {
            #[test]
            fn cpu() {
                super::$check(shardstep::Device::Cpu);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                super::$check(shardstep::Device::Cuda);
            }
        }
    )*};
}

#[cfg(feature = "mpi")]
pub type Behaviour = fn(&Job) -> Outcome;

/// The same for functions of a [`Job`] on `tp=2`, which it also lists in `BEHAVIOURS`.
macro_rules! behaviours {
    ($($check:ident),* $(,)?) => {
        #[cfg(feature = "mpi")]
        pub const BEHAVIOURS: &[crate::support::Behaviour] = &[$($check),*];

        $(mod $check {
            #[test]
            fn cpu() {
                crate::support::on(shardstep::Device::Cpu, "tp=2", super::$check);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn gpu() {
                crate::support::on(shardstep::Device::Cuda, "tp=2", super::$check);
            }
        })*
    };
}

/// Compiles C `source` to the shared library `path`.
pub fn compile_library(source: &str, path: &Path) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let file = path.with_extension("c");
    std::fs::write(&file, source).unwrap();
    output_of(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([path, &file]));
}

/// Checks that `result` is an error whose message has all of `words`.
#[track_caller]
pub fn assert_fails<T>(result: shardstep::Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("there was no error about {words:?}") };
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks some of {words:?}");
}

/// The lines of a printed plan that stand for collectives, without their source lines.
pub fn collectives(plan: &str) -> Vec<&str> {
    let lines = plan.lines().filter(|line| line.split(' ').nth(1) == Some("over"));
    lines.filter_map(|line| line.split(" at ").next()).collect()
}

/// The folder of reference data.
pub fn oracle() -> PathBuf {
    env::var_os("SHARDSTEP_ORACLE").map_or_else(|| "tests/oracle".into(), PathBuf::from)
}

/// The `shardstep` program.
pub fn command_line() -> PathBuf {
    built(Path::new("shardstep"))
}

/// The program of the example `name`.
pub fn example(name: &str) -> PathBuf {
    built(&Path::new("examples").join(name))
}

/// Programs are found from this one's path, so that cargo's folders can be copied to another host.
fn built(program: &Path) -> PathBuf {
    let path = env::current_exe().unwrap().ancestors().nth(2).unwrap().join(program);
    assert!(path.exists(), "{} is not built: run `cargo test` without choosing a target", path.display());
    path
}

/// A command that starts `ranks` copies of `program` on this host, and stops them if they hang.
#[cfg(feature = "mpi")]
pub fn mpirun(ranks: usize, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("mpirun");
    command.arg("-np").arg(ranks.to_string()).arg(program.as_ref()).stdin(std::process::Stdio::null());
    let defaults = [
        ("MPIEXEC_TIMEOUT", "280"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_btl", "self,vader"),
        ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ];
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    command
}

/// Runs `body` in `ranks` processes under `mpirun`, where every job that it launches spans them all.
///
/// The processes run the calling test from its start, and skip its other calls of this function. So the
/// test must launch no job outside them. A job that is meant to fail must not be the last one in `body`.
#[cfg(feature = "mpi")]
pub fn under_mpirun(ranks: usize, body: impl FnOnce()) {
    const CHOSEN_CALL: &str = "SHARDSTEP_TEST_CALL";
    const PASSED: &str = "[a rank passed]";
    thread_local!(static CALLS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

    let call = CALLS.replace(CALLS.get() + 1).to_string();
    if let Ok(chosen) = env::var(CHOSEN_CALL) {
        if chosen == call {
            body();
            println!("{PASSED}");
        }
        return;
    }
    let mut command = mpirun(ranks, env::current_exe().unwrap());
    command.args(["--include-ignored", "--nocapture", "--exact", std::thread::current().name().unwrap()]);
    let printed = output_of(command.env(CHOSEN_CALL, call));
    assert_eq!(printed.matches(PASSED).count(), ranks, "some ranks did not run the test:\n{printed}");
}

/// The standard output of `command`, which must succeed.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} ended with {}:\n{out}\n{err}", output.status);
    out
}

/// Small whole numbers, on which arithmetic is exact.
pub fn counting(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| (row * columns + column) as f32)
}

pub fn report(plan: &Plan) -> serde_json::Value {
    serde_json::from_str(&plan.to_json()).unwrap()
}
