//! Processes and folders that end with the test, even if it is killed.

use std::fs::File;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::eventually;

/// A port below the ephemeral range, so that no outgoing connection takes it while its server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate = || (10_000 + (std::process::id() * 1009 + NEXT.fetch_add(1, Ordering::Relaxed)) % 20_000) as u16;
    std::iter::repeat_with(candidate).find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// The folder named by `variable`, else the last of `defaults` that holds `program`.
pub fn locate(variable: &str, program: &str, defaults: impl IntoIterator<Item = PathBuf>) -> PathBuf {
    let given = std::env::var_os(variable).map(PathBuf::from);
    let found = given.or_else(|| defaults.into_iter().filter(|folder| folder.join(program).exists()).max());
    found
        .filter(|folder| folder.join(program).exists())
        .unwrap_or_else(|| panic!("{program} not found: run scripts/test, or set {variable}"))
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.into_owned()
}

/// Runs a shell script when dropped, or when this process dies.
struct Cleanup(Child);

impl Cleanup {
    fn new(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("read -r disarmed || {{ {script}; }}"), "sh"]).arg(argument).process_group(0);
        Self(shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    fn disarm(&mut self) {
        let _ = self.0.stdin.take().map(|mut stdin| std::io::Write::write_all(&mut stdin, b"\n"));
    }
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub struct Folder {
    pub path: PathBuf,
    _cleanup: Cleanup,
}

impl Folder {
    pub fn create() -> Self {
        let path = tempfile::Builder::new().prefix("rowcast-").tempdir_in("/tmp").unwrap().keep();
        run(Command::new("chmod").arg("755").arg(&path));
        // A server that is still dying may write while it is removed.
        Self { _cleanup: Cleanup::new(r#"rm -rf "$1" || { sleep 2; rm -rf "$1"; }"#, &path), path }
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path.join(name);
        std::fs::write(&path, contents).unwrap();
        path.to_str().unwrap().into()
    }

    pub fn write_private(&self, name: &str, contents: &str) -> String {
        let path = self.write(name, contents);
        run(Command::new("chmod").args(["600", &path]));
        path
    }
}

/// A process in a group of its own, with its output in a file.
pub struct Process {
    child: Child,
    log: PathBuf,
    cleanup: Cleanup,
}

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        command.process_group(0).stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { cleanup: Cleanup::new(r#"kill -KILL "-$1""#, child.id().to_string()), child, log: log.into() }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), || self.log().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        let _ = kill(Pid::from_raw(self.id() as i32), signal);
    }

    /// Signals the process and its descendants.
    pub fn signal_all(&self, signal: Signal) {
        fn descend(pid: u32, signal: Signal) {
            let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let children: String =
                tasks.filter_map(|task| std::fs::read_to_string(task.path().join("children")).ok()).collect();
            let _ = kill(Pid::from_raw(pid as i32), signal);
            children.split_whitespace().for_each(|child| descend(child.parse().unwrap(), signal));
        }
        descend(self.id(), signal);
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap().inspect(|_| self.cleanup.disarm())
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("the process exits", || self.exit_status().is_some());
        self.exit_status().unwrap()
    }

    pub fn kill(&mut self) {
        if self.exit_status().is_none() {
            self.signal_all(Signal::SIGKILL);
            let _ = self.child.wait();
            self.cleanup.disarm();
        }
    }

    /// The most memory that it has had resident.
    pub fn peak_megabytes(&self) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    pub fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / 100.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().map(|line| line.chars().take(400).collect::<String>()).collect();
            eprintln!("--- {}\n{}", self.log.display(), lines[lines.len().saturating_sub(10)..].join("\n"));
        }
        self.kill();
    }
}
