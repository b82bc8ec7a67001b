//! Calls to the SQL API. Every argument travels as a text parameter, and is cast in the statement.

use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use futures_util::{Stream, StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_postgres::types::{FromSqlOwned, Json, Type};
use tokio_postgres::{Row, RowStream};

use super::install;
use crate::postgres::{DENIED, Error, LOCK_NOT_AVAILABLE, Result, ServerError, Session, Settings};

const LOCK_RETRIES: usize = 10;
const LOOKUP_LIMIT: Duration = Duration::from_secs(20);
const NOT_READY: &str = "55000";
const TEST_LIMIT: Duration = Duration::from_secs(30);

pub type Texts<'a> = [Option<&'a str>];

pub struct Api {
    pub session: Session,
}

impl Api {
    pub async fn connect(settings: &Settings) -> Result<Self> {
        let session = Session::connect(settings).await?;
        install::require_current(&session).await?;
        Ok(Self { session })
    }

    /// Runs a statement, and tries again while a table that it needs is busy.
    pub async fn call(&self, sql: &str, arguments: &Texts<'_>) -> Result<Vec<Row>> {
        (|| self.call_once(sql, arguments))
            .retry(ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(LOCK_RETRIES))
            .sleep(tokio::time::sleep)
            .when(|error: &Error| error.code() == Some(LOCK_NOT_AVAILABLE))
            .notify(|error, _| tracing::warn!("{}; trying again", error.to_string().lines().next().unwrap_or_default()))
            .await
    }

    pub async fn call_once(&self, sql: &str, arguments: &Texts<'_>) -> Result<Vec<Row>> {
        Ok(self.stream(sql, arguments).await?.try_collect().await?)
    }

    async fn stream(&self, sql: &str, arguments: &Texts<'_>) -> Result<RowStream> {
        let parameters: Vec<_> = arguments.iter().map(|text| (text, Type::TEXT)).collect();
        Ok(self.session.query_typed_raw(sql, parameters).await?)
    }

    /// A query's one column as lines of a file, without holding them all. Null is a payload that the role may not read.
    pub async fn lines(
        &self,
        query: &str,
        arguments: &Texts<'_>,
    ) -> Result<impl Stream<Item = Result<String>> + use<>> {
        let hidden = || {
            let message = "some events are from a table that this role may not read in full".into();
            let hint = Some("Narrow the choice, or grant the role SELECT on that table.".into());
            Error::Server(ServerError { code: DENIED.into(), message, detail: None, hint })
        };
        let rows = self.stream(query, arguments).await?;
        Ok(rows.map(move |row| Ok(row?.try_get::<_, Option<String>>(0)?.ok_or_else(hidden)? + "\n")))
    }

    /// The first column of a statement's one row.
    pub async fn value<T: FromSqlOwned>(&self, sql: &str, arguments: &Texts<'_>) -> Result<T> {
        let rows = self.call(sql, arguments).await?;
        Ok(rows.first().ok_or_else(|| Error::Protocol("the statement gave no row".into()))?.try_get(0)?)
    }

    /// A query's rows as JSON objects, not parsed, so that an event's numbers stay as they are.
    pub async fn objects(&self, query: &str, arguments: &Texts<'_>) -> Result<Vec<Box<RawValue>>> {
        let rows = self.call(&format!("select to_json(listed) from ({query}) listed"), arguments).await?;
        rows.iter().map(|row| Ok(row.try_get::<_, Json<_>>(0)?.0)).collect()
    }

    /// A key as it was typed, as JSON; and hashed, if the table's events have it so.
    pub async fn shown_key(&self, table: Option<&str>, typed: Option<&str>) -> Result<Option<String>> {
        #[derive(Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Answer {
            Key(Box<RawValue>),
            Lookup(i64),
        }
        let key: Option<String> = self.value("select rowcast._typed_key($1)::text", &[typed]).await?;
        if table.is_none() || key.is_none() {
            return Ok(key);
        }
        let (mut lookup, started) = (None, Instant::now());
        while started.elapsed() < LOOKUP_LIMIT {
            let (call, given) =
                ("select rowcast._call('look_up_key', $1, $2, $3)", [table, key.as_deref(), lookup.as_deref()]);
            match serde_json::from_str(&self.value::<String>(call, &given).await?)? {
                Answer::Key(shown) => return Ok(Some(shown.get().into())),
                Answer::Lookup(id) => lookup = Some(id.to_string()),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let (message, hint) = ("the daemon has not hashed the key".into(), "To see why, run: rowcast status".into());
        Err(Error::Server(ServerError { code: NOT_READY.into(), message, detail: None, hint: Some(hint) }))
    }

    /// Sends a test event, and says why it is not delivered if it is not.
    pub async fn test_endpoint(&self, name: &str, event: Option<&str>, data: Option<&str>) -> Result<Option<String>> {
        let test: String =
            self.value("select rowcast.test_endpoint($1, $2, $3::jsonb)", &[Some(name), event, data]).await?;
        let (mark, started): (String, _) = (self.value("select rowcast._call('mark')", &[]).await?, Instant::now());
        while started.elapsed() < TEST_LIMIT {
            let ask = "select rowcast._call('test_outcome', $1, $2, $3)";
            match self.value::<Option<String>>(ask, &[Some(name), Some(&test), Some(&mark)]).await? {
                Some(cause) => return Ok(Some(cause).filter(|cause| !cause.is_empty())),
                None => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
        Ok(Some("it still waits behind other events; see rowcast status".into()))
    }
}
