//! What a request says, and how that reaches SQL: as one JSON parameter, so that no user's text is ever in a statement.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::record::Record;
use crate::postgres::Result;
use crate::store::api::Api;

pub const PAGE_ROWS: usize = 50;
/// One more than is shown, which tells whether there is a next page.
const PAGED: &str = "limit PAGE_ROWS + 1 offset coalesce({skip}::bigint, 0)";

/// A query string or a form, without its empty fields.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "BTreeMap<String, String>")]
pub struct Fields(BTreeMap<String, String>);

impl From<BTreeMap<String, String>> for Fields {
    fn from(mut all: BTreeMap<String, String>) -> Self {
        all.retain(|_, value| !value.is_empty());
        Self(all)
    }
}

impl Fields {
    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", String::as_str)
    }

    pub fn set(&mut self, name: impl Into<String>, value: impl Into<String>) {
        match (name.into(), value.into()) {
            (name, value) if value.is_empty() => self.0.remove(&name),
            (name, value) => self.0.insert(name, value),
        };
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<String>) -> Self {
        self.set(name, value);
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }

    /// An object's members become `name.member`, as a form has them.
    pub fn add(&mut self, record: &Record) {
        for name in record.names() {
            match record.pairs(name) {
                pairs if pairs.is_empty() => {
                    self.set(name, if record.is(name, "false") { String::new() } else { record.text(name) })
                }
                pairs => pairs.into_iter().for_each(|(member, value)| self.set(format!("{name}.{member}"), value)),
            }
        }
    }

    pub fn trim(&mut self, is_typed: impl Fn(&str) -> bool) {
        self.0.iter_mut().filter(|(name, _)| is_typed(name)).for_each(|(_, value)| *value = value.trim().into());
        self.0.retain(|_, value| !value.is_empty());
    }

    pub fn query_string(&self) -> String {
        self.iter().map(|(name, value)| format!("{}={}", encoded(name), encoded(value))).collect::<Vec<_>>().join("&")
    }

    /// A title or a message, with each `{name}` filled.
    pub fn fill(&self, text: &str) -> String {
        replace_names(text, |name| self.get(name).into())
    }

    pub fn fill_link(&self, link: &str) -> String {
        replace_names(link, |name| encoded(self.get(name)))
    }

    pub fn json(&self) -> String {
        serde_json::Value::from_iter(self.0.clone()).to_string()
    }

    pub async fn query(&self, api: &Api, query: &str) -> Result<Vec<Record>> {
        let objects = api.objects(&statement(query), &[Some(&self.json())]).await?;
        Ok(objects.iter().map(|object| serde_json::from_str(object.get())).collect::<Result<_, _>>()?)
    }
}

fn encoded(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// `{name}` reads a field as text. Of the fields `name.MEMBER`, `{name[]}` is an array of the members and `{name.*}` an
/// object of their values.
pub fn statement(text: &str) -> String {
    let members = |name: &str| {
        let start = name.len() + 2;
        format!("select substr(key, {start}), value from jsonb_each_text($1::jsonb) where key ^@ '{name}.'")
    };
    let text = text.replace("PAGED", PAGED).replace("PAGE_ROWS", &PAGE_ROWS.to_string());
    replace_names(&text, |name| match (name.strip_suffix("[]"), name.strip_suffix(".*")) {
        (Some(name), _) => format!("array(select member from ({}) members (member))", members(name)),
        (_, Some(name)) => {
            format!("(select jsonb_object_agg(member, value) from ({}) members (member))", members(name))
        }
        _ => format!("($1::jsonb ->> '{name}')"),
    })
}

/// Braces that follow a quote are an array of SQL's.
fn replace_names(text: &str, value: impl Fn(&str) -> String) -> String {
    let is_name =
        |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_lowercase() || b"_[].*".contains(&byte));
    let piece = |piece: &str| match piece.strip_suffix('}').and_then(|piece| piece.rsplit_once('{')) {
        Some((before, name)) if is_name(name) && !before.ends_with('\'') => format!("{before}{}", value(name)),
        _ => piece.into(),
    };
    text.split_inclusive('}').map(piece).collect()
}
