//! The same changes through Debezium's own engine and through the format `debezium`.

use std::collections::BTreeMap;
use std::process::Command;

use rdkafka::mocking::MockCluster;
use serde_json::{Value, json};

use crate::support::*;

const TOPICS: [&str; 6] =
    ["public.scalars", "public.arrays", "public.defaults", "Sales-EU.Order_Lines", "public.keyless", "public.large"];

const PLACEHOLDER_IN_BASE64: &str = "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==";

/// By topic: each record's key, value and headers.
type Records = BTreeMap<String, Vec<Value>>;

/// Leaves out what `docs/debezium.md` lists as different.
fn comparable(key: &Value, value: &Value, headers: impl Iterator<Item = (String, Value)>) -> Value {
    let parsed = |text: &Value| text.as_str().map(|text| [serde_json::from_str::<Value>(text).unwrap()]);
    let headers: BTreeMap<_, _> = headers
        .filter(|(name, _)| name.starts_with("__debezium.") && name.ends_with("key"))
        .map(|(name, text)| (name, parsed(&text)))
        .collect();
    let mut value = parsed(value);
    if let Some([value]) = &mut value
        && let has_schema = value.get("payload").is_some()
        && let payload = if has_schema { &mut value["payload"] } else { value }
        && payload.get("source").is_some()
    {
        let of_snapshot =
            ["ts_ms", "ts_us", "ts_ns", "txId", "lsn", "snapshot"].iter().filter(|_| payload["op"] == "r");
        for field in ["version", "sequence"].iter().chain(of_snapshot).collect::<Vec<_>>() {
            assert!(!payload["source"][field].take().is_null());
        }
        assert!(["ts_ms", "ts_us", "ts_ns"].iter().all(|field| payload[field].take().is_i64()));
        if !has_schema && payload["after"]["bytes"] == PLACEHOLDER_IN_BASE64 {
            payload["after"]["bytes"].take();
        }
    }
    json!({"key": parsed(key), "value": value, "headers": headers})
}

fn differences(path: String, ours: &Value, theirs: &Value, found: &mut Vec<String>) {
    match (ours, theirs) {
        (Value::Object(one), Value::Object(other)) if one.keys().eq(other.keys()) => {
            one.iter().for_each(|(name, value)| differences(format!("{path}.{name}"), value, &other[name], found));
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            for (index, (one, other)) in one.iter().zip(other).enumerate() {
                differences(format!("{path}[{index}]"), one, other, found);
            }
        }
        _ if ours != theirs => {
            found.push(format!("{path}: {:.300}, and Debezium has {:.300}", ours.to_string(), theirs.to_string()))
        }
        _ => {}
    }
}

