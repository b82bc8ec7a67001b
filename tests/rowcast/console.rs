//! The console over plain HTTP: every form, who may use it, and what it covers.

use crate::support::console::{busy_shop, get, open_form, shop, submit};
use crate::support::web::request;
use crate::support::*;

/// `link | what is typed | what then holds`, in this order.
const STEPS: &str = r#"
    deactivate&ORDERS&words=created, updated, deleted, truncated, altered | | count(*) = 5 from rowcast.activations where not active
    edit_activation&ORDERS&words=created, updated | events.updated=on&watch=status,+amount | count(watch) = 1 from rowcast.activations where active
    remove_activation&ORDERS&words=created, deleted, truncated, altered&state=inactive | | count(*) = 6 from rowcast.activations
    activate&entity=sales.orders | endpoint=erp&events.created=on&legal_entity=us+ | min(legal_entity) = 'us' from rowcast.activations
    activate_pattern | entity=sales.p*&endpoint=erp&events.created=on&legal_entity=all | tables = 1 from rowcast.patterns
    edit_pattern&entity=sales.p*&endpoint=erp | events.deleted=on&excluding=sales.pp | excluding = '{sales.pp}' from rowcast.patterns
    deactivate_pattern&entity=sales.p*&endpoint=erp | | not active from rowcast.patterns
    add_endpoint | name=n&url=history: | count(*) = 2 from rowcast.endpoints
    pause_endpoint&endpoint=erp | | state = 'paused' from rowcast.endpoints where name = 'erp'
    resume_endpoint&endpoint=erp | | every(state = 'ready') from rowcast.endpoints
    set_order&endpoint=erp | order=strict | value = 'strict' from rowcast.settings where endpoint = 'erp'
    set_order&endpoint=erp | coalesce=5+s | name = 'coalesce' from rowcast.settings where endpoint = 'erp'
    reset_setting&name=coalesce&endpoint=erp | | count(endpoint) = 0 from rowcast.settings
    override_setting | endpoint=erp&name=retry_count&value=7 | count(endpoint) = 1 from rowcast.settings
    set_setting&name=threads | value=2 | value = '2' from rowcast.settings where name = 'threads'
    set_source | source=outlet | source = 'outlet' from rowcast.status
    replay&event=sales.orders | endpoint=erp | waiting = 0 from rowcast.status
    remove_endpoint&endpoint=n | | count(*) = 1 from rowcast.endpoints
    add_listener | name=in&url=amqp://127.0.0.1:1&queue=q | count(*) = 1 from rowcast.listeners
    remove_listener&endpoint=in | | count(*) = 0 from rowcast.listeners
    set_limit | entity=sales.orders&events=5&per=2s&mode=warn | count(*) = 3 from rowcast.limits
    remove_limit&per=01:00:00 | | count(*) = 2 from rowcast.limits
    discard&id=1 | | errors = 59 from rowcast.status
    resend&id=2 | | array_agg(id) = '{2}' from rowcast.errors where state = 'retrying'
    resend_now&id=3 | | count(*) = 2 from rowcast.errors where state = 'retrying'
    discard_group&endpoint=erp&cause=cause 0 of N bytes | | errors = 29 from rowcast.status
    resend_group&endpoint=erp&cause=cause 1 of N bytes | | every(state = 'retrying') from rowcast.errors
    discard_all | | errors = 0 from rowcast.status
    backfill&entity=sales.customers | endpoint=erp | state = 'running' from rowcast.backfills
    pause_backfill&id=1 | | state = 'paused' from rowcast.backfills
    resume_backfill&id=1 | | state = 'running' from rowcast.backfills
    cancel_backfill&id=1 | | state = 'cancelled' from rowcast.backfills
    start_backfill | entity=customers&endpoint=erp | count(*) = 2 from rowcast.backfills
    set_entity&entity=sales.customers | name=Crm.Person&column.id=sent&column.name=redact&column.email=excluded&later=private&old_row=full | included_columns @> '{name}' and masked_columns ? 'name' from rowcast.entities where name = 'Crm.Person'
    define_version&entity=sales.orders | version=v5&field.id=orderId&field.status= | every('v5' = any (versions)) from rowcast.catalog where entity = 'sales.orders'
    define_entity | entity=sales.order_docs&root=sales.orders | count(*) = 4 from rowcast.entity_sources
    erase&entity=sales.orders | key=42 | count(*) = 1 from rowcast._erasures
    define_event | name=A.B.C&fields={"n": "integer"} | count(*) = 1 from rowcast.catalog where entity = 'A.B'
    raise&event=A.B.C&version=v1 | data={"n": 1}&not_before=2100-01-01 | count(*) = 1 from rowcast.scheduled
    cancel_event&id=1 | | count(*) = 0 from rowcast.scheduled
    subscribe | event=A.B.C&handler=sales.bill&phase=100&on_error=skip | not paused from rowcast.subscriptions
    pause_subscription&HANDLER | | paused from rowcast.subscriptions
    resume_subscription&HANDLER | | not paused from rowcast.subscriptions
    unsubscribe&HANDLER | | count(*) = 0 from rowcast.subscriptions
    grant_privilege | role=team&privilege=subscribe | count(*) = 1 from rowcast.grants
    assign_event | role=team&event=A.B.C | count(*) = 1 from rowcast.assignments
    unassign_event&role=team&event=A.B.C | | count(*) = 0 from rowcast.assignments
    revoke_privilege&role=team&privilege=subscribe | | count(*) = 0 from rowcast.grants"#;

