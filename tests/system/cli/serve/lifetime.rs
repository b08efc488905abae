//! A server that is idle, is told to stop, or loses a rank.

use std::{net::TcpStream, thread, time::Duration};

use serde_json::json;

use super::{COMPLETIONS, Response, Server, endless, signal, stat, streamed, wait_until};
use crate::cli::Scratch;

#[test]
fn oracle_sigterm_to_any_rank_finishes_what_is_running() {
    let (model, long) = endless();
    for mut server in Server::of_two_ranks(&model, "--max-running 1") {
        let first = server.begin(COMPLETIONS, &long);
        server.wait_for("answers_running", 1.0);
        let body = json!({"prompt": [5], "max_tokens": 20, "ignore_eos": true});
        let waiting = [&body, &streamed(&body)].map(|body| server.begin(COMPLETIONS, body));
        let _silent = server.open("");
        server.wait_for("answers_waiting", 2.0);
        signal(*server.processes().last().unwrap(), libc::SIGTERM);
        wait_until("the note", || server.log().contains("stopping, with 3 answers"));
        assert!(TcpStream::connect(&server.address).is_err());
        drop(first);
        assert_eq!(
            waiting.map(|socket| Response::read(socket).gist().1),
            [[1, 20], [1, 20]].map(|usage| usage.map(|n| json!(n)))
        );
        assert!(server.ended().success(), "{}", server.log());
    }
}

#[test]
fn oracle_an_idle_server_outlasts_the_timeout_without_burning_a_core() {
    let model = Scratch::new();
    for server in Server::of_two_ranks(&model, "--timeout 3") {
        let ticks = || {
            server
                .processes()
                .into_iter()
                .flat_map(|id| [14, 15].map(|field| stat(id, field).unwrap()))
                .sum::<u64>()
        };
        server.wait_for("warm", 1.0);
        let before = ticks();
        thread::sleep(Duration::from_secs(4));
        // A busy core would take 400.
        assert!(ticks() - before < 60, "{} ticks", ticks() - before);
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": [1]})).status, 200);
    }
}

#[cfg(feature = "mpi")]
#[test]
fn oracle_a_rank_that_dies_or_freezes_ends_an_idle_job_with_its_name() {
    let model = Scratch::new();
    for fate in [libc::SIGKILL, libc::SIGSTOP] {
        let mut server = Server::start(super::serve(
            crate::support::mpirun(2, super::command_line()),
            &model,
            "--timeout 3",
        ));
        assert_eq!(server.post(COMPLETIONS, &json!({"prompt": [1]})).status, 200);
        signal(server.processes()[1], fate);
        assert!(!server.ended().success() && server.log().contains("rank 1"), "{}", server.log());
    }
}
