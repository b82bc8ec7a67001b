//! Business events and subscriptions.

use clap::Subcommand;

use super::Outcome;
use super::api::Api;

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

pub async fn event(api: &Api, command: EventCommand) -> Outcome {
    match command {
        EventCommand::Define { name, fields, description, version, company_specific } => {
            let arguments =
                [Some(name), Some(fields), description, Some(version), company_specific.then(|| "true".into())];
            api.perform("define_event($1, $2::jsonb, $3, $4, $5::boolean)", &arguments).await
        }
        EventCommand::Raise { name, data, key, legal_entity, version, correlation_id, parameters } => {
            let arguments = [Some(name), Some(data), key, legal_entity, version, correlation_id, parameters];
            api.perform("raise($1, $2::jsonb, $3, $4, $5, $6, $7::jsonb)", &arguments).await
        }
    }
}

pub async fn subscription(api: &Api, command: SubscriptionCommand) -> Outcome {
    match command {
        SubscriptionCommand::List => api.list("select * from rowcast.subscriptions order by event, phase", &[]).await,
        SubscriptionCommand::Add { event, handler, phase, on_error, legal_entity } => {
            let arguments = [Some(event), Some(handler), Some(phase.to_string()), Some(on_error), legal_entity];
            api.perform("subscribe($1, $2, $3::int, $4, $5)", &arguments).await
        }
        SubscriptionCommand::Remove { event, handler } => {
            api.perform("unsubscribe($1, $2)", &[event, handler].map(Some)).await
        }
    }
}
