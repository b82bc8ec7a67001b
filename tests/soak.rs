//! What `scripts/soak` runs: random faults under pgbench, and then one check of the queues against the tables.

#[path = "rowcast/support/mod.rs"]
pub mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use clap::Parser;
use lapin::types::AMQPValue;
use nix::sys::signal::Signal;
use support::checker::{Tables, Verdict};
use support::ledger::Ledger;
use support::process::Process;
use support::*;

const ENDPOINTS: [&str; 2] = ["classic", "quorum"];
/// Its consumer applies whole transactions.
const LEDGER: &str = "ledger";

#[derive(Parser)]
struct Arguments {
    #[arg(long, default_value_t = 200)]
    faults: usize,
    /// The same seed gives the same faults in the same order
    #[arg(long, default_value_t = 2027)]
    seed: u64,
}

struct Soak {
    random: fastrand::Rng,
    daemons: [Daemon; 2],
    load: [Process; 2],
    ledger: Ledger,
    db: Database,
    /// The same database, as the daemons reach it.
    proxied: Database,
    broker: Broker,
    to_database: Proxy,
    to_broker: Proxy,
}

type Fault = fn(&mut Soak);

/// With how often each comes, out of the sum.
const FAULTS: [(&str, usize, Fault); 18] = [
    ("kill a daemon", 5, |soak| soak.replace_daemon(Signal::SIGKILL)),
    ("kill both daemons with events in flight", 2, Soak::kill_with_events_in_flight),
    ("stop a daemon", 1, |soak| soak.replace_daemon(Signal::SIGTERM)),
    ("freeze a daemon", 2, |soak| freeze(&soak.daemons[soak.random.usize(..2)], &mut soak.random)),
    ("kill the ledger's consumer", 1, |soak| soak.ledger.kill_consumer()),
    ("kill PostgreSQL", 2, |soak| soak.restart_database(|server| server.with_process(Process::kill))),
    ("shut PostgreSQL down", 1, |soak| soak.restart_database(Postgres::stop)),
    ("freeze PostgreSQL", 2, |soak| soak.db.server.with_process(|server| freeze(server, &mut soak.random))),
    ("kill RabbitMQ", 1, |soak| soak.broker.restart()),
    ("freeze RabbitMQ", 2, |soak| freeze(&soak.broker.process, &mut soak.random)),
    ("cut the database's connections", 2, |soak| soak.to_database.cut()),
    ("cut the broker's connections", 2, |soak| soak.to_broker.cut()),
    ("raise a memory alarm", 1, |soak| {
        ["0.00001", "0.4"]
            .map(|mark| soak.broker.control(&["set_vm_memory_high_watermark", mark]))
            .iter()
            .for_each(drop)
    }),
    ("fill the queues", 1, Soak::fill_queues),
    ("write a poison event", 2, Soak::poison),
    ("step the database's clock", 2, |soak| soak.db.server.set_clock(soak.random.i64(-3600..3600))),
    ("switch a limit", 3, Soak::switch_limit),
    ("switch a pause", 3, Soak::switch_pause),
];

fn freeze(process: &Process, random: &mut fastrand::Rng) {
    process.signal_all(Signal::SIGSTOP);
    sleep(Duration::from_millis(random.u64(100..3000)));
    process.signal_all(Signal::SIGCONT);
}

fn is_poison(body: &str) -> bool {
    body.contains(".created") && body.contains("poison")
}

/// Every poison event has failed, and every other has arrived.
fn check_notes(db: &Database, webhook: &WebServer) {
    let arrived: BTreeSet<_> = webhook.bodies().iter().map(|event| event["key"]["id"].as_i64()).collect();
    let failed = db.number("select count(distinct control_number) from rowcast.errors where state = 'failed'");
    println!("webhook: {} rows arrived, {failed} poison events failed", arrived.len());
    assert_eq!(arrived.len() as i64, db.number("select count(*) from notes"));
    assert_eq!(failed, db.number("select count(*) from notes where text = 'cured'"));
}

