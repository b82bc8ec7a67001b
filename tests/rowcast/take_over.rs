//! `import debezium` and `take-over`.

use std::collections::BTreeMap;

use serde_json::json;

use crate::support::process::Folder;
use crate::support::*;

/// What `import` prints, on either stream.
fn import(db: &Database, file: &str) -> (String, String) {
    let folder = Folder::create();
    let output = db.command(&["import", "debezium", &folder.write("connector", file)]).output().unwrap();
    assert!(output.status.success(), "{}", database::text(&output));
    (String::from_utf8_lossy(&output.stdout).into(), database::text(&output))
}

fn apply(db: &Database, config: &str, more: &[&str]) {
    let folder = Folder::create();
    let mut command = db.command(&["apply", &folder.write("rowcast.toml", config)]);
    process::run(command.args(more).env("KAFKA_BOOTSTRAP_SERVERS", "127.0.0.1:1").env("MQ_HOST", "127.0.0.1"));
}

#[test]
fn under_pgbench_a_mirror_stays_equal_through_a_take_over_from_a_running_debezium() {
    let (db, queue, _turn) = (Database::on(Postgres::start("")), Broker::shared().queue(), heavy());
    db.activate_pgbench(&[]);
    db.sql("create publication peer for all tables");
    db.sql("select pg_create_logical_replication_slot('peer', 'pgoutput')");
    let tables = r"table.include.list=public\.pgbench_.*";
    let peer = peer::debezium(&db, "peer", &queue.url, &queue.name, &[tables, "offset.flush.interval.ms=1000"]);
    let writers = db.pgbench(&["-c", "2", "-R", "150", "-T", "3600"]);
    eventually("Debezium sends", || queue.depth() > 200);

    let (config, _) = import(
        &db,
        &format!(
            "debezium.sink.type=rabbitmq
             debezium.sink.rabbitmq.connection.host=127.0.0.1
             debezium.sink.rabbitmq.connection.port={}
             debezium.sink.rabbitmq.exchange={}
             debezium.format.schemas.enable=false
             debezium.source.connector.class=io.debezium.connector.postgresql.PostgresConnector
             debezium.source.topic.prefix=peer
             debezium.source.slot.name=peer
             debezium.source.publication.name=peer
             debezium.source.tombstones.on.delete=false
             debezium.source.{}",
            Broker::shared().port,
            queue.name,
            tables.replace('\\', r"\\")
        ),
    );
    assert_contains(&config, &["rowcast init --allow-all-tables", "rowcast take-over peer debezium"]);
    db.rowcast(&["init", "--allow-all-tables"]);
    apply(&db, &config, &[]);
    let _daemon = db.leader();
    let mut take_over = Daemon::spawn(&mut db.command(&["take-over", "peer", "debezium"]));
    take_over.wait_for_log("safe to stop");
    drop(peer);
    db.until("not active from pg_replication_slots where slot_name = 'peer'");
    let position = "select confirmed_flush_lsn from pg_replication_slots where slot_name = 'peer'";
    let left_at = db.sql(position);
    assert!(take_over.wait().success(), "{}", take_over.log());
    let depth = queue.depth();
    eventually("rowcast sends", || queue.depth() > depth + 200);
    drop(writers);
    db.until("not exists (select from pg_stat_activity where application_name = 'pgbench')");

    let (mut rows, mut history, mut senders) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for record in db.events(&queue) {
        let (source, row) = (&record["source"], &record["after"]);
        match source["table"].as_str().unwrap().strip_prefix("pgbench_").unwrap().split_at(1) {
            ("h", _) => history.insert(source["lsn"].as_i64(), row["delta"].as_i64()),
            (table, _) => rows.insert(
                (table.to_owned(), row[format!("{table}id")].as_i64()),
                row[format!("{table}balance")].as_i64(),
            ),
        };
        senders.push(source["version"].as_str().unwrap().ends_with("rowcast"));
    }
    assert!(senders.is_sorted() && !senders[0], "each sent in its turn");
    for (letter, table) in [("a", "accounts"), ("b", "branches"), ("t", "tellers")] {
        let mirrored = rows.iter().filter(|((of, _), balance)| of == letter && **balance != Some(0));
        let mirrored: Vec<_> =
            mirrored.map(|((_, id), balance)| format!("{}|{}", id.unwrap(), balance.unwrap())).collect();
        let query =
            format!("select {letter}id, {letter}balance from pgbench_{table} where {letter}balance <> 0 order by 1");
        assert_eq!(mirrored.join("\n"), db.sql(&query));
    }
    let inserted = format!("{}|{}", history.len(), history.values().flatten().sum::<i64>());
    assert_eq!(inserted, db.sql("select count(*), sum(delta) from pgbench_history"));
    assert_eq!(db.sql(position), left_at);
    apply(&db, &config, &["--check"]);
    db.rowcast(&["take-over", "peer", "debezium", "--drop-slot"]);
    assert_eq!(db.sql("select count(*) from pg_replication_slots"), "1");
}

