//! One event, or one queue, holds up only what must wait for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use lapin::types::AMQPValue;
use serde_json::json;

use crate::endpoints::posting_to;
use crate::support::mirror::outline;
use crate::support::*;

const POISON: &str = r#""v":"poison"}"#;

/// Answers `status` to the poisoned row's insert for as long as the flag is set.
fn poisoned(status: u16) -> (WebServer, Arc<AtomicBool>) {
    let is_poisoned = Arc::new(AtomicBool::new(true));
    let flag = is_poisoned.clone();
    let fails = move |body: &str| body.contains(".created") && body.contains(POISON) && flag.load(Ordering::Relaxed);
    (WebServer::start(move |post| if fails(&post.body) { status } else { 204 }.into()), is_poisoned)
}

fn of_row(server: &WebServer, id: i64) -> Vec<serde_json::Value> {
    server.bodies().into_iter().filter(|event| event["key"]["id"] == id).collect()
}

#[test]
fn an_event_that_alone_gets_a_500_is_retried_beside_the_rest_and_then_fails() {
    let (server, _flag) = poisoned(500);
    let db = posting_to(&server, json!({"retry_wait": 10, "retry_count": 2}));
    db.sql(
        "insert into t values (0, 'poison'); update t set v = 'cured'; insert into t select generate_series(1, 200)",
    );
    let _daemon = db.daemon();
    db.until("(state, attempts) = ('failed', 3) and cause like 'HTTP 500%' from rowcast.errors");
    db.until("healthy and waiting = 0 from rowcast.status");
    eventually("the others arrive", || server.posts().len() == 201);
    assert_eq!(outline(&of_row(&server, 0)), "updated 0");
}

#[test]
fn a_keys_later_events_wait_for_its_retries_across_a_kill_and_then_follow_in_order() {
    for status in [400, 500] {
        let (server, is_poisoned) = poisoned(status);
        let db = posting_to(&server, json!({"retry_wait": "1 hour"}));
        db.sql("insert into t values (0, 'poison'); update t set v = '1'; insert into t values (1); update t set v = '2' where id = 0");
        let daemon = db.daemon();
        db.until("errors = 1 and waiting = 2 from rowcast.status");
        db.read_up();
        drop(daemon);
        let _daemon = db.daemon();
        db.sql(
            "update t set id = 9, v = '3' where id = 0; update t set v = '4' where id = 9; insert into t values (2)",
        );
        db.until("errors = 1 and waiting = 4 from rowcast.status");
        eventually("the other rows arrive", || outline(&server.bodies()) == "created 1, created 2");

        is_poisoned.store(false, Ordering::Relaxed);
        db.sql("select rowcast.resend(id) from rowcast.errors; update t set v = '5' where id = 9");
        db.settle();
        let values: Vec<_> = server.bodies()[2..].iter().map(|event| event["data"]["v"].clone()).collect();
        assert_eq!(values, ["poison", "1", "2", "3", "4", "5"]);
    }
}

#[test]
fn an_event_that_fails_alone_is_told_from_the_endpoint_by_the_next() {
    let (server, _flag) = poisoned(502);
    let db = posting_to(&server, json!({"retry_wait": "1 hour"}));
    let _daemon = db.daemon();
    db.sql("insert into t values (0, 'poison')");
    db.until("state = 'failing' and waiting = 1 from rowcast.lanes");
    db.sql("insert into t values (1)");
    db.until("healthy and errors = 1 and waiting = 0 from rowcast.status");
    assert_eq!(outline(&server.bodies()), "created 1");
}

#[test]
fn an_outage_blames_no_event() {
    let is_down = Arc::new(AtomicBool::new(true));
    let flag = is_down.clone();
    let server = WebServer::start(move |_| if flag.load(Ordering::Relaxed) { 500 } else { 204 }.into());
    let db = posting_to(&server, json!({"retry_count": 0}));
    db.sql("insert into t select generate_series(1, 200)");
    let _daemon = db.daemon();
    db.until("state = 'failing' and waiting = 200 from rowcast.lanes");
    is_down.store(false, Ordering::Relaxed);
    db.settle();
    assert_eq!((server.posts().len(), db.number("select count(*) from rowcast.errors")), (200, 0));
}

