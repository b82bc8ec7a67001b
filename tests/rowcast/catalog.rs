//! The catalog, the schemas that it generates, and testing an endpoint.

use serde_json::{Value, json};

use crate::support::process::{Folder, free_port};
use crate::support::*;

/// Whether Python's jsonschema finds every body valid.
pub fn validates(schema: &str, bodies: &[String]) -> Result<(), String> {
    let (folder, mut validator) = (Folder::create(), python());
    validator.args(["-W", "ignore", "-m", "jsonschema"]);
    for (index, body) in bodies.iter().enumerate() {
        validator.args(["-i", &folder.write(&format!("{index}.json"), body)]);
    }
    let output = validator.arg(folder.write("schema.json", schema)).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(database::text(&output).chars().take(2000).collect()) }
}

/// Checks each body against the schema of its own event and version.
#[track_caller]
pub fn assert_fit_their_schemas(db: &Database, bodies: &[impl ToString]) {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    for body in bodies.iter().map(ToString::to_string) {
        let event: Value = serde_json::from_str(&body).unwrap();
        groups
            .entry([&event["event"], &event["version"]].map(|it| it.as_str().unwrap().to_owned()))
            .or_default()
            .push(body);
    }
    assert!(!groups.is_empty());
    for ([event, version], bodies) in groups {
        assert_eq!(
            validates(&db.rowcast(&["catalog", "schema", &event, "--version", &version]), &bodies),
            Ok(()),
            "{event} {version}"
        );
    }
}

fn names(listing: &Value) -> Vec<&str> {
    listing.as_array().unwrap().iter().map(|row| row["event"].as_str().unwrap()).collect()
}

