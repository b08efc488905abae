//! The command line, as a user runs it.

mod bad_input;
mod chat;
mod doctor;
mod explain;
#[cfg(feature = "hub")]
mod hub;
mod inside;
mod json_fields;
mod meshes;
mod output;
#[cfg(feature = "serve")]
mod serve;
mod settings;
mod stored;
mod text;
mod train;

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{
    models::{ids, json, tiny},
    support::{command_line, output_of},
};

/// A copy of the oracle's tiny Llama, with a tokenizer whose word `w7` has the id 7.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let scratch = Scratch(tempfile::tempdir().unwrap());
        for file in ["config.json", "model.safetensors"] {
            scratch.write(file, fs::read(tiny("llama").join(file)).unwrap());
        }
        let vocab: Map<_, _> =
            (0..scratch.size("vocab_size")).map(|id| (format!("w{id}"), id.into())).collect();
        let model = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "w0"});
        scratch.write(
            "tokenizer.json",
            json!({"pre_tokenizer": {"type": "Whitespace"}, "model": model}).to_string(),
        );
        scratch
    }

    /// The same with a chat template, in which `w1`, `w2` and `w3` begin the turns of the system, the user and the assistant.
    /// The variable `mood` comes first.
    fn chatty() -> Self {
        let template = "{{ mood }}{% for m in messages %} {{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[m.role] }} \
                        {{ m.content }}{% endfor %}{% if add_generation_prompt %} w3{% endif %}";
        let scratch = Scratch::new();
        scratch.write("chat_template.jinja", template);
        scratch
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path().join(file), contents).unwrap();
    }

    fn size(&self, field: &str) -> usize {
        json(self.path().join("config.json"))[field].as_u64().unwrap() as usize
    }

    fn configure(&self, field: &str, value: impl Into<Value>) {
        let mut config = json(self.path().join("config.json"));
        config[field] = value.into();
        self.write("config.json", config.to_string());
    }
}

/// The ways to start two ranks.
fn launchers() -> Vec<fn() -> Command> {
    vec![
        || with(Command::new(command_line()), ["generate", "--ranks", "2"]),
        #[cfg(feature = "mpi")]
        || with(crate::support::mpirun(2, command_line()), ["generate"]),
    ]
}

/// `shardstep generate` on one rank of the CPU.
fn generate(model: impl AsRef<Path>) -> Command {
    let mut command = with(Command::new(command_line()), ["generate", "--device", "cpu", "--model"]);
    command.arg(model.as_ref());
    command
}

fn with<const N: usize>(mut command: Command, arguments: [&str; N]) -> Command {
    command.args(arguments);
    command
}

fn list(ids: &[u32]) -> String {
    ids.iter().map(u32::to_string).collect::<Vec<_>>().join(",")
}

/// The text of `ids` for a [`Scratch`] model, each word after a space.
fn words(ids: &[u32]) -> String {
    ids.iter().map(|id| format!(" w{id}")).collect()
}

/// The lines that `command` prints with `--json`.
#[track_caller]
fn records(command: &mut Command) -> Vec<Value> {
    output_of(command.arg("--json")).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn new_ids(command: &mut Command) -> Vec<Vec<u32>> {
    records(command).iter().map(|record| ids(&record["ids"])).collect()
}

/// Checks that `command` fails with no result and one message, which has `cause` in it.
#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    let messages: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
    let clear = matches!(messages[..], [message] if message.contains(cause)) && !stderr.contains("panicked");
    let failed = matches!(status.code(), Some(1 | 2)) && stdout.is_empty();
    assert!(clear && failed, "{command:?} should fail with {cause:?}, but ended with {status}:\n{stderr}");
}
