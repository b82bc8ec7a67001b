//! AMQP 1.0, and Azure Service Bus, which speaks it: durable messages, each settled by the receiver.

mod external;
mod greeting;
mod queue_check;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fe2o3_amqp::connection::ConnectionHandle;
use fe2o3_amqp::link::SendError;
use fe2o3_amqp::sasl_profile::SaslProfile;
use fe2o3_amqp::session::SessionHandle;
use fe2o3_amqp::types::definitions::{self, AmqpError, ErrorCondition, LinkError, SenderSettleMode};
use fe2o3_amqp::types::messaging::{self, ApplicationProperties, Data, Header, Source};
use fe2o3_amqp::types::primitives::{Binary, SimpleValue, Symbol};
use fe2o3_amqp::{Sender, Session};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Deserialize;
use tokio::sync::Mutex;

use self::greeting::Greeting;
use self::queue_check::QueueCheck;
use super::address::{Headers, Properties, Property, Template};
use super::net::{Cut, Host, Server};
use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Outcome, Profile, Receipt, Secrets,
    quoted,
};
use crate::model::{Destination, Installation, OnUnroutable};

const IDLE_LIMIT_MS: u32 = 60_000;
/// For a broker that names no limit: the most that Service Bus takes, and less than RabbitMQ 3 does.
const ASSUMED_SIZE_LIMIT: u64 = 100 << 20;
const MOST_SESSION_ID_CHARACTERS: usize = 128;
const SERVER_BUSY: &str = "com.microsoft:server-busy";
/// What Service Bus asks for when it throttles.
const THROTTLED_WAIT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Options {
    address: String,
    session_id: Option<String>,
    #[serde(default)]
    headers: Vec<String>,
}

pub struct Amqp1 {
    server: Server,
    envelope: Envelope,
}

#[derive(Clone)]
struct Envelope {
    name: String,
    address: String,
    session_id: Option<Template>,
    headers: Headers,
    installation: Installation,
    on_unroutable: OnUnroutable,
    /// It outlasts the connection.
    was_throttled: Arc<AtomicBool>,
}

impl Amqp1 {
    pub fn new(destination: &Destination) -> Result<Self, Fault> {
        let Options { address, session_id, headers } = super::options(destination)?;
        // A topic accepts a message without one, and its subscriptions that have sessions dead-letter it.
        let session_id = session_id.as_deref().or((destination.scheme() == "sb").then_some("{entity}"));
        let always = ["category", "event", "legal_entity"].map(String::from);
        let headers = always.into_iter().chain(headers).collect::<Vec<_>>().into();
        Ok(Self {
            server: Server::of(destination)?,
            envelope: Envelope {
                name: format!("rowcast-{}", destination.name),
                address,
                session_id: session_id.map(Template::parse),
                headers,
                installation: destination.installation.clone(),
                on_unroutable: destination.on_unroutable,
                was_throttled: Arc::default(),
            },
        })
    }
}

/// A named secret may hold a whole Service Bus connection string.
fn login(server: &Server, secrets: &Secrets) -> SaslProfile {
    let secret = secrets.password().unwrap_or_default();
    let part = |name| secret.split(';').find_map(|part| part.trim().strip_prefix(name));
    match part("SharedAccessKeyName=").or(server.user.as_deref()) {
        Some(user) => {
            SaslProfile::Plain { username: user.into(), password: part("SharedAccessKey=").unwrap_or(secret).into() }
        }
        None => SaslProfile::Anonymous,
    }
}

