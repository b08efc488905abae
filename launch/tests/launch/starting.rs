//! What ranks learn when a job starts, and the starts that are refused.

use shardstep_launch::{Device, Error, run};
use shardstep_sharding::Mesh;

use crate::support::{assert_fails, each_way, launchers, options, start, words};

#[test]
fn ranks_know_their_places() {
    let reports = each_way(&options(3, Device::Cpu), |rank| {
        assert_eq!((rank.size(), rank.local_size(), rank.local_index()), (3, 3, rank.index()));
        let own = vec![rank.index() as u8; rank.index()];
        assert_eq!(rank.all_gather("a test", &own)?, [vec![], vec![1], vec![2, 2]]);
        assert_eq!(rank.broadcast("a test", &[rank.index() as u8 + 7])?, [7]);
        Ok(())
    });
    reports.iter().for_each(|report| report.assert_success());
}

#[test]
fn a_mesh_must_fit_the_ranks() {
    assert_fails(&options(3, Device::Cpu), "needs a rank count of 4, but the job has 3", |rank| {
        Mesh::parse("dp=2,tp=2", Some(rank.size())).map(drop).map_err(|error| Error::Other(error.to_string()))
    });
}

#[test]
fn the_number_of_threads_has_limits() {
    for ranks in [0, 257] {
        let error = run(&options(ranks, Device::Cpu), |_| Ok::<_, Error>(())).unwrap_err();
        assert!(error.to_string().contains("choose 1 to 256"), "{error}");
    }
}

#[test]
fn without_cuda_only_auto_falls_back_to_the_cpu() {
    let main = || {
        assert!(run(&options(2, Device::Auto), |rank| Ok::<_, Error>(rank.gpu().is_none()))?);
        run(&options(2, Device::Cuda), |_| Ok(()))
    };
    for launcher in launchers(2) {
        let launcher = [words("env CUDA_VISIBLE_DEVICES="), launcher].concat();
        start(&launcher, main).assert_one_error("cannot use CUDA");
    }
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_refuses_a_launcher_once() {
    let main = || run(&options(3, Device::Cpu), |_| Ok(()));
    let script = r#"for rank in 2 1 0; do env OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_RANK=$rank "$@" & done
                    all_failed=1; for job in $(jobs -p); do wait $job && all_failed=0; done; exit $all_failed"#;
    start(&["bash", "-c", script, "bash"].map(String::from), main)
        .assert_one_error("Open MPI started 3 ranks, but this build has no MPI");
}

#[cfg(feature = "mpi")]
mod under_mpirun {
    use super::*;
    use crate::support::mpirun;

    #[test]
    fn the_number_of_ranks_is_the_launchers() {
        let main = || run(&options(4, Device::Cpu), |_| Ok(()));
        start(&mpirun(2), main).assert_one_error("4 ranks were asked for, but Open MPI started 2");
    }

    #[test]
    fn the_launcher_of_another_mpi_is_refused() {
        let main = || run(&options(2, Device::Cpu), |_| Ok(()));
        let launcher = words("env PMI_SIZE=2 PMI_RANK=0 OMPI_MCA_ess_singleton_isolated=1");
        start(&launcher, main).assert_one_error("started 2 ranks, but MPI sees 1");
    }

    #[test]
    fn a_message_may_have_several_parts() {
        let text = |rank: usize| Vec::from_iter((0..=250).map(|byte: u8| byte ^ rank as u8)).repeat(140_000);
        let main = || {
            run(&options(2, Device::Cpu), |rank| {
                assert!(rank.all_gather("a test", &text(rank.index()))? == [text(0), text(1)]);
                Ok(())
            })
        };
        start(&mpirun(2), main).assert_success();
    }
}
