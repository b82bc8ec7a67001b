//! Sending a table's existing rows.

use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use crate::support::*;

/// Checks that the events give `table`, and that each `read` shows its row as the changes before it left it.
#[track_caller]
fn assert_mirrors(db: &Database, table: &str, mut events: Vec<Value>) {
    events.sort_by_key(|event| event["control_number"].as_i64());
    events.dedup();
    assert!(events.windows(2).all(|pair| pair[0]["control_number"] != pair[1]["control_number"]));
    let mut mirror = BTreeMap::<String, Option<Value>>::new();
    let mut numbers = BTreeMap::new();
    for event in &events {
        let (key, mut row) = (event["key"].to_string(), event["data"].clone());
        numbers.insert(key.clone(), event["control_number"].as_i64());
        let known = mirror.get(&key).cloned();
        match event["event"].as_str().unwrap().rsplit('.').next().unwrap() {
            "backfilled" if row["filtered"] == false => mirror
                .retain(|key, _| numbers.get(key).is_none_or(|number| *number >= row["since_control_number"].as_i64())),
            "backfilled" => {}
            "deleted" => drop(mirror.insert(key, None)),
            "read" => {
                let agrees = |known: Value| known.as_object().unwrap().iter().all(|(name, value)| row[name] == *value);
                assert!(known.is_none_or(|known| known.is_some_and(agrees)), "{event} is stale");
                mirror.insert(key, Some(row));
            }
            _ => {
                let unsent = event["unavailable"].as_array().into_iter().flatten().filter_map(Value::as_str);
                unsent
                    .filter_map(|name| Some((name, known.as_ref()?.as_ref()?.get(name)?)))
                    .for_each(|(name, value)| row[name] = value.clone());
                mirror.extend(event.get("old_key").map(|old| (old.to_string(), None)));
                mirror.insert(key, Some(row));
            }
        }
    }
    let mirrored: HashSet<_> = mirror.into_values().flatten().collect();
    let rows: HashSet<_> =
        json_lines(&db.sql(&format!("set timezone = 'UTC'; select to_jsonb(r) from {table} r"))).into_iter().collect();
    assert!(mirrored == rows, "they differ in {:?}", mirrored.symmetric_difference(&rows).next());
}

fn reads(events: &[Value]) -> Vec<&Value> {
    events.iter().filter(|event| event["event"].as_str().unwrap().ends_with(".read")).collect()
}

fn with_rows(rows: usize) -> (Database, Queue) {
    let (db, queue) = installed();
    db.sql(&format!("create table t (id int primary key, v text); insert into t select n, 'old' from generate_series(1, {rows}) n; analyze t"));
    db.sql("select rowcast.activate('t', 'mq')");
    (db, queue)
}

fn under_load(old_row: &str) {
    const ROWS: usize = 12_000;
    let _turn = heavy();
    let (db, queue) = installed();
    db.sql(&format!(
        "create table t (id int primary key, v int, large text); alter table t alter large set storage external; create sequence behind_the_cursor;
         insert into t select n, 0, case when n % 50 = 0 then repeat('x', 3000) end from generate_series(1, {ROWS}) n;
         select rowcast.set_entity('t', old_row => '{old_row}'), rowcast.activate('t', 'mq'), rowcast.set_limit(4000, '1 second')"
    ));
    let script = db.server.folder.write(
        "load.sql",
        format!(
            "\\set n random(1, {ROWS})\n\\set hot 50 * random(1, 8) * 29\nbegin;\nupdate t set v = v + 1 where id = :hot;\n\
             update t set v = v + 1 where id = (select id from t where id = :n and id % 29 <> 0 for update skip locked);\n\
             delete from t where id = (select id from t where id = :n + 1 and id % 7 = 0 and id % 29 <> 0 for update skip locked);\n\
             insert into t values (-nextval('behind_the_cursor'), 0);\ncommit;\n"
        ),
    );
    let mut load = db.pgbench(&["-f", &script, "-c", "3", "-R", "400", "-T", "3600"]);
    let daemon = db.leader();
    db.sql("select rowcast.backfill('t', 'mq')");
    db.until(&format!("rows_read > {ROWS} / 3 from rowcast.backfills"));
    drop(daemon);
    assert_eq!(db.sql("select state from rowcast.backfills"), "running");
    let _daemon = db.daemon();
    db.until("state = 'done' from rowcast.backfills");
    assert!(load.exit_status().is_none());
    load.kill();
    db.until("not exists (select from pg_stat_activity where application_name = 'pgbench')");
    assert_mirrors(&db, "t", db.events(&queue));
}

