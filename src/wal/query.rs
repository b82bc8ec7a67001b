//! An ordinary connection whose rows have the very text that the stream would give them.

use postgres_protocol::message::frontend;
use serde::de::DeserializeOwned;

use super::Connection;
use super::charset::Charset;
use super::wire::{Cursor, Frame};
use crate::model::{Value, lossy};
use crate::postgres::{Error, LoggedIn, Result, Session};

pub struct Querier(Connection);

/// Not yet converted from the database's charset.
#[derive(Debug)]
pub struct TextRow(Box<[u8]>);

impl TextRow {
    pub fn values(&self) -> Result<Vec<Value<'_>>> {
        let mut cursor = Cursor(&self.0);
        let mut values = Vec::with_capacity(cursor.u16()?.into());
        while !cursor.0.is_empty() {
            values.push(match cursor.u32()? {
                u32::MAX => Value::Null,
                length => Value::Text(cursor.bytes(length as usize)?),
            });
        }
        Ok(values)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

impl Connection {
    async fn query(&mut self, statements: &str, mut each: impl FnMut(TextRow)) -> Result<()> {
        self.send(|out| frontend::query(statements, out)).await?;
        loop {
            match self.receive().await? {
                // A copy, or each row would hold on to the whole buffer that it arrived in.
                Frame { tag: b'D', body } => each(TextRow(body[..].into())),
                Frame { tag: b'Z', .. } => return Ok(()),
                _ => {}
            }
        }
    }
}

impl LoggedIn for Connection {
    async fn row(&mut self, statement: &str) -> Result<Vec<String>> {
        let mut last = None;
        self.query(statement, |row| last = Some(row)).await?;
        let values = last.as_ref().map(TextRow::values).transpose()?.unwrap_or_default();
        let text = |value| if let Value::Text(text) = value { lossy(text) } else { String::new() };
        Ok(values.into_iter().map(text).collect())
    }
}

impl Querier {
    pub async fn connect_like(session: &Session, charset: Charset) -> Result<Self> {
        Connection::open(session, charset, "false").await.map(Self)
    }

    /// After an error the connection is of no further use.
    pub async fn run(&mut self, statements: &str, each: impl FnMut(TextRow)) -> Result<()> {
        self.0.query(statements, each).await
    }

    /// The one value of the last row.
    pub async fn json<T: DeserializeOwned>(&mut self, statements: &str) -> Result<T> {
        let mut last = None;
        self.run(statements, |row| last = Some(row)).await?;
        match last.as_ref().map(TextRow::values).transpose()?.as_deref() {
            Some([Value::Text(json)]) => Ok(serde_json::from_str(&lossy(&self.0.charset.to_utf8(json)))?),
            _ => Err(Error::Protocol("the statement gave no value".into())),
        }
    }
}
