//! Events coming in from a queue.

use lapin::BasicProperties;

use crate::business_events::{LOW_STOCK, raise};
use crate::support::*;

const HANDLER: &str = "create table calls (left_over int);
    create function handle(event jsonb) returns text language plpgsql as $$
    begin insert into calls values ((event #>> '{data,left}')::int); return 'success'; end $$;
    select rowcast.subscribe('Retail.Inventory.LowStock', 'handle')";

fn listening(db: &Database, queue: &Queue) {
    db.sql(&format!("{LOW_STOCK}; {HANDLER}"));
    db.rowcast(&["listener", "add", "inbox", &queue.url, "--queue", &queue.name]);
}

#[test]
fn two_databases_joined_by_a_queue_pass_each_event_exactly_once_across_kills() {
    const ROUNDS: usize = 5;
    const EVENTS: usize = 300;
    let (sender, queue) = installed();
    let receiver = sender.sibling("receiver", "");
    receiver.rowcast(&["init"]);
    listening(&receiver, &queue);
    sender.sql(&format!("{LOW_STOCK}; select rowcast.activate('Retail.Inventory', 'mq')"));
    for round in 0..ROUNDS {
        sender.sql(&format!("select rowcast.set_setting('bundle_size', {})", 1 + round % 2 * 6));
        let _killed = (sender.leader(), receiver.leader());
        sender.sql(&(0..EVENTS).map(|n| raise((round * EVENTS + n) as _, "")).collect::<Vec<_>>().join(";"));
        receiver.until(&format!("count(*) > {} from rowcast._received", round * EVENTS));
    }
    let _daemons = (sender.daemon(), receiver.daemon());
    sender.settle();
    receiver.until(&format!("count(distinct left_over) = {} from calls", ROUNDS * EVENTS));
    eventually("the queue is empty", || queue.depth() == 0);
    receiver.settle();
    assert_eq!(receiver.number("select count(*) from calls") as usize, ROUNDS * EVENTS);
}

#[test]
fn a_bad_message_is_logged_and_can_be_resent_and_a_paused_listener_takes_nothing() {
    let (db, _unused) = installed();
    let queue = Broker::shared().queue();
    listening(&db, &queue);
    let publish = |id: &str, event: &str, body: &[u8]| {
        let properties = BasicProperties::default().with_message_id(id.into()).with_type(event.into());
        queue.on_channel(async |channel| {
            channel.basic_publish("".into(), queue.id(), Default::default(), body, properties).await
        });
    };
    let (event, good) = ("Retail.Inventory.LowStock", br#"{"sku": "A", "left": 1}"#);
    publish("1", event, b"\xff\0");
    publish("2", event, br#"{"sku": "A", "left": "many"}"#);
    publish("", event, good);
    publish("4", "Later.Defined.Event", b"{}");
    publish("5", event, good);
    publish("5", event, good);
    publish("6", event, b"\xef\xbb\xbf{\"sku\": \"A\",\r\n\"left\": 2}\r\n");
    let _daemon = db.daemon();
    db.until("array_agg(left_over order by left_over) = '{1,2}' from calls");
    assert_contains(
        &db.sql("select cause from rowcast.errors"),
        &["invalid byte", "left", "no message_id", "Later.Defined"],
    );

    db.sql("select rowcast.define_event('Later.Defined.Event', '{}')");
    db.rowcast(&["errors", "resend", "--all"]);
    assert_eq!(db.number("select count(*) from rowcast.errors where endpoint = 'inbox'"), 3);
    assert_contains(
        &db.refusal("select rowcast.activate('Retail.Inventory', 'inbox')"),
        &["a listener, not an endpoint"],
    );

    let consumers = || {
        let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
        queue
            .on_channel(async |channel| channel.queue_declare(queue.id(), passive, Default::default()).await)
            .consumer_count()
    };
    db.rowcast(&["endpoint", "pause", "inbox"]);
    eventually("the listener has let go", || consumers() == 0);
    publish("7", event, good);
    eventually("the message waits", || queue.depth() == 1);
    db.rowcast(&["endpoint", "resume", "inbox"]);
    db.until("count(*) = 3 from calls");
    db.rowcast(&["listener", "remove", "inbox"]);
    eventually("the listener has ended", || consumers() == 0);
}
