//! A connection of the stream protocol: logging in, and declaring the stream.
//!
//! The requests are encoded by RabbitMQ's Rust client. Its connection is not used, because it cannot be cut while the
//! broker is frozen, ignores the frame limit, and brings a second TLS provider.

use std::collections::HashMap;
use std::time::Duration;

use rabbitmq_stream_protocol::Request;
use rabbitmq_stream_protocol::codec::Encoder;
use rabbitmq_stream_protocol::commands::create_stream::CreateStreamCommand;
use rabbitmq_stream_protocol::commands::create_super_stream::CreateSuperStreamCommand;
use rabbitmq_stream_protocol::commands::declare_publisher::DeclarePublisherCommand;
use rabbitmq_stream_protocol::commands::delete_publisher::DeletePublisherCommand;
use rabbitmq_stream_protocol::commands::open::OpenCommand;
use rabbitmq_stream_protocol::commands::peer_properties::PeerPropertiesCommand;
use rabbitmq_stream_protocol::commands::sasl_authenticate::SaslAuthenticateCommand;
use rabbitmq_stream_protocol::commands::sasl_handshake::SaslHandshakeCommand;
use rabbitmq_stream_protocol::commands::superstream_partitions::SuperStreamPartitionsRequest;
use rabbitmq_stream_protocol::commands::tune::TunesCommand;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};

use super::answer::Answer;
use crate::endpoint::net::{Cut, Host, Server, Transport};
use crate::endpoint::{Fault, Secrets};

pub const HEARTBEAT_SECONDS: u16 = 20;
/// Far above any answer to a publisher, so more means that the port speaks another protocol.
const MOST_ANSWER_BYTES: usize = 16 << 20;
const KEPT_CAPACITY: usize = 1 << 20;
const NOT_A_STREAM_PORT: &str = "the answer is not in the stream protocol; give the port of the plugin rabbitmq_stream";

pub struct Inbox(BufReader<ReadHalf<Box<dyn Transport>>>);

impl Inbox {
    /// The next frame that is not a heartbeat.
    pub async fn next(&mut self) -> Result<Answer, Fault> {
        let silence = Duration::from_secs(2 * u64::from(HEARTBEAT_SECONDS) + 5);
        loop {
            let frame = tokio::time::timeout(silence, self.frame()).await;
            match frame.map_err(|_| Fault("the broker's heartbeats stopped".into()))?? {
                Answer::Heartbeat => {}
                Answer::Close => return Err(Fault("the broker closed the connection".into())),
                frame => return Ok(frame),
            }
        }
    }

    async fn frame(&mut self) -> Result<Answer, Fault> {
        let closed = |error| Fault(format!("the broker closed the connection: {error}"));
        let length = self.0.read_u32().await.map_err(closed)? as usize;
        if length > MOST_ANSWER_BYTES {
            return Err(Fault(NOT_A_STREAM_PORT.into()));
        }
        let mut frame = vec![0; length];
        self.0.read_exact(&mut frame).await.map_err(closed)?;
        Answer::decode(&frame).ok_or_else(|| Fault(NOT_A_STREAM_PORT.into()))
    }
}

pub struct Outbox(WriteHalf<Box<dyn Transport>>, Vec<u8>);

impl Outbox {
    pub fn push(&mut self, request: impl Into<Request>) -> Result<(), Fault> {
        request.into().encode(&mut self.1).map_err(|error| Fault::of(format_args!("{error:?}")))
    }

    pub async fn flush(&mut self) -> Result<(), Fault> {
        self.0.write_all(&self.1).await.map_err(Fault::of)?;
        self.1.clear();
        self.1.shrink_to(KEPT_CAPACITY);
        self.0.flush().await.map_err(Fault::of)
    }
}

pub struct Wire {
    pub inbox: Inbox,
    pub outbox: Outbox,
    pub frame_bytes: usize,
    pub cut: Cut,
}

impl Wire {
    pub async fn open(server: &Server, host: &Host, name: &str, secrets: &Secrets) -> Result<Self, Fault> {
        let (transport, cut) = server.dial(host).await?;
        let (reader, writer) = tokio::io::split(transport);
        let mut wire =
            Self { inbox: Inbox(BufReader::new(reader)), outbox: Outbox(writer, Vec::new()), frame_bytes: 0, cut };
        let properties = HashMap::from([("connection_name".into(), format!("rowcast {name}"))]);
        wire.ask(PeerPropertiesCommand::new(0, properties)).await?;
        wire.ask(SaslHandshakeCommand::new(0)).await?;
        let login =
            format!("\0{}\0{}", server.user.as_deref().unwrap_or("guest"), secrets.password().unwrap_or("guest"));
        let (mechanism, login) =
            if server.is_known_by_certificate(secrets) { ("EXTERNAL", String::new()) } else { ("PLAIN", login) };
        wire.require("log in", SaslAuthenticateCommand::new(0, mechanism.into(), login.into())).await?;
        let Answer::Tune { frame_bytes } = wire.inbox.next().await? else {
            return Err(Fault(NOT_A_STREAM_PORT.into()));
        };
        wire.frame_bytes = if frame_bytes == 0 { i32::MAX as usize } else { frame_bytes as usize };
        wire.outbox.push(TunesCommand::new(frame_bytes, HEARTBEAT_SECONDS.into()))?;
        wire.require("open the vhost", OpenCommand::new(0, server.path.clone().unwrap_or("/".into()))).await?;
        Ok(wire)
    }

    /// Creates what is missing, takes the rest as it is, and returns the streams to write to.
    pub async fn declare(&mut self, name: &str, partitions: Option<usize>) -> Result<Vec<String>, Fault> {
        let streams = match partitions {
            // Whether it exists or may not be created, what counts is whether it can be written to.
            None => {
                self.ask(CreateStreamCommand::new(0, name.into(), HashMap::new())).await.map(|_| vec![name.into()])?
            }
            Some(count) => self.super_stream(name, count).await?,
        };
        for stream in &streams {
            self.require(&format!("write to {stream}"), DeclarePublisherCommand::new(0, 0, None, stream.clone()))
                .await?;
            self.ask(DeletePublisherCommand::new(0, 0)).await?;
        }
        Ok(streams)
    }

    async fn super_stream(&mut self, name: &str, count: usize) -> Result<Vec<String>, Fault> {
        if let Answer::Partitions(streams) = self.ask(SuperStreamPartitionsRequest::new(0, name.into())).await?
            && !streams.is_empty()
        {
            return Ok(streams);
        }
        let (streams, keys): (Vec<_>, _) =
            (0..count).map(|index| (format!("{name}-{index}"), index.to_string())).unzip();
        let create = CreateSuperStreamCommand::new(0, name.into(), streams.clone(), keys, HashMap::new());
        let advice = |fault| Fault(format!("{fault}; before RabbitMQ 3.13, create the super stream {name} yourself"));
        self.require("create the super stream", create).await.map(|()| streams).map_err(advice)
    }

    async fn ask(&mut self, request: impl Into<Request>) -> Result<Answer, Fault> {
        self.outbox.push(request)?;
        self.outbox.flush().await?;
        self.inbox.next().await
    }

    async fn require(&mut self, action: &str, request: impl Into<Request>) -> Result<(), Fault> {
        self.ask(request).await?.check(action)
    }
}
