//! Commands for whoever is on call: status, doctor, and waiting for delivery.

use std::time::{Duration, Instant};

use indicatif::HumanBytes;
use jiff::SignedDuration;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::api::Api;
use super::{Failure, Outcome, output};
use crate::doctor::{self, Finding};
use crate::postgres::Settings;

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
    let object = api.object(query, &[]).await?;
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
    let position = status.retained_wal_bytes.map_or(", retaining no WAL".into(), |retained| {
        format!(", at {}, retaining {} of WAL", known(&status.checkpoint_lsn), HumanBytes(retained))
    });
    let mut lines = vec![
        (status.source.as_str(), if status.healthy { "healthy" } else { "UNHEALTHY" }.to_owned()),
        ("daemon", if status.daemon_running { "running" } else { "not running" }.into()),
        ("slot", known(&status.slot) + &position),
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
    /// That are marked and not read yet. `None` if no view is active.
    documents: Option<u64>,
    waiting: u64,
    redactions: u64,
    failed: u64,
}

pub async fn wait(api: &Api, timeout: SignedDuration) -> Outcome {
    let started = Instant::now();
    let new_mark = || api.value::<Option<String>>("select rowcast._call('mark')", &[]);
    let (mut mark, mut has_read_documents) = (new_mark().await?, false);
    let bar = output::bar("{bar:30} {msg} ({eta} left)");
    let mut through = None;
    loop {
        let asked = Instant::now();
        let query = "select rowcast._call('progress', $1, $2)";
        let progress: Progress =
            serde_json::from_str(&api.value::<String>(query, &[mark.as_deref(), through.as_deref()]).await?)?;
        let documents = progress.documents.filter(|_| !has_read_documents);
        // Documents enter the stream after the changes that marked them.
        if progress.through.is_some() && documents == Some(0) {
            (mark, through, has_read_documents) = (new_mark().await?, None, true);
            continue;
        }
        let (left, state) = match progress.through {
            None => (progress.unread_bytes, format!("{} of WAL to read", HumanBytes(progress.unread_bytes))),
            Some(_) if let Some(documents) = documents => (documents, format!("{documents} documents to read")),
            Some(_) if progress.waiting == 0 => (progress.redactions, "stored events to rewrite".into()),
            Some(_) => (progress.waiting, format!("{} events waiting", progress.waiting)),
        };
        if progress.through.is_some() && documents.is_none() && progress.waiting + progress.redactions == 0 {
            bar.finish_and_clear();
            return match progress.failed {
                0 => Ok(output::say("Everything is delivered.")?),
                failed => {
                    Err(Failure::Message(format!("events in the error log: {failed}\n  Run: rowcast errors list")))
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
