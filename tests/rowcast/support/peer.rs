//! Debezium's engine, which `benches/peer` runs.

use std::process::Command;

use super::{Daemon, Database, in_repository};

/// Reads `slot` through the publication `peer`. `sink` is a broker's URL, `count` or `print`.
pub fn debezium(db: &Database, slot: &str, sink: &str, exchange: &str, settings: &[&str]) -> Daemon {
    let mut peer = Command::new(in_repository("benches/peer/debezium"));
    Daemon::spawn(peer.args([&db.url, sink, exchange, slot, "peer"]).args(settings))
}
