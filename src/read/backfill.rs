//! Reads tables in chunks for `capture`, no faster than their lanes deliver.
//!
//! Each backfill has a task, and all take turns with four connections. A chunk is one short transaction: it reads the rows, offers them,
//! and commits the mark at which they are emitted. The task hears of each chunk once its lane has delivered it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use super::calls::READ_LIMIT;
use super::chunk_size::{ChunkSize, USUAL_ROWS};
use crate::capture::{Chunk, Offer, Run};
use crate::model::{BackfillId, ControlNumber, Emitted, LaneId, Oid, Progress};
use crate::postgres::{CANCELED, Error, LOCK_NOT_AVAILABLE, Lease, Result, one_line, within};
use crate::store::{Backfill, Snapshot, Store, serve_statement};
use crate::wal::charset::Charset;
use crate::wal::{Querier, TextRow};

/// One is in flight, one is queued and one is being read.
const CHUNKS_AHEAD: usize = 3;
const MOST_BYTES: usize = 2 << 20;
const CHUNK_LIMIT: Duration = Duration::from_secs(120);
const RETRY_WAIT: Duration = Duration::from_secs(2);
/// The walsender sends only what is flushed, and a frozen daemon must not keep the table's lock.
const SET_UP: &str =
    "set synchronous_commit = local; set idle_in_transaction_session_timeout = '30s'; set tcp_user_timeout = '30s'";

struct Running {
    lane: LaneId,
    in_lane: VecDeque<Emitted>,
    delivered: UnboundedSender<Emitted>,
    _task: JoinSet<()>,
}

pub struct Backfills {
    store: Arc<Store>,
    charset: Charset,
    offers: UnboundedSender<Offer>,
    running: HashMap<BackfillId, Running>,
    /// Each has a task that reports why.
    unreadable: HashMap<BackfillId, JoinSet<()>>,
}

impl Backfills {
    pub fn new(store: Arc<Store>, charset: Charset) -> (Self, UnboundedReceiver<Offer>) {
        let (offers, receiver) = unbounded_channel();
        (Self { store, charset, offers, running: HashMap::new(), unreadable: HashMap::new() }, receiver)
    }

    pub fn configure(&mut self, jobs: &[Arc<Backfill>], unreadable: &[(BackfillId, String)]) {
        self.report_unreadable(unreadable);
        self.running.retain(|id, _| jobs.iter().any(|job| job.progress.id == *id));
        for job in jobs {
            self.running.entry(job.progress.id).or_insert_with(|| {
                let ((delivered, outcomes), mut task) = (unbounded_channel(), JoinSet::new());
                let (store, offers, progress) = (self.store.clone(), self.offers.clone(), job.progress.clone());
                // What an earlier task left in the backlog goes first.
                let in_lane = [Emitted { run: 0, progress: progress.clone(), is_cut: true }].into();
                let (job, size, table) =
                    (job.clone(), ChunkSize::among(job.at_once), Lease::new(&store.session.settings.pools.backfills));
                let (lane, charset) = (job.scope.lane, self.charset.clone());
                task.spawn(
                    Task { job, store, charset, table, offers, outcomes, progress, size, is_view: false }
                        .run()
                        .in_current_span(),
                );
                Running { lane, in_lane, delivered, _task: task }
            });
        }
    }

    fn report_unreadable(&mut self, unreadable: &[(BackfillId, String)]) {
        self.unreadable.retain(|id, _| unreadable.iter().any(|(other, _)| other == id));
        for (id, cause) in unreadable.iter().cloned() {
            self.unreadable.entry(id).or_insert_with(|| {
                tracing::warn!("backfill {} is held up: {cause}", id.0);
                let (store, mut task) = (self.store.clone(), JoinSet::new());
                task.spawn(async move {
                    while store.report_backfill(id, Some(&cause), true).await.is_err() {
                        sleep(RETRY_WAIT).await;
                    }
                });
                task
            });
        }
    }

    pub fn emitted(&mut self, chunks: &[Emitted]) {
        for chunk in chunks {
            self.running.entry(chunk.progress.id).and_modify(|running| running.in_lane.push_back(chunk.clone()));
        }
    }

