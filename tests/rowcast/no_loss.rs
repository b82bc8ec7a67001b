//! Promises 1 and 2: nothing is lost, and a number names one change.

use std::io::Write;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::checker::{Tables, assert_in_order};
use crate::support::*;

#[test]
fn replaying_pgbench_under_random_kills_gives_the_tables() {
    let (db, queue) = installed();
    db.activate_pgbench(&["mq"]);
    let before = Tables::of(&db);
    let mut load = db.pgbench(&["-c", "3", "-R", "300", "-T", "3600"]);
    let mut random = fastrand::Rng::with_seed(2027);
    for _ in 0..if full() { 100 } else { 15 } {
        let _killed_when_dropped = db.daemon();
        std::thread::sleep(Duration::from_millis(random.u64(20..900)));
    }
    assert!(load.exit_status().is_none(), "pgbench failed");
    load.kill();
    db.until("not exists (select from pg_stat_activity where application_name = 'pgbench')");
    let _daemon = db.daemon();
    db.settle();
    let mut bodies = queue.bodies();
    before.clone().assert_replays(&bodies, &db);

    let hidden_by_later_updates = bodies.iter().find(|body| body.contains("pgbench_branches")).unwrap().clone();
    bodies.retain(|body| *body != hidden_by_later_updates);
    assert_ne!(before.replay(&bodies, &db).lost, 0, "the checker misses a lost update");
}

#[test]
fn a_frozen_broker_killed_with_the_daemon_loses_nothing() {
    let (db, _) = activated();
    let mut broker = Broker::start("");
    let queue = broker.queue();
    db.point("mq", &queue.url, &queue);
    let daemon = db.daemon();
    db.sql("insert into t select generate_series(1, 100)");
    db.settle();
    broker.process.signal_all(Signal::SIGSTOP);
    db.sql("insert into t select generate_series(101, 2000)");
    db.read_up();
    db.sql("insert into t select generate_series(2001, 3000)");
    db.until("sent_lsn >= pg_current_wal_lsn() from pg_stat_replication");
    drop(daemon);
    broker.restart();
    // RabbitMQ 3 can forget a binding that was made just before a kill.
    queue.bind("#");
    let _daemon = db.daemon();
    db.settle();
    assert_in_order(&queue.numbered_ids(), 3000);
}

#[test]
fn numbers_follow_commit_order_and_survive_a_kill_inside_a_copy() {
    const ROWS: usize = 60_000;
    let (db, queue) = activated();
    let (mut early, mut late) = (db.session(), db.session());
    late.sql("begin");
    let mut copy = late.0.copy_in("copy t (id) from stdin").unwrap();
    (3..=ROWS).for_each(|id| writeln!(copy, "{id}").unwrap());
    copy.finish().unwrap();
    early.sql("insert into t values (1), (2)");
    late.sql("commit");

    for depth in [ROWS / 10, ROWS / 2] {
        let _killed_when_dropped = db.daemon();
        eventually("part of the copy has arrived", || queue.depth() > depth);
    }
    let _daemon = db.daemon();
    db.settle();
    assert_in_order(&queue.numbered_ids(), ROWS);
}

#[test]
fn a_clean_stop_inside_a_huge_transaction_repeats_nothing() {
    let _turn = heavy();
    let rows = scaled(1_000_000);
    let (db, queue) = activated();
    db.sql(&format!("insert into t select generate_series(1, {rows})"));
    for depth in [1, rows / 4] {
        let daemon = db.daemon();
        eventually("part of the transaction has arrived", || queue.depth() >= depth);
        daemon.stop();
        assert!(queue.depth() < rows, "the stop came too late to test anything");
    }
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(assert_in_order(&queue.numbered_ids(), rows), 0);
}

#[test]
fn one_huge_transaction_takes_flat_memory() {
    let _turn = heavy();
    let rows = scaled(5_000_000);
    let (db, queue) = activated();
    let daemon = db.daemon();
    db.sql(&format!("insert into t select generate_series(1, {rows})"));
    db.settle();
    assert_eq!(queue.depth(), rows);
    queue.delete();
    assert!(daemon.peak_megabytes() < 64.0, "{} MB", daemon.peak_megabytes());
}

#[test]
fn back_pressure_past_wal_sender_timeout_keeps_the_connection() {
    let (db, queue) = activated_on(Postgres::start("wal_sender_timeout = 3s"));
    db.sql("select rowcast.pause_endpoint('mq'), rowcast.set_setting('storage_budget', '1 MB')");
    let daemon = db.leader();
    let walsender = db.sql("select pid from pg_stat_replication");
    db.sql("insert into t select g, (select string_agg(md5(g || '.' || n), '') from generate_series(1, 60) n) from generate_series(1, 20000) g");
    db.until("exists (select from rowcast._findings where code = 'storage_full')");
    let since = db.sql("select now()");
    db.until(&format!("now() > '{since}'::timestamptz + '7 s'"));
    assert_eq!(
        db.sql("select sent_lsn < pg_current_wal_lsn() from pg_stat_replication"),
        "t",
        "there was no back-pressure"
    );
    db.sql("select rowcast.resume_endpoint('mq'), rowcast.set_setting('storage_budget', null::text)");
    db.settle();
    assert_eq!(db.sql("select pid from pg_stat_replication"), walsender, "{}", daemon.log());
    assert_eq!(assert_in_order(&queue.numbered_ids(), 20_000), 0);
}

#[test]
fn cut_connections_to_either_server_lose_nothing() {
    let (db, queue) = activated();
    let (to_database, to_broker) = (Proxy::to(db.server.port), Proxy::to(Broker::shared().port));
    db.point("mq", &broker::url(to_broker.port), &queue);
    let _daemon = db.through(to_database.port).daemon();
    for round in 0..6 {
        db.sql(&format!("insert into t select generate_series({round} * 5000 + 1, {round} * 5000 + 5000)"));
        eventually("some have arrived", || queue.depth() > round * 5000);
        if round % 2 == 0 { &to_database } else { &to_broker }.cut();
    }
    db.settle();
    assert_in_order(&queue.numbered_ids(), 30_000);
}
