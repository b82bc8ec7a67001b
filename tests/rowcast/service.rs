//! The daemon as systemd sees it.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::database::text;
use crate::support::process::{Folder, run};
use crate::support::*;

struct Systemd {
    socket: UnixDatagram,
    folder: Folder,
}

impl Systemd {
    fn start(db: &Database) -> (Self, Daemon) {
        let folder = Folder::create();
        let socket = UnixDatagram::bind(folder.path.join("notify")).unwrap();
        socket.set_read_timeout(Some(patience())).unwrap();
        let systemd = Self { socket, folder };
        let daemon = Daemon::spawn(db.command(&["run"]).env("NOTIFY_SOCKET", systemd.folder.path.join("notify")));
        (systemd, daemon)
    }

    fn next(&self) -> std::io::Result<String> {
        let mut message = [0; 4096];
        match self.socket.recv(&mut message) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => self.next(),
            received => received.map(|length| String::from_utf8_lossy(&message[..length]).into_owned()),
        }
    }

    #[track_caller]
    fn hears(&self, wanted: &str) {
        eventually(wanted, || self.next().unwrap().contains(wanted));
    }
}

#[test]
fn it_is_ready_and_alive_while_both_servers_are_down() {
    let (db, queue) = activated();
    let to_broker = Proxy::to(Broker::shared().port);
    to_broker.close();
    db.point("mq", &broker::url(to_broker.port), &queue);
    db.sql("insert into t values (1)");
    db.server.stop();

    let (systemd, mut daemon) = Systemd::start(&db);
    for message in ["READY=1", "STATUS=retrying: cannot connect to PostgreSQL", "WATCHDOG=1", "WATCHDOG=1"] {
        systemd.hears(message);
    }
    db.server.resume();
    systemd.hears("STATUS=endpoint mq is failing");
    to_broker.open();
    systemd.hears("STATUS=streaming");
    daemon.signal(Signal::SIGTERM);
    systemd.hears("STOPPING=1");
    assert!(daemon.wait().success());
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn the_watchdog_starves_while_the_daemon_is_stuck_and_it_still_stops() {
    let (db, _queue) = activated();
    let (systemd, daemon) = Systemd::start(&db);
    systemd.hears("STATUS=streaming");
    let mut blocker = db.session();
    blocker.sql("begin; lock table rowcast._limits");
    db.until("exists (select from pg_locks where not granted)");
    systemd.socket.set_read_timeout(Some(std::time::Duration::from_secs(2))).unwrap();
    eventually("the pings have stopped", || systemd.next().is_err());
    daemon.stop();
}

#[test]
fn a_wrong_configuration_exits_78() {
    let db = Database::on(Postgres::start(""));
    for (arguments, cause) in [
        (&["run"][..], "rowcast init"),
        (&["run", "--database", "sslmode=maybe"], "sslmode must be"),
        (&["run", "--database", &db.server.url("absent")], "does not exist"),
        (&["run", "--log-level", "loud"], "--log-level"),
    ] {
        let output = db.command(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(78));
        assert_contains(&text(&output), &[cause]);
    }
}

#[test]
fn the_units_verify_and_are_sandboxed() {
    let folder = Folder::create();
    for (file, name) in [("rowcast.service", "rowcast.service"), ("rowcast@.service", "rowcast@shop.service")] {
        let unit = std::fs::read_to_string(format!("{}/systemd/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        // `verify` insists that the program exists.
        let path = folder
            .write(name, unit.replace("ExecStart=rowcast", &format!("ExecStart={}", env!("CARGO_BIN_EXE_rowcast"))));
        let verified = Command::new("systemd-analyze").args(["verify", &path]).output().unwrap();
        assert!(verified.status.success() && !text(&verified).contains("rowcast"), "{}", text(&verified));
        // In tenths: an exposure of 2.0 fails.
        run(Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=19", &path]));
    }
}

#[test]
fn a_removed_endpoint_s_fault_leaves_the_status_line() {
    let (db, _queue) = activated();
    let (systemd, _daemon) = Systemd::start(&db);
    db.sql(&format!("select rowcast.add_endpoint('dead', '{}')", broker::url(process::free_port())));
    systemd.hears("STATUS=endpoint dead is failing");
    db.sql("select rowcast.remove_endpoint('dead')");
    systemd.hears("STATUS=streaming");
}

#[test]
fn only_lapin_s_thread_gives_way_and_none_changes_its_niceness() {
    let (db, _queue) = activated();
    let daemon = db.daemon();
    db.sql("insert into t values (1)");
    db.settle();
    let scheduling = |stat: std::path::PathBuf| {
        let stat = std::fs::read_to_string(stat).ok()?;
        let fields: Vec<_> = stat.split(' ').collect();
        Some([fields[1], fields[18], fields[40]].join(" "))
    };
    let threads = std::fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap();
    let threads: Vec<_> = threads.filter_map(|thread| scheduling(thread.unwrap().path().join("stat"))).collect();
    let own = scheduling("/proc/self/stat".into()).unwrap();
    assert_eq!(threads[0].split_once(' ').unwrap().1, own.split_once(' ').unwrap().1);
    let niceness = own.split(' ').nth(1).unwrap();
    assert!(threads.contains(&format!("(lapin-io-loop) {niceness} 3")), "{threads:?}");
}
