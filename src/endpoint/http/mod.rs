//! POSTs: webhooks with Standard Webhooks signatures, and Azure Event Grid.
//!
//! Requests run in parallel, each behind the earlier ones that share a key with it. Once one has failed for the
//! endpoint's reasons, none is started. While that is in doubt, only those of other keys are.

mod evidence;
mod order;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url, redirect};
use ring::hmac;
use serde::Deserialize;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::evidence::Evidence;
use self::order::Order;
use super::address::Template;
use super::net::Server;
use super::refused_keys::RefusedKeys;
use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, Outcome, Profile, Receipt, Secrets, quoted,
};
use crate::format::DataAs;
use crate::model::{Destination, Installation};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_PARALLEL: usize = 16;
/// How many requests may wait for each that runs: enough to find other keys, few enough to pause and stop promptly.
const QUEUED: usize = 4;
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
const ANSWER_BYTES: usize = 4096;

#[derive(Deserialize)]
struct Options {
    #[serde(default)]
    headers: BTreeMap<String, String>,
    parallel: Option<usize>,
    proxy: Option<String>,
    #[serde(default)]
    data_as: DataAs,
    topic: Option<String>,
}

pub struct Http {
    server: Server,
    options: Options,
    installation: Installation,
    timeout: Duration,
    is_event_grid: bool,
    /// From the last `Retry-After`. It outlasts the connection.
    not_before: Arc<Mutex<Instant>>,
    evidence: Arc<Evidence>,
}

pub fn webhook(destination: &Destination) -> Result<Http, Fault> {
    Ok(Http {
        server: Server::of(destination)?,
        options: super::options(destination)?,
        installation: destination.installation.clone(),
        timeout: destination.timeout_ms.filter(|&ms| ms > 0).map_or(DEFAULT_TIMEOUT, Duration::from_millis),
        is_event_grid: false,
        not_before: Arc::new(Mutex::new(Instant::now())),
        evidence: Arc::default(),
    })
}

pub fn event_grid(destination: &Destination) -> Result<Http, Fault> {
    Ok(Http { is_event_grid: true, ..webhook(destination)? })
}

impl Http {
    fn parallel(&self) -> usize {
        self.options.parallel.unwrap_or(DEFAULT_PARALLEL)
    }

    fn url(&self, secrets: &Secrets) -> Result<Url, Fault> {
        let Server { hosts, rest, tls, .. } = &self.server;
        let url = format!("{}://{}{}", if *tls { "https" } else { "http" }, hosts[0], secrets.fill(rest));
        let mut url = Url::parse(&url).map_err(|error| Fault(format!("wrong URL: {error}")))?;
        secrets.query().into_iter().for_each(|query| url.set_query(Some(query)));
        if self.is_event_grid && url.path() == "/" {
            url.set_path("/api/events");
        }
        if self.is_event_grid && url.query().is_none() {
            url.set_query(Some("api-version=2018-01-01"));
        }
        Ok(url)
    }

    /// The secret is Event Grid's key, or the password of the URL's user, or else what requests are signed with.
    fn credentials(&self, secrets: &Secrets) -> Result<(HeaderMap, Vec<hmac::Key>), Fault> {
        let mut headers: Vec<_> =
            self.options.headers.iter().map(|(name, value)| (&**name, secrets.fill(value))).collect();
        let mut keys = Vec::new();
        match (secrets.basic(), secrets.password().unwrap_or_default()) {
            (_, key) if self.is_event_grid => headers.push(("aeg-sas-key", key.into())),
            (Some(login), _) => headers.push(("authorization", format!("Basic {login}"))),
            (None, signing) => keys = signing.split_whitespace().map(signing_key).collect::<Result<_, _>>()?,
        }
        let header = |(name, value): (&str, String)| {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            header.ok_or_else(|| Fault(format!("the header {name} holds a character that HTTP does not allow")))
        };
        Ok((headers.into_iter().map(header).collect::<Result<_, _>>()?, keys))
    }
}

fn signing_key(secret: &str) -> Result<hmac::Key, Fault> {
    let key = STANDARD_NO_PAD.decode(secret.trim_start_matches("whsec_").trim_end_matches('='));
    let remedy = "the signing secret is not base64; make one with: echo whsec_$(openssl rand -base64 32)";
    key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, &key)).map_err(|_| Fault(remedy.into()))
}

