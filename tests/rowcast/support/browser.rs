//! Headless Chromium, through WebDriver.

use std::process::Command;

use base64::Engine;
use serde_json::{Value, json};

use super::process::{Folder, Process, free_port};
use super::queue::RUNTIME;
use super::{eventually, in_repository};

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

    /// Clicks the first link or button with this text, and waits for the next page.
    #[track_caller]
    pub fn press(&self, text: &str) {
        self.until_next_page(|| {
            self.on(&format!("(//a | //button)[normalize-space() = '{text}']"), "click", json!({}))
        });
    }

    fn until_next_page(&self, leave: impl FnOnce()) {
        self.evaluate("window.isOld = true");
        leave();
        let is_new = json!({"script": "return !window.isOld && document.readyState == 'complete'", "args": []});
        eventually("the next page has loaded", || self.attempt("execute/sync", is_new.clone()) == Ok(json!(true)));
    }

    fn type_keys(&self, text: &str) {
        let strokes = text.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.ask(
            "actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes.collect::<Vec<_>>()}]}),
        );
    }

    /// To the element with this name or text. With `*` at its end, that need only start so.
    #[track_caller]
    fn tab_to(&self, label: &str) {
        const TAB: &str = "\u{e004}";
        let is_reached = |_| {
            self.type_keys(TAB);
            let found = self.evaluate("document.activeElement.matches('a, button') ? document.activeElement.textContent : document.activeElement.name");
            found
                .as_str()
                .is_some_and(|found| label.strip_suffix('*').map_or(found == label, |start| found.starts_with(start)))
        };
        assert!((0..80).any(is_reached), "Tab never reaches {label} in {}", self.text());
    }

    #[track_caller]
    pub fn tab_to_and_type(&self, name: &str, text: &str) {
        self.tab_to(name);
        self.type_keys(text);
    }

    #[track_caller]
    pub fn tab_to_and_enter(&self, text: &str) {
        const ENTER: &str = "\u{e007}";
        self.tab_to(text);
        self.until_next_page(|| self.type_keys(ENTER));
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.ask("goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// `scheme` is light or dark.
    pub fn resize(&self, width: u32, scheme: &str) {
        let size = json!({"width": width, "height": 860, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size);
        self.devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        );
    }

    /// What axe-core calls serious or critical.
    pub fn serious_violations(&self) -> Vec<Value> {
        if self.evaluate("typeof axe") == "undefined" {
            let axe = std::fs::read_to_string(in_repository("tests/browser/node_modules/axe-core/axe.min.js")).unwrap();
            self.devtools("Runtime.evaluate", json!({"expression": axe}));
        }
        let found = self.evaluate(
            "axe.run({resultTypes: ['violations']}).then(({violations}) => violations
                 .filter(it => ['serious', 'critical'].includes(it.impact)).map(it => `${it.id} ${it.nodes[0].html}`))",
        );
        found.as_array().unwrap().clone()
    }

    /// A PNG of the whole page.
    pub fn screenshot(&self) -> Vec<u8> {
        let shot = self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true}));
        base64::prelude::BASE64_STANDARD.decode(shot["data"].as_str().unwrap()).unwrap()
    }
}
