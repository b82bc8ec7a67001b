//! What is particular to one kind of endpoint or one format, and bundles.

use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::business_events::{LOW_STOCK, raise};
use crate::support::queue::unique_name;
use crate::support::web::Answer;
use crate::support::*;

/// `t (id, v)`, activated for the endpoint `e`.
pub fn activated_for(url: &str, options: Value) -> Database {
    let db = Database::installed();
    db.sql(&format!(
        "create table t (id int primary key, v text);
         select rowcast.add_endpoint('e', '{url}', '{options}'), rowcast.activate('t', 'e')"
    ));
    db
}

pub fn posting_to(server: &WebServer, mut options: Value) -> Database {
    options["ca_file"] = server.ca_file.clone().into();
    activated_for(&format!("https://localhost:{}/hook", server.port), options)
}

#[test]
fn a_webhook_waits_as_told_follows_no_redirect_and_times_out() {
    let attempts = std::sync::Arc::new(Mutex::new(Vec::<Instant>::new()));
    let seen = attempts.clone();
    let server = WebServer::start(move |post| {
        let seen = &mut *seen.lock().unwrap();
        seen.push(post.at);
        match seen.len() {
            1 => Answer { header: Some(("retry-after", "2".into())), ..429.into() },
            2 => Answer { header: Some(("location", "/elsewhere".into())), ..307.into() },
            3 => Answer { after: Duration::from_secs(600), ..200.into() },
            _ => 204.into(),
        }
    });
    let db = posting_to(&server, json!({"timeout": "3s", "headers": {"X-Tenant": "a", "X-Api-Key": "k {secret.key}"}}));
    let daemon = Daemon::spawn(db.command(&["run"]).env("ROWCAST_SECRET_KEY", "hunter2"));
    db.sql("insert into t values (1)");
    db.settle();
    let (attempts, posts, log) = (attempts.lock().unwrap(), server.posts(), daemon.stop());
    assert!(attempts[1] - attempts[0] >= Duration::from_secs(2));
    assert_contains(&log, &["HTTP 429", "redirects are not followed", "no answer within"]);
    assert!(!log.contains("hunter2") && posts.iter().all(|post| post.target == "/hook"));
    assert_eq!([&posts[0].headers["x-tenant"], &posts[0].headers["x-api-key"]], ["a", "k hunter2"]);
}

