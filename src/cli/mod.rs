//! The command line. It calls the SQL API and holds no rules of its own.

mod api;
mod arguments;
mod backfill;
mod catalog;
mod configure;
mod endpoints;
mod entities;
mod events;
mod file;
mod history;
mod import;
mod inspect;
mod logging;
mod output;
mod roles;
mod rows;
mod setup;
mod stored;
mod tail;
mod take_over;
mod variables;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::api::Api;
use self::arguments::{Arguments, Command};
use crate::capture::ReadError;
use crate::console::{Console, OpenError};
use crate::daemon::{self, Stop};
use crate::postgres::{self, Settings};
use crate::store::install;

/// `EX_CONFIG`. The systemd units do not restart after it.
const WRONG_CONFIGURATION: u8 = 78;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Postgres(#[from] postgres::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Daemon(#[from] daemon::Error),
    #[error("{0}")]
    Message(String),
    /// The output has already said why.
    #[error("unhealthy")]
    Unhealthy,
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Postgres(error) => Self::Postgres(error),
            other => Self::Message(other.to_string()),
        }
    }
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Postgres(error) => Self::Postgres(error),
            other => Self::Message(other.to_string()),
        }
    }
}

type Outcome<T = ()> = Result<T, Failure>;

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if error.use_stderr() => {
            let _ = write!(io::stderr(), "{}", without_passwords(error.to_string()));
            return ExitCode::from(if std::env::args_os().any(|word| word == "run") { WRONG_CONFIGURATION } else { 2 });
        }
        Err(help) => help.exit(),
    };
    logging::start(arguments.log_format, arguments.log_level);
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Failure::Io).and_then(|runtime| {
            let outcome = runtime.block_on(execute(arguments));
            // A name look-up that hangs must not hold up the exit.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(Failure::Unhealthy) => ExitCode::FAILURE,
        Err(failure) => {
            let _ = writeln!(io::stderr(), "error: {failure}");
            if matches!(&failure, Failure::Postgres(error) if error.lacks_privilege()) {
                output::note(
                    "  This takes a privilege (see rowcast role grant and docs/roles.md), or is only for the installer.",
                );
            }
            let is_configuration = matches!(
                failure,
                Failure::Postgres(postgres::Error::Configuration(_)) | Failure::Daemon(daemon::Error::Configuration(_))
            );
            ExitCode::from(if is_configuration { WRONG_CONFIGURATION } else { 1 })
        }
    }
}

/// clap quotes the argument that it does not understand, which may be a misplaced URL.
fn without_passwords(mut message: String) -> String {
    for word in std::env::args_os().skip(1) {
        let word = word.to_string_lossy();
        let value = word.split_once('=').filter(|_| word.starts_with("--")).map_or(&*word, |(_, value)| value);
        if value.contains(['@', '?']) || ["password", "SharedAccessKey"].iter().any(|word| value.contains(word)) {
            message = message.replace(value, "…");
        }
    }
    message
}

/// At least one.
fn databases(given: &[String]) -> postgres::Result<Vec<Settings>> {
    let named: Vec<_> = given.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
    if named.is_empty() { vec![""] } else { named }.into_iter().map(Settings::from_environment).collect()
}

async fn execute(Arguments { database, json, command, .. }: Arguments) -> Outcome {
    let settings = || match <[_; 1]>::try_from(databases(&database)?) {
        Ok([only]) => Ok(only),
        Err(_) => Err(postgres::Error::Configuration(
            "only run and console take several databases\n  Name one with --database.".into(),
        )),
    };
    let api = async || Api::connect(&settings()?, json).await;
    match command {
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "rowcast", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Man { folder } => Ok(clap_mangen::generate_to(Arguments::command(), folder)?),
        Command::Init { print_sql: true, allow_all_tables, .. } => {
            Ok(io::stdout().write_all(install::script(allow_all_tables).as_bytes())?)
        }
        Command::Init { source, allow_all_tables, .. } => setup::init(&settings()?, source, allow_all_tables).await,
        Command::Uninstall { discard } => setup::uninstall(&settings()?, discard).await,
        Command::Run { listen } => {
            Ok(daemon::run(&databases(&database)?, listen.as_deref(), Stop::on_signal()?).await?)
        }
        Command::Doctor => inspect::doctor(&settings()?, json).await,
        Command::Recover { answer, above, backfill } => setup::recover(&api().await?, &answer, above, backfill).await,
        Command::Backfill(arguments) => backfill::execute(&api().await?, arguments).await,
        Command::Export => file::export(&api().await?).await,
        Command::Apply { file, dry_run, check, prune } => {
            let changes = file::apply(&api().await?, &file, prune, dry_run || check).await?;
            if check && changes > 0 { Err(Failure::Unhealthy) } else { Ok(()) }
        }
        Command::Import(command) => import::import(&settings()?, command).await,
        Command::TakeOver(arguments) => take_over::take_over(&api().await?, arguments).await,
        Command::Console { port } => {
            let (stop, console) = (Stop::on_signal()?, Console::open(databases(&database)?, port).await?);
            output::say(&console.url)?;
            output::note("Open that address, and keep it to yourself. Press Ctrl-C to stop.");
            Ok(stop.interrupts(console.serve()).await.unwrap_or(Ok(()))?)
        }
        Command::Tail { table } => tail::tail(&settings()?, &table).await,
        Command::Trace(arguments) => rows::trace(&api().await?, arguments).await,
        Command::Erase { table, key } => rows::erase(&api().await?, &table, &key).await,
        Command::Status => inspect::status(&api().await?).await,
        Command::Wait { timeout } => inspect::wait(&api().await?, timeout).await,
        Command::Lanes => api().await?.list("select * from rowcast.lanes order by endpoint, entity", &[]).await,
        Command::Backlog(command) => stored::backlog(&api().await?, command).await,
        Command::Errors(command) => stored::errors(&api().await?, command).await,
        Command::Endpoint(command) => endpoints::endpoint(&api().await?, command).await,
        Command::Listener(command) => endpoints::listener(&api().await?, command).await,
        Command::History(command) => history::history(&api().await?, command).await,
        Command::Activate { activation, filters } => configure::activate(&api().await?, activation, filters).await,
        Command::Deactivate { activation, remove } => configure::deactivate(&api().await?, activation, remove).await,
        Command::Activations { active, inactive } => {
            let query = format!(
                "select * from rowcast.activations where active in (not {inactive}, {active}) order by event, endpoint"
            );
            api().await?.list(&query, &[]).await
        }
        Command::Patterns => api().await?.list("select * from rowcast.patterns order by 1, 2", &[]).await,
        Command::Catalog(arguments) => catalog::catalog(&api().await?, arguments).await,
        Command::Entity(command) => entities::entity(&api().await?, command).await,
        Command::Event(command) => events::event(&api().await?, command).await,
        Command::Subscription(command) => events::subscription(&api().await?, command).await,
        Command::Role(command) => roles::role(&api().await?, command).await,
        Command::Limit(command) => configure::limit(&api().await?, command).await,
        Command::Setting(command) => configure::setting(&api().await?, command).await,
    }
}
