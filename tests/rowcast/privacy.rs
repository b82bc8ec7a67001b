//! Masks, allow-lists and erasing.

use ring::hmac;
use serde_json::{Value, json};

use crate::events::stable;
use crate::support::mirror::outline;
use crate::support::*;

const SECRET: &str = "salt and pepper";
const MARKER: &str = "Xq7marker";

fn hash(text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), text.as_bytes()))
}

fn with_secret(db: &Database, arguments: &[&str]) -> Daemon {
    Daemon::spawn(db.command(arguments).env("ROWCAST_SECRET_MASK", SECRET))
}

fn leader(db: &Database) -> Daemon {
    let daemon = with_secret(db, &["run"]);
    daemon.wait_for_log("leading");
    daemon
}

/// All rows of all of rowcast's tables, with each `bytea` as text.
fn stored(db: &Database) -> String {
    let tables = db.sql("select string_agg(format('select t::text from rowcast.%I t', tablename), ' union all ') from pg_tables where schemaname = 'rowcast'");
    db.sql(&format!("set bytea_output = escape; {tables}"))
}

#[test]
fn a_mask_covers_the_key_the_old_row_and_a_backfill_while_filters_see_real_values() {
    let (db, queue) = installed();
    db.sql("create table people (email text primary key, card bigint, note text, plain int); insert into people values ('a@b', 41115678, 'x', 0)");
    db.rowcast(&["entity", "set", "people", "--mask", r#"{"email": "HASH", "card": "last4", "note": "redact"}"#]);
    db.sql(r#"select rowcast.activate('people', 'mq', matching => '{"card": {"gt": 9999}}'), rowcast.backfill('people', 'mq')"#);
    let _daemon = leader(&db);
    db.until("state = 'done' from rowcast.backfills");
    db.sql("insert into people values ('small', 1, null, 0); update people set (email, note) = ('c@d', null) where card > 1");
    let events = db.events(&queue);
    let [old, new] = [("a@b", json!("****")), ("c@d", Value::Null)]
        .map(|(email, note)| json!({"email": hash(email), "card": "****5678", "note": note, "plain": 0}));
    assert_eq!((outline(&events), &events[0]["data"]), ("read, backfilled, updated".into(), &old));
    let parts = ["key", "old_key", "data", "before", "masked"].map(|part| &events[2][part]);
    let masks = json!({"email": "hash", "card": "last4", "note": "redact"});
    assert_eq!(json!(parts), json!([{"email": hash("c@d")}, {"email": hash("a@b")}, new, old, masks]));
    let schema = "select rowcast.event_schema('public.people.updated') #> '{properties,data,properties,card,type}'";
    assert_eq!(db.sql(schema), r#"["string", "null"]"#);

    assert_eq!(db.listing(&["trace", "people", "c@d"])[0]["control_number"], events[2]["control_number"]);
    assert_contains(&db.refusal(r#"select rowcast.trace('people', '"c@d"')"#), &["only the daemon"]);
    for (masks, refusal) in
        [(r#"{"email": "last4"}"#, "part of the key"), (r#"{"note": "md5"}"#, "The masks are"), ("[]", "JSON object")]
    {
        assert_contains(
            &db.refusal(&format!("select rowcast.set_entity('people', masked_columns => '{masks}')")),
            &[refusal],
        );
    }
}

#[test]
fn without_the_secret_a_hash_is_refused_or_stops_the_reading() {
    let (db, queue) = activated();
    let (daemon, mask) = (db.leader(), ["entity", "set", "t", "--mask", r#"{"v": "hash"}"#]);
    assert_contains(&db.rowcast_fails(&mask), &["the running daemon lacks", "ROWCAST_SECRET_MASK"]);
    daemon.stop();
    db.until("not daemon_running from rowcast.status");
    assert_contains(&database::text(&db.command(&mask).output().unwrap()), &["will not read", "Done"]);
    // The routing in the stream still hashes.
    db.sql(&format!("insert into t values (1, '{MARKER}'); select rowcast.set_entity('t', masked_columns => '{{}}')"));
    let daemon = db.daemon();
    db.until("problems::text ~ 'the secret mask is not set' from rowcast.status");
    assert!(queue.depth() == 0 && !stored(&db).contains(MARKER));
    drop(daemon);
    let _daemon = leader(&db);
    assert_eq!(db.events(&queue)[0]["data"]["v"], hash(MARKER));
}

#[test]
fn an_allow_list_and_a_mask_follow_renames_and_keep_new_columns_private_with_or_without_the_guard() {
    for guard in ["", "drop event trigger rowcast_guard"] {
        let (db, queue) = activated();
        db.sql(&format!(
            r#"alter table t add card text, add hidden text;
               select rowcast.set_entity('t', included_columns => '{{id,v,card}}', masked_columns => '{{"card": "redact"}}'); {guard}"#
        ));
        for change in ["add later text", "rename card to pan", "drop v", "add v text"] {
            db.sql(&format!("alter table t {change}"));
            let all = db.sql(&format!(
                "select string_agg(format('%I = ''{MARKER}''', attname), ', ') from pg_attribute
                where attrelid = 't'::regclass and attnum > 2 and not attisdropped"
            ));
            db.sql(&format!("delete from t; insert into t values (1); update t set {all}"));
            let daemon = db.daemon();
            db.catch_up();
            db.until("not exists (select * from rowcast._digests(array(select id from rowcast._entities)) except table rowcast._checked)");
            daemon.stop();
            assert!(!(queue.bodies().concat() + &stored(&db)).contains(MARKER), "{change}");
        }
        db.sql("select rowcast.discard(id) from rowcast.errors; update t set pan = 'x'");
        let _daemon = db.daemon();
        assert_eq!(db.events(&queue).last().unwrap()["data"], json!({"id": 1, "pan": "****"}));
        assert_contains(&db.rowcast(&["export"]), &[r#"included_columns = ["id", "pan"]"#, r#"pan = "redact""#]);
    }
    let (db, _queue) = activated();
    assert_contains(&db.refusal("select rowcast.set_entity('t', included_columns => '{v}')"), &["part of the key"]);
}

/// Every place where an event can rest or be shown. `make_private` comes once the first are stored, and while the last
/// are unread.
fn finds_the_marker_nowhere(make_private: &str) -> Vec<Value> {
    let (db, queue) = activated();
    let (webhook, refusing) = (WebServer::start(|_| 204.into()), WebServer::start(|_| 400.into()));
    let https = |server: &WebServer| format!("https://localhost:{}", server.port);
    let endpoints = [
        (
            "events",
            queue.url.clone(),
            json!({"exchange": queue.name, "format": "cloudevents", "routing_key": "{data.v}", "headers": ["v"]}),
        ),
        ("merged", queue.url.clone(), json!({"exchange": queue.name, "format": "dynamics", "coalesce": "1 ms"})),
        ("web", https(&webhook), json!({"ca_file": webhook.ca_file, "bundle_size": 10})),
        ("out", "stdout:".into(), json!({})),
        ("refusing", https(&refusing), json!({"ca_file": refusing.ca_file, "retry_count": 0})),
        ("kept", "history:".into(), json!({})),
    ];
    for (name, url, options) in endpoints {
        db.sql(&format!(
            "select rowcast.add_endpoint('{name}', '{url}', '{options}'), rowcast.activate('t', '{name}')"
        ));
    }
    let steer = |verb| {
        db.sql(&format!(
            "select rowcast.{verb}_endpoint(name) from rowcast.endpoints where name not in ('refusing', 'kept')"
        ))
    };
    steer("pause");
    let daemon = leader(&db);
    db.sql(&format!("insert into t values (1, '{MARKER}'), (2, 'other'); update t set v = v || '!'"));
    db.until("count(*) = 4 from rowcast.errors");
    db.catch_up();
    assert!(stored(&db).contains(MARKER));
    let mut output = daemon.stop();
    db.sql(&format!("update t set id = 7 where id = 1; delete from t where id = 7; {make_private}"));
    db.sql("insert into t values (7, 'another person')");

    let port = process::free_port();
    let daemon = with_secret(&db, &["run", "--listen", &format!("127.0.0.1:{port}")]);
    db.read_up();
    db.until("not exists (select from rowcast._requests where kind = 'redact')");
    let (_console, address) = db.console();
    let pages = db.sql("select 'error?id=' || id from rowcast.errors union all values ('errors'), ('overview')");
    output.extend(pages.lines().map(|page| web::request(&format!("{address}{page}"), &[], None)));
    output += &(stored(&db) + &crate::monitoring::get(port, "/metrics"));
    steer("resume");
    db.until("waiting = 0 from rowcast.status");
    let messages = queue.messages();
    output += &format!("{}{:?}", daemon.stop(), webhook.posts());
    output.extend(
        messages.iter().map(|it| format!("{:?}{}{}", it.properties, it.routing_key, String::from_utf8_lossy(&it.data))),
    );
    assert!(!output.contains(MARKER), "{:?}", output.lines().find(|line| line.contains(MARKER)));
    let events = messages.iter().map(|message| serde_json::from_slice::<Value>(&message.data).unwrap());
    events.filter(|event| event.get("category").is_some() && event.get("specversion").is_none()).map(stable).collect()
}

#[test]
fn a_masked_value_is_found_nowhere_and_is_hashed_only_once() {
    let events = finds_the_marker_nowhere(r#"select rowcast.set_entity('t', masked_columns => '{"v": "hash"}')"#);
    let values = [MARKER, "other", &format!("{MARKER}!"), "other!"].map(hash);
    assert_eq!(json!(events.iter().take(4).map(|event| &event["data"]["v"]).collect::<Vec<_>>()), json!(values));
    assert_eq!(events[2]["before"]["v"], values[0]);
}

#[test]
fn an_erased_row_is_found_nowhere_and_its_delete_still_leaves() {
    let events = finds_the_marker_nowhere(r#"select rowcast.erase('t', '{"id": 1}'), rowcast.erase('t', '7')"#);
    assert_eq!(outline(&events), "created 1, created 2, updated 1, updated 2, updated 7, deleted 7, created 7");
    assert_eq!(json!([&events[5]["data"], &events[5]["unavailable"]]), json!([{"id": 7}, ["v"]]));
    assert_eq!([&events[3]["data"]["v"], &events[6]["data"]["v"]], ["other!", "another person"]);
}

#[test]
fn erasing_reaches_what_a_paused_lane_has_in_hand_a_key_s_other_spellings_and_a_dropped_table() {
    let (db, queue) = activated();
    db.sql("create table n (id numeric primary key, v text); select rowcast.activate('n', 'mq'), rowcast.pause_endpoint('mq')");
    let _daemon = db.daemon();
    db.sql(&format!("insert into t values (1, '{MARKER}'); insert into n values (1.50, '{MARKER}'); drop table t"));
    db.read_up();
    db.sql("select rowcast.erase('public.t', '1'), rowcast.erase('n', '1.5')");
    db.until("not exists (select from rowcast._erasures)");
    db.sql("select rowcast.set_setting('retry_count', 1)");
    db.read_up();
    db.sql("select rowcast.resume_endpoint('mq')");
    let events = db.events(&queue);
    assert_eq!(outline(&events), "created 1, created 1.5, altered");
    assert!(!json!(events).to_string().contains(MARKER));
}

#[test]
fn a_tail_and_a_view_s_documents_keep_masks_and_erasures() {
    let (db, queue) = activated();
    db.sql(&format!(
        r#"insert into t values (1, '{MARKER}'); create view docs as table t; select rowcast.define_entity('docs', 't');
           select rowcast.remove_activation('t', 'mq'), rowcast.set_entity('docs', old_row => 'full'), rowcast.activate('docs', 'mq')"#
    ));
    let masking = r#"select rowcast.set_entity('docs', masked_columns => '{"v": "redact"}')"#;
    assert_contains(&db.refusal(masking), &["keeps its values for each document"]);
    assert!(stored(&db).contains(MARKER));
    db.sql("select rowcast.activate('rowcast.audit', 'mq', '{erase}'); delete from t; select rowcast.erase('docs', '1'), rowcast.erase('t', '1')");
    let _daemon = db.daemon();
    let events = db.events(&queue);
    assert_eq!(outline(&events), "created 1, erase, erase, deleted 1");
    assert!(!(json!(events).to_string() + &stored(&db)).contains(MARKER));

    db.sql(&format!("select rowcast.set_entity('docs', old_row => 'key'); {masking}"));
    let tail = with_secret(&db, &["tail", "docs"]);
    tail.wait_for_log("Ctrl-C");
    db.sql(&format!("insert into t values (2, '{MARKER}')"));
    tail.wait_for_log(r#""v":"****""#);
    assert_eq!(db.events(&queue)[0]["data"]["v"], "****");
    assert!(!(tail.stop() + &stored(&db)).contains(MARKER));
}

#[test]
fn a_replay_that_must_filter_on_a_masked_column_is_refused() {
    let (db, _queue) = installed();
    db.sql(
        r#"create table t (id int primary key, v text); select rowcast.set_entity('t', masked_columns => '{"v": "last4"}'),
           rowcast.add_endpoint('kept', 'history:'), rowcast.activate('t', 'kept'); insert into t values (1, 'secret');
           select rowcast.activate('t', 'mq', matching => '{"v": "secret"}')"#,
    );
    let _daemon = db.daemon();
    db.settle();
    assert_contains(
        &db.refusal("select rowcast.replay('mq')"),
        &["filters by v, whose values stored events do not have"],
    );
}