impl Endpoint for Http {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            let not_before = *self.not_before.lock().unwrap_or_else(PoisonError::into_inner);
            tokio::time::sleep_until(not_before).await;
            let (headers, keys) = self.credentials(secrets)?;
            let tls = self.server.tls_config().await?;
            let mut client = Client::builder()
                .tls_backend_preconfigured(tls)
                .user_agent(concat!("rowcast/", env!("CARGO_PKG_VERSION")))
                .default_headers(headers)
                .redirect(redirect::Policy::none())
                .timeout(self.timeout)
                .no_proxy();
            match &self.options.proxy {
                Some(proxy) => client = client.proxy(reqwest::Proxy::all(secrets.fill(proxy)).map_err(unreachable)?),
                // So that a wrong host or certificate shows before there is an event.
                None => drop(self.server.any_host(|server, host| async move { server.dial(&host).await }).await?),
            }
            let target = Target {
                client: client.build().map_err(unreachable)?,
                url: self.url(secrets)?,
                keys,
                installation: self.installation.clone(),
                slots: Semaphore::new(self.parallel()),
                is_event_grid: self.is_event_grid,
                not_before: self.not_before.clone(),
                evidence: self.evidence.clone(),
                refused: Mutex::default(),
                fault: OnceLock::new(),
            };
            Ok(Box::new(HttpConnection { target: Arc::new(target), running: Mutex::default() }) as Box<dyn Connection>)
        }
        .boxed()
    }

    fn profile(&self) -> Profile {
        let usual = Profile::default();
        let (data_as, topic) = (self.options.data_as, self.options.topic.as_deref().map(Template::parse));
        Profile {
            per_send: 1,
            in_flight: self.parallel() * QUEUED,
            // The oldest request may wait for a slot before its own time starts.
            patience: usual.patience + self.timeout * (QUEUED as u32 + 2),
            bundling: if self.is_event_grid { Bundling::EventGrid { data_as, topic } } else { usual.bundling },
        }
    }
}

struct Target {
    client: Client,
    url: Url,
    keys: Vec<hmac::Key>,
    installation: Installation,
    slots: Semaphore,
    is_event_grid: bool,
    not_before: Arc<Mutex<Instant>>,
    evidence: Arc<Evidence>,
    refused: Mutex<RefusedKeys>,
    /// What ends the connection.
    fault: OnceLock<Outcome>,
}

impl Target {
    /// Later requests of its key wait until `turn` is dropped.
    async fn deliver(&self, message: &Message, turn: impl Send) -> Outcome {
        let mut turn = Some(turn);
        let refused = || self.refused.lock().unwrap_or_else(PoisonError::into_inner);
        let is_behind = self.fault.get().is_none() && refused().holds(message);
        let outcome = match if is_behind { Outcome::Behind } else { self.judge(message, &mut turn).await } {
            failure @ (Outcome::Failed(_) | Outcome::Doubted(_)) => self.fault.get_or_init(|| failure).clone(),
            outcome => outcome,
        };
        refused().note(message, &outcome);
        outcome
    }

    async fn judge(&self, message: &Message, turn: &mut Option<impl Send>) -> Outcome {
        let first = self.attempt(message).await;
        // All of its entity waits behind an event without a key, and so could never show that the endpoint works.
        if message.event.key().is_none() && matches!(first, Outcome::Doubted(_)) {
            turn.take_if(|_| self.evidence.has_failed_before(message));
        }
        let outcome = match first {
            // The endpoint may just have come back.
            Outcome::Doubted(_) if self.evidence.later_one_gets_through(message).await => self.attempt(message).await,
            Outcome::Doubted(fault) if self.evidence.blames_alone(message) => Outcome::Doubted(fault),
            outcome => return outcome,
        };
        match outcome {
            Outcome::Doubted(Fault(cause)) if self.fault.get().is_none() => Outcome::Refused(cause),
            outcome => outcome,
        }
    }