#[test]
fn replaying_gives_the_table_under_updates_deletes_and_a_kill() {
    under_load("full");
}

#[test]
fn replaying_gives_the_table_when_changes_leave_large_values_out() {
    under_load("key");
}

/// The stream brings such a change before any snapshot can see it.
#[test]
fn a_commit_that_waits_for_its_standby_is_not_undone() {
    let (db, queue) = with_rows(3);
    db.sql("alter system set synchronous_standby_names = 'absent'");
    db.sql("alter database postgres set synchronous_commit = local");
    db.sql("select pg_reload_conf()");
    db.until("current_setting('synchronous_standby_names') <> ''");
    let _daemon = db.leader();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            db.sql("set synchronous_commit = on; update t set v = 'new' where id = 2; delete from t where id = 3")
        });
        eventually("the change is delivered", || queue.depth() == 2);
        db.sql("select rowcast.backfill('t', 'mq')");
        db.until("reason like 'waiting for process%' from rowcast.backfills");
        db.sql("select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'");
    });
    db.until("state = 'done' from rowcast.backfills");
    assert_mirrors(&db, "t", db.events(&queue));
}

#[test]
fn row_level_security_is_an_error_and_never_a_partial_read() {
    let (db, queue) = with_rows(10);
    db.sql(
        "create role keeper; create role clerk; alter table t owner to keeper; grant select on t to clerk;
         alter table t enable row level security; create policy few on t using (id < 3); select rowcast.grant_privilege('clerk', 'activate')",
    );
    assert_contains(&db.refusal("set role clerk; select rowcast.backfill('t', 'mq')"), &["may not read every row"]);
    db.sql("select rowcast.backfill('t', 'mq'); alter table t force row level security");
    let _daemon = db.daemon();
    assert_contains(&db.rowcast_fails(&["backfill", "t", "mq"]), &["backfill 1 is failing", "row-level security"]);
    assert_contains(&db.rowcast_fails(&["status"]), &["backfill 1 is failing"]);
    assert_eq!(db.events(&queue), [] as [Value; 0]);

    db.rowcast(&["backfill", "cancel", "1"]);
    assert_contains(&db.rowcast(&["backfill", "t", "mq"]), &["Rows sent: 10"]);
    db.until("not exists (select from pg_proc where pronamespace = 'rowcast_handlers'::regnamespace)");
}

#[test]
fn a_backfill_goes_on_when_its_table_gets_another_owner() {
    let (db, queue) = with_rows(300);
    db.sql(
        "create role first; create role second; alter table t owner to first;
         select rowcast.set_limit(100, '1 hour', 't'), rowcast.backfill('t', 'mq')",
    );
    let _daemon = db.daemon();
    db.until("exists (select from rowcast.lanes where state = 'delayed')");
    db.sql("alter table t owner to second; select rowcast.remove_limit('1 hour', 't')");
    db.until("state = 'done' from rowcast.backfills");
    assert_mirrors(&db, "t", db.events(&queue));
    db.sql("drop role first");
}

