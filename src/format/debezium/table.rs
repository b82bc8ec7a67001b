//! One version of a table as Debezium shows it: its topic, its columns and their schemas, worked out once.

use std::sync::Arc;

use serde_json::Value;

use super::encoding::Encoding;
use super::options::{Decimals, Options};
use crate::format::{Field, Layout, Members, Name, members};
use crate::model::{Event, Part};

const NULL: &[u8] = b"null";
const CURRENT_TIMES: [&str; 5] = ["CURRENT_TIMESTAMP", "CURRENT_TIME", "CURRENT_DATE", "LOCALTIME", "LOCALTIMESTAMP"];

pub struct Table {
    pub topic: Arc<str>,
    columns: Vec<Column>,
    /// Those that Debezium does not send.
    left_out: Vec<String>,
}

struct Column {
    name: String,
    /// `"name":`
    label: String,
    encoding: Encoding,
    schema: String,
    for_null: Vec<u8>,
    for_unavailable: Option<Vec<u8>>,
    /// In a column that cannot be null, a null is JSON's own.
    holds_json_null: bool,
}

/// Which of a change's rows is written. Only the new one has placeholders.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Old,
    New,
}

impl Table {
    pub fn new(layout: &Layout, prefix: &str, options: &Options) -> Self {
        let is_forbidden = |character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character);
        let topic = format!("{prefix}.{}.{}", layout.schema, layout.table).replace(is_forbidden, "_");
        let mut table = Self { topic: topic.into(), columns: Vec::new(), left_out: Vec::new() };
        for (name, field) in &layout.fields {
            match Column::new(name, field, options) {
                Some(column) => table.columns.push(column),
                None => table.left_out.push(name.clone()),
            }
        }
        table
    }

    pub fn field_schemas(&self) -> Vec<&str> {
        self.columns.iter().map(|column| &*column.schema).collect()
    }

    /// Writes an object up to its closing brace, with a comma behind each member.
    pub fn open_row(&self, event: &Event, part: Part, side: Side, out: &mut Vec<u8>) -> Result<(), String> {
        let (values, masked) = (members(event, part)?, members(event, Part::Masked)?);
        let mut unavailable = None;
        let mut rest = &values[..];
        out.push(b'{');
        for column in &self.columns {
            out.extend_from_slice(column.label.as_bytes());
            // They come in the columns' order, unless the version was stored by another database.
            let ahead = rest.iter().position(|(name, _)| name.0 == column.name);
            let found = ahead.map(|index| &rest[index]).or_else(|| values.iter().find(|it| it.0.0 == column.name));
            if let Some(index) = ahead {
                self.require_known(&rest[..index])?;
                rest = &rest[index + 1..];
            }
            match (found, &column.for_unavailable) {
                (Some((_, json)), _) => column.write(json.get(), &masked, out)?,
                (None, Some(placeholder))
                    if side == Side::New
                        && unavailable.get_or_insert_with(|| unavailable_columns(event)).contains(&column.name) =>
                {
                    out.extend_from_slice(placeholder);
                }
                (None, _) => out.extend_from_slice(&column.for_null),
            }
            out.push(b',');
        }
        self.require_known(rest)
    }

    /// `None` if the event has no such key.
    pub fn key(&self, event: &Event, part: Part, with_schema: bool) -> Result<Option<String>, String> {
        let (values, masked) = (members(event, part)?, members(event, Part::Masked)?);
        let columns = values.iter().filter_map(|(Name(name), json)| Some((self.column(name)?, json.get())));
        if columns.clone().next().is_none() {
            return Ok(None);
        }
        let mut out = Vec::with_capacity(64);
        if with_schema {
            let schemas: Vec<_> = columns.clone().map(|(column, _)| &*column.schema).collect();
            out.extend(super::opening(&self.structure("Key", &schemas, false, "")).bytes());
        }
        out.push(b'{');
        for (column, json) in columns {
            out.extend_from_slice(column.label.as_bytes());
            column.write(json, &masked, &mut out)?;
            out.push(b',');
        }
        super::close(&mut out, with_schema);
        Ok(String::from_utf8(out).ok())
    }

    /// The schema of a struct that is named after the table. `more` has any further members, behind a comma.
    pub fn structure(&self, kind: &str, fields: &[&str], optional: bool, more: &str) -> String {
        let (fields, topic) = (fields.join(","), &self.topic);
        format!(r#"{{"type":"struct","fields":[{fields}],"optional":{optional},"name":"{topic}.{kind}"{more}}}"#)
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Without the DDL guard a column's first events come before its type does. They are retried.
    fn require_known(&self, values: &Members<'_>) -> Result<(), String> {
        let is_known = |name: &str| self.left_out.iter().any(|it| it == name) || self.column(name).is_some();
        let unknown = values.iter().find(|(name, _)| !is_known(&name.0));
        unknown.map_or(Ok(()), |(Name(name), _)| Err(format!("the type of the column {name} is not known")))
    }
}

fn unavailable_columns(event: &Event) -> Vec<String> {
    event.json(Part::Unavailable).and_then(|names| serde_json::from_str(names).ok()).unwrap_or_default()
}

impl Column {
    fn new(name: &str, field: &Field, options: &Options) -> Option<Self> {
        let (encoding, mut schema) = Encoding::of(field, options).filter(|_| !field.is_generated)?;
        let encoded = |text: &str| {
            let mut json = Vec::new();
            encoding.write_text(text, &mut json).map(|()| json).filter(|json| json != NULL)
        };
        let default = default_text(field, &encoding).and_then(|text| encoded(&text));
        if let Some(default) = &default {
            schema = schema.with(format_args!(r#""default":{}"#, String::from_utf8_lossy(default)));
        }
        let for_null = match field.is_required {
            true => default.or_else(|| encoded(encoding.blank())),
            false => default.filter(|_| options.defaults_for_nulls),
        };
        let name_json = Value::from(name);
        Some(Self {
            name: name.into(),
            label: format!("{name_json}:"),
            schema: schema.with(format_args!(r#""field":{name_json}"#)).json(!field.is_required),
            for_null: for_null.unwrap_or_else(|| NULL.into()),
            for_unavailable: encoding.placeholder(&options.placeholder),
            holds_json_null: field.is_required && matches!(encoding, Encoding::Json),
            encoding,
        })
    }

    fn write(&self, json: &str, masked: &Members<'_>, out: &mut Vec<u8>) -> Result<(), String> {
        match json {
            "null" if self.holds_json_null => out.extend_from_slice(br#""null""#),
            "null" => out.extend_from_slice(&self.for_null),
            // Perhaps since the event was made, so that its version still has the column's own type.
            _ if masked.iter().any(|(name, _)| name.0 == self.name) => out.extend_from_slice(json.as_bytes()),
            _ => self
                .encoding
                .write(json, out)
                .ok_or_else(|| format!("the column {} does not fit its type", self.name))?,
        }
        Ok(())
    }
}

/// What Debezium takes a column's default to be: a constant as it is, and a function's result as blank.
fn default_text(field: &Field, encoding: &Encoding) -> Option<String> {
    let expression = field.default.as_deref()?;
    let has_defaults = match encoding {
        Encoding::Text => field.labels.is_some() || matches!(&*field.type_name, "text" | "varchar" | "bpchar" | "xml"),
        Encoding::Decimal(mode, scale) => field.type_name != "money" && (*mode, *scale) != (Decimals::Precise, None),
        Encoding::Binary(_) | Encoding::ZonedTime | Encoding::Point | Encoding::Geometry => false,
        Encoding::Vector | Encoding::Hstore(_) | Encoding::Array(_) => false,
        _ => true,
    };
    if !has_defaults || expression.starts_with("NULL::") {
        return None;
    }
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|it| it.is_alphanumeric() || "_.".contains(it));
    let call = expression.strip_prefix('(').unwrap_or(expression).split_once('(');
    if call.is_some_and(|(function, _)| is_name(function)) || CURRENT_TIMES.contains(&expression) {
        let blank = if matches!(encoding, Encoding::Json) { "{}" } else { encoding.blank() };
        return field.labels.is_none().then(|| blank.into());
    }
    let Some((_, literal)) = expression.split_once('\'') else { return Some(expression.into()) };
    Some(literal.replace("''", "\0").split('\'').next()?.replace('\0', "'"))
}
