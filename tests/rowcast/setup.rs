//! `init`, `uninstall`, `tail`, and removing endpoints.

use serde_json::{Value, json};

use crate::events::stable;
use crate::support::*;

const TRACES: &str = "select to_regnamespace('rowcast') is not null, (select count(*) from pg_publication_rel),
    (select count(*) from pg_replication_slots), (select count(*) from pg_event_trigger),
    (select relreplident from pg_class where relname = 't')";

#[test]
fn init_can_be_repeated_and_uninstall_leaves_nothing() {
    let (db, queue) = activated();
    db.sql("insert into t values (1)");
    db.rowcast(&["init"]);
    let daemon = db.daemon();
    db.settle();
    let [(first_number, 1)] = queue.numbered_ids()[..] else { panic!("the second init lost the change") };
    assert_contains(&db.rowcast(&["status"]), &["healthy", "running", "public.t", "ready"]);
    assert_contains(&db.rowcast_fails(&["uninstall"]), &["daemon is running"]);
    daemon.stop();
    db.until("not daemon_running and not active from rowcast.status, pg_replication_slots");
    assert_contains(&db.rowcast_fails(&["status"]), &["UNHEALTHY", "the daemon is not running"]);

    db.rowcast(&["uninstall"]);
    db.rowcast(&["uninstall"]);
    assert_eq!(db.sql(TRACES), "f|0|0|0|d");

    db.rowcast(&["init"]);
    db.point("mq", &queue.url, &queue);
    db.sql("select rowcast.activate('t', 'mq'); insert into t values (2)");
    let _daemon = db.daemon();
    db.settle();
    assert!(queue.numbered_ids()[0].0 > first_number);
}

fn tail_one_update(db: &Database) {
    let tail = Daemon::spawn(&mut db.command(&["tail", "t"]));
    tail.wait_for_log("Following public.t");
    db.sql("insert into t values (1, 'a'); update t set v = 'b'; delete from t");
    tail.wait_for_log("public.t.deleted");
    let output = tail.stop();
    let printed = output.lines().skip_while(|line| !line.starts_with("Following")).skip(1);
    let events: Vec<Value> = printed.map(|line| stable(serde_json::from_str(line).unwrap())).collect();
    assert_eq!(events.len(), 3);
    assert_eq!(
        events[1],
        json!({"event": "public.t.updated", "key": {"id": 1}, "data": {"id": 1, "v": "b"},
                                 "before": {"id": 1, "v": "a"}, "changed": ["v"]})
    );
}

#[test]
fn tail_needs_no_broker_and_leaves_nothing_behind() {
    let db = Database::on(Postgres::start(""));
    db.sql("create table t (id int primary key, v text)");
    for traces in ["f|0|0|0|d", "t|2|1|1|d"] {
        tail_one_update(&db);
        eventually("the tail's traces are gone", || db.sql(TRACES) == traces);
        db.rowcast(&["init"]);
    }
    let _daemon = db.leader();
    Daemon::spawn(&mut db.command(&["tail", "t"])).wait_for_log("Following");
    eventually("the daemon has cleaned up after the killed tail", || db.sql(TRACES) == "t|2|1|1|d");
}

#[test]
fn tail_leaves_an_activation_alone() {
    let (db, queue) = activated();
    let _daemon = db.daemon();
    tail_one_update(&db);
    db.sql("insert into t values (2)");
    db.settle();
    assert_eq!(queue.ids(), [1, 1, 1, 2]);
}

#[test]
fn an_endpoint_is_removed_only_once_its_events_are_read_and_delivered() {
    let (db, queue) = activated();
    db.sql("insert into t values (1); select rowcast.deactivate('t', 'mq')");
    assert_contains(&db.rowcast_fails(&["endpoint", "remove", "mq"]), &["has not read yet"]);
    let _daemon = db.daemon();
    db.settle();
    db.rowcast(&["endpoint", "remove", "mq"]);
    db.rowcast(&["endpoint", "remove", "mq"]);
    assert_eq!(db.listing(&["endpoint", "list"]), json!([]));
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn discarded_events_never_reach_a_new_endpoint_of_the_same_name() {
    let (db, _) = activated();
    db.sql("insert into t values (1)");
    db.rowcast(&["endpoint", "remove", "mq", "--discard"]);
    let queue = db.add_endpoint("mq");
    db.sql("select rowcast.activate('t', 'mq'); insert into t values (2)");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [2]);
}

#[test]
fn init_says_whom_it_waits_for_and_can_be_interrupted() {
    let db = Database::on(Postgres::start(""));
    let mut writer = db.session();
    let pid = writer.sql("begin; create table t (); select pg_backend_pid()");
    let interrupted = Daemon::spawn(&mut db.command(&["init"]));
    interrupted.wait_for_log(&format!("Waiting for the transaction of process {pid}"));
    drop(interrupted);
    assert_contains(&db.rowcast_fails(&["status"]), &["no replication slot yet", "rowcast init"]);

    let mut again = Daemon::spawn(&mut db.command(&["init"]));
    again.wait_for_log(&format!("Waiting for the transaction of process {pid}"));
    writer.sql("commit");
    assert!(again.wait().success());
    assert_eq!(db.sql("select count(*) from pg_replication_slots"), "1");
}

