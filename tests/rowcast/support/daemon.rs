use std::ops::{Deref, DerefMut};
use std::process::Command;

use nix::sys::signal::Signal;

use super::process::{Folder, Process};

/// A running `rowcast` command. Dropping it is a `kill -9`.
pub struct Daemon {
    process: Process,
    _folder: Folder,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Self {
        let folder = Folder::create();
        Self { process: Process::spawn(command, &folder.path.join("rowcast.log")), _folder: folder }
    }

    /// Stops it cleanly, and returns its output.
    #[track_caller]
    pub fn stop(mut self) -> String {
        self.signal(Signal::SIGTERM);
        let status = self.wait();
        assert!(status.success(), "{status}");
        self.log()
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Drop for Daemon {
    // The daemon recovers from its own bugs by starting again, which would hide them from most tests.
    fn drop(&mut self) {
        const OUTSIDE_CAUSES: [&str; 11] = [
            "database \"missing\" does not exist",
            "is not installed in database late",
            "the secret mask",
            "connection",
            "cannot connect",
            "the database system",
            "is active for PID",
            "pg_hba.conf",
            "cannot be decoded",
            "slot",
            "full_disk",
        ];
        let log = self.log();
        let own = log
            .lines()
            .find(|line| line.contains("retrying: ") && !OUTSIDE_CAUSES.iter().any(|cause| line.contains(cause)));
        assert!(own.is_none() || std::thread::panicking(), "the daemon failed by itself: {own:?}");
    }
}
