//! Commands for whoever is on call: status, waiting for delivery, the backlog and the error log.

use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use jiff::SignedDuration;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::api::{Api, Texts};
use super::arguments::{BacklogCommand, ErrorFilter, ErrorsCommand, Scope};
use super::{Failure, Outcome, output};
use crate::doctor::{self, Finding};
use crate::postgres::Settings;

const IN_SCOPE: &str = "($1 is null or entity = $1) and ($2 is null or endpoint = $2)";

async fn one(api: &Api, query: &str, arguments: &Texts<'_>) -> Outcome<Box<RawValue>> {
    api.objects(query, arguments).await?.pop().ok_or_else(|| Failure::Message("there is no such entry".into()))
}

fn parse<T: DeserializeOwned>(object: &RawValue) -> Outcome<T> {
    Ok(serde_json::from_str(object.get())?)
}

#[derive(Deserialize)]
struct Status {
    source: String,
    healthy: bool,
    problems: Vec<String>,
    warnings: Vec<String>,
    daemon_running: bool,
    slot: Option<String>,
    checkpoint_lsn: Option<String>,
    retained_wal_bytes: Option<u64>,
    waiting: u64,
    errors: u64,
    storage_bytes: u64,
    storage_budget_bytes: u64,
    lanes: Vec<Box<RawValue>>,
}

pub async fn status(api: &Api) -> Outcome {
    let query = "select *, array(select to_json(l) from (select endpoint, entity, state, reason, waiting, oldest_age, time_to_drain \
        from rowcast.lanes order by state = 'ready', endpoint, entity) l) as lanes from rowcast.status";
    let object = one(api, query, &[]).await?;
    let status: Status = parse(&object)?;
    if api.json {
        output::json(&object)?;
    } else {
        print_status(&status)?;
    }
    if status.healthy { Ok(()) } else { Err(Failure::Unhealthy) }
}

fn print_status(status: &Status) -> std::io::Result<()> {
    const LANES_SHOWN: usize = 20;
    let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "none".into());
    let retained = HumanBytes(status.retained_wal_bytes.unwrap_or(0));
    let mut lines = vec![
        (status.source.as_str(), if status.healthy { "healthy" } else { "UNHEALTHY" }.to_owned()),
        ("daemon", if status.daemon_running { "running" } else { "not running" }.into()),
        ("slot", format!("{}, at {}, retaining {retained} of WAL", known(&status.slot), known(&status.checkpoint_lsn))),
        ("events", format!("{} waiting, {} in the error log", status.waiting, status.errors)),
        ("storage", format!("{} of {}", HumanBytes(status.storage_bytes), HumanBytes(status.storage_budget_bytes))),
    ];
    lines.extend(status.problems.iter().map(|problem| ("problem", problem.clone())));
    lines.extend(status.warnings.iter().map(|warning| ("warning", warning.clone())));
    output::grid(lines.into_iter().map(|(name, text)| vec![name.to_owned(), text]))?;
    if !status.lanes.is_empty() {
        output::say("")?;
        output::table(&status.lanes[..status.lanes.len().min(LANES_SHOWN)])?;
    }
    if status.lanes.len() > LANES_SHOWN {
        output::say(&format!("and {} more; see rowcast lanes", status.lanes.len() - LANES_SHOWN))?;
    }
    Ok(())
}

pub async fn doctor(settings: &Settings, json: bool) -> Outcome {
    let findings = doctor::examine(settings).await;
    if json {
        output::json(&findings)?;
    } else {
        let lines = |finding: &Finding| {
            let fix = finding.remedy.iter().map(|remedy| vec![String::new(), format!("  {remedy}")]);
            std::iter::once(vec![finding.severity.clone(), finding.message.clone()]).chain(fix).collect::<Vec<_>>()
        };
        output::grid(findings.iter().flat_map(lines))?;
    }
    if findings.iter().any(Finding::is_problem) { Err(Failure::Unhealthy) } else { Ok(()) }
}

#[derive(Deserialize)]
struct Progress {
    through: Option<i64>,
    unread_bytes: u64,
    waiting: u64,
    failed: u64,
}