    pub fn pace(&mut self, is_past: impl Fn(LaneId, ControlNumber) -> bool) {
        for Running { lane, in_lane, delivered, .. } in self.running.values_mut() {
            while let Some(chunk) = in_lane.pop_front_if(|chunk| is_past(*lane, chunk.progress.through)) {
                let _ = delivered.send(chunk);
            }
        }
    }
}

#[derive(Deserialize)]
struct Start {
    table: Oid,
    key: Vec<String>,
    is_view: bool,
    snapshot: Snapshot,
}

/// Each is a process, and what tells its statement from its next.
type Writers = Vec<(Option<i32>, String)>;

/// Ends a run, also when its task is aborted.
struct Offered(u64, UnboundedSender<Offer>);

impl Drop for Offered {
    fn drop(&mut self) {
        let _ = self.1.send(Offer::End(self.0));
    }
}

struct Task {
    job: Arc<Backfill>,
    store: Arc<Store>,
    charset: Charset,
    table: Lease<Querier>,
    offers: UnboundedSender<Offer>,
    outcomes: UnboundedReceiver<Emitted>,
    progress: Progress,
    size: ChunkSize,
    is_view: bool,
}

impl Task {
    async fn run(mut self) {
        let (id, mut logged) = (self.progress.id, String::new());
        self.outcomes.recv().await;
        while let Err(error) = self.read_table().await {
            self.table.release();
            if error.code() == Some(CANCELED) {
                self.size.note_timeout(self.size.rows().min(USUAL_ROWS));
            }
            let is_failing = error.code() != Some(LOCK_NOT_AVAILABLE);
            let reason = if is_failing { one_line(&error) } else { "waiting for a lock on the table".into() };
            let _ = self.store.report_backfill(id, Some(&reason), is_failing).await;
            if std::mem::replace(&mut logged, reason) != logged {
                tracing::warn!("backfill {} is held up: {logged}", id.0);
            }
            sleep(RETRY_WAIT).await;
        }
        tracing::info!("backfill {} is done; rows sent: {}", id.0, self.progress.events);
    }

    async fn read_table(&mut self) -> Result<()> {
        static RUNS: AtomicU64 = AtomicU64::new(1);
        while !self.progress.done {
            let run = Offered(RUNS.fetch_add(1, Ordering::Relaxed), self.offers.clone());
            let key = self.start(run.0).await?;
            self.read_until_cut(run.0, &key).await?;
        }
        Ok(())
    }

    async fn connection(&mut self) -> Result<&mut Querier> {
        let connect = async {
            let mut table = Querier::connect_like(&self.store.session, self.charset.clone()).await?;
            within(CHUNK_LIMIT, table.run(SET_UP, drop)).await.map(|()| table)
        };
        self.table.get(connect).await
    }

    async fn ask<T: DeserializeOwned>(&mut self, question: &str) -> Result<T> {
        within(CHUNK_LIMIT, self.connection().await?.json(question)).await
    }

    /// Has changes noted from now on, and waits for any that the stream brought before others could see them.
    async fn start(&mut self, run: u64) -> Result<Vec<String>> {
        let (id, began) = (self.progress.id, Instant::now());
        let question = serve_statement("start_backfill", &json!({"id": id}));
        let Start { table: oid, key, is_view, snapshot } = self.ask(&question).await?;
        self.is_view = is_view;
        let notes = Run::new(self.job.clone(), self.progress.clone(), oid, key.clone(), snapshot);
        let _ = self.offers.send(Offer::Start(run, Box::new(notes)));
        let question = serve_statement("writers", &json!({"table": oid}));
        let mut awaited: Writers = self.ask(&question).await?;
        while let Some((pid, _)) = awaited.first() {
            if began.elapsed() > RETRY_WAIT {
                let whom = pid.map_or("a prepared transaction".into(), |pid| format!("process {pid}"));
                self.store.report_backfill(id, Some(&format!("waiting for {whom} to finish writing")), false).await?;
            }
            self.table.idle(sleep((began.elapsed() / 4).min(RETRY_WAIT))).await;
            let writers: Writers = self.ask(&question).await?;
            awaited.retain(|writer| writers.contains(writer));
        }
        Ok(key)
    }

