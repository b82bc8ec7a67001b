//! End-to-end tests of the binary and its SQL API, against real servers.
//!
//! A prefix such as `l2` numbers a fault that change-capture tools are known for: of values (v), harm to the
//! application (h), loss (l), or stalls and set-up (s).

pub mod support;

mod alterations;
mod amqp1;
mod azure;
mod backfill;
mod backlog;
mod bad_input;
mod boundary;
mod budgets;
mod business_events;
mod catalog;
mod clock;
mod coalescing;
mod configuration;
mod conformance;
mod connections;
mod console;
mod console_browser;
mod consumers;
mod databases;
mod ddl;
mod debezium;
#[cfg(feature = "kafka")]
mod debezium_oracle;
mod defaults;
mod documents;
mod dumps;
mod endpoints;
mod errors;
mod events;
mod failover;
mod filters;
mod formats;
mod frameworks;
mod gaps;
mod isolation;
#[cfg(feature = "kafka")]
mod kafka;
mod limits;
mod listeners;
mod manual;
mod message_ids;
mod monitoring;
mod neighbours;
mod no_harm;
mod no_loss;
mod order;
mod patroni;
mod patterns;
mod poison;
mod privacy;
mod privileges;
mod random_ddl;
mod retries;
mod revocation;
mod roles;
mod scheduled;
mod security_settings;
mod service;
mod sessions;
mod setup;
mod stored_events;
mod subscriptions;
mod switches;
mod take_over;
mod trace;
mod transactions;
mod two_way;
mod values;
mod versions;
mod view_definitions;
