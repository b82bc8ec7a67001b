//! Which tables and columns Debezium captures, as entities and activations.
//!
//! Its lists are regular expressions, so they are matched against the database. One that a pattern can stand for becomes
//! that pattern, and so covers later tables too, unless that could send a column which Debezium keeps private.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::json;
use toml::{Table as Section, Value};

use super::{Import, Problem};
use crate::postgres::one_line;
use crate::store::api::Api;

const LISTS: [&str; 3] = ["schema", "table", "column"];

/// Each list's expressions, by its property's name or its mask.
type Lists = BTreeMap<String, Vec<String>>;

#[derive(Deserialize)]
struct Captured {
    /// `None` if there is no such publication.
    is_of_all_tables: Option<bool>,
    tables: Vec<Table>,
    /// The names of the tables that it does not capture.
    others: Vec<String>,
    /// Those that match nothing, each with its list.
    idle_expressions: Vec<String>,
}

#[derive(Deserialize)]
struct Table {
    schema: String,
    /// With its schema, as Debezium matches it.
    name: String,
    quoted: String,
    has_full_identity: bool,
    has_row_filter: bool,
    /// It is a partition, inherits or is inherited from. A pattern would send its changes as its root's.
    has_relatives: bool,
    columns: Vec<Column>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    is_key: bool,
    is_excluded: bool,
    is_included: bool,
    mask: Option<String>,
}

pub struct Selection {
    pub entities: Section,
    /// Each a table or a pattern, and what that excludes.
    pub activations: Vec<(String, Vec<String>)>,
    pub is_of_all_tables: bool,
    pub would_capture_rowcast: bool,
}

impl Import {
    pub(super) async fn select(&mut self, api: &Api, publication: &str) -> Result<Selection, Problem> {
        let lists = self.lists()?;
        let (mut given, mut each) = (serde_json::Map::new(), Vec::new());
        for (name, expressions) in &lists {
            each.extend(expressions.iter().map(|it| json!({"list": name, "written": it, "whole": any_of([it])})));
            let whole = any_of(expressions);
            let check = api.call("select '' ~* $1", &[Some(&whole)]).await;
            check.map_err(|error| format!("cannot read the list {name}: {}", one_line(error)))?;
            given.insert(name.clone(), whole.into());
        }
        given.insert("expressions".into(), each.into());
        given.insert("publication".into(), publication.into());
        given.insert("via_root".into(), self.properties.take_flag("publish.via.partition.root")?.into());
        let given = serde_json::Value::from(given).to_string();
        let json: String = api.value(include_str!("tables.sql"), &[Some(&given)]).await.map_err(one_line)?;
        let Captured { is_of_all_tables, mut tables, mut others, idle_expressions } =
            serde_json::from_str(&json).map_err(|error| error.to_string())?;

        let would_capture_rowcast = tables.extract_if(.., |table| table.schema == "rowcast").count() > 0;
        for Table { name, .. } in tables.extract_if(.., |table| table.has_row_filter) {
            self.note(format!("{name} is left out, as the publication filters its rows. Activate it with matching."));
            others.push(name);
        }
        for expression in idle_expressions {
            self.note(format!("Nothing in this database matches {expression}"));
        }
        if tables.is_empty() {
            return Err("it captures no table of this database\n  Give --database the one that Debezium reads.".into());
        }
        let patterns = if is_of_all_tables == Some(false) { Vec::new() } else { patterns(&lists, &tables, &others) };
        let is_covered = |table: &&Table| patterns.iter().any(|(pattern, _)| matches(pattern, &table.name));
        let named: Vec<_> =
            tables.iter().filter(|it| !is_covered(it)).map(|it| (it.quoted.clone(), Vec::new())).collect();
        if !named.is_empty() && !lists.get("table.include.list").is_some_and(|list| list.iter().all(|it| is_plain(it)))
        {
            self.note("Tables that are activated by name are those that match today. Activate later ones yourself.");
        }
        Ok(Selection {
            entities: tables
                .iter()
                .filter_map(|table| Some((table.quoted.clone(), self.entity(table)?.into())))
                .collect(),
            activations: patterns.into_iter().chain(named).collect(),
            is_of_all_tables: is_of_all_tables == Some(true),
            would_capture_rowcast,
        })
    }

