//! What every kind of endpoint must do, and each kind put through it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::support::checker::Tables;
use crate::support::queue::unique_name;
use crate::support::*;

/// Also valid as a signing key.
const SECRET: &str = "aHVudGVyMmh1bnRlcjJodW50ZXIy";
const KEYS: usize = 40;
const ROUND: usize = 1000;

type Switch<'a> = &'a dyn Fn(&Database, bool);

#[derive(Default)]
struct Kind<'a> {
    url: String,
    options: Value,
    /// Takes the service down, or brings it back.
    outage: Option<Switch<'a>>,
    /// The cause that a row is logged with if its `tag` is long, or its `v` large.
    refused: Option<&'a str>,
    oversized: Option<&'a str>,
    /// Otherwise a whole lane is in order.
    orders_by_key: bool,
    never_repeats: bool,
}

/// `read` gives every event that has arrived, from the service or from the daemons' output.
fn conforms(kind: Kind<'_>, read: impl FnOnce(&Database, &str) -> Vec<Value>) {
    let db = Database::installed();
    db.sql(&format!(
        "create table t (id int primary key, n int, tag text default 'plain', v text);
         select rowcast.set_setting('retry_wait', 10), rowcast.set_setting('retry_count', 3),
                rowcast.add_endpoint('e', '{}', '{}'), rowcast.activate('t', 'e')",
        kind.url, kind.options
    ));
    let (before, mut output) = (Tables::of(&db), String::new());
    let round = format!(
        "do $$ begin for n in 1..{ROUND} loop
             insert into t values (n % {KEYS}, n) on conflict (id) do update set n = excluded.n;
             if n % 50 = 0 then commit; end if;
         end loop; end $$"
    );

    let mut daemon = db.leader();
    db.rowcast(&["endpoint", "test", "e"]);
    db.sql(&round);
    db.settle();
    if let Some(outage) = kind.outage {
        outage(&db, true);
        db.sql(&round);
        db.until(&format!("state = 'failing' and waiting = {ROUND} from rowcast.lanes"));
        output += &db.rowcast_fails(&["status"]);
        outage(&db, false);
        db.settle();
    }
    for _ in 0..3 {
        db.sql(&round);
        daemon.kill();
        output += &(daemon.log() + "\n");
        daemon = db.leader();
    }
    db.settle();

    let spoilers = [("tag", 4000, kind.refused), ("v", 3_000_000, kind.oversized)];
    for (column, length, cause) in spoilers.into_iter().filter_map(|(a, b, cause)| Some((a, b, cause?))) {
        db.sql(&format!(
            "update t set n = 0 where id = 1; insert into t (id, {column}) values (-1, repeat('x', {length}));
             update t set n = 0 where id = 2; select rowcast.suppress(); delete from t where id = -1"
        ));
        db.until("exists (select from rowcast.errors where payload #>> '{key,id}' = '-1' and state = 'failed')");
        db.until("count(*) = 1 from rowcast.errors");
        assert_contains(&db.sql("select cause from rowcast.errors"), &[cause]);
        output += &db.rowcast(&["errors", "list"]);
        db.rowcast(&["errors", "discard", "--all"]);
        db.settle();
    }

    db.sql(&format!(
        r#"create table private (like t including all); select rowcast.set_entity('private', masked_columns => '{{"v": "last4"}}');
           select rowcast.activate('private', 'e'); insert into private values (1, 0, 'plain', '{SECRET}'), (2, 0, '{SECRET}', null);
           select rowcast.erase('private', '2'), rowcast.remove_activation('private', 'e')"#
    ));
    db.settle();

    // A second endpoint logs in wrongly, if the kind logs in at all.
    db.sql(&format!(
        "select rowcast.add_endpoint('wrong', '{}', '{}')",
        kind.url.replace(":guest@", &format!(":{SECRET}@")),
        kind.options
    ));
    if kind.url.contains(":guest@") {
        db.until("state = 'failing' from rowcast.endpoints where name = 'wrong'");
    }
    for command in [&["endpoint", "list"][..], &["status"], &["doctor"], &["export"]] {
        output += &database::text(&db.command(command).output().unwrap());
    }
    output += &daemon.stop();
    assert!(!output.contains(SECRET), "{output}");

    let (tests, events): (Vec<_>, Vec<_>) = read(&db, &output).into_iter().partition(|event| event["test"] == true);
    let (private, events): (Vec<_>, Vec<_>) =
        events.into_iter().partition(|it| it["event"] == "public.private.created");
    assert_eq!((tests.len(), private.len()), (1, 2));
    assert!(!json!(private).to_string().contains(SECRET), "{private:?}");
    before.assert_replays(&events.iter().map(Value::to_string).collect::<Vec<_>>(), &db);
    let (mut seen, mut last) = (HashSet::new(), HashMap::new());
    for event in &events {
        let number = event["control_number"].as_i64().unwrap();
        if seen.insert(number) {
            let scope = kind.orders_by_key.then(|| event["key"].to_string());
            assert!(last.insert(scope, number) < Some(number), "{event} came late");
        }
    }
    assert!(!kind.never_repeats || seen.len() == events.len(), "{} repeats", events.len() - seen.len());
}

