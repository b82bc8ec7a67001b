//! A streaming replication connection.
//!
//! Status goes out from a task of its own, so the server keeps hearing from us however long the reader
//! is held back. It only ever reports the position that the owner has declared durable.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::charset::Charset;
use super::pacing::Pacing;
use super::wire::{Cursor, POSTGRES_EPOCH, ReadBuffer, report};
use super::{Connection, pgoutput};
use crate::model::Lsn;
use crate::postgres::{Error, Result, ServerError, Transport};

const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const STATUSES_PER_PING: u32 = 10;
const SILENCE_LIMIT: Duration = Duration::from_secs(45);

pub enum Item {
    /// One pgoutput message, and its place in the WAL.
    Data(Lsn, Bytes),
    /// Every transaction that committed before this position has been sent.
    Keepalive(Lsn),
    Warning(ServerError),
}

pub struct Stream {
    /// The walsender's.
    pub pid: i32,
    pub charset: Charset,
    socket: ReadHalf<Transport>,
    buffer: ReadBuffer,
    status: AbortHandle,
    /// A Unix socket joins no messages, so there is nothing to gain.
    pacing: Option<Pacing>,
}

impl Stream {
    pub(super) fn new(
        Connection { transport, buffer, pid, charset }: Connection,
        durable: watch::Receiver<Lsn>,
    ) -> Self {
        let pacing = transport.server.is_tcp().then(|| Pacing::new(Instant::now()));
        let (socket, writer) = tokio::io::split(transport);
        let status = tokio::spawn(send_status(writer, durable)).abort_handle();
        Self { pid, charset, socket, buffer, status, pacing }
    }

    /// Waits for more items. False if the server has answered no ping for a long time.
    pub async fn fill(&mut self) -> Result<bool> {
        if let Some(end) = self.pacing.as_mut().and_then(Pacing::pause_until) {
            tokio::time::sleep_until(end).await;
        }
        let filled = tokio::time::timeout(SILENCE_LIMIT, self.buffer.fill(&mut self.socket)).await;
        self.pacing.iter_mut().for_each(|pacing| pacing.note_read(Instant::now()));
        Ok(filled.ok().transpose()?.is_some())
    }

    /// The next item that has already arrived.
    pub fn take(&mut self) -> Result<Option<Item>> {
        while let Some(frame) = self.buffer.take()? {
            match frame.tag {
                b'd' => return self.unwrap_copy_data(frame.body).map(Some),
                b'N' => return Ok(Some(Item::Warning(report(&frame.body)))),
                b'c' | b'C' => return Err(Error::Lost("the server ended replication".into())),
                _ => {}
            }
        }
        Ok(None)
    }

    fn unwrap_copy_data(&mut self, body: Bytes) -> Result<Item> {
        let mut cursor = Cursor(&body);
        match cursor.u8()? {
            b'k' => Ok(Item::Keepalive(Lsn(cursor.u64()?))),
            b'w' => {
                let (lsn, _wal_end) = (Lsn(cursor.u64()?), cursor.u64()?);
                let sent_at = cursor.time()?;
                if let Some(pacing) = &mut self.pacing {
                    let committed_at = pgoutput::begun(cursor.0).map(|transaction| transaction.committed_at);
                    pacing.note_message(body.len(), sent_at, committed_at);
                }
                Ok(Item::Data(lsn, body.slice_ref(cursor.0)))
            }
            other => Err(Error::Protocol(format!("unknown replication message {:?}", other as char))),
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.status.abort();
    }
}

async fn send_status(mut socket: WriteHalf<Transport>, mut durable: watch::Receiver<Lsn>) -> std::io::Result<()> {
    for count in (0..STATUSES_PER_PING).cycle() {
        let position = durable.borrow_and_update().0;
        let mut message = b"d\0\0\0\x26r".to_vec();
        for _written_flushed_applied in 0..3 {
            message.put_u64(position);
        }
        message.put_i64(jiff::Timestamp::now().as_microsecond() - POSTGRES_EPOCH);
        message.put_u8((count == 0).into());
        socket.write_all(&message).await?;
        socket.flush().await?;
        if let Ok(Err(_owner_gone)) = tokio::time::timeout(STATUS_INTERVAL, durable.changed()).await {
            break;
        }
    }
    Ok(())
}
