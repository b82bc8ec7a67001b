//! The `rowcast` schema: installing it, and the daemon's calls into it.

pub mod api;
pub mod batch;
mod config;
pub mod install;
pub mod merges;
mod records;
mod redaction;
mod resends;
pub mod trace;

use std::sync::Arc;
use std::time::Duration;

pub use batch::{BacklogBatch, Batch, Stored};
pub use config::{Config, EndpointRecord, ListenerRecord, Rights};
pub use merges::Merge;
pub use records::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Mutex, MutexGuard};
use tokio_postgres::Row;
use tokio_postgres::types::{FromSql, Json, ToSql, Type};

use self::batch::Encoding;
use self::install::API_DIGEST;
use crate::format::Layouts;
use crate::model::{BackfillId, ControlNumber, EntityId, LaneId, Oid};
use crate::postgres::{Result, Session, Settings, within};
use crate::view::mask;

/// Longer than any call takes, and short enough to notice a half-open connection within a minute.
const CALL_LIMIT: Duration = Duration::from_secs(45);

/// A statement's parameters are copied twice, and PostgreSQL takes at most 1 GB of them, so a large save goes in parts.
const PART_BYTES: usize = 1 << 20;

type Parameters<'a> = [(&'a (dyn ToSql + Sync), Type)];

/// Makes one of the daemon's calls, which `sql/boundary.sql` lists.
pub async fn serve<T: DeserializeOwned>(
    session: &Session,
    call: &str,
    given: &(impl Serialize + Sync + std::fmt::Debug),
    payloads: &[Option<&[u8]>],
) -> Result<T> {
    let parameters: &Parameters<'_> =
        &[(&*API_DIGEST, Type::TEXT), (&call, Type::TEXT), (&Json(given), Type::JSONB), (&payloads, Type::BYTEA_ARRAY)];
    let Json(answer) =
        session.query_typed_one("select rowcast._serve($1, $2, $3, $4)", parameters).await?.try_get(0)?;
    Ok(answer)
}

/// Such a call as one statement, for `given` values that need no quoting.
pub fn serve_statement(call: &str, given: &serde_json::Value) -> String {
    format!("select rowcast._serve('{}', '{call}', '{given}')", *API_DIGEST)
}

pub struct Store {
    pub session: Session,
    /// Locked for each call. Another task's failure inside a save's transaction would turn its commit into a silent rollback.
    in_transaction: Mutex<bool>,
    /// As last read, with their stamp.
    layouts: Mutex<(Option<String>, Arc<Layouts>)>,
}