/// A slot `old` whose reader has stopped, with changes from before rowcast's time, and an endpoint that awaits it.
fn abandoned(changes: &str) -> (Database, Queue) {
    let (db, queue) = (Database::on(Postgres::start("")), Broker::shared().queue());
    db.sql(
        "create table t (id int primary key, v text) partition by hash (id); create table other (id int primary key);
         create table t0 partition of t for values with (modulus 1, remainder 0); create publication old for table t",
    );
    db.sql("select pg_create_logical_replication_slot('old', 'pgoutput')");
    db.sql(changes);
    db.rowcast(&["init"]);
    db.rowcast(&["endpoint", "add", "mq", &queue.url, "--exchange", &queue.name, "-o", "take_over=old"]);
    db.sql("select rowcast.activate('t', 'mq', '{created,updated,deleted}')");
    (db, queue)
}

#[test]
fn what_a_stopped_reader_left_comes_first_and_keeps_its_numbers_through_a_crash() {
    let (db, queue) = abandoned("insert into t select generate_series(1, 30000); alter table t add note text");
    let bystander = db.add_endpoint("bystander");
    db.sql("select rowcast.activate('t', 'bystander'); insert into t values (30001)");
    assert_contains(&db.rowcast_fails(&["take-over", "old", "mq"]), &["the daemon is not running"]);
    let daemon = db.leader();
    assert_contains(&db.rowcast(&["status"]), &["no table's changes until it takes over"]);
    assert_eq!((db.events(&bystander).len(), queue.depth()), (1, 0));

    let mut take_over = Daemon::spawn(&mut db.command(&["take-over", "old", "mq"]));
    eventually("some have arrived", || queue.depth() > 0);
    drop(daemon);
    db.sql("insert into t values (30002)");
    let _daemon = db.daemon();
    assert!(take_over.wait().success(), "{}", take_over.log());
    db.settle();
    let mut arrived = queue.numbered_ids();
    arrived.sort_unstable();
    arrived.dedup();
    assert!(arrived.iter().map(|(_, id)| *id).eq(1..=30002));
    assert_eq!(bystander.ids(), [30002]);
}

#[test]
fn a_slot_that_cannot_be_read_is_a_gap_of_its_tables_until_it_can() {
    let (db, queue) = abandoned("insert into t values (1)");
    let bystander = db.add_endpoint("bystander");
    db.sql("create publication later for table t; select rowcast.activate('other', 'bystander')");
    let _daemon = db.leader();
    assert_contains(&db.rowcast_fails(&["take-over", "old", "mq"]), &["one of: later, old"]);
    assert_contains(&db.rowcast_fails(&["take-over", "typo", "mq", "--publication", "old"]), &["no slot typo"]);
    assert_contains(&db.rowcast_fails(&["take-over", "old", "mq", "--publication", "later"]), &["could not be read"]);
    assert_eq!(db.sql("select code, entity from rowcast.gaps"), "take_over_failed|public.t");
    db.sql("insert into other values (1)");
    assert_eq!(db.events(&bystander).len(), 1);
    db.rowcast(&["take-over", "old", "mq", "--publication", "old"]);
    assert_eq!(mirror::outline(&db.events(&queue)), "created 1");
    db.rowcast(&["status"]);
}

