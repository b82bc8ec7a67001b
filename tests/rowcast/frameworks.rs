//! Consumers that dictate their message: the option `body`, AMQP's properties, and client certificates.

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::endpoints::activated_for;
use crate::support::pki::Authority;
use crate::support::process::Folder;
use crate::support::*;

/// A database whose table `t` is activated for that recipe of the manual.
fn with_recipe(name: &str) -> Database {
    let (db, folder) = (Database::installed(), Folder::create());
    let manual = std::fs::read_to_string(in_repository("docs/frameworks.md")).unwrap();
    let recipe = manual.split("```").find(|block| block.contains(&format!("[endpoints.{name}]"))).unwrap();
    let recipe = recipe.trim_start_matches("toml").replace("amqp://app@mq/%2f", &Broker::shared().url());
    let file = folder.write("rowcast.toml", recipe);
    db.rowcast(&["apply", &file]);
    db.rowcast(&["apply", &file, "--check"]);
    db.rowcast(&["apply", &folder.write("exported.toml", db.rowcast(&["export"])), "--check"]);
    db.sql(&format!("create table t (id int primary key, v text); select rowcast.activate('t', '{name}')"));
    db
}

#[test]
fn a_celery_worker_runs_a_task_for_each_event() {
    let db = with_recipe("celery");
    let mut celery = python();
    celery.current_dir(in_repository("tests/python")).args([
        "-Bm",
        "celery",
        "-A",
        "shop",
        "-b",
        &Broker::shared().url(),
    ]);
    let worker = Daemon::spawn(celery.args([
        "worker",
        "--pool=solo",
        "--loglevel=info",
        "--without-mingle",
        "--without-gossip",
    ]));
    worker.wait_for_log(" ready.");
    let _daemon = db.daemon();
    db.sql(r#"insert into t values (1, 'é "{event}"'); delete from t"#);
    worker.wait_for_log(r#"["public.t.deleted", {"id": 1, "v": "\u00e9 \"{event}\""}]"#);
    assert_contains(&worker.log(), &[r#"["public.t.created", {"id": 1"#]);
}

#[test]
fn the_recipes_for_masstransit_and_spring_give_the_messages_that_those_describe() {
    let (masstransit, spring) = (with_recipe("masstransit"), with_recipe("spring"));
    let (_daemons, queue) = ([masstransit.leader(), spring.leader()], Broker::shared().queue());
    queue.on_channel(async |channel| {
        let (exchange, durable) = (
            "Shop.Contracts:OrderChanged",
            lapin::options::ExchangeDeclareOptions { durable: true, ..Default::default() },
        );
        channel.exchange_declare(exchange.into(), lapin::ExchangeKind::Fanout, durable, Default::default()).await?;
        channel.queue_bind(queue.id(), exchange.into(), "".into(), Default::default(), Default::default()).await
    });
    for db in [&masstransit, &spring] {
        db.sql("insert into t values (1, 'a')");
        db.settle();
    }
    let message = queue.messages().remove(0);
    let (envelope, properties): (Value, _) = (serde_json::from_slice(&message.data).unwrap(), &message.properties);
    assert_eq!(properties.content_type(), &Some("application/vnd.masstransit+json".into()));
    assert_eq!(properties.message_id().as_ref().unwrap().as_str(), envelope["messageId"]);
    assert_eq!(
        (envelope["messageId"].as_str().unwrap().len(), &envelope["message"]),
        (36, &json!({"id": 1, "v": "a"}))
    );

    let message = Queue { name: "orders".into(), ..queue }.messages().remove(0);
    assert_eq!(message.data, br#"{"id":1,"v":"a"}"#);
    assert_eq!(
        message.properties.headers().as_ref().unwrap().inner()["__TypeId__"],
        AMQPValue::LongString("com.example.Order".into())
    );
}

#[test]
fn a_message_has_the_amqp_properties_that_were_asked_for_and_those_that_are_known() {
    let queue = Broker::shared().queue();
    let options = json!({
        "exchange": format!("{}-direct", queue.name), "exchange_type": "direct", "routing_key": "work", "queue": queue.name,
        "priority": 5, "expiration": 3_600_000, "static_headers": {"tries": 3, "token": "Bearer {secret.api}"},
        "body": [null, "{data.v}", "row {key.id} of {entity}", "{transaction.index}"],
    });
    let db = activated_for(&queue.url, options);
    let _daemon = Daemon::spawn(db.command(&["run"]).env("ROWCAST_SECRET_API", "hunter2"));
    let now = db.number("select rowcast.set_context('checkout-7'); insert into t values (1, 'a') returning floor(extract(epoch from now()))");
    db.settle();
    let message = queue.messages().remove(0);
    assert_eq!(str::from_utf8(&message.data).unwrap(), r#"[null,"a","row 1 of public.t",1]"#);
    let (properties, headers) = (&message.properties, message.properties.headers().as_ref().unwrap().inner());
    assert_eq!((properties.priority(), properties.expiration()), (&Some(5), &Some("3600000".into())));
    assert_eq!(properties.correlation_id(), &Some("checkout-7".into()));
    assert!((now..now + patience().as_secs() as i64).contains(&(properties.timestamp().unwrap() as i64)));
    assert_eq!(
        (&headers["tries"], &headers["token"]),
        (&AMQPValue::LongLongInt(3), &AMQPValue::LongString("Bearer hunter2".into()))
    );
    assert_contains(&db.rowcast(&["export"]), &["null"]);
}

#[test]
fn a_template_or_an_option_that_cannot_work_is_refused() {
    let db = activated_for("amqp://127.0.0.1:1", json!({}));
    db.sql("create role team login; select rowcast.grant_privilege('team', 'subscribe')");
    for (options, cause) in [
        (json!({"body": {"id": ["{control_numbr}"]}}), "control_number"),
        (json!({"body": {"id": "{data.nothing}"}}), "no table or event has it"),
        (json!({"body": {"id": "{data"}}), "doubled"),
        (json!({"body": "{data}"}), "Give JSON"),
        (json!({"body": {}, "format": "dynamics"}), "both a body and a format"),
        (json!({"exchange_type": "direct", "queue": "q"}), "not always the same"),
        (json!({"static_headers": {"CC": "other"}}), "other than CC"),
        (json!({"static_headers": {"api-key": "hunter2"}}), "{secret.NAME}"),
        (json!({"priority": 256}), "0 to 255"),
        (json!({"cert_file": "/client.pem"}), "no use without TLS"),
    ] {
        let alter = format!("select rowcast.alter_endpoint(name, options => '{options}') from rowcast.endpoints");
        assert_contains(&db.refusal(&alter), &[cause]);
    }
    let add = ["endpoint", "add", "mine", "amqps://mq", "-o", "cert_file=/client.pem"];
    assert_contains(&db.as_role("team").rowcast_fails(&add), &["manage_endpoints"]);
}

#[test]
fn rabbitmq_takes_a_client_certificate_for_a_password_in_each_of_its_protocols() {
    let (clients, folder, stream_port) = (Authority::create(), Folder::create(), process::free_port());
    let broker = Broker::start_trusting(
        &clients.pem(),
        &format!(
            "auth_mechanisms.1 = EXTERNAL\nauth_mechanisms.2 = PLAIN\nssl_cert_login_from = common_name\n\
             ssl_options.fail_if_no_peer_cert = true\nstream.listeners.ssl.1 = 127.0.0.1:{stream_port}"
        ),
    );
    let (queue, stream) = (broker.queue(), Queue { url: broker.url(), name: queue::unique_name() });
    let (certificate, key) = clients.issue("guest");
    let (cert_file, key_file) = (folder.write("client.pem", certificate), folder.write("client.key", key));
    // Debian's stream plugin fails at a login by certificate.
    let stream_login = if broker.is_version_3() { "guest:guest@" } else { "" };
    let db = Database::installed();
    db.sql("create table t (id int primary key)");
    for (name, url, option, value) in [
        ("amqp", format!("amqps://localhost:{}", broker.tls_port), "exchange", queue.name.clone()),
        ("amqp1", format!("amqp1s://localhost:{}", broker.tls_port), "address", broker.address_of(&queue.name)),
        (
            "stream",
            format!("rabbitmq-stream+tls://{stream_login}localhost:{stream_port}"),
            "stream",
            stream.name.clone(),
        ),
    ] {
        let options = json!({"ca_file": broker.ca_file, "cert_file": cert_file, "key_file": key_file, option: value});
        db.sql(&format!(
            "select rowcast.add_endpoint('{name}', '{url}', '{options}'), rowcast.activate('t', '{name}')"
        ));
    }
    let _daemon = db.daemon();
    db.sql("insert into t values (1)");
    db.settle();
    assert_eq!(queue.ids(), [1, 1]);
    eventually("the stream has it", || stream.depth() == 1);

    let (certificate, key) = clients.issue("nobody");
    let options = json!({"cert_file": folder.write("both.pem", certificate + &key), "key_file": null});
    db.sql(&format!("select rowcast.alter_endpoint(name, options => '{options}') from rowcast.endpoints"));
    db.until("every(state = 'failing') from rowcast.endpoints where name <> 'stream'");
}
