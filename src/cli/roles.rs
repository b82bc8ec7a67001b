//! Privileges and assignments.

use clap::Subcommand;

use super::Outcome;
use super::api::Api;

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

pub async fn role(api: &Api, command: RoleCommand) -> Outcome {
    match command {
        RoleCommand::List => api.list("select * from rowcast.grants order by role, privilege", &[]).await,
        RoleCommand::Assignments => api.list("select * from rowcast.assignments order by role, event", &[]).await,
        RoleCommand::Grant { role, privilege } => {
            api.perform("grant_privilege($1, $2)", &[role, privilege].map(Some)).await
        }
        RoleCommand::Revoke { role, privilege } => {
            api.perform("revoke_privilege($1, $2)", &[role, privilege].map(Some)).await
        }
        RoleCommand::Assign { event, role, legal_entities } => {
            api.perform("assign_event($1, $2, rowcast._list($3))", &[Some(event), Some(role), legal_entities]).await
        }
        RoleCommand::Unassign { event, role } => api.perform("unassign_event($1, $2)", &[event, role].map(Some)).await,
    }
}
