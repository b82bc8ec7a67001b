//! A shop to look at in the console, and the console over plain HTTP.

use super::web::request;
use super::{Broker, Daemon, Database, Postgres, Queue};

pub fn shop() -> (Database, Queue) {
    let db = Database::on(Postgres::start("")).sibling("shop", "");
    db.rowcast(&["init"]);
    let queue = db.add_endpoint("erp");
    db.sql(
        r#"create schema sales; create role team login;
           create table sales.customers (id int primary key, name text, email text);
           create table sales.orders (
               id int primary key, company text, status text, amount numeric, card text, customer_id int, placed_at timestamptz);
           create table sales.lines (id int primary key, order_id int, product_id int); create index on sales.lines (order_id);
           create table sales.products (id int primary key, name text);
           create view sales.order_docs as
           select o.id, c.name, (select jsonb_agg(p.name) from sales.lines l join sales.products p on p.id = l.product_id
                                 where l.order_id = o.id) as products
           from sales.orders o join sales.customers c on c.id = o.customer_id;
           create function sales.bill(jsonb) returns text return 'success';
           comment on table sales.orders is 'An order, from the basket to its delivery.';
           comment on column sales.orders.status is 'open, paid or shipped';
           insert into sales.customers select generate_series(1, 2000);
           select rowcast.define_event('Retail.Inventory.LowStock', '{"sku": "text"}', 'An item has fallen below its minimum'),
                  rowcast.set_entity('orders', legal_entity_column => 'company'),
                  rowcast.activate('orders', 'erp'), rowcast.activate('customers', 'erp')"#,
    );
    (db, queue)
}

/// With something on every page.
pub fn busy_shop() -> (Database, Daemon) {
    let ((db, _queue), unbound) = (shop(), Queue::declare(&Broker::shared().url(), &[], None));
    db.point("crm", &unbound.url, &unbound);
    db.sql(&format!(
        r#"select rowcast.activate('orders', 'crm', '{{updated}}', 'usmf', '{{"status": "paid"}}', '{{status}}'),
                  rowcast.add_endpoint('kept', 'history:'), rowcast.activate('sales.o*', 'kept', excluding => '{{sales.old_*}}'),
                  rowcast.define_entity('sales.order_docs', 'sales.orders'), rowcast.set_setting('retry_count', 0, 'crm'),
                  rowcast.set_limit(600, '1 hour', 'customers'), rowcast.backfill('customers', 'erp'),
                  rowcast.subscribe('Retail.Inventory.LowStock', 'sales.bill'),
                  rowcast.add_listener('inbox', '{}', '{{"queue": "{}-inbox"}}'),
                  rowcast.grant_privilege('team', 'subscribe'), rowcast.assign_event('sales.orders.created', 'team', '{{usmf}}');
           select rowcast.raise('Retail.Inventory.LowStock', '{{"sku": "A-1"}}', 'A-1', not_before => now() + '1 day');
           insert into sales.orders select n, 'usmf', 'open', n * 1.37 from generate_series(1, 60) n;
           update sales.orders set status = 'paid' where id < 5;
           insert into rowcast._traffic
           select date_trunc('minute', now()) - n * interval '1 min', events, events * (0.002 + random() / 500), 0.006 + random() ^ 6 / 25
           from generate_series(1, 59) n, round(2200 + 1200 * sin(n / 7.0) + 300 * random()) events"#,
        unbound.url, unbound.name
    ));
    let daemon = db.daemon();
    db.until("waiting > 0 and errors = 4 and exists (select from rowcast.history) from rowcast.status");
    (db, daemon)
}

pub fn get(address: &str, page: &str) -> String {
    request(&format!("{address}{page}"), &[], None)
}

/// The hidden fields of the form that `link` opens, which is what follows `do=`.
#[track_caller]
pub fn open_form(address: &str, link: &str) -> String {
    let page = get(address, &format!("form?do={link}"));
    assert!(page.contains("200 OK"), "{link}: {}", page.split("<main").last().unwrap());
    let pair = |input: &str| {
        let (name, rest) = input.split_once(r#"" value=""#).unwrap();
        let value = rest.split('"').next().unwrap().replace("&#34;", "\"").replace("&#39;", "'").replace("&#38;", "&");
        format!("{name}={}", percent_encoding::utf8_percent_encode(&value, percent_encoding::NON_ALPHANUMERIC))
    };
    page.split(r#"<input type="hidden" name=""#).skip(1).map(pair).collect::<Vec<_>>().join("&")
}

pub fn submit(address: &str, hidden: &str, typed: &str) -> String {
    request(&format!("{address}form"), &[], Some(&format!("{hidden}&{typed}")))
}
