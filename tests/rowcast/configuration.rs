//! The configuration as a file.

use crate::support::process::Folder;
use crate::support::*;

const TABLES: &str = r#"create schema sales; create table sales.orders (id int primary key, company text, status text, amount numeric, card_number text);
    create table "Odd.One" (id int primary key)"#;

fn empty() -> Database {
    let db = Database::installed();
    db.sql(TABLES);
    db
}

fn example() -> String {
    std::fs::read_to_string(in_repository("examples/rowcast.toml")).unwrap()
}

#[test]
fn an_export_changes_nothing_where_it_came_from_and_rebuilds_it_elsewhere() {
    let (db, folder) = (empty(), Folder::create());
    db.rowcast(&["apply", &folder.write("example.toml", example())]);
    db.sql(
        r#"select rowcast.add_endpoint('hook', 'https://user:hunter2@localhost:1/in?sig=hunter2', '{"headers": {"X-A": "b"}, "timeout": "3s"}'),
        rowcast.set_entity('"Odd.One"', name => 'crm.people', old_row => 'key'), rowcast.activate('crm.people', 'hook'),
        rowcast.activate('sales.orders', 'hook', '{created}', matching => '{"status": null, "amount": 0.12345678901234567890}'),
        rowcast.deactivate('crm.people', 'hook', '{deleted}'), rowcast.set_limit(5, '1.5 s', 'crm.people', 'hook', 'warn'),
        rowcast.add_listener('inbox', 'amqp://localhost:1', '{"queue": "q"}'), rowcast.define_event('A.B.C', '{}', E'two\nlines');
        create function handle(jsonb) returns text return 'success'; select rowcast.subscribe('A.B.C', 'handle')"#,
    );
    let export = db.rowcast(&["export"]);
    assert!(!export.contains("hunter2"));
    let state = "select routing_version, array(select p::text from rowcast._passwords p), array(select s from rowcast.subscriptions s) from rowcast._installation";
    let before = db.sql(state);
    for text in [export.clone(), format!("\u{feff}{export}"), export.replace('\n', "\r\n")] {
        assert_eq!(db.rowcast(&["apply", &folder.write("export.toml", text), "--prune"]), "Nothing to change.\n");
    }
    assert_eq!(db.sql(state), before);

    let changed = db.rowcast(&["apply", &folder.write("changed.toml", export.replace("\"3s\"", "\"4s\""))]);
    assert_eq!(changed, "~ endpoint hook: timeout = \"3s\" -> \"4s\"\nChanges made: 1\n");
    assert_eq!(db.sql(state), before);

    let other = db.sibling("other", "");
    other.rowcast(&["init"]);
    other.sql(&format!("{TABLES}; create function handle(jsonb) returns text return 'success'"));
    other.rowcast(&["apply", &folder.write("export.toml", format!("\u{feff}{}", export.replace('\n', "\r\n")))]);
    assert_eq!(other.rowcast(&["export"]), export);
}

