//! One term as leader: wires the reader, the scheduler, the senders, the listeners and the store together.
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
use tracing::Instrument;

use super::acknowledger::Acknowledger;
use super::screening::Screening;
use super::service::{STREAMING, Service, Stop};
use super::upkeep::{Round, Upkeep};
use super::{Error, Result};
use crate::capture::{Capture, ReadError, Reader};
use crate::delivery::{Load, Loaded, Notice, Report, Scheduler, Senders};
use crate::inbound::Listeners;
use crate::metrics::Metrics;
use crate::model::{Captured, EndpointId, Lsn, MILLISECOND, Mask, Micros, SECOND};
use crate::postgres::{self, within};
use crate::read::{Backfills, Caller, Documents};
use crate::store::{Config, Save, Snapshot, Store, install};
use crate::view::mask;
use crate::wal::Connection;
use crate::wal::charset::Charset;

const SAVE_INTERVAL: Micros = 200 * MILLISECOND;
/// Each lane that has moved costs a save a row, so with hundreds of them saves come less often.
const REST_PER_LANE: Micros = MILLISECOND;
const CONFIG_INTERVAL: Micros = 500 * MILLISECOND;
/// Leaves room for other calls when notifications come in a flood.
const CONFIG_GAP: Micros = 10 * MILLISECOND;
const START_LIMIT: Duration = Duration::from_secs(30);
/// On a stop: how long to wait for confirms, and then for the last save.
const STOP_LIMIT: Duration = Duration::from_secs(4);

enum Done {
    Saved { checkpoint: Option<Lsn>, lanes: usize },
    Configured(Box<Config>),
    Loaded(Loaded),
    KeptUp(Round),
}

pub struct Term<'a> {
    store: Arc<Store>,
    reader: JoinSet<()>,
    reads: mpsc::Receiver<Result<Captured, ReadError>>,
    /// Read, and waiting for a configuration that is as recent as it is.
    awaiting_config: Option<Captured>,
    config_snapshot: Snapshot,
    scheduler: Scheduler,
    metrics: Arc<Metrics>,
    senders: Senders,
    listeners: &'a mut Listeners,
    backfills: Backfills,
    documents: Documents,
    threads: usize,
    traces: bool,
    /// One of those two has changed, which takes a new term.
    is_outdated: bool,
    call: Option<BoxFuture<'static, postgres::Result<Done>>>,
    acknowledger: Acknowledger,
    acknowledged: watch::Sender<Lsn>,
    /// The server's clock at an instant of ours. Limit windows are saved in its terms, for any successor.
    epoch: (Micros, Instant),
    save_at: Micros,
    configured_at: Micros,
    upkeep: Upkeep,
    screening: Screening,
    notified: bool,
    /// Those of the last configuration, which are logged once.
    warnings: Vec<String>,
}

