//! What is written before a reader starts.

use crate::rig::*;
use crate::support::Database;

pub const ORDERS: &str =
    "create table orders (id bigint generated always as identity primary key, company text, customer uuid,
    status text, qty int, amount numeric(12,2), paid bool, note text, attrs jsonb, created_at timestamptz)";

const ORDER: &str = "(company, customer, status, qty, amount, paid, note, attrs, created_at)
    select 'usmf', gen_random_uuid(), 'open', g % 50, g * 1.37, g % 2 = 0, md5(g::text) || md5((g + 1)::text),
           jsonb_build_object('channel', 'web', 'n', g), clock_timestamp()";

pub fn insert_orders(table: &str, first: &str, last: &str) -> String {
    format!("insert into {table} {ORDER} from generate_series({first}, {last}) g")
}

/// Runs `statement` for each `step`th `n` up to `count`, with a commit each.
pub fn repeat(db: &Database, count: usize, step: usize, statement: &str) {
    let mut session = db.session();
    session.sql("set synchronous_commit = off");
    session.sql(&format!("do $$ begin for n in 1..{count} by {step} loop {statement}; commit; end loop; end $$"));
}

pub fn write_orders(db: &Database, table: &str, rows: usize, step: usize) {
    repeat(db, rows, step, &insert_orders(table, "n", &format!("n + {step} - 1")));
}

/// Each table has the full old rows that rowcast asks for, and both readers get the same WAL.
pub fn written(create: impl FnOnce(&Database), write: impl FnOnce(&Database)) -> Written {
    let db = prepared();
    create(&db);
    db.sql("checkpoint");
    let tables = db.sql("select tablename from pg_tables where schemaname = 'public'");
    let mut session = db.session();
    tables.lines().for_each(|table| drop(session.sql(&format!("select rowcast.activate('{table}', 'mq')"))));
    add_peer_slot(&db);
    write(&db);
    Written::stop(db)
}

fn selected(columns: &str, rows: usize, step: usize) -> Written {
    let create = format!(
        "create table t as select g as id, {columns} from generate_series(1, 0) g; alter table t add primary key (id)"
    );
    let insert = format!("insert into t select g, {columns} from generate_series(n, n + {step} - 1) g");
    written(|db| drop(db.sql(&create)), |db| repeat(db, rows, step, &insert))
}

pub fn in_transactions_of(length: usize, rows: usize) -> Written {
    written(|db| drop(db.sql(ORDERS)), |db| write_orders(db, "orders", rows, length))
}

pub fn orders(rows: usize) -> Written {
    in_transactions_of(1000, rows)
}

pub fn single_rows(rows: usize) -> Written {
    in_transactions_of(1, rows)
}

pub fn updates_and_deletes(events: usize) -> Written {
    let create = |db: &Database| {
        db.sql(ORDERS);
        write_orders(db, "orders", events / 2, 500);
    };
    let change = "update orders set status = 'paid' where id between n and n + 499; delete from orders where id between n and n + 499";
    written(create, |db| repeat(db, events / 2, 500, change))
}

pub fn wide(rows: usize) -> Written {
    let values = ["g * 7", "left(md5(g::text), 12)", "g * 1.37", "now()", "g % 2 = 0"];
    selected(
        &(1..200).map(|index| format!("{} as column_{index}", values[index % 5])).collect::<Vec<_>>().join(", "),
        rows,
        100,
    )
}

pub fn large(rows: usize) -> Written {
    selected(
        "(select string_agg(repeat(md5((g + part)::text), 8), '') from generate_series(1, 400) part) as document",
        rows,
        10,
    )
}

pub fn arrays(rows: usize) -> Written {
    let numbers = "array(select g + i from generate_series(1, 60) i) as numbers";
    selected(&format!("{numbers}, array(select 'tag \"' || g + i from generate_series(1, 20) i) as tags"), rows, 1000)
}

pub fn documents(rows: usize) -> Written {
    let lines = "select jsonb_agg(jsonb_build_object('sku', 'A-' || g + i, 'qty', i, 'gift', false)) from generate_series(1, 20) i";
    selected(&format!("({lines}) as lines"), rows, 1000)
}

pub fn non_ascii(rows: usize) -> Written {
    selected("repeat('Größe 注文を確認しました Заказ 📦 ', 14) || g as note", rows, 1000)
}

pub fn pgbench(events: usize) -> Written {
    written(
        |db| db.activate_pgbench(&[]),
        |db| {
            db.sql("alter database postgres set synchronous_commit = off");
            assert!(db.pgbench(&["-M", "prepared", "-t", &(events / 4).to_string()]).wait().success());
            db.sql("alter database postgres reset synchronous_commit");
        },
    )
}

pub fn create_tables(db: &Database, count: usize) {
    db.sql(ORDERS);
    repeat(db, count - 1, 1, "execute format('create table t%s (like orders including all)', n)");
}

/// A hundred rows to a transaction, in one table after another.
pub fn many_tables(rows: usize) -> Written {
    let insert =
        format!("execute replace($q${}$q$, 'TABLE', 't' || n / 100 % 999 + 1)", insert_orders("TABLE", "1", "100"));
    written(|db| create_tables(db, 1000), |db| repeat(db, rows, 100, &insert))
}

/// Each row goes to the next of the tables.
pub fn interleaved(rows: usize, tables: usize) -> Written {
    let insert = insert_orders("TABLE", "1", "1");
    let hundred =
        format!("for i in n..n + 99 loop execute replace($q${insert}$q$, 'TABLE', 't' || i % {tables} + 1); end loop");
    written(|db| create_tables(db, tables + 1), |db| repeat(db, rows, 100, &hundred))
}
