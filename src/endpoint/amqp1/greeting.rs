//! What the broker says of itself in its `open` frame, which the client library keeps to itself.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};

use fe2o3_amqp::types::performatives::Open;
use fe2o3_amqp::types::primitives::Value;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::endpoint::net::Transport;

/// Several times the login and the frame together.
const KEPT_BYTES: usize = 8192;
const AMQP_FRAME: u8 = 0;

/// The first bytes that the broker sent.
#[derive(Clone, Debug, Default)]
pub struct Greeting(Arc<Mutex<Vec<u8>>>);

#[derive(Debug)]
pub struct RecordingTransport {
    transport: Box<dyn Transport>,
    greeting: Greeting,
}

impl Greeting {
    pub fn record(&self, transport: Box<dyn Transport>) -> RecordingTransport {
        RecordingTransport { transport, greeting: self.clone() }
    }

    pub fn property(&self, name: &str) -> Option<String> {
        let open = open_frame(&self.0.lock().unwrap_or_else(PoisonError::into_inner))?;
        match open.properties?.into_iter().find(|(key, _)| key.as_str() == name)? {
            (_, Value::String(text)) => Some(text),
            _ => None,
        }
    }
}

fn open_frame(mut bytes: &[u8]) -> Option<Open> {
    loop {
        let &[a, b, c, d, offset, kind, ..] = bytes.first_chunk::<8>()?;
        let is_protocol_header = bytes.starts_with(b"AMQP");
        let length = if is_protocol_header { 8 } else { u32::from_be_bytes([a, b, c, d]).max(8) as usize };
        let (frame, rest) = bytes.split_at_checked(length)?;
        if !is_protocol_header && kind == AMQP_FRAME {
            return serde_amqp::from_slice(frame.get(4 * usize::from(offset)..)?).ok();
        }
        bytes = rest;
    }
}

impl AsyncRead for RecordingTransport {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.transport).poll_read(cx, into))?;
        let mut kept = self.greeting.0.lock().unwrap_or_else(PoisonError::into_inner);
        let room = KEPT_BYTES - kept.len();
        kept.extend(into.filled()[before..].iter().take(room));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for RecordingTransport {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.transport).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_shutdown(cx)
    }
}
