//! The status words in host memory through which kernels report faults.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
    sync::atomic::{AtomicI64, Ordering},
};

use shardstep_collectives::Watch;
use shardstep_device::{Address, Gpu, HostMemory};
use shardstep_launch::Rank;

use crate::error::{Error, Result};

const PAGE_WORDS: usize = 256;
/// A status, which a fault sets to its number plus 1, and the index that caused that.
type Word = [AtomicI64; 2];
/// The status with which the host ends the loops of a job that has failed.
pub(super) const STOPPED: i32 = -1;

/// A word for each distinct list of messages. It outlives its programs, whose work may end after they do.
pub(super) struct Faults {
    gpu: Gpu,
    pages: RefCell<Vec<HostMemory>>,
    messages: RefCell<Vec<Vec<String>>>,
}

impl Faults {
    pub fn new(gpu: Gpu, rank: &Rank) -> Rc<Self> {
        let faults = Rc::new(Faults { gpu, pages: RefCell::default(), messages: RefCell::default() });
        rank.watch(Rc::new(LoopStopper(Rc::downgrade(&faults))));
        faults
    }

    /// The address of the word for a program whose faults have these `messages`.
    pub fn register(&self, messages: &[String]) -> Result<Address> {
        let (mut pages, mut all) = (self.pages.borrow_mut(), self.messages.borrow_mut());
        let word = all.iter().position(|known| known == messages).unwrap_or(all.len());
        if word == pages.len() * PAGE_WORDS {
            pages.push(HostMemory::new(&self.gpu, PAGE_WORDS * size_of::<Word>())?);
        }
        if word == all.len() {
            all.push(messages.to_vec());
        }
        Ok(pages[word / PAGE_WORDS].address() + (word % PAGE_WORDS * size_of::<Word>()) as Address)
    }

    /// Fails if any kernel has reported a fault. A fault stays, since later work may have used its garbage.
    pub fn check(&self) -> Result {
        for (word, messages) in self.messages.borrow().iter().enumerate() {
            let [status, index] =
                self.with_word(word, |word| word.each_ref().map(|part| part.load(Ordering::Acquire)));
            if status > 0 {
                return Err(Error::of_index(index, messages, status as usize - 1));
            }
        }
        Ok(())
    }

    fn with_word<T>(&self, word: usize, work: impl FnOnce(&Word) -> T) -> T {
        let page = self.pages.borrow()[word / PAGE_WORDS].as_ptr().cast::<Word>();
        // SAFETY: the word is aligned and inside the page, and the host uses it only as atomics.
        work(unsafe { &*page.add(word % PAGE_WORDS) })
    }
}

/// Ends the loops of a job that has failed, which would otherwise run on to their limits.
struct LoopStopper(Weak<Faults>);

impl Watch for LoopStopper {
    fn check(&self) -> shardstep_collectives::Result {
        Ok(())
    }

    fn abort(&self) {
        let Some(faults) = self.0.upgrade() else { return };
        for word in 0..faults.messages.borrow().len() {
            faults.with_word(word, |[status, _]| status.store(STOPPED.into(), Ordering::Release));
        }
    }
}
