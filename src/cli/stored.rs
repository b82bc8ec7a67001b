//! The backlog and the error log.

use clap::{Args, Subcommand};

use super::api::Api;
use super::configure::Scope;
use super::{Outcome, output};

const FOUND: &str = "($1 is null or entity = (select rowcast._entity_name($1))) and ($2 is null or endpoint = $2) \
    and ($3 is null or rowcast._has_key(key, $3::jsonb))";

#[derive(Args)]
pub struct Search {
    #[command(flatten)]
    scope: Scope,
    /// Only this row's: its key's value, or a JSON object
    #[arg(long, allow_negative_numbers = true)]
    key: Option<String>,
}

impl Search {
    /// Those of `FOUND`.
    async fn arguments(&self, api: &Api) -> Outcome<[Option<String>; 3]> {
        let Self { scope: Scope { entity, endpoint }, key } = self;
        Ok([entity.clone(), endpoint.clone(), api.shown_key(entity.as_deref(), key.as_deref()).await?])
    }
}

#[derive(Subcommand)]
pub enum BacklogCommand {
    /// List waiting events, oldest first in each lane
    List {
        #[command(flatten)]
        search: Search,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Print waiting events as JSON lines
    Download(Search),
    /// Lose an endpoint's waiting events
    Discard {
        endpoint: String,
        /// Only this entity's
        #[arg(long)]
        entity: Option<String>,
    },
}

#[derive(Args)]
pub struct ErrorFilter {
    /// Only these entries
    pub ids: Vec<i64>,
    #[command(flatten)]
    pub search: Search,
    /// Only this event, such as sales.orders.created
    #[arg(long)]
    pub event: Option<String>,
    /// Only causes that contain this text
    #[arg(long)]
    pub cause: Option<String>,
}

#[derive(Args)]
#[command(group(clap::ArgGroup::new("which").required(true).multiple(true).args(["all", "ids", "entity", "endpoint", "key", "event", "cause"])))]
pub struct ErrorChoice {
    #[command(flatten)]
    pub filter: ErrorFilter,
    /// Every entry
    #[arg(long)]
    all: bool,
}

#[derive(Subcommand)]
pub enum ErrorsCommand {
    /// List entries, oldest first
    List {
        #[command(flatten)]
        filter: ErrorFilter,
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Show one entry with its event
    Show { id: i64 },
    /// Print the events as JSON lines
    Download(ErrorFilter),
    /// Send events again, with their control numbers
    Resend {
        #[command(flatten)]
        choice: ErrorChoice,
        /// To this endpoint instead of their own
        #[arg(long, value_name = "ENDPOINT")]
        to: Option<String>,
    },
    /// Lose events
    Discard(ErrorChoice),
}

pub async fn backlog(api: &Api, command: BacklogCommand) -> Outcome {
    match command {
        BacklogCommand::List { search, limit } => {
            let query = format!(
                "select endpoint, control_number, event, legal_entity, stored_at from rowcast.backlog where {FOUND} limit {limit}"
            );
            api.list(&query, &search.arguments(api).await?.each_ref().map(Option::as_deref)).await
        }
        BacklogCommand::Download(search) => {
            let query = format!("select payload::text from rowcast.backlog where {FOUND}");
            api.download(&query, &search.arguments(api).await?.each_ref().map(Option::as_deref)).await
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
        "from rowcast.errors where {FOUND} and ($4 is null or event = $4) and rowcast._mentions($5, cause) \
         and ($6 = '' or id = any (string_to_array($6, ',')::bigint[])) order by id"
    );
    let (filter, to) = match &command {
        ErrorsCommand::Show { id } => {
            let entry =
                api.object("select * from rowcast.errors where id = $1::bigint", &[Some(&id.to_string())]).await?;
            return Ok(if api.json { output::json(&entry) } else { output::record(&entry) }?);
        }
        ErrorsCommand::List { filter, .. } | ErrorsCommand::Download(filter) => (filter, None),
        ErrorsCommand::Resend { choice, to } => (&choice.filter, to.as_deref()),
        ErrorsCommand::Discard(choice) => (&choice.filter, None),
    };
    let ErrorFilter { ids, search, event, cause } = filter;
    let [entity, endpoint, key] = search.arguments(api).await?;
    let ids = ids.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
    let arguments =
        [entity.as_deref(), endpoint.as_deref(), key.as_deref(), event.as_deref(), cause.as_deref(), Some(&ids), to];
    let (done, call) = match command {
        ErrorsCommand::List { limit, .. } => {
            let columns =
                "id, endpoint, event, control_number, state, attempts, first_attempt_at, last_attempt_at, cause";
            return api.list(&format!("select {columns} {chosen} limit {limit}"), &arguments).await;
        }
        ErrorsCommand::Resend { .. } => {
            ("queued to be resent", format!("select rowcast.resend(array(select id {chosen}), $7)"))
        }
        ErrorsCommand::Discard(_) => ("discarded", format!("select rowcast.discard(array(select id {chosen}))")),
        _ => return api.download(&format!("select payload::text {chosen}"), &arguments).await,
    };
    Ok(output::say(&format!("Events {done}: {}", api.value::<i64>(&call, &arguments).await?))?)
}
