//! Installs and upgrades the schema. Migrations run once each, in order; the API is reapplied whole.

use std::fmt::Write;

use ring::digest::{SHA256, digest};

use crate::postgres::{Error, Result, Session};

pub const PUBLICATION: &str = "rowcast";

const MIGRATIONS: [&str; 1] = [include_str!("../../sql/migrations/001_tables.sql")];

/// A view must follow what it uses.
const API: &[&str] = &[
    include_str!("../../sql/api/common.sql"),
    include_str!("../../sql/api/kinds.sql"),
    include_str!("../../sql/api/settings.sql"),
    include_str!("../../sql/api/endpoints.sql"),
    include_str!("../../sql/api/identity.sql"),
    include_str!("../../sql/api/publishing.sql"),
    include_str!("../../sql/api/entities.sql"),
    include_str!("../../sql/api/versions.sql"),
    include_str!("../../sql/api/routing.sql"),
    include_str!("../../sql/api/filters.sql"),
    include_str!("../../sql/api/activations.sql"),
    include_str!("../../sql/api/tail.sql"),
    include_str!("../../sql/api/business_events.sql"),
    include_str!("../../sql/api/subscriptions.sql"),
    include_str!("../../sql/api/limits.sql"),
    include_str!("../../sql/api/backfills.sql"),
    include_str!("../../sql/api/catalog.sql"),
    include_str!("../../sql/api/roles.sql"),
    include_str!("../../sql/api/storage.sql"),
    include_str!("../../sql/api/errors.sql"),
    include_str!("../../sql/api/backlog.sql"),
    include_str!("../../sql/api/history.sql"),
    include_str!("../../sql/api/listeners.sql"),
    include_str!("../../sql/api/configuration.sql"),
    include_str!("../../sql/api/slot.sql"),
    include_str!("../../sql/api/health.sql"),
    include_str!("../../sql/api/recovery.sql"),
    include_str!("../../sql/api/uninstall.sql"),
    include_str!("../../sql/api/doctor.sql"),
    include_str!("../../sql/api/metrics.sql"),
    include_str!("../../sql/api/daemon.sql"),
    include_str!("../../sql/api/probes.sql"),
    include_str!("../../sql/api/repair.sql"),
    include_str!("../../sql/api/sweep.sql"),
];

const FINISH: &str = include_str!("../../sql/finish.sql");

/// A query for the server settings and privileges that are wrong: severity, code, message, remedy.
pub const PREFLIGHT: &str = include_str!("../../sql/preflight.sql");

const NEWER: &str = "the rowcast schema is newer than this rowcast";

/// Installs or upgrades everything but the slot. It must run in one transaction, and can run again.
pub fn script() -> String {
    let (format, release, api) = (MIGRATIONS.len(), env!("CARGO_PKG_VERSION"), api_digest());
    let mut script = format!(
        "-- rowcast {release}. Run this in one transaction. Then, in another: select rowcast.create_slot();
set local search_path = pg_catalog;
set local client_min_messages = warning;
set local rowcast.reconciling = on;
select pg_advisory_xact_lock(1919907683, 0);
do $$ declare found_schema pg_namespace := (select n from pg_namespace n where nspname = 'rowcast');
begin
    -- Whoever owns a part of the schema can run code as the installer.
    if pg_get_userbyid(found_schema.nspowner) <> current_user then
        raise exception 'the schema rowcast belongs to role %', found_schema.nspowner::regrole
            using hint = 'Connect as that role, or rename the schema if it is not rowcast''s.';
    elsif to_regclass('rowcast._version') is null
        and exists (select from pg_depend where refclassid = 'pg_namespace'::regclass and refobjid = found_schema.oid) then
        raise exception 'the schema rowcast holds something else' using hint = 'Rename that schema.';
    end if;
end $$;
create schema if not exists rowcast;
create table if not exists rowcast._version (
    singleton boolean primary key default true, format integer not null, release text not null, api text not null);
insert into rowcast._version values (true, 0, '0.0.0', '') on conflict do nothing;
do $$ begin
    if (select {newer} from rowcast._version) then
        raise exception '{NEWER}' using hint = 'Upgrade rowcast.';
    end if;
end $$;
",
        newer = is_newer(),
    );
    for (applied, migration) in MIGRATIONS.iter().enumerate() {
        let _ = writeln!(
            script,
            "do $migrate$ begin if (select format from rowcast._version) <= {applied} then execute $migration$\n\
             {migration}$migration$; end if; end $migrate$;"
        );
    }
    let _ = writeln!(
        script,
        "do $apply$ begin
    if (select api from rowcast._version) = '{api}' and to_regclass('rowcast._leader') is not null then
        -- Replacing the views under a running daemon could deadlock with it, and they are current.
        if exists (select from rowcast._leader) then return; end if;
    end if;
    execute $api$\n{}$api$;
end $apply$;\n{FINISH}",
        API.join("\n")
    );
    script + &format!("update rowcast._version set format = {format}, release = '{release}', api = '{api}';\n")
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

fn api_digest() -> String {
    hex::encode(digest(&SHA256, (API.concat() + FINISH).as_bytes()))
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

pub async fn apply(session: &Session) -> Result<()> {
    // One simple query is one transaction.
    Ok(session.batch_execute(&script()).await?)
}

/// An installation that goes when the last tail ends.
pub async fn apply_for_tails(session: &Session) -> Result<()> {
    Ok(session.batch_execute(&(script() + "update rowcast._installation set only_for_tails = true")).await?)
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
    } else if (row.try_get(1)?, row.try_get(2)?) != (MIGRATIONS.len() as i32, api_digest()) {
        refuse("the rowcast schema is from another release\n  Upgrade it by running: rowcast init".into())
    } else {
        Ok(())
    }
}