pub fn log_errors(db: &Database, count: usize) {
    db.sql(&format!(
        r#"insert into rowcast._errors (endpoint, entity_id, event, cause, attempts, attempts_left, payload)
           select 'erp', id, 'sales.orders.updated', format('cause %s of %s bytes', n % 2, 1000 + n), 1, 0, '{{"n": 1.10}}'
           from rowcast._entities, generate_series(1, {count}) n where name = 'sales.orders' order by n"#
    ));
}

#[test]
fn every_form_does_what_it_says() {
    let (db, _queue) = shop();
    let (_console, address) = db.console();
    log_errors(&db, 60);
    assert_contains(&get(&address, "entries"), &["of 1060 bytes", "below=11"]);
    assert_eq!(get(&address, "entries?below=11").matches("error?id=").count(), 10);
    let download = get(&address, "download?of=errors&endpoint=erp");
    assert_eq!(download.matches("{\"n\": 1.10}\n").count(), 60);
    assert_contains(&download, &[r#"filename="shop.errors.erp.jsonl""#]);
    assert_contains(
        &get(&address, "download?of=schema&event=sales.orders.created&version=v1"),
        &["created.v1.schema", "placed_at"],
    );
    assert_contains(&get(&address, "download?of=errors&endpoint=none"), &["404", "nothing to download"]);
    assert_contains(&get(&address, "catalog?skip=x"), &["400 Bad Request"]);

    let steps = STEPS
        .replace("ORDERS", "entity=sales.orders&endpoint=erp")
        .replace("HANDLER", "event=A.B.C&handler=sales.bill");
    for step in steps.lines().skip(1) {
        let [link, typed, effect] = step.split('|').map(str::trim).collect::<Vec<_>>()[..] else { panic!("{step}") };
        let answer = submit(&address, &open_form(&address, &link.replace(' ', "+")), typed);
        assert!(answer.contains("303 See Other"), "{step}\n{}", answer.split("notice bad").last().unwrap());
        assert_eq!(db.sql(&format!("select {effect}")), "t", "{step}");
    }
    db.sql("alter publication rowcast drop table sales.orders");
    let _daemon = db.daemon();
    eventually("the gap stands beside its cure", || get(&address, "overview").contains("do=recover"));
    assert_contains(&submit(&address, &open_form(&address, "recover"), "answer=accept_gap"), &["303"]);
    assert_eq!(db.sql("select count(*) from rowcast.gaps"), "0");
}

#[test]
fn every_public_function_has_a_control_or_a_stated_reason() {
    let read = |path: &str| std::fs::read_to_string(in_repository(path)).unwrap();
    let files =
        ["forms", "pages"].iter().flat_map(|folder| in_repository("src/console").join(folder).read_dir().unwrap());
    let controls: String = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let (controls, manual) = (controls + &read("sql/public/console.sql"), read("docs/console.md"));
    let reasons = manual.split_once("| function | why it has no control |").unwrap().1;
    let public =
        "select distinct proname from pg_proc where pronamespace = 'rowcast'::regnamespace and proname !~ '^_'";
    for name in Database::installed().sql(public).lines() {
        let (has_control, has_reason) =
            (controls.contains(&format!("rowcast.{name}(")), reasons.contains(&format!("`{name}`")));
        assert!(has_control != has_reason, "{name} needs either a control or a line in docs/console.md");
    }
}

/// The pages and forms that a page leads to.
fn links(page: &str) -> Vec<String> {
    let targets = page.split(r#"href=""#).skip(1).map(|rest| rest.split('"').next().unwrap());
    let own = targets.filter(|target| target.starts_with(char::is_alphabetic) && !target.starts_with("data:"));
    own.map(|target| target.replace("&#38;", "&").replace("&amp;", "&").replace("%5F", "_")).collect()
}

/// One of each kind that can be reached from the start.
pub fn crawl(address: &str) -> Vec<String> {
    let start = get(address, "").split("location: ").nth(1).unwrap().lines().next().unwrap().to_owned();
    let kind = |link: &str| match link.split_once('?') {
        Some(("form" | "download", query)) => {
            query.split('&').find(|it| it.starts_with("do=") || it.starts_with("of=")).map(String::from)
        }
        Some(("entity", _)) => Some(link.into()),
        other => Some(other.map_or(link, |(page, _)| page).into()),
    };
    let (mut found, mut next) = (vec![start], 0);
    while let Some(link) = found.get(next).cloned() {
        let page = get(address, &link);
        assert!(
            page.contains("200 OK") || page.contains("nothing to download"),
            "{link}: {}",
            page.split("<main").last().unwrap()
        );
        for link in links(&page) {
            found.extend(found.iter().all(|known| kind(known) != kind(&link)).then_some(link));
        }
        next += 1;
    }
    found
}

#[test]
fn every_role_opens_on_a_page_that_it_may_use_and_no_link_is_a_dead_end() {
    let (db, _daemon) = busy_shop();
    db.sql("grant usage on schema sales to public; grant select on all tables in schema sales to public");
    for (privilege, start, has, lacks) in [
        ("monitor", "overview", "limits", "do="),
        ("view_catalog", "catalog", "of=schema", "do="),
        ("activate", "catalog", "do=set_entity", "do=add_endpoint"),
        ("manage_endpoints", "overview", "do=discard_backlog", "do=activate"),
        ("view_security", "security", "security", "do="),
        ("manage_security", "catalog", "do=assign_event", "do=activate"),
        ("raise", "scheduled", "do=cancel_event", "errors"),
    ] {
        let role = format!("may_{privilege}");
        db.sql(&format!("create role {role} login; select rowcast.grant_privilege('{role}', '{privilege}')"));
        let (_console, address) = db.as_role(&role).console();
        let reached = crawl(&address).join(" ");
        assert!(
            reached.starts_with(start) && reached.contains(has) && !reached.contains(lacks),
            "{privilege}: {reached}"
        );
    }
    db.sql("select rowcast.set_setting('allowed_hosts', '127.0.0.1')");
    let (_console, address) = db.as_role("team").console();
    assert_contains(
        &submit(&address, &open_form(&address, "add_endpoint"), "name=mine&url=amqp://127.0.0.1:1"),
        &["303"],
    );
    let form = get(&address, "form?do=activate&entity=sales.orders");
    assert!(
        form.contains(r#"<option value="usmf">"#) && !form.contains("erp") && !form.contains("events.deleted"),
        "{form}"
    );
    let typed = "endpoint=mine&events.created=on&legal_entity=usmf";
    assert_contains(&submit(&address, &open_form(&address, "activate&entity=sales.orders"), typed), &["303"]);
    let reached = crawl(&address).join(" ");
    assert!(
        reached.contains("do=remove_endpoint") && !reached.contains("erp") && !reached.contains("do=set_"),
        "{reached}"
    );
}

#[test]
fn one_search_takes_a_key_a_control_number_or_a_correlation_id_and_the_backlog_turns_its_pages() {
    let (db, queue) = shop();
    let (_daemon, (_console, address)) = (db.leader(), db.console());
    db.sql("select rowcast.set_context('checkout-7'); insert into sales.orders values (4242); update sales.customers set name = 'a' where id = 1");
    let number = db.events(&queue)[0]["control_number"].to_string();
    db.read_up();
    for (search, lines) in [
        ("4242", 1),
        ("+orders+4242", 1),
        ("sales.customers+4242", 0),
        (&number, 1),
        ("checkout-7", 2),
        ("sales.orders", 1),
    ] {
        let page = get(&address, &format!("trace?find={search}"));
        assert_eq!(
            (page.contains("200 OK"), page.matches("pill confirmed").count()),
            (true, lines),
            "{search}: {page}"
        );
    }

    db.sql("select rowcast.pause_endpoint('erp'); update sales.customers set name = repeat('n', 9000) where id <= 120");
    db.until("waiting = 120 from rowcast.status");
    let (mut link, mut counts) = (Some("waiting?endpoint=erp&entity=sales.customers".to_owned()), Vec::new());
    while let Some(page) = link.map(|link| get(&address, &link)) {
        counts.push(page.matches("<details>").count());
        link = links(&page).into_iter().find(|link| link.starts_with("waiting?after="));
    }
    assert_eq!(counts, [50, 50, 20]);
    let discard = open_form(&address, "discard_backlog&endpoint=erp&entity=sales.customers");
    db.sql("update sales.customers set name = 'later' where id = 1");
    db.until("waiting = 121 from rowcast.status");
    assert_contains(&submit(&address, &discard, ""), &["120"]);
    assert_eq!(db.sql("select payload #>> '{data,name}' from rowcast.backlog"), "later");
}

#[test]
fn only_the_token_s_holder_gets_in_and_only_as_the_role_that_started_it() {
    let (db, _queue) = shop();
    db.sql("select rowcast.grant_privilege('team', 'monitor')");
    let ((_console, address), (_other, others)) = (db.console(), db.as_role("team").console());
    let (page, pause) = (format!("{address}form"), Some("do=pause_endpoint&endpoint=erp&nonce=1"));
    let (host, other_token) = (address.split('/').nth(2).unwrap(), others.split('/').nth(3).unwrap());
    assert!(host.starts_with("127.0.0.1:"));
    for refused in [
        request(&format!("http://{host}/"), &[], None),
        request(&format!("http://{host}/{other_token}/1/form"), &[], pause),
        request(&page, &["Host: rebound.example"], None),
        request(&page, &["Origin: http://127.0.0.1:1"], pause),
        request(&page, &["Origin: null"], pause),
        request(&page, &["Sec-Fetch-Site: same-site"], pause),
        request(&format!("{others}errors"), &[], None),
        request(&format!("{others}form"), &[], pause),
    ] {
        assert_contains(&refused, &["403 Forbidden", "default-src 'none'"]);
    }
    request(&format!("{page}?{}", pause.unwrap()), &[], None);
    assert_eq!(db.sql("select state from rowcast.endpoints"), "ready");
    assert_contains(&submit(&address, pause.unwrap(), "back=//elsewhere.example"), &["location: ./?"]);
    assert_contains(&request(&format!("{others}overview"), &["Host: localhost:9"], None), &["200 OK", "as team"]);
}

#[test]
fn each_of_several_databases_can_be_chosen_while_another_is_down() {
    let (db, _queue) = shop();
    let both = Database { url: format!("{}\n{}", db.server.url("missing"), db.url), ..db.clone() };
    let (_console, address) = both.console();
    assert_contains(&get(&address, "overview"), &["does not exist", r#"href="../2/">shop"#]);
    assert_contains(&get(&address.replace("/1/", "/2/"), "endpoints"), &["200 OK", "erp"]);
    assert_contains(&get(&address.replace("/1/", "/3/"), "endpoints"), &["404"]);
}

#[test]
fn a_form_changes_nothing_that_it_did_not_show() {
    let (db, _queue) = shop();
    let (_console, address) = db.console();
    let send = |link: &str, typed: &str| submit(&address, &open_form(&address, link), typed);
    db.sql(
        r#"select rowcast.set_entity('sales.customers', excluded_columns => '{email}'),
                  rowcast.add_endpoint('crm', 'amqp://app:hunter2@127.0.0.1:1'),
                  rowcast.add_listener('inbox', 'amqp://127.0.0.1:1', '{"queue": "first"}'),
                  rowcast.activate('sales.p*', 'erp', excluding => '{sales.pp}');
           alter table sales.customers drop email"#,
    );
    let columns = "name=sales.customers&column.id=sent&column.name=sent&later=sent&old_row=full&skip_unchanged=on";
    assert_contains(&send("set_entity&entity=sales.customers", columns), &["303"]);
    assert_eq!(db.sql("select excluded_columns from rowcast.entities where skip_unchanged"), "{email}");

    let stale = open_form(&address, "alter_endpoint&endpoint=crm");
    db.sql(r#"select rowcast.alter_endpoint('crm', options => '{"exchange": "theirs"}')"#);
    let answer = submit(&address, &stale, "url=amqp://app@127.0.0.1:1&queue=mine");
    assert_contains(&answer, &["nothing was done", r#"value="theirs""#]);
    assert_contains(&send("alter_endpoint&endpoint=crm", "url=amqp://app@127.0.0.1:2"), &["Mind", "password"]);

    assert_contains(&send("add_listener", "name=inbox&url=amqp://127.0.0.1:1&queue=second"), &["already"]);
    assert_contains(&send("edit_pattern&entity=sales.p*&endpoint=erp", "events.created=on&legal_entity=All"), &["303"]);
    assert_eq!(db.sql("select excluding, legal_entity from rowcast.patterns"), "{}|");
}
