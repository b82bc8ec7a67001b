//! What every connection does after its login: makes sure that its session is its own, and sets what rowcast relies on.
//!
//! The settings go in the startup message too, where they cover the first statement and outlast a `RESET`. But a proxy
//! may drop that, and a role or a database may set anything. Nothing is set until a pooler is ruled out, since the
//! application would inherit it.

use std::fmt::Display;
use std::time::Instant;

use postgres_protocol::escape::escape_literal;

use super::{Error, Result, Settings};

const SETTINGS: [(&str, &str); 16] = [
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("TimeZone", "UTC"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "1"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("quote_all_identifiers", "off"),
    ("standard_conforming_strings", "on"),
    ("array_nulls", "on"),
    ("default_transaction_isolation", "read committed"),
    ("client_min_messages", "warning"),
    ("exit_on_error", "off"),
    ("jit", "off"),
];

/// An older server would refuse a startup message that names one of these.
const NEWER_SETTINGS: [(&str, &str); 2] = [("transaction_timeout", "0"), ("idle_session_timeout", "0")];

/// Set only in the startup message, to show whether that arrived whole.
const MARK: &str = "rowcast.startup";

/// The settings in which the kinds of connection differ.
#[derive(Clone, Copy)]
pub struct Purpose<'a> {
    pub search_path: &'a str,
    pub client_encoding: &'a str,
    /// Whether to keep TCP's window small if the server is near enough to fill it many times over.
    pub limits_window: bool,
}

impl<'a> Purpose<'a> {
    /// The startup message's `options`. Those that come later win.
    pub fn options(self, settings: &Settings) -> String {
        let own = SETTINGS.into_iter().chain([("search_path", self.search_path), (MARK, "on")]);
        own.fold(settings.options.clone(), |all, (name, value)| {
            format!("{all} -c {name}={}", value.replace(' ', "\\ "))
        })
    }

    fn settings(self, application_name: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let own = [
            ("search_path", self.search_path),
            ("client_encoding", self.client_encoding),
            ("application_name", application_name),
        ];
        NEWER_SETTINGS.into_iter().chain(SETTINGS).chain(own)
    }
}

pub trait LoggedIn: Send {
    /// The values of a statement's one row, with an empty text for a null.
    fn row(&mut self, statement: &str) -> impl Future<Output = Result<Vec<String>>> + Send;
}

pub fn pooled(server: impl Display) -> Error {
    Error::Configuration(format!(
        "{server} is a connection pooler such as PgBouncer, and rowcast needs sessions of its own\n  \
         Connect to PostgreSQL's own host and port."
    ))
}

pub enum Origin {
    /// Its backend was there before it was dialled.
    Pooled,
    /// Something on the way dropped its startup parameters. That may be a pooler which had no backend to spare.
    Doubtful {
        pid: String,
    },
    Direct,
}

pub async fn origin(connection: &mut impl LoggedIn, dialled_at: Instant) -> Result<Origin> {
    let statement = format!(
        "select pg_catalog.current_setting('{MARK}', true), \
                extract(epoch from pg_catalog.clock_timestamp() operator(pg_catalog.-) backend_start), pid \
         from pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())"
    );
    Ok(match &connection.row(&statement).await?[..] {
        [_, age, _] if age.parse().is_ok_and(|age: f64| age > dialled_at.elapsed().as_secs_f64()) => Origin::Pooled,
        [mark, _, pid] if mark != "on" => Origin::Doubtful { pid: pid.clone() },
        _ => Origin::Direct,
    })
}

/// Returns whether the next statement found the same backend with the same settings.
pub async fn apply(connection: &mut impl LoggedIn, settings: &Settings, purpose: Purpose<'_>) -> Result<bool> {
    // PostgreSQL keeps only ASCII of it, and the database's encoding may lack the rest.
    let application_name = settings.application_name.replace(|character: char| !character.is_ascii(), "?");
    let mut set = String::from("select pg_catalog.pg_backend_pid()");
    let mut check = set.clone();
    for (name, value) in purpose.settings(&application_name) {
        let (current, value) = (format!("pg_catalog.current_setting('{name}', true)"), escape_literal(value));
        set += &format!(", case when {current} is not null then pg_catalog.set_config('{name}', {value}, false) end");
        check += &format!(", {current}");
    }
    Ok(connection.row(&set).await? == connection.row(&check).await?)
}
