//! Events that history endpoints keep.

use clap::{Args, Subcommand};

use super::api::Api;
use super::{Outcome, output};

#[derive(Args)]
pub struct HistoryFilter {
    /// An event's name, or an entity's
    #[arg(long)]
    event: Option<String>,
    /// A business event's key, or a row's, as in '{"id": 42}'
    #[arg(long)]
    key: Option<String>,
    #[arg(long)]
    correlation_id: Option<String>,
    /// Committed at or after this time; UTC unless it names a zone
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Committed before this time
    #[arg(long, value_name = "TIME")]
    until: Option<String>,
}

#[derive(Subcommand)]
pub enum HistoryCommand {
    /// List kept events, oldest first
    List {
        #[command(flatten)]
        filter: HistoryFilter,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Print kept events as JSON lines
    Download(HistoryFilter),
    /// Send kept events to an endpoint, with their control numbers
    Replay {
        endpoint: String,
        #[command(flatten)]
        filter: HistoryFilter,
    },
}

pub async fn history(api: &Api, command: HistoryCommand) -> Outcome {
    const FILTER: &str = "$1, $2, $3, $4::timestamptz, $5::timestamptz";
    let (HistoryCommand::List { filter, .. }
    | HistoryCommand::Download(filter)
    | HistoryCommand::Replay { filter, .. }) = &command;
    let HistoryFilter { event, key, correlation_id, since, until } = filter;
    let mut arguments = Vec::from([event, key, correlation_id, since, until].map(Option::as_deref));
    match &command {
        HistoryCommand::List { limit, .. } => {
            let columns = if api.json { "*" } else { "control_number, time, event, legal_entity, key, correlation_id" };
            api.list(&format!("select {columns} from rowcast.find_history({FILTER}, {limit})"), &arguments).await
        }
        HistoryCommand::Download(_) => {
            api.download(&format!("select payload::text from rowcast.find_history({FILTER})"), &arguments).await
        }
        HistoryCommand::Replay { endpoint, .. } => {
            arguments.push(Some(endpoint));
            let queued: i64 = api.value(&format!("select rowcast.replay($6, {FILTER})"), &arguments).await?;
            Ok(output::say(&format!("Events queued to be replayed: {queued}"))?)
        }
    }
}
