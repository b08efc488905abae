//! Downloading the files that a model needs, and no others.

use std::{
    fs::{self, File},
    path::PathBuf,
    sync::mpsc::{self, Sender},
    thread,
    time::{Duration, Instant},
};

use hf_hub::{
    HFClient, HFClientSync, HFError,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};

use super::{ADAPTER, ADAPTER_WEIGHTS, Files, Repository, WEIGHT_INDEX, WEIGHTS, variable, weight_files};
use crate::{Result, config::Config, pretrained::Pretrained, progress};

const OPTIONAL_FILES: [&str; 6] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
];
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// Xet reports bytes only when a block of up to 64 MiB is whole, and begins with four blocks at once.
const XET_UNREPORTED_BYTES: u64 = 256 << 20;
/// So that a slow link is not taken for a stall, the patience counts again for each such part of them.
const XET_BYTES_PER_PATIENCE: u64 = 16 << 20;

impl Repository {
    /// Downloads what the cache lacks of `commit`, or else of the latest one, and returns that commit.
    pub(super) fn update(&self, commit: Option<&str>) -> Result<String> {
        if let Some(commit) = commit.and_then(|commit| self.cached(Some(commit))) {
            return Ok(commit);
        }
        let known = self.cached(commit);
        Downloader::new(self).and_then(|downloader| downloader.model(commit)).or_else(|error| {
            let commit = known.ok_or_else(|| error.to_string())?;
            eprintln!("note: using the cached {}, as it could not be updated: {error}", self.name);
            Ok(commit)
        })
    }

    /// Makes the ranks and jobs that share this cache take turns, so that each file is downloaded once.
    /// The wait ends, as a download that stalls gives up.
    fn lock(&self) -> Result<File> {
        let folder = self.cache.join(".locks").join(self.folder().file_name().unwrap_or_default());
        let cache = self.cache.display();
        let file = fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join("shardstep.lock")))
            .map_err(|error| format!("cannot write to the cache {cache}: {error}"))?;
        file.lock().map_err(|error| {
            format!(
                "cannot lock a file in the cache {cache}: {error}. Downloads need a file system with flock: set \
                 HF_HUB_CACHE to a folder on a local disk, or run `hf download {}` and then set HF_HUB_OFFLINE=1",
                self.name
            )
        })?;
        Ok(file)
    }
}

struct Downloader<'a> {
    repository: &'a Repository,
    client: HFClientSync,
    /// How long the hub may stay silent.
    patience: Duration,
    _lock: File,
}

