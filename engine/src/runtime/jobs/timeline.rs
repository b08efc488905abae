//! All ranks' spans as one file in Chrome's trace format, which Perfetto opens.

use std::{
    fmt::Debug,
    fs::File,
    io::Write,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::Instant,
};

use serde_json::{Map, Value, json};
use tracing::{
    Level, Metadata, Subscriber,
    field::Field,
    span::{Attributes, Id},
};
use tracing_subscriber::{
    Layer, Registry,
    layer::{Context, SubscriberExt},
    registry::LookupSpan,
};

use crate::{
    error::{Error, Result},
    runtime::pools::pool::Pool,
};

/// A rank keeps its spans in memory, at about 200 bytes each.
const MOST_SPANS: usize = 500_000;

/// Runs `work`, and then has rank 0 write every rank's spans to `path`, or its own if the job has failed.
/// All ranks call this together.
pub(super) fn record<T>(pool: &Pool, path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let unwritable = |cause| Error::new(format!("cannot write the timeline to {}: {cause}", path.display()));
    let mut file = None;
    pool.ranks.do_on_first_rank(|| File::create(path).map(|made| file = Some(made)).map_err(unwritable))?;
    // The ranks leave that call together, which aligns clocks that hosts do not share.
    let (rank, events) = (pool.rank(), Arc::new(Mutex::new(Vec::new())));
    let recorder = Recorder { rank, start: Instant::now(), events: events.clone() };
    let result = tracing::subscriber::with_default(Registry::default().with(recorder), work);

    let mut events = std::mem::take(&mut *events.lock().unwrap_or_else(PoisonError::into_inner));
    let cut = if events.len() == MOST_SPANS { format!(", first {MOST_SPANS} spans") } else { String::new() };
    events.push(json!({"ph": "M", "name": "process_name", "pid": rank, "args": {"name": format!("rank {rank}{cut}")}}).to_string());
    let own = events.join(",\n").into_bytes();
    let gather = || pool.ranks.patiently(|| pool.ranks.gather("the end of the job", &own));
    let (result, all) = match result.and_then(|value| Ok((value, gather()?))) {
        Ok((value, all)) => (Ok(value), all),
        Err(error) => (Err(error), vec![own]),
    };
    let text = || [b"{\"traceEvents\": [\n", &all.join(&b",\n"[..])[..], b"\n]}\n"].concat();
    let written = file.map_or(Ok(()), |mut file| file.write_all(&text()).map_err(unwritable));
    result.and_then(|value| written.map(|()| value))
}

/// Turns each span into a line of JSON when it ends.
struct Recorder {
    rank: usize,
    start: Instant,
    events: Arc<Mutex<Vec<String>>>,
}

/// A span that has not ended.
struct Open {
    fields: Map<String, Value>,
    start: Instant,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        metadata.is_span() && *metadata.level() <= Level::DEBUG
    }

    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut fields = Map::new();
        attributes.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name().into(), format!("{value:?}").into());
        });
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(Open { fields, start: Instant::now() });
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        let end = Instant::now();
        let Some(span) = context.span(&id) else { return };
        let Some(Open { fields, start }) = span.extensions_mut().remove() else { return };
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        if events.len() < MOST_SPANS {
            let [ts, dur] = [start - self.start, end - start].map(|time| time.as_nanos() as f64 / 1e3);
            let (name, pid) = (span.name(), self.rank);
            events.push(json!({"ph": "X", "name": name, "pid": pid, "tid": pid, "ts": ts, "dur": dur, "args": fields}).to_string());
        }
    }
}
