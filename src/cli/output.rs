//! What commands print: results on standard output, remarks on standard error.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use indexmap::IndexMap;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

pub fn say(line: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

pub fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// On standard error, if that is a terminal.
pub fn bar(template: &str) -> ProgressBar {
    ProgressBar::new(0)
        .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    say(&serde_json::to_string(value)?)
}

pub fn table(objects: &[Box<RawValue>]) -> io::Result<()> {
    let rows = objects.iter().map(|object| fields(object)).collect::<io::Result<Vec<_>>>()?;
    let Some(first) = rows.first() else { return say("(none)") };
    let header = first.iter().map(|(name, _)| name.to_uppercase().replace('_', " ")).collect();
    grid(std::iter::once(header).chain(rows.into_iter().map(|row| row.into_iter().map(|(_, cell)| cell).collect())))
}

/// One object, a field to a line.
pub fn record(object: &RawValue) -> io::Result<()> {
    let fields = fields(object)?;
    let width = fields.iter().map(|(name, _)| name.len() + 2).max().unwrap_or(0);
    fields.into_iter().try_for_each(|(name, value)| say(&format!("{:width$}{value}", name.replace('_', " "))))
}

pub fn grid(rows: impl IntoIterator<Item = Vec<String>>) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    say(&table.trim_fmt())
}

fn fields(object: &RawValue) -> io::Result<Vec<(String, String)>> {
    let fields: IndexMap<String, &RawValue> = serde_json::from_str(object.get())?;
    Ok(fields.into_iter().map(|(name, value)| (name, cell(value))).collect())
}

/// Control characters are dropped, so that a stored value cannot drive the terminal.
fn cell(value: &RawValue) -> String {
    let text = serde_json::from_str::<Option<String>>(value.get())
        .map_or_else(|_| value.get().into(), Option::unwrap_or_default);
    text.replace(char::is_control, " ")
}
