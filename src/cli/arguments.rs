//! The commands. Those with commands of their own are defined beside what they do.

use std::path::PathBuf;

use clap::{Parser, Subcommand, ValueEnum};
use jiff::SignedDuration;
use tracing::Level;

use super::backfill::BackfillArguments;
use super::catalog::Catalog;
use super::configure::{Activation, Filters, LimitCommand, SettingCommand};
use super::endpoints::{EndpointCommand, ListenerCommand};
use super::entities::EntityCommand;
use super::events::{EventCommand, SubscriptionCommand};
use super::history::HistoryCommand;
use super::import::ImportCommand;
use super::roles::RoleCommand;
use super::rows::Trace;
use super::setup::Answer;
use super::stored::{BacklogCommand, ErrorsCommand};
use super::take_over::TakeOver;

/// Turns PostgreSQL changes into events with control numbers, and publishes them to RabbitMQ.
#[derive(Parser)]
#[command(name = "rowcast", version)]
pub struct Arguments {
    /// A libpq URL or keyword string; without one, the PG* variables are used. For run and console it may be repeated
    #[arg(
        short,
        long,
        global = true,
        env = "ROWCAST_DATABASE",
        hide_env_values = true,
        value_delimiter = '\n',
        help_heading = "Global options"
    )]
    pub database: Vec<String>,
    /// Print listings as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    pub json: bool,
    /// error, warn, info, debug or trace
    #[arg(long, global = true, env = "ROWCAST_LOG_LEVEL", default_value = "info", help_heading = "Global options")]
    pub log_level: Level,
    /// By default journald under systemd, otherwise text
    #[arg(long, global = true, env = "ROWCAST_LOG_FORMAT", ignore_case = true, help_heading = "Global options")]
    pub log_format: Option<LogFormat>,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
    Journald,
}

#[derive(Subcommand)]
pub enum Command {
    /// Install or upgrade the schema, the publication and the slot
    Init {
        /// The name that events carry as their source; by default the database's
        #[arg(long)]
        source: Option<String>,
        /// Print the SQL, for a migration tool, instead of running it
        #[arg(long, conflicts_with = "source")]
        print_sql: bool,
        /// Install although a publication FOR ALL TABLES will take rowcast's tables too
        #[arg(long)]
        allow_all_tables: bool,
    },
    /// Run the daemon; a second one stands by
    Run {
        /// Serve /metrics, /healthz and /livez here, such as 127.0.0.1:9464
        #[arg(long, value_name = "ADDR", env = "ROWCAST_LISTEN")]
        listen: Option<String>,
    },
    /// Show health; exits 0 only when healthy
    Status,
    /// Check the server, the slot, the tables and the endpoints; exits 0 only when healthy
    Doctor,
    /// Explain a gap or a restored copy, and go on once told how
    Recover {
        #[command(flatten)]
        answer: Answer,
        /// Issue control numbers above this one, for when the clock is behind the last one issued
        #[arg(long, value_name = "N")]
        above: Option<i64>,
        /// Then send the present rows of the tables whose changes may be missing
        #[arg(long, conflicts_with = "clone")]
        backfill: bool,
    },
    /// Print a table's events as JSON lines, without a broker
    Tail { table: String },
    /// Say what became of a row's changes at each endpoint
    Trace(Trace),
    /// Remove a row's values from the events that wait, are logged or are kept
    Erase {
        /// schema.table, or an entity's name
        table: String,
        /// Its value, or a JSON object as in '{"order_id": 42, "line": 1}'
        #[arg(allow_negative_numbers = true)]
        key: String,
    },
    /// Wait until everything committed so far is delivered
    Wait {
        /// Such as 30s or 5m
        #[arg(long, default_value = "10m", value_parser = duration)]
        timeout: SignedDuration,
    },
    /// Add, list, pause, resume and remove endpoints
    #[command(subcommand)]
    Endpoint(EndpointCommand),
    /// Add, list and remove listeners, which turn a queue's messages into business events
    #[command(subcommand)]
    Listener(ListenerCommand),
    /// List, read and replay the events that history endpoints keep
    #[command(subcommand)]
    History(HistoryCommand),
    /// Send a table's events to an endpoint
    Activate {
        #[command(flatten)]
        activation: Activation,
        #[command(flatten)]
        filters: Filters,
    },
    /// Stop sending a table's events to an endpoint
    Deactivate {
        #[command(flatten)]
        activation: Activation,
        /// Also remove the activation and its errors
        #[arg(long)]
        remove: bool,
    },
    /// List activations
    Activations {
        #[arg(long, conflicts_with = "inactive")]
        active: bool,
        #[arg(long)]
        inactive: bool,
    },
    /// List the patterns, such as sales.*, that are activated
    Patterns,
    /// List the events that can be activated, or describe them
    Catalog(Catalog),
    /// Set and list tables' names, legal entity columns and excluded columns
    #[command(subcommand)]
    Entity(EntityCommand),
    /// Define, raise and schedule business events
    #[command(subcommand)]
    Event(EventCommand),
    /// Subscribe SQL functions to events
    #[command(subcommand)]
    Subscription(SubscriptionCommand),
    /// Grant privileges and assign events to PostgreSQL roles
    #[command(subcommand)]
    Role(RoleCommand),
    /// Set, remove and list limits
    #[command(subcommand)]
    Limit(LimitCommand),
    /// Set, reset and list settings
    #[command(subcommand)]
    Setting(SettingCommand),
    /// List each entity's state at each endpoint
    Lanes,
    /// List, read and discard waiting events
    #[command(subcommand)]
    Backlog(BacklogCommand),
    /// List, read, resend and discard events that could not be delivered
    #[command(subcommand)]
    Errors(ErrorsCommand),
    /// Send a table's existing rows as read events, while its changes flow
    Backfill(BackfillArguments),
    /// Print the configuration as TOML, without secrets
    Export,
    /// Make the configuration match a file, in one transaction
    Apply {
        /// TOML, as export prints it; - for standard input
        file: PathBuf,
        /// Only show the difference
        #[arg(long)]
        dry_run: bool,
        /// Only show the difference, and exit 1 if there is any
        #[arg(long)]
        check: bool,
        /// Also remove the endpoints, listeners, activations, limits and settings that the file lacks
        #[arg(long)]
        prune: bool,
    },
    /// Print the configuration that does what another tool's does
    #[command(subcommand)]
    Import(ImportCommand),
    /// Continue where the reader of another slot stops, with nothing missing and no new snapshot
    TakeOver(TakeOver),
    /// Serve the web console on loopback, as the role that connects
    Console {
        /// By default any that is free
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// Drop the slot, the publication and the schema, and restore replica identities
    Uninstall {
        /// Even if the backlog or the error log holds events
        #[arg(long)]
        discard: bool,
    },
}

fn duration(text: &str) -> Result<SignedDuration, String> {
    let duration = text.parse().map(SignedDuration::from_secs).or_else(|_| text.parse::<SignedDuration>());
    duration.ok().filter(|duration| !duration.is_negative()).ok_or_else(|| "give a duration such as 30s or 5m".into())
}
