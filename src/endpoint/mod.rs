//! Destinations. Each kind is behind these two traits; lanes, limits, retries, formats and bundles are not its concern.
//!
//! A program adds a kind of its own with [`register`]; see `examples/file_endpoint.rs`.

mod address;
pub(crate) mod amqp;
mod amqp1;
pub(crate) mod database;
mod health;
mod http;
#[cfg(feature = "kafka")]
mod kafka;
mod local;
mod message;
pub(crate) mod net;
mod packer;
mod refused_keys;
pub(crate) mod secrets;
mod stream;
pub(crate) mod supervisor;

use std::fmt::Display;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
pub use futures_util::future::BoxFuture;
use futures_util::future::{pending, ready};
use serde::de::DeserializeOwned;

pub use self::address::{Property, Template};
pub(crate) use self::health::Health;
pub use self::message::{Bundling, Message, Packed};
pub(crate) use self::packer::BUNDLE_BYTES;
pub use self::packer::Packer;
pub use self::secrets::Secrets;
pub use crate::model::Destination;
use crate::postgres::Settings;

/// A failure of the endpoint's own: its lanes wait, and it is tried again.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fault(pub String);

/// Another system's words, made fit for any database's encoding.
pub fn quoted(text: impl Display) -> String {
    let printable = |character: char| match character {
        ' '..='~' => character,
        _ if character.is_whitespace() => ' ',
        _ => '?',
    };
    text.to_string().trim().chars().map(printable).collect()
}

impl Fault {
    pub fn of(error: impl Display) -> Self {
        Self(quoted(error))
    }
}

/// What became of one message.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// It is durable at the endpoint.
    Accepted,
    /// It failed for a reason of its own, so it is retried beside its lane and then logged.
    Refused(String),
    /// Its queue is full. Its lane waits, and the others go on.
    Full(String),
    /// It was not sent, because an earlier event of its key has just been refused.
    Behind,
    Failed(Fault),
    /// It failed, and only other messages can show whose fault that is.
    Doubted(Fault),
}

/// What became of one `send`.
#[derive(Debug, Default)]
pub struct Receipt {
    /// How many, from the first, have an outcome of their own.
    pub settled: usize,
    /// Those among them that were not accepted, by rising index.
    pub unaccepted: Vec<(usize, Outcome)>,
    /// Why the rest are not settled.
    pub fault: Option<Fault>,
    /// The fault may be the next message's own.
    pub is_doubtful: bool,
    /// The rest have no outcome although nothing has failed, and must be sent again.
    pub is_cut: bool,
}

impl Receipt {
    pub fn of_all(count: usize, outcome: Result<(), Fault>) -> Self {
        Self { settled: if outcome.is_ok() { count } else { 0 }, fault: outcome.err(), ..Self::default() }
    }

    /// Adds the next outcome, and says whether further ones still count.
    pub fn push(&mut self, outcome: Outcome) -> bool {
        match outcome {
            Outcome::Accepted => {}
            Outcome::Refused(_) | Outcome::Full(_) | Outcome::Behind => self.unaccepted.push((self.settled, outcome)),
            Outcome::Failed(fault) => self.fault = Some(fault),
            Outcome::Doubted(fault) => (self.fault, self.is_doubtful) = (Some(fault), true),
        }
        self.settled += usize::from(self.fault.is_none());
        self.fault.is_none()
    }

    /// Takes out the outcome of each settled message.
    pub fn outcomes(&mut self) -> impl Iterator<Item = Outcome> + use<> {
        let mut unaccepted = std::mem::take(&mut self.unaccepted).into_iter().peekable();
        (0..self.settled).map(move |index| unaccepted.next_if(|it| it.0 == index).map_or(Outcome::Accepted, |it| it.1))
    }
}

impl FromIterator<Outcome> for Receipt {
    fn from_iter<I: IntoIterator<Item = Outcome>>(outcomes: I) -> Self {
        let mut receipt = Self::default();
        outcomes.into_iter().all(|outcome| receipt.push(outcome));
        receipt
    }
}

/// Completes when the messages of one `send` are durable, or cannot be. Awaited in the order of the sends.
pub type Confirms<'a> = BoxFuture<'a, Receipt>;

