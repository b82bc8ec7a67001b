//! A connector's JSON or a properties file, as names and values. Each name is accounted for, and no error quotes a value.

use std::collections::BTreeMap;

use serde_json::Value;

/// Of `${…}` within `${…}`, and so of circles.
const MOST_DEPTH: usize = 8;
const MOST_VALUE_BYTES: usize = 1 << 20;
/// Debezium Server puts this before the connector's own properties.
const SOURCE: &str = "debezium.source.";
/// The profile that Quarkus runs by default. Its properties override the others.
const PROFILE: &str = "%prod.";

pub struct Properties {
    all: BTreeMap<String, String>,
    /// Those that have yet to be taken, by their names without `SOURCE`.
    left: BTreeMap<String, String>,
}

impl Properties {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let mut all = if text.trim_start().starts_with(['{', '[']) { from_json(text)? } else { from_lines(text)? };
        let of_profile: Vec<_> = all.extract_if(.., |name, _| name.starts_with(PROFILE)).collect();
        all.extend(of_profile.into_iter().map(|(name, value)| (name[PROFILE.len()..].to_owned(), value)));
        let left = all.keys().map(|name| (name.strip_prefix(SOURCE).unwrap_or(name).into(), name.clone())).collect();
        Ok(Self { all, left })
    }

    pub fn names(&self) -> Vec<String> {
        self.left.keys().cloned().collect()
    }

    /// Takes it without looking at its value. False if it is not there.
    pub fn discard(&mut self, name: &str) -> bool {
        self.left.remove(name).is_some()
    }

    /// With its placeholders filled. An empty value counts as none.
    pub fn peek(&self, name: &str) -> Result<Option<String>, String> {
        self.value(name, &|variable| std::env::var(variable).ok())
    }

    pub fn take(&mut self, name: &str) -> Result<Option<String>, String> {
        self.peek(name).inspect(|_| _ = self.discard(name))
    }

    /// Leaves the environment's variables for `apply` to fill, unless they have a default and are not set.
    pub fn take_portable(&mut self, name: &str) -> Result<Option<String>, String> {
        let text = self.left.get(name).map_or("", |full| &self.all[full]);
        let keep = |variable: &str| {
            let falls_back = text.contains(&format!("{variable}:")) && std::env::var_os(variable).is_none();
            (!falls_back).then(|| format!("${{{variable}}}"))
        };
        self.value(name, &keep).inspect(|_| _ = self.discard(name))
    }

    /// In lower case, as Debezium takes any.
    pub fn take_word(&mut self, name: &str) -> Result<Option<String>, String> {
        Ok(self.take(name)?.map(|word| word.to_lowercase()))
    }

    pub fn take_flag(&mut self, name: &str) -> Result<Option<bool>, String> {
        let flag = self.take_word(name)?.map(|word| word.parse());
        flag.transpose().map_err(|_| format!("{name} is neither true nor false"))
    }

    fn value(&self, name: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<String>, String> {
        let Some(full) = self.left.get(name) else { return Ok(None) };
        let filled = self.fill(&self.all[full], variable, 0).map_err(|cause| format!("{name} {cause}"))?;
        Ok(Some(filled.trim().to_owned()).filter(|value| !value.is_empty()))
    }

    /// Knows `${other.property}`, `${VARIABLE}`, `${VARIABLE:default}` and Kafka Connect's `${env:VARIABLE}`.
    fn fill(&self, mut text: &str, variable: &dyn Fn(&str) -> Option<String>, depth: usize) -> Result<String, String> {
        let mut out = String::new();
        while let Some((before, rest)) = text.split_once("${") {
            let end = end_of_placeholder(rest).ok_or("has a ${ without its }")?;
            let inside = rest[..end].strip_prefix("env:").unwrap_or(&rest[..end]);
            let (name, default) = inside.split_once(':').map_or((inside, None), |(name, rest)| (name, Some(rest)));
            // Kafka Connect's providers have lower-case names, and Quarkus's variables have none.
            let is_variable = !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
            let is_provider = is_variable && default.is_some() && name == name.to_lowercase();
            if depth == MOST_DEPTH || out.len() > MOST_VALUE_BYTES {
                return Err("has placeholders that refer to each other without end".into());
            } else if is_provider || name.contains("password") {
                return Err(format!("comes from {name}, which only Debezium can read\n  Write its value in the file."));
            }
            let value = match (self.all.get(name), is_variable.then(|| variable(name)).flatten(), default) {
                (Some(other), ..) => self.fill(other, variable, depth + 1)?,
                (None, Some(value), _) => value,
                (None, None, Some(default)) => self.fill(default, variable, depth + 1)?,
                (None, None, None) => return Err(format!("needs the variable {name}\n  Export it.")),
            };
            out.extend([before, &value]);
            text = &rest[end + 1..];
        }
        Ok(out + text)
    }
}

