//! Draining what was written while the reader was stopped: each kind of endpoint, and each workload.

use std::cell::Cell;

use lapin::types::AMQPValue;
use serde_json::{Value, json};

use crate::binaries::PerBinary;
use crate::catching_up::socket_alone;
use crate::ceiling;
use crate::report::{Bench, Case, case};
use crate::rig::*;
use crate::support::*;
use crate::workloads::*;

type Writer = fn(usize) -> Written;
type Lazy = PerBinary<Written>;

/// How the events get to their queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Plain,
    Tls,
    Quorum,
    Distant,
    TenEndpoints,
}

impl Way {
    pub fn sink(self) -> Sink {
        let quorum = (self == Self::Quorum).then(|| ("x-queue-type", AMQPValue::LongString("quorum".into())));
        Sink(Queue::declare(&BROKER.url(), quorum.as_slice(), Some("#")))
    }

    pub fn port(self) -> u16 {
        match self {
            Self::Tls => BROKER.tls_port,
            Self::Distant => ceiling::twenty_milliseconds_from(BROKER.port),
            _ => BROKER.port,
        }
    }

    /// A copy of the database, and the broker's URL.
    fn ends(self, written: &Written) -> (Database, String) {
        let db = written.copy("");
        if self != Self::Tls {
            return (db, broker::url(self.port()));
        }
        let authority = pki::Authority::create();
        db.serve_tls(authority.issue("localhost"), &authority);
        (db, format!("amqps://guest:guest@localhost:{}/%2f", self.port()))
    }
}

/// Debezium, rowcast and the broker alone. `sample` is one of rowcast's messages, for the last to imitate.
fn contenders<'a>(written: &'a Lazy, events: usize, way: Way, sample: &'a Cell<(usize, String)>) -> Vec<Case<'a, 3>> {
    let peer = case("Debezium", move || {
        let ((db, url), sink) = (way.ends(written), way.sink());
        rate_into(&sink.0, &debezium(&db, &url, &sink.0, &[]), events)
    });
    let own = case("rowcast", move || {
        let ((db, url), sink) = (way.ends(written), way.sink());
        let options = json!({"exchange": sink.0.name, "ca_file": (way == Way::Tls).then_some(&BROKER.ca_file)});
        db.sql(&format!(
            "select rowcast.add_endpoint(name, '{url}', jsonb_strip_nulls('{options}')) from rowcast.endpoints"
        ));
        let figures = rate_into(&sink.0, &db.daemon(), events);
        sample.set(ceiling::typical_message(&sink.0));
        figures
    });
    let alone = case("the broker alone", move || only_rate(ceiling::bare_frames(way, events, sample.take())));
    if way == Way::TenEndpoints { vec![own, alone] } else { vec![peer, own, alone] }
}

fn to_ten_endpoints(events: usize) -> Written {
    let db = prepared();
    db.sql(&format!(
        "{ORDERS}; select rowcast.add_endpoint('e' || n, 'noop:') from generate_series(1, 9) n;
         select rowcast.activate('orders', name) from rowcast.endpoints"
    ));
    write_orders(&db, "orders", events / 10, 100);
    Written::stop(db)
}

pub fn each_workload(bench: &Bench) {
    let usual = 300_000;
    let workloads: [(_, Writer, _, _); 13] = [
        ("single rows", single_rows, usual, Way::Plain),
        ("updates and deletes", updates_and_deletes, usual, Way::Plain),
        ("200 columns", wide, 30_000, Way::Plain),
        ("100 kB values", large, 10_000, Way::Plain),
        ("arrays", arrays, 150_000, Way::Plain),
        ("jsonb", documents, 200_000, Way::Plain),
        ("non-ASCII", non_ascii, usual, Way::Plain),
        ("pgbench", pgbench, usual, Way::Plain),
        ("1,000 tables", many_tables, usual, Way::Plain),
        ("ten endpoints", to_ten_endpoints, usual, Way::TenEndpoints),
        ("TLS", orders, usual, Way::Tls),
        ("quorum queue", orders, usual, Way::Quorum),
        ("20 ms away", orders, usual, Way::Distant),
    ];
    for (name, write, events, way) in workloads {
        let (events, sample) = (bench.rows(events), Cell::default());
        let written = Lazy::new(move || write(events));
        let mut cases = contenders(&written, events, way, &sample);
        cases.extend((way == Way::Plain).then(|| socket_alone(&written, events)));
        bench.table(&format!("workload: {name}"), RATE_COLUMNS, true, cases);
    }
}