/// For a `send` that does all of its work when its turn comes, one batch at a time.
pub fn in_turn<'a>(work: impl Future<Output = Receipt> + Send + 'a) -> BoxFuture<'a, Confirms<'a>> {
    ready(work.boxed()).boxed()
}

pub enum News {
    /// The endpoint says that it accepts nothing for now, or that it does again.
    Blocked(Option<String>),
    Lost(Fault),
}

/// How an endpoint wants to be sent to.
#[derive(Clone, Debug)]
pub struct Profile {
    /// The most messages in one `send`, and in all that are unconfirmed. An event's Debezium records count as one.
    pub per_send: usize,
    pub in_flight: usize,
    /// How long it may go without confirming anything, unless it has said that it is blocked.
    pub patience: Duration,
    pub bundling: Bundling,
}

impl Default for Profile {
    fn default() -> Self {
        let bundling = Bundling::Sharing(Vec::new());
        Self { per_send: usize::MAX, in_flight: usize::MAX, patience: Duration::from_secs(30), bundling }
    }
}

pub type Connecting<'a> = BoxFuture<'a, Result<Box<dyn Connection>, Fault>>;

pub trait Endpoint: Send {
    /// Called again after each fault, and when a secret changes.
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a>;

    fn profile(&self) -> Profile {
        Profile::default()
    }
}

/// Dropping it cuts the connection.
pub trait Connection: Send + Sync {
    /// Completes when the messages are on their way, behind those of earlier calls.
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>>;

    /// The most bytes that a message may have, if the receiver has said. Bundles are kept within it.
    fn size_limit(&self) -> Option<usize> {
        None
    }

    /// Awaited for as long as the connection is in use. Cancelling it loses nothing.
    fn news(&self) -> BoxFuture<'_, News> {
        pending().boxed()
    }

    /// Says goodbye. Nothing depends on it.
    fn close(&self) -> BoxFuture<'_, ()> {
        ready(()).boxed()
    }
}

pub type Opened = Result<Box<dyn Endpoint>, Fault>;

/// A kind of endpoint that a program adds.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Kind {
    pub scheme: &'static str,
    /// The names of its options, besides those that every kind has.
    pub options: &'static [&'static str],
    #[serde(skip)]
    pub open: fn(&Destination) -> Opened,
}

static REGISTERED: Mutex<Vec<Kind>> = Mutex::new(Vec::new());

/// Call this before `cli::main`. The program's `init` then lets the database accept the scheme.
pub fn register(kind: Kind) {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).push(kind);
}

pub fn registered() -> Vec<Kind> {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

/// A destination's options, as the type that its kind wants.
pub fn options<T: DeserializeOwned>(destination: &Destination) -> Result<T, Fault> {
    T::deserialize(&destination.options).map_err(|error| Fault(format!("wrong options: {error}")))
}

pub fn open(destination: &Destination, database: &Settings) -> Opened {
    Ok(match destination.scheme() {
        "amqp" | "amqps" => Box::new(amqp::Amqp::new(destination)?),
        "rabbitmq-stream" | "rabbitmq-stream+tls" => Box::new(stream::Stream::new(destination)?),
        "https" | "http" => Box::new(http::webhook(destination)?),
        "eventgrid" => Box::new(http::event_grid(destination)?),
        "amqp1" | "amqp1s" | "sb" => Box::new(amqp1::Amqp1::new(destination)?),
        #[cfg(feature = "kafka")]
        "kafka" | "kafka+tls" => Box::new(kafka::Kafka::new(destination)?),
        #[cfg(not(feature = "kafka"))]
        "kafka" | "kafka+tls" => {
            return Err(Fault(
                "this rowcast was built without Kafka; use the .deb, or build with --features kafka".into(),
            ));
        }
        "history" => Box::new(database::InDatabase::history(destination, database)),
        "sql" => Box::new(database::InDatabase::subscriptions(destination, database)),
        "stdout" => Box::new(local::Local::Stdout),
        "noop" => Box::new(local::Local::Noop),
        scheme => {
            let unknown =
                || Fault(format!("this rowcast does not know the scheme {scheme}; run the program that added it"));
            (registered().iter().find(|kind| kind.scheme == scheme).ok_or_else(unknown)?.open)(destination)?
        }
    })
}