#[test]
fn a_function_that_hangs_on_one_event_fails_only_that_one() {
    let (db, _queue) = activated();
    db.sql(
        "create table handled (n serial, what text); create function keep(event jsonb) returns text language sql as $$
             select pg_sleep(3600) where event #>> '{data,v}' = 'poison';
             insert into handled (what) values (event #>> '{data,v}'); select 'success' $$;
         select rowcast.subscribe('public.t.' || word, 'keep') from unnest('{created,updated}'::text[]) word;
         select rowcast.set_setting('timeout', '2 s', 'sql.postgres'), rowcast.set_setting('retry_count', 1);
         insert into t values (1, 'first'), (2, 'poison'); update t set v = 'behind' where id = 2; insert into t values (3, 'other')",
    );
    let _daemon = db.daemon();
    db.until("(state, attempts) = ('failed', 2) and cause like '%timeout%' from rowcast.errors");
    db.until("string_agg(what, ' ' order by n) = 'first other behind' from handled");
}

#[test]
fn a_full_queue_holds_only_its_own_entity() {
    let (db, _) = activated();
    let bounded =
        [("x-max-length", AMQPValue::LongInt(10)), ("x-overflow", AMQPValue::LongString("reject-publish".into()))];
    let full = Queue::declare(&Broker::shared().url(), &bounded, Some("public.t.#"));
    let free = Queue::declare(&full.url, &[], None);
    free.on_channel(async |channel| {
        channel.queue_bind(free.id(), full.id(), "public.u.#".into(), Default::default(), Default::default()).await
    });
    db.point("mq", &full.url, &full);
    db.sql(
        "create table u (id int primary key); select rowcast.activate('u', 'mq');
         do $$ begin for n in 1..500 loop insert into t values (n); insert into u values (n); end loop; end $$",
    );
    let _daemon = db.daemon();
    db.until("waiting = 490 and reason like '%queue is full%' from rowcast.lanes where entity = 'public.t'");
    db.sql("insert into u values (501)");
    eventually("the free queue has its events", || free.depth() >= 501);

    let mut ids = std::collections::BTreeSet::new();
    full.consume(|message| {
        ids.insert(serde_json::from_slice::<serde_json::Value>(&message.data).unwrap()["key"]["id"].as_i64());
        ids.len() < 500
    });
    db.until("healthy and errors = 0 from rowcast.status");
    assert_eq!(free.ids(), (1..=501).collect::<Vec<_>>());
}

#[test]
fn a_character_that_unicode_lacks_spoils_only_its_value() {
    let db = Database::on(Postgres::start("")).sibling("euc", "encoding 'EUC_JP' locale 'C' template template0");
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");
    db.sql(
        r"create table t (id int primary key, v text); select rowcast.activate('t', 'mq');
          insert into t values (1, convert_from('\x61a9a162', 'EUC_JP')), (2, convert_from('\xc6fc8eb18fb0a1', 'EUC_JP'));
          select rowcast.backfill('t', 'mq')",
    );
    let _daemon = db.daemon();
    db.until("state = 'done' from rowcast.backfills");
    let shown: Vec<_> =
        db.events(&queue)[..4].iter().map(|event| json!([event["data"]["v"], event["malformed"]])).collect();
    let rows = [json!(["a?b", ["v"]]), json!(["日ｱ丂", null])];
    assert_eq!(shown, [rows.clone(), rows].concat());
}

#[test]
fn a_change_that_postgresql_cannot_send_is_a_gap_that_can_be_accepted() {
    let (db, queue) = activated();
    db.sql("alter table t add large bytea");
    // As text it is twice as large. lz4, where the server has it, stores it sooner.
    db.sql("select set_config(name, 'lz4', false) from pg_settings where name = 'default_toast_compression' and 'lz4' = any (enumvals);
            insert into t values (1, null, repeat(repeat('x', 1000), 540000)::bytea)");
    let _daemon = db.daemon();
    db.until("exists (select from rowcast.gaps where message like '%larger than the 1 GB%')");
    db.rowcast(&["recover", "--accept-gap"]);
    db.sql("insert into t values (2)");
    assert_eq!(db.events(&queue).last().unwrap()["key"]["id"], 2);
}

#[test]
fn an_event_without_a_key_that_alone_gets_a_500_is_logged_too() {
    let (server, _flag) = poisoned(500);
    let db = posting_to(&server, json!({"retry_count": 0}));
    db.sql("alter table t drop constraint t_pkey; insert into t values (0, 'poison'); insert into t select generate_series(1, 100)");
    let _daemon = db.daemon();
    db.until("healthy and errors = 1 and waiting = 0 from rowcast.status");
    eventually("the others arrive", || server.posts().len() == 100);
}

#[test]
fn neither_a_refused_bundles_later_event_nor_a_truncate_overtakes_a_retry() {
    let is_poisoned = Arc::new(AtomicBool::new(true));
    let flag = is_poisoned.clone();
    let fails = move |body: &str| body.contains("poison") && flag.load(Ordering::Relaxed);
    let server = WebServer::start(move |post| if fails(&post.body) { 400 } else { 204 }.into());
    let db = posting_to(&server, json!({"bundle_size": 10, "retry_wait": 200, "retry_count": 100}));
    db.sql("select rowcast.set_entity('t', old_row => 'key')");
    db.sql("insert into t values (0, 'poison'); update t set v = 'cured'");
    let _daemon = db.daemon();
    db.until("max(attempts) >= 3 from rowcast.errors");
    db.sql("truncate t");
    db.read_up();
    assert!(server.posts().is_empty());
    is_poisoned.store(false, Ordering::Relaxed);
    db.sql("select rowcast.resend(array_agg(id)) from rowcast.errors");
    db.settle();
    let events: Vec<_> = server.bodies().iter().flat_map(|bundle| bundle.as_array().unwrap().clone()).collect();
    assert_eq!(outline(&events), "created 0, updated 0, truncated");
}
