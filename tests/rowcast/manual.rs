//! The examples of the manual and the README.

use std::process::Command;

use crate::support::manual::{SHOP, arguments, assert_shown, blocks, run_page};
use crate::support::process::{Folder, run};
use crate::support::*;

#[test]
fn every_example_of_the_event_framework_works() {
    for page in [
        "catalog",
        "entities",
        "versions",
        "business-events",
        "subscriptions",
        "roles",
        "delivery",
        "order",
        "backfill",
        "views",
        "patterns",
        "privacy",
        "trace",
    ] {
        run_page(page, &read_page(page), "");
    }
}

#[test]
fn every_example_of_the_reference_works() {
    for page in ["events", "formats", "settings"] {
        run_page(page, &read_page(page), "");
    }
    let (db, pages) = (Database::installed(), read_page("endpoints") + &read_page("listeners"));
    let is_adding = |line: &&str| line.starts_with("rowcast endpoint add") || line.starts_with("rowcast listener add");
    pages.lines().filter(is_adding).for_each(|line| drop(db.rowcast(&arguments(line))));
    assert_eq!(db.sql("select count(distinct kind) > 5 from rowcast.endpoints"), "t");
}

fn read_page(page: &str) -> String {
    std::fs::read_to_string(in_repository(&format!("docs/{page}.md"))).unwrap()
}

#[test]
fn the_tutorial_shows_what_happens() {
    let (db, page) = (Database::on(Postgres::start("")), read_page("tutorial"));
    let (mut daemon, mut seen) = (None::<Daemon>, 0);
    for (language, code) in blocks(&page) {
        match language {
            "sql" => drop(db.sql(code)),
            "json" => {
                let printed = || json_lines(&daemon.as_ref().unwrap().log()).split_off(seen);
                assert_shown(code, || printed().len(), printed);
                seen += printed().len();
            }
            _ => {
                for line in code.lines().filter(|line| line.starts_with("rowcast ")) {
                    match arguments(line)[..] {
                        ["run"] => daemon = Some(db.leader()),
                        ["uninstall"] => drop((daemon.take().unwrap().stop(), db.rowcast(&["uninstall"]))),
                        ref arguments => drop(db.rowcast(arguments)),
                    }
                }
            }
        }
    }
    assert_eq!((seen, &*db.sql("select count(*) from pg_replication_slots")), (6, "0"));
}

#[test]
fn each_task_works_as_its_page_says() {
    for page in ["mirror", "search-index"] {
        run_page(page, &read_page(page), "");
    }
    let activation = "```sql\nselect rowcast.activate('sales.orders', 'erp')\n```\n";
    run_page("on-call", &(activation.to_owned() + &read_page("on-call")), "");
    let server = WebServer::start(|_| 200.into());
    let address = format!("https://localhost:{} --ca-file {}", server.port, server.ca_file);
    let page = read_page("webhook").replace("https://crm.example/hook --secret signing", &address);
    run_page("webhook", &format!("{page}```sh\nrowcast wait\n```"), "");
    assert_eq!(server.bodies().iter().map(|it| &it["event"]).collect::<Vec<_>>(), ["sales.orders.created"]);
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
    let shell = Daemon::spawn(Command::new("/bin/sh").env_clear().env("PATH", folder).args(["-ec", &commands]));
    shell.wait_for_log("is done; rows sent: 1");
    db.sql("update sales.orders set status = 'paid'");
    let events = db.events(&Queue { url: broker.url(), name: "erp".into() });
    let names: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["sales.orders.read", "sales.orders.backfilled", "sales.orders.updated"]);
}

/// With an empty registry, cargo stops after choosing the package and before compiling it.
#[test]
fn the_manual_s_cargo_install_finds_rowcast_in_the_git_repository() {
    let (repository, home, registry) = (Folder::create(), Folder::create(), Folder::create());
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.env_clear().current_dir(&repository.path).args(["-c", "user.name=test", "-c", "user.email=test@localhost"]);
        run(git.args(arguments))
    };
    git(&["init"]);
    git(&["--work-tree", env!("CARGO_MANIFEST_DIR"), "add", "--all"]);
    git(&["commit", "--message", "The checkout as it is"]);
    home.write(
        "config.toml",
        format!("source.crates-io.replace-with = 'empty'\nsource.empty.directory = '{}'", registry.path.display()),
    );

    let manual = std::fs::read_to_string(in_repository("docs/operating.md")).unwrap();
    let command = manual.split('`').find(|code| code.starts_with("cargo install") && code.contains("--git")).unwrap();
    let command = command.replace("URL", &format!("file://{}", repository.path.display()));
    let mut cargo = Command::new(env!("CARGO"));
    cargo.env("CARGO_HOME", &home.path).env("CARGO_TERM_COLOR", "never").args(command.split(' ').skip(1));
    assert_contains(&database::text(&cargo.output().unwrap()), &["Installing rowcast v"]);
}
