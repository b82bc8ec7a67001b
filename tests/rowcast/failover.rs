//! Promise 8, and losing a server: a second daemon, a promoted standby, a RabbitMQ cluster.

use std::time::{Duration, Instant};

use lapin::types::AMQPValue;
use nix::sys::signal::Signal;

use crate::gaps::assert_halts_until;
use crate::support::checker::{Tables, assert_in_order};
use crate::support::*;

#[test]
fn a_standby_daemon_takes_over_from_a_dead_leader_and_from_a_frozen_one() {
    let (db, queue) = activated();
    let mut leader = db.leader();
    for (id, signal, seconds) in [(1, Signal::SIGKILL, 5), (2, Signal::SIGSTOP, 60)] {
        let standby = db.daemon();
        standby.wait_for_log("standing by");
        leader.signal(signal);
        let lost = Instant::now();
        db.sql(&format!("insert into t values ({id})"));
        standby.wait_for_log("leading");
        println!("took over {:?} after {signal}", lost.elapsed());
        assert!(lost.elapsed() < Duration::from_secs(seconds), "{:?} after {signal}", lost.elapsed());
        db.settle();
        if signal == Signal::SIGSTOP {
            leader.signal(Signal::SIGCONT);
            leader.wait_for_log("standing by");
        }
        leader = standby;
    }
    db.sql("insert into t values (3)");
    db.settle();
    assert_in_order(&queue.numbered_ids(), 3);
}

#[test]
fn a_half_open_connection_to_postgres_is_noticed_within_a_minute() {
    let (db, queue) = activated();
    let proxy = Proxy::to(db.server.port);
    let daemon = db.through(proxy.port).leader();
    proxy.freeze();
    let frozen = Instant::now();
    db.sql("insert into t values (1)");
    daemon.wait_for_log("no answer");
    assert!(frozen.elapsed() < Duration::from_secs(60));
    db.settle();
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn idle_time_is_not_a_fault() {
    let (db, queue) = activated_on(Postgres::start("wal_sender_timeout = 0"));
    let daemon = db.leader();
    // The short run still outlasts every deadline that the daemon has.
    std::thread::sleep(Duration::from_secs(if full() { 600 } else { 50 }));
    db.sql("insert into t values (1)");
    db.settle();
    assert_eq!((queue.ids(), daemon.log().lines().count()), (vec![1], 1), "{}", daemon.log());
}

fn standby_of(primary: &Database, settings: &str) -> Database {
    let follow = format!(
        "primary_conninfo = '{}'\nprimary_slot_name = standby\nhot_standby_feedback = on\n{settings}",
        primary.url
    );
    Database::on(primary.server.copy(&["-R", "-C", "-S", "standby"], &follow))
}

#[test]
fn promoting_a_standby_without_the_slot_is_a_gap() {
    let (primary, queue) = activated();
    let standby = standby_of(&primary, "");
    assert_contains(
        &primary.rowcast_fails(&["doctor"]),
        &[if primary.version() < 17 { "a failover leaves a gap" } else { "synchronized_standby_slots is empty" }],
    );
    assert_contains(&standby.rowcast_fails(&["init"]), &["read-only standby", "needs the primary"]);
    primary.server.stop();
    standby.sql("select pg_promote()");
    assert_eq!(assert_halts_until(&standby, &queue, "promoted standby", &["--same-system"]).len(), 1);
}

#[test]
fn promoting_a_standby_with_a_synced_slot_loses_nothing() {
    let (primary, queue) = installed();
    if primary.version() < 17 {
        assert_eq!(primary.sql("select failover from rowcast._slot"), "f");
        return;
    }
    primary.activate_pgbench(&["mq"]);
    let before = Tables::of(&primary);
    let standby = standby_of(&primary, "");
    standby.sql(&format!("alter system set primary_conninfo = '{}'", primary.url));
    standby.sql("alter system set sync_replication_slots = on");
    primary.sql("alter system set synchronized_standby_slots = standby");
    for db in [&primary, &standby] {
        db.sql("select pg_reload_conf()");
    }

    let url =
        format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres", standby.server.port, primary.server.port);
    let _daemon = Database { url, ..primary.clone() }.leader();
    let _load = primary.pgbench(&["-c", "2", "-R", "200", "-T", "3600"]);
    eventually("the slot is synchronized", || {
        primary.sql("select pg_log_standby_snapshot()");
        standby.sql("select synced and not temporary from pg_replication_slots") == "t"
    });
    // Some events are in the backlog, and the standby misses the primary's last commits.
    primary.sql("select rowcast.pause_endpoint('mq')");
    standby.until("waiting > 500 from rowcast.status");
    standby.server.with_process(|server| server.signal_all(Signal::SIGSTOP));
    let stopped_at = primary.number("select count(*) from pgbench_history");
    primary.until(&format!("count(*) > {stopped_at} + 200 from pgbench_history"));
    primary.server.with_process(|server| server.kill());
    standby.server.with_process(|server| server.kill());
    standby.server.resume();

    standby.sql("select pg_promote()");
    standby.sql("select rowcast.resume_endpoint('mq'); update pgbench_branches set bbalance = bbalance + 1");
    standby.settle();
    standby.rowcast(&["status"]);
    before.assert_replays(&queue.bodies(), &standby);
}

#[test]
fn a_cluster_that_loses_the_queues_leader_and_our_node_loses_nothing() {
    const ROWS: usize = 30_000;
    let _turn = heavy();
    let mut nodes = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| Broker::start(""))).map(|node| node.join().unwrap())
    });
    for node in &nodes[1..] {
        for arguments in [&["stop_app"][..], &["join_cluster", &nodes[0].node], &["start_app"]] {
            node.control(arguments);
        }
    }
    let declared =
        Queue::declare(&nodes[0].url(), &[("x-queue-type", AMQPValue::LongString("quorum".into()))], Some("#"));
    let queue = Queue { url: nodes[2].url(), ..declared };
    let (db, _) = activated();
    let addresses = nodes.each_ref().map(|node| format!("127.0.0.1:{}", node.port)).join(",");
    db.point("mq", &format!("amqp://guest:guest@{addresses}"), &queue);
    db.sql(&format!("insert into t select generate_series(1, {ROWS})"));

    let daemon = db.daemon();
    eventually("some have arrived", || queue.depth() > 0);
    nodes[0].process.kill();
    db.settle();
    assert_contains(&daemon.log(), &["endpoint mq is failing", "works again"]);
    let mut arrivals = queue.numbered_ids();
    arrivals.sort_unstable();
    assert_in_order(&arrivals, ROWS);
}
