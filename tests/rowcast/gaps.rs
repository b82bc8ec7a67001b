//! Promise 7: where changes can no longer be read, rowcast says so and waits for a person.

use serde_json::Value;

use crate::support::process::run;
use crate::support::server::program;
use crate::support::*;

/// Delivers row 1, and returns its control number.
fn deliver_first_row(db: &Database, queue: &Queue) -> i64 {
    let daemon = db.daemon();
    db.sql("insert into t values (1)");
    db.settle();
    daemon.stop();
    db.until("not active from pg_replication_slots");
    queue.numbered_ids()[0].0
}

/// Checks that a daemon halts with `cause`, and that only `answer` makes it go on. Returns what arrives after.
#[track_caller]
pub fn assert_halts_until(db: &Database, queue: &Queue, cause: &str, answer: &[&str]) -> Vec<(i64, i64)> {
    let daemon = db.daemon();
    daemon.wait_for_log("halted");
    assert_contains(&daemon.log(), &[cause]);
    assert_contains(&db.rowcast_fails(&["status"]), &[cause, "rowcast recover"]);
    assert_contains(&db.rowcast_fails(&["init"]), &[cause, "rowcast recover"]);
    assert_contains(&db.rowcast_fails(&["recover"]), &[cause, "what may be missing", answer[0]]);
    assert_eq!(queue.depth(), 0);

    db.rowcast(&[&["recover"], answer].concat());
    db.sql("insert into t values (100)");
    db.settle();
    db.until("healthy from rowcast.status");
    assert_eq!(db.rowcast(&["recover"]), "There is nothing to recover from.\n");
    queue.numbered_ids()
}

#[test]
fn a_slot_that_is_dropped_recreated_advanced_or_invalidated_is_a_gap() {
    let drop_slot = "select pg_drop_replication_slot(slot) from rowcast.status";
    let recreate =
        format!("{drop_slot}; select pg_create_logical_replication_slot(slot, 'pgoutput') from rowcast.status");
    let advance = "select pg_replication_slot_advance(slot, pg_current_wal_lsn()) from rowcast.status";
    let overflow =
        "create table filler (); select pg_switch_wal(); drop table filler; select pg_switch_wal(); checkpoint";
    for (damage, cause, answer, expected) in [
        (drop_slot, "is gone", "--same-system", &[100][..]),
        (&recreate, "advanced or recreated", "--accept-gap", &[3, 100]),
        (advance, "advanced or recreated", "--accept-gap", &[3, 100]),
        (overflow, "invalidated", "--accept-gap", &[100]),
    ] {
        let (db, queue) =
            activated_on(Postgres::start(if damage == overflow { "max_slot_wal_keep_size = 16MB" } else { "" }));
        let first = deliver_first_row(&db, &queue);
        db.sql("insert into t values (2)");
        db.sql(damage);
        db.sql("insert into t values (3)");
        let arrivals = assert_halts_until(&db, &queue, cause, &[answer]);
        assert_eq!(arrivals.iter().map(|(_, id)| *id).collect::<Vec<_>>(), expected);
        assert!(arrivals[0].0 > first);
    }
}

#[test]
fn a_publication_that_is_recreated_altered_or_absent_for_a_moment_is_a_gap() {
    for (damage, cause) in [
        (["drop publication rowcast", "create publication rowcast for table t"], "publication rowcast was dropped"),
        (["select", "alter publication rowcast set (publish = 'insert')"], "publication rowcast was dropped"),
        (["alter publication rowcast rename to away", "alter publication away rename to rowcast"], "cannot be decoded"),
    ] {
        let (db, queue) = activated();
        deliver_first_row(&db, &queue);
        db.sql(damage[0]);
        db.sql("insert into t values (2)");
        db.sql(damage[1]);
        assert_eq!(assert_halts_until(&db, &queue, cause, &["--accept-gap"]).last().unwrap().1, 100);
    }
}

