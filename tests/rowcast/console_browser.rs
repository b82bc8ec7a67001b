//! The console in a browser.

use serde_json::json;

use crate::console::{crawl, log_errors};
use crate::support::browser::Browser;
use crate::support::console::{busy_shop, get, open_form, shop, submit};
use crate::support::*;

const MARKUP: &str = r#"<img src=x id=injected>"'&amp;"#;

#[test]
fn by_keyboard_a_dba_gets_from_nothing_to_an_event_and_resends_an_error_and_markup_stays_text() {
    let db = Database::installed();
    let (table, queue) =
        (format!("\"{}\"", MARKUP.replace('"', "\"\"")), Queue::declare(&Broker::shared().url(), &[], None));
    db.sql(&format!(
        "create table {table} (id int primary key, {table} text); select rowcast.set_setting('retry_count', 0)"
    ));
    let (_daemon, (_console, address), browser) = (db.leader(), db.console(), Browser::start());
    let shows = |parts: &[&str]| {
        assert_contains(&browser.text(), parts);
        assert_eq!(browser.evaluate("document.querySelectorAll('img, body script, #injected').length"), 0);
    };

    browser.open(&address);
    browser.tab_to_and_enter("Add an endpoint");
    browser.tab_to_and_type("name", "erp");
    browser.tab_to_and_type("url", &queue.url);
    browser.tab_to_and_type("exchange", &queue.name);
    browser.tab_to_and_enter("Add");
    browser.tab_to_and_enter("Test");
    shows(&["not delivered", "unroutable"]);
    browser.tab_to_and_enter("Overview");
    db.sql("select rowcast.discard(id) from rowcast.errors");
    browser.tab_to_and_enter("Catalog");
    browser.tab_to_and_enter(&format!("public.{MARKUP}"));
    browser.tab_to_and_enter("Columns and options");
    browser.tab_to_and_type(&format!("column.{MARKUP}"), "last4");
    browser.tab_to_and_enter("Preview");
    shows(&["****mple", MARKUP]);
    assert_eq!(db.sql("select count(*) from rowcast.entities where masked_columns <> '{}'"), "0");
    for step in ["Go back", "Activate", "Activate"] {
        browser.tab_to_and_enter(step);
    }
    shows(&["Activated", MARKUP]);
    db.sql(&format!("insert into {table} values (1, $${MARKUP}</pre>$$)"));
    db.until("state = 'failed' from rowcast.errors");

    for step in ["Overview", "Open errors", "unroutable*", &format!("public.{MARKUP}.created")] {
        browser.tab_to_and_enter(step);
        shows(&["<img src=x id=injected>"]);
    }
    shows(&[&format!("{}</pre>", MARKUP.replace('"', "\\\""))]);
    queue.bind("#");
    browser.tab_to_and_enter("Resend");
    browser.tab_to_and_enter("Resend");
    shows(&["queued to be resent: 1"]);
    assert_eq!(db.events(&queue)[0]["data"][MARKUP], format!("{MARKUP}</pre>"));
}

