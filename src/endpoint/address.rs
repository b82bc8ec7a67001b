//! What an endpoint routes by: a key made from a template, and headers.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::OnceLock;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::Message;
use crate::format::debezium::Record;
use crate::format::uuid;
use crate::model::{Event, Installation, Part, json_text};

/// All of an AMQP message's properties must fit one frame. The other kinds keep to the same.
const MOST_HEADER_BYTES: usize = 3_000;

#[derive(Clone, Debug)]
pub enum Property {
    Event,
    Entity,
    Category,
    LegalEntity,
    Source,
    ControlNumber,
    Installation(Installation),
    Uuid(Installation),
    /// The event's key, or without one its entity. For a Debezium record, its own.
    Key,
    /// A Debezium record's.
    Topic,
    Column(String),
}

impl Property {
    pub fn named(name: &str) -> Self {
        match name {
            "event" => Self::Event,
            "entity" => Self::Entity,
            "category" => Self::Category,
            "legal_entity" => Self::LegalEntity,
            column => Self::Column(column.strip_prefix("data.").unwrap_or(column).into()),
        }
    }

    /// A template writes `data.` before a column, so it has names that a list of headers would take for columns.
    fn in_template(name: &str) -> Self {
        match name {
            "key" => Self::Key,
            "installation" => Self::Installation(Installation::default()),
            "uuid" => Self::Uuid(Installation::default()),
            "topic" => Self::Topic,
            "source" => Self::Source,
            "control_number" => Self::ControlNumber,
            other => Self::named(other),
        }
    }
}

/// An event's properties. Its data is parsed only if a column is asked for.
pub struct Properties<'a> {
    event: &'a Event,
    record: Option<&'a Record>,
    columns: OnceLock<HashMap<String, &'a RawValue>>,
}

impl<'a> Properties<'a> {
    pub fn of(event: &'a Event) -> Self {
        Self { event, record: None, columns: OnceLock::new() }
    }

    pub fn of_message(message: &'a Message) -> Self {
        Self { record: message.record.as_ref().map(|(_, record)| record), ..Self::of(&message.event) }
    }

    pub fn get(&self, property: &Property) -> Option<Cow<'a, str>> {
        let event = self.event;
        match property {
            Property::Event => Some(Cow::Borrowed(&event.name)),
            Property::Entity => Some(event.entity().into()),
            Property::Category => Some(Cow::Borrowed(&event.category)),
            Property::LegalEntity => event.legal_entity.as_deref().map(Cow::Borrowed),
            Property::Source => event.text(Part::Source),
            Property::ControlNumber => Some(event.number.0.to_string().into()),
            Property::Installation(installation) => Some(installation.0.clone().into()),
            Property::Uuid(installation) => Some(uuid(installation, event).into()),
            Property::Key if let Some(record) = self.record => record.key.as_deref().map(Cow::Borrowed),
            Property::Topic => Some(Cow::Borrowed(&self.record?.topic)),
            Property::Key => event.key().or(Some(event.entity().into())),
            Property::Column(name) => json_text(self.column(name)?.get()),
        }
    }

    pub fn column(&self, name: &str) -> Option<&'a RawValue> {
        self.columns.get_or_init(|| self.event.fields(Part::Data)).get(name).copied()
    }
}

/// The properties that an endpoint sends beside the body, each under the name that it was asked for by.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Headers(Vec<(Property, String)>);

impl From<Vec<String>> for Headers {
    fn from(names: Vec<String>) -> Self {
        Self(names.into_iter().map(|name| (Property::named(&name), name)).collect())
    }
}

impl Headers {
    pub fn properties(&self) -> impl Iterator<Item = &Property> {
        self.0.iter().map(|(property, _)| property)
    }

    /// Those that the event has, or why it cannot be sent.
    pub fn of<'a>(&self, event: &Properties<'a>) -> Result<Vec<(&str, Cow<'a, str>)>, String> {
        let chosen = self.0.iter().filter_map(|(property, name)| Some((&**name, event.get(property)?)));
        let other_key = event.record.and_then(|record| record.header.as_ref());
        let headers: Vec<_> = chosen.chain(other_key.map(|(name, key)| (*name, key.into()))).collect();
        match headers.iter().map(|(name, value)| name.len() + value.len()).sum() {
            ..=MOST_HEADER_BYTES => Ok(headers),
            bytes => Err(format!("the headers have {bytes} bytes, and {MOST_HEADER_BYTES} are allowed")),
        }
    }
}

/// Literal text, each piece followed by a property or the end.
#[derive(Clone, Debug)]
pub struct Template(Vec<(String, Option<Property>)>);

impl Template {
    pub fn parse(text: &str) -> Self {
        let piece = |piece: &str| match piece.split_once('{') {
            Some((literal, name)) => (literal.to_owned(), Some(Property::in_template(name))),
            None => (piece.to_owned(), None),
        };
        Self(text.split('}').map(piece).collect())
    }

    /// For `{installation}` and `{uuid}`.
    #[must_use]
    pub fn within(mut self, installation: &Installation) -> Self {
        for (_, property) in &mut self.0 {
            if let Some(Property::Installation(own) | Property::Uuid(own)) = property {
                own.clone_from(installation);
            }
        }
        self
    }

    pub fn properties(&self) -> impl Iterator<Item = &Property> {
        self.0.iter().filter_map(|(_, property)| property.as_ref())
    }

    /// A value is always one word. A missing one is an empty word, or at the end no word.
    pub fn fill(&self, properties: &Properties<'_>) -> String {
        let mut key = String::with_capacity(64);
        for (literal, property) in &self.0 {
            key += literal;
            let Some(property) = property else { continue };
            let value = properties.get(property).unwrap_or_default();
            let is_a_records = properties.record.is_some() && matches!(property, Property::Key | Property::Topic);
            if is_a_records || matches!(property, Property::Event | Property::Entity) {
                key += &value;
                continue;
            }
            for character in value.chars() {
                match character {
                    '.' | '*' | '#' | '%' | '\0' => key += &format!("%{:02X}", character as u8),
                    other => key.push(other),
                }
            }
        }
        key.truncate(key.trim_end_matches('.').len());
        key
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn key(template: &str, legal_entity: Option<&str>, data: &serde_json::Value) -> String {
        let event = crate::model::tests::event(json!({"legal_entity": legal_entity, "data": data}));
        Template::parse(template).fill(&Properties::of(&event))
    }

    #[test]
    fn fills_each_kind_of_property() {
        let data = json!({"n": 1.5, "none": null, "word": "a"});
        assert_eq!(key("{event}.{legal_entity}", None, &data), "s.t.created");
        assert_eq!(key("{event}.{legal_entity}", Some("usmf"), &data), "s.t.created.usmf");
        assert_eq!(key("x-{category}.{entity}.{data.n}.{data.none}.{data.word}", None, &data), "x-s.s.t.1%2E5..a");
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn a_value_is_one_word_that_can_be_read_back(value in "[a.*#%é ]{1,12}") {
            let key = key("{legal_entity}.{data.v}", Some(&value), &json!({"v": value}));
            let words: Vec<_> = key.split('.').map(|word| percent_encoding::percent_decode_str(word).decode_utf8_lossy()).collect();
            prop_assert_eq!(words, [value.as_str(), value.as_str()]);
        }
    }
}
