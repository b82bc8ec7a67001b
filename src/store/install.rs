//! Installs and upgrades the schema. Migrations run once each, in order; routines and views are defined anew.

use std::sync::LazyLock;

use ring::digest::{SHA256, digest};

use crate::postgres::{Error, Result, Session};

pub const PUBLICATION: &str = "rowcast";

macro_rules! sql {
    ($($path:literal),* $(,)?) => { &[$(include_str!(concat!("../../sql/", $path, ".sql"))),*] };
}

/// The schema's format is the number of these that it has had. A released one is never edited.
pub const MIGRATIONS: &[&str] = sql![
    "state/001_tables",
    "state/002_trust_and_requests",
    "state/003_patterns_privacy_and_trace",
    "state/004_take_overs",
    "state/005_backfill_groups",
];

/// The routines and views. Each must follow those that PostgreSQL resolves when it is made.
const API: &[&str] = sql![
    "pure/common",
    "pure/catalogs",
    "pure/versions",
    "pure/schemas",
    "internal/common",
    "internal/privileges",
    "internal/signals",
    "internal/leadership",
    "internal/generated",
    "internal/formats",
    "internal/kinds",
    "internal/settings",
    "internal/combinations",
    "internal/endpoints",
    "internal/identity",
    "internal/publishing",
    "internal/postponed",
    "internal/activating",
    "internal/privacy",
    "internal/entities",
    "internal/versions",
    "internal/layouts",
    "internal/routing",
    "internal/renames",
    "internal/alterations",
    "internal/redaction",
    "internal/filters",
    "internal/entitlements",
    "internal/activations",
    "internal/tail",
    "internal/business_events",
    "internal/subscriptions",
    "internal/handlers",
    "internal/scheduled",
    "internal/limits",
    "internal/backfills",
    "internal/chunks",
    "internal/query_trees",
    "internal/view_conditions",
    "internal/ways",
    "internal/view_queries",
    "internal/view_entities",
    "internal/view_routing",
    "internal/documents",
    "internal/dirty_keys",
    "internal/patterns",
    "internal/pattern_tables",
    "internal/roles",
    "internal/storage",
    "internal/shares",
    "internal/held_keys",
    "internal/merges",
    "internal/errors",
    "internal/backlog",
    "internal/history",
    "internal/resends",
    "internal/listeners",
    "internal/trace_storage",
    "internal/keys",
    "internal/trace",
    "internal/erasure",
    "internal/role_sections",
    "internal/export",
    "internal/sections",
    "internal/pruning",
    "internal/configuration",
    "internal/slot",
    "internal/take_over",
    "internal/health",
    "internal/lanes",
    "internal/recovery",
    "internal/uninstall",
    "internal/doctor",
    "internal/metrics",
    "internal/daemon",
    "internal/probes",
    "internal/repair",
    "internal/guard",
    "internal/sweep",
    "boundary",
    "public/views",
    "public/catalog",
    "public/stored",
    "public/calls",
    "public/console",
];

const PREPARE: &str = include_str!("../../sql/install/prepare.sql");
const NEIGHBOURS: &str = include_str!("../../sql/install/neighbours.sql");
const DETACH: &str = include_str!("../../sql/install/detach.sql");
const COMPLETE: &str = include_str!("../../sql/install/complete.sql");
const FINISH: &str = include_str!("../../sql/install/finish.sql");

/// A query for the server settings and privileges that are wrong: severity, code, message, remedy.
pub const PREFLIGHT: &str = include_str!("../../sql/install/preflight.sql");

const NEWER: &str = "the rowcast schema is newer than this rowcast";

/// Tells this binary's SQL from any other's.
pub static API_DIGEST: LazyLock<String> = LazyLock::new(|| {
    hex::encode(digest(&SHA256, [&MIGRATIONS.concat(), &API.concat(), COMPLETE, FINISH].concat().as_bytes()))
});