    async fn attempt(&self, message: &Message) -> Outcome {
        let (_posting, _slot) = (self.evidence.posting(), self.slots.acquire().await);
        if let Some(failure) = self.fault.get() {
            return failure.clone();
        }
        let outcome = self.post(message).await.unwrap_or_else(Outcome::Failed);
        match outcome {
            Outcome::Accepted => self.evidence.note_accepted(message),
            // Before its slot goes to another request.
            Outcome::Failed(_) => _ = self.fault.set(outcome.clone()),
            _ => {}
        }
        outcome
    }

    async fn post(&self, message: &Message) -> Result<Outcome, Fault> {
        let (id, now) = (self.installation.qualify(message.id()), jiff::Timestamp::now());
        let mut request = self.client.post(self.url.clone()).header(CONTENT_TYPE, message.content_type);
        if !self.keys.is_empty() {
            let signed = [format!("{id}.{}.", now.as_second()).as_bytes(), message.body()].concat();
            let signatures = self.keys.iter().map(|key| format!("v1,{}", STANDARD.encode(hmac::sign(key, &signed))));
            request = request.header("webhook-signature", signatures.collect::<Vec<_>>().join(" "));
        }
        request = request.header("webhook-id", id).header("webhook-timestamp", now.as_second());
        let mut response = match request.body(message.body().to_vec()).send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => return Err(unreachable(error)),
            Err(error) => return Ok(Outcome::Doubted(unreachable(error))),
        };

        let status = response.status();
        // Read even after a success, or the connection could not be used again.
        let mut answer = Vec::new();
        while answer.len() < ANSWER_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            answer.extend_from_slice(&chunk);
        }
        let cause = || {
            format!("HTTP {status}: {}", quoted(String::from_utf8_lossy(&answer))).trim_end_matches([':', ' ']).into()
        };
        match status.as_u16() {
            200..300 => Ok(Outcome::Accepted),
            300..400 => {
                Err(Fault(format!("HTTP {status}: redirects are not followed; give the endpoint its final URL")))
            }
            400 if self.is_event_grid
                && String::from_utf8_lossy(&answer).to_lowercase().contains("property 'topic'") =>
            {
                let cause: String = cause();
                Err(Fault(format!("a domain needs the option topic, and a single topic takes none: {cause}")))
            }
            403 | 404 if self.is_event_grid => Err(Fault(cause())),
            code @ 400..500 if !matches!(code, 401 | 407 | 408 | 429) => Ok(Outcome::Refused(cause())),
            408 | 500.. if retry_after(&response).is_none() => Ok(Outcome::Doubted(Fault(cause()))),
            _ => {
                let not_before = &mut *self.not_before.lock().unwrap_or_else(PoisonError::into_inner);
                *not_before = (*not_before).max(Instant::now() + retry_after(&response).unwrap_or_default());
                Err(Fault(cause()))
            }
        }
    }
}

/// In seconds, or as a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let text = response.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        let date = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok()?;
        date.duration_since(jiff::Timestamp::now()).try_into().ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until_date).map(|wait| wait.min(LONGEST_RETRY_AFTER))
}

/// Only the innermost error says what happened, and the outermost quotes the URL.
fn unreachable(error: reqwest::Error) -> Fault {
    if error.is_timeout() {
        return Fault("no answer within the endpoint's timeout".into());
    }
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    causes.last().map_or_else(|| Fault::of(&error), Fault::of)
}

struct HttpConnection {
    target: Arc<Target>,
    running: Mutex<(Order, JoinSet<()>)>,
}

impl Connection for HttpConnection {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        let (order, tasks) = &mut *self.running.lock().unwrap_or_else(PoisonError::into_inner);
        while tasks.try_join_next().is_some() {}
        let start = |message| {
            let (turn, target) = (order.enter(&message), self.target.clone());
            let (report, outcome) = tokio::sync::oneshot::channel();
            tasks.spawn(async move {
                let _ = report.send(target.deliver(&message, turn.wait().await).await);
            });
            outcome
        };
        let outcomes: Vec<_> = messages.into_iter().map(start).collect();
        let confirms = async {
            let outcomes = futures_util::future::join_all(outcomes).await.into_iter();
            outcomes
                .map(|outcome| outcome.unwrap_or_else(|error| Outcome::Failed(Fault::of(error))))
                .collect::<Receipt>()
        };
        ready(confirms.boxed()).boxed()
    }
}
