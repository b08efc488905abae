//! Downloading by name, from a hub of the test's own.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{assert_refused, generate, launchers, list, new_ids};
use crate::{
    models::{greedy_cases, tiny},
    support::{compile_library, oracle},
};

const MODEL: &str = "owner/tiny";
/// A repository with a peft adapter beside the weights, and one with nothing else.
const ADAPTED: &str = "owner/adapted";
const ADAPTER: &str = "owner/adapter";
/// Its weights are in Xet storage, which never answers.
const STALLED: &str = "owner/stalled";
/// The oracle's adapter, whose base is on no hub.
const LORA: &str = "owner/lora";
const TOKEN: &str = "a-made-up-token";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Serves the oracle's `llama_bf16`, which has several files, to clients that have the token.
struct Hub {
    endpoint: String,
    /// The method and the file of each request so far.
    requests: Arc<Mutex<Vec<(String, String)>>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub =
            Hub { endpoint: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = hub.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let requests = requests.clone();
                thread::spawn(move || answer(&stream.unwrap(), &requests));
            }
        });
        hub
    }

    /// Points `command` at this hub, and at the cache in `home`.
    fn serve<'a>(&self, command: &'a mut Command, home: &Path) -> &'a mut Command {
        for name in [
            "HF_HUB_CACHE",
            "HUGGINGFACE_HUB_CACHE",
            "HF_HUB_OFFLINE",
            "TRANSFORMERS_OFFLINE",
            "HF_TOKEN_PATH",
            "HUGGING_FACE_HUB_TOKEN",
            "HF_XET_CACHE",
        ] {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", home).env("HF_TOKEN", TOKEN);
        command.env("NO_PROXY", "127.0.0.1").env("no_proxy", "127.0.0.1")
    }

    fn take_requests(&self) -> Vec<(String, String)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    fn take_downloads(&self) -> Vec<String> {
        self.take_requests().into_iter().filter(|(method, _)| method == "GET").map(|(_, file)| file).collect()
    }
}

fn answer(mut stream: &TcpStream, requests: &Mutex<Vec<(String, String)>>) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else { panic!("not HTTP: {head:?}") };
    let file = path.rsplit('/').next().unwrap();
    requests.lock().unwrap().push((method.into(), file.into()));
    if path.starts_with("/xet/") {
        // This waits until the client hangs up.
        return drop(std::io::copy(&mut stream, &mut std::io::sink()));
    }
    let is_in = |models: &[&str]| models.iter().any(|model| path.starts_with(&format!("/{model}/resolve/")));
    let (status, body) = match fs::read(tiny("llama_bf16").join(file)) {
        _ if !head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}"))) => {
            ("401 Unauthorized", Vec::new())
        }
        _ if is_in(&[LORA])
            && let Ok(body) = fs::read(oracle().join("tuning/adapter").join(file)) =>
        {
            ("200 OK", body)
        }
        Ok(body) if is_in(&[MODEL, ADAPTED, STALLED]) => ("200 OK", body),
        _ if file == "adapter_config.json" && is_in(&[ADAPTED, ADAPTER]) => ("200 OK", b"{}".into()),
        _ if path.contains("/xet-read-token/") => {
            let storage = format!("http://{}/xet", stream.local_addr().unwrap());
            ("200 OK", json!({"casUrl": storage, "accessToken": TOKEN, "exp": u32::MAX}).to_string().into())
        }
        _ => ("404 Not Found", Vec::new()),
    };
    let length = body.len();
    let is_in_xet = is_in(&[STALLED]) && file.ends_with(".safetensors");
    let xet = if is_in_xet { format!("X-Xet-Hash: {}\r\n", "1".repeat(64)) } else { String::new() };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Length: {length}\r\nETag: \"{file}\"\r\n\
         {xet}X-Repo-Commit: {COMMIT}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat()).unwrap();
}

#[test]
fn oracle_a_job_downloads_each_file_once_and_then_works_offline() {
    let (hub, (prompts, answers)) = (Hub::start(), greedy_cases(&tiny("llama_bf16")));
    for launcher in launchers() {
        let home = tempfile::tempdir().unwrap();
        let run = |offline: &str| {
            let mut command = launcher();
            command.args(["--model", MODEL, "--device", "cpu", "--dtype", "f32", "--max-new-tokens", "3"]);
            hub.serve(&mut command, home.path()).env("HF_HUB_OFFLINE", offline);
            assert_eq!(new_ids(command.args(["--prompt-ids", &list(&prompts[0])])), [&answers[0][..3]]);
        };
        run("0");
        let mut downloads = hub.take_downloads();
        downloads.sort();
        assert!(downloads.windows(2).all(|pair| pair[0] != pair[1]), "{downloads:?}");
        assert!(!downloads.iter().any(|file| file.starts_with("expected")), "{downloads:?}");
        assert!(
            home.path().join("hub/models--owner--tiny/snapshots").join(COMMIT).join("config.json").exists()
        );
        run("0");
        assert_eq!(hub.take_downloads(), [""; 0]);
        run("1");
        assert_eq!(hub.take_requests(), []);
    }
}

