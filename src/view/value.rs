//! Renders a value's text as the JSON that `to_jsonb` would give. Digits are copied, never parsed,
//! and text that does not fit its shape is sent as a string.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use serde::de::IgnoredAny;

use super::mask;
use crate::model::{Mask, Oid, TypeKind, Value, lossy, write_json_string};

/// Types nested deeper than this are rendered as text.
const MOST_NESTING: usize = 64;

#[derive(Debug)]
pub enum Shape {
    Text,
    Boolean,
    Number,
    Json,
    Timestamp,
    /// `int2vector` and `oidvector`.
    Vector(Arc<Shape>),
    Array {
        element: Arc<Shape>,
        delimiter: u8,
    },
    Composite(Vec<(Box<[u8]>, Arc<Shape>)>),
    Masked(Mask, Arc<Shape>),
    /// JSON from a stored event, whose real value is gone.
    WasMasked(Mask),
}

impl Shape {
    pub fn mask(&self) -> Option<Mask> {
        if let Self::Masked(mask, _) | Self::WasMasked(mask) = self { Some(*mask) } else { None }
    }

    /// How the real value is shown, if it is there.
    pub fn unmasked(&self) -> Option<&Self> {
        match self {
            Self::Masked(_, shape) => Some(shape),
            Self::WasMasked(_) => None,
            shape => Some(shape),
        }
    }
}

pub struct Shapes<'a> {
    types: &'a HashMap<Oid, TypeKind>,
    numbers_as_strings: bool,
    built: HashMap<Oid, Arc<Shape>>,
    depth: usize,
    pub met_composite: bool,
}

impl<'a> Shapes<'a> {
    pub fn new(types: &'a HashMap<Oid, TypeKind>, numbers_as_strings: bool) -> Self {
        Self { types, numbers_as_strings, built: HashMap::new(), depth: 0, met_composite: false }
    }

    pub fn of(&mut self, oid: Oid) -> Arc<Shape> {
        if let Some(shape) = self.built.get(&oid) {
            return shape.clone();
        }
        self.depth += 1;
        let shape = self.build(oid);
        self.depth -= 1;
        self.built.insert(oid, shape.clone());
        shape
    }

    fn build(&mut self, oid: Oid) -> Arc<Shape> {
        let described = self.types.get(&oid).filter(|_| self.depth <= MOST_NESTING);
        Arc::new(match described {
            None | Some(TypeKind::Text) => Shape::Text,
            Some(TypeKind::Boolean) => Shape::Boolean,
            Some(TypeKind::Bigint | TypeKind::Numeric) if self.numbers_as_strings => Shape::Text,
            Some(TypeKind::Integer | TypeKind::Bigint | TypeKind::Float | TypeKind::Numeric) => Shape::Number,
            Some(TypeKind::Json) => Shape::Json,
            Some(TypeKind::Timestamp) => Shape::Timestamp,
            Some(&TypeKind::Domain(base)) => return self.of(base),
            Some(&TypeKind::Vector { element }) => Shape::Vector(self.of(element)),
            Some(&TypeKind::Array { element, delimiter }) => Shape::Array { element: self.of(element), delimiter },
            Some(TypeKind::Composite(fields)) => {
                self.met_composite = true;
                Shape::Composite(fields.iter().map(|(name, oid)| (label(name), self.of(*oid))).collect())
            }
        })
    }
}

/// `"name":`
pub fn label(name: &str) -> Box<[u8]> {
    let mut label = Vec::new();
    write_json_string(&mut label, name);
    label.push(b':');
    label.into()
}

/// False if the value's bytes were not UTF-8.
pub fn write_column(out: &mut Vec<u8>, shape: &Shape, value: Value<'_>) -> bool {
    let Value::Text(bytes) = value else {
        out.extend_from_slice(b"null");
        return true;
    };
    let text = std::str::from_utf8(bytes);
    write(out, shape, &text.map_or_else(|_| Cow::Owned(lossy(bytes)), Cow::Borrowed));
    text.is_ok()
}

pub fn write(out: &mut Vec<u8>, shape: &Shape, text: &str) {
    let start = out.len();
    let fits = match shape {
        Shape::Text => None,
        Shape::Boolean => boolean(out, text),
        Shape::Number => number(out, text),
        Shape::Json | Shape::WasMasked(_) => json(out, text),
        Shape::Masked(mask, shape) => {
            write(out, shape, text);
            return mask::apply(*mask, out, start);
        }
        Shape::Timestamp => timestamp(out, text),
        Shape::Vector(element) => array(out, element, b' ', &format!("{{{text}}}")),
        Shape::Array { element, delimiter } => array(out, element, *delimiter, text),
        Shape::Composite(fields) => composite(out, fields, text),
    };
    if fits.is_none() {
        out.truncate(start);
        write_json_string(out, text);
    }
}

fn boolean(out: &mut Vec<u8>, text: &str) -> Option<()> {
    out.extend_from_slice(match text {
        "t" => b"true",
        "f" => b"false",
        _ => return None,
    });
    Some(())
}

/// NaN and the infinities end in a letter, and are strings.
fn number(out: &mut Vec<u8>, text: &str) -> Option<()> {
    text.as_bytes().last()?.is_ascii_digit().then(|| out.extend_from_slice(text.as_bytes()))
}

