//! The SQL API, with its answers printed.

use std::io::{self, BufWriter, Write};

use futures_util::TryStreamExt;
use serde_json::value::RawValue;

use super::{Failure, Outcome, output};
use crate::postgres::{Error, Result, Settings};
use crate::store::api::{Api as Calls, Texts};

pub struct Api {
    calls: Calls,
    pub json: bool,
}

impl std::ops::Deref for Api {
    type Target = Calls;

    fn deref(&self) -> &Calls {
        &self.calls
    }
}

impl Api {
    pub async fn connect(settings: &Settings, json: bool) -> Result<Self> {
        Ok(Self { calls: Calls::connect(settings).await?, json })
    }

    pub async fn object(&self, query: &str, arguments: &Texts<'_>) -> Outcome<Box<RawValue>> {
        self.objects(query, arguments).await?.pop().ok_or_else(|| Failure::Message("there is no such entry".into()))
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
            let hidden = || Failure::Message("some events are from a table that this role may not read in full".into());
            writeln!(out, "{}", row.try_get::<_, Option<&str>>(0).map_err(Error::from)?.ok_or_else(hidden)?)?;
        }
        Ok(out.flush()?)
    }
}