#[test]
fn oracle_explain_downloads_only_the_config() {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    for offline in ["0", "1"] {
        let mut command =
            super::with(Command::new(crate::support::command_line()), ["explain", "--model", MODEL]);
        hub.serve(&mut command, home.path()).env("HF_HUB_OFFLINE", offline);
        assert!(crate::support::output_of(&mut command).contains("\nmesh tp=1\n"));
    }
    assert_eq!(hub.take_downloads(), ["config.json"]);
}

#[test]
fn oracle_a_model_that_cannot_be_downloaded_is_refused() {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    let check = |model: &str, (name, value): (&str, &str), cause: &str| {
        assert_refused(
            hub.serve(generate(model).args(["--prompt-ids", "1"]), home.path()).env(name, value),
            cause,
        );
    };
    check(MODEL, ("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE is set");
    check(MODEL, ("TRANSFORMERS_OFFLINE", "1"), "TRANSFORMERS_OFFLINE is set");
    assert_eq!(hub.take_requests(), []);
    check(MODEL, ("HF_TOKEN", ""), "set HF_TOKEN");
    check("owner/other", ("HF_TOKEN", TOKEN), "the hub has no model of that name");

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = generate(MODEL);
    hub.serve(&mut command, home.path())
        .env("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()));
    assert_refused(
        command.env("HF_HUB_DOWNLOAD_TIMEOUT", "0.2").args(["--prompt-ids", "1"]),
        "the hub was silent",
    );
}

#[test]
fn oracle_the_older_name_of_the_token_is_read() {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    let mut command = generate(MODEL);
    hub.serve(&mut command, home.path()).env_remove("HF_TOKEN").env("HUGGING_FACE_HUB_TOKEN", TOKEN);
    assert_eq!(new_ids(command.args(["--prompt-ids", "1", "--max-new-tokens", "1"]))[0].len(), 1);
}

#[test]
fn oracle_an_adapter_that_we_lack_is_refused_before_any_weights_arrive() {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    for (model, offline) in [(ADAPTED, "0"), (ADAPTED, "1"), (ADAPTER, "0"), (ADAPTER, "1")] {
        let mut command = generate(model);
        hub.serve(&mut command, home.path()).env("HF_HUB_OFFLINE", offline);
        assert_refused(command.args(["--prompt-ids", "1"]), "`peft_type` is null");
    }
    assert!(!hub.take_downloads().iter().any(|file| file.contains("safetensors")));
}

#[test]
fn oracle_an_adapter_is_downloaded_and_cached() {
    let (hub, home, folder) = (Hub::start(), tempfile::tempdir().unwrap(), oracle().join("tuning"));
    let expected = &crate::models::json(folder.join("expected.json"))["adapter"];
    for offline in ["0", "1"] {
        let mut command = generate(LORA);
        hub.serve(&mut command, home.path()).env("HF_HUB_OFFLINE", offline).current_dir(&folder);
        let prompt = super::list(&crate::models::ids(&expected["prompts"][0]));
        let found = new_ids(command.args(["--prompt-ids", &prompt, "--max-new-tokens", "16"]));
        assert_eq!(json!(found[0]), expected["greedy"][0]);
    }
}

#[test]
fn oracle_a_stalled_xet_transfer_times_out() {
    let (hub, home, start) = (Hub::start(), tempfile::tempdir().unwrap(), Instant::now());
    let mut command = generate(STALLED);
    hub.serve(&mut command, home.path()).env("HF_HUB_DOWNLOAD_TIMEOUT", "5");
    assert_refused(
        command.args(["--prompt-ids", "1"]),
        &format!(".safetensors of {STALLED}: the hub was silent"),
    );
    assert!(hub.take_downloads().iter().any(|file| file.starts_with("1111")), "Xet was never asked");
    assert!(start.elapsed() < Duration::from_secs(60));
}

#[test]
fn oracle_a_cache_without_flock_gets_a_remedy_and_is_still_read() {
    let (hub, home) = (Hub::start(), tempfile::tempdir().unwrap());
    let library = home.path().join("no_flock.so");
    compile_library(
        "#include <errno.h>\nint flock(int file, int how) { errno = ENOSYS; return -1; }",
        &library,
    );
    let command = || {
        let mut command = super::with(generate(MODEL), ["--prompt-ids", "1", "--max-new-tokens", "1"]);
        hub.serve(&mut command, home.path());
        command
    };
    assert_refused(command().env("LD_PRELOAD", &library), "with flock: set HF_HUB_CACHE");
    let answer = new_ids(&mut command());
    assert_eq!(new_ids(command().env("LD_PRELOAD", &library).env("HF_HUB_OFFLINE", "1")), answer);
}
