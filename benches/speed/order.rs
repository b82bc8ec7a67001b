//! Draining many lanes in commit order, the transaction fields, coalescing, and scheduled events.

use std::sync::Arc;
use std::time::Instant;

use rowcast::capture::Indexer;
use rowcast::model::{Event, LaneId, Routed};
use rowcast::view::Renderer;

use crate::binaries::PerBinary;
use crate::drain::Way;
use crate::report::{Bench, case};
use crate::rig::*;
use crate::workloads::*;

/// RabbitMQ remembers a channel's right to a dozen routing keys, so it is slower by itself with many in turn.
pub fn merged_drain(bench: &Bench) {
    let rows = bench.rows(300_000);
    let [one, many] = [1, 1000].map(|tables| {
        PerBinary::new(move || {
            let db = interleaved(rows, tables).copy("");
            db.sql("select rowcast.pause_endpoint('mq')");
            let daemon = db.daemon();
            db.read_up();
            db.until("not exists (select * from rowcast._digests(array(select id from rowcast._entities)) except table rowcast._checked)");
            daemon.stop();
            Written::stop(db)
        })
    });
    let measure = |waiting: &Written, routing_key: &str| {
        let (db, sink) = (waiting.copy(""), Way::Plain.sink());
        db.point("mq", &sink.0.url, &sink.0);
        db.sql(&format!(r#"select rowcast.alter_endpoint('mq', options => '{{"routing_key": "{routing_key}"}}')"#));
        db.sql("select rowcast.resume_endpoint('mq')");
        rate_into(&sink.0, &db.daemon(), rows)
    };
    let cases = vec![
        case("1 lane", || measure(&one, "orders")),
        case("1000 lanes", || measure(&many, "orders")),
        case("1000 lanes, each with its own routing key", || measure(&many, "{event}")),
    ];
    bench.table("merged drain", RATE_COLUMNS, true, cases);
}

/// The fields cannot be switched off, and differences between runs are far larger than their cost. So the code that
/// gives them is timed alone, on an event that has just been delivered, beside all that the daemon spent on one.
pub fn transaction_fields(bench: &Bench) {
    let rows = bench.rows(200_000);
    let measure = move |length: usize| {
        let (db, sink) = (in_transactions_of(length, rows).copy(""), Way::Plain.sink());
        db.point("mq", &sink.0.url, &sink.0);
        let [_, daemon_micros, _] = rate_into(&sink.0, &db.daemon(), rows);
        let mut body = Vec::new();
        sink.0.consume(|message| {
            body.clone_from(&message.data);
            false
        });
        let event = Event::parse(&body).unwrap();
        let micros = placing_micros(&event, length);
        let bytes = body.len() - event.with_index(None).body.len();
        [micros * 1e3, micros / daemon_micros * 100.0, bytes as f64 / body.len() as f64 * 100.0]
    };
    let cases = [1, 1000].map(|length| case(format!("transactions of {length}"), move || measure(length)));
    bench.table("transaction fields", ["ns an event", "% of the daemon's CPU", "% of the bytes"], false, cases.into());
}

fn placing_micros(event: &Event, transaction_length: usize) -> f64 {
    const EVENTS: usize = 1_000_000;
    let (mut indexer, mut renderer, mut out) = (Indexer::default(), Renderer::default(), Vec::new());
    let event = Arc::new(event.clone());
    let took = milliseconds(|| {
        for number in 1..=EVENTS {
            renderer.set_index(Some(indexer.likely_index()));
            let routed = Routed { lane: LaneId::default(), event: event.clone(), defect: None };
            indexer.admit(std::iter::once(routed), &mut out);
            if number % transaction_length == 0 {
                indexer.end(&mut out);
            }
            std::hint::black_box((&mut renderer, &mut out)).1.clear();
        }
    });
    took * 1e3 / EVENTS as f64
}

pub fn coalescing(bench: &Bench) {
    let measure = |keys: usize, changes: usize| {
        let db = prepared();
        db.sql(&format!(
            "create table t (id int primary key, v int); insert into t select generate_series(1, {keys});
             select rowcast.activate('t', 'mq'), rowcast.pause_endpoint('mq'), rowcast.set_setting('coalesce', '1s')"
        ));
        repeat(&db, changes / keys, 1, "update t set v = n");
        let (daemon, started) = (db.daemon(), Instant::now());
        let mark = db.sql("select rowcast._mark()");
        // It may take far longer than a test waits.
        while db.sql(&format!("select lsn > '{mark}' from rowcast._checkpoint")) != "t" {
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        let merged_per_second = changes as f64 / started.elapsed().as_secs_f64();
        let waiting = db.number("select waiting from rowcast.status") as usize;
        db.sql("select rowcast.resume_endpoint('mq')");
        let [sent_per_second, _, megabytes] = rate_by(CONFIRMED, &db, &daemon, waiting);
        [merged_per_second, waiting as f64, if waiting > 10_000 { sent_per_second } else { f64::NAN }, megabytes]
    };
    let sizes = [(1000, bench.rows(1_000_000)), (bench.rows(1_000_000), bench.rows(1_000_000) * 10)];
    let cases =
        sizes.map(|(keys, changes)| case(format!("{changes} updates of {keys} rows"), move || measure(keys, changes)));
    bench.table("coalescing", ["changes merged/s", "events left", "events sent/s", "peak MB"], false, cases.into());
}

pub fn scheduled(bench: &Bench) {
    let measure = |waiting: usize| {
        let db = prepared();
        db.sql("select rowcast.add_endpoint('mq', 'history:'), rowcast.define_event('A.B.C', '{}'), rowcast.activate('A.B', 'mq')");
        let raise = |count: usize, key: &str, time: &str| {
            db.sql(&format!(
                "select rowcast.raise('A.B.C', key => {key}, not_before => {time}) from generate_series(1, {count}) n"
            ))
        };
        raise(waiting, "null", "now() + '1 day'");
        let _daemon = db.leader();
        let due = "now() + n * interval '137 ms'";
        raise(40, &format!("({due})::text"), due);
        db.until("count(*) = 40 from rowcast.history");
        let late = "extract(epoch from time - key::timestamptz) * 1000";
        ["avg", "max"].map(|of| db.sql(&format!("select {of}({late}) from rowcast.history")).parse().unwrap())
    };
    let cases =
        [0, bench.rows(1_000_000)].map(|waiting| case(format!("beside {waiting} others"), move || measure(waiting)));
    bench.table("scheduled", ["ms late, mean", "ms late, most"], false, cases.into());
}
