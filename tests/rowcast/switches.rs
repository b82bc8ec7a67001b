//! Promise 4: activating and deactivating take effect exactly at their place in commit order.

use crate::support::*;

#[test]
fn switches_made_while_the_daemon_is_stopped_are_exact() {
    let (db, queue) = activated();
    db.sql("insert into t values (1)");
    db.rowcast(&["deactivate", "t", "mq"]);
    db.sql("insert into t values (2)");
    db.rowcast(&["activate", "public.t", "mq"]);
    db.sql("insert into t values (3)");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [1, 3]);
}

#[test]
fn a_switch_acts_at_the_call_for_its_own_transaction_and_not_at_all_if_rolled_back() {
    let (db, queue) = activated();
    let other = db.add_endpoint("other");
    db.sql("create table u (id int primary key)");
    let _daemon = db.leader();
    db.sql(
        "insert into t values (1); select rowcast.activate('t', 'other'); insert into t values (2);
            select rowcast.deactivate('t', 'mq'); insert into t values (3);
            insert into u values (4); select rowcast.activate('u', 'mq'); insert into u values (5);
            select rowcast.deactivate('u', 'mq'); insert into u values (6)",
    );
    db.sql("begin; select rowcast.deactivate('t', 'other'); rollback; insert into t values (7)");
    db.settle();
    assert_eq!((queue.ids(), other.ids()), (vec![1, 2, 5], vec![2, 3, 7]));
}

#[test]
fn only_the_chosen_events_are_sent_and_calls_can_be_repeated() {
    let (db, queue) = activated();
    for _ in 0..2 {
        db.rowcast(&["deactivate", "t", "mq", "--events", "Created, updated"]);
        db.rowcast(&["activate", "T", "mq", "--events", "deleted"]);
    }
    db.sql("insert into t values (1); update t set id = 2; update t set id = 3; delete from t");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [3]);
    let active = db.sql("select string_agg(event, ' ' order by event) from rowcast.activations where active");
    assert_eq!(active, "public.t.altered public.t.deleted public.t.truncated");
    assert_eq!(db.listing(&["activations"]).as_array().unwrap().len(), 5);
}

#[test]
fn routing_survives_a_restart_after_old_switches_are_pruned() {
    let (db, queue) = activated();
    let daemon = db.daemon();
    db.sql("select rowcast.deactivate('t', 'mq'), rowcast.activate('t', 'mq', '{created}')");
    db.until("count(*) = 1 from rowcast._switches");
    daemon.stop();
    db.sql("insert into t values (1); delete from t");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn no_transaction_spans_a_change_to_the_publication() {
    let (db, queue) = activated();
    db.sql("create table u (id int primary key); select rowcast.set_entity('u', old_row => 'key')");
    let mut open = db.session();
    open.sql("begin; insert into u values (1); insert into t values (2)");
    assert_contains(&db.refusal("select rowcast.activate('u', 'mq')"), &["cannot lock public.u"]);
    open.sql("insert into u values (3); commit");
    db.sql("select rowcast.activate('u', 'mq')");

    // A deactivation goes ahead all the same, and leaves the publication alone until the table is free.
    open.sql("begin; insert into u values (4); insert into t values (5)");
    db.sql("insert into u values (6)");
    db.sql("select rowcast.deactivate('u', 'mq')");
    open.sql("insert into u values (7); insert into t values (8); commit");

    // The first reading is thrown away unsaved, and the second starts further on.
    let mut frozen = db.session();
    frozen.sql("begin; lock table rowcast._windows in share mode");
    let first = db.daemon();
    eventually("the first reading has arrived", || queue.depth() == 4);
    drop((first, frozen));
    let first = queue.numbered_ids();
    assert_eq!(first.iter().map(|(_, id)| *id).collect::<Vec<_>>(), [2, 6, 5, 8]);
    let _daemon = db.daemon();
    db.until("not exists (select from pg_publication_tables where tablename = 'u')");
    db.settle();
    assert!(first.ends_with(&queue.numbered_ids()));
}

#[test]
fn activating_one_table_does_no_work_for_the_others() {
    let (db, _queue) = installed_on(Postgres::start("track_functions = all"));
    let calls_to_activate = |n| {
        db.number(&format!(
            "create table t{n} (id int primary key); select rowcast.activate('t{n}', 'mq'); select sum(calls) from pg_stat_xact_user_functions"
        ))
    };
    let calls: Vec<_> = (0..20).map(calls_to_activate).collect();
    assert_eq!(calls[19], calls[2]);
}

#[test]
fn a_new_source_takes_effect_at_its_commit_and_outlasts_a_restart() {
    let (db, queue) = activated();
    db.sql("create table u (like t including all); select rowcast.activate('u', 'mq'); insert into t values (1)");
    db.sql("select rowcast.set_source('shop'); insert into t values (2); insert into u values (3)");
    let daemon = db.daemon();
    db.settle();
    daemon.stop();
    db.sql("insert into u values (4); insert into t values (5)");
    let _daemon = db.daemon();
    let sources: Vec<_> = db.events(&queue).into_iter().map(|event| event["source"].clone()).collect();
    assert_eq!(sources, ["postgres", "shop", "shop", "shop", "shop"]);
    assert_eq!(db.number("select count(rowcast._new_routing(e)) from rowcast._entities e"), 0);
}
