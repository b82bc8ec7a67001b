//! `take-over`: waits for another slot's reader to stop, and has the daemon go on from there.

use std::time::{Duration, Instant};

use clap::Args;
use serde::Deserialize;
use tokio::time::sleep;

use super::api::Api;
use super::{Failure, Outcome, output};

const POLL: Duration = Duration::from_millis(200);
/// A reader that has let go of its slot may still be sending what it had read, or be about to reconnect.
const QUIET: Duration = Duration::from_secs(3);

#[derive(Args)]
pub struct TakeOver {
    /// The other reader's replication slot; Debezium's is by default debezium
    slot: String,
    endpoint: String,
    /// The publication that it reads; by default the only one besides rowcast's, or else dbz_publication
    #[arg(long)]
    publication: Option<String>,
    /// Drop that slot at the end, so that PostgreSQL keeps no WAL for it
    #[arg(long)]
    drop_slot: bool,
}

#[derive(Deserialize)]
struct State {
    stage: Stage,
    /// The process that reads the slot.
    reader: Option<i32>,
    notes: Vec<String>,
    /// Another endpoint that needs the slot.
    awaited_by: Option<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Stage {
    Awaited,
    Reading,
    Done,
}

pub async fn take_over(api: &Api, TakeOver { slot, endpoint, publication, drop_slot }: TakeOver) -> Outcome {
    let arguments = [Some(&*slot), Some(&*endpoint), publication.as_deref()];
    let call = async |name: &str| {
        api.value::<String>(&format!("select rowcast._call('{name}', $1, $2, $3)"), &arguments).await
    };
    let state = async || Outcome::Ok(serde_json::from_str::<State>(&call("take_over_state").await?)?);

    let State { stage, reader, notes, .. } = state().await?;
    notes.iter().for_each(|note| output::note(note));
    if stage == Stage::Awaited {
        if let Some(process) = reader {
            output::say(&format!(
                "rowcast is ready. It is safe to stop the reader of {slot} (process {process}) now."
            ))?;
        }
        let mut quiet_since = Instant::now();
        while quiet_since.elapsed() < QUIET {
            sleep(POLL).await;
            if state().await?.reader.is_some() {
                quiet_since = Instant::now();
            }
        }
        let from = call("take_over").await?;
        output::say(&format!("Nothing reads {slot}. The daemon goes on from {from}; do not start its reader again."))?;
    }
    let awaited_by = loop {
        match state().await? {
            State { stage: Stage::Reading, .. } => sleep(POLL).await,
            State { stage: Stage::Done, awaited_by, .. } => break awaited_by,
            State { notes, .. } => return Err(Failure::Message(notes.join("\n"))),
        }
    };
    output::say(&format!("{endpoint} has taken over from {slot}."))?;
    if drop_slot {
        if let Some(other) = awaited_by {
            let cause = format!("the slot {slot} is kept, since {other} waits for it");
            return Err(Failure::Message(format!("{cause}\n  Run: rowcast take-over {slot} {other} --drop-slot")));
        }
        api.call(
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = $1",
            &[Some(&slot)],
        )
        .await?;
        return Ok(output::say(&format!("The slot {slot} is dropped."))?);
    }
    Ok(output::say("PostgreSQL keeps WAL for that slot until it is dropped: run this again with --drop-slot.")?)
}
