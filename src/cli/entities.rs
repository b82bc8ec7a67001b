//! Entities and their versions.

use clap::{Args, Subcommand};

use super::Outcome;
use super::api::Api;

#[derive(Subcommand)]
pub enum EntityCommand {
    /// Make a view an entity, with an event for each of its rows that a change to its tables affects
    Define {
        view: String,
        /// The table that has a row for each document
        #[arg(long, value_name = "TABLE")]
        root: Option<String>,
        /// The view's key, with commas between its columns; by default the root's primary key
        #[arg(long, value_name = "COLUMNS")]
        key: Option<String>,
        /// Joins that the view does not show, as in '{"sales.notes.order_no": "sales.orders.id"}'
        #[arg(long, value_name = "JSON")]
        joins: Option<String>,
    },
    /// List the ways from each view's tables to its root
    Sources,
    /// Change what is given, and leave the rest
    Set(Settings),
    /// Declare a version, or mend its mapping
    DefineVersion {
        table: String,
        version: String,
        /// Field names and their columns, as in '{"orderId": "id"}'
        fields: String,
    },
    /// List the tables and views that are entities
    List,
}

#[derive(Args)]
pub struct Settings {
    table: String,
    #[arg(long)]
    name: Option<String>,
    #[arg(long)]
    category: Option<String>,
    #[arg(long, value_name = "COLUMN")]
    legal_entity_column: Option<String>,
    /// full or key
    #[arg(long)]
    old_row: Option<String>,
    #[arg(long, value_name = "true|false")]
    numbers_as_strings: Option<String>,
    /// With commas between them; '' for none
    #[arg(long, value_name = "COLUMNS")]
    exclude: Option<String>,
    /// Send only these, so that a new column stays private; '' for all
    #[arg(long, value_name = "COLUMNS")]
    include: Option<String>,
    /// hash, last4 or redact for each column, as in '{"email": "hash"}'; '{}' for none
    #[arg(long, value_name = "JSON")]
    mask: Option<String>,
    /// Send no update that changes none of the columns that are sent
    #[arg(long, value_name = "true|false")]
    skip_unchanged: Option<String>,
}

async fn set(api: &Api, settings: Settings) -> Outcome {
    let Settings { table, name, category, legal_entity_column, old_row, numbers_as_strings, .. } = settings;
    let Settings { exclude, skip_unchanged, include, mask, .. } = settings;
    let call =
        "set_entity($1, $2, $3, $4, $5, $6::boolean, rowcast._list($7), $8::boolean, rowcast._list($9), $10::jsonb)";
    let naming = [Some(table), name, category, legal_entity_column];
    api.perform(call, &[&naming[..], &[old_row, numbers_as_strings, exclude, skip_unchanged, include, mask]].concat())
        .await
}

pub async fn entity(api: &Api, command: EntityCommand) -> Outcome {
    match command {
        EntityCommand::List => api.list("select * from rowcast.entities order by name", &[]).await,
        EntityCommand::Define { view, root, key, joins } => {
            api.perform("define_entity($1, $2, rowcast._list($3), $4::jsonb)", &[Some(view), root, key, joins]).await
        }
        EntityCommand::Sources => api.list("select * from rowcast.entity_sources", &[]).await,
        EntityCommand::Set(settings) => set(api, settings).await,
        EntityCommand::DefineVersion { table, version, fields } => {
            api.perform("define_version($1, $2, $3::jsonb)", &[table, version, fields].map(Some)).await
        }
    }
}