#[test]
fn a_slow_key_holds_up_only_itself() {
    let server = WebServer::start(|post| Answer {
        after: Duration::from_secs(if post.body.contains(r#""data":{"id":1,"v":"slow"}"#) { 600 } else { 0 }),
        ..200.into()
    });
    let db = posting_to(&server, json!({"timeout": "5 min"}));
    db.sql("insert into t values (1, 'slow'); update t set id = 9; delete from t; insert into t values (2), (3)");
    let _daemon = db.daemon();
    eventually("the other keys have arrived", || server.posts().len() >= 2);
    let mut keys: Vec<_> = server.bodies().iter().map(|event| event["key"]["id"].as_i64().unwrap()).collect();
    keys.sort_unstable();
    assert_eq!(keys, [2, 3]);
}

#[test]
fn an_unknown_authority_is_not_trusted() {
    let server = WebServer::start(|_| 200.into());
    let db = activated_for(&format!("https://localhost:{}", server.port), json!({}));
    let _daemon = db.daemon();
    db.until("reason ilike '%certificate%' from rowcast.endpoints");
}

#[test]
fn event_grid_takes_cloud_events_with_data_as_a_string_within_its_size_limit() {
    let server = WebServer::start(|_| 200.into());
    let options = json!({"ca_file": server.ca_file, "format": "cloudevents", "data_as": "string"});
    let db = activated_for(&format!("eventgrid://:key@localhost:{}", server.port), options);
    db.sql("insert into t select n, repeat('\"', 20000) from generate_series(1, 60) n");
    let _daemon = db.daemon();
    db.settle();
    let posts = server.posts();
    assert!(posts.iter().all(|post| post.body.len() <= 1_000_000));
    assert_eq!(posts[0].headers["content-type"], "application/cloudevents-batch+json");
    let events = read_with("eventgrid", &posts.iter().map(|post| &*post.body).collect());
    let inner: Value = serde_json::from_str(events[0]["data"].as_str().unwrap()).unwrap();
    let id = format!("{}-{}", db.sql("select identity from rowcast._installation"), inner["control_number"]);
    assert_eq!((events.len(), &events[0]["id"]), (60, &json!(id)));
}

#[test]
fn each_endpoint_has_its_own_format_and_prefix() {
    let (db, native) = activated();
    let [cloud, dynamics] = ["cloudevents", "dynamics"].map(|format| {
        let queue = Broker::shared().queue();
        db.rowcast(&[
            "endpoint",
            "add",
            format,
            &queue.url,
            "--exchange",
            &queue.name,
            "--format",
            format,
            "--prefix",
            "acme.",
        ]);
        queue
    });
    db.sql(&format!(
        "{LOW_STOCK}; select rowcast.set_source('my shop'), rowcast.set_entity('t', legal_entity_column => 'v');
         select rowcast.activate(entity, name) from rowcast.endpoints, unnest('{{t,Retail.Inventory}}'::text[]) entity;
         insert into t values (1, 'usmf'); update t set id = 2; delete from t; truncate t; {}",
        raise(2, "")
    ));
    let _daemon = db.daemon();
    let events = db.events(&native);

    let messages = cloud.messages();
    assert_eq!(messages[0].routing_key.as_str(), "acme.public.t.created.usmf");
    assert_eq!(messages[0].properties.content_type().as_ref().unwrap().as_str(), "application/cloudevents+json");
    let parsed = read_with("cloudevents", &messages.iter().map(|it| str::from_utf8(&it.data).unwrap()).collect());
    assert_eq!(parsed.len(), 5);
    for (parsed, event) in parsed.iter().zip(&events) {
        assert_eq!(parsed["type"], format!("acme.{}", event["event"].as_str().unwrap()));
        assert_eq!(
            [&parsed["id"], &parsed["data"]["data"]],
            [&json!(event["control_number"].to_string()), &event["data"]]
        );
    }

    let contexts = dynamics.events();
    let names: Value = contexts.iter().map(|context| context["MessageName"].clone()).collect();
    assert_eq!(
        names,
        json!(["OnExternalCreated", "OnExternalUpdated", "OnExternalDeleted", "OnExternalTruncated", null])
    );
    assert_eq!(contexts[1]["InputParameters"][2]["value"], json!(["id"]));
    assert_eq!([&contexts[4]["ControlNumber"], &contexts[4]["left"]], [&events[4]["control_number"], &json!(2)]);
}

#[test]
fn bundles_never_wait_or_mix_routing_keys_and_limits_count_their_events() {
    let (db, queue) = activated();
    db.sql(
        "select rowcast.set_setting('bundle_size', 10, 'mq'), rowcast.set_setting('threads', 3),
                rowcast.set_entity('t', legal_entity_column => 'v'), rowcast.set_limit(26, '1 hour');
         insert into t select n, 'c' || n / 15 from generate_series(1, 25) n",
    );
    let daemon = db.daemon();
    db.settle();
    let mut ids = Vec::new();
    for message in queue.messages() {
        let bundle: Vec<Value> = serde_json::from_slice(&message.data).unwrap();
        assert!(bundle.len() <= 10);
        assert!(
            bundle.iter().all(|event| message.routing_key.as_str().ends_with(event["legal_entity"].as_str().unwrap()))
        );
        ids.push(bundle.iter().map(|event| event["key"]["id"].as_i64().unwrap()).collect::<Vec<_>>());
    }
    assert!(ids.len() < 25 && ids.concat().into_iter().eq(1..=25), "{ids:?}");

    db.sql("insert into t values (26), (27)");
    db.until("waiting = 1 from rowcast.lanes");
    assert_eq!(queue.events().iter().map(|bundle| bundle.as_array().unwrap().len()).collect::<Vec<_>>(), [1]);
    let senders = || {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", daemon.id())).unwrap().flatten();
        tasks
            .filter(|task| std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "sender\n"))
            .count()
    };
    assert!(senders() >= 2);
    db.sql("select rowcast.set_setting('threads', 1)");
    eventually("the threads have ended", || senders() == 0);
}

#[test]
fn a_stream_keeps_what_a_limited_lane_or_a_resend_sends_after_higher_numbers() {
    let (name, port) = (unique_name(), Broker::shared().stream_port);
    let db = activated_for(&format!("rabbitmq-stream://guest:guest@127.0.0.1:{port}"), json!({"stream": name}));
    db.sql(
        "create table u (id int primary key); select rowcast.add_endpoint('h', 'history:'), rowcast.activate('u', 'h');
         select rowcast.activate('u', 'e'), rowcast.set_limit(1, '1 hour', 't');
         insert into t values (1), (2); insert into u values (3), (4)",
    );
    let _daemon = db.daemon();
    db.until("waiting = 1 from rowcast.status");
    db.catch_up();
    db.sql("select rowcast.remove_limit(entity => 't')");
    db.settle();
    db.sql(r#"select rowcast.replay('e', key => '{"id": 3}')"#);
    db.settle();
    let messages = read_with("streams", &json!({"port": port, "streams": [name]}));
    assert_eq!(
        messages.iter().map(|message| message["event"]["key"]["id"].clone()).collect::<Value>(),
        json!([1, 3, 4, 2, 3])
    );
}

#[test]
fn history_is_searched_replayed_and_expired() {
    let (db, queue) = installed();
    db.sql(&format!(
        "{LOW_STOCK}; create table t (id int primary key); select rowcast.add_endpoint('h', 'history:', '{{\"retention\": \"2 days\"}}');
         select rowcast.activate('t', 'h'), rowcast.activate('Retail.Inventory', 'h'); insert into t values (1), (2)"
    ));
    let middle = db.sql("select clock_timestamp()");
    db.sql(&format!(
        "select rowcast.set_context(correlation_id => 'c1'); delete from t where id = 1; {}",
        raise(2, "")
    ));
    let _daemon = db.daemon();
    db.settle();
    let found = |filter: &[&str]| {
        let listed = db.listing(&[&["history", "list"], filter].concat());
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["event"].as_str().unwrap().rsplit('.').next().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(found(&["--event", "public.t"]), "created created deleted");
    assert_eq!(found(&["--event", "public.t.deleted"]), "deleted");
    assert_eq!(found(&["--key", r#"{ "id": 1 }"#]), "created deleted");
    assert_eq!(found(&["--correlation-id", "c1"]), "deleted LowStock");
    assert_eq!(found(&["--until", &middle]), "created created");

    db.rowcast(&["history", "replay", "mq", "--since", &middle]);
    let mut replayed = db.events(&queue);
    replayed.sort_by_key(|event| event["control_number"].as_i64());
    assert_eq!(replayed, mirror::without_places(json_lines(&db.rowcast(&["history", "download", "--since", &middle]))));

    db.sql("create role ops; select rowcast.grant_privilege('ops', 'manage_endpoints')");
    assert_eq!(
        db.sql("set role ops; select count(*), (select count(*) from rowcast.find_history()) from rowcast.history"),
        "1|1"
    );
    db.sql("update rowcast._history set stored_at = now() - case when correlation_id is null then interval '50 hours' else '47 hours' end");
    db.until("count(*) = 2 from rowcast.history");
    assert_eq!(found(&[]), "deleted LowStock");
}

#[test]
fn noop_counts_what_it_discards() {
    let (db, port) = (activated_for("noop:", json!({})), process::free_port());
    let _daemon = Daemon::spawn(&mut db.command(&["run", "--listen", &format!("127.0.0.1:{port}")]));
    db.sql("insert into t select generate_series(1, 7)");
    db.settle();
    assert_contains(
        &crate::monitoring::get(port, "/metrics"),
        &[r#"rowcast_delivered_events_total{endpoint="e",source="postgres"} 7"#],
    );
}

#[test]
fn a_program_adds_a_kind_of_its_own() {
    let (db, folder) = (Database::on(Postgres::start("")), process::Folder::create());
    let example = |arguments: &[&str]| {
        let binary = std::path::Path::new(env!("CARGO_BIN_EXE_rowcast")).with_file_name("examples/file_endpoint");
        let mut command = Command::new(binary);
        command.env("ROWCAST_DATABASE", &db.url).args(arguments);
        command
    };
    let path = folder.write("events", "");
    process::run(&mut example(&["init"]));
    db.rowcast(&["endpoint", "add", "e", &format!("file://{path}"), "--format", "cloudevents"]);
    db.sql("create table t (id int); select rowcast.activate('t', 'e'); insert into t values (1)");
    let ordinary = db.daemon();
    db.until("reason like '%does not know the scheme file%' from rowcast.endpoints");
    ordinary.stop();
    let _daemon = Daemon::spawn(&mut example(&["run"]));
    db.settle();
    assert_eq!(json_lines(&std::fs::read_to_string(path).unwrap())[0]["data"]["data"], json!({"id": 1}));
}

#[test]
fn what_azure_shows_is_taken_as_it_is() {
    let db = activated_for(
        "Endpoint=sb://shop.servicebus.invalid/;SharedAccessKeyName=send;SharedAccessKey=a/b+c=;EntityPath=orders",
        json!({}),
    );
    db.sql("select rowcast.add_endpoint('g', 'https://t.westus2-1.eventgrid.azure.invalid/api/events', '{\"secret\": \"grid\"}')");
    assert_eq!(
        db.sql("select kind, url, options ->> 'address' from rowcast.endpoints order by name"),
        "amqp1|sb://send@shop.servicebus.invalid|orders\neventgrid|eventgrid://t.westus2-1.eventgrid.azure.invalid/api/events|"
    );

    db.sql("select rowcast.add_endpoint('g', 'https://teams.invalid/webhookb2/a@b/IncomingWebhook/c')");

    // The emulator's form of the string needs no TLS, so RabbitMQ can stand in.
    let (queue, broker) = (Broker::shared().queue(), Broker::shared());
    db.rowcast(&["endpoint", "remove", "g"]);
    let string = format!(
        "Endpoint=sb://127.0.0.1:{};SharedAccessKeyName=guest;SharedAccessKey=guest;UseDevelopmentEmulator=true",
        broker.port
    );
    db.rowcast(&["endpoint", "add", "e", &string, "-o", &format!("address=/amq/queue/{}", queue.name)]);
    db.sql("insert into t values (1)");
    let _daemon = db.daemon();
    assert_eq!(db.events(&queue).len(), 1);
}

#[test]
fn a_password_that_a_server_echoes_is_blanked_out() {
    let server = WebServer::start(|_| 400.into());
    let db = activated_for(&format!("https://u:hunter2@localhost:{}", server.port), json!({"ca_file": server.ca_file}));
    let _daemon = db.daemon();
    db.sql("insert into t values (1)");
    db.until("exists (select from rowcast.errors where cause like '%Basic ***%')");
}

#[test]
fn replayed_events_cannot_be_redirected_by_a_role_that_may_not_read_them() {
    let db = activated_for("history:", json!({}));
    db.sql(
        "create table pairs (tenant int, id int, primary key (tenant, id)); select rowcast.activate('pairs', 'e'); insert into pairs values (1, 2);
         select rowcast.add_endpoint('p', 'noop:'), rowcast.pause_endpoint('p'); create role ops; select rowcast.grant_privilege('ops', 'manage_endpoints')",
    );
    let _daemon = db.daemon();
    db.settle();
    assert_eq!(db.sql(r#"select rowcast.replay('p', key => '{"tenant": 1, "id": 2}'), rowcast.replay('p', key => '{"id":2,"tenant":1}')"#), "1|1");
    assert_contains(
        &db.refusal("set role ops; select rowcast.add_endpoint('p', 'stdout:')"),
        &["may not read every row"],
    );
}

#[test]
fn replacing_an_endpoint_names_the_dropped_options_and_forgets_its_fault() {
    let (db, _queue) = installed();
    let _daemon = db.leader();
    db.rowcast(&["endpoint", "add", "x", &broker::url(process::free_port()), "--queue", "q"]);
    db.until("state = 'failing' from rowcast.endpoints where name = 'x'");
    let replaced = db.command(&["endpoint", "add", "x", "noop:"]).output().unwrap();
    assert_contains(&database::text(&replaced), &["no longer has these options, which were left out: queue"]);
    assert_contains(&db.rowcast(&["endpoint", "test", "x"]), &["confirmed"]);
}
