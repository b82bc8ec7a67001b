//! The format `debezium` where it meets the endpoints and the other features.

use lapin::options::QueueBindOptions;
use serde_json::{Value, json};

use crate::endpoints::activated_for;
use crate::support::*;

fn as_debezium(queue: &Queue, more: Value) -> Database {
    let mut options = json!({"format": "debezium", "exchange": queue.name, "debezium": {"schemas.enable": false}});
    options.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    activated_for(&queue.url, options)
}

#[test]
fn rabbitmq_gets_an_exchange_for_each_topic_as_from_debezium_server() {
    let queue = Broker::shared().queue();
    let properties = json!({"topic.prefix": queue.name, "schemas.enable": false});
    let db = activated_for(&queue.url, json!({"format": "debezium", "queue": queue.name, "debezium": properties}));
    let _daemon = db.daemon();
    db.sql("insert into t values (1, 'a'); alter table t add note text; update t set id = 2");
    db.settle();
    let messages = queue.messages();
    let exchange = format!("{}.public.t", queue.name);
    assert!(messages.iter().all(|it| it.exchange.as_str() == exchange && it.routing_key.as_str().is_empty()));
    let outline = |data: &[u8]| {
        serde_json::from_slice::<Value>(data).map_or(json!(str::from_utf8(data).unwrap()), |it| it["op"].clone())
    };
    assert_eq!(messages.iter().map(|it| outline(&it.data)).collect::<Vec<_>>(), ["c", "d", "default", "c"]);
    let ids: Vec<_> = messages.iter().map(|it| it.properties.message_id().as_ref().unwrap().to_string()).collect();
    assert_eq!(ids[2..], [format!("{}-1", ids[1]), format!("{}-2", ids[1])]);
    let old_key = &messages[3].properties.headers().as_ref().unwrap().inner()["__debezium.oldkey"];
    assert_eq!(old_key.as_long_string().unwrap().to_string(), r#"{"id":1}"#);
}

#[test]
fn only_the_tombstones_that_no_queue_takes_are_logged_although_all_look_alike() {
    let queue = Queue::declare(&Broker::shared().url(), &[], None);
    let db = as_debezium(&queue, json!({"routing_key": "{key}", "message_id": "same", "retry_count": 0}));
    queue.on_channel(async |channel| {
        channel
            .queue_bind(queue.id(), queue.id(), r#"{"id":2}"#.into(), QueueBindOptions::default(), Default::default())
            .await
    });
    db.sql("insert into t select generate_series(1, 3); delete from t");
    let _daemon = db.daemon();
    db.catch_up();
    db.until("count(*) = 4 from rowcast.errors where state = 'failed'");
    assert_eq!(db.sql("select string_agg(distinct payload #>> '{key,id}', ' ') from rowcast.errors"), "1 3");
    assert_eq!(queue.bodies().len(), 3);
}

#[test]
fn waiting_events_keep_their_types_and_lose_what_has_become_private() {
    let queue = Broker::shared().queue();
    let db = as_debezium(&queue, json!({}));
    let _daemon = db.daemon();
    db.sql(
        "alter table t add price numeric(6, 2), add pin int, add hint text; select rowcast.pause_endpoint(name) from rowcast.endpoints;
         insert into t values (1, 'a', 2.56, 1234, 'private')",
    );
    db.until("waiting > 0 from rowcast.status");
    db.sql(
        r#"alter table t drop price; select rowcast.set_entity('t', excluded_columns => '{hint}', masked_columns => '{"pin": "redact"}');
           select rowcast.resume_endpoint(name) from rowcast.endpoints"#,
    );
    assert_eq!(db.events(&queue)[0]["after"], json!({"id": 1, "v": "a", "price": "AQA=", "pin": "****"}));
}

#[test]
fn without_the_guard_a_new_column_waits_for_its_type() {
    let queue = Broker::shared().queue();
    let db = as_debezium(&queue, json!({}));
    let _daemon = db.leader();
    db.sql("drop event trigger rowcast_guard");
    db.sql("alter table t add day date; insert into t values (1, 'a', '1970-01-03')");
    eventually("it has arrived", || queue.depth() > 0);
    assert_eq!(queue.events()[0]["after"]["day"], 2);
}

#[test]
fn a_stream_keeps_every_record_of_an_event_and_a_web_server_gets_no_tombstones() {
    let (broker, server) = (Broker::shared(), WebServer::start(|_| 200.into()));
    let stream = Queue { url: broker.url(), name: queue::unique_name() };
    let url = format!("rabbitmq-stream://guest:guest@127.0.0.1:{}", broker.stream_port);
    let db = activated_for(&url, json!({"format": "debezium", "stream": stream.name}));
    let options = json!({"format": "debezium", "ca_file": server.ca_file});
    db.sql(&format!(
        "select rowcast.add_endpoint('web', 'https://localhost:{}', '{options}'), rowcast.activate('t', 'web');
         insert into t values (1); update t set id = 2; delete from t",
        server.port
    ));
    let _daemon = db.daemon();
    db.settle();
    eventually("the stream has them all", || stream.depth() == 6);
    let operation = |post: &web::Post| serde_json::from_str::<Value>(&post.body).unwrap()["payload"]["op"].take();
    assert_eq!(server.posts().iter().map(operation).collect::<Vec<_>>(), ["c", "d", "c", "d"]);
}

#[test]
fn options_that_cannot_work_are_refused() {
    let db = Database::installed();
    for (options, cause) in [
        (json!({"format": "debezium", "debezium": {"topic": {"prefix": "a"}}}), "need quotes"),
        (json!({"format": "debezium", "debezium": {"decimal.handling.mode": "exact"}}), "\"precise\""),
        (json!({"format": "debezium", "debezium": {"unwrap.add.fields": "op,colour"}}), "fields of source"),
        (json!({"format": "debezium", "bundle_size": 10}), "have none"),
        (json!({"routing_key": "{topic}"}), "for the format debezium"),
    ] {
        assert_contains(&db.refusal(&format!("select rowcast.add_endpoint('e', 'amqp://mq', '{options}')")), &[cause]);
    }
}

#[test]
fn records_that_wait_follow_columns_that_become_private_and_show_no_default_of_theirs() {
    let queue = Broker::shared().queue();
    let db = as_debezium(&queue, json!({"debezium": {}}));
    db.sql("alter table t add n int, add note text default 'hunter2', add k int not null default 7");
    db.sql("select rowcast.pause_endpoint('e'); insert into t values (1, 'a', 123456, null, 5)");
    let _daemon = db.daemon();
    db.until("waiting > 0 from rowcast.status");
    db.sql(
        r#"select rowcast.set_entity('t', excluded_columns => '{k}', masked_columns => '{"n": "last4", "note": "redact"}');
           select rowcast.resume_endpoint('e')"#,
    );
    let [record] = &db.events(&queue)[..] else { panic!() };
    assert_eq!(record["payload"]["after"], json!({"id": 1, "v": "a", "n": "****3456", "note": null}));
    assert_eq!(record["schema"]["fields"][1]["fields"][2]["type"], "string");
    assert!(!record.to_string().contains("hunter2"));
}
