//! `/metrics`, `/healthz` and `/livez`. They have a session of their own in each database, so a scrape never delays
//! the leader's.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::{Error, Result};
use crate::metrics::{self, Gauges, Metrics, Scraped};
use crate::postgres::{self, Settings, within};
use crate::store::Store;

/// Below Prometheus's default scrape timeout.
const ANSWER_LIMIT: Duration = Duration::from_secs(8);

struct Monitor {
    settings: Settings,
    metrics: Arc<Metrics>,
    store: Mutex<Option<Store>>,
    /// As the database last gave it; until then, that database's name.
    source: Mutex<String>,
}

type Monitors = State<Arc<[Monitor]>>;

pub async fn start(address: &str, databases: impl Iterator<Item = (Settings, Arc<Metrics>)>) -> Result<()> {
    let listener = TcpListener::bind(address).await.map_err(|error| {
        // The last process may still be exiting, or the network still coming up.
        let passes = matches!(error.kind(), ErrorKind::AddrInUse | ErrorKind::AddrNotAvailable);
        let message = format!(
            "cannot listen on {address}: {error}\n  Give --listen a free address and port, such as 127.0.0.1:9464."
        );
        if passes { Error::Busy(message) } else { Error::Configuration(message) }
    })?;
    let monitor = |(settings, metrics): (Settings, _)| Monitor {
        source: settings.database.clone().into(),
        settings,
        metrics,
        store: Mutex::default(),
    };
    // All run on the daemon's thread, so an answer shows that it is not stuck.
    let routes =
        Router::new().route("/metrics", get(scrape)).route("/healthz", get(health)).route("/livez", get("ok\n"));
    tokio::spawn(axum::serve(listener, routes.with_state(databases.map(monitor).collect())).into_future());
    Ok(())
}

impl Monitor {
    async fn ask<T: DeserializeOwned>(&self, call: &str) -> postgres::Result<T> {
        within(ANSWER_LIMIT, async {
            let mut kept = self.store.lock().await;
            // Taken out, so that a session that fails or hangs is not used again.
            let store = match kept.take().filter(|store| !store.session.is_closed()) {
                Some(store) => store,
                None => Store::connect(&self.settings).await?,
            };
            let answer = store.ask(call, serde_json::json!({})).await?;
            *kept = Some(store);
            Ok(answer)
        })
        .await
    }

    async fn scrape(&self) -> Scraped<'_> {
        let gauges: Option<Gauges> = self.ask("gauges").await.ok();
        let mut source = self.source.lock().await;
        gauges.iter().for_each(|gauges| source.clone_from(&gauges.source));
        Scraped { source: source.clone(), metrics: &self.metrics, gauges }
    }

    async fn problem_codes(&self) -> Vec<String> {
        self.ask("problem_codes").await.unwrap_or_else(|_| vec!["database_unreachable".into()])
    }
}

async fn scrape(State(monitors): Monitors) -> impl IntoResponse {
    let text = metrics::encode(join_all(monitors.iter().map(Monitor::scrape)).await);
    let content_type = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    text.map(|text| (content_type, text)).or(Err(StatusCode::INTERNAL_SERVER_ERROR))
}

/// Gives only the codes, because anyone who can reach the port can ask.
async fn health(State(monitors): Monitors) -> (StatusCode, String) {
    let mut lines = String::new();
    for (monitor, codes) in monitors.iter().zip(join_all(monitors.iter().map(Monitor::problem_codes)).await) {
        let whose = if monitors.len() > 1 { format!("{}: ", monitor.settings.database) } else { String::new() };
        lines.extend(codes.iter().map(|code| format!("{whose}{code}\n")));
    }
    if lines.is_empty() { (StatusCode::OK, "ok\n".into()) } else { (StatusCode::SERVICE_UNAVAILABLE, lines) }
}
