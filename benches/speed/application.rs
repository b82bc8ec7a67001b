//! What rowcast costs the application's own writes.

use crate::report::{Bench, case};
use crate::rig::*;
use crate::support::Database;
use crate::workloads::*;

/// WAL bytes for each of `count`. Every page has had its full image written already.
fn wal_bytes(db: &Database, count: usize, work: impl FnOnce()) -> f64 {
    let before = db.sql("select pg_current_wal_insert_lsn()");
    work();
    db.number(&format!("select pg_current_wal_insert_lsn() - '{before}'")) as f64 / count as f64
}

pub fn activation(bench: &Bench) {
    let count = bench.rows(10_000);
    let measure = |old_row: Option<&str>, is_read: bool| {
        let db = prepared();
        db.sql(&format!("{ORDERS}; alter database postgres set synchronous_commit = off"));
        db.activate_pgbench(&[]);
        write_orders(&db, "orders", count, 1000);
        for (table, old_row) in
            ["orders", "pgbench_accounts", "pgbench_branches", "pgbench_tellers"].iter().zip(old_row.iter().cycle())
        {
            db.sql(&format!(
                "select rowcast.set_entity('{table}', old_row => '{old_row}'), rowcast.activate('{table}', 'mq')"
            ));
        }
        let (_daemon, mut report) = (is_read.then(|| db.leader()), String::new());
        let per_transaction = wal_bytes(&db, count, || {
            let mut pgbench = db.pgbench(&["-M", "prepared", "-t", &count.to_string()]);
            assert!(pgbench.wait().success());
            report = pgbench.log();
        });
        let rate = report.split_once("tps = ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok()).unwrap();
        [rate, per_transaction, wal_bytes(&db, count, || drop(db.sql("update orders set status = 'paid'")))]
    };
    let cases = vec![
        case("not activated", || measure(None, false)),
        case("keys", || measure(Some("key"), false)),
        case("full old rows", || measure(Some("full"), false)),
        case("full old rows, with the daemon reading", || measure(Some("full"), true)),
    ];
    bench.table(
        "activation",
        ["pgbench transactions/s", "WAL bytes each", "WAL bytes for updating an order"],
        true,
        cases,
    );
}

/// What `raise` could take at the least: it checks nothing.
const SIGNAL: &str = "create function signal(event text, data jsonb, key text) returns void
    language plpgsql security definer set search_path = pg_catalog set enable_seqscan = off as $$
    declare place tid;
    begin
        insert into rowcast._signals values ('other', event || key, data) returning ctid into place;
        delete from rowcast._signals where ctid = place;
    end $$";

pub fn raise(bench: &Bench) {
    let measure = |statement: &str| {
        let db = prepared();
        let mut session = db.session();
        session.sql(
            r#"create table outbox (id bigint generated always as identity primary key, event text, key text, data jsonb, at timestamptz default now());
            select rowcast.define_event('Retail.Inventory.LowStock', '{"sku": "text", "left": "integer"}'), rowcast.activate('Retail.Inventory', 'mq')"#,
        );
        session.sql(SIGNAL);
        let statement =
            statement.replace("ARGUMENTS", r#"'Retail.Inventory.LowStock', '{"sku": "A1", "left": 2}', 'A1'"#);
        let prepared = session.0.prepare(&statement).unwrap();
        let [durable, fast] = [("on", 2000), ("off", 20_000)].map(|(synchronous, count)| {
            session.sql(&format!("set synchronous_commit = {synchronous}"));
            milliseconds(|| (0..count).for_each(|_| _ = session.0.execute(&prepared, &[]).unwrap())) * 1e3
                / f64::from(count)
        });
        let in_loop =
            format!("do $$ begin for n in 1..50000 loop {}; end loop; end $$", statement.replace("select", "perform"));
        [durable, fast, milliseconds(|| session.sql(&in_loop)) / 50.0]
    };
    let cases = vec![
        case("an insert into an outbox", || measure("insert into outbox (event, data, key) values (ARGUMENTS)")),
        case("rowcast.raise", || measure("select rowcast.raise(ARGUMENTS)")),
        case("its signal alone", || measure("select signal(ARGUMENTS)")),
    ];
    bench.table(
        "raising",
        ["µs, a commit each", "µs, without waiting for disk", "µs, in one server-side loop"],
        true,
        cases,
    );
}

pub fn partition(bench: &Bench) {
    const MADE: usize = 20;
    let measure = |is_activated: bool| {
        [10, 2000].map(|existing| {
            let db = prepared();
            let mut session = db.session();
            let make = |n| format!("create table p{n} partition of p for values in ({n})");
            session.sql("create table p (id int primary key, v text) partition by list (id)");
            (0..existing).for_each(|n| _ = session.sql(&make(n)));
            session.sql(match is_activated {
                true => "select rowcast.activate('p', 'mq')",
                false => "drop event trigger rowcast_guard",
            });
            milliseconds(|| (existing..existing + MADE).for_each(|n| _ = session.sql(&make(n)))) / MADE as f64
        })
    };
    let cases = vec![case("without rowcast", || measure(false)), case("activated", || measure(true))];
    bench.table("partitioning", ["ms, beside 10", "ms, beside 2,000"], true, cases);
}
