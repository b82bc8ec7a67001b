//! Promise 6: the application and its server do not suffer.

use std::time::{Duration, Instant};

use crate::support::checker::assert_in_order;
use crate::support::*;

#[test]
fn tables_without_a_usable_key_stay_writable_or_are_refused() {
    let (db, queue) = installed();
    db.sql(
        "create table keyless (id int); create table deferred (id int primary key deferrable);
            create table parent (id int primary key); create table child () inherits (parent)",
    );
    for table in ["keyless", "deferred"] {
        let refusal = db.refusal(&format!(
            "select rowcast.set_entity('{table}', old_row => 'key'), rowcast.activate('{table}', 'mq')"
        ));
        assert_contains(&refusal, &["has no key", "old_row => 'full'"]);
    }
    for table in ["keyless", "deferred", "parent"] {
        db.rowcast(&["activate", table, "mq"]);
    }
    db.sql("alter table parent drop constraint parent_pkey");
    for table in ["keyless", "deferred", "parent", "child"] {
        db.sql(&format!("insert into {table} values (1); update {table} set id = 2; delete from {table}"));
    }
    let _daemon = db.daemon();
    assert_eq!(db.events(&queue).len(), 12);
}

#[test]
fn a_busy_neighbour_retains_no_wal_and_an_idle_database_sees_no_writes() {
    let (db, _queue) = activated_on(Postgres::start("autovacuum = off"));
    let _daemon = db.leader();
    let busy = db.sibling("busy", "");
    let start = db.sql("select pg_current_wal_lsn()");
    eventually("the slot has let go of 100 MB", || {
        busy.sql("select pg_logical_emit_message(false, 'filler', repeat('x', 4000000)); checkpoint");
        db.sql(&format!("select restart_lsn - '{start}' > 100e6 from pg_replication_slots")) == "t"
    });

    db.until("confirmed_flush_lsn = checkpoint_lsn and checkpoint_at < now() - interval '3 s' from pg_replication_slots, rowcast.status");
    let next_transaction = "select pg_snapshot_xmax(pg_current_snapshot())";
    let (before, since) = (db.sql(next_transaction), db.sql("select now()"));
    db.until(&format!("now() > '{since}'::timestamptz + '5 s'"));
    assert_eq!(db.sql(next_transaction), before);
}

#[test]
fn a_fast_shutdown_is_not_held_up_and_the_daemon_comes_back() {
    let (db, queue) = activated();
    let to_broker = Proxy::to(Broker::shared().port);
    db.point("mq", &broker::url(to_broker.port), &queue);
    let _daemon = db.leader();
    for id in 1..=2 {
        let started = Instant::now();
        db.server.stop();
        assert!(started.elapsed() < Duration::from_secs(15), "the walsender waited for us");
        to_broker.close();
        db.server.resume();
        db.until("exists (select from pg_stat_replication where state = 'streaming')");
        db.sql(&format!("insert into t values ({id})"));
    }
    to_broker.open();
    db.settle();
    assert_eq!(queue.ids(), [1, 2]);
}

#[test]
fn deactivating_gives_the_table_its_own_identity_back() {
    let (db, _queue) = installed();
    db.sql(r#"create table u (id int not null); create unique index "U i" on u (id); alter table u replica identity using index "U i""#);
    let state = "select relreplident, (select indisreplident from pg_index where indrelid = c.oid),
                        exists (select from pg_publication_rel where prrelid = c.oid) from pg_class c where relname = 'u'";
    db.rowcast(&["activate", "u", "mq"]);
    assert_eq!(db.sql(state), "f|f|t");
    db.sql(r#"reindex index concurrently "U i""#);
    db.rowcast(&["deactivate", "u", "mq"]);
    assert_eq!(db.sql(state), "i|t|f");
}

#[test]
fn activating_behind_a_long_reader_names_it_and_piles_nothing_up() {
    let (db, _queue) = installed();
    db.sql("create table t (id int primary key)");
    let mut reader = db.session();
    let pid = reader.sql("begin; select * from t; select pg_backend_pid()");
    let mut activate = Daemon::spawn(&mut db.command(&["activate", "t", "mq"]));
    let mut application = db.session();
    application.sql("set lock_timeout = '1s'");
    eventually("the first attempt has given up", || {
        application.sql("insert into t values (1); delete from t");
        activate.log().contains("trying again")
    });
    assert_contains(&activate.log(), &[&format!("held by process {pid}")]);
    reader.sql("commit");
    assert!(activate.wait().success());
}

#[test]
fn it_never_acts_as_the_synchronous_standby() {
    let (db, queue) = activated();
    let daemon = db.leader();
    let set_names = |names: &str| {
        db.sql(&format!("alter system set synchronous_standby_names = '{names}'"));
        db.sql("select pg_reload_conf()");
        db.until(&format!("current_setting('synchronous_standby_names') = '{names}'"));
    };
    set_names("*");
    std::thread::scope(|scope| {
        let commit = scope.spawn(|| db.sql("insert into t values (1)"));
        daemon.wait_for_log("would make commits wait for rowcast");
        db.until("not exists (select from pg_stat_replication) and exists (select from pg_stat_activity where wait_event = 'SyncRep')");
        assert!(!commit.is_finished(), "rowcast confirmed a commit");
        assert_contains(&db.rowcast_fails(&["status"]), &["Name the real standbys"]);
        for (names, includes) in [(r#"ANY 1 (a, "RowCast")"#, "t"), ("2 (rowcast_2, b)", "f")] {
            set_names(names);
            assert_eq!(db.sql("select rowcast._would_be_synchronous('rowcast')"), includes);
        }
        set_names("");
    });
    db.settle();
    assert_in_order(&queue.numbered_ids(), 1);
}
