//! Commands about one row: `trace` and `erase`.

use std::time::{Duration, Instant};

use clap::Args;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::api::Api;
use super::{Failure, Outcome, output};

const LOOKUP_LIMIT: Duration = Duration::from_secs(20);

#[derive(Args)]
#[command(group(clap::ArgGroup::new("what").required(true).multiple(true).args(["table", "number", "correlation_id"])))]
pub struct Trace {
    /// schema.table, or an entity's name
    table: Option<String>,
    /// Its value, or a JSON object as in '{"order_id": 42, "line": 1}'
    #[arg(allow_negative_numbers = true)]
    key: Option<String>,
    /// The change with this control number
    #[arg(long, visible_alias = "control-number")]
    number: Option<i64>,
    /// The changes with this correlation id
    #[arg(long, value_name = "ID")]
    correlation_id: Option<String>,
    /// Show this many of the newest changes
    #[arg(long, default_value_t = 100)]
    limit: u32,
}

pub async fn trace(api: &Api, Trace { table, key, number, correlation_id, limit }: Trace) -> Outcome {
    let (key, number) = (shown_key(api, table.as_deref(), key.as_deref()).await?, number.map(|it| it.to_string()));
    let query = format!("select * from rowcast.trace($1, $2::jsonb, $3::bigint, $4, {limit})");
    let changes = api.objects(&query, &[&table, &key, &number, &correlation_id].map(Option::as_deref)).await?;
    if changes.is_empty() {
        output::note("No such change was read within trace_retention, while its entity was active.");
    }
    Ok(if api.json { output::json(&changes) } else { output::table(&changes) }?)
}

pub async fn erase(api: &Api, table: &str, key: &str) -> Outcome {
    api.call("select rowcast.erase($1, $2::jsonb)", &[Some(table), Some(&json_key(key))]).await?;
    Ok(output::say(
        "No event of that row leaves with its values. Run \"rowcast wait\" to see the stored ones rewritten.",
    )?)
}

fn json_key(typed: &str) -> String {
    let is_object = typed.trim_start().starts_with('{') && serde_json::from_str::<&RawValue>(typed).is_ok();
    if is_object { typed.into() } else { serde_json::Value::from(typed).to_string() }
}

/// A key as it was typed, as JSON; and hashed, if the table's events have it so.
pub async fn shown_key(api: &Api, table: Option<&str>, typed: Option<&str>) -> Outcome<Option<String>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Answer {
        Key(Box<RawValue>),
        Lookup(i64),
    }
    let (key, mut lookup, started) = (typed.map(json_key), None, Instant::now());
    if table.is_none() || key.is_none() {
        return Ok(key);
    }
    while started.elapsed() < LOOKUP_LIMIT {
        let (call, given) =
            ("select rowcast._call('look_up_key', $1, $2, $3)", [table, key.as_deref(), lookup.as_deref()]);
        match serde_json::from_str(&api.value::<String>(call, &given).await?)? {
            Answer::Key(shown) => return Ok(Some(shown.get().into())),
            Answer::Lookup(id) => lookup = Some(id.to_string()),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Err(Failure::Message("the daemon has not hashed the key\n  To see why, run: rowcast status".into()))
}
