//! Each SQL call and command, in a small database and a large one.

use std::cell::RefCell;

use crate::binaries::PerBinary;
use crate::report::{Bench, case};
use crate::rig::*;
use crate::support::database::Session;
use crate::support::*;
use crate::workloads::*;

/// Each is rolled back.
const CALLS: &str = r#"add_endpoint('new', 'noop:')
    pause_endpoint('mq')
    resume_endpoint('mq')
    remove_endpoint('spare')
    test_endpoint('mq')
    add_listener('new', 'amqp://localhost:1', '{"queue": "q"}')
    activate('idle', 'mq')
    deactivate('t1', 'mq')
    remove_activation('t1', 'mq')
    set_entity('t1', legal_entity_column => 'company')
    define_version('t1', 'v2', '{"code": "id"}')
    define_event('A.B.D', '{"n": "integer"}')
    raise('A.B.C')
    set_context('c')
    suppress()
    subscribe('A.B.C', 'handle')
    event_schema('public.t1.created')
    add_endpoint('mq', 'amqp://localhost:1'); select length(rowcast.asyncapi()::text)
    set_limit(10, '1 s', 't1')
    remove_limit('1 hour')
    set_setting('retry_count', 5)
    set_source('other')
    grant_privilege('team', 'monitor')
    revoke_privilege('team', 'monitor')
    assign_event('t1', 'team')
    resend(5)
    discard(5)
    discard_backlog('mq')
    backfill('t1', 'mq')
    replay('mq', key => 'k')
    export()"#;

const VIEWS: &str = "status lanes catalog entities activations endpoints limits settings backfills gaps backlog";

const COMMANDS: &str = "init, status, doctor, wait, lanes, catalog, catalog --json, catalog --name t1, catalog schema public.t1.created, \
    activations, activate t1 mq, entity list, endpoint list, endpoint test mq, limit list, setting list, role list, backlog list, \
    errors list, errors list --endpoint mq, errors show 5, history list, backfill list, export, apply EXPORT, apply EXPORT --prune, \
    apply CHANGED --dry-run";

const ANALYZE: &str = "analyze pg_class, pg_attribute, pg_index, pg_publication_rel, rowcast._entities, rowcast._activations, \
    rowcast._switches, rowcast._versions, rowcast._identities, rowcast._checked";

pub struct Installation {
    session: RefCell<Session>,
    _daemon: Daemon,
    export: String,
    /// The same with one more activation.
    changed: String,
    pub db: Database,
}

/// Every table is active, and the error log has a hundred entries for each.
pub fn installation(tables: usize) -> Installation {
    let db = prepared();
    create_tables(&db, tables);
    // As autovacuum would, in a database that grows less suddenly.
    repeat(
        &db,
        tables - 1,
        1,
        &format!("if n % 2000 = 100 then {ANALYZE}; end if; perform rowcast.activate('t' || n, 'mq')"),
    );
    db.sql(
        "create table idle (like orders including all); create role team; create function handle(jsonb) returns text return 'success';
         select rowcast.define_event('A.B.C', '{}'), rowcast.add_endpoint('spare', 'noop:')",
    );
    db.sql(&format!(
        "insert into rowcast._errors (endpoint, entity_id, control_number, event, cause, attempts, attempts_left, payload)
         select 'mq', id, 1e15 + n, name || '.created', 'unroutable: no queue is bound to exchange rowcast.mq for ' || name, 4, 0,
                convert_to(json_build_object('data', repeat(md5(n::text), 15))::text, 'UTF8')
         from generate_series(1, {tables} * 100) n, rowcast._entities where name = 'public.t1'"
    ));
    db.sql("vacuum analyze");
    db.sql("checkpoint");
    let text = db.rowcast(&["export"]);
    let added = "[[activations]]\nentity = 'public.t2'\nendpoint = 'spare'";
    let changed = db.server.folder.write("changed.toml", format!("{text}\n{added}"));
    let export = db.server.folder.write("export.toml", text);
    Installation { session: db.session().into(), _daemon: db.leader(), export, changed, db }
}

pub fn each_interface(bench: &Bench) {
    let sizes = [10, bench.rows(10_000)];
    let both = &PerBinary::new(move || sizes.map(installation));
    // The first time warms the caches, which matters only to what is quick.
    let twice = |work: &dyn Fn(&Installation)| {
        both.each_ref().map(|it| {
            Some(milliseconds(|| work(it))).filter(|&first| first > 1000.0).unwrap_or_else(|| milliseconds(|| work(it)))
        })
    };
    let calls = CALLS.lines().map(|call| format!("select rowcast.{}", call.trim()));
    let statements = calls.chain(VIEWS.split(' ').map(|view| format!("select * from rowcast.{view}")));
    let statements = statements.map(|sql| {
        case(sql.clone(), move || twice(&|it| drop(it.session.borrow_mut().sql(&format!("begin; {sql}; rollback")))))
    });
    let commands = COMMANDS.split(", ").map(|command| {
        let run = move |it: &Installation| {
            let line = command.replace("EXPORT", &it.export).replace("CHANGED", &it.changed);
            let output = it.db.command(&line.split(' ').collect::<Vec<_>>()).output();
            // `wait` ends by reporting the logged events.
            assert_eq!(output.unwrap().status.success(), command != "wait", "{command}");
        };
        case(format!("rowcast {command}"), move || both.each_ref().map(|it| milliseconds(|| run(it))))
    });
    bench.table("calls", ["ms, 10 tables", "ms, 10,000 tables"], false, statements.chain(commands).collect());
}
