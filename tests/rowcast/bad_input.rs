//! Each mistake gets one message with its fix, and changes nothing.

use crate::support::*;

const STATE: &str =
    "select array(select a::text from rowcast.activations a), array(select e::text from rowcast.endpoints e),
    array(select l::text from rowcast.limits l), array(select s::text from rowcast.settings s),
    array(select name from rowcast._entities order by 1), array(select tablename from pg_publication_tables order by 1)";

#[track_caller]
pub fn assert_refused(db: &Database, cases: &[(&[&str], &[&str])]) {
    let before = db.sql(STATE);
    for (arguments, expected) in cases {
        assert_contains(&db.rowcast_fails(arguments), expected);
    }
    assert_eq!(db.sql(STATE), before);
}

#[test]
fn wrong_tables_and_activations() {
    let (db, _queue) = activated();
    db.sql(
        "create view v as select 1; create unlogged table u (id int); create sequence s; create table twin ();
            create schema other; create table other.twin ()",
    );
    assert_refused(
        &db,
        &[
            (&["activate", "missing", "mq"], &["no table or entity 'missing'", "schema.table"]),
            (&["activate", "a.b.c; drop table t", "mq"], &["no table or entity"]),
            (&["activate", "", "mq"], &["no table or entity"]),
            (&["activate", "twin", "mq"], &["other.twin or public.twin"]),
            (&["activate", "public.twin", "nowhere"], &["no endpoint 'nowhere'", "The endpoints are mq"]),
            (&["activate", "v", "mq"], &["is a view", "define_entity"]),
            (&["activate", "u", "mq"], &["unlogged", "SET LOGGED"]),
            (&["activate", "s", "mq"], &["not a table"]),
            (&["activate", "rowcast._passwords", "mq"], &["system table"]),
            (&["activate", "t", "mq", "--events", "inserted"], &["created, updated, deleted, truncated"]),
            (&["activate", "t", "mq", "--legal-entity", "usmf"], &["not company-specific", "legal_entity_column"]),
            (&["deactivate", "missing", "mq"], &["no table or entity"]),
            (&["tail", "v"], &["is a view"]),
            (&["endpoint", "remove", "mq"], &["active activations", "--discard"]),
        ],
    );
}

#[test]
fn wrong_endpoints_are_refused() {
    let (db, _queue) = installed();
    assert_refused(
        &db,
        &[
            (&["endpoint", "add", "e", "mqtt://host"], &["scheme", "amqp, amqps, rabbitmq-stream", "kafka"]),
            (&["endpoint", "add", "e", "https://host", "--queue", "q"], &["no endpoint option 'queue'", "parallel"]),
            (&["endpoint", "add", "e", "kafka://host", "-o", "topik=t"], &["Did you mean topic?"]),
            (&["endpoint", "add", "e", "kafka://host", "-o", r#"properties={"acks": 0}"#], &["but not 'acks'"]),
            (&["endpoint", "add", "e", "https://host", "-o", r#"headers={"Authorization": "x"}"#], &["{secret.NAME}"]),
            (&["endpoint", "add", "e", "https://host?code={secret.k}&sig=plain"], &["sig looks like another"]),
            (&["endpoint", "add", "e", "https://user:12/34@host"], &["malformed"]),
            (&["event", "define", "Sales.Order.created", "{}"], &["End it with Created"]),
            (&["endpoint", "add", "e", "amqp1://host"], &["address is missing"]),
            (&["endpoint", "add", "e", "eventgrid://host"], &["access key"]),
            (&["endpoint", "add", "e", "noop:", "--format", "avro"], &["rowcast, cloudevents, debezium or dynamics"]),
            (&["endpoint", "add", "e", "rabbitmq-stream://host", "--bundle-size", "5"], &["cannot send bundles"]),
            (&["listener", "add", "e", "amqp://host"], &["queue is missing"]),
            (&["endpoint", "add", "e", "host:5672"], &["malformed", "amqp://user@host"]),
            (&["endpoint", "add", "e", "amqp://host:70000"], &["malformed"]),
            (&["endpoint", "add", "e", "amqp://host/a/b"], &["malformed", "%2f"]),
            (&["endpoint", "add", "e", "amqp://host/%zz"], &["malformed"]),
            (&["endpoint", "add", "e", "amqp://"], &["malformed"]),
            (&["endpoint", "add", "e", "amqp://host?verify=none"], &["unknown parameter", "heartbeat"]),
            (&["endpoint", "add", "a b", "amqp://host"], &["name is wrong"]),
            (&["endpoint", "add", "e", "amqp://host", "--routing-key", "{table}"], &["routing_key", "{data.COLUMN}"]),
            (&["endpoint", "add", "e", "amqp://host", "--secret", "../x"], &["secret", "letters"]),
            (&["endpoint", "add", "e", "amqp://host", "--headers", "id,CC"], &["headers"]),
            (&["endpoint", "add", "e", "amqp://u:p@host", "--secret", "x"], &["both a secret and a password"]),
            (&["endpoint", "add", "e", "amqp://host", "--queue", &"q".repeat(256)], &["255 bytes"]),
        ],
    );
    for (options, expected) in [
        (r#"{"qeue": "q"}"#, "The options are secret, exchange, exchange_type, queue"),
        ("[]", "not a JSON object"),
        (r#"{"headers": 1}"#, "a list"),
    ] {
        assert_contains(
            &db.refusal(&format!("select rowcast.add_endpoint('e', 'amqp://host', '{options}')")),
            &[expected],
        );
    }
}

#[test]
fn too_low_a_wal_level_installs_nothing() {
    let db = Database::on(Postgres::start("wal_level = replica"));
    assert_contains(&db.rowcast_fails(&["init"]), &["wal_level is replica", "ALTER SYSTEM SET wal_level = logical"]);
    assert_eq!(db.sql("select to_regnamespace('rowcast')"), "");
    assert_contains(&db.rowcast_fails(&["status"]), &["not installed", "rowcast init"]);
}