/// In valid JSON a line break can only be white space.
fn json(out: &mut Vec<u8>, text: &str) -> Option<()> {
    out.extend(text.bytes().map(|byte| if byte == b'\n' || byte == b'\r' { b' ' } else { byte }));
    Some(())
}

/// `0044-03-15 12:00:00+00 BC` becomes `0044-03-15T12:00:00+00:00 BC`.
fn timestamp(out: &mut Vec<u8>, text: &str) -> Option<()> {
    let (moment, era) = text.strip_suffix(" BC").map_or((text, ""), |moment| (moment, " BC"));
    let (date, time) = moment.split_once(' ')?;
    for part in ["\"", date, "T", time, if time.ends_with("+00") { ":00" } else { "" }, era, "\""] {
        out.extend_from_slice(part.as_bytes());
    }
    Some(())
}

fn array(out: &mut Vec<u8>, element: &Shape, delimiter: u8, text: &str) -> Option<()> {
    let mut rest = if text.starts_with('[') { text.split_once('=')?.1 } else { text };
    rest.strip_prefix('{')?;
    while let Some(&next) = rest.as_bytes().first() {
        rest = if next == b'{' || next == b'}' || next == delimiter {
            out.push(if next == b'{' {
                b'['
            } else if next == b'}' {
                b']'
            } else {
                b','
            });
            rest.get(1..)?
        } else {
            let (item, after) = item(rest, delimiter, b'}')?;
            match item {
                Cow::Borrowed("NULL") if next != b'"' => out.extend_from_slice(b"null"),
                item => write(out, element, &item),
            }
            after
        };
    }
    Some(())
}

fn composite(out: &mut Vec<u8>, fields: &[(Box<[u8]>, Arc<Shape>)], text: &str) -> Option<()> {
    let start = out.len();
    // A type without fields has the text of one NULL.
    let (values, _) =
        record_fields(text).filter(|(values, rest)| values.len() == fields.len().max(1) && rest.is_empty())?;
    if fields.is_empty() && text != "()" {
        return None;
    }
    out.push(b'{');
    for (index, ((label, shape), value)) in fields.iter().zip(values).enumerate() {
        if index > 0 {
            out.push(b',');
        }
        out.extend_from_slice(label);
        match value {
            Some(text) => write(out, shape, &text),
            None => out.extend_from_slice(b"null"),
        }
    }
    out.push(b'}');
    // The type may have been altered since the row was written, so its fields' shapes are only a guess.
    serde_json::from_slice::<IgnoredAny>(&out[start..]).is_ok().then_some(())
}

/// The fields of the record that `text` begins with, and what follows it.
pub fn record_fields(text: &str) -> Option<(Vec<Option<Cow<'_, str>>>, &str)> {
    let (mut fields, mut rest) = (Vec::new(), text.strip_prefix('(')?);
    loop {
        let mut field = None;
        if !rest.starts_with([',', ')']) {
            (*field.get_or_insert_default(), rest) = item(rest, b',', b')')?;
        }
        fields.push(field);
        match rest.strip_prefix(',') {
            Some(further) => rest = further,
            None => return Some((fields, rest.strip_prefix(')')?)),
        }
    }
}

/// Splits off one element or field, without its quotes.
fn item(text: &str, delimiter: u8, closer: u8) -> Option<(Cow<'_, str>, &str)> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (item, after) = text.split_at_checked(memchr::memchr2(delimiter, closer, text.as_bytes())?)?;
        return Some((item.into(), after));
    };
    let mut unescaped = String::new();
    loop {
        let (plain, special) = rest.split_at(memchr::memchr2(b'"', b'\\', rest.as_bytes())?);
        if special.starts_with('"') && !special.starts_with("\"\"") {
            return Some((if unescaped.is_empty() { plain.into() } else { (unescaped + plain).into() }, &special[1..]));
        }
        let mut after = special[1..].chars();
        unescaped.push_str(plain);
        unescaped.push(after.next()?);
        rest = after.as_str();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn rendered(shape: &Shape, text: &str) -> String {
        let mut out = Vec::new();
        write(&mut out, shape, text);
        String::from_utf8(out).unwrap()
    }

    fn pair(first: Shape, second: Shape) -> Shape {
        Shape::Composite(vec![(label("a"), Arc::new(first)), (label("b"), Arc::new(second))])
    }

    #[test]
    fn a_composite_that_no_longer_fits_its_type_is_text() {
        let shape = pair(Shape::Number, Shape::Json);
        assert_eq!(rendered(&shape, "(1,[2])"), r#"{"a":1,"b":[2]}"#);
        for text in ["(1)", "(1,2,3)", "(1,word)", "(x1,2)"] {
            assert_eq!(rendered(&shape, text), format!("\"{text}\""));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn a_composite_is_one_line_of_json_whatever_it_holds(inside in r#"[(){}",\\\n 1aé\[\]=]{0,14}"#) {
            let shape = pair(Shape::Array { element: Arc::new(Shape::Timestamp), delimiter: b',' }, Shape::Json);
            let json = rendered(&shape, &format!("({inside})"));
            prop_assert!(serde_json::from_str::<IgnoredAny>(&json).is_ok() && !json.contains('\n'));
        }
    }
}