fn through(proxy: &Proxy) -> impl Fn(&Database, bool) {
    |_, down| if down { proxy.close() } else { proxy.open() }
}

fn unbundled(messages: Vec<Value>) -> Vec<Value> {
    messages.into_iter().flat_map(|bundle| bundle.as_array().unwrap().clone()).collect()
}

/// A kind on the shared broker's `port`.
fn on_broker(scheme: &str, port: u16, kind: Kind<'_>, read: impl FnOnce() -> Vec<Value>) {
    let proxy = Proxy::to(port);
    let url = format!("{scheme}://guest:guest@127.0.0.1:{}", proxy.port);
    let (refused, oversized) = (Some("the headers have"), Some("too large"));
    conforms(Kind { url, outage: Some(&through(&proxy)), refused, oversized, ..kind }, |_, _| read());
}

#[test]
fn amqp() {
    let queue = Broker::shared().queue();
    let options = json!({"exchange": queue.name, "headers": ["tag"]});
    on_broker("amqp", Broker::shared().port, Kind { options, ..Kind::default() }, || queue.events());
}

#[test]
fn amqp_in_bundles() {
    let queue = Broker::shared().queue();
    let options = json!({"exchange": queue.name, "headers": ["tag"], "bundle_size": 100});
    on_broker("amqp", Broker::shared().port, Kind { options, ..Kind::default() }, || unbundled(queue.events()));
}

#[test]
fn amqp_1_0() {
    let queue = Broker::shared().queue();
    let options =
        json!({"address": Broker::shared().address_of(&queue.name), "headers": ["tag"], "max_bytes": 1_500_000});
    on_broker("amqp1", Broker::shared().port, Kind { options, ..Kind::default() }, || {
        let messages = queue.messages();
        let (properties, first) =
            (&messages[1].properties, serde_json::from_slice::<Value>(&messages[1].data).unwrap());
        let (_installation, number) = properties.message_id().as_ref().unwrap().as_str().split_once('-').unwrap();
        assert_eq!(number, first["control_number"].to_string());
        assert_eq!(*properties.delivery_mode(), Some(2));
        // RabbitMQ 3 hands the properties on as one encoded header.
        let headers = properties.headers().as_ref().unwrap().inner();
        assert!(
            Broker::shared().is_version_3()
                || ["category", "event", "tag"].iter().all(|name| headers.contains_key(*name))
        );
        messages.iter().map(|message| serde_json::from_slice(&message.data).unwrap()).collect()
    });
}

fn read_streams(streams: &[String]) -> Vec<Value> {
    let messages = read_with("streams", &json!({"port": Broker::shared().stream_port, "streams": streams}));
    let mut homes = HashMap::new();
    for message in messages.iter().filter(|message| message["event"]["test"] != true) {
        assert_eq!(message["id"], message["event"]["control_number"].to_string());
        assert_eq!(*homes.entry(message["event"]["key"].to_string()).or_insert(&message["stream"]), &message["stream"]);
    }
    assert_eq!(homes.values().map(ToString::to_string).collect::<HashSet<_>>().len(), streams.len());
    messages.into_iter().map(|mut message| message["event"].take()).collect()
}

#[test]
fn stream() {
    let name = unique_name();
    let kind = Kind { options: json!({"stream": name, "headers": ["tag"]}), never_repeats: true, ..Kind::default() };
    on_broker("rabbitmq-stream", Broker::shared().stream_port, kind, || read_streams(&[name]));
}

#[test]
fn super_stream() {
    let (name, broker) = (unique_name(), Broker::shared());
    if broker.is_version_3() {
        broker.run_tool("rabbitmq-streams", &["add_super_stream", &name, "--partitions", "3"]);
    }
    let options = json!({"stream": name, "partitions": 3, "headers": ["tag"]});
    let kind = Kind { options, never_repeats: true, orders_by_key: true, ..Kind::default() };
    on_broker("rabbitmq-stream", broker.stream_port, kind, || {
        read_streams(&[0, 1, 2].map(|index| format!("{name}-{index}")))
    });
}

