//! `doctor`, `/metrics`, `/healthz`, the alert rules and the log formats.

use std::process::Command;

use crate::support::process::{free_port, run};
use crate::support::*;

pub fn get(port: u16, path: &str) -> String {
    web::request(&format!("http://127.0.0.1:{port}{path}"), &[], None)
}

#[test]
fn metrics_and_health_follow_the_state_and_the_alert_rules_use_them() {
    let (db, _queue) = activated();
    db.sql(
        r#"create table "o""dd" (); select rowcast.activate('o"dd', 'mq'), rowcast.set_limit(3, '1 hour', 't');
              insert into t select generate_series(1, 5)"#,
    );
    let port = free_port();
    let daemon =
        Daemon::spawn(&mut db.command(&["run", "--listen", &format!("127.0.0.1:{port}"), "--log-format", "json"]));
    db.until("waiting = 2 and (select used = 3 from rowcast.limits where mode = 'delay') from rowcast.status");
    assert_contains(&get(port, "/healthz"), &["200 OK"]);
    eventually("the confirms are counted", || {
        get(port, "/metrics").contains(r#"rowcast_delivered_events_total{endpoint="mq",source="postgres"} 3"#)
    });
    assert_contains(
        &get(port, "/metrics"),
        &[
            r#"rowcast_leader{source="postgres"} 1"#,
            r#"rowcast_healthy{source="postgres"} 1"#,
            r#"rowcast_retained_wal_bytes{source="postgres"} "#,
            r#"rowcast_commit_to_confirm_seconds_count{endpoint="mq",source="postgres"} 3"#,
            r#"rowcast_backlog_events{endpoint="mq",entity="public.t",source="postgres"} 2"#,
            r#"rowcast_backlog_events{endpoint="mq",entity="public.o\"dd",source="postgres"} 0"#,
            r#"rowcast_error_log_events{endpoint="mq",source="postgres"} 0"#,
            r#"rowcast_limit_used_events{endpoint="",entity="public.t",mode="delay",per="01:00:00",source="postgres"} 3"#,
        ],
    );

    db.rowcast(&["endpoint", "add", "mq", &broker::url(free_port())]);
    eventually("it is unhealthy", || get(port, "/healthz").contains("503"));
    assert_contains(&get(port, "/healthz"), &["endpoint_failing"]);
    let (metrics, rules) = (get(port, "/metrics"), concat!(env!("CARGO_MANIFEST_DIR"), "/examples/alerts.yml"));
    run(Command::new("promtool").args(["check", "rules", rules]));
    let rules = std::fs::read_to_string(rules).unwrap();
    let words = rules.split(|character: char| !character.is_alphanumeric() && character != '_');
    assert_contains(&metrics, &words.filter(|word| word.starts_with("rowcast_")).collect::<Vec<_>>());

    db.server.stop();
    assert_contains(&get(port, "/healthz"), &["503", "database_unreachable"]);
    assert_contains(
        &get(port, "/metrics"),
        &[r#"rowcast_database_up{source="postgres"} 0"#, r#"rowcast_leader{source="postgres"} 0"#],
    );
    for line in daemon.stop().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string());
    }
}

#[test]
fn without_listen_no_port_opens() {
    let (db, _queue) = activated();
    let daemon = db.leader();
    let sockets = std::fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().flatten();
    let sockets: Vec<_> = sockets.filter_map(|file| Some(file.path().read_link().ok()?.to_str()?.to_owned())).collect();
    let table =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default()).concat();
    let own = table
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|row| sockets.contains(&format!("socket:[{}]", row[9])));
    let states: Vec<_> = own.map(|row| row[3]).collect();
    assert!(!states.is_empty() && !states.contains(&"0A"), "0A is LISTEN: {states:?}");
}

#[test]
fn doctor_gives_every_finding_its_fix() {
    let (db, _queue) = activated();
    let _daemon = db.leader();
    assert_contains(
        &db.rowcast(&["doctor"]),
        &["public.t is published with full old rows", "endpoint mq is reachable", "max_slot_wal_keep_size"],
    );

    let mut holder = db.session();
    let pid = holder.sql("begin; insert into t values (1); select pg_backend_pid()");
    db.sql("create publication everything for all tables; select pg_logical_emit_message(false, 'filler', repeat('x', 110000000))");
    db.rowcast(&["endpoint", "add", "down", &broker::url(free_port())]);
    db.rowcast(&["endpoint", "add", "locked", &Broker::shared().url().replace(":guest", ""), "--secret", "absent"]);
    db.until("confirmed_flush_lsn - restart_lsn > 100e6 from pg_replication_slots");

    let output = db.command(&["doctor", "--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let findings: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert!(findings.iter().all(|finding| finding["severity"] == "ok" || finding["remedy"].is_string()));
    assert_contains(
        &database::text(&output),
        &[
            &format!("held by the transaction of process {pid}"),
            "publication everything has rowcast's tables",
            "endpoint down: cannot connect",
            "endpoint locked was not tried",
        ],
    );
}

#[test]
fn doctor_looks_again_at_a_table_that_has_changed_since_the_daemon_found_it_in_order() {
    let (db, _queue) = activated();
    let daemon = db.leader();
    db.until("count(*) = 1 from rowcast._checked");
    daemon.stop();
    let findings = || database::text(&db.command(&["doctor"]).output().unwrap());
    assert_contains(&findings(), &["public.t is published with full old rows"]);
    db.sql("drop event trigger rowcast_guard; alter table t replica identity default");
    assert_contains(&findings(), &["the table of public.t is not set up as rowcast needs it"]);
}

#[test]
fn the_runbook_has_an_entry_for_every_code() {
    let read = |path| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let sql = ["sql/internal/health.sql", "sql/internal/publishing.sql"].map(read).concat();
    let prefixes = [
        "slot_",
        "no_slot",
        "publication_",
        "table_",
        "storage_half",
        "storage_full",
        "daemon_",
        "not_reading",
        "synchronous_standby",
        "copy",
        "activation_",
        "upkeep_",
    ];
    let is_code = |word: &&str| {
        prefixes.iter().any(|prefix| word.starts_with(prefix)) && !word.contains(' ') && !word.ends_with("_names")
    };
    let codes: Vec<_> =
        sql.split('\'').filter(is_code).chain(["endpoint_failing"]).map(|code| format!("`{code}`")).collect();
    assert!(codes.len() > 12);
    assert_contains(&read("docs/runbook.md"), &codes.iter().map(String::as_str).collect::<Vec<_>>());
}
