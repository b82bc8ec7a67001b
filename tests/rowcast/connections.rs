//! Reaching both servers as their own clients do, and keeping passwords out of sight.

use lapin::options::ExchangeDeclareOptions;

use crate::support::database::text;
use crate::support::pki::Authority;
use crate::support::process::{Folder, free_port};
use crate::support::queue::unique_name;
use crate::support::*;

const PASSWORD: &str = "s3cr:t/@ %x";
const ESCAPED: &str = "s3cr%3At%2F%40%20%25x";

/// Whether the daemon gets both of its connections, and if so whether they are encrypted; or why not.
pub fn connect(db: &Database, settings: &str, environment: &[(&str, &str)]) -> Result<bool, String> {
    db.until("not exists (select from pg_stat_activity where application_name = 'rowcast')");
    let mut daemon = Daemon::spawn(db.command(&["run", "--database", settings]).envs(environment.iter().copied()));
    eventually("it connects or fails", || {
        daemon.exit_status().is_some() || daemon.log().contains("leading") || daemon.log().contains("retrying")
    });
    match db
        .sql("select ssl from pg_stat_ssl join pg_stat_activity using (pid) where application_name = 'rowcast'")
        .as_str()
    {
        "t\nt" => Ok(true),
        "f\nf" => Ok(false),
        _ => Err(daemon.log()),
    }
}

#[test]
fn libpq_settings_work_for_both_connections() {
    let db = Database::installed();
    db.sql(&format!(
        "create role scram superuser login password '{PASSWORD}'; create role plain superuser login password '{PASSWORD}';
         create role certified superuser login; create role encrypted superuser login; create role bare superuser login;
         set password_encryption = md5; create role old superuser login password '{PASSWORD}'"
    ));
    let (port, files, sockets) = (db.server.port, Folder::create(), db.server.folder.path.display());
    let at = |rest: &str| format!("host=localhost hostaddr=127.0.0.1 port={port} dbname=postgres {rest}");
    assert_eq!(connect(&db, &at("user=postgres"), &[]), Ok(false));
    assert_contains(&connect(&db, &at("user=postgres sslmode=require"), &[]).unwrap_err(), &["does not offer TLS"]);

    db.server.folder.write("data/pg_hba.conf", "local all all trust\nhost all scram all scram-sha-256\nhost all old all md5\n\
        host all plain all password\nhostssl all certified all cert\nhostssl all encrypted all trust\nhostnossl all bare all trust\n\
        host all postgres all trust\n");
    let authority = Authority::create();
    db.serve_tls(authority.issue("localhost"), &authority);
    let (root, stranger) =
        (files.write("root.crt", authority.pem()), files.write("other.crt", Authority::create().pem()));
    let (certificate, key) = authority.issue("certified");
    let (certificate, key) = (files.write("client.crt", certificate), files.write_private("client.key", &key));
    files.write_private(".pgpass", &format!("\u{feff}localhost:{port}:*:scram:{}\r\n", PASSWORD.replace(':', "\\:")));
    let by_address = format!("host=127.0.0.1 port={port} user=postgres sslrootcert={root}");

    for (settings, encrypted) in [
        (at("user=postgres sslmode=disable"), false),
        (at("user=postgres sslmode=allow"), false),
        (at("user=encrypted sslmode=allow"), true),
        (at("user=postgres"), true),
        (at("user=bare sslmode=prefer"), false),
        (at("user=postgres sslmode=require"), true),
        (format!("{by_address} sslmode=verify-ca"), true),
        (at(&format!("user=postgres sslmode=verify-full sslrootcert={root}")), true),
        (at(&format!("user=certified sslcert={certificate} sslkey={key}")), true),
        (at(&format!("user=scram password='{PASSWORD}' channel_binding=require")), true),
        (at(&format!("user=scram password='{PASSWORD}' channel_binding=disable")), true),
        (at(&format!("user=old password='{PASSWORD}'")), true),
        (at(&format!("user=plain password='{PASSWORD}'")), true),
        (
            format!("postgresql://scram:{ESCAPED}@127.0.0.1:{},127.0.0.1:{port}/postgres?sslmode=disable", free_port()),
            false,
        ),
        (format!("postgres:///postgres?host={sockets}&port={port}&user=postgres&sslmode=require"), false),
    ] {
        assert_eq!(connect(&db, &settings, &[]), Ok(encrypted), "{settings}");
    }
    assert_eq!(connect(&db, &at("user=scram"), &[("HOME", files.path.to_str().unwrap())]), Ok(true));
    let variables = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port.to_string()),
        ("PGUSER", "scram"),
        ("PGPASSWORD", PASSWORD),
        ("PGDATABASE", "postgres"),
    ];
    assert_eq!(connect(&db, "", &variables), Ok(true));

    for (settings, cause) in [
        (format!("{by_address} sslmode=verify-full"), "not valid for name"),
        (at(&format!("user=postgres sslmode=verify-ca sslrootcert={stranger}")), "invalid peer certificate"),
        (at(&format!("user=postgres sslmode=require sslrootcert={stranger}")), "invalid peer certificate"),
        (at("user=postgres sslmode=verify-full"), "needs a root certificate"),
        (at(&format!("user=plain password='{PASSWORD}' channel_binding=require")), "channel binding"),
        (at("user=encrypted sslmode=disable"), "pg_hba.conf"),
        (at("user=scram"), "password"),
    ] {
        assert_contains(&connect(&db, &settings, &[]).unwrap_err(), &[cause]);
    }

    // The self-signed certificate of PostgreSQL's manual: its own root, with only a common name.
    let identity = pki::self_signed("localhost");
    let certificate = files.write("self.crt", &identity.0);
    db.serve_tls(identity, &authority);
    let settings = at(&format!(
        "user=scram password='{PASSWORD}' channel_binding=require sslmode=verify-full sslrootcert={certificate}"
    ));
    assert_eq!(connect(&db, &settings, &[]), Ok(true));
}