impl<'a> Term<'a> {
    pub async fn begin(store: Arc<Store>, metrics: Arc<Metrics>, listeners: &'a mut Listeners) -> Result<Self> {
        let resume = store.resume().await?;
        let epoch = (resume.now, Instant::now());
        let (acknowledged, position) = watch::channel(Lsn::default());
        let charset: Charset = store.charset().await?;
        let connection = Connection::connect_like(&store.session, charset.clone()).await?;
        let stream = connection.stream(&resume.slot, install::PUBLICATION, resume.checkpoint.lsn, position);
        let stream = within(START_LIMIT, stream).await?;
        let mut capture = Capture::new(resume.checkpoint, resume.private_tables, resume.routings);
        let (sender, reads) = mpsc::channel(1);
        // Asked again now that the slot is ours, so that nothing can move it after the check.
        let config = store.config(true).await?;
        capture.trace_after(config.traces.then_some(resume.traced_through));
        let (backfills, offers) = Backfills::new(store.clone(), charset);
        let mut term = Self {
            store: store.clone(),
            reader: JoinSet::new(),
            reads,
            awaiting_config: None,
            config_snapshot: Snapshot::default(),
            metrics,
            scheduler: Scheduler::new(resume.checkpoint, resume.lanes, resume.windows),
            senders: Senders::new(store.session.settings.clone(), config.threads)
                .map_err(|error| Error::Busy(format!("cannot start threads: {error}\n  Lower the setting threads.")))?,
            listeners,
            backfills,
            documents: Documents::new(store.clone(), Caller::Daemon),
            threads: config.threads,
            traces: config.traces,
            is_outdated: false,
            call: None,
            acknowledger: Acknowledger::default(),
            acknowledged,
            epoch,
            save_at: 0,
            configured_at: 0,
            upkeep: Upkeep::new(resume.now + SAVE_INTERVAL),
            screening: Screening::default(),
            notified: false,
            warnings: Vec::new(),
        };
        term.acknowledger.committed(resume.checkpoint.lsn);
        term.configure(&config)?;
        term.listeners.begin_term(store.session.settings.clone());
        store.report_fault(None).await?;
        term.reader.spawn(read(Reader::new(stream, capture, store, Some(offers)), sender).in_current_span());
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
                |read: &mut Captured| read.config_xids.iter().all(|&change| self.config_snapshot.sees(change));
            if let Some(mut read) = self.awaiting_config.take_if(is_covered) {
                self.backfills.emitted(&read.chunks);
                self.documents.accept(&mut read);
                self.screening.note_reached(&read.erasures);
                self.scheduler.accept(read, now);
            }
            self.backfills.pace(|lane, number| self.scheduler.is_past(lane, number));
            self.documents.advance(|lane, number| self.scheduler.is_past(lane, number));
            self.scheduler.dispatch(now, |id, mut batch| {
                self.screening.screen.pass(id, &mut batch);
                self.senders.send(id, batch);
            });
            self.log_notices();
            if self.call.is_none() {
                self.call = self.next_call(now);
            }
            let wake_at = self.wake_at(now);
            if timer.deadline() != wake_at {
                timer.as_mut().reset(wake_at);
            }
            let has_room = self.awaiting_config.is_none() && self.scheduler.has_room() && self.documents.has_room();
            tokio::select! {
                biased;
                error = &mut lost => return Err(error.into()),
                () = &mut stopped => {
                    service.stopping();
                    break;
                }
                Some(done) = OptionFuture::from(self.call.as_mut()) => self.finish_call(done, service)?,
                Some((id, report)) = self.senders.report() => self.report(id, report),
                () = store.session.notified() => self.notified = true,
                () = self.documents.progressed() => {}
                Some(read) = self.reads.recv(), if has_room => self.awaiting_config = Some(read?),
                () = &mut timer => {}
            }
        }
        self.shut_down(service).await
    }

    /// Waits for what is in flight and saves, so that the next start repeats nothing.
    async fn shut_down(mut self, service: &mut Service) -> Result<()> {
        self.reader.abort_all();
        self.backfills.configure(&[], &[]);
        let oldest_dirty = self.documents.stop();
        let confirms = async {
            while !self.scheduler.nothing_in_flight()
                && let Some((id, report)) = self.senders.report().await
            {
                self.report(id, report);
            }
        };
        if timeout(STOP_LIMIT, confirms).await.is_err() {
            tracing::warn!("stopping with unconfirmed events; they will be sent again");
        }
        self.log_notices();
        let deadline = Instant::now() + STOP_LIMIT;
        if let Some(call) = self.call.take() {
            self.finish_call(within(STOP_LIMIT, call).await, service)?;
        }
        self.scheduler.hold_checkpoint(oldest_dirty);
        let save = self.scheduler.take_last_save(self.now());
        let save = self.screen_save(save);
        within(deadline.saturating_duration_since(Instant::now()), self.store.save(save)).await?;
        tokio::join!(self.senders.close(), self.listeners.close());
        Ok(())
    }

    fn screen_save(&mut self, mut save: Save) -> Save {
        self.screening.complete(&mut save);
        save.health.extend(self.listeners.take_health());
        save
    }

    fn log_notices(&mut self) {
        for notice in self.scheduler.take_notices() {
            match notice {
                Notice::Recovered { .. } => tracing::info!("{notice}"),
                Notice::ThresholdCrossed { .. } => tracing::warn!("{notice}"),
            }
        }
    }

    fn report(&mut self, id: EndpointId, report: Report) {
        let now = self.now();
        let meter = self.metrics.endpoint(self.scheduler.name(id));
        self.scheduler.report(id, report, now, |event| meter.confirmed(now.saturating_sub(event.committed_at)));
    }

    fn config_due(&self) -> Micros {
        self.configured_at
            + if self.notified || self.awaiting_config.is_some() || self.scheduler.wants_config() {
                CONFIG_GAP
            } else {
                CONFIG_INTERVAL
            }
    }

    fn now(&self) -> Micros {
        self.epoch.0 + self.epoch.1.elapsed().as_micros() as Micros
    }

    fn wake_at(&self, now: Micros) -> Instant {
        let next_call = if self.call.is_none() {
            self.save_at.min(self.config_due()).min(self.upkeep.due_at())
        } else {
            now + SECOND
        };
        let wake_at = self.scheduler.wake_at().map_or(next_call, |room| room.min(next_call));
        self.epoch.1 + Duration::from_micros((wake_at - self.epoch.0).max(0) as u64)
    }

    fn next_call(&mut self, now: Micros) -> Option<BoxFuture<'static, postgres::Result<Done>>> {
        let store = self.store.clone();
        if now >= self.config_due() {
            let check_rights = self.notified || self.screening.wants_rights(now);
            if std::mem::take(&mut self.notified) {
                self.scheduler.forget_retries();
            }
            return Some(async move { Ok(Done::Configured(Box::new(store.config(check_rights).await?))) }.boxed());
        }
        if let Some(round) = self.upkeep.take_due(now) {
            let (redaction, screen) = (self.screening.redaction(&self.scheduler), self.screening.screen.clone());
            return Some(async move { round.run(store, redaction, screen).await.map(Done::KeptUp) }.boxed());
        }
        // A lane that has run dry comes before an early save, and the regular save before both.
        if now >= self.save_at || (self.scheduler.wants_save() && self.scheduler.wanted_load(now).is_none()) {
            self.save_at = now + SAVE_INTERVAL;
            self.scheduler.hold_checkpoint(self.documents.oldest_dirty());
            let save = self.scheduler.take_save(now);
            let save = self.screen_save(save);
            if !save.is_empty() {
                let done = Done::Saved { checkpoint: save.checkpoint.map(|at| at.lsn), lanes: save.lanes.len() };
                return Some(async move { store.save(save).await.map(|()| done) }.boxed());
            }
        }
        let wanted = self.scheduler.wanted_load(now)?;
        Some(async move { load(&store, wanted).await.map(Done::Loaded) }.boxed())
    }

    fn finish_call(&mut self, done: postgres::Result<Done>, service: &mut Service) -> Result<()> {
        self.call = None;
        match done? {
            Done::Saved { checkpoint, lanes } => {
                checkpoint.into_iter().for_each(|lsn| self.acknowledger.committed(lsn));
                // Counted from the end, or slow saves would leave no time to read the backlog.
                self.save_at = self.now() + (lanes as Micros * REST_PER_LANE).clamp(SAVE_INTERVAL, SECOND);
            }
            Done::Loaded(loaded) => self.scheduler.load(loaded),
            Done::KeptUp(round) => self.upkeep.finish(round, self.now()),
            Done::Configured(config) => {
                self.configure(&config)?;
                let trouble = self.scheduler.trouble().or_else(|| self.listeners.trouble());
                service.show(trouble.as_deref().unwrap_or(STREAMING));
            }
        }
        Ok(())
    }

    fn configure(&mut self, config: &Config) -> Result<()> {
        if let Some(reason) = &config.stop_reason {
            return Err(Error::Stopped(reason.clone()));
        }
        mask::require_secret(config.concealed.masks().any(|mask| mask == Mask::Hash)).map_err(ReadError::from)?;
        (self.configured_at, self.config_snapshot) = (self.now(), config.snapshot.clone());
        self.is_outdated |= (config.threads, config.traces) != (self.threads, self.traces);
        self.scheduler.configure(config, self.now());
        self.screening.configure(config, &self.scheduler, self.configured_at);
        self.senders.configure(&config.endpoints, &config.layouts);
        self.listeners.configure(&config.listeners);
        if config.has_scheduled_due {
            self.upkeep.note_scheduled_due(self.configured_at);
        }
        self.backfills.configure(&config.backfills, &config.unreadable_backfills);
        self.documents.note_stored(&config.dirty_readings);
        for warning in config.warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            tracing::warn!("{warning}");
        }
        self.warnings.clone_from(&config.warnings);
        self.acknowledge_slot(config);
        Ok(())
    }

    /// With each configuration, because that says how far the standbys are.
    fn acknowledge_slot(&mut self, config: &Config) {
        if let Some(lsn) = self.acknowledger.advance(config.flushed_lsn, config.replicated_lsn) {
            self.acknowledged.send_if_modified(|acknowledged| std::mem::replace(acknowledged, lsn) != lsn);
        }
    }
}

async fn load(store: &Store, wanted: Load) -> postgres::Result<Loaded> {
    Ok(match wanted {
        Load::Batches(wanted) => Loaded::Batches(store.read_batches(&wanted).await?, wanted),
        Load::Lane { lane, after, most_bytes } => {
            Loaded::Lane(lane, store.read_backlog(lane, after, most_bytes).await?)
        }
        Load::Retries(wanted) => Loaded::Retries(wanted.lane, store.read_resends(wanted).await?),
    })
}

async fn read(mut reader: Reader, reads: mpsc::Sender<Result<Captured, ReadError>>) {
    while let Ok(slot) = reads.reserve().await {
        let read = reader.read().await;
        let failed = read.is_err();
        slot.send(read);
        if failed {
            return;
        }
    }
}
