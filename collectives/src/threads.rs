//! The transport between ranks that are threads of one process.

use std::sync::mpsc::{Receiver, Sender, channel};

use crate::mailbox::{Kind, Mailbox, Message, Transport};

/// A mailbox for each of `size` threads, in rank order.
pub fn connect(size: usize) -> Vec<Mailbox> {
    let (senders, receivers): (Vec<_>, Vec<_>) = (0..size).map(|_| channel()).unzip();
    let channels = |rank, receiver| Box::new(Channels { rank, senders: senders.clone(), receiver });
    receivers
        .into_iter()
        .enumerate()
        .map(|(rank, receiver)| Mailbox::new(rank, size, channels(rank, receiver)))
        .collect()
}

struct Channels {
    rank: usize,
    senders: Vec<Sender<(usize, Message)>>,
    receiver: Receiver<(usize, Message)>,
}

impl Transport for Channels {
    fn send(&mut self, to: usize, message: Message) {
        // A rank that is gone has said so, and whoever waits for it will report that.
        let _ = self.senders[to].send((self.rank, message));
    }

    fn receive(&mut self) -> Option<(usize, Message)> {
        self.receiver.try_recv().ok()
    }

    fn undelivered(&mut self) -> Option<usize> {
        None
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        let farewell = Message::new(Kind::Exited, "", &[]);
        (0..self.senders.len()).for_each(|rank| self.send(rank, farewell.clone()));
    }
}
