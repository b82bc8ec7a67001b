//! Keeps a task connected for each sender or listener: reads its secrets, backs off after a fault, and connects
//! anew when its configuration or a secret changes.

use std::collections::HashMap;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::{Fault, Secrets};
use crate::model::{Destination, EndpointId};

pub const GOODBYE_LIMIT: Duration = Duration::from_millis(500);

/// What a task connects to. A change to any of it takes a new connection.
#[derive(Clone, PartialEq)]
pub struct Target {
    name: String,
    destination: Result<Destination, String>,
    paused: bool,
}

impl Target {
    pub fn new(name: &str, destination: &Result<Destination, String>, paused: bool) -> Self {
        Self { name: name.into(), destination: destination.clone(), paused }
    }
}

/// What stays the same for as long as one connection lasts.
pub struct Attempt<'a> {
    pub destination: &'a Destination,
    pub paused: bool,
    pub secrets: &'a Secrets,
    /// Completes when the target is changed or removed, or a secret has been rotated.
    pub outdated: BoxFuture<'a, ()>,
    pub backoff: &'a mut Backoff,
}

pub trait Worker: Send + Sync + 'static {
    /// What the log calls it.
    const NOUN: &str;
    /// What outlasts a connection, for as long as the target stays the same.
    type Opened: Send;

    fn open(&self, destination: &Destination) -> Result<Self::Opened, Fault>;

    /// Returns without a fault only when the attempt is outdated, or wants a fresh connection.
    fn connect_and_serve(
        &self,
        opened: &mut Self::Opened,
        attempt: Attempt<'_>,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    fn disconnected(&self, fault: Option<Fault>);
}

#[derive(Default)]
pub struct Supervisor {
    targets: HashMap<EndpointId, watch::Sender<Target>>,
    tasks: JoinSet<()>,
}

impl Supervisor {
    pub fn configure<W: Worker>(
        &mut self,
        targets: impl Iterator<Item = (EndpointId, Target)>,
        threads: &Handle,
        worker: impl Fn(EndpointId) -> W,
    ) {
        while self.tasks.try_join_next().is_some() {}
        // A task ends when its sender is dropped, as those that stay in here are.
        let mut earlier = std::mem::take(&mut self.targets);
        for (id, target) in targets {
            let current = earlier.remove(&id).unwrap_or_else(|| {
                let (current, changes) = watch::channel(target.clone());
                self.tasks.spawn_on(keep_connected(worker(id), changes).in_current_span(), threads);
                current
            });
            if *current.borrow() != target {
                current.send_replace(target);
            }
            self.targets.insert(id, current);
        }
    }

    pub async fn close(mut self) {
        self.targets.clear();
        let _ = timeout(GOODBYE_LIMIT, self.tasks.join_all()).await;
    }
}

pub struct Backoff {
    delays: ExponentialBackoff,
    /// The last fault that was logged, so that an outage logs one line.
    logged: Option<String>,
}

impl Backoff {
    fn new() -> Self {
        let (least, most) = (Duration::from_millis(50), Duration::from_secs(2));
        let delays = ExponentialBuilder::new().with_min_delay(least).with_max_delay(most);
        Self { delays: delays.with_jitter().without_max_times().build(), logged: None }
    }

    /// For when a connection has done some work.
    pub fn reset(&mut self) {
        *self = Self::new();
    }
}

async fn keep_connected<W: Worker>(worker: W, mut changes: watch::Receiver<Target>) {
    let mut backoff = Backoff::new();
    while changes.has_changed().is_ok() {
        let Target { name, destination, paused } = changes.borrow_and_update().clone();
        let mut opened = destination.map_err(Fault).and_then(|it| Ok((worker.open(&it)?, it)));
        while let Ok(false) = changes.has_changed() {
            let outcome = async {
                let (opened, destination) = opened.as_mut().map_err(|fault| fault.clone())?;
                let secrets = &Secrets::of(destination).await?;
                let outdated = outdated(changes.clone(), destination, secrets).boxed();
                let attempt = Attempt { destination, paused, secrets, outdated, backoff: &mut backoff };
                worker.connect_and_serve(opened, attempt).await.map_err(|Fault(cause)| Fault(secrets.conceal(cause)))
            };
            let fault = outcome.await.err();
            worker.disconnected(fault.clone());
            let Some(Fault(cause)) = fault else { continue };
            if backoff.logged.replace(cause.clone()).is_none_or(|logged| logged != cause) {
                tracing::warn!("{} {name} is failing: {cause}", W::NOUN);
            }
            let _ = timeout(backoff.delays.next().unwrap_or_default(), changes.clone().changed()).await;
        }
    }
}

async fn outdated(mut changes: watch::Receiver<Target>, destination: &Destination, secrets: &Secrets) {
    let cache = Duration::from_millis(destination.secret_cache_ms.max(100));
    let rotated = async {
        loop {
            sleep(cache).await;
            if Secrets::of(destination).await.is_ok_and(|current| current != *secrets) {
                return;
            }
        }
    };
    tokio::select! {
        _ = changes.changed() => {}
        () = rotated => {}
    }
}
