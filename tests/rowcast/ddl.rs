//! Later DDL and partitions: writes keep working, whether the event trigger or the daemon does the repair.

use serde_json::json;

use crate::events::stable_events;
use crate::support::*;

/// Runs `test` twice: with the event trigger and no daemon, and with the daemon and no event trigger.
/// `test` gets a function that runs DDL and returns once it must have been repaired.
fn with_each_guard(test: impl Fn(&Database, &Queue, &dyn Fn(&str))) {
    let (db, queue) = activated();
    test(&db, &queue, &|ddl| drop(db.sql(ddl)));

    let (db, queue) = activated();
    db.sql("drop event trigger rowcast_guard");
    let _daemon = db.leader();
    test(&db, &queue, &|ddl| {
        db.sql(ddl);
        db.until("bool_and(not (rowcast._plan(e)).work and rowcast._new_routing(e) is null) from rowcast._entities e");
    });
}

fn assert_writable(db: &Database, table: &str) {
    db.sql(&format!("insert into {table} (id) values (1); update {table} set v = 'x'; delete from {table}"));
}

fn identity(db: &Database, table: &str) -> String {
    db.sql(&format!("select relreplident from pg_class where oid = '{table}'::regclass"))
}

#[test]
fn a_dropped_key_or_a_changed_identity_is_repaired() {
    with_each_guard(|db, _, ddl| {
        ddl("alter table t replica identity nothing");
        assert_writable(db, "t");
        assert_eq!(identity(db, "t"), "f");

        db.sql("create table k (id int not null, v text); create unique index k_id on k (id); alter table k replica identity using index k_id;
                create table p (id int primary key, v text);
                select rowcast.set_entity(name, old_row => 'key'), rowcast.activate(name, 'mq') from unnest('{k,p}'::text[]) name");
        ddl("drop index k_id");
        ddl("alter table p drop constraint p_pkey");
        assert_writable(db, "k");
        assert_writable(db, "p");
        assert_eq!(
            db.sql("select entity, code from rowcast.gaps order by 1"),
            "public.k|table_unpublished\npublic.p|table_unpublished"
        );
        assert_contains(&db.rowcast_fails(&["recover", "--accept-gap"]), &["has no key", "old_row => 'full'"]);
        db.sql("select rowcast.set_entity('k', old_row => 'full'); alter table p add primary key (id)");
        db.rowcast(&["recover", "--accept-gap"]);
        assert_eq!(db.sql("select count(*), (select count(*) from rowcast.gaps) from pg_publication_tables where schemaname = 'public'"), "3|0");
    });
}

#[test]
fn what_a_full_identity_would_break_falls_back_to_the_key() {
    with_each_guard(|db, _, ddl| {
        let mut obstacles = vec![("create publication other for table t (id)", "drop publication other")];
        if db.version() >= 18 {
            obstacles.push(("alter table t add g int generated always as (id) virtual", "alter table t drop g"));
            obstacles.push((
                "alter table t add g int generated always as (id) stored; create publication other for tables in schema public",
                "alter publication other set (publish_generated_columns = stored)",
            ));
        }
        for (obstacle, removal) in obstacles {
            ddl(obstacle);
            assert_writable(db, "t");
            assert_eq!(identity(db, "t"), "d", "{obstacle}");
            assert_contains(
                &database::text(&db.command(&["doctor"]).output().unwrap()),
                &["sends keys instead of old rows"],
            );
            assert_contains(
                &db.refusal("select rowcast.activate('t', 'mq')"),
                &["would make updates and deletes fail", "old_row => 'key'"],
            );
            ddl(removal);
            assert_writable(db, "t");
            assert_eq!(identity(db, "t"), "f", "{removal}");
        }
        assert_eq!(db.sql("select count(*) from rowcast.gaps"), "0");

        if db.version() >= 18 {
            ddl(
                "drop publication other; alter table t drop constraint t_pkey, add w int generated always as (id) virtual",
            );
            assert_writable(db, "t");
            assert_contains(
                &db.rowcast_fails(&["status"]),
                &["stopped reading public.t so that its writes keep working"],
            );
        }
    });
}

const PARTITIONED: &str = "create table p (id int primary key, v text, company text) partition by range (id);
    create table p1 partition of p for values from (0) to (10);
    select rowcast.set_entity('p', legal_entity_column => 'company'), rowcast.activate('p', 'mq', '{created,updated,deleted,truncated}')";

#[test]
fn new_partitions_get_a_full_identity_and_detached_ones_their_own() {
    with_each_guard(|db, queue, ddl| {
        db.sql(PARTITIONED);
        ddl("create table p2 partition of p for values from (10) to (30) partition by range (id);
             create table p21 partition of p2 for values from (10) to (20);
             create table p22 (company text, v text, id int not null); alter table p2 attach partition p22 for values from (20) to (30)");
        assert_eq!(["p", "p1", "p21", "p22"].map(|table| identity(db, table)), ["f"; 4]);
        assert_contains(&db.refusal("select rowcast.activate('p21', 'mq')"), &["shares rows with public.p"]);
        db.sql("insert into p values (1, 'a', 'usmf'); update p set id = 21; delete from p; truncate p");
        ddl("alter table p detach partition p2");
        assert_eq!(identity(db, "p22"), "d");

        let _daemon = db.daemon();
        let row = |event, id| json!({"event": event, "legal_entity": "usmf", "key": {"id": id}, "data": {"id": id, "v": "a", "company": "usmf"}});
        assert_eq!(
            stable_events(db, queue),
            json!([
            row("public.p.created", 1), row("public.p.deleted", 1), row("public.p.created", 21), row("public.p.deleted", 21),
            {"event": "public.p.truncated"}])
        );
    });
}

#[test]
fn until_a_partition_is_repaired_its_old_rows_are_unavailable_not_null() {
    let (db, queue) = installed();
    db.sql(PARTITIONED);
    db.sql(
        "drop event trigger rowcast_guard; create table p2 partition of p for values from (10) to (20);
            insert into p values (1, 'a', 'usmf'), (11, 'b', 'usmf'); update p set id = id + 1; delete from p",
    );
    let _daemon = db.daemon();
    db.catch_up();
    let events: Vec<_> = queue.events()[2..]
        .iter()
        .map(|event| json!([event["old_key"], event["before"], event["data"]["v"]]))
        .collect();
    assert_eq!(
        events,
        [
            json!([{"id": 1}, {"id": 1, "v": "a", "company": "usmf"}, "a"]),
            json!([{"id": 11}, null, "b"]),
            json!([null, null, "a"])
        ]
    );
    let logged = db.sql("select event, state, payload -> 'data', payload -> 'unavailable', cause from rowcast.errors");
    assert_contains(&logged, &[r#"public.p.deleted|failed|{"id":12}|["v","company"]|its legal entity is unknown"#]);
    db.until("relreplident = 'f' from pg_class where relname = 'p2'");
}

#[test]
fn work_on_one_partition_emits_no_rows_and_doctor_flags_an_unlogged_one() {
    let (db, queue) = installed();
    db.sql(PARTITIONED);
    db.sql("create table p2 (like p); insert into p2 values (10); alter table p attach partition p2 for values from (10) to (20);
            truncate p1; alter table p detach partition p2; drop table p1;
            create unlogged table p3 partition of p default; insert into p values (30)");
    let _daemon = db.daemon();
    assert_eq!(stable_events(&db, &queue), json!([]));
    assert_contains(&db.rowcast(&["doctor"]), &["partition public.p3 is unlogged", "ALTER TABLE public.p3 SET LOGGED"]);
}

#[test]
fn the_guard_never_fails_or_holds_up_a_migration() {
    let (db, _queue) = activated();
    db.sql("create role app; alter table t owner to app; create table u (id int primary key)");
    let mut administrator = db.session();
    administrator.sql("begin; select rowcast.activate('u', 'mq')");
    db.sql("set statement_timeout = '20s'; set role app; alter table t replica identity nothing; alter table t drop constraint t_pkey");
    assert_writable(&db, "t");
    administrator.sql("commit");
    db.sql("drop function rowcast._plan; drop view rowcast._memberships cascade");
    db.sql("alter table t add w int; drop table u");
}

#[test]
fn a_repair_that_cannot_get_its_lock_is_a_problem_until_it_can() {
    let (db, _queue) = activated();
    let mut reader = db.session();
    reader.sql("begin; select from t");
    db.sql("create publication other for table t (id)");
    assert_contains(&db.rowcast_fails(&["status"]), &["updates and deletes on the table of public.t fail"]);
    let _daemon = db.daemon();
    reader.sql("commit");
    db.until("healthy from rowcast.status");
    assert_writable(&db, "t");
}

#[test]
fn activating_behind_a_migration_locks_no_table_while_it_waits() {
    let (db, _queue) = activated();
    db.sql("create table u (id int)");
    let mut migration = db.session();
    migration.sql("begin; alter table t rename id to code");
    let mut activate = Daemon::spawn(&mut db.command(&["activate", "u", "mq"]));
    db.until("exists (select from pg_locks where not granted)");
    migration.sql("set lock_timeout = '500ms'; insert into u values (1); commit");
    assert!(activate.wait().success());
}
