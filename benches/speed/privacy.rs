//! The trace, masks and patterns.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::binaries::PerBinary;
use crate::drain::Way;
use crate::report::{Bench, case};
use crate::rig::*;
use crate::support::Daemon;
use crate::workloads::*;

const TRACE_BYTES: &str = "select pg_total_relation_size('rowcast._trace')";

pub fn costs(bench: &Bench) {
    let rows = bench.rows(300_000);
    let [plain, hashed] = ["{}", r#"{"note": "hash"}"#].map(|masks| {
        let create = format!("{ORDERS}; select rowcast.set_entity('orders', masked_columns => '{masks}')");
        PerBinary::new(move || written(|db| drop(db.sql(&create)), |db| write_orders(db, "orders", rows, 1000)))
    });
    let measure = |written: &Written, retention: &str| {
        let (db, sink) = (written.copy(""), Way::Plain.sink());
        db.point("mq", &sink.0.url, &sink.0);
        db.sql(&format!("select rowcast.set_setting('trace_retention', '{retention}')"));
        let daemon = Daemon::spawn(db.command(&["run"]).env("ROWCAST_SECRET_MASK", "for a benchmark"));
        let [rate, cpu, megabytes] = rate_into(&sink.0, &daemon, rows);
        db.settle();
        [rate, cpu, megabytes, if retention == "off" { f64::NAN } else { db.number(TRACE_BYTES) as f64 / rows as f64 }]
    };
    let cases = vec![
        case("no trace", || measure(&plain, "off")),
        case("traced", || measure(&plain, "1 day")),
        case("no trace, one hashed column", || measure(&hashed, "off")),
    ];
    bench.table("tracing and masking", ["events/s", "CPU µs/event", "peak MB", "trace bytes/event"], true, cases);
}

pub fn search(bench: &Bench) {
    let rows = bench.rows(10_000_000);
    let traced = PerBinary::new(move || {
        let db = prepared();
        db.sql("create table t (id int primary key); select rowcast.activate('t', 'mq')");
        let daemon = db.daemon();
        let insert = "perform rowcast.set_context('c' || n); insert into t select generate_series(n, n + 999)";
        repeat(&db, rows, 1000, insert);
        db.settle();
        daemon.stop();
        db
    });
    let measure = || {
        let number = traced.sql("select control_number from rowcast.trace('t', '7')");
        let searches = ["'t', '7'", "key => '7'", &format!("number => {number}"), "correlation_id => 'c1'"];
        let [key, bare_key, number, correlation] = searches.map(|search| {
            let mut session = traced.session();
            milliseconds(|| assert_ne!(session.sql(&format!("select count(*) from rowcast.trace({search})")), "0"))
        });
        let command = milliseconds(|| traced.rowcast(&["trace", "t", "7"]));
        [key, bare_key, number, correlation, command, traced.number(TRACE_BYTES) as f64 / rows as f64]
    };
    let columns = [
        "by key, ms",
        "by a key of any entity, ms",
        "by number, ms",
        "by correlation id, ms",
        "the command, ms",
        "bytes/event",
    ];
    bench.table("trace search", columns, false, vec![case(format!("among {rows}"), measure)]);
}

pub fn pattern(bench: &Bench) {
    let measure = |tables: usize| {
        let (db, is_done) = (prepared(), AtomicBool::new(false));
        create_tables(&db, tables);
        let write = || {
            let (mut session, mut slowest) = (db.session(), 0f64);
            while !is_done.load(Ordering::Relaxed) {
                slowest = slowest.max(milliseconds(|| session.sql(&insert_orders("orders", "1", "1"))));
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            slowest
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(write);
            let took = milliseconds(|| db.sql("select rowcast.activate('public.*', 'mq')"));
            is_done.store(true, Ordering::Relaxed);
            assert_eq!(db.number("select tables from rowcast.patterns"), tables as i64);
            [took, writer.join().unwrap()]
        })
    };
    let cases = [10, bench.rows(1000)].map(|tables| case(format!("{tables} tables"), move || measure(tables)));
    bench.table("pattern", ["ms to activate", "slowest write, ms"], false, cases.into());
}
