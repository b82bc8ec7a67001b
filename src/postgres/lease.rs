//! Keeps the number of connections for one purpose small, however many tasks need one.
//!
//! A task keeps its connection while nobody waits, and otherwise closes it as soon as it can, so none is ever shared.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::{Error, Result};

/// One database's, so that connections which hang there keep no other database waiting.
#[derive(Clone, Debug)]
pub struct Pools {
    pub backfills: Arc<Slots>,
    /// For history and deferred subscriptions.
    pub endpoints: Arc<Slots>,
}

impl Default for Pools {
    fn default() -> Self {
        Self { backfills: Slots::new(4).into(), endpoints: Slots::new(8).into() }
    }
}

#[derive(Debug)]
pub struct Slots {
    free: Arc<Semaphore>,
    /// Has a receiver for each task that waits.
    waiting: watch::Sender<()>,
    announced: watch::Sender<()>,
}

impl Slots {
    fn new(count: usize) -> Self {
        Self {
            free: Semaphore::new(count).into(),
            waiting: watch::Sender::default(),
            announced: watch::Sender::default(),
        }
    }

    fn is_wanted(&self) -> bool {
        self.waiting.receiver_count() > 0
    }

    /// Completes when some task waits for a slot.
    pub async fn wanted(&self) {
        let _ = self.announced.subscribe().wait_for(|()| self.is_wanted()).await;
    }

    async fn take(&self) -> Result<OwnedSemaphorePermit> {
        if let Ok(slot) = self.free.clone().try_acquire_owned() {
            return Ok(slot);
        }
        let _waiting = self.waiting.subscribe();
        self.announced.send_replace(());
        self.free.clone().acquire_owned().await.map_err(|closed| Error::Lost(closed.to_string()))
    }
}

pub struct Lease<T> {
    slots: Arc<Slots>,
    held: Option<(T, OwnedSemaphorePermit)>,
}

impl<T> Lease<T> {
    pub fn new(slots: &Arc<Slots>) -> Self {
        Self { slots: slots.clone(), held: None }
    }

    /// Gives way first if others wait.
    pub async fn get(&mut self, connect: impl Future<Output = Result<T>>) -> Result<&mut T> {
        let held = match self.held.take().filter(|_| !self.slots.is_wanted()) {
            Some(held) => held,
            None => {
                let slot = self.slots.take().await?;
                (connect.await?, slot)
            }
        };
        Ok(&mut self.held.insert(held).0)
    }

    pub fn release(&mut self) {
        self.held = None;
    }

    /// Waits for something that needs no connection.
    pub async fn idle<U>(&mut self, wait: impl Future<Output = U>) -> U {
        let mut wait = std::pin::pin!(wait);
        tokio::select! {
            biased;
            () = self.slots.wanted() => self.release(),
            done = &mut wait => return done,
        }
        wait.await
    }
}