    fn lists(&mut self) -> Result<Lists, Problem> {
        let mut lists = Lists::new();
        let mut add = |name: &str, text: Option<String>| {
            text.into_iter().for_each(|text| lists.entry(name.into()).or_default().extend(split(&text)));
        };
        for (kind, (sense, former)) in
            LISTS.iter().flat_map(|kind| [("include", "whitelist"), ("exclude", "blacklist")].map(|it| (kind, it)))
        {
            let name = format!("{kind}.{sense}.list");
            add(&name, self.properties.take(&name)?);
            add(&name, self.properties.take(&format!("{kind}.{former}"))?);
        }
        for name in self.properties.names() {
            // The name of a hash's property holds its salt.
            let (mask, note) = match name.split('.').collect::<Vec<_>>()[..] {
                ["column", "mask", "hash", ..] => {
                    ("hash", "Hashes will differ from Debezium's. Give the daemon the secret mask.")
                }
                ["column", "mask", "with", _, "chars"] => {
                    ("redact", "A redacted value is **** whatever its mask's length was.")
                }
                ["column", "truncate", "to", _, "chars"] => {
                    ("redact", "Truncated columns are redacted. If they are not private, take their masks away.")
                }
                _ => continue,
            };
            add(
                mask,
                self.properties.take(&name).map_err(|_| "a mask's list has a placeholder that cannot be filled")?,
            );
            self.note(note);
        }
        Ok(lists)
    }

    /// `None` if the defaults do.
    fn entity(&mut self, table: &Table) -> Option<Section> {
        let mut section = Section::new();
        let (key, others): (Vec<_>, Vec<_>) = table.columns.iter().partition(|column| column.is_key);
        if !table.has_full_identity && !key.is_empty() {
            section.insert("old_row".into(), "key".into());
        }
        let is_hashed = |column: &&&Column| column.mask.as_deref() == Some("hash");
        let is_private = |it: &&&Column| it.is_excluded || !it.is_included || it.mask.is_some();
        for Column { name, .. } in key.iter().filter(|it| is_private(it) && !is_hashed(it)) {
            self.note(format!(
                "{}.{name} is sent unmasked, also in the value, since it is part of the key.",
                table.name
            ));
        }
        let names = |columns: Vec<&&Column>| Value::from(columns.iter().map(|it| &*it.name).collect::<Vec<_>>());
        let is_sent = |column: &&&Column| column.is_included && !column.is_excluded;
        if others.iter().any(|column| !column.is_included) {
            section.insert("included_columns".into(), names(key.iter().chain(others.iter().filter(is_sent)).collect()));
        } else if !others.iter().all(|column| is_sent(&column)) {
            section.insert("excluded_columns".into(), names(others.iter().filter(|it| it.is_excluded).collect()));
        }
        let masks: Section = key
            .iter()
            .filter(is_hashed)
            .chain(others.iter().filter(is_sent))
            .filter_map(|it| Some((it.name.clone(), it.mask.clone()?.into())))
            .collect();
        section.extend((!masks.is_empty()).then(|| ("masked_columns".into(), masks.into())));
        (!section.is_empty()).then_some(section)
    }
}

/// Each with what it excludes.
fn patterns(lists: &Lists, tables: &[Table], others: &[String]) -> Vec<(String, Vec<String>)> {
    let list = |name: &str| lists.get(name).into_iter().flatten();
    let may_hide_later_columns = lists.contains_key("column.include.list")
        || !["column.exclude.list", "redact", "hash"].into_iter().flat_map(list).all(|it| is_plain(it));
    let excluding: Option<Vec<_>> = list("table.exclude.list").map(|it| as_pattern(it)).collect();
    let Some(excluding) = excluding.filter(|_| !may_hide_later_columns) else { return Vec::new() };
    let schemas: BTreeSet<_> = tables.iter().map(|table| &table.schema).collect();
    let candidates: Vec<_> = match lists.get("table.include.list") {
        Some(expressions) => expressions.iter().filter_map(|it| as_pattern(it)).collect(),
        None => schemas.iter().filter_map(|schema| as_pattern(&format!(r"{schema}\..*"))).collect(),
    };
    let stands_for_its_expression = |pattern: &String| {
        pattern.contains('*')
            && pattern.split_once('.').is_some_and(|(own, _)| schemas.iter().any(|it| it.eq_ignore_ascii_case(own)))
            && !tables.iter().any(|table| table.has_relatives && matches(pattern, &table.name))
            && others.iter().all(|name| !matches(pattern, name) || excluding.iter().any(|it| matches(it, name)))
    };
    candidates.into_iter().filter(stands_for_its_expression).map(|pattern| (pattern, excluding.clone())).collect()
}