#[test]
fn amqps_verifies_and_takes_a_private_authority() {
    let (db, queue) = activated();
    let broker = Broker::shared();
    let _daemon = db.daemon();
    db.sql("select rowcast.pause_endpoint('mq'); insert into t values (1)");
    let url = |host| format!("amqps://guest:guest@{host}:{}", broker.tls_port);
    let add = |host, more: &[&str]| {
        db.rowcast(&[&["endpoint", "add", "mq", &url(host), "--exchange", &queue.name], more].concat())
    };
    add("localhost", &[]);
    db.until("reason like '%UnknownIssuer%' from rowcast.endpoints");
    add("127.0.0.1", &["--ca-file", &broker.ca_file]);
    db.until("reason like '%not valid for name%' from rowcast.endpoints");
    add("localhost", &["--ca-file", &broker.ca_file]);
    db.rowcast(&["endpoint", "resume", "mq"]);
    db.settle();
    assert_eq!(queue.ids(), [1]);
}

#[test]
fn escaped_names_named_secrets_and_an_exchange_with_other_arguments_work() {
    let (db, _) = activated();
    let (broker, user) = (Broker::shared(), unique_name());
    broker.control(&["add_vhost", "a/b c"]);
    broker.control(&["add_user", &user, PASSWORD]);
    broker.control(&["set_permissions", "-p", "a/b c", &user, ".*", ".*", ".*"]);
    let url = |login: &str| format!("amqp://{login}@127.0.0.1:{}/a%2Fb%20c", broker.port);
    let queue = Queue::declare(&url(&format!("{user}:{ESCAPED}")), &[], None);
    queue.on_channel(async |channel| {
        let options = ExchangeDeclareOptions { durable: true, auto_delete: true, ..Default::default() };
        channel.exchange_declare("odd".into(), lapin::ExchangeKind::Fanout, options, Default::default()).await
    });
    let credentials = Folder::create();
    credentials.write("plain", format!("{PASSWORD}\n"));
    credentials.write("secret_saved", format!("\u{feff}{PASSWORD}\r\n"));
    let _daemon = Daemon::spawn(
        db.command(&["run"]).env("CREDENTIALS_DIRECTORY", &credentials.path).env("ROWCAST_SECRET_MY_MQ", PASSWORD),
    );

    for (id, secret) in [None, Some("plain"), Some("saved"), Some("my-mq")].into_iter().enumerate() {
        let (name, url) = (format!("e{id}"), if secret.is_some() { url(&user) } else { queue.url.clone() });
        let options = serde_json::json!({"secret": secret, "exchange": "odd", "queue": queue.name});
        db.sql(&format!("select rowcast.add_endpoint('{name}', '{url}', jsonb_strip_nulls('{options}')), rowcast.activate('t', '{name}')"));
    }
    db.sql("insert into t values (1)");
    db.settle();
    assert_eq!(queue.ids(), [1; 4]);
    db.rowcast(&["endpoint", "add", "e0", &url(&user), "--secret", "absent"]);
    db.until("reason like '%ROWCAST_SECRET_ABSENT%' from rowcast.endpoints where name = 'e0'");
}

#[test]
fn a_password_appears_nowhere() {
    let (db, queue) = activated();
    db.server.folder.write("data/pg_hba.conf", "local all all trust\nhost all all all scram-sha-256\n");
    db.sql("alter role postgres password 'hunter2'; select pg_reload_conf()");
    let db = Database { url: db.url.replace("postgres@", "postgres:hunter2@"), ..db.clone() };
    db.point("mq", &queue.url.replace(":guest", ":hunter2"), &queue);
    let daemon = Daemon::spawn(&mut db.command(&["run", "--log-level", "trace"]));
    db.sql("insert into t values (1)");
    db.until("reason like '%ACCESS_REFUSED%' from rowcast.endpoints");

    let wrong = db.url.replace("hunter2", "hunter22");
    let mut seen = String::new();
    for arguments in [
        &["status"][..],
        &["endpoint", "list", "--json"],
        &["--help"],
        &["status", "--database", &wrong, "--log-level", "trace"],
        &["status", "--database", "postgres://u:hunter2/x@host/db"],
        &["status", "--database", "postgre://u:hunter2@host/db"],
        &["status", "--database", "password=a hunter2"],
        &["status", &wrong],
        &["endpoint", "add", "e", "amqp://u:hunter2/x@host"],
        &["endpoint", "add", "e", "amqp://u:hunter2"],
        &["endpoint", "add", "amqp://u:hunter2@host", "e"],
        &["activate", "t", "amqp://u:hunter2@host"],
    ] {
        seen += &text(&db.command(arguments).output().unwrap());
    }
    for view in db.sql("select viewname from pg_views where schemaname = 'rowcast'").lines() {
        seen += &db.sql(&format!("select * from rowcast.{view}"));
    }
    seen += &daemon.stop();
    seen += &db.server.with_process(|server| server.log());
    assert_contains(&seen, &["password authentication failed", "amqp://guest@127.0.0.1"]);
    assert_eq!(seen.lines().find(|line| line.contains("hunter2")), None);
}
