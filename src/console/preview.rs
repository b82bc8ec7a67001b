//! An entity's event as its columns, masks and options would have it, with made-up values.

use std::sync::Arc;

use super::record::{Record, indented};
use crate::model::Mask;
use crate::view::value::{Shape, label, write};

const DIGEST: &str = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";

/// A value of the type, as PostgreSQL writes it.
fn sample(type_name: &str, numbers_as_strings: bool) -> (Shape, &'static str) {
    let exact = if numbers_as_strings { Shape::Text } else { Shape::Number };
    match type_name.split(['(', ' ']).next().unwrap_or_default() {
        _ if type_name.ends_with("[]") => (Shape::Json, "[]"),
        "boolean" => (Shape::Boolean, "t"),
        "smallint" | "integer" => (Shape::Number, "42"),
        "bigint" => (exact, "42"),
        "numeric" => (exact, "19.90"),
        "real" | "double" => (Shape::Number, "1.5"),
        "json" | "jsonb" => (Shape::Json, "{}"),
        "date" => (Shape::Text, "2027-01-02"),
        "timestamp" if type_name.ends_with("with time zone") => (Shape::Timestamp, "2027-01-02 15:04:05+00"),
        "timestamp" => (Shape::Timestamp, "2027-01-02 15:04:05"),
        "uuid" => (Shape::Text, "0b9f3c52-7d1e-4a86-b5c4-2e8f6a1d9c07"),
        _ => (Shape::Text, "example"),
    }
}

pub fn event(entity: &Record) -> String {
    let value = |column: &Record| {
        let (shape, text) = match (sample(&column.text("type"), entity.has("numbers_as_strings")), column.parse("mask"))
        {
            // Only the daemon has the secret.
            (_, Some(Mask::Hash)) => (Shape::Text, DIGEST),
            ((shape, text), Some(mask)) => (Shape::Masked(mask, Arc::new(shape)), text),
            (plain, None) => plain,
        };
        let mut json = Vec::new();
        write(&mut json, &shape, text);
        String::from_utf8_lossy(&json).into_owned()
    };
    let columns = entity.records("columns");
    let object = |has: &dyn Fn(&Record) -> bool, json: &dyn Fn(&Record) -> String| {
        let member =
            |column| format!("{}{}", String::from_utf8_lossy(&label(&Record::text(column, "name"))), json(column));
        let members: Vec<_> = columns.iter().filter(|column| has(column)).map(member).collect();
        (!members.is_empty()).then(|| format!("{{{}}}", members.join(",")))
    };
    let owner = columns.iter().find(|column| column.is("name", &entity.text("legal_entity_column")));
    let parts = [
        ("event", Some(serde_json::Value::from(entity.text("entity") + ".created").to_string())),
        ("legal_entity", owner.map(|column| format!(r#""{}""#, sample(&column.text("type"), false).1))),
        ("key", object(&|column| column.has("is_key"), &value)),
        ("data", object(&|_| true, &value)),
        ("masked", object(&|column| column.has("mask"), &|column| column.json("mask"))),
    ];
    let members: Vec<_> = parts.into_iter().filter_map(|(name, json)| Some(format!(r#""{name}":{}"#, json?))).collect();
    indented(&format!("{{{}}}", members.join(",")))
}