impl<'a> Downloader<'a> {
    fn new(repository: &'a Repository) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let client =
            HFClient::builder().endpoint(&endpoint).cache_dir(&repository.cache).retry_max_attempts(3);
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
        let token = token.filter(|_| variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none());
        let client = token.into_iter().fold(client, |client, token| client.token(token));
        let client =
            client.build_sync().map_err(|error| format!("cannot use the hub at {endpoint}: {error}"))?;
        let patience = variable("HF_HUB_DOWNLOAD_TIMEOUT")
            .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok())
            .unwrap_or(DEFAULT_PATIENCE);
        Ok(Downloader { repository, client, patience, _lock: repository.lock()? })
    }

    fn model(&self, commit: Option<&str>) -> Result<String> {
        let name = &self.repository.name;
        let first = |file| self.file(commit.unwrap_or("main"), file).transpose();
        let mut snapshot = first("config.json")
            .or_else(|| first(ADAPTER))
            .ok_or_else(|| format!("there is no folder {name:?}, and the hub has no model of that name"))?
            .map_err(|error| format!("there is no folder {name:?}, and {error}"))?;
        let is_adapter = snapshot.ends_with(ADAPTER);
        snapshot.pop();
        if self.repository.wanted != Files::OfAnyModel && !is_adapter {
            Config::declared(&snapshot)?;
        }
        let commit = snapshot.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let wanted = if is_adapter { Files::Weights } else { self.repository.wanted };
        if wanted == Files::Config {
            return Ok(commit);
        }
        for file in OPTIONAL_FILES {
            self.file(&commit, file)?;
        }
        if wanted == Files::Tokenizer {
            return Ok(commit);
        }
        let has_adapter = self.file(&commit, ADAPTER)?.is_some();
        if has_adapter {
            Pretrained::check_adapter(&snapshot)?;
        }
        let has_weights =
            self.file(&commit, WEIGHTS)?.is_some() || self.file(&commit, WEIGHT_INDEX)?.is_some();
        if has_adapter {
            let missing = || format!("{name} on the hub has no {ADAPTER_WEIGHTS}");
            self.file(&commit, ADAPTER_WEIGHTS)?.ok_or_else(missing)?;
            if !has_weights {
                return Ok(commit);
            }
        }
        for file in weight_files(&snapshot)? {
            self.file(&commit, &file)?.ok_or_else(|| format!("{name} on the hub lacks its file {file}"))?;
        }
        Ok(commit)
    }

    /// The path of a file in the cache, or `None` if the model has no such file.
    fn file(&self, revision: &str, file: &str) -> Result<Option<PathBuf>> {
        if self.repository.folder().join(".no_exist").join(revision).join(file).exists() {
            return Ok(None);
        }
        let failed = |reason: &str| format!("cannot download {file} of {}: {reason}", self.repository.name);
        let stalled = |waited: Duration| {
            failed(&format!(
                "the hub was silent for {waited:.1?}; try again, or raise HF_HUB_DOWNLOAD_TIMEOUT"
            ))
        };
        match self.transfer(revision, file).map_err(stalled)? {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => Err(failed(
                "the hub denies access; check the name, or set HF_TOKEN if the model is private or gated",
            )
            .into()),
            Err(error) => Err(failed(&error.to_string()).into()),
        }
    }

    /// The client has no timeouts, so it runs on a thread that is left behind if no more bytes arrive.
    /// The outer error is how long they were waited for.
    fn transfer(&self, revision: &str, file: &str) -> Result<Result<PathBuf, HFError>, Duration> {
        let (sender, events) = mpsc::channel();
        let (owner, name) = hf_hub::split_id(&self.repository.name);
        let (model, revision, filename) =
            (self.client.model(owner, name), revision.to_owned(), file.to_owned());
        thread::spawn(move || {
            let request = model.download_file().filename(filename).revision(revision);
            let outcome = request.progress(Reporter(sender.clone())).send();
            sender.send(Event::Done(outcome)).ok();
        });
        let (mut bar, mut arrived, mut since, mut patience) = (None, 0, Instant::now(), self.patience);
        loop {
            let left = patience.checked_sub(since.elapsed()).ok_or(patience)?;
            match events.recv_timeout(left).map_err(|_| patience)? {
                Event::Done(outcome) => return Ok(outcome),
                Event::Progress { done, total, is_xet } => {
                    bar.get_or_insert_with(|| progress::bytes(file, total)).set_position(done);
                    // Xet reports ten times a second, whether or not bytes arrive.
                    if done > arrived {
                        (arrived, since) = (done, Instant::now());
                    }
                    if is_xet {
                        patience = xet_patience(self.patience, total.saturating_sub(done));
                    }
                }
            }
        }
    }
}

/// How long a Xet transfer that lacks `missing` bytes may report no new ones.
fn xet_patience(patience: Duration, missing: u64) -> Duration {
    patience.saturating_mul(1 + (missing.min(XET_UNREPORTED_BYTES) / XET_BYTES_PER_PATIENCE) as u32)
}

enum Event {
    Progress { done: u64, total: u64, is_xet: bool },
    Done(Result<PathBuf, HFError>),
}

struct Reporter(Sender<Event>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total, is_xet) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes, false)
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes, true),
            _ => return,
        };
        self.0.send(Event::Progress { done, total, is_xet }).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn xet_is_given_time_for_the_bytes_that_it_does_not_report() {
        let seconds = |missing| xet_patience(DEFAULT_PATIENCE, missing).as_secs();
        assert_eq!([0, 1 << 20, 64 << 20, u64::MAX].map(seconds), [30, 30, 150, 510]);
    }
}