/// For a busy row and for many that seldom change, the trace calls confirmed just what the queue has received.
fn check_trace(db: &Database, endpoint: &str, bodies: &[String], random: &mut fastrand::Rng) {
    let mut received = BTreeMap::<_, BTreeSet<_>>::new();
    for event in bodies.iter().map(|body| serde_json::from_str::<serde_json::Value>(body).unwrap()) {
        let entity = event["event"].as_str().unwrap().rsplit_once('.').unwrap().0.to_owned();
        received.entry((entity, event["key"].to_string())).or_default().insert(event["control_number"].as_i64());
    }
    received.retain(|(_, key), _| key != "null");
    let busy = received.iter().find(|((entity, _), _)| entity.ends_with("tellers"));
    for ((entity, key), numbers) in random.choose_multiple(&received, 20).into_iter().chain(busy) {
        let traced = db.sql(&format!(
            "select control_number || case outcome when 'confirmed' then '' else outcome end
             from rowcast.trace('{entity}', '{key}', most => 100000) where endpoint = '{endpoint}'"
        ));
        assert_eq!(
            &traced.lines().map(|number| number.parse().ok()).collect::<BTreeSet<_>>(),
            numbers,
            "{entity} {key}"
        );
    }
}

/// After many faults the backlog takes minutes, so this waits for as long as it shrinks.
fn drain(db: &Database) {
    db.read_up();
    let waiting = || db.number("select waiting from rowcast.status");
    while let before @ 1.. = waiting() {
        eventually("the backlog shrinks", || waiting() < before);
        sleep(Duration::from_millis(200));
    }
}

fn start_load(db: &Database) -> [Process; 2] {
    let shop = db.server.folder.write("shop.sql", "select sales.write((random() * 1e9)::int)");
    [db.pgbench(&["-c", "3", "-R", "150", "-T", "86400"]), db.pgbench(&["-f", &shop, "-R", "30", "-T", "86400"])]
}

impl Soak {
    fn replace_daemon(&mut self, signal: Signal) {
        let daemon = &mut self.daemons[self.random.usize(..2)];
        daemon.signal(signal);
        daemon.wait();
        *daemon = self.proxied.daemon();
    }

    /// The moment at which acknowledging too early loses events: they are sent, and never arrive.
    fn kill_with_events_in_flight(&mut self) {
        self.to_broker.freeze();
        sleep(Duration::from_millis(self.random.u64(300..2500)));
        self.daemons.iter_mut().for_each(|daemon| daemon.kill());
        self.daemons = [self.proxied.daemon(), self.proxied.daemon()];
    }

    fn restart_database(&mut self, end: fn(&Postgres)) {
        end(&self.db.server);
        self.load.iter_mut().for_each(Process::kill);
        self.db.server.resume();
        self.load = start_load(&self.db);
    }

