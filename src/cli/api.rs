//! Calls to the SQL API. Every argument travels as a text parameter, and is cast in the statement.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures_util::TryStreamExt;
use serde_json::value::RawValue;
use tokio_postgres::types::{FromSqlOwned, Json, Type};
use tokio_postgres::{Row, RowStream};

use super::{Outcome, output};
use crate::postgres::{Error, Result, Session, Settings};
use crate::store::install;

const LOCK_NOT_AVAILABLE: &str = "55P03";
const LOCK_RETRIES: usize = 10;

pub type Texts<'a> = [Option<&'a str>];

pub struct Api {
    pub session: Session,
    pub json: bool,
}

impl Api {
    pub async fn connect(settings: &Settings, json: bool) -> Result<Self> {
        let session = Session::connect(settings).await?;
        install::require_current(&session).await?;
        Ok(Self { session, json })
    }

    /// Runs a statement, and tries again while a table that it needs is busy.
    pub async fn call(&self, sql: &str, arguments: &Texts<'_>) -> Result<Vec<Row>> {
        (async || Ok(self.stream(sql, arguments).await?.try_collect().await?))
            .retry(ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(LOCK_RETRIES))
            .sleep(tokio::time::sleep)
            .when(|error: &Error| error.code() == Some(LOCK_NOT_AVAILABLE))
            .notify(|error, _| {
                output::note(&format!("{}; trying again", error.to_string().lines().next().unwrap_or_default()))
            })
            .await
    }

    async fn stream(&self, sql: &str, arguments: &Texts<'_>) -> Result<RowStream> {
        Ok(self.session.query_typed_raw(sql, arguments.iter().map(|text| (text, Type::TEXT))).await?)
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

    pub async fn list(&self, query: &str, arguments: &Texts<'_>) -> Outcome {
        let objects = self.objects(query, arguments).await?;
        Ok(if self.json { output::json(&objects) } else { output::table(&objects) }?)
    }

    /// Prints a query's `payload` column, a line each, without holding them all.
    pub async fn download(&self, query: &str, arguments: &Texts<'_>) -> Outcome {
        let rows = self.stream(&format!("select payload::text from ({query}) listed"), arguments).await?;
        let mut rows = std::pin::pin!(rows);
        let mut out = BufWriter::new(io::stdout());
        while let Some(row) = rows.try_next().await.map_err(Error::from)? {
            let hidden =
                || super::Failure::Message("some events are from a table that this role may not read in full".into());
            writeln!(out, "{}", row.try_get::<_, Option<&str>>(0).map_err(Error::from)?.ok_or_else(hidden)?)?;
        }
        Ok(out.flush()?)
    }
}
