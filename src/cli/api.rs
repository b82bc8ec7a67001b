//! The SQL API, with its answers printed.

use std::io::{self, BufWriter, Write};

use futures_util::TryStreamExt;
use serde_json::value::RawValue;

use super::{Failure, Outcome, output};
use crate::postgres::{Result, Settings};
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

    /// Calls a function of the API that returns nothing.
    pub async fn perform(&self, call: &str, arguments: &[Option<String>]) -> Outcome {
        self.call(&format!("select rowcast.{call}"), &arguments.iter().map(Option::as_deref).collect::<Vec<_>>())
            .await?;
        Ok(output::say("Done.")?)
    }

    pub async fn download(&self, query: &str, arguments: &Texts<'_>) -> Outcome {
        let mut lines = std::pin::pin!(self.lines(query, arguments).await?);
        let mut out = BufWriter::new(io::stdout());
        while let Some(line) = lines.try_next().await? {
            out.write_all(line.as_bytes())?;
        }
        Ok(out.flush()?)
    }
}