/// `properties` are rowcast's, and the engine's under its own names.
fn compare(properties: Value, is_snapshot: bool) {
    let (db, cluster, _turn) = (Database::installed(), MockCluster::new(1).unwrap(), heavy());
    TOPICS.iter().for_each(|topic| cluster.create_topic(&format!("peer.{topic}"), 1, 1).unwrap());
    let mut settings = vec![
        "skipped.operations=none".to_owned(),
        "tombstones.on.delete=true".into(),
        "converter.schemas.enable=true".into(),
        "schema.exclude.list=rowcast".into(),
    ];
    for (name, value) in properties.as_object().unwrap() {
        let value = value.as_str().map_or(value.to_string(), String::from);
        settings.extend(match &**name {
            "unwrap" => vec![
                "transforms=unwrap".into(),
                "transforms.unwrap.type=io.debezium.transforms.ExtractNewRecordState".into(),
            ],
            "schemas.enable" | "replace.null.with.default" => vec![format!("converter.{name}={value}")],
            _ if name.starts_with("unwrap.") => vec![format!("transforms.{name}={value}")],
            _ => vec![format!("{name}={value}")],
        });
    }
    settings.extend(is_snapshot.then(|| "snapshot.mode=initial".into()));
    let mut options = json!({"format": "debezium", "debezium": properties});
    options["debezium"]["topic.prefix"] = "peer".into();

    db.sql(include_str!("debezium_types.sql"));
    db.sql(r#"create publication peer for tables in schema public, "Sales-EU""#);
    let activate = format!(
        r#"select rowcast.add_endpoint('e', 'kafka://{}', '{options}'), rowcast.set_entity('large', old_row => 'key');
           select rowcast.activate('public.*', 'e'), rowcast.activate('"Sales-EU"."Order Lines"', 'e')"#,
        cluster.bootstrap_servers()
    );
    let _daemon = db.leader();
    if is_snapshot {
        db.sql(include_str!("debezium_changes.sql"));
        db.sql(&format!("{activate}; select rowcast.backfill('public.*', 'e')"));
        db.until("every(state = 'done') from rowcast.backfills");
    } else {
        db.sql(&activate);
        db.sql("select pg_create_logical_replication_slot('peer', 'pgoutput')");
        db.sql(include_str!("debezium_changes.sql"));
    }
    let peer = peer::debezium(&db, "peer", "print", "-", &settings.iter().map(|it| &**it).collect::<Vec<_>>());
    db.settle();
    let mut ours = Records::new();
    for topic in TOPICS.map(|topic| format!("peer.{topic}")) {
        let read = process::run(Command::new("kcat").args(["-CeqJ", "-t", &topic, "-b", &cluster.bootstrap_servers()]));
        for record in json_lines(&read) {
            let pairs = record["headers"].as_array().unwrap().as_chunks().0.iter();
            let headers = pairs.map(|[name, value]| (name.as_str().unwrap().to_owned(), value.clone()));
            ours.entry(topic.clone()).or_default().push(comparable(&record["key"], &record["payload"], headers));
        }
    }

    // It follows all else in Debezium's stream.
    db.until("exists (select from pg_replication_slots where slot_name = 'peer' and active)");
    db.sql("create table the_end (id int primary key)");
    let mut ends = 0..;
    eventually("Debezium has sent everything", || {
        db.sql(&format!("insert into the_end values ({})", ends.next().unwrap()));
        peer.log().contains("peer.public.the_end")
    });
    let mut theirs = Records::new();
    for record in json_lines(&peer.log()).iter().filter(|record| record["topic"] != "peer.public.the_end") {
        let headers = record["headers"].as_object().unwrap().clone().into_iter();
        let topic = theirs.entry(record["topic"].as_str().unwrap().into()).or_default();
        topic.push(comparable(&record["key"], &record["value"], headers));
    }
    if is_snapshot {
        ours.values_mut()
            .chain(theirs.values_mut())
            .for_each(|records| records.sort_by_key(|it| it["key"].to_string()));
    }
    let mut found = Vec::new();
    differences(String::new(), &json!(ours), &json!(theirs), &mut found);
    assert!(found.is_empty(), "{} differences:\n{}", found.len(), found[..found.len().min(25)].join("\n"));
    assert!(theirs["peer.public.scalars"].len() >= 39);
}

#[test]
fn by_default_every_operation_and_type_is_as_debezium_has_it() {
    compare(json!({}), false);
}

#[test]
fn a_backfill_is_as_debezium_s_snapshot() {
    compare(json!({"decimal.handling.mode": "double", "time.precision.mode": "adaptive_time_microseconds"}), true);
}

#[test]
fn without_schemas_and_in_other_modes_records_are_as_debezium_has_them() {
    let properties = json!({
        "schemas.enable": false, "replace.null.with.default": false, "tombstones.on.delete": false,
        "decimal.handling.mode": "double", "time.precision.mode": "connect", "binary.handling.mode": "base64-url-safe",
    });
    compare(properties, false);
}

#[test]
fn unwrapped_rows_are_as_debezium_has_them() {
    let properties = json!({
        "unwrap": true, "decimal.handling.mode": "string", "time.precision.mode": "isostring",
        "binary.handling.mode": "hex", "interval.handling.mode": "string", "hstore.handling.mode": "map",
    });
    compare(properties, false);
}

#[test]
fn rewritten_deletes_and_added_fields_are_as_debezium_has_them() {
    let properties = json!({
        "unwrap": true, "unwrap.delete.tombstone.handling.mode": "rewrite-with-tombstone",
        "unwrap.add.fields": "op,table,lsn,source.ts_ms:at", "time.precision.mode": "microseconds",
    });
    compare(properties, false);
}