async fn attach(server: Server, host: Host, envelope: &Envelope, secrets: &Secrets) -> Result<Publisher, Fault> {
    let (mut transport, cut) = server.dial(&host).await?;
    // RabbitMQ's way to name a vhost.
    let hostname = server.path.as_ref().map_or(host.name.clone(), |vhost| format!("vhost:{vhost}"));
    let builder = fe2o3_amqp::Connection::builder().container_id(&envelope.name).hostname(&*hostname);
    let mut builder = builder.idle_time_out(IDLE_LIMIT_MS);
    if server.is_known_by_certificate(secrets) {
        external::log_in(&mut transport).await?;
    } else {
        builder = builder.sasl_profile(login(&server, secrets));
    }
    let greeting = Greeting::default();
    let mut connection = builder.open_with_stream(greeting.record(transport)).await.map_err(Fault::of)?;
    let mut session = Session::begin(&mut connection).await.map_err(Fault::of)?;
    let sender = Sender::builder().name(&envelope.name).source(Source::default()).target(&*envelope.address);
    let sender = sender.sender_settle_mode(SenderSettleMode::Unsettled).attach(&mut session).await;
    let sender = sender.map_err(|error| Fault::of(format_args!("cannot send to {}: {error}", envelope.address)))?;
    let size_limit = sender.max_message_size().unwrap_or(ASSUMED_SIZE_LIMIT) as usize;
    Ok(Publisher {
        queue_check: QueueCheck::open(&greeting, server, host, envelope, secrets).await?,
        sender: Mutex::new(sender),
        ends: Mutex::new((session, connection)),
        envelope: envelope.clone(),
        size_limit,
        _cut: cut,
    })
}

impl Endpoint for Amqp1 {
    fn connect<'a>(&'a mut self, secrets: &'a Secrets) -> Connecting<'a> {
        async move {
            if self.envelope.was_throttled.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(THROTTLED_WAIT).await;
            }
            let link = self.server.any_host(|server, host| attach(server, host, &self.envelope, secrets)).await?;
            Ok(Box::new(link) as Box<dyn Connection>)
        }
        .boxed()
    }

    fn profile(&self) -> Profile {
        let Envelope { session_id, headers, .. } = &self.envelope;
        let shared = session_id.iter().flat_map(Template::properties).chain(headers.properties());
        let bundling = Bundling::Sharing(shared.cloned().collect());
        // Sending waits for the receiver's credit, and a slow one must still be seen to confirm.
        Profile { per_send: 128, bundling, ..Profile::default() }
    }
}

struct Publisher {
    sender: Mutex<Sender>,
    ends: Mutex<(SessionHandle<()>, ConnectionHandle<()>)>,
    envelope: Envelope,
    size_limit: usize,
    queue_check: Option<QueueCheck>,
    _cut: Cut,
}

impl Publisher {
    fn encode(&self, message: &Message) -> Result<messaging::Message<Data>, String> {
        message.too_large(self.size_limit, "the broker's limit").map_or(Ok(()), Err)?;
        let (values, mut filterable) = (Properties::of_message(message), ApplicationProperties::builder());
        for (name, text) in self.envelope.headers.of(&values)? {
            // Typed, so that a subscription's filter can compare them.
            let typed = match Property::named(name) {
                Property::Column(column) => values.column(&column).and_then(|json| {
                    let json = json.get();
                    let number =
                        || json.parse().map(SimpleValue::Long).ok().or(json.parse::<f64>().ok().map(Into::into));
                    json.parse().map(SimpleValue::Bool).ok().or_else(number)
                }),
                _ => None,
            };
            filterable = filterable.insert(name, typed.unwrap_or_else(|| SimpleValue::String(text.into_owned())));
        }
        let properties = messaging::Properties {
            message_id: Some(self.envelope.installation.qualify(message.id()).into()),
            group_id: self.envelope.session_id.as_ref().map(|template| session_id(template, &values)).transpose()?,
            correlation_id: message.correlation_id().map(|id| id.into_owned().into()),
            subject: message.name().map(Into::into),
            content_type: Some(Symbol::from(message.content_type)),
            ..Default::default()
        };
        Ok(messaging::Message::builder()
            .header(Header { durable: true, ..Header::default() })
            .properties(properties)
            .application_properties(filterable.build())
            .data(Binary::from(message.body()))
            .build())
    }

