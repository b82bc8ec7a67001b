//! The catalog and its documents.

use clap::{Args, Subcommand};

use super::api::Api;
use super::{Outcome, output};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Catalog {
    #[command(subcommand)]
    command: Option<CatalogCommand>,
    #[command(flatten)]
    filter: CatalogFilter,
}

#[derive(Args)]
struct CatalogFilter {
    #[arg(long)]
    category: Option<String>,
    /// An event's whole name or last word, such as created
    #[arg(long)]
    event: Option<String>,
    /// Only names that contain this text
    #[arg(long)]
    name: Option<String>,
}

#[derive(Subcommand)]
enum CatalogCommand {
    /// List events; with --json, their fields too
    List(CatalogFilter),
    /// Print an event's JSON Schema
    #[command(disable_version_flag = true)]
    Schema {
        event: String,
        /// By default the current one
        #[arg(long)]
        version: Option<String>,
    },
    /// Print an AsyncAPI 3 document of what is active
    Asyncapi,
}

pub async fn catalog(api: &Api, Catalog { command, filter }: Catalog) -> Outcome {
    let document: String = match command.unwrap_or(CatalogCommand::List(filter)) {
        CatalogCommand::List(CatalogFilter { category, event, name }) => {
            let brief = "event, category, kind, array_to_string(versions, ' ') as versions, company_specific, active, owner, description";
            let query = format!(
                "select {} from rowcast.catalog where ($1 is null or lower(category) = lower($1)) \
                 and ($2 is null or lower($2) in (lower(event), lower(split_part(event, '.', -1)))) \
                 and ($3 is null or strpos(lower(event), lower($3)) > 0) order by event collate \"C\"",
                if api.json { "*" } else { brief }
            );
            return api.list(&query, &[category.as_deref(), event.as_deref(), name.as_deref()]).await;
        }
        CatalogCommand::Schema { event, version } => {
            api.value("select jsonb_pretty(rowcast.event_schema($1, $2))", &[Some(&event), version.as_deref()]).await?
        }
        CatalogCommand::Asyncapi => api.value("select jsonb_pretty(rowcast.asyncapi())", &[]).await?,
    };
    Ok(output::say(&document)?)
}
