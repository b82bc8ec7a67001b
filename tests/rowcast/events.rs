//! The shape of an event, and of its AMQP message.

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::support::queue::unique_name;
use crate::support::*;

/// An event without the fields that differ from run to run.
pub fn stable(mut event: Value) -> Value {
    for field in ["control_number", "time", "transaction", "version", "category", "source"] {
        event.as_object_mut().unwrap().remove(field).unwrap();
    }
    event
}

pub fn stable_events(db: &Database, queue: &Queue) -> Value {
    db.events(queue).into_iter().map(stable).collect()
}

#[test]
fn an_update_has_every_field_of_the_contract() {
    let (db, queue) = installed_on(Postgres::start("track_commit_timestamp = on"));
    db.rowcast(&["init", "--source", "shop"]);
    db.sql(
        "create schema sales; create table sales.orders (id int primary key, company text, status text);
            insert into sales.orders values (42, 'usmf', 'open');
            select rowcast.set_entity('sales.orders', legal_entity_column => 'company');
            select rowcast.activate('sales.orders', 'mq')",
    );
    let _daemon = db.daemon();
    let xid = db.number("update sales.orders set status = 'paid' returning xmin");
    db.settle();

    let [message] = &queue.messages()[..] else { panic!("not one message") };
    let event: Value = serde_json::from_slice(&message.data).unwrap();
    let committed = format!("pg_xact_commit_timestamp('{xid}')");
    let time = db.sql(&format!(r#"select to_char({committed} at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"#));
    let number = db.number(&format!("select (extract(epoch from {committed}) * 1e6)::bigint"));
    let lsn = event["transaction"]["lsn"].as_str().unwrap();
    assert_eq!(db.sql(&format!("select '{lsn}' < pg_current_wal_lsn()")), "t");
    assert_eq!(
        event,
        json!({
            "control_number": number, "event": "sales.orders.updated", "version": "v1", "category": "sales",
            "legal_entity": "usmf", "source": "shop", "time": time, "transaction": {"id": xid, "lsn": lsn, "index": 1, "last": true},
            "key": {"id": 42},
            "data": {"id": 42, "company": "usmf", "status": "paid"},
            "before": {"id": 42, "company": "usmf", "status": "open"},
            "changed": ["status"],
        })
    );
    let properties = &message.properties;
    assert_eq!(message.routing_key.as_str(), "sales.orders.updated.usmf");
    assert_eq!(properties.message_id().as_ref().unwrap().as_str(), number.to_string());
    assert_eq!(properties.kind().as_ref().unwrap().as_str(), "sales.orders.updated");
    assert_eq!(properties.content_type().as_ref().unwrap().as_str(), "application/json");
    assert_eq!((properties.delivery_mode(), properties.headers()), (&Some(2), &None));
}

#[test]
fn key_changes_keyless_tables_and_truncates_give_their_events() {
    let (db, queue) = activated();
    db.sql("create table k (v text); select rowcast.activate('k', 'mq')");
    let _daemon = db.daemon();
    db.sql("begin; insert into t values (9, 'rolled back'); rollback");
    db.sql("insert into t values (1, 'a'); update t set id = 2; delete from t; insert into k values ('x'); delete from k; truncate t, k");
    assert_eq!(
        stable_events(&db, &queue),
        json!([
            {"event": "public.t.created", "key": {"id": 1}, "data": {"id": 1, "v": "a"}},
            {"event": "public.t.updated", "key": {"id": 2}, "old_key": {"id": 1}, "data": {"id": 2, "v": "a"},
             "before": {"id": 1, "v": "a"}, "changed": ["id"]},
            {"event": "public.t.deleted", "key": {"id": 2}, "data": {"id": 2, "v": "a"}},
            {"event": "public.k.created", "data": {"v": "x"}},
            {"event": "public.k.deleted", "data": {"v": "x"}},
            {"event": "public.t.truncated"},
            {"event": "public.k.truncated"},
        ])
    );
}

#[test]
fn each_row_has_the_columns_of_its_moment() {
    let (db, queue) = activated_for_rows();
    for step in [
        "insert into t values (1, 'a')",
        "alter table t add w int; insert into t values (2, 'b', 20)",
        "alter table t drop v; insert into t values (3, 30)",
        "alter table t rename id to code; insert into t values (4, 40)",
    ] {
        db.sql(step);
    }
    let _daemon = db.daemon();
    let rows: Value = db.events(&queue).iter().map(|event| json!([event["key"], event["data"]])).collect();
    assert_eq!(
        rows,
        json!([
            [{"id": 1}, {"id": 1, "v": "a"}],
            [{"id": 2}, {"id": 2, "v": "b", "w": 20}],
            [{"id": 3}, {"id": 3, "w": 30}],
            [{"code": 4}, {"code": 4, "w": 40}],
        ])
    );
}

#[test]
fn a_large_unchanged_value_is_present_or_named() {
    let (db, queue) = installed();
    let (key, large) = ("k".repeat(2400), "v".repeat(9000));
    for (table, old_row) in [("whole", "full"), ("keyed", "key")] {
        db.sql(&format!(
            "create table {table} (id text primary key, v text, n int);
             alter table {table} alter id set storage external, alter v set storage external;
             insert into {table} values ('{key}', '{large}', 1);
             select rowcast.set_entity('{table}', old_row => '{old_row}'), rowcast.activate('{table}', 'mq');
             update {table} set n = 2; delete from {table}"
        ));
    }
    assert_eq!(db.sql("select relreplident from pg_class where relname = 'keyed'"), "d");
    let _daemon = db.daemon();
    let row = |n| json!({"id": key, "v": large, "n": n});
    assert_eq!(
        stable_events(&db, &queue),
        json!([
            {"event": "public.whole.updated", "key": {"id": key}, "data": row(2), "before": row(1), "changed": ["n"]},
            {"event": "public.whole.deleted", "key": {"id": key}, "data": row(2)},
            {"event": "public.keyed.updated", "key": {"id": key}, "data": {"id": key, "n": 2}, "unavailable": ["v"]},
            {"event": "public.keyed.deleted", "key": {"id": key}, "data": {"id": key}, "unavailable": ["v", "n"]},
        ])
    );
}

#[test]
fn a_stored_generated_column_is_sent_or_named() {
    let (db, queue) = activated_for_rows();
    db.sql("alter table t add twice int generated always as (id * 2) stored; insert into t values (2, 'a'); update t set v = 'b'");
    let _daemon = db.daemon();
    let event = &db.events(&queue)[1];
    let expected = match db.version() {
        ..18 => json!([{"id": 2, "v": "b"}, ["twice"]]),
        _ => json!([{"id": 2, "v": "b", "twice": 4}, null]),
    };
    assert_eq!(json!([event["data"], event["unavailable"]]), expected);
}

#[test]
fn odd_names_work_and_values_stay_one_word() {
    let (db, queue) = installed();
    let table = r#""Säl.es"."O""r #*'ders""#;
    db.sql(&format!(
        r#"create schema "Säl.es"; create table {table} ("Key ""1""" int primary key, "Çø" text);
           select rowcast.set_entity($${table}$$, legal_entity_column => 'Çø')"#
    ));
    db.rowcast(&["activate", table, "mq"]);
    let _daemon = db.daemon();
    db.sql(&format!("insert into {table} values (1, 'a.b.#'), (2, repeat('é', 200)), (3, null)"));
    db.catch_up();

    let name = r#"Säl%2Ees.O"r #*'ders.created"#;
    let messages = queue.messages();
    let keys: Vec<_> = messages.iter().map(|message| message.routing_key.as_str()).collect();
    assert_eq!(keys, [&format!("{name}.a%2Eb%2E%23"), name]);
    let event = stable(serde_json::from_slice(&messages[0].data).unwrap());
    assert_eq!(
        event,
        json!({"event": name, "legal_entity": "a.b.#", "key": {"Key \"1\"": 1}, "data": {"Key \"1\"": 1, "Çø": "a.b.#"}})
    );
    assert_contains(&db.sql("select event, cause from rowcast.errors"), &[name, "routing key has 430 bytes"]);
}

#[test]
fn a_row_that_moves_shows_neither_legal_entity_the_others_values() {
    let (db, all) = activated();
    let (old, new) = (db.add_endpoint("old"), db.add_endpoint("new"));
    db.sql("insert into t values (1, 'usmf'); select rowcast.set_entity('t', legal_entity_column => 'v');
            select rowcast.activate('t', 'old', legal_entity => 'usmf'), rowcast.activate('t', 'new', legal_entity => 'demf');
            select rowcast.activate('t', 'mq', legal_entity => 'demf');
            update t set v = 'demf', id = 2; truncate t");
    let _daemon = db.daemon();
    let truncated = json!({"event": "public.t.truncated"});
    assert_eq!(
        stable_events(&db, &old),
        json!([
        {"event": "public.t.deleted", "legal_entity": "usmf", "key": {"id": 1}, "data": {"id": 1, "v": "usmf"}}, truncated])
    );
    assert_eq!(
        stable_events(&db, &new),
        json!([
        {"event": "public.t.created", "legal_entity": "demf", "key": {"id": 2}, "data": {"id": 2, "v": "demf"}}, truncated])
    );
    let names: Value = all.events().iter().map(|event| event["event"].clone()).collect();
    assert_eq!(names, json!(["public.t.created", "public.t.updated", "public.t.truncated"]));
}

#[test]
fn an_endpoint_declares_its_exchange_and_queue_and_sends_what_it_is_asked() {
    let (db, _) = installed();
    let (broker, name) = (Broker::shared(), unique_name());
    let routing = ["--routing-key", "{category}.{data.v}", "--headers", "event,legal_entity,id"];
    db.rowcast(&[&["endpoint", "add", &name, &broker.url(), "--queue", &name][..], &routing].concat());
    db.sql(&format!("create table t (id int primary key, v text); select rowcast.activate('t', '{name}'); insert into t values (7, 'x')"));
    let _daemon = db.daemon();
    db.settle();

    let queue = Queue { url: broker.url(), name: name.clone() };
    // RabbitMQ 4 drops a message from a quorum queue after 20 deliveries, unless told otherwise.
    queue.on_channel(async |channel| {
        for _ in 0..25 {
            let message = loop {
                if let Some(message) = channel.basic_get(queue.id(), Default::default()).await? {
                    break message;
                }
            };
            assert_eq!(
                (message.exchange.as_str(), message.routing_key.as_str()),
                (&*format!("rowcast.{name}"), "public.x")
            );
            let headers = message.properties.headers().clone().unwrap();
            assert_eq!(headers.inner().get("event"), Some(&AMQPValue::LongString("public.t.created".into())));
            assert_eq!(headers.inner().get("id"), Some(&AMQPValue::LongString("7".into())));
            assert!(!headers.contains_key("legal_entity"));
            message.reject(lapin::options::BasicRejectOptions { requeue: true }).await?;
        }
        Ok(())
    });
    assert_contains(&broker.control(&["list_queues", "name", "type", "durable"]), &[&format!("{name}\tquorum\ttrue")]);
}

#[test]
fn a_large_rollback_with_a_savepoint_sends_nothing_and_stops_nothing() {
    let (db, queue) = activated_on(Postgres::start("logical_decoding_work_mem = 64kB"));
    db.sql("begin; savepoint s; insert into t values (1); release s; insert into t select generate_series(2, 5000); rollback");
    db.sql("insert into t values (0)");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [0]);
}
