//! `matching`, `watch` and excluded columns.

use serde_json::json;

use crate::bad_input::assert_refused;
use crate::events::{stable, stable_events};
use crate::support::*;

#[test]
fn matching_selects_the_rows_that_sql_would() {
    let (db, queue) = installed();
    db.sql(r#"create type mood as enum ('ok', 'sad'); create domain code as char(3);
              create table r (id int primary key, s text, n numeric, big bigint, f float8, b bool, u uuid, at timestamptz, m mood, c code);
              select rowcast.set_entity('r', numbers_as_strings => true)"#);
    let rows = r#"insert into r values
        (1, 'paid', 10.00, 9007199254740993, 0.1, true, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '2027-01-02 12:00+00', 'ok', 'a'),
        (2, E'a"\n', 9.99, 9007199254740992, 'Infinity', false, null, '2027-01-03', 'sad', 'abc'), (3, 'null', -1, 1, 1e-7, null, null, null, null, null),
        (4, null, null, null, null, null, null, null, null, null)"#;
    let _daemon = db.daemon();
    for (matching, condition) in [
        (json!({"s": "paid"}), "s = 'paid'"),
        (json!({"s": ["a\"\n", "null"]}), r#"s in (E'a"\n', 'null')"#),
        (json!({"s": null}), "s is null"),
        (json!({"s": {"not": [null, "paid"]}}), "s <> 'paid'"),
        (json!({"n": 10}), "n = 10"),
        (json!({"n": {"gte": 0, "lt": 10}}), "n >= 0 and n < 10"),
        (json!({"big": {"gt": 9_007_199_254_740_992i64}}), "big > 9007199254740992"),
        (json!({"f": {"gt": 0.000_001}, "b": [true, "f"]}), "f > 0.000001 and b is not null"),
        (
            json!({"u": "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "at": "2027-01-02 13:00+01", "m": "ok", "c": "a", "id": "1"}),
            "id = 1",
        ),
    ] {
        db.rowcast(&["activate", "r", "mq", "--events", "created", "--matching", &matching.to_string()]);
        db.sql(&format!("truncate r; {rows}"));
        db.settle();
        let expected = db.sql(&format!("select id from r where {condition} order by id"));
        assert!(!expected.is_empty());
        assert_eq!(queue.ids().iter().map(i64::to_string).collect::<Vec<_>>().join("\n"), expected, "{matching}");
    }
}

#[test]
fn watch_and_matching_together_say_when_a_row_becomes_something() {
    let (db, queue) = activated_for_rows();
    db.sql("alter table t add note text");
    db.rowcast(&["activate", "t", "mq", "--events", "updated", "--matching", r#"{"v": "paid"}"#, "--watch", "v"]);
    db.sql("insert into t values (1, 'open'), (2, 'paid'); update t set note = 'x'; update t set v = 'paid'; update t set v = 'gone' where id = 2");
    let _daemon = db.daemon();
    assert_eq!(mirror::outline(&db.events(&queue)), "created 1, created 2, updated 1");

    db.rowcast(&["deactivate", "t", "mq", "--events", "truncated"]);
    assert_eq!(db.listing(&["activations", "--inactive"])[0]["event"], "public.t.truncated");
    let active = db.listing(&["activations", "--active"]);
    assert_eq!(json!([active[2]["matching"], active[2]["watch"], active[3]]), json!([{"v": "paid"}, ["v"], null]));

    db.sql("alter table t drop v; update t set note = 'y'");
    db.catch_up();
    assert_contains(&db.sql("select cause from rowcast.errors"), &["filter needs the column v"]);
}

#[test]
fn wrong_filters_and_entities_are_refused() {
    let (db, _queue) = activated();
    db.sql(
        "alter table t add secret text, add doc jsonb; select rowcast.set_entity('t', excluded_columns => '{secret}')",
    );
    let activate = |more: [&'static str; 2]| [&["activate", "t", "mq"][..], &more].concat();
    assert_refused(
        &db,
        &[
            (&activate(["--matching", r#"{"status": 1}"#]), &["no column 'status'", "id, v"]),
            (&activate(["--matching", r#"{"id": "one"}"#]), &["numeric", "one"]),
            (&activate(["--matching", r#"{"v": {"gt": 1}}"#]), &["numeric column"]),
            (&activate(["--matching", r#"{"id": {"above": 1}}"#]), &["gte"]),
            (&activate(["--matching", r#"{"doc": 1}"#]), &["match only null"]),
            (&activate(["--matching", r#"{"v": []}"#]), &["empty list"]),
            (&activate(["--matching", "[]"]), &["not a JSON object"]),
            (&activate(["--matching", r#"{"secret": "x"}"#]), &["it is excluded"]),
            (&activate(["--watch", "nothing"]), &["no column 'nothing'"]),
            (&activate(["--version", "v3"]), &["no version v3"]),
            (&activate(["--version", "latest"]), &["not a version"]),
            (&["entity", "set", "t", "--exclude", "id"], &["part of the key"]),
            (&["entity", "set", "t", "--exclude", "secrte"], &["no column 'secrte'"]),
            (&["entity", "set", "t", "--name", "rowcast.audit"], &["cannot name an entity"]),
        ],
    );
    assert_contains(
        &db.refusal("select rowcast.set_entity('t', old_row => 'key'), rowcast.activate('t', 'mq', watch => '{v}')"),
        &["needs the old row"],
    );
}

#[test]
fn an_excluded_column_is_never_shown_and_never_causes_an_event() {
    let (db, queue) = activated_for_rows();
    db.sql(
        "alter table t add secret text; select rowcast.set_entity('t', excluded_columns => '{secret}');
            insert into t values (1, 'a', 'x'); update t set secret = 'y'; update t set secret = 'z', v = 'b';
            alter table t drop secret; delete from t",
    );
    let _daemon = db.daemon();
    assert_eq!(
        stable_events(&db, &queue),
        json!([
            {"event": "public.t.created", "key": {"id": 1}, "data": {"id": 1, "v": "a"}},
            {"event": "public.t.updated", "key": {"id": 1}, "data": {"id": 1, "v": "b"}, "before": {"id": 1, "v": "a"}, "changed": ["v"]},
            {"event": "public.t.deleted", "key": {"id": 1}, "data": {"id": 1, "v": "b"}},
        ])
    );
}

#[test]
fn a_renamed_excluded_or_legal_entity_column_is_followed_and_without_the_guard_logs_what_came_between() {
    for guard in ["select", "drop event trigger rowcast_guard"] {
        for (ddl, cause) in [
            ("alter table t rename secret to card", "excluded"),
            (
                "alter table t rename secret to x; alter table t rename note to secret; alter table t rename x to note",
                "excluded",
            ),
            ("alter table t rename v to company", "legal entity"),
        ] {
            let (db, queue) = activated_for_rows();
            db.sql(&format!("{guard}; alter table t add note text, add secret text;
                             select rowcast.set_entity('t', legal_entity_column => 'v', excluded_columns => '{{secret}}')"));
            db.sql(&format!("{ddl}; insert into t values (1, 'usmf', '', 'hunter2')"));
            let _daemon = db.daemon();
            db.catch_up();
            let logged = db.sql("select cause, payload from rowcast.errors");
            let is_right = match guard {
                "select" => logged.is_empty(),
                _ => logged.contains(cause) && !logged.contains("hunter2") && queue.depth() == 0,
            };
            assert!(is_right, "{guard}; {ddl}: {logged}");

            db.until("(legal_entity_column, excluded_columns) <> ('v', '{secret}') from rowcast.entities where name = 'public.t'");
            db.sql("select rowcast.resend(id) from rowcast.errors; insert into t values (2, 'usmf', '', 'hunter2')");
            db.settle();
            let bodies = queue.bodies();
            assert!(bodies.len() == 2 && !bodies.concat().contains("hunter2"), "{bodies:?}");
        }
    }
}

#[test]
fn lists_of_columns_may_be_nested_and_a_partition_inherits_exclusions() {
    let (db, queue) = installed();
    db.sql(
        "create table p (id int primary key, v text, card text) partition by list (id); create table p1 partition of p default;
         select rowcast.activate('p1', 'mq', watch => '{{id},{v}}'), rowcast.set_entity('p', excluded_columns => '{{card}}');
         insert into p values (1, 'a', '4111')",
    );
    let _daemon = db.daemon();
    assert_eq!(db.events(&queue)[0]["data"], json!({"id": 1, "v": "a"}));
}

#[test]
fn once_its_column_is_named_again_a_tenant_can_be_resent_its_own_rows_only() {
    let (db, queue) = installed();
    db.sql(
        "create table t (id int primary key, v text);
         select rowcast.set_entity('t', legal_entity_column => 'v'), rowcast.activate('t', 'mq', '{created,updated}', 'us');
         alter table t drop v, add company text; insert into t values (1, 'us'), (2, 'de'); update t set company = 'us' where id = 2",
    );
    let _daemon = db.daemon();
    db.until("errors = 3 from rowcast.status");
    db.sql("select rowcast.set_entity('t', legal_entity_column => 'company'), rowcast.resend(array[1, 2, 3])");
    db.until("(count(*), min(id), min(state)) = (1, 2, 'failed') and min(cause) like '%do not select it' from rowcast.errors");
    let row = |id| json!({"event": "public.t.created", "legal_entity": "us", "key": {"id": id}, "data": {"id": id, "company": "us"}});
    assert_eq!(queue.events().into_iter().map(stable).collect::<Vec<_>>(), [row(1), row(2)]);
}

#[test]
fn a_list_means_any_of_its_filters_and_matching_before_tests_the_old_row() {
    let (db, queue) = installed();
    db.sql("create table t (id int primary key, status text, total int)");
    let filters = [
        "--matching",
        r#"[{"status": "paid"}, {"total": {"gte": 1000}}]"#,
        "--matching-before",
        r#"{"status": "open"}"#,
    ];
    db.rowcast(&[&["activate", "t", "mq", "--events", "updated"][..], &filters].concat());
    db.sql(
        "insert into t values (1, 'open', 1), (2, 'open', 1000), (3, 'open', 1), (4, 'held', 1000);
         alter table t rename status to state; update t set state = case when id in (1, 4) then 'paid' else 'gone' end",
    );
    let _daemon = db.daemon();
    assert_eq!(mirror::outline(&db.events(&queue)), "updated 1, updated 2");
    assert_contains(
        &db.rowcast(&["export"]),
        &[r#"[{"state": "paid"}, {"total": {"gte": 1000}}]"#, r#"{"state": "open"}"#],
    );
    for (call, refusal) in [
        ("activate('t', 'mq', matching => '{}')", "matching_before {\"state\": \"open\"}, which this would drop"),
        ("activate('t', 'mq', '{created}', matching_before => '{\"id\": 1}')", "these events include none"),
        ("activate('t', 'mq', '{created}', matching => '[{\"id\": 1}, {}]')", "each test something"),
        ("set_entity('t', old_row => 'key')", "that needs the old row"),
    ] {
        assert_contains(&db.refusal(&format!("select rowcast.{call}")), &[refusal]);
    }
}
