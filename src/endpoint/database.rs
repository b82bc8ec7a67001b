//! Endpoints inside the source database: a role's deferred subscriptions, and history. Each has a connection of its
//! own while it works, and they take turns with eight.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::{Mutex, Notify};
use tokio_postgres::types::{ToSql, Type};

use super::refused_keys::RefusedKeys;
use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Outcome, Profile, Receipt, Secrets,
    in_turn,
};
use crate::model::{Destination, Part};
use crate::postgres::{Error, Lease, Session, Settings, one_line};
use crate::store::install::API_DIGEST;
use crate::store::serve;

/// Each handler is a subtransaction, and past 64 in one transaction every snapshot on the server gets slower.
pub const HANDLED_PER_TRANSACTION: usize = 16;

const HANDLER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct InDatabase {
    name: String,
    database: Settings,
    is_history: bool,
    timeout: Duration,
}

struct Runner {
    endpoint: InDatabase,
    state: Mutex<(Lease<Session>, RefusedKeys)>,
    used: Notify,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(one_line(error))
    }
}

impl InDatabase {
    pub fn subscriptions(destination: &Destination, database: &Settings) -> Self {
        let timeout = destination.timeout_ms.filter(|&ms| ms > 0).map_or(HANDLER_TIMEOUT, Duration::from_millis);
        Self { name: destination.name.clone(), database: database.clone(), is_history: false, timeout }
    }

    pub fn history(destination: &Destination, database: &Settings) -> Self {
        Self { is_history: true, ..Self::subscriptions(destination, database) }
    }
}

/// A session whose work ends with it, even a handler that hangs.
pub async fn session(database: &Settings, synchronous_commit: &str) -> Result<Session, Error> {
    let session = Session::connect(database).await?;
    let setup = format!("set client_connection_check_interval = '1s'; set synchronous_commit = {synchronous_commit}");
    session.batch_execute(&setup).await?;
    Ok(session)
}

impl Endpoint for InDatabase {
    fn connect<'a>(&'a mut self, _: &'a Secrets) -> Connecting<'a> {
        let state = Mutex::new((Lease::new(&self.database.pools.endpoints), RefusedKeys::default()));
        let runner = Runner { endpoint: self.clone(), state, used: Notify::new() };
        async { Ok(Box::new(runner) as Box<dyn Connection>) }.boxed()
    }

    fn profile(&self) -> Profile {
        let (per_send, in_flight) =
            if self.is_history { (usize::MAX, usize::MAX) } else { (HANDLED_PER_TRANSACTION, 128) };
        let patience = Profile::default().patience + self.timeout * HANDLED_PER_TRANSACTION as u32;
        Profile { per_send, in_flight, patience, bundling: Bundling::Never }
    }
}

impl InDatabase {
    async fn session(&self) -> Result<Session, Error> {
        // The save that follows a commit makes it durable.
        let session = session(&self.database, "off").await?;
        if !self.is_history {
            session.batch_execute(&format!("set statement_timeout = {}", self.timeout.as_millis())).await?;
        }
        Ok(session)
    }

    /// Each transaction takes as many as it can without waiting for a lock, and ends at a failure.
    async fn handle_all(
        &self,
        session: &Session,
        messages: &[Message],
        refused: &mut RefusedKeys,
        receipt: &mut Receipt,
    ) -> Result<(), Error> {
        while let Some(rest @ [_, ..]) = messages.get(receipt.settled..) {
            let (handled, last) = match rest.iter().take_while(|message| !refused.holds(message)).count() {
                0 => (0, Some(Outcome::Behind)),
                free => self
                    .handle(session, &rest[..free])
                    .await
                    .map(|(done, cause)| (done, cause.map(Outcome::Refused)))?,
            };
            for (message, outcome) in rest.iter().zip(std::iter::repeat_n(Outcome::Accepted, handled).chain(last)) {
                refused.note(message, &outcome);
                receipt.push(outcome);
            }
        }
        Ok(())
    }

    /// Returns how many were handled, and why the next failed if it did.
    async fn handle(&self, session: &Session, messages: &[Message]) -> Result<(usize, Option<String>), Error> {
        let head = |Message { event, entity_id, .. }: &Message| {
            // A truncate concerns every legal entity, and a row that moves both of its own.
            let legal_entities = [&event.legal_entity, &event.former_legal_entity];
            json!({
                "number": event.number,
                "entity_id": entity_id,
                "word": event.word(),
                "legal_entities": (!event.kind.is_of_the_table()).then_some(legal_entities),
                "committed_at": event.committed_at,
            })
        };
        let given = json!({"endpoint": self.name, "heads": messages.iter().map(head).collect::<Vec<_>>()});
        let bodies: Vec<_> = messages.iter().map(|message| Some(message.body())).collect();
        serve(session, "run_subscriptions", &given, &bodies).await
    }

    async fn keep(&self, session: &Session, messages: &[Message]) -> Result<(), Error> {
        fn column<'a, T>(messages: &'a [Message], value: impl Fn(&'a Message) -> T) -> Vec<T> {
            messages.iter().map(value).collect()
        }
        let columns: [(&(dyn ToSql + Sync), _); 11] = [
            (&*API_DIGEST, Type::TEXT),
            (&self.name, Type::TEXT),
            (&column(messages, |message| message.event.number.0), Type::INT8_ARRAY),
            (&column(messages, |message| message.entity_id.0), Type::INT8_ARRAY),
            (&column(messages, |message| &*message.event.name), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.legal_entity.as_deref()), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.former_legal_entity.as_deref()), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.key()), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.text(Part::CorrelationId)), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.committed_at), Type::INT8_ARRAY),
            (&column(messages, Message::body), Type::BYTEA_ARRAY),
        ];
        let call = "select rowcast._keep_history($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        session.query_typed(call, &columns).await?;
        Ok(())
    }
}

impl Runner {
    async fn run(&self, messages: &[Message], receipt: &mut Receipt) -> Result<(), Error> {
        let (lease, refused) = &mut *self.state.lock().await;
        let session = lease.get(self.endpoint.session()).await?;
        if !self.endpoint.is_history {
            return self.endpoint.handle_all(session, messages, refused, receipt).await;
        }
        self.endpoint.keep(session, messages).await.map(|()| receipt.settled = messages.len())
    }
}

impl Connection for Runner {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        in_turn(async move {
            let mut receipt = Receipt::default();
            receipt.fault = self.run(&messages, &mut receipt).await.err().map(Into::into);
            self.used.notify_one();
            receipt
        })
    }

    /// There is none, but while it is awaited an idle connection can give way.
    fn news(&self) -> BoxFuture<'_, News> {
        async {
            loop {
                self.used.notified().await;
                self.endpoint.database.pools.endpoints.wanted().await;
                // One that is in use says so again when it is done.
                let _ = self.state.try_lock().map(|mut state| state.0.release());
            }
        }
        .boxed()
    }
}
