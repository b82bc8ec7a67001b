//! The option `body`: a JSON template over an event's fields.
//!
//! A string that is one `{field}` becomes that field's JSON. Among other text a field is its text, escaped.
//! So no value can change the message's structure. `sql/internal/formats.sql` checks the names.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::Result;
use serde_json::value::RawValue;

use super::{Name, uuid};
use crate::model::{Event, Installation, json_text, write_json_string};

pub struct Body {
    pieces: Vec<Piece>,
    installation: Installation,
}

enum Piece {
    Literal(String),
    Value(String),
    /// Literal text, each piece followed by a field or the end.
    Text(Vec<(String, Option<String>)>),
}

type Object<'a> = HashMap<Name<'a>, &'a RawValue>;

impl Body {
    pub fn parse(mut template: &str, installation: Installation) -> Result<Self> {
        let mut pieces = Vec::new();
        while let Some(start) = template.find('"') {
            pieces.push(Piece::Literal(template[..start].split_whitespace().collect()));
            let mut strings = serde_json::Deserializer::from_str(&template[start..]).into_iter::<String>();
            let string = strings.next().transpose()?.unwrap_or_default();
            template = &template[start + strings.byte_offset()..];
            let is_name = template.trim_start().starts_with(':');
            pieces.push(if is_name { Piece::Text(vec![(string, None)]) } else { Piece::of_string(&string) });
        }
        pieces.push(Piece::Literal(template.split_whitespace().collect()));
        Ok(Self { pieces, installation })
    }

    pub fn write(&self, event: &Event, out: &mut Vec<u8>) -> Result<()> {
        let fields: Object<'_> = serde_json::from_slice(&event.body)?;
        let mut inner = HashMap::new();
        let mut json = |path: &str| -> Cow<'_, str> {
            let find = |object: &Object<'_>, name: &str| object.get(name).map(|json| json.get().to_owned());
            let found = match (path, path.split_once('.')) {
                ("*", _) => return String::from_utf8_lossy(&event.body),
                ("entity", _) => Some(serde_json::Value::from(event.entity()).to_string()),
                ("uuid", _) => Some(format!(r#""{}""#, uuid(&self.installation, event))),
                (_, None) => find(&fields, path),
                (_, Some((parent, name))) => {
                    let parse = || fields.get(parent).and_then(|json| serde_json::from_str(json.get()).ok());
                    find(inner.entry(parent.to_owned()).or_insert_with(|| parse().unwrap_or_default()), name)
                }
            };
            found.map_or("null".into(), Cow::Owned)
        };
        for piece in &self.pieces {
            match piece {
                Piece::Literal(text) => out.extend_from_slice(text.as_bytes()),
                Piece::Value(path) => out.extend_from_slice(json(path).as_bytes()),
                Piece::Text(parts) => {
                    let mut text = String::new();
                    for (literal, path) in parts {
                        text += literal;
                        text += &json_text(&path.as_deref().map_or("null".into(), &mut json)).unwrap_or_default();
                    }
                    write_json_string(out, &text);
                }
            }
        }
        Ok(())
    }
}

impl Piece {
    fn of_string(string: &str) -> Self {
        let (mut parts, mut literal, mut characters) = (Vec::new(), String::new(), string.chars().peekable());
        while let Some(character) = characters.next() {
            let is_doubled = matches!(character, '{' | '}') && characters.next_if_eq(&character).is_some();
            if character == '{' && !is_doubled {
                let path = characters.by_ref().take_while(|&it| it != '}').collect();
                parts.push((std::mem::take(&mut literal), Some(path)));
            } else {
                literal.push(character);
            }
        }
        match &parts[..] {
            [(before, Some(path))] if before.is_empty() && literal.is_empty() => Self::Value(String::clone(path)),
            _ => Self::Text(parts.into_iter().chain([(literal, None)]).collect()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn values_stay_values_whatever_they_hold(text in r#"[a"\\{}\n é:]{0,8}"#, number: i64) {
            let data = json!({"text": text, "number": number});
            let template = json!({
                "{event}": ["{data}", "{data.number}", "{data.none}", 1.5, null],
                "line": "{{{data.text}}} {data.number}{before.text}",
                "literal": text.replace('{', "{{").replace('}', "}}"),
            });
            let (body, mut out) = (Body::parse(&format!("{template:#}"), Installation::default()).unwrap(), Vec::new());
            body.write(&crate::model::tests::event(json!({"data": data})), &mut out).unwrap();
            let expected = json!({"{event}": [data, number, null, 1.5, null], "line": format!("{{{text}}} {number}"), "literal": text});
            prop_assert_eq!(serde_json::from_slice::<Value>(&out).unwrap(), expected);
            prop_assert!(!out.contains(&b'\n'));
        }
    }
}
