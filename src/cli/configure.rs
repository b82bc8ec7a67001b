//! Commands that change activations, limits and settings.

use clap::{Args, Subcommand};

use super::api::Api;
use super::{Outcome, output};

#[derive(Args)]
pub struct Activation {
    /// schema.table, an entity's name, or a pattern such as 'sales.*'
    pub table: String,
    pub endpoint: String,
    /// Some of its events, such as created,deleted; by default all
    #[arg(long)]
    pub events: Option<String>,
    /// Only this legal entity's rows
    #[arg(long)]
    pub legal_entity: Option<String>,
}

#[derive(Args)]
pub struct Filters {
    /// Only rows with these values, as in '{"status": "paid"}'; a list means any of them
    #[arg(long, value_name = "JSON")]
    matching: Option<String>,
    /// Only updates of rows that had these values
    #[arg(long, value_name = "JSON")]
    matching_before: Option<String>,
    /// Only updates that change one of these columns
    #[arg(long, value_name = "COLUMNS")]
    watch: Option<String>,
    /// Keep to this version while the table changes
    #[arg(long)]
    version: Option<String>,
    /// Not these tables of a pattern, as in 'sales.tmp_*,sales.log'
    #[arg(long, value_name = "PATTERNS")]
    excluding: Option<String>,
}

#[derive(Args)]
pub struct Scope {
    /// Only this entity; for a limit, also each that matches a pattern
    #[arg(long)]
    pub entity: Option<String>,
    /// Only this endpoint
    #[arg(long)]
    pub endpoint: Option<String>,
}

#[derive(Subcommand)]
pub enum LimitCommand {
    /// Allow at most EVENTS in any window of length PER
    #[command(allow_negative_numbers = true)]
    Set {
        events: i64,
        /// Such as 1s or '5 minutes'
        per: String,
        #[command(flatten)]
        scope: Scope,
        /// delay holds the excess back; warn sends it and reports the crossing
        #[arg(long, default_value = "delay")]
        mode: String,
    },
    /// Remove a scope's limit with the window PER, or all of its limits
    Remove {
        per: Option<String>,
        #[command(flatten)]
        scope: Scope,
    },
    /// List limits and their use
    List,
}

#[derive(Subcommand)]
pub enum SettingCommand {
    /// Set a value for all endpoints, or one
    #[command(allow_negative_numbers = true)]
    Set {
        name: String,
        value: String,
        #[arg(long)]
        endpoint: Option<String>,
    },
    /// Go back to the default, or for one endpoint to the shared value
    Reset {
        name: String,
        #[arg(long)]
        endpoint: Option<String>,
    },
    /// List settings
    List,
}

pub async fn activate(api: &Api, activation: Activation, filters: Filters) -> Outcome {
    let Filters { matching, matching_before, watch, version, excluding } = filters;
    let Activation { table, endpoint, events, legal_entity } = activation;
    let call = "select rowcast.activate($1, $2, rowcast._list($3), $4, $5::jsonb, rowcast._list($6), $7, $8::jsonb, rowcast._list($9))";
    let optional =
        [&events, &legal_entity, &matching, &watch, &version, &matching_before, &excluding].map(Option::as_deref);
    api.call(call, &[&[Some(&*table), Some(&*endpoint)], &optional[..]].concat()).await?;
    Ok(output::say(&format!("Activated {table} for {endpoint}."))?)
}

pub async fn deactivate(
    api: &Api,
    Activation { table, endpoint, events, legal_entity }: Activation,
    remove: bool,
) -> Outcome {
    let call = format!(
        "select rowcast.{}($1, $2, rowcast._list($3), $4)",
        if remove { "remove_activation" } else { "deactivate" }
    );
    api.call(&call, &[Some(&table), Some(&endpoint), events.as_deref(), legal_entity.as_deref()]).await?;
    Ok(output::say(&format!("Deactivated {table} for {endpoint}."))?)
}

pub async fn limit(api: &Api, command: LimitCommand) -> Outcome {
    match command {
        LimitCommand::List => {
            api.list("select * from rowcast.limits order by entity nulls first, endpoint nulls first, per", &[]).await
        }
        LimitCommand::Set { events, per, scope: Scope { entity, endpoint }, mode } => {
            let set = "select $2::interval::text from rowcast.set_limit($1::bigint, $2::interval, $3, $4, $5)";
            let count = events.to_string();
            let arguments = [Some(&*count), Some(&per), entity.as_deref(), endpoint.as_deref(), Some(&mode)];
            let per: String = api.value(set, &arguments).await?;
            Ok(output::say(&format!("Set a limit of {events} per {per}."))?)
        }
        LimitCommand::Remove { per, scope: Scope { entity, endpoint } } => {
            let remove = "select rowcast.remove_limit($1::interval, $2, $3)";
            let removed: i64 = api.value(remove, &[per.as_deref(), entity.as_deref(), endpoint.as_deref()]).await?;
            Ok(output::say(&format!("Limits removed: {removed}"))?)
        }
    }
}

pub async fn setting(api: &Api, command: SettingCommand) -> Outcome {
    let (name, value, endpoint) = match command {
        SettingCommand::List => {
            return api.list("select * from rowcast.settings order by name, endpoint nulls first", &[]).await;
        }
        SettingCommand::Set { name, value, endpoint } => (name, Some(value), endpoint),
        SettingCommand::Reset { name, endpoint } => (name, None, endpoint),
    };
    api.call("select rowcast.set_setting($1, $2, $3)", &[Some(&name), value.as_deref(), endpoint.as_deref()]).await?;
    Ok(output::say(&value.map_or(format!("Reset {name}."), |value| format!("Set {name} to {value}.")))?)
}
