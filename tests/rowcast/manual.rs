//! The examples of the manual and the README.

use std::process::Command;

use crate::support::manual::{SHOP, run_page};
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
        run_page(page, &std::fs::read_to_string(in_repository(&format!("docs/{page}.md"))).unwrap(), "");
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
