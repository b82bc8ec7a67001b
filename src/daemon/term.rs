//! One term as leader: wires the reader, delivery, the couriers and the store together.
//!
//! One database call is under way at a time, and any failure ends the term. Dropping the term closes the
//! replication connection, which is what lets PostgreSQL finish a fast shutdown.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::acknowledger::Acknowledger;
use super::service::{Service, Stop};
use crate::backfill::Backfills;
use crate::capture::{Capture, Reader};
use crate::delivery::{Couriers, Delivery, Load, Loaded, Report};
use crate::metrics::Metrics;
use crate::model::{Captured, EndpointId, LaneId, Lsn, MILLISECOND, Micros, SECOND};
use crate::postgres::{Error, Result, within};
use crate::store::{Orders, Snapshot, Store, install};
use crate::wal::Connection;

const SAVE_INTERVAL: Micros = 200 * MILLISECOND;
const ORDERS_INTERVAL: Micros = 500 * MILLISECOND;
/// Leaves room for other calls when notifications come in a flood.
const ORDERS_GAP: Micros = 10 * MILLISECOND;
const UPKEEP_INTERVAL: Micros = 2 * SECOND;
const START_LIMIT: Duration = Duration::from_secs(30);
/// On a stop: how long to wait for confirms, and then for the last save.
const STOP_LIMIT: Duration = Duration::from_secs(4);

enum Done {
    Saved(Option<Lsn>),
    Ordered(Orders),
    Loaded(LaneId, Loaded),
    KeptUp { more: bool, started: Micros },
}

pub struct Term {
    store: Arc<Store>,
    reader: JoinSet<()>,
    reads: mpsc::Receiver<Result<Captured>>,
    /// Read, and waiting for orders that are as recent as it is.
    held: Option<Captured>,
    orders_snapshot: Snapshot,
    delivery: Delivery,
    metrics: Arc<Metrics>,
    couriers: Couriers,
    backfills: Backfills,
    threads: usize,
    /// The number of threads has changed, which takes a new term.
    is_outdated: bool,
    call: Option<BoxFuture<'static, Result<Done>>>,
    acknowledger: Acknowledger,
    acknowledged: watch::Sender<Lsn>,
    /// The server's clock at an instant of ours. Limit windows are saved in its terms, for any successor.
    epoch: (Micros, Instant),
    save_at: Micros,
    ordered_at: Micros,
    upkeep_at: Micros,
    notified: bool,
}

impl Term {
    pub async fn begin(store: Arc<Store>, metrics: Arc<Metrics>) -> Result<Self> {
        let resume = store.resume().await?;
        let epoch = (resume.now, Instant::now());
        let (acknowledged, position) = watch::channel(Lsn::default());
        let connection = Connection::beside(&store.session, store.charset().await?).await?;
        let stream = connection.stream(&resume.slot, install::PUBLICATION, resume.checkpoint.lsn, position);
        let stream = within(START_LIMIT, stream).await?;
        let capture = Capture::new(resume.checkpoint, resume.private_tables, resume.routings);
        let (sender, reads) = mpsc::channel(1);
        // Asked again now that the slot is ours, so that nothing can move it after the check.
        let orders = store.orders().await?;
        let (backfills, offers) = Backfills::new(store.clone());
        let mut term = Self {
            store: store.clone(),
            reader: JoinSet::new(),
            reads,
            held: None,
            orders_snapshot: Snapshot::default(),
            metrics,
            delivery: Delivery::new(resume.checkpoint, resume.lanes, resume.windows),
            couriers: Couriers::new(store.session.settings.clone(), orders.threads)
                .map_err(|error| Error::Busy(format!("cannot start threads: {error}\n  Lower the setting threads.")))?,
            backfills,
            threads: orders.threads,
            is_outdated: false,
            call: None,
            acknowledger: Acknowledger::default(),
            acknowledged,
            epoch,
            save_at: 0,
            ordered_at: 0,
            upkeep_at: resume.now + SAVE_INTERVAL,
            notified: false,
        };
        term.acknowledger.committed(resume.checkpoint.lsn);
        term.obey(&orders)?;
        store.report_fault(None).await?;
        term.reader.spawn(read(Reader { stream, capture, store, offers: Some(offers) }, sender));
        tracing::info!("leading: reading slot {} from {}", resume.slot, resume.checkpoint.lsn);
        Ok(term)
    }

