//! A row of a query, as the templates want it.

use indexmap::IndexMap;
use indicatif::{HumanBytes, HumanCount};
use serde::Deserialize;
use serde_json::value::RawValue;

/// The pages' queries cut a payload one character later.
const MOST_SHOWN: usize = 100_000;

#[derive(Default, Deserialize)]
pub struct Record(IndexMap<String, Box<RawValue>>);

impl Record {
    pub fn parse<'a, T: Deserialize<'a> + Default>(&'a self, name: &str) -> T {
        self.0.get(name).and_then(|value| serde_json::from_str(value.get()).ok()).unwrap_or_default()
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    /// Empty if there is no such field.
    pub fn json(&self, name: &str) -> String {
        self.0.get(name).map(|value| value.get().into()).unwrap_or_default()
    }

    /// Text that is JSON, or the start of it.
    pub fn indented(&self, name: &str) -> String {
        let text = self.text(name);
        if text.chars().count() > MOST_SHOWN { text + "…" } else { indented(&text) }
    }

    /// Empty for null.
    pub fn text(&self, name: &str) -> String {
        self.0.get(name).and_then(|value| crate::model::json_text(value.get())).unwrap_or_default().into()
    }

    /// The text, or `absent` for null.
    pub fn or(&self, name: &str, absent: &str) -> String {
        if self.has(name) { self.text(name) } else { absent.into() }
    }

    pub fn is(&self, name: &str, text: &str) -> bool {
        self.text(name) == text
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !matches!(value.get(), "null" | "false" | "[]" | "{}"))
    }

    pub fn number(&self, name: &str) -> f64 {
        self.parse(name)
    }

    pub fn count(&self, name: &str) -> HumanCount {
        HumanCount(self.number(name) as u64)
    }

    pub fn bytes(&self, name: &str) -> HumanBytes {
        HumanBytes(self.number(name) as u64)
    }

    /// A timestamp, to the second.
    pub fn time(&self, name: &str) -> String {
        self.text(name).replacen('T', " ", 1).chars().take("2027-01-02 15:04:05".len()).collect()
    }

    /// An interval, as in 1h 5m.
    pub fn span(&self, name: &str) -> String {
        let text = self.text(name);
        text.parse::<jiff::Span>().map_or(text, |span| format!("{span:#}"))
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        self.parse(name)
    }

    pub fn records(&self, name: &str) -> Vec<Self> {
        self.parse(name)
    }

    /// An object's names, and its values as text.
    pub fn pairs(&self, name: &str) -> Vec<(String, String)> {
        let object: Self = self.parse(name);
        object.0.keys().map(|name| (name.clone(), object.text(name))).collect()
    }
}

/// A member to a line, two objects deep. The values stay as they are written.
pub fn indented(json: &str) -> String {
    fn within(json: &str, depth: usize) -> String {
        match serde_json::from_str::<IndexMap<String, &RawValue>>(json) {
            Ok(members) if depth < 2 && !members.is_empty() => {
                let indent = "  ".repeat(depth);
                let line = |(name, value): (String, &RawValue)| {
                    format!("{indent}  {}: {}", serde_json::Value::from(name), within(value.get(), depth + 1))
                };
                format!("{{\n{}\n{indent}}}", members.into_iter().map(line).collect::<Vec<_>>().join(",\n"))
            }
            _ => json.into(),
        }
    }
    within(json, 0)
}
