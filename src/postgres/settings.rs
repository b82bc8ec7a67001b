//! Connection settings, from a connection string over libpq's environment variables and defaults.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustls::SupportedProtocolVersion;
use rustls::version::{TLS12, TLS13};
use secrecy::SecretString;

use super::keywords::Given;
use super::lease::Pools;
use super::require_auth::RequiredAuth;
use super::{Error, Result, pgpass};

const SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// A host name, or a socket's directory.
    pub name: String,
    /// Where to connect instead of resolving `name`.
    pub address: Option<String>,
    pub port: u16,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub user: String,
    pub database: String,
    pub application_name: String,
    pub options: String,
    pub channel_binding: ChannelBinding,
    pub pools: Pools,
    pub(super) hosts: Vec<Host>,
    pub(super) connect_timeout: Duration,
    pub(super) ssl_mode: SslMode,
    pub(super) root_certificate: Option<PathBuf>,
    pub(super) client_identity: Option<(PathBuf, PathBuf)>,
    pub(super) tls_versions: Vec<&'static SupportedProtocolVersion>,
    pub(super) sends_host_name: bool,
    pub(super) required_auth: Option<RequiredAuth>,
    password: Option<SecretString>,
    password_file: Option<PathBuf>,
}

impl Settings {
    pub fn from_environment(connection_string: &str) -> Result<Self> {
        Self::resolve(connection_string, |name| std::env::var(name).ok())
    }

    pub fn resolve(connection_string: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        Given::gather(connection_string, environment)
            .and_then(|given| given.settings())
            .map_err(|cause| Error::Configuration(format!("the database's connection settings are wrong: {cause}")))
    }

    pub(super) async fn password_for(&self, host: &Host) -> Option<SecretString> {
        let name = if SOCKET_DIRECTORIES.contains(&host.name.as_str()) { "localhost" } else { &host.name };
        let wanted = [name, &host.port.to_string(), &self.database, &self.user];
        match &self.password {
            Some(password) => Some(password.clone()),
            None => pgpass::look_up(self.password_file.as_ref()?, wanted).await,
        }
    }
}