    async fn read_until_cut(&mut self, run: u64, key: &[String]) -> Result<()> {
        let (mut next, mut ahead, mut outcome) = (Some(self.progress.after.clone()), VecDeque::new(), Ok(()));
        let mut is_first = true;
        loop {
            if let Some(after) = next.take_if(|_| ahead.len() < CHUNKS_AHEAD) {
                match self.read_chunk(run, key, &after).await {
                    Ok(following) => {
                        next = following;
                        ahead.push_back(Instant::now());
                    }
                    // Its transaction must end now, and the chunks before it still count.
                    Err(error) => outcome = Err(error),
                }
                if outcome.is_err() {
                    self.table.release();
                } else if std::mem::take(&mut is_first) {
                    self.store.report_backfill(self.progress.id, None, false).await?;
                }
                continue;
            }
            let Some(&marked) = ahead.front() else { return outcome };
            let chunk =
                self.table.idle(self.outcomes.recv()).await.ok_or_else(|| Error::Lost("the term has ended".into()))?;
            if chunk.run != run {
                continue;
            }
            ahead.pop_front();
            (self.progress, next) = (chunk.progress, next.filter(|_| !chunk.is_cut));
            self.size.adapt(marked.elapsed());
        }
    }

    /// Returns the key to go on after, unless the table ends here.
    async fn read_chunk(&mut self, run: u64, key: &[String], after: &[String]) -> Result<Option<Vec<String>>> {
        // A view's chunk holds up its fresh changes.
        let (rows, limit) = if self.is_view {
            (self.size.rows().min(USUAL_ROWS), READ_LIMIT.as_millis())
        } else {
            (self.size.rows(), 0)
        };
        let given = json!({"id": self.progress.id, "after": after, "rows": rows});
        let open = format!("begin; set local statement_timeout = {limit}; {}", serve_statement("open_chunk", &given));
        let (offers, table) = (self.offers.clone(), self.connection().await?);
        let chunk = within(CHUNK_LIMIT, fetch_chunk(&open, table)).await?;
        let last = chunk.key_after(chunk.rows.len(), key)?.filter(|_| !chunk.is_last);
        let mark = serve_statement("mark_chunk", &json!({"numbers": chunk.rows.len() + 1})) + "; commit";
        let fitted = chunk.page.as_ref().is_some_and(|page| page.is_cut).then_some(chunk.rows.len());
        let _ = offers.send(Offer::Chunk(run, chunk));
        within(CHUNK_LIMIT, table.run(&mark, drop)).await?;
        self.size.note_read();
        fitted.into_iter().for_each(|rows| self.size.note_only_fitted(rows));
        Ok(last)
    }
}

async fn fetch_chunk(open: &str, table: &mut Querier) -> Result<Box<Chunk>> {
    let (mut chunk, mut bytes): (Box<Chunk>, _) = (table.json(open).await?, 0);
    let cursor = chunk.cursor.clone();
    if let Some(page) = &chunk.page {
        chunk.is_last = page.ends_at.is_none();
        table.run(&format!("fetch all from {cursor}"), |row| chunk.rows.push(row)).await?;
        return Ok(chunk);
    }
    // In growing steps, so that few rows are fetched in vain if they are large.
    while !chunk.is_last && chunk.rows.len() < chunk.most_rows && bytes < MOST_BYTES {
        let fitting = (MOST_BYTES - bytes) / (bytes / chunk.rows.len().max(1)).max(1) + 1;
        let (step, mut fetched) = (fitting.min(16 * chunk.rows.len() + 4).min(chunk.most_rows - chunk.rows.len()), 0);
        let keep = |row: TextRow| {
            fetched += 1;
            if bytes < MOST_BYTES {
                bytes += row.bytes();
                chunk.rows.push(row);
            }
        };
        table.run(&format!("fetch {step} from {cursor}"), keep).await?;
        chunk.is_last = fetched < step && bytes < MOST_BYTES;
    }
    Ok(chunk)
}