#[test]
fn a_form_is_filled_in_keeps_what_was_typed_and_has_its_message_at_its_field() {
    let (db, _queue) = shop();
    db.sql(
        r#"select rowcast.add_endpoint('crm', 'amqp://app:hunter2@127.0.0.1:1', '{"queue": "q", "headers": ["event"]}'),
                  rowcast.define_event('Retail.Inventory.LowStock', '{"sku": "text", "left": "integer"}', version => 'v2')"#,
    );
    let ((_console, address), browser) = (db.console(), Browser::start());
    let value = |name: &str| browser.evaluate(&format!("document.querySelector('[name=\"{name}\"]').value"));
    let at_fault = || browser.evaluate("document.querySelector('[aria-invalid]')?.name");

    browser.open(&format!("{address}form?do=alter_endpoint&endpoint=crm"));
    assert_eq!(value("queue"), "q");
    browser.fill("exchange", "other");
    browser.press("Save");
    let saved = r#"{"queue": "q", "headers": ["event"], "exchange": "other"}|hunter2"#;
    assert_eq!(db.sql("select options, escaped from rowcast._endpoints join rowcast._passwords on endpoint_id = id and name = 'crm'"), saved);

    browser.open(&format!("{address}form?do=add_endpoint"));
    browser.fill("name", "new");
    browser.fill("url", "mqtt://app:hunter2@host");
    browser.press("Add");
    assert_eq!((at_fault(), value("name"), value("url")), (json!("url"), json!("new"), json!("mqtt://app@host")));
    assert!(!browser.evaluate("document.documentElement.outerHTML").to_string().contains("hunter2"));

    browser.open(&format!("{address}form?do=activate&entity=sales.orders"));
    browser.evaluate("document.querySelector('[name=\"events.deleted\"]').click()");
    browser.fill("endpoint", "erp");
    browser.fill("legal_entity", "usmf ");
    browser.fill("matching", r#"{"colour": "red"}"#);
    browser.press("Activate");
    assert_eq!(
        (at_fault(), value("endpoint"), value("legal_entity")),
        (json!("matching"), json!("erp"), json!("usmf"))
    );
    assert_eq!(browser.evaluate("document.querySelectorAll('.ticks :checked').length"), 4);

    browser.open(&format!("{address}form?do=override_setting"));
    browser.fill("name", "retry_wait");
    browser.fill("value", "soon");
    browser.press("Override");
    assert_eq!((at_fault(), value("name"), value("value")), (json!("value"), json!("retry_wait"), json!("soon")));

    browser.open(&format!("{address}form?do=activate&entity=Retail.Inventory"));
    browser.fill("matching", r#"{"left": 0}"#);
    browser.fill("version", "v1");
    browser.press("Activate");
    assert_contains(&browser.text(), &["has no field \"left\""]);

    browser.open(&format!("{address}form?do=assign_event"));
    browser.fill("event", "sales.orders");
    browser.press("Assign");
    assert_contains(&browser.text(), &["could activate nothing"]);
    assert_eq!(db.sql("select count(*) from rowcast.assignments"), "0");
}

#[test]
fn an_action_applies_once_and_to_what_its_confirmation_named() {
    let (db, queue) = shop();
    let ((_console, address), browser) = (db.console(), Browser::start());
    log_errors(&db, 10);
    let (first_tab, second_tab) = (open_form(&address, "resend_all"), open_form(&address, "resend_all"));
    assert_contains(&submit(&address, &first_tab, ""), &["%3A%2010"]);
    db.sql("update rowcast._errors set next_attempt_at = null, last_attempt_at = now()");
    assert_contains(&submit(&address, &first_tab, ""), &["%3A%2010"]);
    assert_contains(&submit(&address, &second_tab, ""), &["%3A%200"]);
    assert_eq!(db.sql("select count(*) from rowcast.errors where state = 'failed'"), "10");

    browser.open(&format!("{address}errors"));
    browser.press("Discard all");
    assert_contains(&browser.text(), &["10 entries will be lost"]);
    log_errors(&db, 3);
    browser.press("Discard");
    assert_eq!(db.sql("select errors from rowcast.status"), "3");

    browser.press("Endpoints");
    browser.press("Remove");
    assert_contains(&browser.text(), &["10 active and 0 inactive activations", "stay in the error log"]);
    db.point("spare", &queue.url, &queue);
    db.sql("select rowcast.activate('products', 'erp')");
    browser.press("Remove");
    assert_contains(&browser.text(), &["nothing was done", "15 active"]);
    browser.fill("move_to", "move to spare");
    browser.press("Remove");
    assert_eq!(db.sql("select distinct endpoint from rowcast.activations"), "spare");
}

#[test]
fn a_page_tells_the_truth_outlasts_an_outage_and_disturbs_nothing() {
    let (db, _queue) = shop();
    let ((_console, address), browser) = (db.console(), Browser::start());
    for page in ["overview", "endpoints"] {
        let page = get(&address, page);
        assert!(page.contains("pill stopped") && !page.contains("pill ready"), "{page}");
    }
    db.sql("select rowcast.pause_endpoint('erp'), rowcast.backfill('products', 'erp') from rowcast.activate('products', 'erp')");
    db.sql("alter table sales.products rename to articles");
    assert_contains(&get(&address, "entity?entity=sales.articles"), &["sales.products.created"]);
    db.sql("select rowcast.resume_endpoint('erp'), rowcast.add_endpoint('gone', 'amqp://127.0.0.1:1'), rowcast.activate('lines', 'gone')");
    db.sql("insert into sales.lines values (1); select rowcast.backfill('lines', 'gone')");
    let _daemon = db.daemon();
    db.until("exists (select from rowcast.backfills where endpoint = 'gone' and is_waiting)");
    db.until("state = 'done' and not is_waiting from rowcast.backfills where endpoint = 'erp'");
    assert_eq!(get(&address, "backfills").matches("pill done").count(), 1);

    browser.open(&format!("{address}endpoints"));
    browser.evaluate("document.querySelector('td a').focus()");
    let is_stale = || browser.evaluate("!document.getElementById('stale').hidden") == true;
    db.server.stop();
    eventually("it says that it is out of date", is_stale);
    db.server.resume();
    db.sql("select rowcast.add_endpoint('newcomer', 'noop:')");
    eventually("it is current again", || browser.text().contains("newcomer") && !is_stale());
    assert_eq!(browser.evaluate("document.activeElement.ariaLabel"), "Edit erp");
    browser.press("Remove");
    assert_eq!(browser.evaluate("document.querySelector('[data-live], meta[http-equiv]')"), json!(null));
}

/// With `ROWCAST_TEST_SCREENSHOTS`, it saves each. With that or `--full`, forms too are looked at in all four ways.
#[test]
fn every_page_empty_and_full_fits_a_phone_and_a_desktop_and_passes_axe() {
    let ((full, _daemon), browser, _turn) = (busy_shop(), Browser::start(), heavy());
    let empty = full.sibling("bare", "");
    empty.rowcast(&["init"]);
    let (mut faults, folder) = (Vec::new(), std::env::var_os("ROWCAST_TEST_SCREENSHOTS"));
    let is_thorough = folder.is_some() || crate::support::full();
    for (db, state) in [(&empty, "empty"), (&full, "full")] {
        let (_console, address) = db.console();
        let is_wanted = |link: &String| {
            !link.starts_with("download") && (is_thorough || state == "full" || !link.starts_with("form"))
        };
        let pages = crawl(&address).into_iter().filter(is_wanted).chain(["trace?find=3".into()]);
        for (place, page) in pages.enumerate() {
            browser.open(&format!("{address}{page}"));
            // A form has one column at any width.
            let looks = if is_thorough || !page.starts_with("form") { 2 } else { 1 };
            for (width, scheme) in [(390, "dark"), (1440, "light")].into_iter().take(looks) {
                browser.resize(width, scheme);
                let clipped = "[...document.querySelectorAll('html, section, td, .form')].some(it => it.scrollWidth > it.clientWidth + 1)";
                faults.extend((browser.evaluate(clipped) == true).then(|| format!("{page} is clipped at {width}")));
                faults.extend(browser.serious_violations().iter().map(|rule| format!("{page} at {width}: {rule}")));
                if let Some(folder) = &folder {
                    let name = page.split("do=").last().unwrap().split(['?', '&']).next().unwrap();
                    let file = std::path::Path::new(folder).join(format!("{state}-{width}-{place:02}-{name}.png"));
                    std::fs::write(file, browser.screenshot()).unwrap();
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
