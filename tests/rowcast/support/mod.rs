//! Real servers on loopback, the binary under test, and a checker. The benchmarks and the soak share it.

pub mod broker;
pub mod browser;
pub mod checker;
pub mod console;
pub mod daemon;
pub mod database;
pub mod ledger;
pub mod manual;
pub mod mirror;
pub mod peer;
pub mod pki;
pub mod process;
pub mod proxy;
pub mod queue;
pub mod server;
pub mod shop;
pub mod web;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use broker::Broker;
pub use daemon::Daemon;
pub use database::{Binary, Database};
pub use proxy::Proxy;
pub use queue::Queue;
pub use server::Postgres;
pub use web::WebServer;

/// Whether to use the sizes and durations that take minutes: `scripts/test --full`.
pub fn full() -> bool {
    std::env::var_os("ROWCAST_TEST_FULL").is_some()
}

/// `size` in a full run, otherwise a tenth.
pub fn scaled(size: usize) -> usize {
    if full() { size } else { size / 10 }
}

/// Held by a test that keeps a core busy. More of them at once would starve each other's brokers.
pub fn heavy() -> impl Drop {
    static TURNS: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(2);
    queue::RUNTIME.block_on(TURNS.acquire()).unwrap()
}

/// How long any condition is waited for. `ROWCAST_TEST_PATIENCE` sets the seconds.
pub fn patience() -> Duration {
    let given = std::env::var("ROWCAST_TEST_PATIENCE").map(|seconds| seconds.parse().unwrap());
    Duration::from_secs(given.unwrap_or(if full() { 900 } else { 240 }))
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < patience(), "timed out waiting until {what}");
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200)));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in: {text}");
    }
}

/// Has the libraries of `tests/python/requirements.txt`.
pub fn python() -> Command {
    let environment = process::locate("ROWCAST_TEST_PYTHON", "python", [in_repository("target/python/bin")]);
    Command::new(environment.join("python"))
}

/// What `tests/python/readers.py` makes of `input` with another project's library.
#[track_caller]
pub fn read_with(reader: &str, input: &Value) -> Vec<Value> {
    let folder = process::Folder::create();
    let output = process::run(
        python()
            .arg(in_repository("tests/python/readers.py"))
            .arg(reader)
            .arg(folder.write("input", input.to_string())),
    );
    serde_json::from_str(&output).unwrap()
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// The objects among these lines.
pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// A database with rowcast installed, an endpoint `mq` and its queue, and `t (id, v)` activated.
pub fn activated() -> (Database, Queue) {
    with_table(installed())
}

/// For tests of rows that also change the table.
pub fn activated_for_rows() -> (Database, Queue) {
    let (db, queue) = activated();
    db.sql("select rowcast.remove_activation('t', 'mq', '{altered}')");
    (db, queue)
}

pub fn activated_on(server: Postgres) -> (Database, Queue) {
    with_table(installed_on(server))
}

fn with_table((db, queue): (Database, Queue)) -> (Database, Queue) {
    db.sql("create table t (id int primary key, v text); select rowcast.activate('t', 'mq')");
    (db, queue)
}

/// A database with rowcast installed, and an endpoint `mq` with its queue.
pub fn installed() -> (Database, Queue) {
    let db = Database::installed();
    let queue = db.add_endpoint("mq");
    (db, queue)
}

pub fn installed_on(server: Postgres) -> (Database, Queue) {
    let db = Database::on(server);
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");
    (db, queue)
}