#[test]
fn only_the_installer_takes_over_and_without_the_option_an_endpoint_starts_from_now() {
    let (db, queue) = abandoned("insert into t values (1)");
    db.sql("create role team login; select rowcast.grant_privilege('team', 'manage_endpoints')");
    assert_contains(&db.as_role("team").rowcast_fails(&["take-over", "old", "mq"]), &["only for the installer"]);
    let _daemon = db.daemon();
    db.rowcast(&["endpoint", "alter", "mq", "-o", "take_over=null"]);
    db.sql("insert into t values (2)");
    assert_eq!(mirror::outline(&db.events(&queue)), "created 2");
    assert_contains(&db.rowcast_fails(&["endpoint", "alter", "mq", "-o", "take_over=old"]), &["is sending already"]);
}

#[test]
fn a_take_over_leaks_no_dropped_column_loses_no_business_event_and_harms_no_other_endpoint() {
    let (db, queue) = abandoned("insert into t values (1, 'private'); alter table t drop v");
    let live = db.add_endpoint("live");
    db.sql(
        r#"select rowcast.add_endpoint('second', 'noop:', '{"take_over": "old"}'), rowcast.define_event('A.B.C', '{}');
           select rowcast.activate('t', 'second'), rowcast.activate('t', 'live'), rowcast.activate('A.B', 'mq')"#,
    );
    db.sql("select rowcast.raise('A.B.C')");
    let _daemon = db.leader();
    assert_contains(&db.rowcast_fails(&["erase", "t", "1"]), &["Take over first"]);
    assert_contains(&db.rowcast_fails(&["take-over", "old", "live"]), &["would get events twice"]);
    assert_contains(&db.rowcast_fails(&["take-over", "old", "mq", "--drop-slot"]), &["since second waits for it"]);
    let events = db.events(&queue);
    assert_eq!(events.iter().map(|it| &it["data"]).collect::<Vec<_>>(), [&json!({}), &json!({"id": 1})]);
    db.rowcast(&["take-over", "old", "second", "--drop-slot"]);
    assert_eq!(live.depth(), 0);
}