    pub async fn run(mut self, service: &mut Service, stop: &Stop) -> Result<()> {
        let (store, _leading) = (self.store.clone(), self.metrics.lead());
        let mut lost = std::pin::pin!(store.session.lost());
        let mut stopped = std::pin::pin!(stop.requested());
        let mut timer = std::pin::pin!(sleep_until(Instant::now()));
        while !self.is_outdated {
            let now = self.now();
            let is_covered =
                |read: &mut Captured| read.order_changes.iter().all(|&change| self.orders_snapshot.sees(change));
            if let Some(read) = self.held.take_if(is_covered) {
                self.backfills.emitted(&read.chunks);
                self.delivery.accept(read, now);
            }
            self.backfills.pace(|lane, number| self.delivery.is_past(lane, number));
            self.delivery.dispatch(now, |id, batch| self.couriers.send(id, batch));
            if self.call.is_none() {
                self.call = self.next_call(now);
            }
            let wake_at = self.wake_at(now);
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                error = &mut lost => return Err(error),
                () = &mut stopped => {
                    service.stopping();
                    break;
                }
                Some(done) = OptionFuture::from(self.call.as_mut()) => self.finish_call(done, service)?,
                Some((id, report)) = self.couriers.report() => self.report(id, report),
                () = store.session.notified() => self.notified = true,
                Some(read) = self.reads.recv(), if self.held.is_none() && self.delivery.has_room() => self.held = Some(read?),
                () = &mut timer => {}
            }
        }
        self.wind_down(service).await
    }

    /// Waits for what is in flight and saves, so that the next start repeats nothing.
    async fn wind_down(mut self, service: &mut Service) -> Result<()> {
        self.reader.abort_all();
        self.backfills.obey(&[]);
        let confirms = async {
            while !self.delivery.nothing_in_flight()
                && let Some((id, report)) = self.couriers.report().await
            {
                self.report(id, report);
            }
        };
        if timeout(STOP_LIMIT, confirms).await.is_err() {
            tracing::warn!("stopping with unconfirmed events; they will be sent again");
        }
        let last_save = async {
            if let Some(call) = self.call.take() {
                self.finish_call(call.await, service)?;
            }
            let save = self.delivery.take_last_save(self.now());
            self.store.save(save).await
        };
        within(STOP_LIMIT, last_save).await?;
        self.couriers.close().await;
        Ok(())
    }

    fn report(&mut self, id: EndpointId, report: Report) {
        let now = self.now();
        let meter = self.metrics.endpoint(self.delivery.name(id));
        self.delivery.report(id, report, now, |event| meter.confirmed(now - event.committed_at));
    }

    fn orders_due(&self) -> Micros {
        self.ordered_at
            + if self.notified || self.held.is_some() || self.delivery.wants_orders() {
                ORDERS_GAP
            } else {
                ORDERS_INTERVAL
            }
    }

    fn now(&self) -> Micros {
        self.epoch.0 + self.epoch.1.elapsed().as_micros() as Micros
    }

    fn wake_at(&self, now: Micros) -> Instant {
        let next_call =
            if self.call.is_none() { self.save_at.min(self.orders_due()).min(self.upkeep_at) } else { now + SECOND };
        let wake_at = self.delivery.wake_at().map_or(next_call, |room| room.min(next_call));
        self.epoch.1 + Duration::from_micros((wake_at - self.epoch.0).max(0) as u64)
    }

    fn next_call(&mut self, now: Micros) -> Option<BoxFuture<'static, Result<Done>>> {
        let store = self.store.clone();
        if now >= self.orders_due() {
            if std::mem::take(&mut self.notified) {
                self.delivery.forget_retries();
            }
            return Some(async move { store.orders().await.map(Done::Ordered) }.boxed());
        }
        if now >= self.upkeep_at {
            return Some(async move { Ok(Done::KeptUp { more: store.keep_up().await?, started: now }) }.boxed());
        }
        // A lane that has run dry comes before an early save, and the regular save before both.
        if now >= self.save_at || (self.delivery.wants_save() && self.delivery.wanted_load().is_none()) {
            self.save_at = now + SAVE_INTERVAL;
            let save = self.delivery.take_save(now);
            if !save.is_empty() {
                let done = Done::Saved(save.checkpoint.map(|at| at.lsn));
                return Some(async move { store.save(save).await.map(|()| done) }.boxed());
            }
        }
        Some(match self.delivery.wanted_load()? {
            Load::Backlog { lane, after, most_bytes } => async move {
                Ok(Done::Loaded(lane, Loaded::Backlog(store.read_backlog(lane, after, most_bytes).await?)))
            }
            .boxed(),
            Load::Retries { lane, most_bytes } => {
                async move { Ok(Done::Loaded(lane, Loaded::Retries(store.read_retries(lane, most_bytes).await?))) }
                    .boxed()
            }
        })
    }

    fn finish_call(&mut self, done: Result<Done>, service: &mut Service) -> Result<()> {
        self.call = None;
        match done? {
            Done::Saved(checkpoint) => {
                checkpoint.into_iter().for_each(|lsn| self.acknowledger.committed(lsn));
                // Counted from the end, or slow saves would leave no time to read the backlog.
                self.save_at = self.now() + SAVE_INTERVAL;
            }
            Done::Loaded(lane, loaded) => self.delivery.load(lane, loaded),
            Done::KeptUp { more, started } => {
                // With thousands of tables, checking less often keeps its share of the server's time small.
                let rest = UPKEEP_INTERVAL.max(25 * (self.now() - started)).min(30 * SECOND);
                self.upkeep_at = self.now() + if more { SAVE_INTERVAL / 4 } else { rest };
            }
            Done::Ordered(orders) => {
                self.obey(&orders)?;
                service.show(&self.delivery.trouble().unwrap_or_else(|| "streaming".into()));
            }
        }
        Ok(())
    }

    fn obey(&mut self, orders: &Orders) -> Result<()> {
        if let Some(halt) = &orders.halt {
            return Err(Error::Halted(halt.clone()));
        }
        (self.ordered_at, self.orders_snapshot) = (self.now(), orders.snapshot.clone());
        self.is_outdated |= orders.threads != self.threads;
        self.delivery.obey(orders);
        self.couriers.configure(&orders.endpoints);
        self.backfills.obey(&orders.backfills);
        if let Some(lsn) = self.acknowledger.advance(orders.flushed_lsn, orders.replicated_lsn) {
            self.acknowledged.send_if_modified(|acknowledged| std::mem::replace(acknowledged, lsn) != lsn);
        }
        Ok(())
    }
}

async fn read(mut reader: Reader, reads: mpsc::Sender<Result<Captured>>) {
    while let Ok(slot) = reads.reserve().await {
        let read = reader.read().await;
        let failed = read.is_err();
        slot.send(read);
        if failed {
            return;
        }
    }
}
