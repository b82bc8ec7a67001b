//! PostgreSQL's message framing, and a cursor that cannot read out of bounds.

use bytes::{Buf, Bytes, BytesMut};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::task::unconstrained;

use crate::model::Micros;
use crate::postgres::{Error, Result, ServerError};

/// About what a walsender writes while its reader pauses.
const READ_SIZE: usize = 1 << 20;
const KEPT_CAPACITY: usize = 4 << 20;
pub const POSTGRES_EPOCH: Micros = 946_684_800_000_000;
const HEADER: usize = 5;

pub struct Frame {
    pub tag: u8,
    pub body: Bytes,
}

#[derive(Default)]
pub struct ReadBuffer {
    buffer: BytesMut,
}

impl ReadBuffer {
    /// Waits for bytes, and takes what has come, up to about `READ_SIZE`.
    pub async fn fill(&mut self, socket: &mut (impl AsyncRead + Unpin)) -> Result<()> {
        if self.buffer.is_empty() && self.buffer.try_reclaim(KEPT_CAPACITY) {
            // Gives back the memory that one huge row took.
            self.buffer = BytesMut::new();
        }
        let room = READ_SIZE.saturating_sub(self.buffer.len()).max(READ_SIZE / 2);
        self.buffer.reserve(room);
        let mut socket = socket.take(room as u64);
        if socket.read_buf(&mut self.buffer).await? == 0 {
            return Err(Error::Lost("the server closed the replication connection".into()));
        }
        // TLS hands over a few records at a time. After an error, the next call fails.
        while let Some(Ok(1..)) = unconstrained(socket.read_buf(&mut self.buffer)).now_or_never() {}
        Ok(())
    }

    /// The next frame that has arrived whole. An error from the server is returned as one.
    pub fn take(&mut self) -> Result<Option<Frame>> {
        let Some(&[tag, length @ ..]) = self.buffer.first_chunk::<HEADER>() else { return Ok(None) };
        let length = (u32::from_be_bytes(length) as usize).checked_sub(4).ok_or_else(truncated)?;
        if self.buffer.len() < HEADER + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER);
        let body = self.buffer.split_to(length).freeze();
        match tag {
            b'E' => Err(Error::Server(report(&body))),
            _ => Ok(Some(Frame { tag, body })),
        }
    }
}

/// The fields of an ErrorResponse or a NoticeResponse.
pub fn report(body: &[u8]) -> ServerError {
    let mut report = ServerError::default();
    for (kind, text) in body.split(|&byte| byte == 0).filter_map(<[u8]>::split_first) {
        let text = crate::model::lossy(text);
        match kind {
            b'C' => report.code = text,
            b'M' => report.message = text,
            b'D' => report.detail = Some(text),
            b'H' => report.hint = Some(text),
            _ => {}
        }
    }
    report
}

fn truncated() -> Error {
    Error::Protocol("a message ends too early".into())
}

#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(truncated)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N)?.try_into().map_err(|_| truncated())
    }

    pub fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    /// A timestamp, moved from PostgreSQL's epoch (2000) to Unix's.
    pub fn time(&mut self) -> Result<Micros> {
        Ok(self.array().map(i64::from_be_bytes)?.saturating_add(POSTGRES_EPOCH))
    }

    pub fn string(&mut self) -> Result<&'a [u8]> {
        let text = self.bytes(memchr::memchr(0, self.0).ok_or_else(truncated)?)?;
        self.bytes(1)?;
        Ok(text)
    }
}
