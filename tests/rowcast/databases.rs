//! One daemon for several databases.

use std::process::{Command, Stdio};

use crate::monitoring::get;
use crate::support::process::{Folder, free_port};
use crate::support::*;

#[test]
fn each_database_has_its_own_events_and_metrics_and_one_that_fails_disturbs_no_other() {
    let ((first, queue), (second, port)) = (activated(), (Database::installed(), free_port()));
    let late = first.sibling("late", "");
    second.point("mq", &queue.url, &queue);
    second.sql("create table t (id int primary key); select rowcast.activate('t', 'mq')");
    let missing = first.server.url("missing");
    let listen = format!("127.0.0.1:{port}");
    let mut command = first.command(&["run", "--listen", &listen]);
    let daemon = Daemon::spawn(
        command.args([&first.url, &second.url, &late.url, &missing].map(|url| format!("--database={url}"))),
    );

    for (db, id) in [(&first, 1), (&second, 2)] {
        db.sql(&format!("insert into t values ({id})"));
        db.settle();
    }
    assert_eq!(queue.ids(), [1, 2]);
    daemon.wait_for_log("run{database=late}: retrying: rowcast is not installed");
    late.rowcast(&["init"]);
    late.until("daemon_running from rowcast.status");
    assert_contains(&get(port, "/healthz"), &["503", "missing: database_unreachable"]);
    assert_contains(&get(port, "/livez"), &["200 OK"]);
    let metrics = get(port, "/metrics");
    let delivered = |source| format!(r#"rowcast_delivered_events_total{{endpoint="mq",source="{source}"}} 1"#);
    assert_contains(
        &metrics,
        &[&delivered("postgres"), &delivered("postgres-2"), r#"rowcast_database_up{source="missing"} 0"#],
    );
    assert_eq!(metrics.matches("# TYPE rowcast_leader ").count(), 1);
    let folder = Folder::create();
    let body = std::fs::File::open(folder.write("metrics", metrics.split_once("\r\n\r\n").unwrap().1)).unwrap();
    let checked = Command::new("promtool").args(["check", "metrics"]).stdin(Stdio::from(body)).output().unwrap();
    assert_ne!(checked.status.code(), Some(1), "{}", database::text(&checked));

    second.server.stop();
    first.sql("insert into t values (3)");
    first.settle();
    assert_eq!(queue.ids(), [3]);
    assert_contains(&first.rowcast_fails(&["status", "-d", &first.url, "-d", &late.url]), &["only run and console"]);
}
