//! `import debezium`: a connector's settings as rowcast's configuration file.
//!
//! Every property either shapes that file or is named in its comments. Only the values that shape it are printed, and
//! no password is among those.

mod properties;
mod sink;
mod tables;

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Subcommand;
use toml::{Table, Value};

use self::properties::Properties;
use self::tables::Selection;
use super::{Failure, Outcome, file, output};
use crate::postgres::{Session, Settings};
use crate::store::api::Api;

/// The starts of the names of properties that only run Debezium, or that rowcast does without being told.
const NOT_NEEDED: &[&str] = &[
    "name",
    "tasks.max",
    "plugin.name",
    "database.",
    "driver.",
    "slot.",
    "publication.",
    "offset.",
    "schema.history.",
    "snapshot.",
    "incremental.snapshot.",
    "signal.",
    "heartbeat.",
    "status.update.",
    "max.batch.",
    "max.queue.",
    "poll.interval.",
    "retriable.",
    "errors.",
    "quarkus.",
    "config.providers",
    "debezium.sink.rabbitmq.ackTimeout",
    "debezium.sink.rabbitmq.deliveryMode",
    "debezium.sink.kafka.producer.key.serializer",
    "debezium.sink.kafka.producer.value.serializer",
];

#[derive(Subcommand)]
pub enum ImportCommand {
    /// Read a PostgreSQL connector's JSON, or Debezium Server's properties, and match its lists against the database
    Debezium {
        /// - for standard input
        file: PathBuf,
        /// The name of the endpoint that takes its place
        #[arg(long, default_value = "debezium")]
        endpoint: String,
    },
}

type Problem = String;

struct Import {
    properties: Properties,
    /// Otherwise a Kafka Connect worker runs it, and has settings of its own.
    is_server: bool,
    notes: Vec<String>,
}

pub async fn import(settings: &Settings, ImportCommand::Debezium { file, endpoint }: ImportCommand) -> Outcome {
    let mistake = |cause| Failure::Message(format!("{}: {cause}", file.display()));
    let properties = Properties::parse(&file::read(&file)?).map_err(mistake)?;
    let is_server = properties.names().iter().any(|name| name.starts_with("debezium."));
    let (api, import) =
        (Api { session: Session::connect(settings).await? }, Import { properties, is_server, notes: Vec::new() });
    let (remarks, config) = import.translate(&api, &endpoint).await.map_err(mistake)?;
    for remark in remarks.iter().map(|remark| remark.replace(char::is_control, " ")) {
        output::say(format!("# {remark}").trim_end())?;
        if !io::stdout().is_terminal() {
            output::note(&remark);
        }
    }
    Ok(output::say(&format!("\n{}", toml::to_string(&config).map_err(io::Error::other)?.trim_end()))?)
}

impl Import {
    fn note(&mut self, note: impl Into<String>) {
        self.notes.extend(Some(note.into()).filter(|note| !self.notes.contains(note)));
    }

    /// The remarks, and the configuration.
    async fn translate(mut self, api: &Api, name: &str) -> Result<(Vec<String>, Table), Problem> {
        if !self.properties.take("connector.class")?.is_some_and(|class| class.ends_with("PostgresConnector")) {
            return Err(
                "its connector.class is not Debezium's PostgresConnector\n  Give JSON or a properties file.".into()
            );
        }
        let slot = self.properties.take("slot.name")?.unwrap_or("debezium".into());
        let publication = self.properties.take("publication.name")?.unwrap_or("dbz_publication".into());
        if self.properties.take_flag("slot.drop.on.stop")? == Some(true) {
            self.note("Turn slot.drop.on.stop off first, or Debezium drops the slot that rowcast goes on from.");
        }
        if let Ok(Some(database)) = self.properties.peek("database.dbname")
            && database != api.session.settings.database
        {
            self.note(format!("Debezium reads the database {database}, and its lists were matched against another."));
        }
        let mut endpoint = self.endpoint()?;
        endpoint.insert("take_over".into(), slot.clone().into());
        let (events, selection) = (self.events()?, self.select(api, &publication).await?);
        let mut remarks = steps(&selection, &format!("{slot} {name} --publication {publication}"));

        let activation = |(entity, excluding): (String, Vec<String>)| {
            let keys = [("entity", entity.into()), ("endpoint", name.into()), ("events", events.clone())];
            let excluding = (!excluding.is_empty()).then(|| ("excluding", excluding.into()));
            keys.into_iter().chain(excluding).map(|(key, value)| (key.into(), value)).collect::<Table>()
        };
        let config = Table::from_iter([
            ("endpoints".into(), Table::from_iter([(name.into(), endpoint.into())]).into()),
            ("entities".into(), selection.entities.into()),
            ("activations".into(), selection.activations.into_iter().map(activation).collect::<Vec<_>>().into()),
        ]);
        let is_not_needed = |name: &String| NOT_NEEDED.iter().any(|start| name.starts_with(start));
        let (not_needed, unmatched) = self.properties.names().into_iter().map(without_salt).partition(is_not_needed);
        for (heading, lines) in [("Mind:", self.notes), ("No counterpart:", unmatched), ("Not needed:", not_needed)] {
            remarks.extend((!lines.is_empty()).then(|| [String::new(), heading.into()]).into_iter().flatten());
            remarks.extend(lines.iter().map(|line| format!("  {line}")));
        }
        Ok((remarks, config))
    }

    fn events(&mut self) -> Result<Value, Problem> {
        let skipped = self.properties.take_word("skipped.operations")?.unwrap_or("t".into());
        let all = [("c", "created"), ("u", "updated"), ("d", "deleted"), ("t", "truncated")];
        let sent = all.into_iter().filter(|(letter, _)| skipped.split(',').all(|it| it.trim() != *letter));
        Ok(sent.map(|(_, event)| event).collect::<Vec<_>>().into())
    }
}

fn without_salt(name: String) -> String {
    name.split_once(".salt.").map_or(name.clone(), |(start, _)| format!("{start}.salt.…"))
}

fn steps(selection: &Selection, take_over: &str) -> Vec<String> {
    let init: &[&str] = match (selection.is_of_all_tables, selection.would_capture_rowcast) {
        (false, _) => &["rowcast init"],
        (true, false) => &["rowcast init --allow-all-tables    (Debezium's lists leave rowcast's tables out)"],
        (true, true) => &[
            "rowcast init    (Debezium would send rowcast's own tables, since its publication is FOR ALL TABLES.",
            "                 So init prints the SQL that narrows it. Run that, and init again.)",
        ],
    };
    let rest = ["rowcast apply THIS_FILE".into(), format!("rowcast take-over {take_over}    (while the daemon runs)")];
    let steps = init.iter().map(ToString::to_string).chain(rest).map(|step| format!("  {step}"));
    ["Leave Debezium running, and:".to_owned()].into_iter().chain(steps).collect()
}