#[test]
fn an_import_sends_nothing_that_debezium_keeps_back() {
    let db = shop();
    db.sql("create table sales.audit_log (id int primary key); create table sales.users (email text primary key)");
    let file = "debezium.sink.type=http
        debezium.sink.http.url=https://localhost:1/x?mail=a@b&sig=hunter2
        debezium.source.connector.class=io.debezium.connector.postgresql.PostgresConnector
        debezium.source.schema.include.list=sales
        debezium.source.table.exclude.list=.*.log
        %prod.debezium.source.column.exclude.list=sales.orders.card,sales.orders.crad
        debezium.source.column.mask.hash.SHA-256.with.salt.hunter2=sales.users.email
        %dev.debezium.source.column.mask.hash.SHA-256.with.salt.hunter2=sales.orders.note";
    let (config, all) = import(&db, file);
    assert!(!all.contains("hunter2") && !config.contains("audit_log") && !config.contains("sales.*"), "{all}");
    let parts = ["https://localhost:1/x?mail={secret", r#"["card"]"#, r#"email = "hash""#, "list: sales.orders.crad"];
    assert_contains(&config, &parts);
}

fn shop() -> Database {
    let db = Database::installed();
    db.sql(
        r#"create schema sales; create table sales.orders (id int primary key, card text, email text, note text);
           create table sales.tmp_load (id int primary key); create table sales."Order Lines" (id int primary key);
           create table log_1 (at date); create table log_x (at date); alter table log_1 replica identity full"#,
    );
    db
}

#[test]
fn a_connector_s_json_becomes_a_configuration_that_names_every_property_and_no_password() {
    let db = shop();
    let config = json!({
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector", "tasks.max": 1,
        "database.password": "hunter2", "database.sslpassword": "${file:/etc/secrets:key}", "topic.prefix": "shop",
        "table.include.list": r"sales\.(orders|Order Lines), PUBLIC.log_\d{1,2}",
        "column.exclude.list": r".*\.card", "column.mask.hash.SHA-256.with.salt.hunter2": "sales.orders.email",
        "column.mask.with.12.chars": "sales.orders.note", "decimal.handling.mode": "STRING", "skipped.operations": "none",
        "value.converter.schemas.enable": "false", "message.key.columns": "sales.orders:email",
        "transforms": "flat, route", "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState",
        "transforms.flat.delete.handling.mode": "rewrite", "transforms.flat.add.fields": "op, colour,table",
        "transforms.route.type": "org.apache.kafka.connect.transforms.RegexRouter", "transforms.route.regex": "hunter2",
    });
    let file = format!("\u{feff}{:#}", json!({"name": "shop", "config": config})).replace('\n', "\r\n");
    let (config, all) = import(&db, &file);
    assert!(!all.contains("hunter2"), "{all}");
    let unmatched =
        "# No counterpart:\n#   message.key.columns\n#   transforms.route.regex\n#   transforms.route.type\n";
    assert_contains(
        &config,
        &[unmatched, "#   database.password", "#   tasks.max", "Hashes will differ", "no such field: colour"],
    );
    apply(&db, &config, &[]);
    let entities =
        r#"select name, old_row, excluded_columns, masked_columns from rowcast.entities order by name collate "C""#;
    assert_eq!(
        db.sql(entities),
        "public.log_1|full|{}|{}\nsales.Order Lines|key|{}|{}\nsales.orders|key|{card}|{\"note\": \"redact\", \"email\": \"hash\"}"
    );
    assert_eq!(db.sql("select count(*) from rowcast.activations"), "12");
    let expected = json!({
        "topic.prefix": "shop", "decimal.handling.mode": "string", "schemas.enable": false, "key.schemas.enable": true,
        "unwrap": true, "unwrap.delete.tombstone.handling.mode": "rewrite", "unwrap.add.fields": "op,table",
    });
    assert_eq!(json_lines(&db.sql("select options -> 'debezium' from rowcast.endpoints")), [expected]);
}

#[test]
fn a_server_s_properties_keep_their_variables_and_cover_later_tables() {
    let db = shop();
    db.sql("create publication dbz_publication for all tables");
    let file = "# Debezium Server\r\n\r\ndebezium.sink.type = rabbitmq\r\n\
        debezium.sink.rabbitmq.connection.uri=amqp://app:hunter2@${MQ_HOST}:${MQ_PORT:1}/shop\r\n\
        debezium.sink.rabbitmq.routingKey.source=topic\r\n\
        debezium.source.connector.class=io.debezium.connector.postgresql.PostgresConnector\r\n\
        debezium.source.database.password=${NOT_SET}\r\n\
        debezium.source.table.exclude.list=sales\\\\.tmp_.*,\\\r\n    public.*\r\n";
    let (config, all) = import(&db, file);
    assert!(!all.contains("hunter2"), "{all}");
    let parts = [r#""amqp://app@${MQ_HOST}:1/shop""#, r#"secret = "mq""#, r#"routing_key = "{topic}""#, "narrows it"];
    assert_contains(&config, &parts);
    apply(&db, &config, &[]);
    db.sql("create table sales.returns (id int primary key); create table sales.tmp_more (id int primary key)");
    let active = r#"select distinct entity collate "C" from rowcast.activations where active order by 1"#;
    assert_eq!(db.sql(active), "sales.Order Lines\nsales.orders\nsales.returns");

    let folder = Folder::create();
    for (file, cause) in [
        (format!("{file}debezium.source.column.exclude.list=(a"), "column.exclude.list"),
        (format!("{file}debezium.source.schema.include.list=${{SCHEMAS}}"), "needs the variable SCHEMAS"),
        (format!("{file}debezium.source.schema.include.list=nothing"), "captures no table"),
        (format!("{file}hunter2"), "line 10 is not NAME=VALUE"),
        (file.replace("postgresql.Postgres", "mysql.MySql"), "PostgresConnector"),
        (r#"{"database.password": "hunter2",}"#.into(), "not JSON"),
    ] {
        let output = db.rowcast_fails(&["import", "debezium", &folder.write("wrong", file)]);
        assert!(output.contains(cause) && !output.contains("hunter2"), "{output}");
    }
}
