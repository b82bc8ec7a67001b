//! Activating whole schemas.

use serde_json::{Value, json};

use crate::support::mirror::{Mirror, word};
use crate::support::process::{Folder, run};
use crate::support::*;

fn with_pattern() -> (Database, Queue) {
    let (db, queue) = installed();
    db.sql("create schema s; create schema other; create table s.old (id int primary key); create table s.tmp_old ()");
    db.rowcast(&["activate", "S.*", "mq", "--excluding", "tmp_*"]);
    (db, queue)
}

/// Each event's name, with its row's id if it has one.
fn names(events: &[Value]) -> String {
    let name = |event: &Value| format!("{} {}", event["event"].as_str().unwrap(), event["data"]["id"]);
    events.iter().map(|event| name(event).replace(" null", "")).collect::<Vec<_>>().join(", ")
}

fn active(db: &Database) -> String {
    db.sql("select string_agg(distinct entity, ' ') from rowcast.activations where active")
}

#[test]
fn a_new_table_is_captured_from_its_first_row_and_one_that_has_rows_sends_them() {
    let (db, queue) = with_pattern();
    let _daemon = db.daemon();
    let mut session = db.session();
    let mut sends = |statements: &str| {
        session.sql(statements);
        db.until("not exists (select from rowcast.backfills where state <> 'done')");
        names(&db.events(&queue))
    };
    assert_eq!(
        sends("create table s.a (id int); insert into s.a values (1); update s.a set id = 2"),
        "s.a.created 1, s.a.updated 2"
    );
    assert_eq!(
        sends("create table s.tmp_a (id int); create table other.a (id int); insert into s.tmp_a values (1)"),
        ""
    );
    assert_eq!(
        sends(
            "set timezone = 'Asia/Tokyo'; create table s.b as select 7 as id from generate_series(1, 2); insert into s.b values (8)"
        ),
        "s.b.read 7, s.b.read 7, s.b.created 8"
    );
    assert_eq!(
        sends(
            "create table other.c (id int primary key); insert into other.c values (3); alter table other.c set schema s"
        ),
        "s.c.read 3, s.c.backfilled"
    );
    assert_eq!(
        sends("create table s.p (id int primary key) partition by list (id); create table s.p1 partition of s.p for values in (1);
               insert into s.p values (1)"),
        "s.p.created 1"
    );
    assert_eq!(sends("alter table s.p detach partition s.p1"), "s.p.altered, s.p1.read 1, s.p1.backfilled");
    assert_eq!(
        sends("alter table s.p attach partition s.p1 for values in (1); delete from s.p"),
        "s.p.altered, s.p.deleted 1"
    );
    assert_eq!(sends("alter table s.c set schema other; delete from other.c"), "");
    assert_eq!(sends("drop table s.a"), "s.a.altered");
    assert_eq!(sends("create table s.a (id int); insert into s.a values (4)"), "s.a.truncated, s.a.created 4");
    assert_eq!(sends("create table s.empty as select"), "");
    assert_eq!(active(&db), "s.a s.b s.empty s.old s.p");
    assert_eq!(db.sql("select problems from rowcast.status"), "{}");
}

#[test]
fn without_the_guard_the_daemon_finds_new_tables_and_sends_their_rows() {
    let (db, queue) = with_pattern();
    db.sql(
        "drop event trigger rowcast_guard; create table s.keyed (id int primary key); create table s.keyless (id int, at timestamptz);
         insert into s.keyed values (1); insert into s.keyless values (2, '2027-01-02 12:00+01')",
    );
    let _daemon = db.daemon();
    db.until("tables = 3 and (select every(state = 'done') from rowcast.backfills) from rowcast.patterns");
    let mut events = db.events(&queue);
    events.sort_by_key(|event| event["event"].to_string());
    assert_eq!(names(&events), "s.keyed.backfilled, s.keyed.read 1, s.keyless.read 2");
    assert_eq!(events[2]["data"]["at"], "2027-01-02T11:00:00+00:00");
}

#[test]
fn a_table_that_cannot_join_fails_no_migration_and_is_named_until_it_can() {
    let (db, queue) = installed();
    db.sql(
        "create schema s; create table s.secret (id int primary key); insert into s.secret values (1);
         create role lake; grant usage on schema s to lake; select rowcast.grant_privilege('lake', 'activate');
         set role lake; select rowcast.activate('s.*', 'mq'); reset role;
         create unlogged table s.fast (id int primary key); insert into s.fast values (2); grant select on s.fast to lake",
    );
    let _daemon = db.daemon();
    assert_eq!(names(&db.events(&queue)), "");
    assert_contains(
        &db.rowcast(&["status"]),
        &["s.secret matches s.* and is not sent to mq: role lake may not read", "s.fast is unlogged"],
    );
    db.sql("alter table s.fast set logged; grant select on s.secret to lake");
    db.until("count(*) = 2 from rowcast.backfills where state = 'done'");
    assert_eq!(names(&db.events(&queue)), "s.fast.read 2, s.fast.backfilled, s.secret.read 1, s.secret.backfilled");
    assert_eq!(db.sql("select warnings from rowcast.status"), "{}");

    db.sql("begin; create table s.t (); select rowcast.revoke_privilege('lake', 'activate'); grant select on s.t to lake; commit");
    db.until("warnings::text ~ 's.t matches .* not assigned' from rowcast.status");
}

#[test]
fn a_table_that_is_swapped_for_another_keeps_its_name_and_its_private_columns() {
    let (db, queue) = with_pattern();
    db.sql("alter table s.old add card text; select rowcast.set_entity('s.old', excluded_columns => '{card}'); insert into s.old values (1, 'private')");
    db.sql("alter table s.old rename to aside; create table s.old (like s.aside including all); insert into s.old values (2, 'private')");
    let _daemon = db.daemon();
    db.until("count(*) = 2 from rowcast.backfills where state = 'done'");
    let events = db.events(&queue);
    assert_contains(&names(&events), &["s.old.created 2", "s.aside.read 1", "s.old.backfilled"]);
    assert!(!json!(events).to_string().contains("private"));
    assert_eq!(db.sql("select problems from rowcast.status"), "{}");
}

#[test]
fn a_detached_partition_keeps_its_private_columns_and_an_old_snapshot_hides_no_row() {
    let (db, queue) = with_pattern();
    db.sql(
        r#"create table s.p (id int, card text) partition by list (id); create table s.p1 partition of s.p default;
           select rowcast.set_entity('s.p', masked_columns => '{"card": "redact"}'); insert into s.p values (1, 'private');
           create table other.r (id int); alter table s.p detach partition s.p1"#,
    );
    let mut migration = db.session();
    migration.sql("begin isolation level repeatable read; select 1");
    db.sql("insert into other.r values (2)");
    migration.sql("alter table other.r set schema s; commit");
    let _daemon = db.daemon();
    db.until("tables = 4 from rowcast.patterns");
    let events = db.events(&queue);
    assert_eq!(names(&events), "s.p.created 1, s.p.altered, s.p1.read 1, s.r.read 2");
    assert_eq!(events[2]["data"]["card"], "****");
}

#[test]
fn deactivating_limits_backfills_and_the_file_take_patterns() {
    let ((db, queue), folder) = (with_pattern(), Folder::create());
    db.sql(
        "select rowcast.set_limit(900, '1 s', 's.*', 'mq'), rowcast.set_limit(800, '1 s', 's.old', 'mq');
         create table s.lines (id int primary key, order_id int); create table s.orders (id int primary key);
         alter table s.lines add foreign key (order_id) references s.orders; create table s.log (id int);
         select rowcast.suppress(); insert into s.orders values (1); insert into s.lines values (2, 1)",
    );
    let limits =
        "select string_agg(entity || ' ' || events, ', ' order by entity) from rowcast.limits where endpoint = 'mq'";
    assert_eq!(db.sql(limits), "s.* 900, s.lines 900, s.log 900, s.old 800, s.orders 900");
    let _daemon = db.daemon();
    assert_contains(
        &database::text(&db.command(&["backfill", "--all", "mq"]).output().unwrap()),
        &["s.log is left out", "Started 3"],
    );
    let rows: Vec<_> = db.events(&queue).into_iter().filter(|event| word(event) == "read").collect();
    assert_eq!(names(&rows), "s.orders.read 1, s.lines.read 2");

    db.sql(
        r#"select rowcast.remove_activation('s.log', 'mq'), rowcast.activate('s.old', 'mq', matching => '{"id": 1}')"#,
    );
    let export = db.rowcast(&["export"]);
    assert_contains(&export, &[r#"entity = "s.*""#, r#"excluding = ["*.tmp_*", "s.log"]"#, r#"entity = "s.old""#]);
    assert!(!export.contains("s.orders"));
    let file = folder.write("export.toml", &export);
    assert_eq!(db.rowcast(&["apply", &file, "--prune", "--check"]), "Nothing to change.\n");

    db.rowcast(&["deactivate", "s.*", "mq"]);
    db.sql("create table s.later (id int)");
    assert_eq!(active(&db), "");
    db.rowcast(&["apply", &file]);
    assert_eq!((active(&db), db.rowcast(&["export"])), ("s.later s.lines s.old s.orders".into(), export));
    assert_contains(&db.refusal("select rowcast.activate('s.*', 'mq')"), &["which this would drop"]);

    db.sql("select rowcast.remove_activation('*.*', 'mq'), rowcast.remove_limit(entity => 's.*', endpoint => 'mq')");
    assert_eq!(db.sql(limits), "s.old 800");
    db.until(
        "not exists (select from pg_publication_tables where schemaname = 's') and not exists (table rowcast.patterns)",
    );
}

#[test]
fn a_pattern_is_activated_beside_writers_that_hold_several_of_its_tables() {
    let (db, queue) = installed();
    db.activate_pgbench(&[]);
    let mut load = db.pgbench(&["-c", "2", "-R", "100", "-T", "600"]);
    db.until("exists (select from pgbench_history)");
    db.rowcast(&["activate", "public.pgbench_*", "mq"]);
    let _daemon = db.daemon();
    eventually("events arrive", || queue.depth() > 8);
    assert!(load.exit_status().is_none());
    assert_eq!(db.sql("select tables from rowcast.patterns"), "4");
}

#[test]
fn a_django_project_migrates_from_an_empty_database_and_a_mirror_equals_every_table() {
    let (db, queue) = installed();
    db.sql("select rowcast.activate('public.*', 'mq')");
    let _daemon = db.daemon();
    run(python().arg(in_repository("tests/python/application.py")).arg(db.server.port.to_string()));
    db.until("not exists (select from rowcast.backfills where state <> 'done')");
    let events = db.events(&queue);
    let tables = db.sql(
        r#"select tablename, e.name from pg_tables left join rowcast.entities e on e."table" = tablename
           where schemaname = 'public'"#,
    );
    assert!(tables.lines().count() > 12);
    for (table, entity) in tables.lines().filter_map(|line| line.split_once('|')) {
        let is_its = |event: &&Value| event["event"] == format!("{entity}.{}", word(event));
        assert!(!entity.is_empty());
        // Adding or dropping a column changes no row.
        let rows = json_lines(&db.sql(&format!("select to_jsonb(t) from {table} t")));
        let mirror = Mirror::of(&events.iter().filter(is_its).cloned().collect::<Vec<_>>());
        let agrees = |row: &Value, kept: &Value| {
            row.as_object()
                .unwrap()
                .iter()
                .all(|(name, value)| kept.get(name).map_or(value.is_null(), |it| it == value))
        };
        assert_eq!(mirror.rows().count(), rows.len(), "{table}");
        assert!(rows.iter().all(|row| mirror.rows().any(|kept| agrees(row, kept))), "{table}");
    }
    assert_eq!(db.sql("select problems || warnings from rowcast.status"), "{}");
}

#[test]
fn a_pattern_s_backfills_run_four_at_a_time_with_parents_before_children() {
    let (db, queue) = installed();
    db.sql("create schema s; create table s.parent (id int primary key); insert into s.parent select generate_series(1, 300)");
    for child in 1..=5 {
        db.sql(&format!(
            "create table s.c{child} (id int primary key references s.parent); insert into s.c{child} table s.parent"
        ));
    }
    db.sql("select rowcast.activate('s.*', 'mq'), rowcast.backfill('s.*', 'mq')");
    let states = "select string_agg(state, ' ' order by id) from rowcast.backfills";
    assert_eq!(db.sql(states), "running queued queued queued queued queued");
    let without_parent = "begin; select rowcast.cancel_backfill(min(id)) from rowcast.backfills";
    let mut session = db.session();
    session.sql(without_parent);
    assert_eq!(session.sql(states), "cancelled running running running running queued");
    session.sql("rollback");

    let _daemon = db.daemon();
    db.until("every(state = 'done') from rowcast.backfills");
    let rows: Vec<_> = db.events(&queue).into_iter().filter(|event| word(event) == "read").collect();
    assert!(rows[..300].iter().all(|event| event["event"] == "s.parent.read"));
    let distinct: std::collections::HashSet<_> = rows.chunks(1).map(names).collect();
    assert_eq!((rows.len(), distinct.len()), (1800, 1800));
}
