//! Messages between ranks, queued by sender, over any transport.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::pulse::Pulse;

/// What a message means. A rank ends its part in a job with exactly one `Done`, `Failed` or `Aborted`, whose
/// payload is what it was waiting for then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Part of the call that the label names.
    Data,
    Done,
    /// The sender failed before it heard of any other failure. The label is its error.
    Failed,
    /// The sender stopped because another rank failed.
    Aborted,
    /// The sender is gone for good.
    Exited,
    /// The sender's process runs. This is never queued.
    Alive,
}

/// A payload, a label, the label's length and a kind, in one run of bytes that receivers can share.
#[derive(Clone)]
pub(crate) struct Message(pub Arc<Vec<u8>>);

impl Message {
    const KINDS: [Kind; 6] = [Kind::Data, Kind::Done, Kind::Failed, Kind::Aborted, Kind::Exited, Kind::Alive];
    const TRAILER: usize = size_of::<u64>() + 1;

    pub fn new(kind: Kind, label: &str, payload: &[u8]) -> Self {
        let length = (label.len() as u64).to_le_bytes();
        Message(Arc::new([payload, label.as_bytes(), &length, &[kind as u8]].concat()))
    }

    pub fn kind(&self) -> Kind {
        Self::KINDS[usize::from(self.0[self.0.len() - 1])]
    }

    pub fn payload(&self) -> &[u8] {
        self.parts().0
    }

    pub fn label(&self) -> &[u8] {
        self.parts().1
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.label()).into_owned()
    }

    fn parts(&self) -> (&[u8], &[u8]) {
        let (body, trailer) = self.0.split_at(self.0.len() - Self::TRAILER);
        let length = u64::from_le_bytes(std::array::from_fn(|i| trailer[i]));
        body.split_at(body.len() - length as usize)
    }
}

/// Carries messages between ranks, in order for each pair. No call blocks.
pub(crate) trait Transport: Send {
    fn send(&mut self, to: usize, message: Message);
    /// The next message that has arrived, and its sender.
    fn receive(&mut self) -> Option<(usize, Message)>;
    /// A rank whose messages will only arrive if this rank goes on polling.
    fn undelivered(&mut self) -> Option<usize>;
}

/// A rank's connection to all the others. It can serve several jobs in turn.
#[derive(Clone)]
pub struct Mailbox {
    rank: usize,
    size: usize,
    queues: Arc<Mutex<Queues>>,
}

pub(crate) struct Queues {
    pub transport: Box<dyn Transport>,
    pub pulse: Pulse,
    by_sender: Vec<VecDeque<Message>>,
    /// How many of the queued messages are [`Kind::Failed`].
    failures: usize,
}

impl Mailbox {
    pub(crate) fn new(rank: usize, size: usize, transport: Box<dyn Transport>) -> Self {
        let pulse = Pulse::new(rank, size);
        let queues = Queues { transport, pulse, by_sender: vec![VecDeque::new(); size], failures: 0 };
        Mailbox { rank, size, queues: Arc::new(Mutex::new(queues)) }
    }

    /// The rank that this mailbox belongs to.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| rank != self.rank)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn send_to_others(&self, message: &Message) {
        let mut queues = self.lock();
        self.others().for_each(|rank| queues.transport.send(rank, message.clone()));
    }

    /// The queues, with everything that has arrived.
    pub(crate) fn collect(&self) -> MutexGuard<'_, Queues> {
        let mut queues = self.lock();
        queues.collect();
        queues
    }
}

impl Queues {
    pub fn collect(&mut self) {
        while let Some((sender, message)) = self.transport.receive() {
            self.pulse.hear(sender, message.kind());
            self.failures += usize::from(message.kind() == Kind::Failed);
            if message.kind() != Kind::Alive {
                self.by_sender[sender].push_back(message);
            }
        }
    }

    /// The lowest rank whose failure is queued, and its error.
    pub fn failure(&self) -> Option<(usize, String)> {
        if self.failures == 0 {
            return None;
        }
        self.by_sender.iter().enumerate().find_map(|(rank, queue)| {
            queue.iter().find(|message| message.kind() == Kind::Failed).map(|message| (rank, message.text()))
        })
    }

    /// The kind of the next message from `sender`.
    pub fn peek(&self, sender: usize) -> Option<Kind> {
        self.by_sender[sender].front().map(Message::kind)
    }

    /// Takes the next message from `sender`. [`Kind::Exited`] stays, because it holds for all later jobs.
    pub fn take(&mut self, sender: usize) -> Option<Message> {
        if self.peek(sender)? == Kind::Exited {
            return self.by_sender[sender].front().cloned();
        }
        let message = self.by_sender[sender].pop_front()?;
        self.failures -= usize::from(message.kind() == Kind::Failed);
        Some(message)
    }
}