#[test]
fn a_section_that_changes_nothing_is_kept_by_prune_and_still_clashes_with_its_repeat() {
    let (db, folder) = (empty(), Folder::create());
    db.sql(r#"select rowcast.add_endpoint('e', 'noop:'), rowcast.activate('sales.orders', 'e'), rowcast.activate('"Odd.One"', 'e')"#);
    let section = |entity| format!("[[activations]]\nentity = '{entity}'\nendpoint = 'e'\n");
    let kept = format!("[endpoints.e]\nurl = 'noop:'\n{}", section("sales.orders"));
    for spelling in ["sales.orders", "orders"] {
        let file = folder.write("twice.toml", kept.clone() + &section(spelling));
        assert_contains(&db.rowcast_fails(&["apply", &file]), &["line 7", "an earlier section activates"]);
    }
    db.rowcast(&["apply", &folder.write("kept.toml", kept), "--prune"]);
    assert_eq!(db.sql("select entity, count(*) from rowcast.activations where active group by 1"), "sales.orders|5");
}

#[test]
fn a_dry_run_only_shows_and_only_prune_removes() {
    let (db, folder) = (empty(), Folder::create());
    let (bare, file) = (db.rowcast(&["export"]), folder.write("example.toml", example()));
    let shown = db.rowcast(&["apply", &file, "--dry-run"]);
    assert_contains(
        &shown,
        &["+ endpoint erp: ", "+ activation sales.orders.created to erp", "+ limit per 1 sec for sales.orders"],
    );
    assert_eq!(db.rowcast(&["export"]), bare);
    assert_eq!(db.rowcast(&["apply", &file]), shown.replace("Changes that would be made", "Changes made"));
    assert_eq!(db.rowcast(&["apply", &file]), "Nothing to change.\n");

    let file = folder.write("bare.toml", &bare);
    assert_contains(&db.rowcast(&["apply", &file]), &["~ limit per 5 mins: mode", "Changes made: 1"]);
    assert_contains(
        &db.rowcast(&["apply", &file, "--prune"]),
        &["- activation sales.orders.created to erp", "- setting retry_count", "- limit"],
    );
    assert_eq!(db.sql("select count(*) from rowcast.activations"), "0");
    // It stays until the daemon has read all that may be routed to it.
    assert_eq!(db.sql("select name from rowcast.endpoints where name = 'erp'"), "erp");
    db.sql("select rowcast.pause_endpoint(name) from rowcast.endpoints");
    let _daemon = db.daemon();
    db.settle();
    assert_contains(&db.rowcast(&["apply", &file, "--prune"]), &["- endpoint erp"]);
}

#[test]
fn a_mistake_is_reported_with_its_line_and_changes_nothing() {
    let (db, folder) = (empty(), Folder::create());
    let (bare, example) = (db.rowcast(&["export"]), example());
    for (right, wrong, advice) in [
        ("[settings]", "[setings]", "Did you mean settings?"),
        ("retry_count = 5", "retry_cuont = 5", "Did you mean retry_count?"),
        ("retry_count = 5", "retry_count = 500", "from 0 to 100"),
        ("queue = \"erp\"", "quue = \"erp\"", "Did you mean queue?"),
        ("url = \"amqp://app@mq/%2f\"", "URL = \"amqp://app@mq/%2f\"", "Did you mean url?"),
        ("url = \"amqp://app@mq/%2f\"", "url = \"amqp://app:hunter2@mq/%2f", "string"),
        ("url = \"amqp://app@mq/%2f\"", "url = \"mqtt://app:hunter2@mq\"", "The schemes are"),
        ("[\"card_number\"]", "[\"card\"]", "Its columns are"),
        ("[\"card_number\"]", "\"card_number\"", "Give a list"),
        ("endpoint = \"crm\"", "endpoint = \"crm2\"", "Did you mean crm?"),
        ("events = [\"updated\"]", "events = [\"changed\"]", "The events are"),
        ("per = \"1 second\"", "per = \"1 secnd\"", "interval"),
        ("events = 100", "events = \"100\"", "a number without quotes"),
    ] {
        let line = 1 + example.lines().position(|line| line.contains(right)).unwrap();
        let refusal = db.rowcast_fails(&["apply", &folder.write("wrong.toml", example.replacen(right, wrong, 1))]);
        assert_contains(&refusal, &[&format!("wrong.toml, line {line}: "), advice, "Nothing was changed"]);
        assert!(!refusal.contains("hunter2"));
    }
    assert_contains(
        &db.rowcast_fails(&["apply", &folder.write("wide.toml", b"\xff\xfe[\0")]),
        &["cannot read", "UTF-8"],
    );
    assert_contains(&db.rowcast_fails(&["apply", &folder.write("empty.toml", ""), "--prune"]), &["is empty"]);
    assert_eq!(db.rowcast(&["export"]), bare);

    db.sql("create role ops; select rowcast.grant_privilege('ops', 'manage_endpoints')");
    assert_contains(&db.refusal("set role ops; select rowcast.apply('{}')"), &["activate and manage_endpoints"]);
}

#[test]
fn a_key_that_the_file_lacks_stays_until_it_is_pruned() {
    let (db, folder) = (empty(), Folder::create());
    db.rowcast(&["apply", &folder.write("example.toml", example())]);
    assert_eq!(db.sql("select distinct versions from rowcast.catalog where entity = 'sales.orders'"), "{v1,v3}");
    let sparse = example().replace("excluded_columns = [\"card_number\"]", "").replace("timeout = \"5 seconds\"", "");
    let file = folder.write("sparse.toml", sparse);
    assert_eq!(db.rowcast(&["apply", &file]), "Nothing to change.\n");
    assert_contains(
        &db.rowcast(&["apply", &file, "--prune"]),
        &["[\"card_number\"] -> (none)", "\"5 seconds\" -> (none)"],
    );

    let unfiltered = example().replace("matching = { status = \"paid\" }", "").replace("card_number", "amount");
    db.sql(r#"select rowcast.activate('sales.orders', 'crm', '{updated}', 'usmf', '{"amount": 1}', '{}', '')"#);
    assert_contains(
        &db.rowcast(&["apply", &folder.write("unfiltered.toml", unfiltered)]),
        &["excluded_columns = [\"amount\"]"],
    );
}

#[test]
fn a_dry_run_locks_no_table_and_a_busy_one_fails_the_whole() {
    let (db, folder) = (empty(), Folder::create());
    let mut reader = db.session();
    reader.sql("begin; table sales.orders");
    db.rowcast(&["apply", &folder.write("example.toml", example()), "--dry-run"]);
    let config = r#"{"endpoints": {"e": {"url": "noop:"}},
                     "activations": [{"entity": "public.Odd%2EOne", "endpoint": "e"}, {"entity": "orders", "endpoint": "e"}]}"#;
    assert_contains(&db.refusal(&format!("select rowcast.apply('{config}')")), &["cannot lock sales.orders"]);
    assert_eq!(db.sql("select count(*) from rowcast.endpoints"), "0");
}

#[test]
fn variables_are_filled_in_and_a_check_fails_on_drift() {
    let (db, folder) = (empty(), Folder::create());
    let text = "[endpoints.e]\nurl = \"https://${HOST}/in\"\n\n[events.\"A.B.C\"]\ndescription = 'costs $${PRICE}'\nversions.v1 = {}\n";
    let file = folder.write("file.toml", text);
    assert_contains(&db.rowcast_fails(&["apply", &file]), &["file.toml, line 2: the variable HOST is not set"]);
    let apply = |host, options: &[&str]| {
        db.command(&["apply", &file]).args(options).env("HOST", host).output().unwrap().status.code().unwrap()
    };
    let codes = [
        apply("a", &["--check"]),
        apply("a", &["--check"]),
        apply("a", &[]),
        apply("a", &["--check"]),
        apply("b", &["--check"]),
    ];
    assert_eq!(codes, [1, 1, 0, 0, 1]);
    assert_eq!(
        db.sql("select url, description from rowcast.endpoints, rowcast.catalog where event = 'A.B.C'"),
        "https://a/in|costs ${PRICE}"
    );
    let export = db.rowcast(&["export"]);
    assert_contains(&export, &["costs $${PRICE}"]);
    db.rowcast(&["apply", &folder.write("export.toml", export), "--check"]);
}

#[test]
fn the_file_covers_roles_and_subscriptions_and_prunes_them_only_if_it_has_their_sections() {
    let (db, folder) = (empty(), Folder::create());
    db.sql(
        "create role team; create role ops; grant usage on schema sales to team; grant select on sales.orders to team;
         create function handle(jsonb) returns text return 'success';
         select rowcast.grant_privilege('ops', unnest('{activate,manage_endpoints}'::text[]))",
    );
    let file = folder.write(
        "roles.toml",
        r#"roles.team = { privileges = ["subscribe"], assignments = [{ event = "sales.orders.created" }] }
           subscriptions = [{ event = "sales.orders.created", handler = "handle", subscriber = "team" }]"#,
    );
    db.sql("alter role ops login");
    assert_contains(&db.as_role("ops").rowcast_fails(&["apply", &file]), &["line 1", "manage_security"]);
    assert_contains(
        &db.rowcast(&["apply", &file]),
        &["+ role team", "+ subscription public.handle to sales.orders.created as team"],
    );
    db.rowcast(&["apply", &file, "--check"]);
    assert!(!db.as_role("ops").rowcast(&["export"]).contains("roles."));
    let state = "select array(select concat(role, ' ', privilege) from rowcast.grants order by 1), \
        (select count(*) from rowcast.assignments), array(select subscriber from rowcast.subscriptions)";
    db.rowcast(&["apply", &folder.write("bare.toml", "[settings]"), "--prune"]);
    assert_eq!(db.sql(state), r#"{"ops activate","ops manage_endpoints","team subscribe"}|1|{team}"#);
    db.rowcast(&[
        "apply",
        &folder.write("less.toml", "subscriptions = []\nroles.team.privileges = ['raise']"),
        "--prune",
    ]);
    assert_eq!(db.sql(state), r#"{"team raise"}|0|{}"#);
}
