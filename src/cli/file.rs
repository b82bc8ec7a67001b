//! `export` and `apply`: between TOML and the JSON that the SQL API takes, and from an error's path to its line.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::api::Api;
use super::{Failure, Outcome, output, variables};
use crate::postgres::{Error, ServerError};

const MOST_BYTES: u64 = 32 << 20;

pub async fn export(api: &Api) -> Outcome {
    let json: String = api.value("select rowcast.export()::text", &[]).await?;
    if api.json {
        return Ok(output::say(&json)?);
    }
    let text = toml::to_string(&serde_json::from_str::<toml::Table>(&json)?).map_err(io::Error::other)?;
    Ok(io::stdout().write_all(variables::escape(&text).as_bytes())?)
}

/// Returns the number of changes.
pub async fn apply(api: &Api, path: &Path, prune: bool, dry_run: bool) -> Outcome<usize> {
    let name = path.display();
    let text = read(path)?;
    // Only the line's number, because the line may hold a password.
    let mistake = |offset: Option<usize>, cause: &str| {
        let line = offset
            .map(|offset| format!(", line {}", 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()));
        Failure::Message(format!("{name}{}: {cause}\n  Nothing was changed.", line.unwrap_or_default()))
    };
    let malformed = |error: toml::de::Error| mistake(error.span().map(|span| span.start), error.message());
    let mut root = DeTable::parse(&text).map_err(malformed)?;
    variables::fill_table(root.get_mut()).map_err(|(offset, cause)| mistake(Some(offset), &cause))?;
    let config = toml::Table::deserialize(toml::Deserializer::from(root.clone())).map_err(malformed)?;
    let call = format!("select * from rowcast.apply($1::jsonb, {prune}, {dry_run})");
    let changes = api.objects(&call, &[Some(&serde_json::to_string(&config)?)]).await.map_err(|error| match error {
        Error::Server(mut error) => {
            let path = error.detail.take().and_then(|path| serde_json::from_str::<Vec<Value>>(&path).ok());
            error.hint.take_if(|hint| hint.is_empty());
            mistake(path.and_then(|path| locate(root.into_inner(), &path, &error)), &error.to_string())
        }
        other => other.into(),
    })?;
    if api.json {
        output::json(&changes)?;
        return Ok(changes.len());
    }
    for change in &changes {
        output::say(&serde_json::from_str::<Change>(change.get())?.line().replace(char::is_control, " "))?;
    }
    output::say(&match changes.len() {
        0 => "Nothing to change.".into(),
        count if dry_run => format!("Changes that would be made: {count}"),
        count => format!("Changes made: {count}"),
    })?;
    Ok(changes.len())
}

pub fn read(path: &Path) -> Outcome<String> {
    read_text(path).map_err(|error| Failure::Message(format!("cannot read {}: {error}", path.display())))
}

fn read_text(path: &Path) -> io::Result<String> {
    let file = std::fs::File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
    let mut bytes = Vec::new();
    if file.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 > MOST_BYTES {
        return Err(io::Error::other("it is larger than 32 MB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8\n  Save it as UTF-8."))?;
    Ok(text.replace("\r\n", "\n"))
}

/// Where the section at `path` is; or better, the key in it that the error names, by itself or by its value.
fn locate(root: DeTable<'_>, path: &[Value], error: &ServerError) -> Option<usize> {
    let root = Spanned::new(0..0, DeValue::Table(root));
    let section = path.iter().try_fold(&root, |parent, step| match step {
        Value::String(key) => parent.get_ref().get(key.as_str()),
        index => parent.get_ref().get(index.as_u64()? as usize),
    })?;
    let entries = || section.get_ref().as_table().into_iter().flatten();
    let is_quoted =
        |text: &str| ["'", "\""].iter().any(|quote| error.message.contains(&format!("{quote}{text}{quote}")));
    let holds_quoted = |value: &DeValue<'_>| {
        let items = value.as_array().into_iter().flatten().map(Spanned::get_ref);
        items.chain([value]).filter_map(DeValue::as_str).any(is_quoted)
    };
    let is_word =
        |key: &str| !path.is_empty() && error.message.split([' ', '\'']).any(|word| word.eq_ignore_ascii_case(key));
    let named = (entries().find(|(key, _)| is_quoted(key.get_ref())))
        .or_else(|| entries().find(|(_, value)| holds_quoted(value.get_ref())))
        .or_else(|| entries().find(|(key, _)| is_word(key.get_ref())));
    named.map(|(key, _)| key.span().start).or((!path.is_empty()).then(|| section.span().start))
}

#[derive(Deserialize)]
struct Change {
    change: String,
    kind: String,
    name: String,
    before: Value,
    after: Value,
}

impl Change {
    fn line(&self) -> String {
        let (sign, before, after) = (
            match &*self.change {
                "add" => '+',
                "remove" => '-',
                _ => '~',
            },
            &self.before,
            &self.after,
        );
        let shown = |before: &Value, after: &Value| match (before, after) {
            (Value::Null, only) => only.to_string(),
            (only, Value::Null) if sign == '-' => only.to_string(),
            (before, Value::Null) => format!("{before} -> (none)"),
            _ => format!("{before} -> {after}"),
        };
        let keys: BTreeSet<_> =
            [before, after].into_iter().filter_map(Value::as_object).flat_map(|it| it.keys()).collect();
        let differing = keys.into_iter().filter(|key| before[key] != after[key]);
        let details = match &*self.kind {
            "setting" => shown(before, after),
            _ => differing
                .map(|key| format!("{key} = {}", shown(&before[key], &after[key])))
                .collect::<Vec<_>>()
                .join(", "),
        };
        format!("{sign} {} {}{}{details}", self.kind, self.name, if details.is_empty() { "" } else { ": " })
    }
}