/// `url` has `PORT` in it.
fn on_web(url: &str, oversized: &str, read: impl FnOnce(Vec<web::Post>) -> Vec<Value>) {
    let down = Arc::new(AtomicBool::new(false));
    let is_down = down.clone();
    let server = WebServer::start(move |post| match post.body.len() {
        _ if is_down.load(Ordering::Relaxed) => 503.into(),
        1_000_001.. => 413.into(),
        _ if post.body.contains("xxxxxxxx") => 400.into(),
        _ => 200.into(),
    });
    let kind = Kind {
        url: url.replace("PORT", &server.port.to_string()),
        options: json!({"ca_file": server.ca_file}),
        outage: Some(&|_, now| down.store(now, Ordering::Relaxed)),
        refused: Some("HTTP 400"),
        oversized: Some(oversized),
        orders_by_key: true,
        ..Kind::default()
    };
    conforms(kind, |_, _| read(server.posts()));
}

#[test]
fn webhook() {
    on_web(&format!("https://:whsec_{SECRET}@localhost:PORT/hook?sig={SECRET}"), "HTTP 413", |posts| {
        assert!(posts.iter().all(|post| post.target == format!("/hook?sig={SECRET}")));
        read_with("webhooks", &json!({"secret": format!("whsec_{SECRET}"), "posts": posts}))
    });
}

#[test]
fn event_grid() {
    on_web(&format!("eventgrid://:{SECRET}@localhost:PORT"), "too large", |posts| {
        assert!(
            posts.iter().all(|post| post.headers["aeg-sas-key"] == SECRET && post.target.starts_with("/api/events?"))
        );
        let events = read_with("eventgrid", &posts.iter().map(|post| &*post.body).collect());
        assert!(events.len() > posts.len() && events.iter().all(|event| event["type"] == event["data"]["event"]));
        events.into_iter().map(|mut event| event["data"].take()).collect()
    });
}

#[cfg(feature = "kafka")]
#[test]
fn kafka() {
    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    let topics = ["shop.public.t", "shop.public.private"];
    topics.iter().for_each(|topic| cluster.create_topic(topic, 4, 1).unwrap());
    // The mock's own `broker_down` binds its port again, and aborts if a child that is being started has the old socket.
    let hang_up = |_: &Database, down| {
        use rdkafka::types::{RDKafkaApiKey as Request, RDKafkaRespErr};
        for request in [Request::ApiVersion, Request::Metadata, Request::Produce] {
            match down {
                true => cluster.request_errors(request, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT; 10_000]),
                false => cluster.clear_request_errors(request),
            }
        }
    };
    let kind = Kind {
        url: format!("kafka://:{SECRET}@{}", cluster.bootstrap_servers()),
        options: json!({"topic": "shop.{entity}", "headers": ["tag"], "properties": {"linger.ms": 2}}),
        outage: Some(&hang_up),
        refused: Some("the headers have"),
        oversized: Some("too large"),
        orders_by_key: true,
        ..Kind::default()
    };
    conforms(kind, |_, _| {
        let servers = cluster.bootstrap_servers();
        let read =
            |topic| process::run(std::process::Command::new("kcat").args(["-CeqJ", "-t", topic, "-b", &servers]));
        let records = json_lines(&topics.map(read).concat());
        let event = |record: &Value| {
            let event: Value = serde_json::from_str(record["payload"].as_str().unwrap()).unwrap();
            assert!(event["test"] == true || record["key"].as_str() == Some(&event["key"].to_string()), "{record}");
            event
        };
        records.iter().map(event).collect()
    });
}

#[test]
fn history() {
    let outage = |db: &Database, down| {
        let change = if down { "add constraint down check (false) not valid" } else { "drop constraint down" };
        db.sql(&format!("alter table rowcast._history {change}"));
    };
    let kind = Kind {
        url: "history:".into(),
        options: json!({}),
        outage: Some(&outage),
        never_repeats: true,
        ..Kind::default()
    };
    conforms(kind, |db, _| json_lines(&db.rowcast(&["history", "download"])));
}

#[test]
fn stdout() {
    let kind = Kind {
        url: "stdout:".into(),
        options: json!({"max_bytes": 10_000}),
        oversized: Some("too large"),
        ..Kind::default()
    };
    conforms(kind, |_, output| json_lines(output));
}
