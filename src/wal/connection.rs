//! A replication connection before it streams.

use std::io;

use bytes::BytesMut;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::message::frontend;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use super::Stream;
use super::charset::Charset;
use super::wire::{Frame, ReadBuffer};
use crate::model::Lsn;
use crate::postgres::{Error, LoggedIn, Purpose, Result, Session, Transport, dial, pooled};

const SYNTAX_ERROR: &str = "42601";

pub struct Connection {
    pub(super) transport: Transport,
    pub(super) buffer: ReadBuffer,
    /// The walsender's.
    pub pid: i32,
    pub(super) charset: Charset,
}

impl Connection {
    /// Connects to the same server and database as `session`.
    pub async fn connect_like(session: &Session, charset: Charset) -> Result<Self> {
        let mut connection = Self::open(session, charset, "database").await?;
        // A proxy makes up the number that comes with the login.
        let pid = connection.row("select pg_catalog.pg_backend_pid()").await?.concat().parse();
        connection.pid = pid.map_err(|_| Error::Protocol("the walsender has no process id".into()))?;
        Ok(connection)
    }

    pub(super) async fn open(session: &Session, charset: Charset, replication: &str) -> Result<Self> {
        // Asked for UTF-8, these would fail for ever at the first stray byte.
        let as_stored = charset.converts() || session.server_encoding == "SQL_ASCII";
        let client_encoding = if as_stored { session.server_encoding.as_str() } else { "UTF8" };
        // It decides which names in values such as a regclass go without their schema.
        let purpose = Purpose { search_path: "public", client_encoding, limits_window: replication == "database" };
        let connection = dial(&session.settings, purpose, |transport| async {
            let mut connection = Self { transport, buffer: ReadBuffer::default(), pid: 0, charset: Charset::default() };
            connection.log_in(&session.settings, purpose, replication).await?;
            Ok(connection)
        });
        Ok(Self { charset, ..connection.await? })
    }

    /// Creates a slot that ends with this connection.
    pub async fn create_temporary_slot(&mut self, slot: &str) -> Result<()> {
        let slot = escape_identifier(slot);
        self.run(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'nothing')"), b'Z').await
    }

    /// Streams the transactions that commit after `from`. The server may forget WAL up to `durable`.
    pub async fn stream(
        mut self,
        slot: &str,
        publication: &str,
        from: Lsn,
        durable: watch::Receiver<Lsn>,
    ) -> Result<Stream> {
        // A walsender busy with a huge transaction answers every half of this timeout, and never if it is off.
        let bound_silence = "select pg_catalog.set_config(name, '60s', false) from pg_catalog.pg_settings \
             where name = 'wal_sender_timeout' and setting::int not between 1 and 60000";
        self.run(bound_silence, b'Z').await?;
        let (slot, publication) = (escape_identifier(slot), escape_literal(&escape_identifier(publication)));
        let start = format!(
            "START_REPLICATION SLOT {slot} LOGICAL {from} (proto_version '1', publication_names {publication})"
        );
        self.run(&start, b'W').await?;
        Ok(Stream::new(self, durable))
    }

    async fn run(&mut self, command: &str, last_tag: u8) -> Result<()> {
        self.send(|out| frontend::query(command, out)).await?;
        loop {
            match self.receive().await {
                Ok(frame) if frame.tag == last_tag => return Ok(()),
                Ok(_) => {}
                // It is an ordinary session, because the startup parameter `replication` was dropped.
                Err(error) if error.code() == Some(SYNTAX_ERROR) => return Err(pooled(&self.transport.server)),
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.transport.write_all(&message).await?;
        Ok(self.transport.flush().await?)
    }

    pub(super) async fn receive(&mut self) -> Result<Frame> {
        loop {
            match self.buffer.take()? {
                Some(frame) => return Ok(frame),
                None => self.buffer.fill(&mut self.transport).await?,
            }
        }
    }
}