#[test]
fn a_table_that_is_unpublished_swapped_or_recreated_is_a_gap_that_stops_no_other() {
    for guard in ["select", "drop event trigger rowcast_guard"] {
        for (damage, cause) in [
            (
                "alter publication rowcast drop table t; insert into t values (2); alter publication rowcast add table t",
                "taken out of the publication",
            ),
            (
                "create table copy (like t including all); alter table t rename to old; alter table copy rename to t",
                "public.t is no longer the table",
            ),
            ("drop table t; create table t (id int primary key, v text)", "public.t is no longer the table"),
        ] {
            let (db, queue) = activated();
            db.sql(&format!("{guard}; create table u (id int primary key); select rowcast.activate('u', 'mq')"));
            // With the guard, the table is back in the publication before the test can add it.
            db.sql(if guard == "select" { damage.split("; alter publication").next().unwrap() } else { damage });
            let _daemon = db.leader();
            db.until("exists (select from rowcast.gaps)");
            assert_contains(&db.rowcast_fails(&["status"]), &[cause, "rowcast recover"]);
            db.sql("insert into u values (3)");
            assert!(db.events(&queue).iter().any(|event| event["key"]["id"] == 3));

            assert_contains(&db.rowcast_fails(&["recover"]), &[cause, "--accept-gap"]);
            db.rowcast(&["recover", "--accept-gap"]);
            db.sql("insert into t values (4)");
            let told = if cause.contains("no longer the table") { "altered, " } else { "" };
            assert_eq!(mirror::outline(&db.events(&queue)), format!("{told}created 4"));
            db.rowcast(&["status"]);
            assert_eq!(
                db.sql(
                    "select count(*) from pg_class where relreplident = 'f' and relnamespace = 'public'::regnamespace"
                ),
                "2"
            );
        }
    }
}

#[test]
fn a_renamed_or_moved_table_keeps_its_entity_and_a_dropped_one_can_be_replaced() {
    let (db, queue) = activated();
    db.sql(
        "alter table t rename to renamed; insert into renamed values (1);
            create schema other; alter table renamed set schema other; insert into other.renamed values (2)",
    );
    let _daemon = db.daemon();
    assert_eq!(db.events(&queue).iter().map(|event| &event["event"]).collect::<Vec<&Value>>(), ["public.t.created"; 2]);
    db.rowcast(&["doctor"]);

    db.sql("drop schema other cascade");
    assert_eq!(mirror::outline(&db.events(&queue)), "altered");
    db.rowcast(&["deactivate", "public.t", "mq"]);
    db.rowcast(&["status"]);
    db.sql("create table t (id int primary key); select rowcast.activate('public.t', 'mq'); insert into t values (3)");
    db.settle();
    assert_eq!(queue.ids(), [3]);
}

/// The original has row 1 waiting in its backlog, for an endpoint that is not paused.
fn with_backlog() -> (Database, Queue) {
    let (db, queue) = activated();
    db.sql("select rowcast.pause_endpoint('mq'); insert into t values (1)");
    let daemon = db.daemon();
    db.until("waiting = 1 from rowcast.status");
    daemon.stop();
    db.sql("select rowcast.resume_endpoint('mq')");
    (db, queue)
}

fn restore_dump(original: &Database, copy: &Database) {
    let dump = original.server.folder.path.join("dump");
    run(program("pg_dump").args(["-Fc", "-d", &original.url, "-f"]).arg(&dump));
    run(program("pg_restore").args(["--exit-on-error", "-d", &copy.url]).arg(&dump));
}