    fn judge(&self, outcome: Result<messaging::Outcome, SendError>) -> Outcome {
        use messaging::Outcome::{Accepted, Rejected, Released};
        match outcome {
            Ok(Accepted(_)) => Outcome::Accepted,
            Ok(Released(_)) if self.envelope.on_unroutable == OnUnroutable::Drop => Outcome::Accepted,
            Ok(Released(_)) => {
                Outcome::Refused(format!("unroutable: no queue takes it from {}", self.envelope.address))
            }
            Ok(Rejected(messaging::Rejected { error: Some(error) })) => self.judge_rejection(&error),
            Ok(_) => Outcome::Full("the broker refused a message: a queue is full or unavailable".into()),
            Err(SendError::MessageSizeExceeded(error)) => Outcome::Refused(format!("too large: {error}")),
            Err(error) => Outcome::Failed(Fault::of(error)),
        }
    }

    fn judge_rejection(&self, error: &definitions::Error) -> Outcome {
        let description = error.description.as_deref().unwrap_or("");
        let cause = quoted(format_args!("rejected: {:?} {description}", error.condition));
        if matches!(&error.condition, ErrorCondition::Custom(name) if name.as_str() == SERVER_BUSY) {
            self.envelope.was_throttled.store(true, Ordering::Relaxed);
            // Without its description, whose tracking id would have each one logged.
            Outcome::Failed(Fault("throttled by the broker; set a limit on the endpoint to stay below its rate".into()))
        } else if self.envelope.session_id.is_none() && description.contains("SessionId") {
            Outcome::Failed(Fault(format!("the queue has sessions, so give the option session_id: {cause}")))
        } else if is_about_the_message(error) {
            Outcome::Refused(cause)
        } else {
            Outcome::Failed(Fault(cause))
        }
    }
}

fn session_id(template: &Template, values: &Properties<'_>) -> Result<String, String> {
    let id = template.fill(values);
    match id.encode_utf16().count() {
        1..=MOST_SESSION_ID_CHARACTERS => Ok(id),
        length => {
            Err(format!("the session_id has {length} characters, and 1 to {MOST_SESSION_ID_CHARACTERS} are allowed"))
        }
    }
}

/// Anything else, such as a full queue, passes by itself or fails every message alike.
fn is_about_the_message(error: &definitions::Error) -> bool {
    match &error.condition {
        ErrorCondition::LinkError(LinkError::MessageSizeExceeded) => true,
        ErrorCondition::AmqpError(error) => matches!(error, AmqpError::DecodeError | AmqpError::InvalidField),
        ErrorCondition::Custom(name) => name.as_str().starts_with("com.microsoft:argument-"),
        _ => false,
    }
}

impl Connection for Publisher {
    #[expect(clippy::async_yields_async, reason = "the confirms are awaited while later batches are sent")]
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        async move {
            let (mut sender, mut deliveries) = (self.sender.lock().await, Vec::with_capacity(messages.len()));
            for message in &messages {
                deliveries.push(match self.encode(message) {
                    Ok(encoded) => sender.send_batchable(encoded).await.map_err(|error| self.judge(Err(error))),
                    Err(cause) => Err(Outcome::Refused(cause)),
                });
            }
            async move {
                let mut receipt = Receipt::default();
                for delivery in deliveries {
                    let outcome = match delivery {
                        Ok(settlement) => self.judge(settlement.await),
                        Err(outcome) => outcome,
                    };
                    if !receipt.push(outcome) {
                        break;
                    }
                }
                if let Some(check) = self.queue_check.as_ref().filter(|_| receipt.settled > 0)
                    && let Err(fault) = check.require_queue().await
                {
                    return Receipt::of_all(0, Err(fault));
                }
                receipt
            }
            .boxed()
        }
        .boxed()
    }

    fn size_limit(&self) -> Option<usize> {
        Some(self.size_limit)
    }

    fn news(&self) -> BoxFuture<'_, News> {
        async {
            let ended = self.ends.lock().await.0.on_end().await;
            News::Lost(ended.map_or_else(Fault::of, |()| Fault("the broker ended the session".into())))
        }
        .boxed()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        async {
            drop(self.ends.lock().await.1.close().await);
            if let Some(check) = &self.queue_check {
                check.close().await;
            }
        }
        .boxed()
    }
}