impl Store {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        Ok(Self {
            session: Session::connect(settings).await?,
            in_transaction: Mutex::default(),
            layouts: Mutex::default(),
        })
    }

    /// Makes this session fit to lead: it ends if the daemon freezes, and its commits are durable.
    /// They wait for no standby, which might be this very daemon; `Acknowledger` covers failover.
    pub async fn prepare_to_lead(&self) -> Result<()> {
        self.run("set idle_session_timeout = '30s'; set tcp_user_timeout = '30s'; set synchronous_commit = local; listen rowcast").await
    }

    pub async fn run(&self, sql: &str) -> Result<()> {
        let _lock = self.lock_session().await?;
        self.execute(sql).await
    }

    pub async fn ask<T: DeserializeOwned>(&self, call: &str, given: serde_json::Value) -> Result<T> {
        let _lock = self.lock_session().await?;
        within(CALL_LIMIT, serve(&self.session, call, &given, &[])).await
    }

    pub async fn try_to_lead(&self) -> Result<bool> {
        self.ask("take_leadership", json!({"has_mask_secret": mask::has_secret()})).await
    }

    pub async fn resume(&self) -> Result<Resume> {
        self.ask("resume", json!({})).await
    }

    pub async fn config(&self, check_rights: bool) -> Result<Config> {
        let config: Config = self.ask("config", json!({"check_rights": check_rights})).await?;
        let mut known = self.layouts.lock().await;
        if config.layouts_stamp.is_some() && config.layouts_stamp != known.0 {
            *known = (config.layouts_stamp.clone(), self.ask("layouts", json!({})).await?);
        }
        Ok(Config { layouts: known.1.clone(), ..config })
    }

    pub async fn save(&self, mut save: Save) -> Result<()> {
        let mut in_transaction = self.lock_session().await?;
        if save.bytes() <= PART_BYTES && save.merges.is_empty() {
            return self.write(save).await;
        }
        *in_transaction = true;
        self.execute("begin").await?;
        for merge in std::mem::take(&mut save.merges) {
            save.fates.push(self.write_merge(merge).await?);
        }
        while save.bytes() > PART_BYTES {
            let batches = first_part(&mut save.batches, |batch| batch.bytes);
            let failures = first_part(&mut save.failures, |failure| failure.event.weight());
            self.write(Save { batches, failures, ..Save::default() }).await?;
        }
        self.write(save).await?;
        *in_transaction = false;
        self.execute("commit").await
    }

    async fn write(&self, mut save: Save) -> Result<()> {
        #[derive(Debug, Serialize)]
        struct State<'a> {
            #[serde(flatten)]
            save: &'a Save,
            batches: &'a [Batch],
        }
        let batches: Vec<_> = save.batches.drain(..).map(BacklogBatch::encode).collect();
        let failures: Vec<_> = save.failures.iter().map(Failure::payload).collect();
        let failures = failures.iter().map(|payload| &**payload);
        let trace = save.trace.iter().flat_map(|block| &block.columns).map(Vec::as_slice);
        let payloads: Vec<_> = trace.chain(batches.iter().map(|it| &*it.payload)).chain(failures).map(Some).collect();
        within(CALL_LIMIT, serve(&self.session, "save", &State { save: &save, batches: &batches }, &payloads)).await
    }

    /// The lane's next stored events, up to about `most_bytes`. Empty only if there are none.
    pub async fn read_backlog(&self, lane: LaneId, after: ControlNumber, most_bytes: usize) -> Result<Vec<Stored>> {
        let LaneId { endpoint_id, entity_id } = lane;
        let given =
            json!({"endpoint_id": endpoint_id, "entity_id": entity_id, "after": after, "most_bytes": most_bytes});
        let rows = self.fetch("backlog", given).await?;
        let batches = heads_and_payloads::<Encoding>(&rows)?;
        Ok(batch::unpack(batches.iter().map(|(encoding, payload)| (encoding, *payload)), after, most_bytes)?)
    }

    /// Empty only if there are none.
    pub async fn read_batches(&self, wanted: &BatchesWanted) -> Result<Vec<LoadedBatch>> {
        #[derive(Deserialize)]
        struct Head {
            entity_id: EntityId,
            #[serde(flatten)]
            encoding: Encoding,
        }
        let rows = self.fetch("batches", json!(wanted)).await?;
        let unpack = |(Head { entity_id, encoding }, payload)| {
            let events = encoding.unpack(payload, ControlNumber(i64::MIN)).collect::<serde_json::Result<_>>()?;
            Ok(LoadedBatch { entity_id, events })
        };
        heads_and_payloads(&rows)?.into_iter().map(unpack).collect()
    }

    async fn fetch(&self, call: &str, given: serde_json::Value) -> Result<Vec<Row>> {
        let _lock = self.lock_session().await?;
        self.fetch_in_turn(call, given).await
    }

    async fn fetch_in_turn(&self, call: &str, given: serde_json::Value) -> Result<Vec<Row>> {
        let parameters: &Parameters<'_> = &[(&*API_DIGEST, Type::TEXT), (&call, Type::TEXT), (&given, Type::JSONB)];
        let rows = self.session.query_typed("select * from rowcast._fetch($1, $2, $3)", parameters);
        within(CALL_LIMIT, async { Ok(rows.await?) }).await
    }

    pub async fn describe(&self, table: Oid, types: &[Oid]) -> Result<Description> {
        let call = "select rowcast._call('describe', $1::text, $2::text)::jsonb";
        self.json(call, &[(&table, Type::OID), (&types, Type::OID_ARRAY)]).await
    }

    pub async fn charset<T: DeserializeOwned>(&self) -> Result<T> {
        self.json("select rowcast._charset()", &[]).await
    }

    /// Whether a walsender is at work, and not waiting for its client or for WAL.
    pub async fn is_busy(&self, walsender: i32) -> Result<bool> {
        let busy = "select exists (select from pg_stat_activity \
            where pid = $1 and (wait_event_type in ('Client', 'Activity')) is not true)";
        self.value(busy, &[(&walsender, Type::INT4)]).await
    }

    pub async fn report_fault(&self, cause: Option<&str>) -> Result<()> {
        self.ask("report_fault", json!({"cause": cause})).await
    }

    pub async fn report_backfill(&self, id: BackfillId, reason: Option<&str>, is_failing: bool) -> Result<()> {
        self.ask("report_backfill", json!({"id": id, "reason": reason, "is_failing": is_failing})).await
    }

    pub async fn report_gap(&self, cause: &str) -> Result<()> {
        self.ask("report_gap", json!({"cause": cause})).await
    }

    /// Waits for the session, and ends the transaction of a save that failed or was dropped.
    async fn lock_session(&self) -> Result<MutexGuard<'_, bool>> {
        let mut in_transaction = self.in_transaction.lock().await;
        if std::mem::take(&mut *in_transaction) {
            self.execute("rollback").await?;
        }
        Ok(in_transaction)
    }

    async fn execute(&self, sql: &str) -> Result<()> {
        within(CALL_LIMIT, async { Ok(self.session.batch_execute(sql).await?) }).await
    }

    async fn value<T: for<'a> FromSql<'a>>(&self, sql: &str, parameters: &Parameters<'_>) -> Result<T> {
        let _lock = self.lock_session().await?;
        within(CALL_LIMIT, async { Ok(self.session.query_typed_one(sql, parameters).await?.try_get(0)?) }).await
    }

    pub async fn json<T: DeserializeOwned>(&self, sql: &str, parameters: &Parameters<'_>) -> Result<T> {
        self.value(sql, parameters).await.map(|Json(value)| value)
    }
}

/// A row without a payload has an empty one.
fn heads_and_payloads<T: DeserializeOwned>(rows: &[Row]) -> Result<Vec<(T, &[u8])>> {
    rows.iter()
        .map(|row| Ok((row.try_get::<_, Json<T>>(0)?.0, row.try_get::<_, Option<_>>(1)?.unwrap_or_default())))
        .collect()
}

/// Takes at least one, if there is one.
fn first_part<T>(items: &mut Vec<T>, bytes: impl Fn(&T) -> usize) -> Vec<T> {
    let mut total = 0;
    let is_in_part = |item: &&T| {
        total += bytes(item);
        total <= PART_BYTES
    };
    let count = items.iter().take_while(is_in_part).count().max(1).min(items.len());
    items.drain(..count).collect()
}
