//! Every value is what `to_jsonb` gives. The server is the oracle.

use serde_json::json;

use crate::support::*;

/// SQL for a random value of each built-in type. `word()` is awkward text, `pick` chooses one of its arguments.
const GENERATORS: &str = include_str!("values.sql");

/// Asserts that the queue's events carry exactly the rows of `table`, as the server compares JSON.
#[track_caller]
fn assert_as_to_jsonb(db: &Database, queue: &Queue, table: &str) {
    db.settle();
    let bodies = queue.bodies();
    assert!(bodies.iter().all(|body| !body.contains(['\n', '\r'])));
    assert_eq!(bodies.len() as i64, db.number(&format!("select count(*) from {table}")));
    let mut session = db.session();
    session.sql(
        "set timezone = 'UTC'; set datestyle = 'ISO, MDY'; set intervalstyle = postgres; set bytea_output = hex;
                 set extra_float_digits = 1; set search_path = public; set quote_all_identifiers = off",
    );
    let differences = format!(
        "select format('%s: sent %s, expected %s', key, sent, expected)
         from unnest($1::text[]) body join {table} r on r.id = (body::jsonb #>> '{{key,id}}')::int,
         lateral (select * from jsonb_each(body::jsonb -> 'data') s (key, sent)
                  full join jsonb_each(to_jsonb(r)) e (key, expected) using (key)) pairs
         where sent is distinct from expected limit 10"
    );
    let differences: Vec<String> =
        session.0.query(&differences, &[&bodies]).unwrap().iter().map(|row| row.get(0)).collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

/// Checks one row that holds each of `values`.
#[track_caller]
fn check_values(setup: &str, values: &[&str]) {
    let (db, queue) = installed();
    let _daemon = db.leader();
    let columns: Vec<_> = values.iter().enumerate().map(|(index, value)| format!("{value} as c{index}")).collect();
    let row = format!("select 1 as id, {}", columns.join(", "));
    db.sql(&format!(
        "{setup}; create table r as {row} with no data; alter table r add primary key (id);
                     select rowcast.activate('r', 'mq'); insert into r {row}"
    ));
    assert_as_to_jsonb(&db, &queue, "r");
}

#[test]
fn random_values_of_every_built_in_type_match_to_jsonb() {
    let (db, queue) = installed();
    db.sql(GENERATORS);
    let uncovered = "select string_agg(typname, ', ') from pg_type
        where typnamespace = 'pg_catalog'::regnamespace and typtype in ('b', 'r', 'm') and typarray <> 0
          and typname <> 'gtsvector' and typname not in (select name from generators)";
    assert_eq!(db.sql(uncovered), "", "types without a generator");
    db.sql("select rowcast.activate('samples', 'mq'); select setseed(0.2027); call fill(300)");
    let _daemon = db.daemon();
    assert_as_to_jsonb(&db, &queue, "samples");
}

#[test]
fn extreme_numbers_and_times_keep_their_values() {
    check_values(
        "",
        &[
            "9007199254740993::bigint",
            "1234567890123456789012345678901234567890.5",
            "'NaN'::numeric",
            "'Infinity'::numeric",
            "'-Infinity'::numeric",
            "'NaN'::float8",
            "'Infinity'::float4",
            "'-Infinity'::float8",
            "1e-300::float8",
            "'-0'::float8",
            "'infinity'::date",
            "'-infinity'::timestamp",
            "'infinity'::timestamptz",
            "'0044-03-15 BC'::date",
            "'0044-03-15 12:00 BC'::timestamp",
            "'0044-03-15 12:00+02 BC'::timestamptz",
            "'20231-01-02 03:04:05.6+00'::timestamptz",
            "'24:00:00'::time",
            "'24:00:00-15:59'::timetz",
            "'-1234.56'::money",
            "'-1 year 2 days -03:04:05.6'::interval",
            "'empty'::int4range",
            "'(,2027-01-02)'::tstzrange",
            r"'\x00ff5c22'::bytea",
        ],
    );
}

#[test]
fn arrays_become_json_arrays() {
    check_values(
        "",
        &[
            "'{{p,q},{r,s}}'::text[]",
            "'[2:3]={p,q}'::text[]",
            r#"array['x,y', 'NULL', null, '', 'a"b', 'c\d', '{', ' ']"#,
            "array[box '(1,2),(3,4)', box '(5,6),(7,8)']",
            "'{}'::int[]",
            "'[-1:0][1:1]={{1},{NULL}}'::int[]",
            r#"array['{"a": [1, "b\"}"]}'::jsonb, 'null', null]"#,
        ],
    );
}

#[test]
fn types_created_while_running_are_understood() {
    let setup = r#"create type mood as enum ('sad', 'a "b", c'); create domain small as int; create domain tiny as small;
        create domain tinies as tiny[]; create type nothing as ();
        create type inner_part as ("Ä b" timestamptz, tags text[], doc json);
        create type outer_part as (gone int, m mood, n tiny, parts inner_part[], one inner_part, t text);
        alter type outer_part drop attribute gone"#;
    let part = r#"row('a "b", c', 2, array[row(now(), '{"x\\y",NULL}', '{"k": "\""}')::inner_part, null], row(null, null, null), '')::outer_part"#;
    check_values(
        setup,
        &[
            "'sad'::mood",
            "enum_range(null::mood)",
            "1::tiny",
            "array[1, 2]::tiny[]",
            "array['{1}'::tinies, '{2,3}'::tinies]",
            part,
            &format!("array[{part}]"),
            "'()'::nothing",
        ],
    );
}

#[test]
fn a_composite_follows_its_type_and_unknown_types_are_text() {
    let (db, queue) = activated_for_rows();
    db.sql(
        "create type pair as (a int, b int); create domain gone as int; create extension hstore;
            alter table t add p pair, add g gone, add h hstore; insert into t values (1, '', (1, 2), 5, 'k=>v');
            drop domain gone cascade",
    );
    let _daemon = db.daemon();
    assert_eq!(
        db.events(&queue)[0]["data"],
        json!({"id": 1, "v": "", "p": {"a": 1, "b": 2}, "g": "5", "h": r#""k"=>"v""#})
    );
    db.sql("insert into t values (2, '', (1, 2))");
    db.events(&queue);
    db.sql("alter type pair rename attribute a to z; alter type pair add attribute c text; insert into t values (3, '', (1, 2, 'x'))");
    assert_eq!(db.events(&queue)[0]["data"]["p"], json!({"z": 1, "b": 2, "c": "x"}));
}

#[test]
fn json_is_embedded_on_one_line() {
    check_values(
        "",
        &[
            "(repeat('[', 300) || repeat(']', 300))::jsonb",
            "'1e500'::jsonb",
            "'1e500'::json",
            r#"E'{\r\n "a": 1,\n "a": "two\\nlines"\n}'::json"#,
        ],
    );
}

#[test]
fn numbers_can_be_strings() {
    let (db, queue) = activated_for_rows();
    db.sql(
        "alter table t add big bigint, add sums numeric[]; select rowcast.set_entity('t', numbers_as_strings => true);
            insert into t values (1, 'a', 9007199254740993, '{1.50}')",
    );
    let _daemon = db.daemon();
    assert_eq!(db.events(&queue)[0]["data"], json!({"id": 1, "v": "a", "big": "9007199254740993", "sums": ["1.50"]}));
}

#[test]
fn other_output_settings_and_encodings_give_the_same_events() {
    let first = Database::on(Postgres::start("timezone = 'Asia/Kathmandu'\nextra_float_digits = -5"));
    let db = first.sibling("latin", "encoding LATIN1 template template0");
    db.sql("alter database latin set datestyle = 'German, DMY'; alter database latin set bytea_output = escape;
            alter role postgres set intervalstyle = sql_standard; alter role postgres set quote_all_identifiers = on;
            alter database latin set client_encoding = LATIN1; alter database latin set standard_conforming_strings = off");
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");
    db.sql(r#"create table "tablé" (id int primary key, "ñ" text, at timestamptz, d date, i interval, b bytea, f float8, c regclass);
              select rowcast.activate('tablé', 'mq'), rowcast.pause_endpoint('mq');
              insert into "tablé" values (1, 'größe', now(), now(), '-1 day 2 hours', 'ab', 1.0 / 3, '"tablé"')"#);
    let _daemon = db.daemon();
    db.until("payload #>> '{data,ñ}' = 'größe' from rowcast.backlog");
    db.sql("select rowcast.resume_endpoint('mq')");
    assert_as_to_jsonb(&db, &queue, r#""tablé""#);
}

#[test]
fn bad_bytes_in_sql_ascii_are_reported_and_the_stream_goes_on() {
    let db = Database::on(Postgres::start("")).sibling("ascii", "encoding SQL_ASCII template template0");
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");
    db.sql(
        r"create table t (id int primary key, v text); select rowcast.activate('t', 'mq');
             insert into t values (1, convert_from('\x61ff62', 'SQL_ASCII')), (2, 'é')",
    );
    let daemon = db.daemon();
    let rows: serde_json::Value =
        db.events(&queue).iter().map(|event| json!([event["data"]["v"], event["malformed"]])).collect();
    assert_eq!(rows, json!([["a?b", ["v"]], ["é", null]]));
    assert_contains(&daemon.log(), &["column v in public.t.created holds bytes that are not text"]);
}

#[test]
fn a_byte_that_has_no_character_is_reported_and_the_stream_goes_on() {
    let db = Database::on(Postgres::start("")).sibling("windows", "encoding WIN1252 template template0");
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("mq");
    db.sql(
        "create table t (id int primary key, v text); select rowcast.activate('t', 'mq'), rowcast.pause_endpoint('mq');
            insert into t values (1, '€' || chr(157))",
    );
    let _daemon = db.daemon();
    db.until("payload #>> '{data,v}' = '€?' from rowcast.backlog");
    db.sql("select rowcast.resume_endpoint('mq')");
    assert_eq!(db.events(&queue)[0]["malformed"], json!(["v"]));
}

#[test]
fn large_values_are_stored_whole_and_those_past_the_limit_are_named() {
    let (db, _queue) = activated();
    db.sql("select rowcast.pause_endpoint('mq'); insert into t values (1, repeat('x', 5000000)), (2, repeat('x', 135000000)), (3, '')");
    let _daemon = db.daemon();
    db.until("waiting = 3 from rowcast.status");
    let stored =
        "select length(payload #>> '{data,v}'), payload -> 'unavailable' from rowcast.backlog order by control_number";
    assert_eq!(db.sql(stored), "5000000|\n|[\"v\"]\n0|");
}