pub fn rate_to(written: &Written, url: &str, options: &Value, events: usize) -> [f64; 3] {
    let db = written.copy("");
    db.sql(&format!("select rowcast.add_endpoint('mq', '{url}', '{options}')"));
    rate_by(CONFIRMED, &db, &db.daemon(), events)
}

fn backfill(written: &Written, rows: usize) -> [f64; 3] {
    let (db, sink) = (written.copy(""), Way::Plain.sink());
    db.sql("select pg_drop_replication_slot('peer'), rowcast.remove_endpoint('mq', discard => true)");
    db.point("again", &sink.0.url, &sink.0);
    let daemon = db.leader();
    db.settle();
    db.sql("vacuum orders");
    db.sql("checkpoint");
    db.sql("select rowcast.activate('orders', 'again'), rowcast.backfill('orders', 'again')");
    rate_into(&sink.0, &daemon, rows)
}

pub fn each_kind(bench: &Bench) {
    let (rows, sample) = (bench.rows(1_000_000), Cell::default());
    let written = &Lazy::new(move || orders(rows));
    let cases = contenders(written, rows, Way::Plain, &sample);
    bench.table("standard", RATE_COLUMNS, true, cases);

    let mut cases = vec![case("backfill", move || backfill(written, rows))];
    for (name, options, events) in [
        ("AMQP, bundles of 100", json!({"bundle_size": 100}), rows),
        ("AMQP, cloudevents", json!({"format": "cloudevents"}), rows / 5),
        ("AMQP, dynamics", json!({"format": "dynamics"}), rows / 5),
    ] {
        cases.push(case(name, move || {
            let (sink, mut options) = (Way::Plain.sink(), options.clone());
            options["exchange"] = sink.0.name.clone().into();
            rate_to(written, &sink.0.url, &options, events)
        }));
    }
    cases.push(case("stream", move || {
        let sink = Sink(Queue { url: BROKER.url(), name: queue::unique_name() });
        let url = format!("rabbitmq-stream://guest:guest@127.0.0.1:{}", BROKER.stream_port);
        rate_to(written, &url, &json!({"stream": sink.0.name}), rows)
    }));
    cases.push(case("AMQP 1.0", move || {
        let (sink, url) = (Way::Plain.sink(), format!("amqp1://guest:guest@127.0.0.1:{}", BROKER.port));
        rate_to(written, &url, &json!({"address": format!("/amq/queue/{}", sink.0.name)}), rows / 10)
    }));
    for (name, scheme, options, events) in [
        ("HTTPS, signed", "https", json!({}), rows / 10),
        ("HTTPS, bundles of 100", "https", json!({"bundle_size": 100}), rows),
        ("Event Grid", "eventgrid", json!({}), rows / 2),
    ] {
        cases.push(case(name, move || {
            let (server, mut options) = (WebServer::start(|_| web::FORGET.into()), options.clone());
            options["ca_file"] = server.ca_file.clone().into();
            rate_to(written, &format!("{scheme}://:c2lnbmluZ2tleQ@localhost:{}", server.port), &options, events)
        }));
    }
    #[cfg(feature = "kafka")]
    cases.push(case("Kafka's mock", move || {
        let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
        rate_to(written, &format!("kafka://{}", cluster.bootstrap_servers()), &json!({}), rows / 2)
    }));
    for (name, options, events) in [
        ("history", json!({}), rows / 4),
        ("stdout", json!({}), rows),
        ("noop, cloudevents", json!({"format": "cloudevents"}), rows),
        ("noop, dynamics", json!({"format": "dynamics"}), rows / 2),
    ] {
        let url = format!("{}:", name.split(',').next().unwrap());
        cases.push(case(name, move || rate_to(written, &url, &options, events)));
    }
    bench.table("kinds", RATE_COLUMNS, false, cases);
}

/// The queue keeps only its newest messages, or the broker would run out of room.
pub fn ten_times(bench: &Bench) {
    let sizes = [1, 10].map(|times| bench.rows(times * 1_000_000)).map(|rows| (rows, Lazy::new(move || orders(rows))));
    let cases = sizes.iter().map(|(rows, written)| {
        case(format!("{rows} rows"), move || {
            let sink = Sink(Queue::declare(&BROKER.url(), &[("x-max-length", AMQPValue::LongInt(1000))], Some("#")));
            rate_to(written, &sink.0.url, &json!({"exchange": sink.0.name}), *rows)
        })
    });
    bench.table("size", RATE_COLUMNS, true, cases.collect());
}
