//! The servers, the two readers, and timing them.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::binaries::IN_USE;
use crate::support::process::Process;
use crate::support::queue::RUNTIME;
use crate::support::*;

pub static BROKER: LazyLock<Broker> = LazyLock::new(|| Broker::start(""));

pub const SERVER: &str = "fsync = on\nshared_buffers = 128MB\nautovacuum_naptime = 10min\n";
pub const RATE_COLUMNS: [&str; 3] = ["events/s", "CPU µs/event", "peak MB"];

pub fn only_rate(rate: f64) -> [f64; 3] {
    [rate, f64::NAN, f64::NAN]
}

/// A database with rowcast, and an endpoint `mq` that leads nowhere yet.
pub fn prepared() -> Database {
    let db = Database::on(Postgres::start(SERVER)).run_by(IN_USE.get());
    db.rowcast(&["init"]);
    db.sql("select rowcast.add_endpoint('mq', 'noop:')");
    db
}

pub fn add_peer_slot(db: &Database) {
    db.sql("create publication peer for tables in schema public");
    db.sql("select pg_create_logical_replication_slot('peer', 'pgoutput')");
}

pub fn debezium(db: &Database, broker_url: &str, queue: &Queue, settings: &[&str]) -> Daemon {
    peer::debezium(db, "peer", broker_url, &queue.name, settings)
}

/// Over the same part of the events as `rate_by`.
pub fn debezium_discarding(db: &Database, settings: &[&str], events: usize) -> [f64; 3] {
    let peer = peer::debezium(db, "peer", "count", "-", settings);
    let last_count = |log: String| log.lines().rev().find_map(|line| line.strip_prefix("events ")?.parse().ok());
    rate(&peer, events / 10 * 9, || last_count(peer.log()).unwrap_or(0))
}

/// A stopped server with changes that nobody has read. Each run gets a copy.
pub struct Written(pub Database);

impl Written {
    pub fn stop(db: Database) -> Self {
        db.server.stop();
        Self(db)
    }

    pub fn copy(&self, settings: &str) -> Database {
        let db = Database::on(Postgres::start_from(&self.0.server.folder, &format!("{SERVER}{settings}")));
        nix::unistd::sync();
        db.run_by(self.0.binary)
    }
}

/// Deletes its queue when dropped.
pub struct Sink(pub Queue);

impl Drop for Sink {
    fn drop(&mut self) {
        self.0.delete();
    }
}

pub fn milliseconds<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    let _kept = work();
    started.elapsed().as_secs_f64() * 1e3
}

/// Times the second half of `events`, as `count` sees them.
pub fn rate(reader: &Process, events: usize, mut count: impl FnMut() -> usize) -> [f64; 3] {
    let started = Instant::now();
    let mut reach = |target| loop {
        let count = count();
        if count >= target {
            return (count, Instant::now(), reader.cpu_seconds());
        }
        assert!(started.elapsed() < 5 * patience(), "stuck at {count} of {events}");
        std::thread::sleep(Duration::from_millis(20));
    };
    let start = reach(events / 2);
    let end = reach(events);
    let timed = (end.0 - start.0) as f64;
    [timed / (end.1 - start.1).as_secs_f64(), (end.2 - start.2) * 1e6 / timed, reader.peak_megabytes()]
}

pub fn rate_into(queue: &Queue, reader: &Process, events: usize) -> [f64; 3] {
    let connection = RUNTIME.block_on(lapin::Connection::connect(&queue.url, Default::default())).unwrap();
    let channel = RUNTIME.block_on(connection.create_channel()).unwrap();
    rate(reader, events, || RUNTIME.block_on(queue.depth_on(&channel)).unwrap())
}

/// By a count in the database. It rises only with each save, so the last tenth, whose save may come late, is left out.
pub fn rate_by(query: &str, db: &Database, reader: &Process, events: usize) -> [f64; 3] {
    let mut session = db.session();
    let statement = session.0.prepare(&format!("select coalesce(({query}), 0)::bigint")).unwrap();
    rate(reader, events / 10 * 9, || session.0.query_one(&statement, &[]).unwrap().get::<_, i64>(0) as usize)
}

pub const CONFIRMED: &str = "select sum(events) from rowcast._traffic";
