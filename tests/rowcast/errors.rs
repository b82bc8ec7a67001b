//! The error log.

use serde_json::{Value, json};

use crate::support::checker::assert_in_order;
use crate::support::*;

/// `t` goes to a queue that takes only rows whose `v` is `yes`.
fn with_picky_queue() -> (Database, Queue) {
    let (db, _) = activated();
    let queue = Queue::declare(&Broker::shared().url(), &[], Some("yes"));
    db.rowcast(&["endpoint", "add", "mq", &queue.url, "--exchange", &queue.name, "--routing-key", "{data.v}"]);
    db.sql("select rowcast.set_setting('retry_wait', 10), rowcast.set_setting('retry_count', 3)");
    (db, queue)
}

#[test]
fn exactly_the_unroutable_events_are_logged() {
    let (db, queue) = with_picky_queue();
    db.sql("select setseed(0.5), rowcast.set_setting('retry_count', 1);
            insert into t select g, case when random() < 0.02 or g between 9000 and 12000 then 'no' else 'yes' end from generate_series(1, 40000) g");
    let _daemon = db.daemon();
    assert_contains(&db.rowcast_fails(&["wait"]), &["events in the error log"]);
    let expected = |word| db.sql(&format!("select id from t where v = '{word}' order by id"));
    assert_eq!(db.sql("select (payload #>> '{key,id}')::int from rowcast.errors order by 1"), expected("no"));
    assert_eq!(queue.ids().iter().map(i64::to_string).collect::<Vec<_>>().join("\n"), expected("yes"));
    assert_eq!(db.sql("select distinct state, attempts from rowcast.errors"), "failed|2");
}

#[test]
fn an_event_is_retried_beside_its_lane_then_logged_and_can_be_resent() {
    let (db, queue) = with_picky_queue();
    let _daemon = db.daemon();
    db.sql("insert into t values (1, 'late'), (2, 'never'), (3, 'elsewhere'), (4, 'yes')");
    db.until("count(*) = 3 from rowcast.errors where state = 'failed'");
    assert_eq!(queue.ids(), [4]);
    assert_contains(&db.rowcast(&["status"]), &["healthy", "3 in the error log"]);

    let listed = db.listing(&["errors", "list", "--cause", "FOR LATE"]);
    let (entry, id) = (&listed[0], listed[0]["id"].to_string());
    assert_eq!(json!([entry["endpoint"], entry["event"], entry["attempts"]]), json!(["mq", "public.t.created", 4]));
    assert!(entry["first_attempt_at"].as_str() < entry["last_attempt_at"].as_str());
    assert_contains(&db.rowcast(&["errors", "show", &id]), &["unroutable: no queue is bound", r#""v":"late""#]);
    let downloaded = db.rowcast(&["errors", "download", &id]);

    queue.bind("late");
    assert_contains(&db.rowcast_fails(&["errors", "resend"]), &["required"]);
    assert_eq!(db.rowcast(&["errors", "resend", "--all"]), "Events queued to be resent: 3\n");
    db.until("array_agg(attempts) = '{8,8}' from rowcast.errors");
    assert_eq!(queue.bodies(), [downloaded.trim_end()]);

    let other = db.add_endpoint("other");
    db.rowcast(&["errors", "resend", "--cause", "elsewhere", "--to", "other"]);
    assert_eq!(db.rowcast(&["errors", "discard", "--endpoint", "mq"]), "Events discarded: 1\n");
    db.settle();
    assert_eq!(other.ids(), [3]);
    assert_eq!(db.sql("select errors, storage_bytes from rowcast.status"), "0|0");
}

#[test]
fn a_retry_that_succeeds_leaves_no_entry_and_drop_logs_nothing() {
    let (db, queue) = with_picky_queue();
    db.sql("select rowcast.set_setting('retry_count', 100), rowcast.set_setting('retry_wait', '1 s'); insert into t values (1, 'soon')");
    let _daemon = db.daemon();
    db.until("exists (select from rowcast.errors where state = 'retrying')");
    queue.bind("soon");
    db.settle();
    db.rowcast(&["setting", "set", "on_unroutable", "drop", "--endpoint", "mq"]);
    db.sql("insert into t values (2, 'no'), (3, 'yes')");
    db.settle();
    assert_eq!(queue.ids(), [1, 3]);
}

#[test]
fn a_resend_obeys_limits_and_a_discard_stops_it_at_once() {
    let (db, queue) = with_picky_queue();
    db.sql("select rowcast.set_setting('retry_count', 0); insert into t select generate_series(1, 10), 'no'");
    let _daemon = db.daemon();
    db.until("errors = 10 from rowcast.status");
    queue.bind("no");
    db.sql("select rowcast.set_limit(4, '1 day', 't'); select rowcast.resend(id) from rowcast.errors");
    db.until("errors = 6 from rowcast.status");
    db.sql("select rowcast.discard(id) from rowcast.errors where payload #>> '{key,id}' <> '5'; select rowcast.remove_limit(entity => 't')");
    db.settle();
    assert_eq!(assert_in_order(&queue.numbered_ids(), 5), 0);
}

#[test]
fn errors_outlive_a_deactivation_and_their_endpoint_but_not_their_activation() {
    let (db, _) = with_picky_queue();
    let _daemon = db.daemon();
    db.sql("insert into t values (1, 'no'); delete from t");
    db.until("count(*) = 2 from rowcast.errors where state = 'failed'");
    db.rowcast(&["deactivate", "t", "mq"]);
    assert_eq!(db.sql("select count(*) from rowcast.errors"), "2");
    db.rowcast(&["deactivate", "t", "mq", "--remove", "--events", "deleted"]);
    db.catch_up();
    db.rowcast(&["endpoint", "remove", "mq"]);
    assert_contains(&db.rowcast_fails(&["errors", "resend", "--all"]), &["no endpoint 'mq'"]);

    let replacement = db.add_endpoint("mq");
    db.rowcast(&["errors", "resend", "--all"]);
    let names: Vec<Value> = db.events(&replacement).iter().map(|event| event["event"].clone()).collect();
    assert_eq!(names, ["public.t.created"]);
}

#[test]
fn an_oversized_event_is_logged_and_the_rest_arrive() {
    let (db, queue) = activated();
    let size = broker::SIZE_LIMIT;
    db.sql(&format!(
        "select rowcast.set_setting('retry_wait', 10), rowcast.set_setting('retry_count', 3);
         insert into t select g, case when g in (500, 900) then repeat('x', {size}) end from generate_series(1, 1000) g"
    ));
    let _daemon = db.daemon();
    assert_contains(&db.rowcast_fails(&["wait"]), &["events in the error log: 2"]);
    assert_eq!(
        db.sql(&format!(
            "select payload #>> '{{key,id}}' from rowcast.errors where cause like 'too large%{size}' order by id"
        )),
        "500\n900"
    );
    let mut ids = queue.ids();
    ids.sort_unstable();
    ids.dedup();
    assert_eq!(ids, (1..=1000).filter(|id| ![500, 900].contains(id)).collect::<Vec<_>>());
}
