//! What an endpoint's consumers read. Each format is a pure function of the native event and its fields'
//! types, and copies its values as text.

mod body;
pub mod debezium;
mod dynamics;
mod layouts;

use std::borrow::{Borrow, Cow};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Result, to_writer};

pub use self::body::Body;
use self::dynamics::Types;
pub use self::layouts::{Field, Layout, Layouts};
use crate::model::{Event, Installation, Part};

const NOT_IN_A_URI: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// Those that give one JSON value for each event. [`debezium`] may give several.
#[derive(Default)]
pub enum Format {
    #[default]
    Rowcast,
    CloudEvents,
    Dynamics,
    Template(Body),
}

/// How an envelope holds its `data`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DataAs {
    #[default]
    Object,
    String,
}

/// What Event Grid's envelopes take besides the event.
#[derive(Default)]
pub struct GridLabel {
    pub id: String,
    /// Within a domain.
    pub topic: Option<String>,
    pub data_as: DataAs,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
struct CloudEvent<'a> {
    specversion: &'a str,
    id: &'a str,
    source: String,
    r#type: &'a str,
    time: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<Cow<'a, str>>,
    datacontenttype: &'a str,
    category: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    legalentity: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    correlationid: Option<Cow<'a, str>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct GridEvent<'a> {
    id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<&'a str>,
    event_type: &'a str,
    subject: String,
    event_time: &'a str,
    data_version: &'a str,
}

impl Format {
    pub fn content_type(&self, is_bundle: bool) -> &'static str {
        match (self, is_bundle) {
            (Self::CloudEvents, false) => "application/cloudevents+json",
            (Self::CloudEvents, true) => "application/cloudevents-batch+json",
            _ => "application/json",
        }
    }

    pub fn write(&self, event: &Event, types: Option<&Layout>, out: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Rowcast => out.extend_from_slice(&event.body),
            Self::CloudEvents => cloud_event(event, None, out)?,
            Self::Dynamics => dynamics::write(event, Types(types), out)?,
            Self::Template(body) => body.write(event, out)?,
        }
        Ok(())
    }

    /// Event Grid takes CloudEvents as they are, and anything else inside its own schema.
    pub fn write_for_event_grid(
        &self,
        event: &Event,
        types: Option<&Layout>,
        label: &GridLabel,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if matches!(self, Self::CloudEvents) {
            return cloud_event(event, Some(label), out);
        }
        let (source, mut data) = (text(event, Part::Source), Vec::new());
        self.write(event, types, &mut data)?;
        let head = GridEvent {
            id: &label.id,
            topic: label.topic.as_deref(),
            event_type: &event.name,
            subject: format!("/{source}/{}/{}", event.entity(), event.legal_entity.as_deref().unwrap_or("")),
            event_time: &text(event, Part::Time),
            data_version: &format!("v{}", event.version),
        };
        envelope(&head, &data, label.data_as, out)
    }
}

fn cloud_event(event: &Event, label: Option<&GridLabel>, out: &mut Vec<u8>) -> Result<()> {
    let mut digits = itoa::Buffer::new();
    let source = || format!("/rowcast/{}", utf8_percent_encode(&text(event, Part::Source), NOT_IN_A_URI));
    let head = CloudEvent {
        specversion: "1.0",
        id: label.map_or(digits.format(event.number.0), |label| &label.id),
        // A domain takes it for the topic.
        source: label.and_then(|label| label.topic.clone()).unwrap_or_else(source),
        r#type: &event.name,
        time: &text(event, Part::Time),
        subject: event.key().filter(|key| !key.is_empty()),
        datacontenttype: "application/json",
        category: &event.category,
        legalentity: event.legal_entity.as_deref(),
        correlationid: event.text(Part::CorrelationId),
    };
    envelope(&head, &event.body, label.map_or(DataAs::Object, |label| label.data_as), out)
}

/// For a part that every event has.
fn text(event: &Event, part: Part) -> Cow<'_, str> {
    event.text(part).unwrap_or_default()
}

/// A member's name, copied only if it has escapes.
#[derive(PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl Borrow<str> for Name<'_> {
    fn borrow(&self) -> &str {
        &self.0
    }
}

type Members<'a> = [(Name<'a>, &'a RawValue)];

/// Of a part that is an object, in their order. A map would cost a hash for each.
fn members(event: &Event, part: Part) -> std::result::Result<Vec<(Name<'_>, &RawValue)>, String> {
    struct InOrder;
    impl<'a> serde::de::Visitor<'a> for InOrder {
        type Value = Vec<(Name<'a>, &'a RawValue)>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: serde::de::MapAccess<'a>>(self, mut map: A) -> std::result::Result<Self::Value, A::Error> {
            let mut members = Vec::with_capacity(16);
            while let Some(member) = map.next_entry()? {
                members.push(member);
            }
            Ok(members)
        }
    }
    let read = |json| serde::Deserializer::deserialize_map(&mut serde_json::Deserializer::from_str(json), InOrder);
    event.json(part).map_or(Ok(Vec::new()), read).map_err(|error| error.to_string())
}

/// Differs between installations, and is the same for a repeat.
pub fn uuid(installation: &Installation, event: &Event) -> String {
    guid(&[&installation.qualify(event.number.0)])
}

fn guid(parts: &[&str]) -> String {
    let digest = ring::digest::digest(&ring::digest::SHA256, parts.join("\0").as_bytes());
    uuid::Uuid::new_v8(digest.as_ref().first_chunk().copied().unwrap_or_default()).to_string()
}

/// `head`'s fields, then `data`.
fn envelope(head: &impl Serialize, data: &[u8], data_as: DataAs, out: &mut Vec<u8>) -> Result<()> {
    to_writer(&mut *out, head)?;
    out.pop();
    out.extend_from_slice(br#","data":"#);
    match data_as {
        DataAs::Object => out.extend_from_slice(data),
        DataAs::String => to_writer(&mut *out, &String::from_utf8_lossy(data))?,
    }
    out.push(b'}');
    Ok(())
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::model::tests::event;

    pub fn written(format: Format, event: &Event) -> Value {
        let mut out = Vec::new();
        format.write(event, None, &mut out).unwrap();
        serde_json::from_slice(&out).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn envelopes_and_prefixes_keep_the_event_whole(name: String, value: String) {
            let original = event(json!({"event": format!("{name}.created"), "key": value, "data": {"event": value}}));
            let mut expected: Value = serde_json::from_slice(&original.body).unwrap();
            prop_assert_eq!(&written(Format::CloudEvents, &original)["data"], &expected);

            let mut out = Vec::new();
            let label = GridLabel { data_as: DataAs::String, ..GridLabel::default() };
            Format::Rowcast.write_for_event_grid(&original, None, &label, &mut out).unwrap();
            let grid: Value = serde_json::from_slice(&out).unwrap();
            prop_assert_eq!(grid["data"].as_str().unwrap().as_bytes(), &*original.body);

            let renamed = original.prefixed("acme.");
            expected["event"] = format!("acme.{name}.created").into();
            prop_assert_eq!(written(Format::Rowcast, &renamed), expected);
            prop_assert_eq!(Event::parse(&renamed.body).unwrap(), renamed);
        }
    }
}
