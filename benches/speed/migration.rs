//! What someone who comes from Debezium gets: its format, and many databases in one daemon.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::binaries::PerBinary;
use crate::drain::{Way, rate_to};
use crate::report::{Bench, case};
use crate::rig::*;
use crate::support::*;
use crate::workloads::orders;

/// Both sides give the same records, with and without schemas.
pub fn debezium_format(bench: &Bench) {
    let rows = bench.rows(600_000);
    let written = &PerBinary::new(move || orders(rows));
    for (title, schemas, events) in [("debezium format", false, rows), ("debezium format with schemas", true, rows / 3)]
    {
        let setting = &format!("converter.schemas.enable={schemas}");
        let options = &json!({"format": "debezium", "debezium": {"topic.prefix": "peer", "schemas.enable": schemas}});
        let into_queue = vec![
            case("Debezium", move || {
                let (db, sink) = (written.copy(""), Way::Plain.sink());
                rate_into(&sink.0, &debezium(&db, &sink.0.url, &sink.0, &[setting]), events)
            }),
            case("rowcast", move || {
                let (db, sink, mut options) = (written.copy(""), Way::Plain.sink(), options.clone());
                (options["exchange"], options["routing_key"]) = (json!(sink.0.name), json!("{topic}"));
                db.sql(&format!("select rowcast.add_endpoint('mq', '{}', '{options}')", sink.0.url));
                rate_into(&sink.0, &db.daemon(), events)
            }),
        ];
        bench.table(&format!("{title}: into a queue"), RATE_COLUMNS, true, into_queue);
        let discarding = vec![
            case("Debezium", move || debezium_discarding(&written.copy(""), &[setting], rows)),
            case("rowcast", move || rate_to(written, "noop:", options, rows)),
        ];
        bench.table(&format!("{title}: discarding"), RATE_COLUMNS, true, discarding);
    }
}

pub fn idle_databases(bench: &Bench) {
    const WATCHED: Duration = Duration::from_secs(30);
    let cases = [1, 50].map(|count| {
        case(format!("{count} databases"), move || {
            let server = Database::on(Postgres::start(
                "max_connections = 300\nmax_replication_slots = 60\nmax_wal_senders = 60",
            ));
            let (sink, mut command) = (Way::Plain.sink(), server.command(&["run"]));
            for place in 0..count {
                let db = server.sibling(&format!("db{place}"), "");
                db.rowcast(&["init"]);
                db.point("mq", &sink.0.url, &sink.0);
                db.sql(
                    "create table t (id int primary key); select rowcast.activate('t', 'mq'); insert into t values (1)",
                );
                command.args(["--database", &db.url]);
            }
            let daemon = Daemon::spawn(&mut command);
            eventually("each has sent its event", || sink.0.depth() == count);
            let (started, before) = (Instant::now(), daemon.cpu_seconds());
            std::thread::sleep(WATCHED);
            [(daemon.cpu_seconds() - before) / started.elapsed().as_secs_f64() * 100.0, daemon.peak_megabytes()]
        })
    });
    bench.table("idle databases", ["% of a core", "peak MB"], false, cases.into());
}