impl Given {
    fn hosts(&self) -> Result<Vec<Host>, String> {
        let (names, addresses, ports) = (self.list("host"), self.list("hostaddr"), self.list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if ports.len() > 1 && ports.len() != count {
            return Err("give one port, or one for each host".into());
        }
        let given = |list: &[&str], index: usize| list.get(index).filter(|it| !it.is_empty()).map(ToString::to_string);
        (0..count)
            .map(|index| {
                let port = given(&ports, if ports.len() == 1 { 0 } else { index });
                let port = port.map_or(Ok(5432), |port| port.parse()).or(Err("a port is not a number up to 65535"))?;
                let address = given(&addresses, index);
                let name = given(&names, index).or(address.clone()).unwrap_or_else(|| default_socket_directory(port));
                Ok(Host { name, address, port })
            })
            .collect()
    }

    fn ssl_mode(&self) -> Result<SslMode, String> {
        use SslMode::*;
        let modes = [
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        let requires_tls = self.choice("requiressl", &[("0", false), ("1", true)])? == Some(true);
        match (self.choice("sslmode", &modes)?, self.text("sslrootcert") == Some("system")) {
            (None | Some(VerifyFull), true) => Ok(VerifyFull),
            (_, true) => Err("sslrootcert=system needs sslmode=verify-full".into()),
            (Some(mode), _) if requires_tls && mode < Require => Err(format!(
                "{} asks for TLS, and {} does not; leave one out",
                self.name("requiressl"),
                self.name("sslmode")
            )),
            (mode, _) => Ok(mode.unwrap_or(if requires_tls { Require } else { Prefer })),
        }
    }

    fn tls_versions(&self) -> Result<Vec<&'static SupportedProtocolVersion>, String> {
        let minors = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
        let least = self.choice("ssl_min_protocol_version", &minors)?.unwrap_or(0);
        let most = self.choice("ssl_max_protocol_version", &minors)?.unwrap_or(3);
        if most < least.max(2) {
            let name = self.name("ssl_max_protocol_version");
            return Err(format!("{name} is below TLSv1.2 or the least version that was asked for; raise it"));
        }
        let allowed = [(3, &TLS13), (2, &TLS12)].into_iter().filter(|(minor, _)| (least..=most).contains(minor));
        Ok(allowed.map(|(_, version)| version).collect())
    }

    fn root_certificate(&self) -> Result<Option<PathBuf>, String> {
        let root = self.file("sslrootcert", ".postgresql/root.crt");
        // libpq checks it unasked.
        match self.in_home(".postgresql/root.crl").filter(|list| root.is_some() && list.exists()) {
            Some(list) => Err(format!("rowcast cannot obey the revocation list {}; move it away", list.display())),
            None => Ok(root),
        }
    }

    fn client_identity(&self) -> Result<Option<(PathBuf, PathBuf)>, String> {
        if self.choice("sslcertmode", &[("allow", true), ("disable", false)])? == Some(false) {
            return Ok(None);
        }
        let Some(certificate) = self.file("sslcert", ".postgresql/postgresql.crt") else { return Ok(None) };
        Ok(Some((certificate, self.file("sslkey", ".postgresql/postgresql.key").ok_or("sslcert needs sslkey")?)))
    }

    fn settings(&self) -> Result<Settings, String> {
        use ChannelBinding::*;
        // rowcast writes, so it always looks for the primary.
        self.choice("target_session_attrs", &[("any", ()), ("read-write", ()), ("primary", ())])?;
        let user = self.text("user").map(Into::into).or_else(|| whoami::username().ok()).ok_or("name a user")?;
        let seconds = self.text("connect_timeout").map_or(Ok(0), str::parse::<u16>);
        let seconds = seconds.or(Err("connect_timeout must be a number of seconds"))?;
        let bindings = [("disable", Disable), ("prefer", Prefer), ("require", Require)];
        Ok(Settings {
            pools: Pools::default(),
            database: self.text("dbname").unwrap_or(&user).into(),
            user,
            application_name: self.text("application_name").unwrap_or("rowcast").into(),
            options: self.text("options").unwrap_or_default().into(),
            channel_binding: self.choice("channel_binding", &bindings)?.unwrap_or(Prefer),
            hosts: self.hosts()?,
            connect_timeout: Duration::from_secs(if seconds == 0 { 10 } else { seconds.into() }),
            ssl_mode: self.ssl_mode()?,
            root_certificate: self.root_certificate()?,
            client_identity: self.client_identity()?,
            tls_versions: self.tls_versions()?,
            sends_host_name: self.choice("sslsni", &[("0", false), ("1", true)])?.unwrap_or(true),
            required_auth: RequiredAuth::parse(self.name("require_auth"), &self.list("require_auth"))?,
            password: self.text("password").map(Into::into),
            password_file: self.text("passfile").map(PathBuf::from).or_else(|| self.in_home(".pgpass")),
        })
    }
}

pub(super) fn socket_path(directory: &str, port: u16) -> PathBuf {
    Path::new(directory).join(format!(".s.PGSQL.{port}"))
}

fn default_socket_directory(port: u16) -> String {
    let in_use = SOCKET_DIRECTORIES.into_iter().find(|directory| socket_path(directory, port).exists());
    in_use.unwrap_or(SOCKET_DIRECTORIES[0]).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_string_wins_over_the_environment() {
        let environment = |name: &str| match name {
            "PGHOST" => Some("ignored".into()),
            "PGPORT" => Some("6000".into()),
            "PGUSER" => Some("app".into()),
            _ => None,
        };
        let settings = Settings::resolve("host=a,b", environment).unwrap();
        let hosts: Vec<_> = settings.hosts.iter().map(|host| (host.name.as_str(), host.port)).collect();
        assert_eq!(hosts, [("a", 6000), ("b", 6000)]);
        assert_eq!((settings.user.as_str(), settings.database.as_str()), ("app", "app"));
    }

    #[test]
    fn mistakes_are_named_without_quoting_the_string() {
        for (text, cause) in [
            ("postgres://u:hunter2", "port"),
            ("sslmode=hunter2", "verify-full"),
            ("password=a hunter2=b", "the keyword after password"),
            ("host=a,b,hunter2 port=1,2", "each host"),
        ] {
            let message = Settings::resolve(text, |_| None).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
        }
    }
}
