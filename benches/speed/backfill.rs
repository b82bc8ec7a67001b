//! Reading a table's existing rows, and discarding them.

use crate::binaries::PerBinary;
use crate::report::{Bench, case};
use crate::rig::*;
use crate::support::Database;
use crate::workloads::*;

/// `rows` in all, in the tables t1 and onwards.
fn filled(rows: usize, tables: usize) -> Written {
    let db = prepared();
    create_tables(&db, tables + 1);
    db.sql("drop table orders");
    for table in (1..=tables).map(|place| format!("t{place}")) {
        write_orders(&db, &table, rows / tables, (rows / tables).min(1000));
        db.sql(&format!("select rowcast.activate('{table}', 'mq')"));
    }
    db.sql("vacuum analyze");
    add_peer_slot(&db);
    // The daemon reads past the WAL of all that.
    let daemon = db.leader();
    db.settle();
    daemon.stop();
    Written::stop(db)
}

/// From the call until the last backfill is done.
fn backfill(db: &Database, tables: &str, rows: usize) -> [f64; 3] {
    let (daemon, mut session) = (db.leader(), db.session());
    db.settle();
    let before = daemon.cpu_seconds();
    let took = milliseconds(|| {
        session.sql(&format!("select rowcast.backfill('{tables}', 'mq')"));
        while session.sql("select every(state = 'done') from rowcast.backfills") != "t" {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    });
    assert_eq!(db.number("select sum(events) from rowcast.backfills"), rows as i64);
    [rows as f64 / took * 1e3, (daemon.cpu_seconds() - before) * 1e6 / rows as f64, daemon.peak_megabytes()]
}

pub fn into_noop(bench: &Bench) {
    let rows = bench.rows(2_000_000);
    let [one, four, many] = &[1, 4, 100].map(|tables| PerBinary::new(move || filled(rows, tables)));
    let copy = || {
        let db = one.copy("");
        let mut session = db.session();
        let took = milliseconds(|| {
            std::io::copy(&mut session.0.copy_out("copy t1 to stdout").unwrap(), &mut std::io::sink()).unwrap()
        });
        only_rate(rows as f64 / took * 1e3)
    };
    let cases = vec![
        case("COPY alone", copy),
        case("Debezium's snapshot", || debezium_discarding(&one.copy(""), &["snapshot.mode=initial"], rows)),
        case("one table", || backfill(&one.copy(""), "t1", rows)),
        case("a pattern of 4 tables", || backfill(&four.copy(""), "public.*", rows)),
        case("a pattern of 100 tables", || backfill(&many.copy(""), "public.*", rows)),
    ];
    bench.table("backfill", RATE_COLUMNS, true, cases);
}