pub async fn wait(api: &Api, timeout: SignedDuration) -> Outcome {
    let started = Instant::now();
    let mark: Option<String> = api.value("select rowcast._mark()::text", &[]).await?;
    let bar = output::bar("{bar:30} {msg} ({eta} left)");
    let mut through = None;
    loop {
        let asked = Instant::now();
        let query = "select * from rowcast._progress($1::pg_lsn, $2::bigint)";
        let progress: Progress = parse(&one(api, query, &[mark.as_deref(), through.as_deref()]).await?)?;
        let (left, state) = match progress.through {
            None => (progress.unread_bytes, format!("{} of WAL to read", HumanBytes(progress.unread_bytes))),
            Some(_) => (progress.waiting, format!("{} events waiting", progress.waiting)),
        };
        if progress.through.is_some() && progress.waiting == 0 {
            bar.finish_and_clear();
            return match progress.failed {
                0 => Ok(output::say("Everything is delivered.")?),
                failed => {
                    Err(Failure::Message(format!("{failed} events are in the error log\n  Run: rowcast errors list")))
                }
            };
        }
        if started.elapsed() >= timeout.unsigned_abs() {
            bar.finish_and_clear();
            return Err(Failure::Message(format!("timed out with {state}\n  To see why, run: rowcast status")));
        }
        let phase_changed = through.is_none() && progress.through.is_some();
        if phase_changed || bar.length() < Some(left) {
            bar.set_length(left);
            bar.reset_eta();
        }
        bar.set_position(bar.length().unwrap_or(left) - left);
        bar.set_message(state);
        through = progress.through.map(|number| number.to_string());
        tokio::time::sleep(Duration::from_millis(50).max(asked.elapsed() * 4)).await;
    }
}

pub async fn backlog(api: &Api, command: BacklogCommand) -> Outcome {
    match command {
        BacklogCommand::List { scope: Scope { entity, endpoint }, limit } => {
            let query = format!(
                "select endpoint, control_number, event, legal_entity, stored_at from rowcast.backlog where {IN_SCOPE} limit {limit}"
            );
            api.list(&query, &[entity.as_deref(), endpoint.as_deref()]).await
        }
        BacklogCommand::Download(Scope { entity, endpoint }) => {
            api.download(
                &format!("select payload from rowcast.backlog where {IN_SCOPE}"),
                &[entity.as_deref(), endpoint.as_deref()],
            )
            .await
        }
        BacklogCommand::Discard { endpoint, entity } => {
            let discarded = api
                .value::<i64>("select rowcast.discard_backlog($1, $2)", &[Some(&endpoint), entity.as_deref()])
                .await?;
            Ok(output::say(&format!("Events discarded: {discarded}"))?)
        }
    }
}

pub async fn errors(api: &Api, command: ErrorsCommand) -> Outcome {
    let chosen = format!(
        "from rowcast.errors where {IN_SCOPE} and ($3 is null or event = $3) and ($4 is null or strpos(lower(cause), lower($4)) > 0) \
         and ($5 = '' or id = any (string_to_array($5, ',')::bigint[])) order by id"
    );
    let (filter, to) = match &command {
        ErrorsCommand::Show { id } => {
            let entry =
                one(api, "select * from rowcast.errors where id = $1::bigint", &[Some(&id.to_string())]).await?;
            return Ok(if api.json { output::json(&entry) } else { output::record(&entry) }?);
        }
        ErrorsCommand::List { filter, .. } | ErrorsCommand::Download(filter) => (filter, None),
        ErrorsCommand::Resend { choice, to } => (&choice.filter, to.as_deref()),
        ErrorsCommand::Discard(choice) => (&choice.filter, None),
    };
    let ErrorFilter { ids, scope, event, cause } = filter;
    let ids = ids.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
    let arguments =
        [scope.entity.as_deref(), scope.endpoint.as_deref(), event.as_deref(), cause.as_deref(), Some(&ids), to];
    let (done, call) = match command {
        ErrorsCommand::List { limit, .. } => {
            let columns =
                "id, endpoint, event, control_number, state, attempts, first_attempt_at, last_attempt_at, cause";
            return api.list(&format!("select {columns} {chosen} limit {limit}"), &arguments).await;
        }
        ErrorsCommand::Resend { .. } => {
            ("queued to be resent", format!("select rowcast.resend(array(select id {chosen}), $6)"))
        }
        ErrorsCommand::Discard(_) => ("discarded", format!("select rowcast.discard(array(select id {chosen}))")),
        _ => return api.download(&format!("select payload {chosen}"), &arguments).await,
    };
    Ok(output::say(&format!("Events {done}: {}", api.value::<i64>(&call, &arguments).await?))?)
}
