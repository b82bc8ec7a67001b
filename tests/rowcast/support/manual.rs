//! Runs the examples of the manual.
//!
//! Each page starts from the tables below. A `sql` block must succeed, or fail as its first line says. A `json`
//! block holds one object for each event that `erp` has received since the last, with some of its fields.

use serde_json::Value;

use super::{Database, Postgres, assert_contains, eventually};

pub const SHOP: &str = "create schema sales;
    create table sales.orders (id int primary key, company text, status text, amount numeric, card_number text);
    create role team; create role shop_app";

/// Each with its language.
pub fn blocks(text: &str) -> Vec<(&str, &str)> {
    text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')).collect()
}

/// Those that follow `rowcast`.
pub fn arguments(line: &str) -> Vec<&str> {
    line.split_whitespace().skip(1).take_while(|word| *word != "#").collect()
}

/// Waits until `count` says that as many have come as `block` shows, and compares the fields that it shows.
pub fn assert_shown(block: &str, count: impl Fn() -> usize, take: impl FnOnce() -> Vec<Value>) {
    let shown: Vec<Value> = serde_json::Deserializer::from_str(block).into_iter().map(Result::unwrap).collect();
    eventually("the events have arrived", || count() >= shown.len());
    let mut arrived = take();
    // No page can know a transaction's id or position.
    for transaction in arrived.iter_mut().filter_map(|event| event.get_mut("transaction")?.as_object_mut()) {
        transaction.retain(|field, _| field != "id" && field != "lsn");
    }
    assert_eq!(arrived.len(), shown.len(), "{block}");
    for (shown, arrived) in shown.iter().zip(&arrived) {
        for (field, value) in shown.as_object().unwrap() {
            assert_eq!(&arrived[field], value, "{field} in {arrived}");
        }
    }
}

/// `preparation` is SQL to run before the examples in `text`.
pub fn run_page(page: &str, text: &str, preparation: &str) {
    let db = Database::on(Postgres::start(""));
    db.rowcast(&["init"]);
    db.sql(SHOP);
    db.sql(preparation);
    let (queue, _crm, _daemon) = (db.add_endpoint("erp"), db.add_endpoint("crm"), db.leader());
    let blocks = blocks(text);
    assert!(blocks.iter().any(|(language, _)| *language == "sql"));
    for (language, code) in blocks {
        match (language, code.lines().next().and_then(|line| line.strip_prefix("-- refused: "))) {
            ("sql", Some(refusal)) => assert_contains(&db.refusal(code), &[refusal]),
            ("sql", None) => {
                let code = code.replace("amqp://team:password@mq/team", &queue.url);
                db.sql(&code.replace("'allowed_hosts', 'mq'", "'allowed_hosts', '127.0.0.1'"));
            }
            ("sh", _) => {
                let options = format!("{} --exchange {}", queue.url, queue.name);
                let code = code.replace("amqp://app@mq/%2f --secret mq --queue erp", &options);
                code.lines().for_each(|line| drop(db.rowcast(&arguments(line))));
            }
            ("json", _) => {
                db.catch_up();
                assert_shown(code, || queue.depth(), || queue.events());
            }
            _ => panic!("a {language} block in {page}"),
        }
        if ["views", "search-index"].contains(&page) { db.settle() } else { db.catch_up() }
    }
}
