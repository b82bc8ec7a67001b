//! The members of Debezium's envelope that follow its rows: where a change comes from, and when.

use serde::Deserialize;
use serde_json::Value;

use super::encoding::integer;
use crate::format::Layout;
use crate::model::{Event, Kind, Lsn, Micros, Part};

/// The release whose records these are.
const VERSION: &str = "3.6.0.rowcast";

const SNAPSHOT_SCHEMA: &str = concat!(
    r#","name":"io.debezium.data.Enum","version":1,"parameters":{"allowed":"#,
    r#""true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"},"default":"false""#
);

const TRANSACTION_SCHEMA: &str = concat!(
    r#"{"type":"struct","fields":[{"type":"string","optional":false,"field":"id"},"#,
    r#"{"type":"int64","optional":false,"field":"total_order"},"#,
    r#"{"type":"int64","optional":false,"field":"data_collection_order"}],"#,
    r#""optional":true,"name":"event.block","version":1,"field":"transaction"}"#
);

/// Each with its type, and whether it is optional.
type Member = (&'static str, &'static str, bool);

const SOURCE: [Member; 16] = [
    ("version", "string", false),
    ("connector", "string", false),
    ("name", "string", false),
    ("ts_ms", "int64", false),
    ("snapshot", "string", true),
    ("db", "string", false),
    ("sequence", "string", true),
    ("ts_us", "int64", true),
    ("ts_ns", "int64", true),
    ("schema", "string", false),
    ("table", "string", false),
    ("txId", "int64", true),
    ("lsn", "int64", true),
    ("xmin", "int64", true),
    ("origin", "string", true),
    ("origin_lsn", "int64", true),
];

const ENVELOPE: [Member; 4] =
    [("op", "string", false), ("ts_ms", "int64", true), ("ts_us", "int64", true), ("ts_ns", "int64", true)];

fn schema(&(name, kind, optional): &Member) -> String {
    let more = if name == "snapshot" { SNAPSHOT_SCHEMA } else { "" };
    format!(r#"{{"type":"{kind}","optional":{optional}{more},"field":"{name}"}}"#)
}

pub fn schemas() -> String {
    let (source, envelope) = (SOURCE.each_ref().map(schema).join(","), ENVELOPE.each_ref().map(schema).join(","));
    let name = r#""name":"io.debezium.connector.postgresql.Source","version":1"#;
    format!(
        r#"{{"type":"struct","fields":[{source}],"optional":false,{name},"field":"source"}},{TRANSACTION_SCHEMA},{envelope}"#
    )
}

/// One of `unwrap.add.fields`, such as `op`, `table` or `source.ts_ms:at`.
pub struct AddedField {
    /// In the envelope, as a JSON pointer.
    pub place: String,
    pub name_json: String,
    pub schema: String,
}

impl AddedField {
    pub fn parse(text: &str, prefix: &str) -> Option<Self> {
        let (path, name) =
            text.split_once(':').map_or((text, text.replace('.', "_")), |(path, name)| (path, name.into()));
        let own = ENVELOPE.iter().find(|member| member.0 == path).map(|member| ("", member));
        // rowcast does not read origins.
        let known = SOURCE.iter().filter(|member| !member.0.starts_with("origin"));
        let in_source = || known.clone().find(|member| member.0 == path.trim_start_matches("source."));
        let (parent, (member, kind, _)) = own.or_else(|| Some(("/source", in_source()?)))?;
        let name_json = Value::from(format!("{prefix}{name}")).to_string();
        let schema = format!(r#"{{"type":"{kind}","optional":true,"field":{name_json}}}"#);
        Some(Self { place: format!("{parent}/{member}"), name_json, schema })
    }
}

/// The parts that all of a table's records share.
pub struct Source {
    opening: String,
    database: String,
    table: String,
    outside_snapshot: &'static str,
}

#[derive(Default, Deserialize)]
struct Transaction<'a> {
    id: Option<i64>,
    lsn: &'a str,
}

impl Source {
    pub fn new(layout: &Layout, prefix: &str, replaces_nulls: bool) -> Self {
        let [name, database, schema, table] =
            [prefix, &layout.database, &layout.schema, &layout.table].map(Value::from);
        Self {
            opening: format!(r#""source":{{"version":"{VERSION}","connector":"postgresql","name":{name},"ts_ms":"#),
            database: format!(r#","db":{database},"sequence":"[\""#),
            table: format!(r#","schema":{schema},"table":{table},"txId":"#),
            outside_snapshot: if replaces_nulls { r#","snapshot":"false""# } else { r#","snapshot":null"# },
        }
    }

    pub fn write(&self, event: &Event, operation: u8, now: Micros, out: &mut Vec<u8>) {
        let transaction = event.json(Part::Transaction).and_then(|json| serde_json::from_str(json).ok());
        let Transaction { id, lsn } = transaction.unwrap_or_default();
        let commit = lsn.parse::<Lsn>().ok().map(|lsn| lsn.0 as i64);
        let change = event.json(Part::Lsn).and_then(|digits| digits.parse().ok()).or(commit);
        let at = event.committed_at;
        let snapshot = if event.kind == Kind::Read { r#","snapshot":"true""# } else { self.outside_snapshot };
        numbered(&self.opening, Some(at / 1000), out);
        out.extend_from_slice(snapshot.as_bytes());
        numbered(&self.database, commit.or(Some(0)), out);
        numbered(r#"\",\""#, change.or(Some(0)), out);
        numbered(r#"\"]","ts_us":"#, Some(at), out);
        numbered(r#","ts_ns":"#, at.checked_mul(1000), out);
        numbered(&self.table, id, out);
        numbered(r#","lsn":"#, change, out);
        out.extend_from_slice(br#","xmin":null,"origin":null,"origin_lsn":null},"transaction":null,"op":""#);
        out.push(operation);
        numbered(r#"","ts_ms":"#, Some(now / 1000), out);
        numbered(r#","ts_us":"#, Some(now), out);
        numbered(r#","ts_ns":"#, now.checked_mul(1000), out);
    }
}

fn numbered(opening: &str, number: Option<i64>, out: &mut Vec<u8>) {
    out.extend_from_slice(opening.as_bytes());
    match number {
        Some(number) => integer(number, out),
        None => out.extend_from_slice(b"null"),
    }
}
