//! Each page of the console, in a small installation and a large one.

use crate::binaries::PerBinary;
use crate::calls::installation;
use crate::report::{Bench, case};
use crate::rig::milliseconds;
use crate::support::*;

const PAGES: &str = "overview overview?range=day trace?find=t1+5 errors entries entries?search=nothing error?id=5 backlog \
    waiting?endpoint=mq&entity=public.t1 history backfills scheduled catalog catalog?search=t1 entity?entity=public.t1 \
    activations activations?search=t1 endpoints subscriptions limits security settings form?do=activate&entity=public.t1 \
    form?do=set_entity&entity=public.t1 form?do=remove_endpoint&endpoint=mq form?do=resend_all form?do=set_limit \
    form?do=discard_backlog&endpoint=mq&entity=public.t1";

/// A thousand events for each table wait in one lane. The daemon stores a batch, and the rest are its copies.
fn fill_backlog(db: &Database, tables: usize) {
    db.sql("select rowcast.pause_endpoint('mq'); insert into t1 (qty) select generate_series(1, 400)");
    db.until("waiting = 400 from rowcast.status");
    db.sql(&format!(
        "insert into rowcast._backlog (endpoint_id, entity_id, first_number, last_number, events, oldest_at, format, payload)
         select endpoint_id, entity_id, first_number + n * 400, last_number + n * 400, events, oldest_at, format, payload
         from rowcast._backlog, generate_series(1, {tables} * 1000 / 400) n"
    ));
    db.sql("vacuum analyze rowcast._backlog");
}

pub fn each_page(bench: &Bench) {
    let sizes = [10, bench.rows(10_000)];
    let both = &PerBinary::new(move || {
        sizes.map(|tables| {
            let installation = installation(tables);
            fill_backlog(&installation.db, tables);
            (installation.db.console(), installation)
        })
    });
    let pages = PAGES.split(' ').map(|page| {
        let time = move |address: &str| {
            let mut times =
                [(); 5].map(|()| milliseconds(|| assert_contains(&console::get(address, page), &["200 OK"])));
            times.sort_by(f64::total_cmp);
            times[2]
        };
        case(page, move || both.each_ref().map(|((_, address), _)| time(address)))
    });
    bench.table("console", ["ms, 10 tables", "ms, 10,000 tables"], false, pages.collect());
}
