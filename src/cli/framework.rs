//! The catalog, entities, versions, business events, subscriptions and roles.

use clap::{Args, Subcommand};

use super::api::Api;
use super::{Outcome, output};

#[derive(Subcommand)]
pub enum FrameworkCommand {
    /// List the events that can be activated, or describe them
    Catalog(Catalog),
    /// Set and list tables' names, legal entity columns and excluded columns
    #[command(subcommand)]
    Entity(EntityCommand),
    /// Define and raise business events
    #[command(subcommand)]
    Event(EventCommand),
    /// Subscribe SQL functions to events
    #[command(subcommand)]
    Subscription(SubscriptionCommand),
    /// Grant privileges and assign events to PostgreSQL roles
    #[command(subcommand)]
    Role(RoleCommand),
}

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

#[derive(Subcommand)]
pub enum EntityCommand {
    /// Change what is given, and leave the rest
    Set {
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
    },
    /// Declare a version, or mend its mapping
    DefineVersion {
        table: String,
        version: String,
        /// Field names and their columns, as in '{"orderId": "id"}'
        fields: String,
    },
    /// List the tables that are entities
    List,
}

#[derive(Subcommand)]
pub enum EventCommand {
    /// Define a business event, or a version of one
    Define {
        /// Domain.Entity.Condition
        name: String,
        /// Field names and their types, as in '{"sku": "text"}'
        fields: String,
        #[arg(long)]
        description: Option<String>,
        #[arg(long, default_value = "v1")]
        version: String,
        /// Require a legal entity when it is raised
        #[arg(long)]
        company_specific: bool,
    },
    /// Raise a business event
    Raise {
        name: String,
        /// A JSON object
        data: String,
        #[arg(long)]
        key: Option<String>,
        #[arg(long)]
        legal_entity: Option<String>,
        #[arg(long)]
        version: Option<String>,
        #[arg(long)]
        correlation_id: Option<String>,
        /// A JSON object
        #[arg(long)]
        parameters: Option<String>,
    },
}

#[derive(Subcommand)]
pub enum SubscriptionCommand {
    /// Subscribe a function (event jsonb) returns text
    Add {
        event: String,
        handler: String,
        /// Below 100 it runs in the raising transaction
        #[arg(long, default_value_t = 100)]
        phase: u32,
        /// Below phase 100: rollback or skip
        #[arg(long, default_value = "rollback")]
        on_error: String,
        #[arg(long)]
        legal_entity: Option<String>,
    },
    /// End a subscription
    Remove { event: String, handler: String },
    /// List subscriptions
    List,
}

#[derive(Subcommand)]
pub enum RoleCommand {
    /// Give a role a privilege
    Grant { role: String, privilege: String },
    /// Take a privilege away
    Revoke { role: String, privilege: String },
    /// Let a subscriber see and activate an event, or all of an entity's
    Assign {
        event: String,
        role: String,
        /// With commas between them; by default all
        #[arg(long)]
        legal_entities: Option<String>,
    },
    /// Take an assignment away, with the activations that rest on it
    Unassign { event: String, role: String },
    /// List privileges
    List,
    /// List assigned events
    Assignments,
}

pub async fn execute(api: &Api, command: FrameworkCommand) -> Outcome {
    let (call, arguments) = match command {
        FrameworkCommand::Catalog(Catalog { command, filter }) => {
            return catalog(api, command.unwrap_or(CatalogCommand::List(filter))).await;
        }
        FrameworkCommand::Entity(EntityCommand::List) => {
            return api.list("select * from rowcast.entities order by name", &[]).await;
        }
        FrameworkCommand::Subscription(SubscriptionCommand::List) => {
            return api.list("select * from rowcast.subscriptions order by event, phase", &[]).await;
        }
        FrameworkCommand::Role(RoleCommand::List) => {
            return api.list("select * from rowcast.grants order by role, privilege", &[]).await;
        }
        FrameworkCommand::Role(RoleCommand::Assignments) => {
            return api.list("select * from rowcast.assignments order by role, event", &[]).await;
        }
        FrameworkCommand::Entity(EntityCommand::Set {
            table,
            name,
            category,
            legal_entity_column,
            old_row,
            numbers_as_strings,
            exclude,
        }) => (
            "set_entity($1, $2, $3, $4, $5, $6::boolean, regexp_split_to_array(nullif(trim($7), ''), '\\s*,\\s*') || case when $7 = '' then '{}'::text[] end)",
            vec![Some(table), name, category, legal_entity_column, old_row, numbers_as_strings, exclude],
        ),
        FrameworkCommand::Entity(EntityCommand::DefineVersion { table, version, fields }) => {
            ("define_version($1, $2, $3::jsonb)", vec![Some(table), Some(version), Some(fields)])
        }
        FrameworkCommand::Event(EventCommand::Define { name, fields, description, version, company_specific }) => (
            "define_event($1, $2::jsonb, $3, $4, $5::boolean)",
            vec![Some(name), Some(fields), description, Some(version), company_specific.then(|| "true".into())],
        ),
        FrameworkCommand::Event(EventCommand::Raise {
            name,
            data,
            key,
            legal_entity,
            version,
            correlation_id,
            parameters,
        }) => (
            "raise($1, $2::jsonb, $3, $4, $5, $6, $7::jsonb)",
            vec![Some(name), Some(data), key, legal_entity, version, correlation_id, parameters],
        ),
        FrameworkCommand::Subscription(SubscriptionCommand::Add { event, handler, phase, on_error, legal_entity }) => (
            "subscribe($1, $2, $3::int, $4, $5)",
            vec![Some(event), Some(handler), Some(phase.to_string()), Some(on_error), legal_entity],
        ),
        FrameworkCommand::Subscription(SubscriptionCommand::Remove { event, handler }) => {
            ("unsubscribe($1, $2)", vec![Some(event), Some(handler)])
        }
        FrameworkCommand::Role(RoleCommand::Grant { role, privilege }) => {
            ("grant_privilege($1, $2)", vec![Some(role), Some(privilege)])
        }
        FrameworkCommand::Role(RoleCommand::Revoke { role, privilege }) => {
            ("revoke_privilege($1, $2)", vec![Some(role), Some(privilege)])
        }
        FrameworkCommand::Role(RoleCommand::Assign { event, role, legal_entities }) => {
            ("assign_event($1, $2, string_to_array($3, ','))", vec![Some(event), Some(role), legal_entities])
        }
        FrameworkCommand::Role(RoleCommand::Unassign { event, role }) => {
            ("unassign_event($1, $2)", vec![Some(event), Some(role)])
        }
    };
    api.call(&format!("select rowcast.{call}"), &arguments.iter().map(Option::as_deref).collect::<Vec<_>>()).await?;
    Ok(output::say("Done.")?)
}

async fn catalog(api: &Api, command: CatalogCommand) -> Outcome {
    let document: String = match command {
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
