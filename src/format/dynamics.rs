//! The shapes that Dynamics 365 finance and operations sends: a RemoteExecutionContext for a row, a flat object otherwise.

use std::borrow::Cow;

use indexmap::IndexMap;
use jiff::tz::TimeZone;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Result, to_writer};

use super::{Field, Layout, Name, guid, text};
use crate::model::{Event, Kind, MILLISECOND, Part};

const ENTITY: &str = "Entity:http://schemas.microsoft.com/xrm/2011/Contracts";
const NOTHING: [u8; 0] = [];
const ENVELOPE: [&str; 9] = [
    "BusinessEventId",
    "BusinessEventLegalEntity",
    "ControlNumber",
    "EventId",
    "EventTime",
    "EventTimeIso8601",
    "MajorVersion",
    "MinorVersion",
    "IsTest",
];

type Fields<'a> = IndexMap<Name<'a>, &'a RawValue>;

#[derive(Serialize)]
struct Pair<K, V> {
    key: K,
    value: V,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Item<'a> {
    Json(&'a RawValue),
    Converted(Box<RawValue>),
    Text(Option<&'a str>),
    Number(i64),
    Flag(bool),
    Entity(Option<Entity<'a>>),
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Entity<'a> {
    // .NET's reader wants it first.
    #[serde(rename = "__type")]
    kind: &'a str,
    attributes: Vec<Pair<&'a Name<'a>, Item<'a>>>,
    formatted_values: [u8; 0],
    id: &'a str,
    key_attributes: Vec<Pair<&'a Name<'a>, Item<'a>>>,
    logical_name: &'a str,
    related_entities: [u8; 0],
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Context<'a> {
    correlation_id: String,
    depth: u8,
    input_parameters: Vec<Pair<&'a str, Item<'a>>>,
    message_name: &'a str,
    operation_created_on: Box<RawValue>,
    operation_id: String,
    organization_name: &'a str,
    output_parameters: [u8; 0],
    post_entity_images: [u8; 0],
    pre_entity_images: [u8; 0],
    primary_entity_id: &'a str,
    primary_entity_name: &'a str,
    shared_variables: Vec<Pair<&'a str, Item<'a>>>,
}

/// Without the DDL guard, a table's change is noticed only seconds after its first events. Until then a new field has
/// no type, and goes by its value.
#[derive(Clone, Copy)]
pub struct Types<'a>(pub Option<&'a Layout>);

impl Types<'_> {
    fn is_timestamp(self, Name(name): &Name<'_>) -> Option<bool> {
        self.0?.fields.get(&**name).map(Field::is_timestamp)
    }

    fn item<'a>(self, name: &Name<'_>, value: &'a RawValue) -> Item<'a> {
        let at = if self.is_timestamp(name) == Some(false) { None } else { instant(value) };
        at.and_then(|at| date(at).ok()).map_or(Item::Json(value), Item::Converted)
    }

    /// Dynamics leaves a row's null datetimes out.
    fn attributes<'a>(self, fields: &'a Fields<'a>) -> Vec<Pair<&'a Name<'a>, Item<'a>>> {
        let shown =
            fields.iter().filter(|(name, value)| value.get() != "null" || self.is_timestamp(name) != Some(true));
        shown.map(|(key, value)| Pair { key, value: self.item(key, value) }).collect()
    }
}

pub fn write(event: &Event, types: Types<'_>, out: &mut Vec<u8>) -> Result<()> {
    match event.kind {
        Kind::Created | Kind::Read => context(event, types, "OnExternalCreated", out),
        Kind::Updated => context(event, types, "OnExternalUpdated", out),
        Kind::Deleted => context(event, types, "OnExternalDeleted", out),
        Kind::Truncated => context(event, types, "OnExternalTruncated", out),
        Kind::Altered | Kind::Backfilled | Kind::Business => flat(event, types, out),
    }
}

fn context(event: &Event, types: Types<'_>, message_name: &str, out: &mut Vec<u8>) -> Result<()> {
    let (key, data, before) = (fields(event, Part::Key)?, fields(event, Part::Data)?, fields(event, Part::Before)?);
    let source = text(event, Part::Source);
    let id = guid(&[&source, event.entity(), &event.key().unwrap_or_default()]);
    let names = |part| event.json(part).map(serde_json::from_str).transpose();
    let entity = |attributes| {
        let (formatted_values, related_entities) = (NOTHING, NOTHING);
        let (key_attributes, logical_name) = (types.attributes(&key), event.entity());
        Entity { kind: ENTITY, attributes, formatted_values, id: &id, key_attributes, logical_name, related_entities }
    };
    let (target, pre_image) =
        (entity(types.attributes(&data)), event.json(Part::Before).map(|_| entity(types.attributes(&before))));
    let mut input_parameters = vec![
        Pair { key: "Target", value: Item::Entity(Some(target)) },
        Pair { key: "PreImage", value: Item::Entity(pre_image) },
        Pair { key: "ChangedFields", value: names(Part::Changed)?.map_or(Item::Text(None), Item::Json) },
    ];
    input_parameters
        .extend(names(Part::Unavailable)?.map(|names| Pair { key: "UnavailableFields", value: Item::Json(names) }));
    let mut shared_variables = vec![
        Pair { key: "ControlNumber", value: Item::Number(event.number.0) },
        Pair { key: "LegalEntity", value: Item::Text(event.legal_entity.as_deref()) },
    ];
    shared_variables.extend(event.is_test.then_some(Pair { key: "IsTest", value: Item::Flag(true) }));
    let context = Context {
        correlation_id: guid(&[&source, &event.text(Part::CorrelationId).unwrap_or_else(|| text(event, Part::Time))]),
        depth: 1,
        input_parameters,
        message_name,
        operation_created_on: date(event.committed_at.div_euclid(MILLISECOND))?,
        operation_id: event_id(event),
        organization_name: &source,
        output_parameters: NOTHING,
        post_entity_images: NOTHING,
        pre_entity_images: NOTHING,
        primary_entity_id: &id,
        primary_entity_name: event.entity(),
        shared_variables,
    };
    to_writer(out, &context)
}

fn flat(event: &Event, types: Types<'_>, out: &mut Vec<u8>) -> Result<()> {
    let (data, id) = (fields(event, Part::Data)?, event_id(event).to_uppercase());
    let time = text(event, Part::Time);
    let values = [
        Item::Text(Some(&event.name)),
        Item::Text(Some(event.legal_entity.as_deref().unwrap_or(""))),
        Item::Number(event.number.0),
        Item::Text(Some(&id)),
        Item::Converted(date(event.committed_at.div_euclid(MILLISECOND))?),
        Item::Text(Some(&time)),
        Item::Number(event.version.into()),
        Item::Number(0),
    ];
    let values = values.into_iter().chain(event.is_test.then_some(Item::Flag(true)));
    let mut object: IndexMap<Cow<'_, str>, _> = ENVELOPE.into_iter().map(Cow::from).zip(values).collect();
    for (field, value) in &data {
        let (Name(name), value) = (field, types.item(field, value));
        let is_taken = ENVELOPE.contains(&&**name);
        object.insert(if is_taken { format!("data.{name}").into() } else { Cow::Borrowed(name) }, value);
    }
    to_writer(out, &object)
}

fn fields(event: &Event, part: Part) -> Result<Fields<'_>> {
    event.json(part).map_or(Ok(Fields::new()), serde_json::from_str)
}

