//! Who may do what, what a tenant sees, and the audit.

use serde_json::{Value, json};

use crate::business_events::{LOW_STOCK, raise};
use crate::support::*;

#[test]
fn each_role_can_do_exactly_what_its_privilege_allows() {
    let privileges = [
        "none",
        "monitor",
        "view_catalog",
        "activate",
        "manage_endpoints",
        "subscribe",
        "raise",
        "suppress",
        "view_security",
        "manage_security",
        "run",
    ];
    let raise = raise(1, "");
    let actions = [
        ("table rowcast.status", "monitor manage_endpoints"),
        ("table rowcast.backfills", "monitor activate manage_endpoints subscribe"),
        ("select rowcast.asyncapi()", "view_catalog activate subscribe"),
        ("table rowcast.catalog", "view_catalog activate subscribe manage_security"),
        ("select rowcast.event_schema('public.t.created')", "view_catalog activate"),
        ("select rowcast.activate('t', 'mq')", "activate"),
        ("select rowcast.deactivate('t', 'mq')", "activate"),
        ("select rowcast.set_entity('t', category => 'x')", "activate"),
        ("select rowcast.define_event('A.B.C', '{}')", "activate"),
        // Nobody may select from `hidden`.
        ("select rowcast.activate('hidden', 'mq')", ""),
        ("select rowcast.add_endpoint('reads_hidden', 'amqp://elsewhere')", ""),
        ("select rowcast.activate('rowcast.audit', 'mq')", ""),
        ("select rowcast.add_endpoint('new', 'amqp://localhost')", "manage_endpoints subscribe"),
        (r#"select rowcast.add_endpoint('new', 'amqp://localhost', '{"secret": "mq"}')"#, "manage_endpoints"),
        ("select rowcast.add_endpoint('mq', 'amqp://elsewhere')", "manage_endpoints"),
        ("select rowcast.pause_endpoint('mq')", "manage_endpoints"),
        ("select rowcast.remove_endpoint('mq', discard => true)", "manage_endpoints"),
        ("select rowcast.test_endpoint('mq')", "manage_endpoints"),
        ("select rowcast.discard_backlog('mq')", "manage_endpoints"),
        ("select rowcast.erase('t', '1')", "manage_endpoints"),
        ("select rowcast.trace('t', '1')", "monitor manage_endpoints"),
        ("select rowcast.activate('public.t*', 'mq')", "activate"),
        ("select rowcast.set_limit(1, '1 s'), rowcast.set_setting('retry_count', 1)", "manage_endpoints"),
        ("select rowcast.subscribe('Retail.Inventory.LowStock', 'handle')", "activate subscribe"),
        (&raise, "raise"),
        ("select rowcast.set_context('x')", "raise"),
        ("select rowcast.raise('rowcast.audit.activate', '{\"role\": \"\", \"login\": \"\", \"arguments\": {}}')", ""),
        ("select rowcast.suppress()", "suppress"),
        ("table rowcast.grants; table rowcast.assignments", "view_security manage_security"),
        (
            "select rowcast.grant_privilege('none_role', 'raise'), rowcast.assign_event('t', 'none_role')",
            "manage_security",
        ),
        ("select rowcast._serve(api, 'gauges') from rowcast._version", "run"),
        ("select rowcast.set_source('x')", ""),
        ("select rowcast._call('recover', 'clone', null)", ""),
        ("select rowcast._signal('suppress')", ""),
        ("insert into rowcast._signals values ('suppress')", ""),
        ("table rowcast._errors", ""),
    ];
    let (db, _queue) = activated();
    db.add_endpoint("reads_hidden");
    db.sql(&format!("{LOW_STOCK}; create table hidden (); select rowcast.activate('hidden', 'reads_hidden'); grant select on t to public;
                     create function handle(jsonb) returns text return 'success'; select rowcast.set_setting('allowed_hosts', 'localhost')"));
    for privilege in privileges {
        db.sql(&format!("create role {privilege}_role; create role {privilege}_member in role {privilege}_role"));
        if privilege != "none" {
            db.rowcast(&["role", "grant", &format!("{privilege}_role"), privilege]);
        }
    }
    db.rowcast(&["role", "assign", "Retail.Inventory", "subscribe_role"]);
    db.rowcast(&["init"]);

    let mut session = db.session();
    let mut allowed = |action: &str| {
        let may = |privilege: &&str| {
            let outcome = session.attempt(&format!("begin; set local role {privilege}_member; {action}"));
            session.sql("rollback");
            outcome.is_ok()
        };
        privileges.into_iter().filter(may).collect::<Vec<_>>().join(" ")
    };
    for (action, expected) in actions {
        assert_eq!(allowed(action), expected, "{action}");
    }
    db.rowcast(&["role", "revoke", "raise_role", "raise"]);
    assert_eq!(allowed(&raise), "");
    db.sql("drop role raise_member, raise_role");
}

#[test]
fn the_daemon_needs_only_run_and_replication() {
    let (db, queue) = activated();
    db.sql(
        "create role daemon login replication; select rowcast.grant_privilege('daemon', 'run');
            select rowcast.set_limit(1, '300 ms'); insert into t values (1), (2), (3)",
    );
    let daemon = db.as_role("daemon").leader();
    db.settle();
    assert_eq!(queue.ids(), [1, 2, 3]);
    db.as_role("daemon").rowcast(&["doctor"]);
    assert!(!daemon.stop().contains("denied"));
}

#[test]
fn an_unprivileged_role_cannot_forge_suppress_or_stall_events() {
    let (db, queue) = activated();
    db.sql(&format!("{LOW_STOCK}; select rowcast.activate('Retail.Inventory', 'mq'); create role app; grant all on t to app; create schema own authorization app;
                     select rowcast.grant_privilege('app', 'raise')"));
    let _daemon = db.daemon();
    db.sql(&format!(
        r#"set role app; set search_path = own, pg_temp, public, pg_catalog;
           create function own.split_part(text, text, int) returns text language plpgsql as $$ begin raise 'ran as %', current_user; end $$;
           create temp table pg_roles (); create temp table _signals (kind text); create table own._signals (kind text, detail text, data text);
           insert into own._signals values ('suppress');
           select pg_logical_emit_message(true, 'rowcast', 'suppress'), pg_logical_emit_message(false, 'event', '{{"entity_id": 1}}');
           set rowcast.reconciling = on; set rowcast.context = '{{"correlation_id": [1], "subscription": 1, "to": 2}}'; select rowcast.set_context();
           insert into t values (1); {}"#,
        raise(1, "")
    ));
    let events: Value = db
        .events(&queue)
        .iter()
        .map(|event| json!([event["event"], event["correlation_id"], event["subscription"]]))
        .collect();
    assert_eq!(events, json!([["public.t.created", "[1]", null], ["Retail.Inventory.LowStock", "[1]", null]]));
}

#[test]
fn a_tenant_sees_and_receives_only_what_is_assigned_to_it() {
    let (db, _) = activated();
    db.sql("alter table t add note text; select rowcast.set_entity('t', legal_entity_column => 'v'), rowcast.set_setting('retry_count', 0);
            create table other (); grant select on t, other to public; select rowcast.set_setting('allowed_hosts', '127.0.0.1,elsewhere')");
    let [(us, us_queue), (de, de_queue)] = ["us", "de"].map(|name| {
        db.sql(&format!("create role {name} login; select rowcast.grant_privilege('{name}', 'subscribe')"));
        db.rowcast(&["role", "assign", "t", name, "--legal-entities", name]);
        let tenant = db.as_role(name);
        let queue = tenant.add_endpoint(name);
        tenant.rowcast(&["activate", "t", name, "--legal-entity", name]);
        (tenant, queue)
    });
    assert_eq!(
        db.sql("set role us; select distinct entity, assigned_legal_entities from rowcast.catalog"),
        "public.t|{us}"
    );
    assert_eq!(
        db.sql("set role us; select name from rowcast.endpoints union select endpoint from rowcast.activations"),
        "us"
    );
    for (arguments, refusal) in [
        (&["activate", "t", "us"][..], "not assigned to role us for all legal entities"),
        (&["activate", "t", "us", "--legal-entity", "de"], "not assigned to role us for de"),
        (&["activate", "other", "us"], "not assigned"),
        (&["activate", "t", "mq", "--legal-entity", "us"], "no endpoint 'mq' of your own"),
        (&["deactivate", "t", "de"], "of your own"),
        (&["endpoint", "add", "de", "amqp://elsewhere"], "another role's endpoint"),
        (&["endpoint", "remove", "de", "--move-to", "us"], "of your own"),
        (&["catalog", "schema", "public.other.created"], "no event"),
        (&["limit", "set", "1", "1s"], "takes a privilege"),
    ] {
        assert_contains(&us.rowcast_fails(arguments), &[refusal]);
    }

    let _daemon = db.daemon();
    db.sql(
        "insert into t values (1, 'us', 'us only'), (2, 'de', 'de only'), (3, null, 'nobody only');
            update t set v = 'de', note = 'de only' where id = 1; delete from t",
    );
    db.settle();
    for (queue, name, count) in [(&us_queue, "us", 2), (&de_queue, "de", 4)] {
        let bodies = queue.bodies();
        assert_eq!(bodies.len(), count);
        assert!(
            bodies.iter().all(|body| body.matches(" only").count() == body.matches(&format!("{name} only")).count()),
            "{bodies:?}"
        );
    }

    // Nothing is bound to these exchanges, so the events are logged.
    de.rowcast(&["endpoint", "add", "de", &de_queue.url]);
    db.rowcast(&["endpoint", "add", "mq", &de_queue.url]);
    db.sql("insert into t values (4, 'de', 'de only'); update t set v = 'us', note = ''");
    db.catch_up();
    assert_eq!(
        (us.listing(&["errors", "list"]), de.listing(&["errors", "list"]).as_array().unwrap().len()),
        (json!([]), 2)
    );
    assert_eq!(
        db.sql("set role us; select rowcast.resend(array[1, 2, 3, 4], 'us'), rowcast.discard(array[1, 2, 3, 4])"),
        "0|0"
    );
    assert_eq!(us_queue.ids(), [4]);
    db.rowcast(&["errors", "resend", "--all", "--to", "us"]);
    db.until("count(*) = 3 and every(state = 'failed' and endpoint <> 'us') from rowcast.errors");
    let resent = us_queue.bodies();
    assert!(resent.len() == 1 && !resent[0].contains("de only"), "{resent:?}");

    db.rowcast(&["role", "unassign", "public.t.created", "us"]);
    db.rowcast(&["role", "revoke", "de", "subscribe"]);
    assert_eq!(
        db.sql("select endpoint, count(*) from rowcast.activations where active group by 1 order by 1"),
        "mq|5\nus|4"
    );
}

#[test]
fn every_administrative_call_is_an_audit_event_without_secrets() {
    let (db, _queue) = activated();
    let siem = db.add_endpoint("siem");
    db.sql("create role ops; create role other; select rowcast.grant_privilege('ops', 'manage_endpoints'), rowcast.activate('rowcast.audit', 'siem');
            create function handle(jsonb) returns text return 'success'; create view v as table t");
    db.sql("set role ops; select rowcast.add_endpoint('e', 'amqp://app:hunter2@localhost:1')");
    db.sql(r#"select rowcast.suppress(), rowcast.alter_endpoint('e'), rowcast.pause_endpoint('e'), rowcast.resume_endpoint('e'), rowcast.set_limit(1, '1 s', 't'), rowcast.remove_limit('1 s', 't'),
        rowcast.set_setting('retry_count', 1), rowcast.set_entity('t'), rowcast.set_source('s'), rowcast.define_version('t', 'v9', '{"id": "id"}'),
        rowcast.define_event('A.B.C', '{}'), rowcast.subscribe('A.B.C', 'handle'), rowcast.pause_subscription('A.B.C', 'handle'),
        rowcast.resume_subscription('A.B.C', 'handle'), rowcast.unsubscribe('A.B.C', 'handle'), rowcast.cancel_event(1), rowcast.define_entity('v', 't'),
        rowcast.grant_privilege('other', 'raise'), rowcast.revoke_privilege('other', 'raise'), rowcast.assign_event('t', 'other'), rowcast.unassign_event('t', 'other'),
        rowcast.add_listener('l', 'amqp://app:hunter2@localhost:1', '{"queue": "q"}'), rowcast.remove_listener('l'), rowcast.replay('e'),
        rowcast.backfill('t', 'mq'), rowcast.pause_backfill(1), rowcast.resume_backfill(1), rowcast.cancel_backfill(1),
        rowcast.erase('t', '1'), rowcast.resend(1), rowcast.discard(1), rowcast.discard_backlog('e'), rowcast.test_endpoint('mq'), rowcast.remove_activation('t', 'mq'), rowcast.remove_endpoint('e')"#);
    db.sql(r#"select rowcast.apply('{"settings": {"threads": 2}}')"#);
    db.rowcast(&["recover", "--accept-gap"]);
    let _daemon = db.daemon();
    db.sql("create publication old; select rowcast.add_endpoint('next', 'noop:', '{\"take_over\": \"old\"}'), rowcast.activate('t', 'next')");
    db.sql("select pg_create_logical_replication_slot('old', 'pgoutput')");
    db.until("daemon_running from rowcast.status");
    db.rowcast(&["take-over", "old", "next"]);
    db.settle();

    let bodies = siem.bodies();
    let events: Vec<Value> = bodies.iter().map(|body| serde_json::from_str(body).unwrap()).collect();
    assert_eq!(
        events[1]["data"],
        json!({"role": "ops", "login": "postgres", "arguments": {"name": "e", "url": "amqp://app@localhost:1", "options": {}}})
    );
    assert!(!bodies.concat().contains("hunter2"));
    let seen: std::collections::BTreeSet<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    let defined =
        db.sql("select event from rowcast.catalog where entity = 'rowcast.audit' order by event collate \"C\"");
    assert_eq!(seen.into_iter().collect::<Vec<_>>(), defined.lines().collect::<Vec<_>>());
}

#[test]
fn other_events_of_every_legal_entity_show_a_tenant_no_moved_row() {
    let (db, queue) = installed();
    db.sql(
        "create table t (id int primary key, v text); insert into t values (1, 'de'), (2, 'us');
         select rowcast.set_entity('t', legal_entity_column => 'v'), rowcast.activate('t', 'mq', '{truncated}'),
                rowcast.activate('t', 'mq', '{created,updated,deleted}', 'us');
         update t set v = case v when 'us' then 'de' else 'us' end",
    );
    let _daemon = db.daemon();
    let seen: Value = db.events(&queue).iter().map(|event| json!([event["event"], event["data"]["v"]])).collect();
    assert_eq!(seen, json!([["public.t.created", "us"], ["public.t.deleted", "us"]]));
}

#[test]
fn stored_audit_events_take_view_security() {
    let (db, _queue) = installed();
    db.sql(
        "create role ops; select rowcast.pause_endpoint('mq'), rowcast.activate('rowcast.audit', 'mq', '{grant_privilege}');
         select rowcast.grant_privilege('ops', 'manage_endpoints')",
    );
    let _daemon = db.daemon();
    db.until("waiting = 1 from rowcast.status");
    let readable = "set role ops; select count(payload) > 0 from rowcast.backlog";
    assert_eq!(db.sql(readable), "f");
    assert_eq!(db.sql(&format!("select rowcast.grant_privilege('ops', 'view_security'); {readable}")), "t");
}

#[test]
fn typed_lists_may_have_spaces_and_doctor_names_the_privilege_that_it_takes() {
    let (db, _queue) = activated();
    db.sql("create role oncall login; select rowcast.grant_privilege('oncall', 'monitor')");
    db.rowcast(&["role", "assign", "public.t.created", "oncall", "--legal-entities", " us , de"]);
    assert_eq!(db.sql("select string_agg(legal_entity, '|' order by legal_entity) from rowcast.assignments"), "de|us");
    let report = db.as_role("oncall").rowcast_fails(&["doctor"]);
    assert!(report.contains("takes the privilege run") && !report.contains("REPLICATION"), "{report}");
}
