//! Promises 3 and 5: lanes wait in the backlog, in order, and hold up nothing else.

use std::time::{Duration, Instant};

use lapin::types::AMQPValue;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::checker::assert_in_order;
use crate::support::queue::unique_name;
use crate::support::*;

fn write(db: &Database, rows: usize, per_transaction: usize) {
    db.sql(&format!(
        "do $$ begin for n in 1..{rows} by {per_transaction} loop
             insert into t select g, repeat(md5(g::text), 8) from generate_series(n, n + {per_transaction} - 1) g; commit;
         end loop; end $$"
    ));
}

/// The broker of `mq` is down while the rows are written; the endpoint `other` is on another broker.
fn outlast_an_outage(per_transaction: Option<usize>, kills: bool) {
    let rows = scaled(1_000_000);
    let (db, other) = activated();
    db.sql("select rowcast.remove_endpoint('mq', discard => true)");
    db.point("other", &other.url, &other);
    let mut broker = Broker::start("");
    let queue = broker.queue();
    db.point("mq", &queue.url, &queue);
    db.sql("select rowcast.activate('t', 'mq'), rowcast.activate('t', 'other')");
    let mut daemon = db.leader();
    // Not a kill, after which RabbitMQ 3 may have forgotten the binding that was just made.
    broker.process.signal(Signal::SIGTERM);
    broker.process.wait();
    let mut kill_when = |condition: &str| {
        if kills {
            db.until(condition);
            assert!(daemon.peak_megabytes() < 64.0, "{} MB", daemon.peak_megabytes());
            daemon.kill();
            daemon = db.daemon();
        }
    };
    let waiting = "(select waiting from rowcast.lanes where endpoint = 'mq')";
    std::thread::scope(|scope| {
        scope.spawn(|| write(&db, rows, per_transaction.unwrap_or(rows)));
        kill_when(&format!("{waiting} > {rows} / 5"));
        kill_when(&format!("{waiting} > {rows} / 2"));
    });
    let end = db.sql("select rowcast._mark()");
    db.until(&format!("confirmed_flush_lsn > '{end}' from pg_replication_slots"));
    db.until("waiting = 0 from rowcast.lanes where endpoint = 'other'");
    assert_eq!(db.sql("select state, waiting from rowcast.lanes where endpoint = 'mq'"), format!("failing|{rows}"));
    assert_contains(&db.rowcast_fails(&["status"]), &["endpoint mq is failing: cannot connect"]);
    assert_in_order(&other.numbered_ids(), rows);

    broker.restart();
    kill_when(&format!("{waiting} < {rows} * 0.8"));
    kill_when(&format!("{waiting} < {rows} * 0.4"));
    db.settle();
    assert!(daemon.peak_megabytes() < 64.0, "{} MB", daemon.peak_megabytes());
    println!("peak memory: {} MB", daemon.peak_megabytes());
    let repeats = assert_in_order(&queue.numbered_ids(), rows);
    assert!(kills || repeats == 0);
    db.until("storage_bytes = 0 and pg_total_relation_size('rowcast._backlog') < 300000 from rowcast.status");
}

#[test]
fn an_outage_delays_no_other_endpoint_and_all_arrive_in_order() {
    let _turn = heavy();
    outlast_an_outage(Some(1000), false);
}

#[test]
fn an_outage_with_kills_while_spilling_and_draining() {
    let _turn = heavy();
    outlast_an_outage(Some(1000), true);
}

#[test]
fn an_outage_with_kills_inside_one_huge_transaction() {
    let _turn = heavy();
    outlast_an_outage(None, true);
}

#[test]
fn an_endpoint_that_falls_silent_delays_no_other() {
    let (db, queue) = activated();
    let (other, proxy) = (db.add_endpoint("other"), Proxy::to(Broker::shared().port));
    db.point("mq", &broker::url(proxy.port), &queue);
    db.sql("select rowcast.activate('t', 'other'); insert into t values (0)");
    let _daemon = db.daemon();
    db.settle();
    proxy.freeze();
    write(&db, 20_000, 1000);
    db.read_up();
    assert_eq!(
        db.sql("select state, waiting from rowcast.lanes where endpoint = 'mq'"),
        "delayed|20000",
        "it waited for the fault"
    );
    eventually("the other endpoint has everything", || other.depth() == 20_001);

    // The confirms never come, and the connection is given up within a minute.
    let frozen = Instant::now();
    db.until("waiting < 20000 from rowcast.status");
    assert!(frozen.elapsed() < Duration::from_secs(60));
    db.settle();
    assert_in_order(&queue.numbered_ids()[1..], 20_000);
}

