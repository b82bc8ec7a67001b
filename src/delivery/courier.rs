//! A task for each endpoint, which keeps it connected and carries batches there and receipts back.
//!
//! Each connection has its own queue of batches, handed over with the report that it is up. Batches that were
//! queued when it failed are dropped with it, so none can overtake those that are sent again.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::endpoint::{self, Connection, Endpoint, Fault, News, Packer, Parcel, Receipt, Secrets};
use crate::model::{Destination, EndpointId, Outgoing};
use crate::postgres::Settings;
use crate::store::EndpointRecord;

/// How long a connection that is being replaced gets to confirm what it has.
const HANDOVER_LIMIT: Duration = Duration::from_secs(5);
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);

type Batches = mpsc::UnboundedSender<Vec<Outgoing>>;
type Message = (EndpointId, Report, Option<Batches>);

#[derive(Debug)]
pub enum Report {
    Connected {
        /// The most events that it takes at once.
        capacity: usize,
    },
    Settled(Receipt),
    Blocked(Option<String>),
    /// Whatever is in flight must be sent again. Without a fault, the connection was ended on purpose.
    Disconnected(Option<Fault>),
}

/// Threads beside the daemon's own, on which couriers format, sign and send.
struct Workers(Option<Runtime>);

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub struct Couriers {
    database: Settings,
    destinations: HashMap<EndpointId, watch::Sender<Destination>>,
    connections: HashMap<EndpointId, Batches>,
    tasks: JoinSet<()>,
    workers: Workers,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: mpsc::UnboundedReceiver<Message>,
}

impl Couriers {
    /// `threads` counts the calling one.
    pub fn new(database: Settings, threads: usize) -> std::io::Result<Self> {
        let (outbox, inbox) = mpsc::unbounded_channel();
        let workers =
            || Builder::new_multi_thread().worker_threads(threads - 1).thread_name("courier").enable_all().build();
        Ok(Self {
            database,
            workers: Workers((threads > 1).then(workers).transpose()?),
            destinations: HashMap::new(),
            connections: HashMap::new(),
            tasks: JoinSet::new(),
            outbox,
            inbox,
        })
    }

    pub fn configure(&mut self, endpoints: &[EndpointRecord]) {
        while self.tasks.try_join_next().is_some() {}
        self.destinations.retain(|id, _| endpoints.iter().any(|endpoint| endpoint.id == *id));
        for EndpointRecord { id, destination, .. } in endpoints {
            let current = self.destinations.entry(*id).or_insert_with(|| {
                let (sender, destination) = watch::channel(destination.clone());
                let courier =
                    Courier { id: *id, destination, reports: self.outbox.clone(), backoff: backoff(), logged: None };
                let threads = self.workers.0.as_ref().map_or_else(Handle::current, |workers| workers.handle().clone());
                self.tasks.spawn_on(courier.run(self.database.clone()), &threads);
                sender
            });
            if *current.borrow() != *destination {
                current.send_replace(destination.clone());
            }
        }
    }

    /// A batch for a connection that has just failed is dropped; its report is on the way.
    pub fn send(&self, id: EndpointId, batch: Vec<Outgoing>) {
        let _ = self.connections.get(&id).map(|batches| batches.send(batch));
    }

    pub async fn report(&mut self) -> Option<(EndpointId, Report)> {
        let (id, report, batches) = self.inbox.recv().await?;
        self.connections.extend(batches.map(|batches| (id, batches)));
        Some((id, report))
    }

    pub async fn close(mut self) {
        self.destinations.clear();
        let _ = timeout(GOODBYE_LIMIT, self.tasks.join_all()).await;
    }
}

fn backoff() -> ExponentialBackoff {
    let (least, most) = (Duration::from_millis(50), Duration::from_secs(2));
    ExponentialBuilder::new().with_min_delay(least).with_max_delay(most).with_jitter().without_max_times().build()
}

/// What stays the same for as long as a connection lasts.
struct Terms<'a> {
    name: &'a str,
    patience: Duration,
    packer: Packer,
    secrets: &'a Secrets,
}

struct Courier {
    id: EndpointId,
    destination: watch::Receiver<Destination>,
    reports: mpsc::UnboundedSender<Message>,
    backoff: ExponentialBackoff,
    /// The last fault that was logged, so that an outage logs one line.
    logged: Option<String>,
}

impl Courier {
    async fn run(mut self, database: Settings) {
        while self.destination.has_changed().is_ok() {
            let destination = self.destination.borrow_and_update().clone();
            let mut endpoint = endpoint::open(&destination, &database);
            while let Ok(false) = self.destination.has_changed() {
                let fault = match &mut endpoint {
                    Ok(endpoint) => self.connect_and_serve(endpoint.as_mut(), &destination).await.err(),
                    Err(fault) => Some(fault.clone()),
                };
                self.report(Report::Disconnected(fault.clone()));
                let Some(Fault(cause)) = fault else { continue };
                if self.logged.replace(cause.clone()).is_none_or(|logged| logged != cause) {
                    tracing::warn!("endpoint {} is failing: {cause}", destination.name);
                }
                let _ = timeout(self.backoff.next().unwrap_or_default(), self.destination.clone().changed()).await;
            }
        }
    }

