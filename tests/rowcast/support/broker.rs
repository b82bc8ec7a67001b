//! A RabbitMQ node.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use lapin::types::AMQPValue;

use super::pki::Authority;
use super::process::{Folder, Process, free_port, locate, run};
use super::{Queue, eventually};

/// The shared broker's `max_message_size`.
pub const SIZE_LIMIT: usize = 2_000_000;

static PROGRAMS: LazyLock<PathBuf> =
    LazyLock::new(|| locate("ROWCAST_TEST_RABBITMQ", "rabbitmq-server", ["/usr/lib/rabbitmq/bin".into()]));

/// Erlang's name server. Left to itself, a node would start one that outlives the tests.
static NAME_SERVER: LazyLock<(u16, Process, Folder)> = LazyLock::new(|| {
    let (port, folder) = (free_port(), Folder::create());
    let mut epmd = Command::new("epmd");
    epmd.env("PATH", path()).args(["-address", "127.0.0.1", "-port", &port.to_string()]);
    (port, Process::spawn(&mut epmd, &folder.path.join("epmd.log")), folder)
});

static SHARED: LazyLock<Broker> =
    LazyLock::new(|| Broker { is_shared: true, ..Broker::start(&format!("max_message_size = {SIZE_LIMIT}")) });

/// Erlang is in the `bin` of the prefix that RabbitMQ is installed under.
fn path() -> String {
    format!("{}/../../../bin:/usr/bin:/bin", PROGRAMS.display())
}

pub struct Broker {
    pub process: Process,
    folder: Folder,
    pub port: u16,
    pub tls_port: u16,
    pub stream_port: u16,
    /// Signed the broker's certificate, which is for `localhost`.
    pub ca_file: String,
    pub node: String,
    is_shared: bool,
}

impl Broker {
    /// For tests that leave the broker itself alone.
    pub fn shared() -> &'static Self {
        &SHARED
    }

    /// `settings` are lines for rabbitmq.conf.
    pub fn start(settings: &str) -> Self {
        Self::start_trusting("", settings)
    }

    /// `clients` is the authority that signs their certificates, if they are to show any.
    pub fn start_trusting(clients: &str, settings: &str) -> Self {
        let verify = if clients.is_empty() { "verify_none" } else { "verify_peer" };
        let (folder, port, tls_port, stream_port) = (Folder::create(), free_port(), free_port(), free_port());
        let authority = Authority::create();
        let (certificate, key) = authority.issue("localhost");
        let ca_file = folder.write("ca.pem", authority.pem() + clients);
        let listeners = format!(
            "listeners.tcp.1 = 127.0.0.1:{port}\nlisteners.ssl.1 = 127.0.0.1:{tls_port}\nssl_options.cacertfile = {ca_file}\n\
             ssl_options.certfile = {}\nssl_options.keyfile = {}\nssl_options.verify = {verify}\n\
             stream.listeners.tcp.1 = 127.0.0.1:{stream_port}\nstream.advertised_host = 127.0.0.1\n\
             distribution.listener.interface = 127.0.0.1\nlog.console = true\nlog.file = false\n",
            folder.write("broker.pem", certificate),
            folder.write("broker.key", key),
        );
        folder.write("rabbitmq.conf", format!("{listeners}{settings}\n"));
        folder.write("plugins", "[rabbitmq_stream, rabbitmq_amqp1_0, rabbitmq_auth_mechanism_ssl].");
        let node = format!("rabbit{port}@localhost");
        let mut broker = Self {
            process: Self::spawn(&folder, &node),
            folder,
            port,
            tls_port,
            stream_port,
            ca_file,
            node,
            is_shared: false,
        };
        broker.wait_until_up(1);
        broker
    }

    fn program(name: &str, folder: &Folder, node: &str) -> Command {
        let mut command = Command::new(PROGRAMS.join(name));
        command
            .env_clear()
            .current_dir(&folder.path)
            .env("PATH", path())
            .env("HOME", &folder.path)
            .env("LANG", "C.UTF-8");
        for (variable, file) in [
            ("CONFIG_FILE", "rabbitmq.conf"),
            ("CONF_ENV_FILE", "none"),
            ("ADVANCED_CONFIG_FILE", "none.config"),
            ("ENABLED_PLUGINS_FILE", "plugins"),
            ("MNESIA_BASE", "data"),
            ("LOG_BASE", "logs"),
        ] {
            command.env(format!("RABBITMQ_{variable}"), folder.path.join(file));
        }
        command
            .env("RABBITMQ_NODENAME", node)
            .env("ERL_EPMD_PORT", NAME_SERVER.0.to_string())
            .env("ERL_EPMD_ADDRESS", "127.0.0.1");
        command.env("RABBITMQ_ERLANG_COOKIE", NAME_SERVER.2.path.file_name().unwrap());
        command
    }

    fn spawn(folder: &Folder, node: &str) -> Process {
        let mut server = Self::program("rabbitmq-server", folder, node);
        Process::spawn(server.env("RABBITMQ_DIST_PORT", free_port().to_string()), &folder.path.join("rabbitmq.log"))
    }

    fn starts(&self) -> usize {
        self.process.log().matches("Server startup complete").count()
    }

    fn wait_until_up(&mut self, starts: usize) {
        eventually("RabbitMQ is up", || {
            assert!(self.process.exit_status().is_none(), "RabbitMQ did not start");
            self.starts() >= starts
        });
    }

    /// Kills the node with -9, if it runs, and starts it again.
    pub fn restart(&mut self) {
        self.process.kill();
        let starts = self.starts();
        self.process = Self::spawn(&self.folder, &self.node);
        self.wait_until_up(starts + 1);
    }

    #[track_caller]
    pub fn control(&self, arguments: &[&str]) -> String {
        self.run_tool("rabbitmqctl", arguments)
    }

    #[track_caller]
    pub fn run_tool(&self, name: &str, arguments: &[&str]) -> String {
        run(Self::program(name, &self.folder, &self.node).arg("-q").args(arguments))
    }

    pub fn is_version_3(&self) -> bool {
        self.process.log().contains("Starting RabbitMQ 3.")
    }

    /// How AMQP 1.0 names one of its queues.
    pub fn address_of(&self, queue: &str) -> String {
        format!("{}{queue}", if self.is_version_3() { "/amq/queue/" } else { "/queues/" })
    }

    pub fn url(&self) -> String {
        url(self.port)
    }

    /// A durable classic queue, bound to everything on a topic exchange of the same name.
    pub fn queue(&self) -> Queue {
        // What RabbitMQ 4 always does. RabbitMQ 3 otherwise slows to a crawl as a queue grows.
        let on_disk =
            [("x-queue-version", AMQPValue::LongInt(2)), ("x-queue-mode", AMQPValue::LongString("lazy".into()))];
        Queue::declare(&self.url(), if self.is_shared { &on_disk } else { &[] }, Some("#"))
    }
}

pub fn url(port: u16) -> String {
    format!("amqp://guest:guest@127.0.0.1:{port}/%2f")
}
