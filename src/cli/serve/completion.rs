//! Following a request through the engine, for one response or for a stream of server-sent events.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Instant,
};

use hyper::body::{Body, Bytes, Frame};
use serde::Serialize;
use shardstep::models::Prompt;
use tokio::sync::mpsc;

use super::{
    Server,
    queue::Ticket,
    refusal::{Outcome, Refusal},
    reply::{self, Progress, Reply},
    request::{Endpoint, Order},
};
use crate::cli::answer::Answer;

/// So many chunks may wait for the socket.
const BUFFERED_CHUNKS: usize = 16;

/// A request under way.
struct Run<'a> {
    server: &'a Server,
    ticket: Ticket<'a>,
    choices: Vec<Progress<'a>>,
    unfinished: usize,
    start: Instant,
    has_token: bool,
}

impl<'a> Run<'a> {
    fn new(server: &'a Server, order: &Order) -> Self {
        let ticket = server.queue.submit(order.prompts.clone());
        // A completion goes on from its prompt, with a space where one belongs. A message stands alone.
        let begin = |prompt: &Prompt| {
            let context = if order.endpoint == Endpoint::Chat { &[] } else { &prompt.ids[..] };
            Progress::new(Answer::new(server.tokenizer.as_ref(), context, &order.stops))
        };
        let choices = Vec::from_iter(order.prompts.iter().map(begin));
        Run { server, ticket, unfinished: choices.len(), choices, start: Instant::now(), has_token: false }
    }

    /// Waits until a choice has news, and gives its index. There is none when all have ended.
    async fn advance(&mut self) -> Outcome<Option<usize>> {
        while self.unfinished > 0 {
            let (index, event) = self.ticket.next().await?;
            let Progress { answer, cached_tokens, .. } = &mut self.choices[index];
            if answer.stop.is_some() {
                continue;
            }
            if !std::mem::replace(&mut self.has_token, true) {
                self.server.metrics.first_token.observe(self.start.elapsed());
            }
            if answer.ids.is_empty() {
                *cached_tokens = event.cached_tokens;
            }
            if answer.record(event).map_err(Refusal::internal)? {
                self.ticket.cancel(index);
            }
            answer.check(index + 1, self.server.dtype).map_err(Refusal::internal)?;
            self.unfinished -= usize::from(answer.stop.is_some());
            if answer.stop.is_some() || !answer.text.is_empty() {
                return Ok(Some(index));
            }
        }
        self.server.metrics.duration.observe(self.start.elapsed());
        Ok(None)
    }
}

/// The JSON of a whole completion. If the client leaves, this future is dropped, and with it the ticket.
pub async fn whole(server: &Server, order: Order) -> Outcome<String> {
    let (mut run, reply) = (Run::new(server, &order), Reply::new(server, &order));
    while run.advance().await?.is_some() {}
    // Many log-probabilities take long enough to hold up the streams that share this thread.
    let mut write = || {
        let choices = run.choices.iter_mut().enumerate().map(|(index, choice)| reply.choice(index, choice));
        let completion =
            reply.completion(choices.collect::<Outcome<_>>()?, Some(reply::usage(&order, &run.choices)));
        serde_json::to_string(&completion).map_err(Refusal::internal)
    };
    if order.prompts[0].sampling.logprobs.is_some() { tokio::task::block_in_place(write) } else { write() }
}

/// The body of a streamed response. Dropping it ends the request.
pub struct EventStream(mpsc::Receiver<Bytes>);

impl Body for EventStream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|chunk| chunk.map(|chunk| Ok(Frame::data(chunk))))
    }
}

pub fn streamed(server: Arc<Server>, order: Order) -> EventStream {
    let (sender, chunks) = mpsc::channel(BUFFERED_CHUNKS);
    tokio::spawn(async move {
        let outcome = tokio::select! {
            outcome = stream(&server, order, &sender) => outcome,
            () = sender.closed() => return,
        };
        match outcome {
            Ok(()) => drop(sender.send("data: [DONE]\n\n".into()).await),
            Err(refusal) => drop(send(&sender, &refusal.body()).await),
        }
    });
    EventStream(chunks)
}

async fn stream(server: &Server, order: Order, sender: &mpsc::Sender<Bytes>) -> Outcome {
    let (mut run, reply) = (Run::new(server, &order), Reply::new(server, &order));
    while let Some(index) = run.advance().await? {
        send(sender, &reply.completion(vec![reply.choice(index, &mut run.choices[index])?], None)).await?;
    }
    if order.streams_usage {
        send(sender, &reply.completion(Vec::new(), Some(reply::usage(&order, &run.choices)))).await?;
    }
    Ok(())
}

async fn send(sender: &mpsc::Sender<Bytes>, data: &impl Serialize) -> Outcome {
    let json = serde_json::to_string(data).map_err(Refusal::internal)?;
    sender.send(format!("data: {json}\n\n").into()).await.map_err(Refusal::internal)
}
