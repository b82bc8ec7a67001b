//! Commands about one row: `trace` and `erase`.

use clap::Args;

use super::api::Api;
use super::{Outcome, output};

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
    let (key, number) = (api.shown_key(table.as_deref(), key.as_deref()).await?, number.map(|it| it.to_string()));
    let query = format!("select * from rowcast.trace($1, $2::jsonb, $3::bigint, $4, {limit})");
    let changes = api.objects(&query, &[&table, &key, &number, &correlation_id].map(Option::as_deref)).await?;
    if changes.is_empty() {
        output::note("No such change was read within trace_retention, while its entity was active.");
    }
    Ok(if api.json { output::json(&changes) } else { output::table(&changes) }?)
}

pub async fn erase(api: &Api, table: &str, key: &str) -> Outcome {
    api.call("select rowcast.erase($1, rowcast._typed_key($2))", &[Some(table), Some(key)]).await?;
    Ok(output::say(
        "No event of that row leaves with its values. Run \"rowcast wait\" to see the stored ones rewritten.",
    )?)
}
