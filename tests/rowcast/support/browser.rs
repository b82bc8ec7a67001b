//! Headless Chromium, through WebDriver.

use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};

use super::eventually;
use super::process::{Folder, Process, free_port};
use super::queue::RUNTIME;

pub struct Browser {
    session: String,
    client: reqwest::Client,
    _driver: (Process, Folder),
}

impl Browser {
    pub fn start() -> Self {
        let _ = (*rowcast::postgres::crypto_provider()).clone().install_default();
        let (folder, port) = (Folder::create(), free_port());
        let mut chromedriver = Command::new("chromedriver");
        chromedriver.arg(format!("--port={port}")).env("HOME", &folder.path).env("TMPDIR", &folder.path);
        let driver = Process::spawn(&mut chromedriver, &folder.path.join("chromedriver.log"));
        driver.wait_for_log("started successfully");
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --disable-dev-shm-usage --hide-scrollbars --window-size=1280,940";
        let flags: Vec<_> =
            flags.split(' ').chain(nix::unistd::geteuid().is_root().then_some("--no-sandbox")).collect();
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let mut browser = Self { session: format!("http://127.0.0.1:{port}"), client, _driver: (driver, folder) };
        let started =
            browser.ask("session", json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}}));
        browser.session += &format!("/session/{}", started["sessionId"].as_str().unwrap());
        browser
    }

    fn attempt(&self, command: &str, arguments: Value) -> Result<Value, Value> {
        let request = self.client.post(format!("{}/{command}", self.session)).body(arguments.to_string());
        let answer = RUNTIME.block_on(async { request.send().await?.text().await }).unwrap();
        let value = serde_json::from_str::<Value>(&answer).unwrap()["value"].take();
        if value.get("error").is_some() { Err(value) } else { Ok(value) }
    }

    #[track_caller]
    fn ask(&self, command: &str, arguments: Value) -> Value {
        self.attempt(command, arguments.clone())
            .unwrap_or_else(|error| panic!("{command} {arguments}: {}", error["message"]))
    }

    pub fn open(&self, url: &str) {
        self.ask("url", json!({"url": url}));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.ask("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub fn text(&self) -> String {
        self.evaluate("document.body.innerText").as_str().unwrap().into()
    }

    #[track_caller]
    fn on(&self, xpath: &str, command: &str, arguments: Value) {
        let element = self.ask("element", json!({"using": "xpath", "value": xpath}));
        let id = element.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.ask(&format!("element/{id}/{command}"), arguments);
    }

    #[track_caller]
    pub fn fill(&self, name: &str, text: &str) {
        self.on(&format!("//*[@name='{name}' and not(@type='hidden')]"), "value", json!({"text": text}));
    }

    /// Clicks the first link or button with this text, after opening its question if it has one, and waits for the next page.
    #[track_caller]
    pub fn press(&self, text: &str) {
        let target = format!("(//a | //button)[normalize-space() = '{text}']");
        self.evaluate(&format!(
            "(window.isOld = true, document.evaluate(\"{target}\", document).iterateNext()?.closest('details')?.querySelector('summary').click())"
        ));
        self.on(&target, "click", json!({}));
        let is_new = json!({"script": "return !window.isOld && document.readyState == 'complete'", "args": []});
        eventually("the next page has loaded", || self.attempt("execute/sync", is_new.clone()) == Ok(json!(true)));
    }

    /// A PNG, in the light or the dark scheme.
    pub fn screenshot(&self, scheme: &str) -> Vec<u8> {
        let devtools = |cmd, params| self.ask("goog/cdp/execute", json!({"cmd": cmd, "params": params}));
        devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
        base64::prelude::BASE64_STANDARD
            .decode(devtools("Page.captureScreenshot", json!({}))["data"].as_str().unwrap())
            .unwrap()
    }
}
