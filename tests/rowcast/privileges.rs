//! Running without a superuser, and letting no role read more than it could select.

use crate::support::*;

/// Runs the statements that a refusal prints after `Run:`.
fn follow_advice(db: &Database, refusal: &str) {
    let advice: Vec<_> = refusal.lines().filter_map(|line| line.split_once("Run: ")).map(|(_, sql)| sql).collect();
    assert!(!advice.is_empty(), "no advice in: {refusal}");
    db.sql(&advice.concat());
}

#[test]
fn without_a_superuser_each_refusal_prints_the_grant_that_cures_it() {
    let admin = Database::on(Postgres::start("")).sibling("shop", "");
    admin.sql(
        "create role rowcast login noinherit; create role app; create schema sales authorization app;
               create table sales.t (id int primary key, v text); alter table sales.t owner to app",
    );
    let db = admin.as_role("rowcast");
    let refusal = db.rowcast_fails(&["init"]);
    assert_contains(&refusal, &["ALTER ROLE rowcast REPLICATION;", "GRANT CREATE ON DATABASE shop TO rowcast;"]);
    follow_advice(&admin, &refusal);
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");

    follow_advice(&admin, &db.rowcast_fails(&["activate", "sales.t", "mq"]));
    admin.sql("grant all on sales.t to rowcast");
    let refusal = db.rowcast_fails(&["activate", "sales.t", "mq"]);
    assert_contains(&refusal, &["GRANT app TO rowcast;"]);
    follow_advice(&admin, &refusal);
    db.rowcast(&["activate", "sales.t", "mq"]);

    let daemon = db.daemon();
    admin.sql("set role app; insert into sales.t values (1)");
    db.settle();
    assert_eq!(queue.ids(), [1]);
    assert_contains(&db.rowcast(&["doctor"]), &["no event trigger"]);
    daemon.stop();
    admin.until("not active from pg_replication_slots");
    db.rowcast(&["uninstall"]);
    assert_eq!(admin.sql("select count(*) from pg_replication_slots"), "0");
}

#[test]
fn by_default_only_the_installer_can_do_anything() {
    let db = Database::on(Postgres::start(""));
    db.sql("create role reader; alter default privileges grant all on tables to reader; alter default privileges grant all on functions to reader;
            alter default privileges grant usage on schemas to reader");
    db.rowcast(&["init"]);
    for statement in [
        "select * from rowcast._passwords",
        "select * from rowcast.errors",
        "select rowcast.suppress()",
        "select rowcast._serve('', 'config')",
    ] {
        assert_contains(&db.refusal(&format!("set role reader; {statement}")), &["permission denied"]);
    }
    db.sql("select rowcast.grant_privilege('reader', 'monitor')");
    db.rowcast(&["init"]);
    db.sql("set role reader; table rowcast.status; table rowcast.lanes; table rowcast.limits; table rowcast.settings");
}

#[test]
fn activating_tailing_and_stored_payloads_follow_the_callers_rights() {
    let (db, _queue) = activated();
    db.sql("create role clerk login replication; select rowcast.grant_privilege('clerk', unnest('{activate,manage_endpoints}'::text[]));
            select rowcast.set_entity('t', legal_entity_column => 'v'), rowcast.set_setting('retry_count', 0);
            insert into t values (1, repeat('x', 300))");
    let _daemon = db.daemon();
    db.until("errors = 1 from rowcast.status");
    db.sql("select rowcast.pause_endpoint('mq'); insert into t values (2)");
    db.until("waiting = 1 from rowcast.status");

    let clerk = db.as_role("clerk");
    let payloads = "set role clerk; select count(*), count(payload) from (select payload from rowcast.errors union all select payload from rowcast.backlog) p";
    for next in ["grant select on t to clerk; alter table t enable row level security", "alter role clerk bypassrls"] {
        for arguments in
            [&["activate", "t", "mq"][..], &["tail", "t"], &["errors", "resend", "--all"], &["errors", "download"]]
        {
            assert_contains(&clerk.rowcast_fails(arguments), &["may not read"]);
        }
        assert_eq!(db.sql(payloads), "2|0");
        db.sql(next);
    }
    assert_eq!(db.sql(payloads), "2|2");
    clerk.rowcast(&["activate", "t", "mq"]);
}