#[test]
fn any_key_works_and_values_are_those_of_live_events() {
    let (db, queue) = installed();
    db.sql(
        r#"create extension citext; create type mood as enum ('sad', 'ok', 'glad'); create domain feeling as mood; create type pair as (a int, b text);
        create table parts (region text, day date, n numeric, v text, primary key (region, day, n)) partition by list (region);
        create table parts_a partition of parts for values in ('a', 'it''s "\'); create table parts_rest partition of parts default;
        insert into parts select r, date '2027-01-01' + d, n / 4.0 from unnest(array['a', 'it''s "\', 'é']) r, generate_series(1, 5) d, generate_series(1, 9) n;
        create table "Odd ""one" ("K" citext, m feeling, c char(3), b bytea, p pair, at timestamptz, f float8, xs int[], primary key ("K", m, c, b, p, at, f, xs));
        insert into "Odd ""one" select k, m, 'c', '\x00ff', (1, 'x y')::pair, now(), 0.1 * n, array[n]
        from unnest('{a,B,c,D}'::text[]) k, unnest(enum_range(null::mood)) m, generate_series(1, 5) n;
        create table indexed (u uuid not null unique, v text); alter table indexed replica identity using index indexed_u_key;
        insert into indexed select gen_random_uuid(), repeat('x', case when n % 40 = 0 then 1500000 else 1 end) from generate_series(1, 100) n;
        create table parent (id int primary key); create table child () inherits (parent); insert into child values (1);
        create table blank (id int, variant text, primary key (variant, id)); insert into blank select generate_series(1, 30), '';
        create table keyless (v text); alter database postgres set timezone = 'Asia/Tokyo'; alter database postgres set datestyle = 'SQL, DMY'"#,
    );
    let _daemon = db.daemon();
    for table in ["parts", r#""Odd ""one""#, "indexed", "blank", "parent"] {
        db.rowcast(&["activate", table, "mq"]);
        db.rowcast(&["backfill", table, "mq"]);
        let events = db.events(&queue);
        assert_eq!(events.len() as i64, 1 + db.number(&format!("select count(*) from {table}")));
        assert_mirrors(&db, table, events);
    }
    assert_contains(&db.rowcast_fails(&["backfill", "keyless", "mq"]), &["no key", "primary key"]);
    assert_contains(&db.rowcast_fails(&["backfill", "child", "mq"]), &["no key"]);
    db.rowcast(&["deactivate", "parts", "mq"]);
    assert_contains(&db.rowcast_fails(&["backfill", "parts", "mq"]), &["is not active for mq", "Activate it first"]);
}

#[test]
fn it_obeys_the_activation_and_its_own_restrictions() {
    let (db, queue) = installed();
    db.sql(
        r#"create table t (id int primary key, company text, n int, card text);
        insert into t select n, (array['us', 'de', 'fr'])[n % 3 + 1], n, 'secret' from generate_series(1, 12) n;
        select rowcast.set_entity('t', legal_entity_column => 'company', excluded_columns => '{card}'),
               rowcast.activate('t', 'mq', legal_entity => 'us', matching => '{"n": {"gt": 3}}', watch => '{n}'),
               rowcast.define_version('t', 'v2', '{"code": "id"}'), rowcast.activate('t', 'mq', '{updated}', 'de', watch => '{n}', version => 'v2')"#,
    );
    let _daemon = db.daemon();
    let sent = |options: &[&str]| {
        db.rowcast(&[&["backfill", "t", "mq"], options].concat());
        let mut events = db.events(&queue);
        let last = events.pop().unwrap();
        assert_eq!([&last["event"], &last["data"]["rows"]], [&json!("public.t.backfilled"), &json!(events.len())]);
        assert_eq!(last["data"]["filtered"], true);
        assert!(
            events.iter().all(|event| event["control_number"].as_i64() > last["data"]["since_control_number"].as_i64())
        );
        crate::catalog::assert_fit_their_schemas(&db, &events);
        events.iter().map(|event| event["data"].clone()).collect::<Value>()
    };
    assert_eq!(
        sent(&["--matching", r#"{"id": {"lt": 7}}"#]),
        json!([{"code": 1}, {"code": 4}, {"id": 6, "company": "us", "n": 6}])
    );
    assert_eq!(sent(&["--legal-entity", "de"]), json!([{"code": 1}, {"code": 4}, {"code": 7}, {"code": 10}]));
    assert_contains(
        &db.rowcast_fails(&["backfill", "t", "mq", "--legal-entity", "fr"]),
        &["is not active for mq and fr"],
    );
    assert_contains(
        &db.rowcast_fails(&["backfill", "t", "mq", "--matching", r#"{"card": "secret"}"#]),
        &["cannot be filtered by card"],
    );
}

#[test]
fn it_keeps_behind_a_slow_lane_and_pauses_and_clean_stops_repeat_nothing() {
    const ROWS: usize = 6000;
    let (db, queue) = with_rows(ROWS);
    db.sql("select rowcast.set_limit(400, '1 hour', 't'), rowcast.backfill('t', 'mq')");
    for _ in 0..2 {
        let daemon = db.leader();
        db.until("waiting > 0 from rowcast.lanes");
        db.catch_up();
        daemon.stop();
    }
    assert!(db.number("select waiting from rowcast.lanes") <= 3 * 51);

    let daemon = db.leader();
    db.rowcast(&["backfill", "pause", "1"]);
    db.sql("select rowcast.set_limit(2000, '1 second', 't'), rowcast.remove_limit('1 hour', 't')");
    db.settle();
    assert_eq!(
        db.sql("select state, rows_read, rows_expected from rowcast.backfills"),
        format!("paused|{}|{ROWS}", queue.depth())
    );
    db.rowcast(&["backfill", "resume", "1"]);
    db.until("rows_read > 1000 and time_left is not null from rowcast.backfills");
    daemon.stop();
    let _daemon = db.daemon();
    db.until("state = 'done' from rowcast.backfills");
    assert!(reads(&db.events(&queue)).iter().map(|event| event["key"]["id"].as_u64().unwrap() as usize).eq(1..=ROWS));
    assert_contains(&db.rowcast_fails(&["backfill", "resume", "1"]), &["is done"]);
}

#[test]
fn a_large_table_takes_little_memory() {
    let _turn = heavy();
    let rows = scaled(1_000_000);
    let (db, queue) = with_rows(rows);
    let daemon = db.leader();
    db.rowcast(&["backfill", "t", "mq"]);
    db.settle();
    assert_eq!(queue.depth(), rows + 1);
    assert!(daemon.peak_megabytes() < 64.0, "{} MB", daemon.peak_megabytes());
    queue.delete();
}

#[test]
fn recover_offers_it_after_a_gap() {
    let (db, queue) = with_rows(2);
    let _daemon = db.leader();
    for (answer, said) in [
        (&["--accept-gap"][..], "rowcast backfill 'public.t' mq"),
        (&["--accept-gap", "--backfill"], "Started backfill 1"),
    ] {
        db.sql("alter publication rowcast drop table t");
        db.until("exists (select from rowcast.gaps)");
        assert_contains(&db.rowcast(&[&["recover"], answer].concat()), &[said]);
    }
    db.until("state = 'done' from rowcast.backfills");
    assert_mirrors(&db, "t", db.events(&queue));
}

#[test]
fn rows_keep_their_legal_entity_when_its_column_is_excluded() {
    let (db, queue) = with_rows(1);
    db.sql("select rowcast.set_entity('t', legal_entity_column => 'v', excluded_columns => '{v}')");
    let _daemon = db.daemon();
    db.rowcast(&["backfill", "t", "mq", "--legal-entity", "old"]);
    let read = &db.events(&queue)[0];
    assert_eq!([&read["legal_entity"], &read["data"]], [&json!("old"), &json!({"id": 1})]);
}

#[test]
fn it_is_cancelled_when_changes_may_have_gone_unsent() {
    let (db, _queue) = with_rows(1);
    db.sql("select rowcast.backfill('t', 'mq'), rowcast.deactivate('t', 'mq'), rowcast.activate('t', 'mq'), rowcast.backfill('t', 'mq')");
    db.sql("alter publication rowcast drop table t");
    db.rowcast(&["recover", "--accept-gap", "--backfill"]);
    assert_eq!(db.sql("select state from rowcast.backfills order by id"), "cancelled\ncancelled\nrunning");
}