/// At the commas that are neither escaped nor in brackets.
fn split(list: &str) -> Vec<String> {
    let (mut items, mut depth, mut is_escaped) = (vec![String::new()], 0, false);
    for character in list.chars() {
        match character {
            ',' if depth == 0 && !is_escaped => items.push(String::new()),
            _ => items.last_mut().into_iter().for_each(|item| item.push(character)),
        }
        if !is_escaped {
            depth += i32::from("([{".contains(character)) - i32::from(")]}".contains(character));
        }
        is_escaped = character == '\\' && !is_escaped;
    }
    items.iter().map(|item| item.trim().replace(r"\,", ",")).filter(|item| !item.is_empty()).collect()
}

fn any_of<'a>(expressions: impl IntoIterator<Item = &'a String>) -> String {
    format!("^(?:{})$", expressions.into_iter().map(|it| for_postgres(it)).collect::<Vec<_>>().join("|"))
}

/// Java's expressions are PostgreSQL's, but for `\Q…\E`, `\b` and a flag for what Debezium does anyway.
fn for_postgres(expression: &str) -> String {
    let mut out = String::new();
    for (index, piece) in expression.split(r"\Q").enumerate() {
        let (literal, rest) = if index == 0 { ("", piece) } else { piece.split_once(r"\E").unwrap_or((piece, "")) };
        for character in literal.chars() {
            out.extend(character.is_ascii_punctuation().then_some('\\').into_iter().chain([character]));
        }
        out += &rest.replace("(?i)", "").replace(r"\b", r"\y");
    }
    out
}

/// People write `.` for the dot before a table's name, and so `sales.*` for a schema's tables.
fn as_pattern(expression: &str) -> Option<String> {
    let bare = expression.trim_start_matches('^').trim_end_matches('$').replace("(.*)", ".*").replace(r"\.", "\0");
    let pattern = match bare.strip_suffix(".*") {
        Some(schema) if !schema.contains(['.', '\0']) => format!("{schema}.*"),
        _ => bare.replace(".*", "\u{1}").replace('*', "?").replace('\u{1}', "*").replace('\0', "."),
    };
    let is_simple = pattern.chars().all(|it| it.is_alphanumeric() || "_.*".contains(it));
    (is_simple && pattern.matches('.').count() == 1 && !pattern.starts_with('.')).then_some(pattern)
}

/// Whether it names one table or column.
fn is_plain(expression: &str) -> bool {
    expression.replace(r"\.", ".").trim_matches(['^', '$']).chars().all(|it| it.is_alphanumeric() || "_.".contains(it))
}

fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_lowercase(), name.to_lowercase());
    if pattern == name {
        return true;
    }
    let mut pieces = pattern.split('*');
    let ends =
        name.strip_prefix(pieces.next().unwrap_or_default()).and_then(|rest| rest.strip_suffix(pieces.next_back()?));
    ends.and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_expression_that_a_pattern_can_stand_for_becomes_one() {
        for (expression, pattern) in [
            ("sales.*", Some("sales.*")),
            (r"^sales\.(.*)$", Some("sales.*")),
            (r"sales.tmp_.*", Some("sales.tmp_*")),
            (r".*\.log", Some("*.log")),
            (r"sales\.orders*", None),
            (r"sales\.(a|b)", None),
            (r"sales\.t\d+", None),
            (".*", None),
        ] {
            assert_eq!(as_pattern(expression).as_deref(), pattern, "{expression}");
        }
        assert_eq!(split(r"a{1,2}, b\,c ,,(d,e)"), ["a{1,2}", "b,c", "(d,e)"]);
    }
}