#[test]
fn a_clone_sends_nothing_and_leaves_the_originals_slot_alone() {
    let (original, queue) = with_backlog();
    let (beside, uninstalled) = (original.sibling("staging", ""), original.sibling("scratch", ""));
    restore_dump(&original, &beside);
    restore_dump(&original, &uninstalled);
    uninstalled.rowcast(&["uninstall", "--discard"]);
    let base_backup = Database::on(original.server.copy(&[], ""));

    for clone in [&beside, &base_backup] {
        assert_contains(&clone.rowcast_fails(&["recover", "--accept-gap"]), &["--same-system", "--clone"]);
        let daemon = clone.daemon();
        daemon.wait_for_log("halted");
        clone.rowcast(&["recover", "--clone"]);
        assert_eq!(clone.sql("select waiting, (select count(*) from rowcast.endpoints) from rowcast.status"), "0|0");
        let own = clone.add_endpoint("mq");
        clone.sql("select rowcast.activate('t', 'mq'); insert into t values (50)");
        clone.settle();
        assert_eq!((own.ids(), queue.depth()), (vec![50], 0));
    }
    original.sql("insert into t values (2)");
    let _daemon = original.daemon();
    original.settle();
    assert_eq!(queue.ids(), [1, 2]);
}

#[test]
fn the_same_system_moved_by_a_dump_delivers_its_backlog() {
    let (original, queue) = with_backlog();
    let moved = Database::on(Postgres::start_unrelated());
    moved.sql("create table shifts_the_oids (); drop table shifts_the_oids");
    restore_dump(&original, &moved);
    let [(waited, 1), (later, 100)] =
        assert_halts_until(&moved, &queue, "restored, copied or upgraded", &["--same-system"])[..]
    else {
        panic!("not the backlog and the new row")
    };
    assert!(waited < later);
}

#[test]
fn after_a_rewind_numbers_keep_rising_even_under_a_wrong_clock() {
    let (original, queue) = activated();
    let backups = [(); 2].map(|()| Database::on(original.server.copy(&[], "")));
    let last = deliver_first_row(&original, &queue);
    assert!(assert_halts_until(&backups[0], &queue, "is gone", &["--same-system"])[0].0 > last);

    let far_ahead = last + 365 * 86_400_000_000;
    assert_contains(&backups[1].rowcast_fails(&["recover", "--same-system", "--above", "9007199254740992"]), &["2^53"]);
    let arrivals =
        assert_halts_until(&backups[1], &queue, "is gone", &["--same-system", "--above", &far_ahead.to_string()]);
    assert!(arrivals[0].0 > far_ahead);
}

#[test]
fn a_publication_that_was_altered_and_altered_back_stays_a_gap() {
    let (db, queue) = activated();
    db.sql("alter publication rowcast set (publish = 'insert')");
    db.sql("insert into t values (1); delete from t");
    db.sql("alter publication rowcast set (publish = 'insert, update, delete, truncate')");
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(queue.ids(), [1]);
    assert_contains(&db.rowcast_fails(&["status"]), &["altered for a while"]);
    db.rowcast(&["recover", "--accept-gap"]);
    db.rowcast(&["status"]);
}

#[test]
fn a_swap_after_a_rename_is_a_gap() {
    let (db, _queue) = activated();
    db.sql("alter table t rename to u");
    db.sql("create table n (like u including all); alter table u rename to old; alter table n rename to u");
    assert_eq!(db.sql("select message from rowcast.gaps"), "public.u is no longer the table that public.t reads");
}

#[test]
fn a_publication_from_before_18_is_remade_so_that_generated_columns_stay_writable() {
    let (db, _queue) = activated();
    db.sql("alter table t add twice int generated always as (id * 2) stored");
    if db.version() >= 18 {
        db.sql("alter publication rowcast set (publish_generated_columns = none)");
        assert_eq!(db.sql("select code from rowcast.gaps"), "publication_changed");
        db.rowcast(&["recover", "--accept-gap"]);
    }
    assert_eq!(db.sql("insert into t values (1); update t set id = 2 returning twice"), "4");
}

#[test]
fn a_table_that_was_dropped_and_made_again_is_offered_a_backfill() {
    let (db, _queue) = activated();
    db.sql("drop table t; create table t (id int primary key); insert into t values (1)");
    assert_eq!(db.sql("select * from rowcast.gap_backfills"), "public.t|mq");
    assert_contains(
        &db.rowcast(&["recover", "--accept-gap", "--backfill"]),
        &["Started backfill 1, of public.t to mq"],
    );
}
