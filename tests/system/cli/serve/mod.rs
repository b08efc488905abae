//! `shardstep serve`, as its clients see it.

mod answers;
mod lifetime;
mod limits;
mod soak;

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Scratch, with};
use crate::support::command_line;

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";
const HEADERS: &str = "Host: localhost\r\nContent-Type: application/json\r\n";
const PATIENCE: Duration = Duration::from_secs(120);

/// A running server whose model is called `tiny`. Dropping it ends it.
struct Server {
    child: Child,
    address: String,
    log: NamedTempFile,
}

fn serve(mut command: Command, model: &Scratch, flags: &str) -> Command {
    command.args(["serve", "--device", "cpu", "--model-name", "tiny", "--model"]).arg(model.path());
    command.args(flags.split_whitespace()).env_remove("SHARDSTEP_API_KEY");
    command
}

impl Server {
    fn new(model: &Scratch, flags: &str) -> Self {
        Server::start(serve(Command::new(command_line()), model, flags))
    }

    /// One of two ranks for each way to start them, one after the other.
    fn of_two_ranks(model: &Scratch, flags: &str) -> impl Iterator<Item = Self> {
        let commands = [
            with(serve(Command::new(command_line()), model, flags), ["--ranks", "2"]),
            #[cfg(feature = "mpi")]
            serve(crate::support::mpirun(2, command_line()), model, flags),
        ];
        commands.into_iter().map(Server::start)
    }

    fn start(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.args(["--port", "0"]).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let mut server = Server { child: command.spawn().unwrap(), address: String::new(), log };
        let mut line = String::new();
        BufReader::new(server.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        server.address = line
            .trim()
            .strip_prefix("listening on http://")
            .unwrap_or_else(|| panic!("{}", server.log()))
            .into();
        server
    }

    fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// A connection on which `bytes` were sent.
    fn open(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.write_all(bytes.as_bytes()).unwrap();
        socket
    }

    fn send(&self, start: &str, headers: &str, body: &str) -> TcpStream {
        let length = body.len();
        self.open(&format!(
            "{start} HTTP/1.1\r\n{headers}Connection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        ))
    }

    fn begin(&self, path: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), HEADERS, &body.to_string())
    }

    fn post(&self, path: &str, body: &Value) -> Response {
        Response::read(self.begin(path, body))
    }

    fn get(&self, path: &str) -> Response {
        Response::read(self.send(&format!("GET {path}"), HEADERS, ""))
    }

    fn metric(&self, name: &str) -> f64 {
        let (text, start) = (self.get("/metrics").body, format!("shardstep_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).expect(&text).parse().unwrap()
    }

    #[track_caller]
    fn wait_for(&self, metric: &str, value: f64) {
        wait_until(metric, || self.metric(metric) == value);
    }

    #[track_caller]
    fn wait_until_idle(&self) {
        for metric in ["answers_admitted", "answers_running", "answers_waiting", "cache_used_tokens"] {
            self.wait_for(metric, 0.0);
        }
    }

    /// The process of each rank, in order, or the one whose threads they are.
    fn processes(&self) -> Vec<u32> {
        let ids = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut children = Vec::from_iter(ids.filter(|&id| stat(id, 4) == Some(self.child.id().into())));
        let is_first = |id: &u32| {
            let variables = fs::read(format!("/proc/{id}/environ")).unwrap_or_default();
            variables.split(|&byte| byte == 0).any(|variable| variable == b"OMPI_COMM_WORLD_RANK=0")
        };
        children.sort_by_key(|id| !is_first(id));
        if children.is_empty() { vec![self.child.id()] } else { children }
    }

    fn ended(&mut self) -> ExitStatus {
        wait_until("the end", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.processes().into_iter().for_each(|id| signal(id, libc::SIGKILL));
            self.child.wait().unwrap();
        }
    }
}

/// A field of a process's `stat`, by its number in proc(5).
fn stat(process: u32, field: usize) -> Option<u64> {
    fs::read_to_string(format!("/proc/{process}/stat"))
        .ok()?
        .rsplit_once(") ")?
        .1
        .split(' ')
        .nth(field - 3)?
        .parse()
        .ok()
}

fn signal(process: u32, signal: i32) {
    // SAFETY: the call takes no pointers.
    unsafe { libc::kill(process as i32, signal) };
}

#[track_caller]
fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_done() {
        assert!(start.elapsed() < PATIENCE, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Debug)]
struct Response {
    status: u16,
    body: String,
}

impl Response {
    fn read(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect(&text);
        // JSON has no raw carriage returns, so lines are a chunk's size and its data in turn.
        let body = if head.contains("chunked") {
            body.split("\r\n").skip(1).step_by(2).collect()
        } else {
            body.into()
        };
        Response { status: head[9..12].parse().unwrap(), body }
    }

    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect(&self.body).split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The text and the `finish_reason` of each choice, and the tokens in and out, whether it was streamed or not.
    #[track_caller]
    fn gist(&self) -> (Vec<(String, Value)>, [Value; 2]) {
        let parts = if self.body.starts_with("data: ") { self.chunks() } else { vec![self.json()] };
        let mut choices: Vec<(String, Value)> = Vec::new();
        for choice in parts.iter().flat_map(|part| part["choices"].as_array().unwrap()) {
            let index = choice["index"].as_u64().unwrap() as usize;
            choices.resize(choices.len().max(index + 1), Default::default());
            let texts = [&choice["text"], &choice["message"]["content"], &choice["delta"]["content"]];
            assert!(choices[index].1.is_null(), "a chunk follows the last: {}", self.body);
            choices[index].0.extend(texts.into_iter().filter_map(Value::as_str));
            choices[index].1 = choice["finish_reason"].clone();
        }
        (
            choices,
            ["prompt_tokens", "completion_tokens"].map(|name| parts.last().unwrap()["usage"][name].clone()),
        )
    }

    #[track_caller]
    fn assert_refused(&self, status: u16, cause: &str) {
        let error = &serde_json::from_str::<Value>(&self.body).expect(&self.body)["error"];
        assert!(
            self.status == status && error["message"].as_str().unwrap().contains(cause),
            "{self:?} lacks {cause:?}"
        );
    }
}

/// `body` with further `fields`.
fn and(body: &Value, fields: Value) -> Value {
    Value::from_iter([body, &fields].into_iter().flat_map(|part| part.as_object().unwrap().clone()))
}

fn streamed(body: &Value) -> Value {
    and(body, json!({"stream": true, "stream_options": {"include_usage": true}}))
}

/// A model, and a request to it that would take many minutes.
fn endless() -> (Scratch, Value) {
    let model = Scratch::new();
    model.configure("max_position_embeddings", 100_000);
    (model, json!({"prompt": [5], "max_tokens": 99_000, "ignore_eos": true}))
}
