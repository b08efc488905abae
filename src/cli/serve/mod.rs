//! `shardstep serve`: its flags, and what each rank does with them. Only rank 0 speaks HTTP.

mod completion;
mod connections;
mod fields;
mod guard;
mod metrics;
mod queue;
mod refusal;
mod reply;
mod request;
mod routes;

use std::{
    net::TcpListener,
    path::Path,
    thread,
    time::{Duration, SystemTime},
};

use clap::{Args, builder::NonEmptyStringValueParser};
use serde_json::json;
use shardstep::models::{Config, Files, Limits, Result, Tokenizer};
use shardstep::{DType, Job};

use self::{guard::Guard, metrics::Metrics, queue::Queue};
use super::{
    arguments::{Capacity, Common, Ranks, Running, byte_count, seconds},
    driver::{self, Driver},
    generate::DEFAULT_MESH,
    loading::{self, Loaded},
    output,
    sharing::from_first_rank,
    stopping::Signals,
};

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    ranks: Ranks,
    #[command(flatten)]
    running: Running,
    #[command(flatten)]
    capacity: Capacity,
    #[command(flatten)]
    http: Http,
}

#[derive(Args)]
#[command(next_help_heading = "HTTP")]
struct Http {
    /// The address to listen on; any but a loopback address needs --api-key or --allow-unauthenticated
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,
    /// The key that clients must send as a bearer token
    #[arg(long, value_name = "KEY", env = "SHARDSTEP_API_KEY", hide_env_values = true, value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Answer anyone who can reach --host, without a key
    #[arg(long)]
    allow_unauthenticated: bool,
    /// What clients call the model [default: --model as it was given]
    #[arg(long, value_name = "NAME")]
    model_name: Option<String>,
    /// The most answers that may wait beyond --max-running; further requests get the status 503
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: u32,
    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "8MiB", value_parser = byte_count)]
    max_body: usize,
    /// How long a client may take to send its headers or its body, or leave its answer unread
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    client_timeout: Duration,
}

/// What all requests share.
struct Server {
    name: String,
    /// When it started, in seconds since 1970.
    created: u64,
    config: Config,
    dtype: DType,
    tokenizer: Option<Tokenizer>,
    end_ids: Vec<u32>,
    /// The most tokens of a prompt with its answer.
    length: usize,
    max_body: usize,
    client_timeout: Duration,
    guard: Guard,
    queue: Queue,
    metrics: Metrics,
}

impl Serve {
    pub fn launch(&self) -> Result {
        let signals = Signals::take()?;
        self.common.run(self.running.apply(self.ranks.launch(DEFAULT_MESH)), |job| self.run(job, &signals))
    }

    fn run(&self, job: &Job, signals: &Signals) -> Result {
        let mut bound = None;
        from_first_rank(job, || self.http.bind().map(|socket| bound = Some(socket)))?;
        let source = self.common.find_model(job, Files::Weights, false)?;
        let (end_ids, limits) = (source.end_ids()?, self.capacity.apply(Limits::default()));
        // A large tokenizer takes a good part of a second, so it is read beside the weights.
        let folder = source.tokenizer_folder.clone();
        let mut reading = bound.map(|bound| (bound, thread::spawn(move || read_tokenizer(&folder))));
        loading::with_engine(job, (&self.common, &self.ranks), &source, &limits, |loaded| {
            let Loaded { job, mut engine, dtype, .. } = loaded;
            let (mut driver, orders, reports) = Driver::new();
            (driver.signals, driver.warms_up) = (signals.clone(), true);
            signals.begin_work();
            let mut serving = None;
            from_first_rank(job, || {
                let Some(((listener, guard), tokenizer)) = reading.take() else { return Ok(()) };
                let server = Server {
                    name: self.http.model_name.as_ref().unwrap_or(&self.common.source.model).clone(),
                    created: now(),
                    config: source.config.clone(),
                    dtype,
                    tokenizer: driver::joined(tokenizer.join())?,
                    end_ids,
                    length: engine.length(),
                    max_body: self.http.max_body,
                    client_timeout: self.http.client_timeout,
                    guard,
                    queue: Queue::new(
                        orders,
                        limits.running.saturating_add(self.http.max_queue as usize),
                        engine.statistics(),
                    ),
                    metrics: Metrics::default(),
                };
                let url = format!("http://{}", listener.local_addr()?);
                serving = Some(connections::start(listener, server, reports)?);
                let line = if self.common.json {
                    json!({"url": url}).to_string()
                } else {
                    format!("listening on {url}")
                };
                output::print(&(line + "\n"))
            })?;
            let driven = driver.run(job, &mut engine);
            serving.into_iter().for_each(|thread| driver::joined(thread.join()));
            driven
        })
    }
}

impl Http {
    fn bind(&self) -> Result<(TcpListener, Guard)> {
        let Http { host, port, .. } = self;
        let unusable = |error| format!("cannot listen on {host}, port {port}: {error}");
        let addresses =
            Vec::from_iter(std::net::ToSocketAddrs::to_socket_addrs(&(&**host, *port)).map_err(unusable)?);
        let is_local = addresses.iter().all(|address| address.ip().is_loopback());
        if !is_local && self.api_key.is_none() && !self.allow_unauthenticated {
            return Err(format!(
                "--host {host} lets other machines in; give --api-key or set SHARDSTEP_API_KEY, or else give --allow-unauthenticated"
            )
            .into());
        }
        let guard = match &self.api_key {
            Some(key) => Guard::Key(key.clone()),
            None if self.allow_unauthenticated => Guard::Open,
            None => Guard::Local(host.clone()),
        };
        Ok((connections::listen(&addresses).map_err(unusable)?, guard))
    }
}

/// Also reads the chat template, as the folder may change while the server runs. Without one, only chats are refused.
fn read_tokenizer(folder: &Path) -> Result<Option<Tokenizer>> {
    Ok(Tokenizer::read(folder)?.inspect(|tokenizer| drop(tokenizer.chat(&[]))))
}

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