#[test]
fn init_names_the_prepared_transaction_that_it_waits_for() {
    let db = Database::on(Postgres::start("max_prepared_transactions = 1"));
    db.sql("begin; create table t (); prepare transaction 'forgotten'");
    let mut init = Daemon::spawn(&mut db.command(&["init"]));
    init.wait_for_log("Waiting for the prepared transaction 'forgotten' of role postgres");
    db.sql("rollback prepared 'forgotten'");
    assert!(init.wait().success());
}

#[test]
fn no_free_slot_or_a_pooler_is_named() {
    let db = Database::on(Postgres::start("max_replication_slots = 1"));
    db.sql("select pg_create_physical_replication_slot('taken')");
    assert_contains(&db.rowcast_fails(&["init"]), &["all 1 replication slots are taken", "max_replication_slots"]);

    let (port, folder) = (process::free_port(), &db.server.folder);
    let configuration = folder.write("pgbouncer.ini", format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
         unix_socket_dir =\nauth_type = any\nignore_startup_parameters = extra_float_digits\n", db.server.port));
    let pooler = process::Process::spawn(
        server::program("/usr/sbin/pgbouncer").arg(configuration),
        &folder.path.join("pgbouncer.log"),
    );
    pooler.wait_for_log("process up");
    let pooled = db.through(port);
    assert_contains(&pooled.rowcast_fails(&["init"]), &["PgBouncer", "PostgreSQL's own host and port"]);
}

#[test]
fn printed_sql_installs_through_a_migration_tool() {
    let db = Database::on(Postgres::start(""));
    let script = db.server.folder.write("install.sql", db.rowcast(&["init", "--print-sql"]));
    for _ in 0..2 {
        process::run(server::program("psql").args(["-1", "-v", "ON_ERROR_STOP=1", "-f", &script, &db.url]));
    }
    let queue = db.add_endpoint("mq");
    assert_contains(
        &db.refusal("create table t (id int primary key); select rowcast.activate('t', 'mq')"),
        &["no replication slot yet"],
    );
    assert_contains(&db.refusal("create table t (); select rowcast.create_slot()"), &["transaction of its own"]);
    db.sql("select rowcast.create_slot()");
    db.sql("create table t (id int primary key); select rowcast.activate('t', 'mq'); insert into t values (1)");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn an_older_schema_is_upgraded_and_a_newer_one_refused() {
    let (db, _queue) = activated();
    db.sql("update rowcast._version set release = '0.0.1', api = 'older'");
    assert_contains(&db.rowcast_fails(&["run"]), &["another release", "rowcast init"]);
    db.rowcast(&["init"]);
    assert_eq!(db.listing(&["activations"]).as_array().unwrap().len(), 5);
    for newer in ["format = format + 1", "format = format - 1, release = '99.0.0'"] {
        db.sql(&format!("update rowcast._version set {newer}"));
        for command in ["init", "run", "status", "uninstall"] {
            assert_contains(&db.rowcast_fails(&[command]), &["newer than this rowcast", "Upgrade rowcast"]);
        }
    }
}

#[test]
fn uninstall_loses_neither_unread_changes_nor_the_users_own_objects() {
    let (db, _queue) = activated();
    db.sql("insert into t values (1); create view mine as select healthy from rowcast.status");
    assert_contains(&db.rowcast_fails(&["uninstall"]), &["not been delivered", "--discard"]);
    assert_contains(&db.rowcast_fails(&["uninstall", "--discard"]), &["public.mine"]);
    assert_eq!(db.sql("select bool_and(active) from rowcast.activations"), "t");
    db.sql("drop view mine");
    db.rowcast(&["uninstall", "--discard"]);

    db.sql("create schema rowcast; create table rowcast.mine ()");
    assert_contains(&db.rowcast_fails(&["tail", "t"]), &["holds something else"]);
    db.sql("drop table rowcast.mine; create role app; alter schema rowcast owner to app");
    assert_contains(&db.rowcast_fails(&["init"]), &["belongs to role app"]);
}

#[test]
fn tail_ends_when_its_table_is_replaced() {
    let db = Database::on(Postgres::start(""));
    db.sql("create table t (id int)");
    let mut tail = Daemon::spawn(&mut db.command(&["tail", "t"]));
    tail.wait_for_log("Following");
    db.sql("drop table t; create table t (id int)");
    assert!(!tail.wait().success());
    assert_contains(&tail.log(), &["dropped, replaced or unpublished"]);
}

#[test]
fn an_upgrade_may_retype_a_column_and_drop_an_overload_under_a_users_view() {
    let (db, _queue) = activated();
    db.sql(
        "create view mine as select endpoint, waiting from rowcast.lanes;
         create function rowcast.pause_endpoint(endpoint text, reason text) returns void return rowcast.pause_endpoint(endpoint);
         create function rowcast._former(rowcast._lanes) returns bigint return ($1).held_by",
    );
    // As the next release's script would be.
    let next = db.rowcast(&["init", "--print-sql"]).replace(
        "execute $api$",
        "alter table rowcast._endpoint_health alter events_per_second type real; alter table rowcast._entities add later text;
         execute $api$",
    );
    db.sql(&next);
    assert_eq!(db.sql("table mine"), "mq|0");
    assert_eq!(db.sql("select count(*) from pg_proc where proname in ('pause_endpoint', '_former')"), "1");
}
