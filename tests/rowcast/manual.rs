//! Runs the examples of the manual.
//!
//! Each page starts from the tables below. A `sql` block must succeed, or fail as its first line says. A `json`
//! block holds one object for each event that `erp` has received since the last, with some of its fields.

use serde_json::Value;

use crate::support::*;

const SHOP: &str = "create schema sales;
    create table sales.orders (id int primary key, company text, status text, amount numeric, card_number text);
    create role team; create role shop_app";

fn run_page(page: &str) {
    let text = std::fs::read_to_string(format!("{}/docs/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let db = Database::on(Postgres::start(""));
    db.rowcast(&["init"]);
    db.sql(SHOP);
    let (queue, _crm, _daemon) = (db.add_endpoint("erp"), db.add_endpoint("crm"), db.leader());
    let blocks: Vec<_> = text.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n')).collect();
    assert!(blocks.iter().any(|(language, _)| *language == "sql"));
    for (language, code) in blocks {
        match (language, code.lines().next().and_then(|line| line.strip_prefix("-- refused: "))) {
            ("sql", Some(refusal)) => assert_contains(&db.refusal(code), &[refusal]),
            ("sql", None) => drop(db.sql(&code.replace("amqp://team:password@mq/team", &queue.url))),
            ("sh", _) => code.lines().for_each(|line| {
                drop(db.rowcast(&line.split_whitespace().skip(1).take_while(|word| *word != "#").collect::<Vec<_>>()))
            }),
            ("json", _) => {
                db.catch_up();
                let shown: Vec<Value> =
                    serde_json::Deserializer::from_str(code).into_iter().map(Result::unwrap).collect();
                eventually("the events have arrived", || queue.depth() >= shown.len());
                let arrived = queue.events();
                assert_eq!(arrived.len(), shown.len(), "{code}");
                for (shown, arrived) in shown.iter().zip(&arrived) {
                    shown
                        .as_object()
                        .unwrap()
                        .iter()
                        .for_each(|(field, value)| assert_eq!(&arrived[field], value, "{field} in {arrived}"));
                }
            }
            _ => panic!("a {language} block in {page}"),
        }
        db.catch_up();
    }
}

#[test]
fn every_example_of_the_event_framework_works() {
    for page in ["catalog", "entities", "versions", "business-events", "subscriptions", "roles", "delivery", "backfill"]
    {
        run_page(page);
    }
}

/// `ROWCAST_TEST_INSTALLED` names the folder of another build to do it with.
#[test]
fn the_readme_s_commands_deliver_an_event() {
    let (db, broker) = (Database::on(Postgres::start("")).sibling("shop", ""), Broker::shared());
    db.sql(&format!("{SHOP}; insert into sales.orders values (1)"));
    let readme = std::fs::read_to_string(in_repository("README.md")).unwrap();
    let commands = readme.split_once("## Use").unwrap().1.split("```").nth(1).unwrap().trim_start_matches("sh");
    let commands = (commands.replace("postgres://postgres@localhost/shop", &db.url).replace("=...", "=guest"))
        .replace("app@mq", &format!("guest@127.0.0.1:{}", broker.port));
    let built = std::path::Path::new(env!("CARGO_BIN_EXE_rowcast")).parent().unwrap();
    let folder = std::env::var_os("ROWCAST_TEST_INSTALLED").unwrap_or(built.into());
    let shell =
        Daemon::spawn(std::process::Command::new("/bin/sh").env_clear().env("PATH", folder).args(["-ec", &commands]));
    shell.wait_for_log("is done; rows sent: 1");
    db.sql("update sales.orders set status = 'paid'");
    let events = db.events(&Queue { url: broker.url(), name: "erp".into() });
    let names: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["sales.orders.read", "sales.orders.backfilled", "sales.orders.updated"]);
}