    fn report(&self, report: Report) {
        let _ = self.reports.send((self.id, report, None));
    }

    async fn connect_and_serve(&mut self, endpoint: &mut dyn Endpoint, destination: &Destination) -> Result<(), Fault> {
        let (secrets, profile) = (Secrets::of(destination)?, endpoint.profile());
        let terms = Terms {
            name: &destination.name,
            patience: profile.patience,
            packer: Packer::new(destination, profile)?,
            secrets: &secrets,
        };
        let mut outdated = std::pin::pin!(outdated(self.destination.clone(), destination, &secrets));
        let served = async {
            let connection = tokio::select! {
                connection = endpoint.connect(&secrets) => connection?,
                () = &mut outdated => return Ok(()),
            };
            self.serve(&*connection, terms, outdated).await?;
            let _ = timeout(GOODBYE_LIMIT, connection.close()).await;
            Ok(())
        };
        served.await.map_err(|Fault(cause)| Fault(secrets.conceal(cause)))
    }

    async fn serve(
        &mut self,
        connection: &dyn Connection,
        Terms { name, patience, packer, secrets }: Terms<'_>,
        mut outdated: impl Future + Unpin,
    ) -> Result<(), Fault> {
        let (sender, mut batches) = mpsc::unbounded_channel();
        let _ =
            self.reports.send((self.id, Report::Connected { capacity: packer.most_events_in_flight() }, Some(sender)));
        let (mut parcels, mut sending, mut receipts) = (VecDeque::<Parcel>::new(), None, VecDeque::new());
        let mut news = connection.news();
        let mut deadline = std::pin::pin!(sleep_until(Instant::now()));
        let (mut blocked, mut handing_over) = (false, false);
        loop {
            if sending.is_none()
                && !handing_over
                && let Some(mut parcel) = parcels.pop_front()
            {
                let sent = connection.send(std::mem::take(&mut parcel.messages));
                sending = Some(sent.map(|confirms| confirms.map(|receipt| parcel.unpack(receipt))));
            }
            let is_busy = sending.is_some() || !receipts.is_empty();
            if handing_over && !is_busy {
                return Ok(());
            }
            let is_timed = is_busy && (handing_over || !blocked);
            tokio::select! {
                biased;
                Some(receipt) = OptionFuture::from(receipts.front_mut()) => {
                    let mut receipt: Receipt = receipt;
                    receipts.pop_front();
                    let fault = receipt.fault.take();
                    receipt.refused.iter_mut().for_each(|(_, cause)| *cause = secrets.conceal(std::mem::take(cause)));
                    if receipt.settled > 0 {
                        (self.backoff, self.logged) = (backoff(), None);
                    }
                    self.report(Report::Settled(receipt));
                    fault.map_or(Ok(()), Err)?;
                }
                heard = &mut news => match heard {
                    News::Lost(fault) => return Err(fault),
                    News::Blocked(reason) => {
                        blocked = reason.is_some();
                        match &reason {
                            Some(reason) => tracing::warn!("endpoint {name} is blocked by the broker: {reason}"),
                            None => tracing::info!("endpoint {name} is no longer blocked"),
                        }
                        self.report(Report::Blocked(reason));
                        news = connection.news();
                    }
                },
                _ = &mut outdated, if !handing_over => {
                    handing_over = true;
                    deadline.as_mut().reset(Instant::now() + HANDOVER_LIMIT);
                }
                Some(confirms) = OptionFuture::from(sending.as_mut()) => {
                    receipts.push_back(confirms);
                    sending = None;
                    continue;
                }
                Some(batch) = batches.recv(), if sending.is_none() && !handing_over => {
                    parcels.extend(packer.pack(batch));
                    if is_busy {
                        continue;
                    }
                }
                () = &mut deadline, if is_timed => {
                    let silent = Fault(format!("nothing was confirmed in {} s", patience.as_secs()));
                    return if handing_over { Ok(()) } else { Err(silent) };
                }
            }
            if !handing_over {
                deadline.as_mut().reset(Instant::now() + patience);
            }
        }
    }
}

/// Completes when the endpoint is changed or removed, or its secret has been rotated.
async fn outdated(mut changes: watch::Receiver<Destination>, destination: &Destination, secrets: &Secrets) {
    let cache = Duration::from_millis(destination.secret_cache_ms.max(100));
    while timeout(cache, changes.changed()).await.is_err() {
        if Secrets::of(destination).is_ok_and(|current| current != *secrets) {
            return;
        }
    }
}