#[test]
fn a_full_budget_stops_reading_drops_nothing_and_recovers_by_itself() {
    const ROWS: usize = 100_000;
    let _turn = heavy();
    let (db, queue) = activated();
    let proxy = Proxy::to(Broker::shared().port);
    proxy.close();
    db.point("mq", &broker::url(proxy.port), &queue);
    db.rowcast(&["setting", "set", "storage_budget", "1MB"]);
    let _daemon = db.daemon();
    db.sql("insert into t select g, repeat(md5(g::text), 8) from generate_series(1, 13000) g");
    db.until("exists (select from rowcast._findings where code = 'storage_half')");
    db.sql(&format!("insert into t select g, repeat(md5(g::text), 8) from generate_series(13001, {ROWS}) g"));
    db.until("storage_bytes >= storage_budget_bytes and checkpoint_at < now() - interval '3 s' from rowcast.status");
    assert_contains(&db.rowcast_fails(&["status"]), &["reading has stopped", "storage_budget"]);
    assert_eq!(db.sql(&format!("select waiting < {ROWS} / 2, storage_bytes < 3e6 from rowcast.status")), "t|t");
    proxy.open();
    db.settle();
    assert_eq!(assert_in_order(&queue.numbered_ids(), ROWS), 0);
    db.until("healthy from rowcast.status");
}