/// The milliseconds of a timestamp as `to_jsonb` writes it. One without a zone counts as UTC.
fn instant(value: &RawValue) -> Option<i64> {
    let text =
        value.get().strip_prefix('"')?.strip_suffix('"').filter(|text| text.as_bytes().get(10) == Some(&b'T'))?;
    let unzoned = || TimeZone::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse().ok().or_else(unzoned).map(jiff::Timestamp::as_millisecond)
}

/// .NET tells a date from a string by the escaped slashes.
fn date(milliseconds: i64) -> Result<Box<RawValue>> {
    RawValue::from_string(format!(r#""\/Date({milliseconds})\/""#))
}

fn event_id(event: &Event) -> String {
    guid(&[&text(event, Part::Source), itoa::Buffer::new().format(event.number.0)])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::format::Format;
    use crate::format::tests::written;
    use crate::model::tests::event;

    #[test]
    fn a_row_is_an_execution_context_without_null_datetimes() {
        let row = |note, at| json!({"id": 1, "note": note, "at": at, "never": null, "since": "1970-01-01T00:00:01.5"});
        let update = event(json!({"event": "s.t.updated", "key": {"id": 1}, "changed": ["note", "at"],
            "data": row(json!(null), json!(null)), "before": row(json!("x"), json!("1970-01-01T00:00:02+00:00"))}));
        let fields =
            [("id", "int4"), ("note", "text"), ("at", "timestamptz"), ("never", "timestamp"), ("since", "timestamp")];
        let types = json!({"fields": fields.map(|(name, type_name)| json!({"name": name, "type_name": type_name}))});
        let mut out = Vec::new();
        Format::Dynamics.write(&update, Some(&serde_json::from_value(types).unwrap()), &mut out).unwrap();
        let context: serde_json::Value = serde_json::from_slice(&out).unwrap();
        let attribute = |name, value| json!({"key": name, "value": value});
        let (id, since) = (attribute("id", json!(1)), attribute("since", json!("/Date(1500)/")));
        let parameters = &context["InputParameters"];
        assert_eq!(context["MessageName"], "OnExternalUpdated");
        assert_eq!(parameters[0]["value"]["Attributes"], json!([id, attribute("note", json!(null)), since]));
        assert_eq!(parameters[1]["value"]["Attributes"][0], attribute("at", json!("/Date(2000)/")));
        assert_eq!(parameters[2], attribute("ChangedFields", json!(["note", "at"])));
        let created =
            written(Format::Dynamics, &event(json!({"control_number": 8, "key": {"id": 1}, "data": {"id": 1}})));
        assert_eq!(created["PrimaryEntityId"], context["PrimaryEntityId"]);
        assert_ne!(created["OperationId"], context["OperationId"]);
    }

    #[test]
    fn a_business_event_is_flat_and_cannot_overwrite_its_envelope() {
        let raised =
            event(json!({"event": "A.B.Low", "legal_entity": "usmf", "data": {"sku": null, "ControlNumber": 1}}));
        let mut flat = written(Format::Dynamics, &raised);
        assert_eq!(flat["EventId"].take().as_str().unwrap().len(), 36);
        let expected = json!({"BusinessEventId": "A.B.Low", "BusinessEventLegalEntity": "usmf", "ControlNumber": 7,
            "EventId": null, "EventTime": "/Date(1798848000123)/", "EventTimeIso8601": "2027-01-02T00:00:00.123456Z",
            "MajorVersion": 2, "MinorVersion": 0, "sku": null, "data.ControlNumber": 1});
        assert_eq!(flat, expected);
    }
}
