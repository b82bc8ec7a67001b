//! `rowcast backfill`.

use std::time::Duration;

use clap::{Args, Subcommand};
use indicatif::HumanCount;
use serde::Deserialize;

use super::api::Api;
use super::{Failure, Outcome, output};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct BackfillArguments {
    #[command(subcommand)]
    command: Option<BackfillCommand>,
    /// schema.table, an entity's name, or a pattern such as 'sales.*'
    #[arg(required_unless_present = "all")]
    table: Option<String>,
    #[arg(required_unless_present = "all")]
    endpoint: Option<String>,
    /// Everything that is active for this endpoint, parents before children
    #[arg(long, value_name = "ENDPOINT", conflicts_with = "table")]
    all: Option<String>,
    /// Only this legal entity's rows
    #[arg(long)]
    legal_entity: Option<String>,
    /// Only rows with these values, as in '{"status": "paid"}'
    #[arg(long, value_name = "JSON")]
    matching: Option<String>,
    /// Return at once, instead of showing its progress
    #[arg(long)]
    detach: bool,
}

#[derive(Subcommand)]
enum BackfillCommand {
    /// List backfills
    List,
    /// Stop reading for now
    Pause { id: i64 },
    /// Go on where it stopped
    Resume { id: i64 },
    /// Stop for good
    Cancel { id: i64 },
}

pub async fn execute(api: &Api, arguments: BackfillArguments) -> Outcome {
    let BackfillArguments { command, table, endpoint, all, legal_entity, matching, detach } = arguments;
    let (table, endpoint) = if all.is_some() { (Some("*.*".into()), all) } else { (table, endpoint) };
    let (call, done, id) = match command {
        Some(BackfillCommand::List) => return api.list("select * from rowcast.backfills order by id", &[]).await,
        Some(BackfillCommand::Pause { id }) => ("pause", "Paused", id),
        Some(BackfillCommand::Resume { id }) => ("resume", "Resumed", id),
        Some(BackfillCommand::Cancel { id }) => ("cancel", "Cancelled", id),
        None => {
            let given = [&table, &endpoint, &legal_entity, &matching].map(Option::as_deref);
            let id: i64 = api.value("select rowcast.backfill($1, $2, $3, $4::jsonb)", &given).await?;
            let ids =
                if table.is_some_and(|it| it.contains('*')) { unfinished_through(api, id).await? } else { vec![id] };
            output::say(&match ids.len() {
                1 => format!("Started backfill {id}. The daemon runs it, whether or not this command does."),
                count => format!("Started {count} backfills. The daemon runs them, whether or not this command does."),
            })?;
            for id in ids.into_iter().filter(|_| !detach) {
                follow(api, id).await?;
            }
            return Ok(());
        }
    };
    api.call(&format!("select rowcast.{call}_backfill({id})"), &[]).await?;
    Ok(output::say(&format!("{done} backfill {id}."))?)
}

/// An endpoint's backfills start in the order of their ids.
async fn unfinished_through(api: &Api, last: i64) -> Outcome<Vec<i64>> {
    let query = format!(
        "select array(select id from rowcast.backfills where id = {last} or id < {last} and state in ('running', 'queued', 'failing') \
         and endpoint = (select endpoint from rowcast.backfills where id = {last}) order by id)"
    );
    Ok(api.value(&query, &[]).await?)
}

#[derive(Deserialize)]
struct State {
    state: String,
    reason: Option<String>,
    rows_read: u64,
    rows_expected: u64,
    events: u64,
    time_left: Option<String>,
}

async fn follow(api: &Api, id: i64) -> Outcome {
    let (bar, mut said) = (output::bar("{bar:30} {human_pos} of about {human_len} rows{msg}"), None);
    let query = format!("select * from rowcast.backfills where id = {id}");
    loop {
        let now: State = serde_json::from_str(api.object(&query, &[]).await?.get())?;
        if !matches!(&*now.state, "running" | "queued") {
            bar.finish_and_clear();
            let cause = now.reason.map(|reason| format!(": {reason}\n  It is tried again until it is cancelled."));
            return match &*now.state {
                "done" => Ok(output::say(&format!("Rows sent: {}", HumanCount(now.events)))?),
                state => Err(Failure::Message(format!("backfill {id} is {state}{}", cause.unwrap_or_default()))),
            };
        }
        bar.set_length(now.rows_expected);
        bar.set_position(now.rows_read);
        bar.set_message(now.time_left.map(|left| format!(", {left} left")).unwrap_or_default());
        if std::mem::replace(&mut said, now.reason) != said {
            said.iter().for_each(|reason| bar.suspend(|| output::note(&format!("Held up: {reason}"))));
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
