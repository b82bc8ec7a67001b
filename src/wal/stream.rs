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
use super::wire::{Cursor, Inbox, POSTGRES_EPOCH, report};
use super::{Connection, pgoutput};
use crate::model::{Lsn, MILLISECOND, Micros};
use crate::postgres::{Error, Result, ServerError, Transport};

const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const STATUSES_PER_PING: u32 = 10;
const SILENCE_LIMIT: Duration = Duration::from_secs(45);
/// A transaction that reaches us this long after its commit means that more are queued behind it.
const BEHIND: Micros = 20 * MILLISECOND;
/// The walsender writes each message separately. While its reader looks away, TCP joins them into large segments,
/// which doubles its speed. A Unix socket only queues them, and is full after a millisecond.
const TCP_NAP: Nap = Nap { length: Duration::from_millis(20), unless_read: usize::MAX };
const UNIX_NAP: Nap = Nap { length: Duration::from_millis(1), unless_read: 64 << 10 };
/// Larger messages gain nothing from being joined.
const SMALL_MESSAGE: usize = 8 << 10;

/// The least time from one read to the next while behind, unless a read was so large that the socket may fill.
struct Nap {
    length: Duration,
    unless_read: usize,
}

struct Read {
    at: Instant,
    bytes: usize,
    messages: usize,
}

pub enum Item {
    /// One pgoutput message.
    Data(Bytes),
    /// Every transaction that committed before this position has been sent.
    Keepalive(Lsn),
    Warning(ServerError),
}

pub struct Stream {
    /// The walsender's.
    pub pid: i32,
    pub charset: Charset,
    socket: ReadHalf<Transport>,
    inbox: Inbox,
    status: AbortHandle,
    behind: bool,
    nap: Nap,
    last_read: Read,
    /// About what the socket can hold.
    largest_read: usize,
}

impl Stream {
    pub(super) fn new(
        Connection { transport, inbox, pid, charset }: Connection,
        durable: watch::Receiver<Lsn>,
    ) -> Self {
        let nap = if transport.server.is_tcp() { TCP_NAP } else { UNIX_NAP };
        let (socket, writer) = tokio::io::split(transport);
        let status = tokio::spawn(send_status(writer, durable)).abort_handle();
        Self {
            pid,
            charset,
            socket,
            inbox,
            status,
            behind: false,
            nap,
            largest_read: 0,
            last_read: Read { at: Instant::now(), bytes: 0, messages: 0 },
        }
    }

    /// Waits for more items. False if the server has answered no ping for a long time.
    pub async fn fill(&mut self) -> Result<bool> {
        let Read { at, bytes, messages } = self.last_read;
        self.largest_read = self.largest_read.max(bytes);
        let was_full = bytes >= self.nap.unless_read.min(self.largest_read / 8 * 7);
        if self.behind && !was_full && bytes < messages * SMALL_MESSAGE {
            tokio::time::sleep_until(at + self.nap.length).await;
        }
        let Ok(count) = tokio::time::timeout(SILENCE_LIMIT, self.inbox.fill(&mut self.socket)).await else {
            return Ok(false);
        };
        self.last_read = Read { at: Instant::now(), bytes: count?, messages: 0 };
        Ok(true)
    }

    /// The next item that has already arrived.
    pub fn take(&mut self) -> Result<Option<Item>> {
        while let Some(frame) = self.inbox.take()? {
            self.last_read.messages += 1;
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
                cursor.bytes(16)?;
                let sent_at = cursor.time()?;
                if let Some(transaction) = pgoutput::begun(cursor.0) {
                    self.behind = sent_at.saturating_sub(transaction.committed_at) > BEHIND;
                }
                Ok(Item::Data(body.slice_ref(cursor.0)))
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
