//! Reading what was written while the reader was stopped, and discarding it.

use std::os::fd::AsRawFd;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::binaries::PerBinary;
use crate::ceiling;
use crate::report::{Bench, Case, case};
use crate::rig::*;
use crate::support::*;
use crate::workloads::orders;

pub fn socket_alone(written: &PerBinary<Written>, events: usize) -> Case<'_, 3> {
    case("the replication socket alone", move || only_rate(ceiling::bare_socket(&written.copy(""), events)))
}

/// Overrules the daemon and the kernel, for each of its sockets.
fn force_receive_buffer(daemon: &Daemon, bytes: usize) {
    let process = pidfd_open(Pid::from_raw(daemon.id() as i32).unwrap(), PidfdFlags::empty()).unwrap();
    for entry in std::fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().flatten() {
        let number = entry.file_name().to_str().unwrap().parse().unwrap();
        let copy = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).unwrap();
        if std::fs::read_link(format!("/proc/self/fd/{}", copy.as_raw_fd()))
            .unwrap()
            .to_str()
            .unwrap()
            .contains("socket")
        {
            socket2::Socket::from(copy).set_recv_buffer_size(bytes).unwrap();
        }
    }
}

pub fn each_connection(bench: &Bench) {
    let rows = bench.rows(1_000_000);
    let written = &PerBinary::new(move || orders(rows));
    let discard = move |db: &Database, daemon: Daemon| rate_by(CONFIRMED, db, &daemon, rows);
    let by_url = move |name: &str, url: fn(&Database) -> String| {
        case(name, move || {
            let db = written.copy("");
            discard(&db, Daemon::spawn(&mut db.command(&["run", "--database", &url(&db)])))
        })
    };
    let mut cases = vec![
        case("Debezium", move || debezium_discarding(&written.copy(""), &[], rows)),
        by_url("rowcast", |db| db.url.clone()),
        by_url("a Unix socket", |db| {
            format!("host={} port={} user=postgres dbname=postgres", db.server.folder.path.display(), db.server.port)
        }),
        by_url("TLS", |db| {
            let authority = pki::Authority::create();
            db.serve_tls(authority.issue("localhost"), &authority);
            format!("{}?sslmode=require", db.url)
        }),
        by_url("20 ms away", |db| db.through(ceiling::twenty_milliseconds_from(db.server.port)).url),
    ];
    cases.extend([64, 208, 4096].map(|kilobytes| {
        case(format!("a buffer of {kilobytes} kB"), move || {
            let db = written.copy("");
            let daemon = db.leader();
            force_receive_buffer(&daemon, kilobytes << 10);
            discard(&db, daemon)
        })
    }));
    cases.push(socket_alone(written, rows));
    cases.push(case("the decoder alone", move || only_rate(ceiling::bare_decoder(&written.copy(""), rows))));
    bench.table("catching up", RATE_COLUMNS, true, cases);
}