/// Installs or upgrades everything but the slot. It must run in one transaction, and can run again.
pub fn script(allow_all_tables: bool) -> String {
    let allowance = if allow_all_tables { "set local rowcast.allow_all_tables = on;\n" } else { "" };
    let (format, release, api, is_newer) = (MIGRATIONS.len(), env!("CARGO_PKG_VERSION"), &*API_DIGEST, is_newer());
    let migrate = |(applied, migration)| {
        format!(
            "if (select format from rowcast._version) <= {applied} then\n\
             execute $migration$\n{migration}$migration$;\nend if;\n"
        )
    };
    let migrations: String = MIGRATIONS.iter().enumerate().map(migrate).collect();
    let definitions = API.join("\n");
    format!(
        "-- rowcast {release}. Run this in one transaction. Then, in another: select rowcast.create_slot();
{allowance}{PREPARE}
do $install$ begin
if (select {is_newer} from rowcast._version) then
    raise exception '{NEWER}' using hint = 'Upgrade rowcast.';
elsif (select api from rowcast._version) = '{api}' and to_regclass('rowcast._leader') is not null then
    -- All is current, so the daemon need not be held up.
    if exists (select from rowcast._leader) then return; end if;
end if;
if (select format from rowcast._version) < {format} then
execute $neighbours$\n{NEIGHBOURS}$neighbours$;
end if;
execute $detach$\n{DETACH}$detach$;
{migrations}
execute $api$\n{definitions}\n{COMPLETE}$api$;
end $install$;
{FINISH}
update rowcast._version set format = {format}, release = '{release}', api = '{api}';
"
    )
}

fn is_newer() -> String {
    let release = concat!(
        env!("CARGO_PKG_VERSION_MAJOR"),
        ",",
        env!("CARGO_PKG_VERSION_MINOR"),
        ",",
        env!("CARGO_PKG_VERSION_PATCH")
    );
    format!(
        "format > {} or string_to_array(split_part(release, '-', 1), '.')::int[] > '{{{release}}}'",
        MIGRATIONS.len()
    )
}

pub async fn is_installed(session: &Session) -> Result<bool> {
    let exists = "select from pg_tables where schemaname = 'rowcast' and tablename = '_version'";
    Ok(session.query_typed_opt(exists, &[]).await?.is_some())
}

/// Fails, with the remedy, unless the server and the role can run rowcast.
pub async fn preflight(session: &Session) -> Result<()> {
    let failures = session.query_typed(PREFLIGHT, &[]).await?;
    let lines = failures
        .iter()
        .map(|row| Ok(format!("{}\n  {}", row.try_get::<_, &str>("message")?, row.try_get::<_, &str>("remedy")?)));
    match lines.collect::<Result<Vec<_>>>()? {
        lines if lines.is_empty() => Ok(()),
        lines => Err(Error::Configuration(lines.join("\n"))),
    }
}

pub async fn apply(session: &Session, allow_all_tables: bool) -> Result<()> {
    // One simple query is one transaction.
    Ok(session.batch_execute(&script(allow_all_tables)).await?)
}

/// An installation that goes when the last tail ends.
pub async fn apply_for_tails(session: &Session) -> Result<()> {
    Ok(session.batch_execute(&(script(false) + "update rowcast._installation set only_for_tails = true")).await?)
}

/// Fails, with the remedy, unless the schema is the one that this binary installs.
pub async fn require_current(session: &Session) -> Result<()> {
    let refuse = |message: String| Err(Error::Configuration(message));
    if !is_installed(session).await? {
        return refuse(format!(
            "rowcast is not installed in database {}\n  Run: rowcast init",
            session.settings.database
        ));
    }
    let row =
        session.query_typed_one(&format!("select {}, format, api from rowcast._version", is_newer()), &[]).await?;
    if row.try_get(0)? {
        refuse(format!("{NEWER}\n  Upgrade rowcast."))
    } else if (row.try_get(1)?, row.try_get(2)?) != (MIGRATIONS.len() as i32, API_DIGEST.clone()) {
        refuse("the rowcast schema is from another release\n  Upgrade it by running: rowcast init".into())
    } else {
        Ok(())
    }
}