#[test]
fn waiting_events_can_be_listed_read_and_discarded() {
    let (db, queue) = activated();
    db.sql("create table u (id int primary key, doc json); select rowcast.activate('u', 'mq'), rowcast.set_limit(1, '1 day', 't')");
    let _daemon = db.daemon();
    db.sql("insert into t select generate_series(1, 4)");
    db.until("waiting = 3 from rowcast.status");
    db.rowcast(&["endpoint", "pause", "mq"]);
    db.sql(r#"insert into u values (5, '"\u0000"')"#);
    db.until("waiting = 4 from rowcast.status");
    assert_eq!(db.sql("select distinct state, reason from rowcast.lanes"), "paused|the endpoint is paused");
    assert_eq!(
        db.sql("select event, payload -> 'key' from rowcast.backlog where entity = 'public.t' limit 1"),
        r#"public.t.created|{"id":2}"#
    );
    assert_eq!(db.listing(&["backlog", "list", "--limit", "3"]).as_array().unwrap().len(), 3);
    let downloaded = db.rowcast(&["backlog", "download", "--entity", "public.u"]);

    assert_eq!(db.rowcast(&["backlog", "discard", "mq", "--entity", "t"]), "Events discarded: 3\n");
    db.sql("select rowcast.remove_limit(entity => 't'), rowcast.resume_endpoint('mq')");
    db.settle();
    db.sql("insert into t values (6)");
    db.settle();
    let bodies = queue.bodies();
    let ids: Vec<_> =
        bodies.iter().map(|body| serde_json::from_str::<Value>(body).unwrap()["key"]["id"].clone()).collect();
    assert_eq!(ids, [1, 5, 6]);
    assert_eq!(bodies[1], downloaded.trim_end());
}

#[test]
fn a_pause_holds_everything_committed_after_it() {
    let (db, queue) = activated();
    let _daemon = db.leader();
    for id in 1..=10 {
        db.sql(&format!("select rowcast.pause_endpoint('mq'); insert into t values ({id})"));
        db.until("waiting = 1 from rowcast.status");
        db.sql("select rowcast.resume_endpoint('mq')");
        db.settle();
    }
    assert_eq!(assert_in_order(&queue.numbered_ids(), 10), 0);
}

#[test]
fn give_up_after_moves_waiting_events_to_the_error_log() {
    let (db, queue) = activated();
    db.sql("select rowcast.set_limit(2, '1 day'), rowcast.set_setting('give_up_after', '1 second', 'mq'); insert into t select generate_series(1, 5)");
    let _daemon = db.daemon();
    db.until("(waiting, errors) = (0, 3) from rowcast.status");
    assert_eq!(
        db.sql("select distinct state, cause from rowcast.errors"),
        "failed|gave up after 1 second in the backlog"
    );
    db.sql("select rowcast.remove_limit('1 day'); select rowcast.resend(id) from rowcast.errors");
    db.settle();
    assert_eq!(assert_in_order(&queue.numbered_ids(), 5), 0);
}

#[test]
fn a_removed_endpoints_events_can_move_to_another() {
    let (db, old) = activated();
    let new = db.add_endpoint("new");
    db.sql("select rowcast.pause_endpoint('mq'); insert into t values (1)");
    let daemon = db.daemon();
    db.until("waiting = 1 from rowcast.status");
    daemon.stop();
    db.sql("insert into t values (2)");
    db.rowcast(&["endpoint", "remove", "mq", "--move-to", "new"]);
    db.sql("insert into t values (3)");
    let _daemon = db.daemon();
    db.settle();
    let mut ids = new.ids();
    ids.sort_unstable();
    assert_eq!((old.depth(), ids), (0, vec![1, 2, 3]));
}

#[test]
fn a_full_queue_makes_the_lane_wait() {
    let (db, _) = activated();
    let bounded =
        [("x-max-length", AMQPValue::LongInt(100)), ("x-overflow", AMQPValue::LongString("reject-publish".into()))];
    let queue = Queue::declare(&Broker::shared().url(), &bounded, Some("#"));
    db.point("mq", &queue.url, &queue);
    db.sql("select rowcast.set_setting('max_in_flight', 1); insert into t select generate_series(1, 350)");
    let _daemon = db.daemon();
    db.until("state = 'failing' and reason like '%queue is full%' and waiting = 250 from rowcast.lanes");
    let mut ids = Vec::new();
    queue.consume(|message| {
        ids.push(serde_json::from_slice::<Value>(&message.data).unwrap()["key"]["id"].as_i64().unwrap());
        ids.len() < 350
    });
    assert_eq!(ids, (1..=350).collect::<Vec<_>>());
    db.until("healthy and errors = 0 from rowcast.status");
}

#[test]
fn a_deleted_exchange_or_a_revoked_permission_makes_the_lane_wait() {
    let (db, queue) = activated();
    let (broker, user) = (Broker::shared(), unique_name());
    broker.control(&["add_user", &user, "guest"]);
    let allow = |write| broker.control(&["set_permissions", &user, ".*", write, ".*"]);
    allow(".*");
    let url = queue.url.replace("guest:", &format!("{user}:"));
    db.rowcast(&["endpoint", "add", "mq", &url, "--exchange", &queue.name, "--queue", &queue.name]);
    let _daemon = db.daemon();
    db.sql("insert into t values (1)");
    db.settle();
    queue.on_channel(async |channel| channel.exchange_delete(queue.id(), Default::default()).await);
    db.sql("insert into t values (2)");
    db.settle();

    allow("^$");
    // The broker remembers a channel's permissions until it has been idle for a while.
    db.rowcast(&["endpoint", "add", "mq", &url, "--exchange", &queue.name]);
    db.sql("insert into t values (3)");
    db.until("state = 'failing' and reason like '%ACCESS_REFUSED%' and waiting = 1 from rowcast.lanes");
    allow(".*");
    db.settle();
    assert_in_order(&queue.numbered_ids(), 3);
}

#[test]
fn a_broker_alarm_shows_as_blocked_and_does_not_hold_up_a_stop() {
    let (db, _) = activated();
    let broker = Broker::start("");
    let queue = broker.queue();
    db.point("mq", &queue.url, &queue);
    let mut rows = 0;
    for (setting, alarm, normal, reason) in [
        ("set_vm_memory_high_watermark", "0.00001", "0.4", "memory"),
        ("set_disk_free_limit", "100000GB", "1MB", "disk"),
    ] {
        let mut daemon = db.leader();
        broker.control(&[setting, alarm]);
        eventually("the lane is blocked", || {
            rows += 1;
            db.sql(&format!("insert into t values ({rows}); select reason from rowcast.lanes"))
                == format!("blocked by the broker: low on {reason}")
        });
        assert_contains(&db.rowcast_fails(&["status"]), &["blocked by the broker"]);
        if reason == "memory" {
            let asked = Instant::now();
            daemon.signal(Signal::SIGTERM);
            assert!(daemon.wait().success() && asked.elapsed() < Duration::from_secs(15));
            daemon = db.leader();
        }
        broker.control(&[setting, normal]);
        db.settle();
        daemon.stop();
    }
    assert_in_order(&queue.numbered_ids(), rows);
}

#[test]
fn a_large_save_that_fails_says_why_and_loses_nothing() {
    let (db, queue) = activated();
    db.sql(
        "select rowcast.pause_endpoint('mq'); alter table rowcast._backlog add constraint full_disk check (false);
         insert into t select n, repeat('x', 1500000) from generate_series(1, 2) n",
    );
    let _daemon = db.daemon();
    db.until("problems::text like '%full_disk%' from rowcast.status");
    db.sql("alter table rowcast._backlog drop constraint full_disk; select rowcast.resume_endpoint('mq')");
    db.settle();
    assert_eq!(queue.ids(), [1, 2]);
}
