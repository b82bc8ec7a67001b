//! What became of a row's changes.

use serde_json::json;

use crate::support::*;

/// For each change, its last word and each endpoint's outcome. `arguments` are those of `rowcast.trace`.
fn trace(db: &Database, arguments: &str) -> String {
    db.sql(&format!(
        "select split_part(event, '.', -1) || ': ' || string_agg(endpoint || ' ' || outcome, ', ' order by endpoint)
         from rowcast.trace({arguments}) group by control_number, event order by control_number"
    ))
}

#[test]
fn a_trace_says_for_each_endpoint_what_became_of_each_change() {
    let (db, queue) = activated();
    db.rowcast(&["endpoint", "add", "unbound", &Broker::shared().url()]);
    db.sql(
        r#"select rowcast.set_setting('retry_count', 0), rowcast.add_endpoint('paused', 'noop:'), rowcast.pause_endpoint('paused'),
                  rowcast.add_endpoint('merging', 'noop:', '{"coalesce": "1 hour"}'), rowcast.add_endpoint('picky', 'noop:');
           select rowcast.activate('t', unnest('{paused,merging,unbound}'::text[])), rowcast.activate('t', 'picky', matching => '{"v": "b"}')"#,
    );
    let _daemon = db.daemon();
    db.sql("insert into t values (42, 'a'), (43, 'a')");
    db.sql("select rowcast.set_context('c-1'), rowcast.suppress('mq'); update t set v = 'b' where id = 42");
    db.until("count(*) = 3 from rowcast.errors");
    db.read_up();
    assert_eq!(
        trace(&db, r#"'t', '{"id": 42}'"#),
        "created: merging merged, mq confirmed, paused waits, picky filtered out, unbound logged\n\
         updated: merging waits, mq suppressed, paused waits, picky confirmed, unbound logged"
    );
    let event = &queue.events()[0];
    let by_number = db.listing(&["trace", "--number", &event["control_number"].to_string()]);
    let moments = [&by_number[0], event].map(|it| it["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert_eq!((by_number.as_array().unwrap().len(), moments[0]), (5, moments[1]));
    assert_eq!(db.listing(&["trace", "--correlation-id", "c-1"])[0]["event"], "public.t.updated");

    let numbers = |arguments: &[&str]| db.listing(arguments).as_array().unwrap().len();
    assert_eq!(numbers(&["errors", "list", "--key", "42"]), 2);
    assert_eq!(numbers(&["backlog", "list", "--entity", "t", "--endpoint", "paused", "--key", r#"{"id": 43}"#]), 1);
    db.rowcast(&["errors", "discard", "--entity", "t", "--key", "42"]);
    db.rowcast(&["errors", "resend", "--all", "--to", "mq"]);
    db.sql("select rowcast.discard_backlog('merging'), rowcast.remove_endpoint('paused', move_to => 'picky')");
    db.settle();
    assert_eq!(
        trace(&db, "'t', '42'"),
        "created: merging merged, mq confirmed, paused moved, picky filtered out, unbound discarded\n\
         updated: merging discarded, mq suppressed, paused moved, picky confirmed, unbound discarded"
    );
    assert_contains(&db.rowcast(&["trace", "t", "43"]), &["moved", "to mq"]);
}

#[test]
fn any_key_is_found_once_after_a_crash_and_only_by_those_who_may_read_it() {
    let (db, _queue) = installed();
    db.sql(
        r#"create table k (code char(4), at timestamptz, n numeric(6,2), primary key (code, at, n)); create view docs as table k;
           select rowcast.define_entity('docs', 'k'), rowcast.define_event('A.B.C', '{}');
           select rowcast.activate(unnest('{k,docs,A.B}'::text[]), 'mq');
           insert into k values ('é"', '2027-01-02 12:00+00', 7); select rowcast.raise('A.B.C', key => 'A1', correlation_id => 'own')"#,
    );
    let mut daemon = db.daemon();
    db.settle();
    let mut open = db.session();
    open.sql("begin; update k set n = 8");
    db.read_up();
    daemon.kill();
    open.sql("commit");
    let _daemon = db.daemon();
    db.settle();
    let key = |n| json!({"n": n, "code": "é\"", "at": "2027-01-02 13:00+01"});
    assert_eq!(trace(&db, &format!("'k', '{}'", key(7))), "created: mq confirmed\nupdated: mq confirmed");
    assert_eq!(trace(&db, &format!("'docs', '{}'", key(8))), "created: mq confirmed");
    assert_eq!([trace(&db, r#"'A.B', '"A1"'"#), trace(&db, "correlation_id => 'own'")], ["C: mq confirmed"; 2]);
    assert_contains(&db.refusal("select rowcast.trace('k', '7')"), &["code and at and n"]);

    db.sql("create role on_call; select rowcast.grant_privilege('on_call', 'monitor')");
    assert_eq!(db.sql("set role on_call; select count(*) from rowcast.trace('k')"), "2");
    assert_contains(
        &db.refusal(&format!("set role on_call; select rowcast.trace('k', '{}')", key(7))),
        &["may not read"],
    );
}

#[test]
fn the_trace_gives_way_to_the_budget_and_goes_when_it_is_off() {
    let db = Database::installed();
    db.sql(
        "create table t (id int primary key);
         select rowcast.add_endpoint('e', 'noop:'), rowcast.activate('t', 'e'), rowcast.set_setting('storage_budget', '1 MB');
         insert into t select generate_series(1, 150000)",
    );
    let _daemon = db.daemon();
    db.settle();
    db.until("sum(trace) between 900000 and 1048576 from rowcast._usage");
    assert_eq!(trace(&db, "'t', '1'"), "");
    assert_eq!(trace(&db, "'t', '150000'"), "created: e confirmed");

    db.sql("select rowcast.set_setting('trace_retention', 'off'); insert into t values (0)");
    db.settle();
    db.until("sum(trace) = 0 and not exists (table rowcast._trace) from rowcast._usage");
    assert_contains(&db.refusal("select rowcast.trace('t', '0')"), &["the trace is off"]);
}
