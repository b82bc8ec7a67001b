//! A task for each endpoint, which carries batches there and receipts back.
//!
//! Each connection has its own queue of batches, handed over with the report that it is up. Batches that were
//! queued when it failed are dropped with it, so none can overtake those that are sent again.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::Report;
use crate::endpoint::supervisor::{Attempt, GOODBYE_LIMIT, Supervisor, Target, Worker};
use crate::endpoint::{self, Connection, Endpoint, Fault, News, Opened, Outcome, Packed, Packer, Receipt};
use crate::format::Layouts;
use crate::model::{Destination, EndpointId, Outgoing};
use crate::postgres::Settings;
use crate::store::EndpointRecord;

/// How long a connection that is being replaced gets to confirm what it has.
const HANDOVER_LIMIT: Duration = Duration::from_secs(5);

/// A channel that began while a quorum queue had no leader can refuse its messages for ever, so one that has been
/// told of a full queue is replaced after this long.
const FULL_LIMIT: Duration = Duration::from_secs(5);

type Batches = mpsc::UnboundedSender<Vec<Outgoing>>;
type Message = (EndpointId, Report, Option<Batches>);

/// Threads beside the daemon's own, on which senders format, sign and send.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub struct Senders {
    database: Settings,
    connections: HashMap<EndpointId, Batches>,
    layouts: watch::Sender<Arc<Layouts>>,
    supervisor: Supervisor,
    threads: Threads,
    outbox: mpsc::UnboundedSender<Message>,
    inbox: mpsc::UnboundedReceiver<Message>,
}

impl Senders {
    /// `threads` counts the calling one.
    pub fn new(database: Settings, threads: usize) -> std::io::Result<Self> {
        let (outbox, inbox) = mpsc::unbounded_channel();
        let runtime =
            || Builder::new_multi_thread().worker_threads(threads - 1).thread_name("sender").enable_all().build();
        Ok(Self {
            database,
            threads: Threads((threads > 1).then(runtime).transpose()?),
            connections: HashMap::new(),
            layouts: watch::Sender::default(),
            supervisor: Supervisor::default(),
            outbox,
            inbox,
        })
    }

    pub fn configure(&mut self, endpoints: &[EndpointRecord], layouts: &Arc<Layouts>) {
        self.layouts.send_replace(layouts.clone());
        let threads = self.threads.0.as_ref().map_or_else(Handle::current, |threads| threads.handle().clone());
        // A pause is the scheduler's concern, and keeps the connection.
        let targets = endpoints.iter().map(|record| (record.id, Target::new(&record.name, &record.destination, false)));
        let sender = |id| Sender {
            id,
            database: self.database.clone(),
            layouts: self.layouts.subscribe(),
            reports: self.outbox.clone(),
        };
        self.supervisor.configure(targets, &threads, sender);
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

    pub async fn close(self) {
        self.supervisor.close().await;
    }
}

struct Sender {
    id: EndpointId,
    database: Settings,
    layouts: watch::Receiver<Arc<Layouts>>,
    reports: mpsc::UnboundedSender<Message>,
}

impl Worker for Sender {
    const NOUN: &str = "endpoint";
    type Opened = Box<dyn Endpoint>;

    fn open(&self, destination: &Destination) -> Opened {
        endpoint::open(destination, &self.database)
    }

    async fn connect_and_serve(&self, endpoint: &mut Self::Opened, mut attempt: Attempt<'_>) -> Result<(), Fault> {
        let profile = endpoint.profile();
        let patience = profile.patience;
        let packer = Packer::new(attempt.destination, profile)?;
        let connection = tokio::select! {
            connection = endpoint.connect(attempt.secrets) => connection?,
            () = &mut attempt.outdated => return Ok(()),
        };
        self.serve(&*connection, packer.within(connection.size_limit()), patience, attempt).await?;
        let _ = timeout(GOODBYE_LIMIT, connection.close()).await;
        Ok(())
    }

    fn disconnected(&self, fault: Option<Fault>) {
        self.report(Report::Disconnected(fault));
    }
}

impl Sender {
    fn report(&self, report: Report) {
        let _ = self.reports.send((self.id, report, None));
    }

    async fn serve(
        &self,
        connection: &dyn Connection,
        mut packer: Packer,
        patience: Duration,
        Attempt { destination, secrets, mut outdated, backoff, .. }: Attempt<'_>,
    ) -> Result<(), Fault> {
        let name = &destination.name;
        let (sender, mut batches) = mpsc::unbounded_channel();
        let _ =
            self.reports.send((self.id, Report::Connected { capacity: packer.most_events_in_flight() }, Some(sender)));
        let (mut queued, mut writing, mut awaiting_confirms) = (VecDeque::<Packed>::new(), None, VecDeque::new());
        let mut news = connection.news();
        // It starts again with each receipt or news, and with a batch that finds nothing in flight.
        let mut deadline = std::pin::pin!(sleep_until(Instant::now()));
        let (mut blocked, mut handing_over, mut full_since) = (false, false, None);
        loop {
            if writing.is_none()
                && !handing_over
                && let Some(mut packed) = queued.pop_front()
            {
                let sent = connection.send(std::mem::take(&mut packed.messages));
                writing = Some(sent.map(|confirms| confirms.map(|receipt| packed.unpack(receipt))));
            }
            let is_busy = writing.is_some() || !awaiting_confirms.is_empty();
            if handing_over && !is_busy {
                return Ok(());
            }
            let is_timed = is_busy && (handing_over || !blocked);
            tokio::select! {
                biased;
                Some(receipt) = OptionFuture::from(awaiting_confirms.front_mut()) => {
                    let mut receipt: Receipt = receipt;
                    awaiting_confirms.pop_front();
                    let fault = receipt.fault.take();
                    for (_, outcome) in &mut receipt.unaccepted {
                        if let Outcome::Refused(cause) | Outcome::Full(cause) = outcome {
                            *cause = secrets.conceal(std::mem::take(cause));
                        }
                    }
                    if receipt.unaccepted.iter().any(|(_, outcome)| matches!(outcome, Outcome::Full(_)))
                        && full_since.get_or_insert_with(Instant::now).elapsed() > FULL_LIMIT
                    {
                        handing_over = true;
                    }
                    if receipt.settled > 0 {
                        backoff.reset();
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
                Some(confirms) = OptionFuture::from(writing.as_mut()) => {
                    awaiting_confirms.push_back(confirms);
                    writing = None;
                    continue;
                }
                Some(batch) = batches.recv(), if writing.is_none() && !handing_over => {
                    let layouts = self.layouts.borrow().clone();
                    queued.extend(packer.pack(batch, &layouts));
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
