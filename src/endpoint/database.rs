//! Endpoints inside the source database: a role's deferred subscriptions, and history. Each has a connection of its
//! own, so a slow one delays only its own lanes.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio_postgres::types::{ToSql, Type};

use super::{
    Bundling, Confirms, Connecting, Connection, Endpoint, Fault, Message, News, Profile, Receipt, Secrets, in_turn,
};
use crate::format::Native;
use crate::model::Destination;
use crate::postgres::{Error, Session, Settings, one_line};

/// Each handler is a subtransaction, and past 64 in one transaction every snapshot on the server gets slower.
pub const HANDLED_PER_TRANSACTION: usize = 16;

#[derive(Clone)]
pub struct InDatabase {
    name: String,
    database: Settings,
    is_history: bool,
}

struct Runner(InDatabase, Session);

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(one_line(error))
    }
}

impl InDatabase {
    pub fn subscriptions(destination: &Destination, database: &Settings) -> Self {
        Self { name: destination.name.clone(), database: database.clone(), is_history: false }
    }

    pub fn history(destination: &Destination, database: &Settings) -> Self {
        Self { is_history: true, ..Self::subscriptions(destination, database) }
    }
}

/// A session whose work ends with it, even a handler that hangs.
pub async fn session(database: &Settings, synchronous_commit: &str) -> Result<Session, Error> {
    let session = Session::connect(database).await?;
    let setup = format!(
        "set client_connection_check_interval = '1s'; set idle_session_timeout = 0; set synchronous_commit = {synchronous_commit}"
    );
    session.batch_execute(&setup).await?;
    Ok(session)
}

impl Endpoint for InDatabase {
    fn connect<'a>(&'a mut self, _: &'a Secrets) -> Connecting<'a> {
        // The save that follows a commit makes it durable.
        async { Ok(Box::new(Runner(self.clone(), session(&self.database, "off").await?)) as Box<dyn Connection>) }
            .boxed()
    }

    fn profile(&self) -> Profile {
        let (per_send, in_flight) =
            if self.is_history { (usize::MAX, usize::MAX) } else { (HANDLED_PER_TRANSACTION, 128) };
        Profile { per_send, in_flight, bundling: Bundling::Never, ..Profile::default() }
    }
}

impl Runner {
    async fn handle(&self, messages: &[Message]) -> Result<Vec<(usize, String)>, Error> {
        let bodies: Vec<_> = messages.iter().map(Message::body).collect();
        let call = "select * from rowcast._run_deferred($1, $2)";
        let rows = self.1.query_typed(call, &[(&self.0.name, Type::TEXT), (&bodies, Type::BYTEA_ARRAY)]).await?;
        rows.iter().map(|row| Ok((row.try_get::<_, i32>(0)? as usize, row.try_get(1)?))).collect()
    }

    async fn keep(&self, messages: &[Message]) -> Result<Vec<(usize, String)>, Error> {
        fn column<'a, T>(messages: &'a [Message], value: impl Fn(&'a Message) -> T) -> Vec<T> {
            messages.iter().map(value).collect()
        }
        let natives = column(messages, |message| Native::of(&message.event).ok());
        let keys: Vec<_> = natives.iter().map(|native| native.as_ref()?.key()).collect();
        let correlation_ids: Vec<_> = natives.iter().map(|native| native.as_ref()?.correlation_id.as_deref()).collect();
        let columns: [(&(dyn ToSql + Sync), _); 9] = [
            (&self.0.name, Type::TEXT),
            (&column(messages, |message| message.event.number.0), Type::INT8_ARRAY),
            (&column(messages, |message| message.entity_id.0), Type::INT8_ARRAY),
            (&column(messages, |message| &*message.event.name), Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.legal_entity.as_deref()), Type::TEXT_ARRAY),
            (&keys, Type::TEXT_ARRAY),
            (&correlation_ids, Type::TEXT_ARRAY),
            (&column(messages, |message| message.event.committed_at), Type::INT8_ARRAY),
            (&column(messages, Message::body), Type::BYTEA_ARRAY),
        ];
        self.1.query_typed("select rowcast._keep_history($1, $2, $3, $4, $5, $6, $7, $8, $9)", &columns).await?;
        Ok(Vec::new())
    }
}

impl Connection for Runner {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        in_turn(async move {
            match if self.0.is_history { self.keep(&messages).await } else { self.handle(&messages).await } {
                Ok(refused) => Receipt { settled: messages.len(), refused, fault: None },
                Err(error) => Receipt::of_all(0, Err(error.into())),
            }
        })
    }

    fn news(&self) -> BoxFuture<'_, News> {
        self.1.lost().map(|error| News::Lost(error.into())).boxed()
    }
}