#[test]
fn the_catalog_is_live_and_lists_only_what_could_be_activated() {
    let (db, _queue) = activated();
    db.sql(r#"create schema sales; create role app; create table sales.orders (id int, company text, card text) partition by list (id);
              alter table sales.orders owner to app; create table sales.part partition of sales.orders default;
              create view sales.v as select 1; create unlogged table sales.scratch ();
              comment on table sales.orders is 'What was ordered'; comment on column sales.orders.id is 'Order number';
              select rowcast.define_event('Sales.Order.Shipped', '{"n": {"type": "int", "description": "Parcels"}}', 'It left')"#);
    assert_eq!(
        names(&db.listing(&["catalog", "--category", "sales"])),
        [
            "Sales.Order.Shipped",
            "sales.orders.altered",
            "sales.orders.created",
            "sales.orders.deleted",
            "sales.orders.truncated",
            "sales.orders.updated"
        ]
    );
    assert_eq!(
        names(&db.listing(&["catalog", "list", "--event", "created"])),
        ["public.t.created", "sales.orders.created"]
    );
    assert_eq!(db.sql("select count(*) from rowcast.catalog where active"), "5");

    db.rowcast(&[
        "entity",
        "set",
        "sales.orders",
        "--name",
        "Erp.Order",
        "--legal-entity-column",
        "company",
        "--exclude",
        "card",
    ]);
    db.sql("alter table sales.orders add total numeric(8, 2)");
    assert_eq!(
        db.listing(&["catalog", "--name", "erp.order.cre"]),
        json!([{
        "event": "Erp.Order.created", "entity": "Erp.Order", "category": "Erp", "kind": "data", "description": "What was ordered",
        "owner": "app", "company_specific": true, "versions": ["v1"], "active": false, "assigned_legal_entities": null,
        "fields": [{"name": "id", "type": "integer", "label": "Order number"}, {"name": "company", "type": "text", "label": null},
                   {"name": "total", "type": "numeric(8,2)", "label": null}]}])
    );
    let business = &db.listing(&["catalog", "--event", "Sales.Order.Shipped"])[0];
    assert_eq!(
        json!([business["kind"], business["description"], business["fields"]]),
        json!(["business", "It left", [{"name": "n", "type": "integer", "label": "Parcels"}]])
    );
    db.rowcast(&["entity", "set", "Erp.Order", "--exclude", ""]);
    assert_contains(&db.rowcast(&["catalog", "schema", "Erp.Order.created"]), &["card", "Order number"]);
    assert_contains(&db.rowcast_fails(&["catalog", "schema", "Erp.Order.paid"]), &["no event 'Erp.Order.paid'"]);
    assert_contains(
        &db.rowcast_fails(&["catalog", "schema", "Erp.Order.created", "--version", "v7"]),
        &["no version v7"],
    );
}

#[test]
fn real_events_of_every_type_fit_their_schemas_and_wrong_ones_do_not() {
    let (db, queue) = installed();
    db.sql(include_str!("values.sql"));
    db.sql(
        "select rowcast.activate('samples', 'mq'); select setseed(0.1); call fill(20);
            update samples set id = -id where id < 4; delete from samples where id = 5; truncate samples",
    );
    let _daemon = db.daemon();
    db.settle();
    let bodies = queue.bodies();
    assert_fit_their_schemas(&db, &bodies);

    let schema = db.rowcast(&["catalog", "schema", "public.samples.created"]);
    for (path, wrong) in [
        ("/data/id", json!(null)),
        ("/data/one_int4", json!("1")),
        ("/data/one_numeric", json!("x")),
        ("/version", json!("v2")),
    ] {
        let mut event: Value = serde_json::from_str(&bodies[0]).unwrap();
        *event.pointer_mut(path).unwrap() = wrong;
        assert!(validates(&schema, &[event.to_string()]).is_err(), "{path}");
    }
}

#[test]
fn the_asyncapi_document_describes_what_is_active() {
    let (db, queue) = activated();
    db.sql(r#"create table "o d" (); select rowcast.activate('o d', 'mq', '{created}'), rowcast.deactivate('t', 'mq', '{deleted,truncated}');
              select rowcast.define_event('A.B.C', '{"n": "integer"}'), rowcast.define_event('A.B.C', '{}', version => 'v2'), rowcast.activate('A.B', 'mq');
              insert into t values (1)"#);
    let text = db.rowcast(&["catalog", "asyncapi"]);
    let document: Value = serde_json::from_str(&text).unwrap();
    let resolve = |reference: &Value| document.pointer(&reference["$ref"].as_str().unwrap()[1..]).unwrap();
    let channel = resolve(&document["operations"]["mq"]["channel"]);
    let messages: Vec<_> = channel["messages"].as_object().unwrap().values().map(resolve).collect();
    let mut sent: Vec<_> = messages.iter().map(|message| message["name"].as_str().unwrap()).collect();
    sent.sort_unstable();
    assert_eq!(
        sent,
        ["A.B.C", "A.B.C", "public.o d.created", "public.t.altered", "public.t.created", "public.t.updated"]
    );
    assert_eq!(
        (&document["asyncapi"], &channel["bindings"]["amqp"]["exchange"]["name"]),
        (&json!("3.0.0"), &json!(queue.name))
    );
    assert_eq!(resolve(&channel["servers"][0])["host"], format!("127.0.0.1:{}", Broker::shared().port));
    assert!(!text.contains("guest"));

    let _daemon = db.daemon();
    db.settle();
    let mut schema = document["components"]["messages"]["public.t.created.v1"]["payload"].clone();
    schema["components"] = document["components"].clone();
    let mut events = queue.bodies();
    assert_eq!(validates(&schema.to_string(), &events), Ok(()));
    events[0] = events[0].replace(r#""data":{"id":1"#, r#""data":{"id":"1""#);
    assert!(validates(&schema.to_string(), &events).is_err());
}

#[test]
fn endpoint_test_sends_a_marked_event_and_reports_what_became_of_it() {
    let (db, queue) = activated();
    let _daemon = db.leader();
    assert_contains(&db.rowcast(&["endpoint", "test", "mq"]), &["confirmed"]);
    db.rowcast(&["endpoint", "test", "mq", "--event", "public.t.deleted", "--payload", r#"{"id": 7}"#]);
    let bodies = queue.bodies();
    assert_fit_their_schemas(&db, &bodies);
    let sent: Value = bodies
        .iter()
        .map(|body| serde_json::from_str::<Value>(body).unwrap())
        .map(|it| json!([it["event"], it["test"], it["data"]]))
        .collect();
    assert_eq!(
        sent,
        json!([["public.t.created", true, {"id": 1, "v": "sample"}], ["public.t.deleted", true, {"id": 7}]])
    );

    db.rowcast(&["endpoint", "add", "unbound", &queue.url]);
    assert_contains(&db.rowcast_fails(&["endpoint", "test", "unbound"]), &["unroutable"]);
    db.rowcast(&["endpoint", "add", "down", &broker::url(free_port())]);
    assert_contains(&db.rowcast_fails(&["endpoint", "test", "down"]), &["failing: cannot connect"]);
}