fn end_of_placeholder(text: &str) -> Option<usize> {
    let mut open = 1;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

/// What Kafka Connect's REST interface takes or gives.
fn from_json(text: &str) -> Result<BTreeMap<String, String>, String> {
    let root: Value = serde_json::from_str(text).map_err(|error| format!("it is not JSON: {error}"))?;
    let config = root.get("config").unwrap_or(&root).as_object().ok_or("it is not one connector's JSON object")?;
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    };
    Ok(config.iter().map(|(name, value)| (name.clone(), text(value))).collect())
}

/// Java's format.
fn from_lines(text: &str) -> Result<BTreeMap<String, String>, String> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut all, mut lines) = (BTreeMap::new(), text.lines().map(str::trim_start).zip(1..));
    while let Some((first, number)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let mut line = first.to_owned();
        while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            line.pop();
            line += lines.next().map_or("", |(next, _)| next);
        }
        // What follows, or a line without a separator, may be the rest of a password.
        if line.trim_end().ends_with('\\') && line.ends_with(char::is_whitespace) {
            return Err(format!("line {number} has white space behind its backslash\n  Take that away."));
        }
        let (name, rest) = line.split_at(line.find(['=', ':', ' ', '\t']).unwrap_or(line.len()));
        let is_spaced = !rest.is_empty() && name.contains('.');
        let value = rest.trim_start().strip_prefix(['=', ':']).or(is_spaced.then_some(rest));
        let value = value.ok_or(format!("line {number} is not NAME=VALUE"))?;
        let value = unescaped(value.trim_start()).ok_or(format!("line {number} has a wrong \\u escape"))?;
        all.insert(name.into(), value);
    }
    Ok(all)
}

fn unescaped(text: &str) -> Option<String> {
    let (mut units, mut characters) = (Vec::new(), text.chars());
    while let Some(character) = characters.next() {
        let character = match (character, (character == '\\').then(|| characters.next()).flatten()) {
            (_, Some('u')) => {
                units.push(u16::from_str_radix(&characters.by_ref().take(4).collect::<String>(), 16).ok()?);
                continue;
            }
            (_, Some('n')) => '\n',
            (_, Some('r')) => '\r',
            (_, Some('t')) => '\t',
            (plain, escaped) => escaped.unwrap_or(plain),
        };
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_continued_lines_escapes_and_placeholders() {
        let text = "\u{feff}# note\r\nbase = caf\\u00e9\r\n\r\ndebezium.source.list: a\\\\.b,\\\r\n   ${base}_${NOT_SET_HERE:${base}}\r\n";
        assert_eq!(Properties::parse(text).unwrap().take("list").unwrap().unwrap(), r"a\.b,café_café");
    }

    #[test]
    fn a_space_separates_and_the_default_profile_overrides() {
        let mut properties = Properties::parse("a.password se:cret\r%prod.b.c=2\rb.c=1").unwrap();
        assert_eq!(properties.names(), ["a.password", "b.c"]);
        assert_eq!(properties.take("b.c").unwrap().unwrap(), "2");
        assert!(Properties::parse("a.password=se\\ \ncret==").is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn whatever_a_file_holds_each_value_is_given_or_refused(text in r"([ab]=(\$\{|\}|[ab:é\\u]|env:){0,9}\n){1,3}") {
            let Ok(mut properties) = Properties::parse(&text) else { return Ok(()) };
            for name in properties.names() {
                prop_assert_eq!(properties.take(&name).is_ok(), !properties.names().contains(&name));
            }
        }
    }
}