    fn fill_queues(&mut self) {
        self.broker.control(&["set_policy", "full", ".*", r#"{"max-length": 1}"#]);
        sleep(Duration::from_millis(self.random.u64(300..2500)));
        self.broker.control(&["clear_policy", "full"]);
    }

    /// The webhook never takes it, and must get the changes of its row that follow.
    fn poison(&mut self) {
        self.db.sql(
            "insert into notes (text) values ('poison'), ('other');
             update notes set text = 'cured' where text = 'poison'",
        );
    }

    fn switch_limit(&mut self) {
        let entity = ["null", "'pgbench_accounts'", "'pgbench_history'"][self.random.usize(..3)];
        let endpoint = ENDPOINTS[self.random.usize(..2)];
        self.db.sql(&match self.random.bool() {
            true => {
                format!("select rowcast.set_limit({}, '1 second', {entity}, '{endpoint}')", self.random.u32(10..1000))
            }
            false => format!("select rowcast.remove_limit('1 second', {entity}, '{endpoint}')"),
        });
    }

    fn switch_pause(&mut self) {
        let verb = if self.random.u8(..3) == 0 { "pause" } else { "resume" };
        self.db.sql(&format!(
            "select rowcast.{verb}_endpoint('{}')",
            [ENDPOINTS[0], ENDPOINTS[1], LEDGER][self.random.usize(..3)]
        ));
    }
}

fn main() {
    let Arguments { faults, seed } = Arguments::parse();
    let (db, broker) = (Database::on(Postgres::start_with_clock("log_line_prefix = '%m %a '")), Broker::start(""));
    let (to_database, to_broker) = (Proxy::to(db.server.port), Proxy::to(broker.port));
    let proxied = db.through(to_database.port);
    db.rowcast(&["init"]);
    let add_endpoint = |name: &str, kind: &str| {
        // In the policy, it would reach a classic queue only after the length had dropped its messages.
        let arguments = [("x-queue-type", kind), ("x-overflow", "reject-publish")];
        let arguments = arguments.map(|(name, value)| (name, AMQPValue::LongString(value.into())));
        let queue = Queue::declare(&broker.url(), &arguments, Some("#"));
        db.point(name, &broker::url(to_broker.port), &queue);
        queue
    };
    let (queues, ledger) =
        (ENDPOINTS.map(|kind| add_endpoint(kind, kind)), Ledger::start(&add_endpoint(LEDGER, "quorum")));
    db.sql(&format!(
        r#"select rowcast.alter_endpoint('{LEDGER}', options => '{{"bundle_by": "transaction", "order": "strict"}}')"#
    ));
    db.activate_pgbench(&[ENDPOINTS[0], ENDPOINTS[1], LEDGER]);
    let before = Tables::of(&db);
    let documents = add_endpoint("documents", "quorum");
    shop::open(&db, 0);
    db.sql(&format!("select rowcast.activate('{}', 'documents')", shop::VIEW));
    let webhook = WebServer::start(|post| if is_poison(&post.body) { 500 } else { 204 }.into());
    db.sql(&format!(
        r#"create table notes (id serial primary key, text text);
           select rowcast.add_endpoint('web', 'https://localhost:{}', '{{"ca_file": "{}", "retry_count": 2}}');
           select rowcast.activate('notes', 'web')"#,
        webhook.port, webhook.ca_file
    ));
    let (daemons, load, random) =
        ([proxied.daemon(), proxied.daemon()], start_load(&db), fastrand::Rng::with_seed(seed));
    let mut soak = Soak { random, daemons, load, ledger, db: db.clone(), proxied, broker, to_database, to_broker };

    let weighted: Vec<_> = FAULTS.iter().flat_map(|&(name, weight, fault)| vec![(name, fault); weight]).collect();
    let mut applied = BTreeMap::<&str, usize>::new();
    for _ in 0..faults {
        sleep(Duration::from_millis(soak.random.u64(100..1500)));
        let (name, fault) = weighted[soak.random.usize(..weighted.len())];
        fault(&mut soak);
        soak.ledger.tend();
        *applied.entry(name).or_default() += 1;
        assert!(soak.load.iter_mut().all(|load| load.exit_status().is_none()), "pgbench failed after: {name}");
        assert!(soak.daemons.iter_mut().all(|daemon| daemon.exit_status().is_none()), "a daemon exited after: {name}");
    }
    soak.load.iter_mut().for_each(Process::kill);
    db.until("not exists (select from pg_stat_activity where application_name = 'pgbench')");
    db.sql("select rowcast.remove_limit(per, entity, endpoint) from rowcast.limits; select rowcast.resume_endpoint(name) from rowcast.endpoints");
    drain(&db);
    db.until("not exists (select from rowcast.errors where state = 'retrying') and waiting = 0 from rowcast.status");
    db.until("not exists (select from rowcast._dirty)");
    drain(&db);
    db.until("healthy from rowcast.status");
    let documents = documents.events();
    shop::assert_mirrors(&db, shop::VIEW, &documents);
    shop::assert_totals_add_up(&documents);
    check_notes(&db, &webhook);
    soak.ledger.assert_was_balanced_and_ends_as(&db);
    println!("ledger: balanced at every commit, and equal to the tables");
    // These two have had their own checks, and are not in the queues that are replayed below.
    db.sql("select rowcast.remove_activation('notes', 'web')");
    db.sql(&format!("select rowcast.remove_activation('{}', 'documents')", shop::VIEW));

    println!("seed {seed}, {faults} faults: {applied:?}");
    let failed_writes = db.server.with_process(|server| server.log()).matches("pgbench ERROR").count();
    println!(
        "{} transactions, {failed_writes} application writes failed",
        db.sql("select count(*) from pgbench_history")
    );
    let verdicts = ENDPOINTS.iter().zip(&queues).map(|(name, queue)| {
        let bodies = queue.bodies();
        check_trace(&db, name, &bodies, &mut soak.random);
        let verdict = before.clone().replay(&bodies, &db);
        println!(
            "{name} queue: {} messages, {} lost, {} numbers reused",
            bodies.len(),
            verdict.lost,
            verdict.numbers_reused
        );
        verdict
    });
    assert_eq!((verdicts.collect::<Vec<_>>(), failed_writes), (vec![Verdict::default(), Verdict::default()], 0));
}
