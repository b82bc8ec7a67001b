//! What the servers alone allow: ready-made frames with no database, and a replication socket that is only counted.

use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use amq_protocol::frame::{AMQPContentHeader, AMQPFrame, ProtocolVersion, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection};
use rowcast::postgres::{Session, Settings, crypto_provider};
use rowcast::wal::{Connection, Item};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::drain::Way;
use crate::rig::BROKER;
use crate::support::{Database, Queue};

const IN_FLIGHT: usize = 4096;
const BURST: usize = 256;

fn bytes(frames: &[AMQPFrame]) -> Vec<u8> {
    frames.iter().flat_map(|frame| gen_frame(frame)(Vec::new().into()).unwrap().write).collect()
}

fn receive(socket: &mut impl Read) -> AMQPFrame {
    let mut frame = vec![0; 7];
    socket.read_exact(&mut frame).unwrap();
    frame.resize(8 + u32::from_be_bytes(frame[3..].try_into().unwrap()) as usize, 0);
    socket.read_exact(&mut frame[7..]).unwrap();
    parse_frame(&frame[..]).unwrap().1
}

/// The mean size of the queue's first messages, and the name of one.
pub fn typical_message(queue: &Queue) -> (usize, String) {
    const SAMPLES: usize = 1000;
    queue.on_channel(async |channel| {
        let (mut bytes, mut name) = (0, String::new());
        for _ in 0..SAMPLES {
            let message = channel.basic_get(queue.id(), Default::default()).await?.unwrap();
            (bytes, name) = (bytes + message.data.len(), message.routing_key.to_string());
        }
        Ok((bytes / SAMPLES, name))
    })
}

trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

fn dial(way: Way) -> Box<dyn Duplex> {
    let socket = TcpStream::connect(("127.0.0.1", way.port())).unwrap();
    socket.set_nodelay(true).unwrap();
    if way != Way::Tls {
        return Box::new(socket);
    }
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(&BROKER.ca_file).unwrap()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(crypto_provider()).with_safe_default_protocol_versions();
    let config = Arc::new(config.unwrap().with_root_certificates(roots).with_no_client_auth());
    Box::new(rustls::StreamOwned::new(
        rustls::ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap(),
        socket,
    ))
}

/// Events per second over the second half of `rows`, with the size and properties of rowcast's.
pub fn bare_frames(way: Way, rows: usize, (body_bytes, name): (usize, String)) -> f64 {
    use connection::AMQPMethod::{Open, StartOk, TuneOk};
    assert!(body_bytes > 0, "run rowcast's case too");
    let (sink, mut socket, name) = (way.sink(), BufReader::new(dial(way)), name.as_str());
    let (queue, per_burst) = (&sink.0, BURST.min(1 + (256 << 10) / body_bytes));
    // With more, large messages would all be sent before the first confirm is read.
    let in_flight = IN_FLIGHT.min((16 << 20) / body_bytes);
    let on_connection = |method| AMQPFrame::Method(0, AMQPClass::Connection(method));
    let login = connection::StartOk {
        mechanism: "PLAIN".into(),
        response: "\0guest\0guest".into(),
        locale: "en_US".into(),
        ..Default::default()
    };
    let tune = connection::TuneOk { channel_max: 1, frame_max: 131_072, heartbeat: 0 };
    for request in [
        &[AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1())][..],
        &[on_connection(StartOk(login))],
        &[on_connection(TuneOk(tune)), on_connection(Open(connection::Open { virtual_host: "/".into() }))],
        &[AMQPFrame::Method(1, AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})))],
        &[AMQPFrame::Method(1, AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false })))],
    ] {
        socket.get_mut().write_all(&bytes(request)).unwrap();
        receive(&mut socket);
    }

    let publish = basic::Publish { exchange: queue.id(), routing_key: name.into(), mandatory: true, immediate: false };
    let properties = basic::AMQPProperties::default()
        .with_delivery_mode(2)
        .with_content_type("application/json".into())
        .with_message_id("1798902245123456".into())
        .with_app_id("postgres".into())
        .with_timestamp(1_798_902_245)
        .with_type(name.into());
    let burst = bytes(&[
        AMQPFrame::Method(1, AMQPClass::Basic(basic::AMQPMethod::Publish(publish))),
        AMQPFrame::Header(1, AMQPContentHeader { class_id: 60, body_size: body_bytes as u64, properties }),
        AMQPFrame::Body(1, vec![b'x'; body_bytes]),
    ])
    .repeat(per_burst);
    let (mut sent, mut confirmed, mut halfway) = (0, 0, None);
    while confirmed < rows {
        while sent < rows && sent - confirmed + per_burst <= in_flight {
            socket.get_mut().write_all(&burst).unwrap();
            sent += per_burst;
        }
        if let AMQPFrame::Method(_, AMQPClass::Basic(basic::AMQPMethod::Ack(ack))) = receive(&mut socket) {
            confirmed = confirmed.max(ack.delivery_tag as usize);
        }
        halfway = halfway.or((confirmed >= rows / 2).then(|| (confirmed, Instant::now())));
    }
    halfway.map(|(count, time)| (confirmed - count) as f64 / time.elapsed().as_secs_f64()).unwrap()
}

/// Changes per second over the second half of `rows`, read as the daemon reads them and not decoded.
pub fn bare_socket(db: &Database, rows: usize) -> f64 {
    let slot = db.sql("select slot from rowcast.status");
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let session = Session::connect(&Settings::from_environment(&db.url).unwrap()).await.unwrap();
        let (connection, (_never, durable)) = (
            Connection::connect_like(&session, Default::default()).await,
            tokio::sync::watch::channel(Default::default()),
        );
        let mut stream = connection.unwrap().stream(&slot, "rowcast", Default::default(), durable).await.unwrap();
        let (mut count, mut halfway) = (0, Instant::now());
        while count < rows {
            match stream.take().unwrap() {
                Some(Item::Data(_, message)) if b"IUD".contains(&message[0]) => {
                    count += 1;
                    halfway = if count == rows / 2 { Instant::now() } else { halfway };
                }
                Some(_) => {}
                None => assert!(stream.fill().await.unwrap()),
            }
        }
        (rows / 2) as f64 / halfway.elapsed().as_secs_f64()
    })
}

/// Changes per second that PostgreSQL decodes and copies to a client, with no walsender.
pub fn bare_decoder(db: &Database, rows: usize) -> f64 {
    let slot = db.sql("select slot from rowcast.status");
    let copy = format!(
        "copy (select data from pg_logical_slot_peek_binary_changes(
             '{slot}', null, null, 'proto_version', '1', 'publication_names', 'rowcast')) to stdout (format binary)"
    );
    let (mut session, started) = (db.session(), Instant::now());
    std::io::copy(&mut session.0.copy_out(&copy).unwrap(), &mut std::io::sink()).unwrap();
    rows as f64 / started.elapsed().as_secs_f64()
}

/// The port of a proxy, which holds bytes back for 10 ms each way.
pub fn twenty_milliseconds_from(target: u16) -> u16 {
    fn carry(mut from: TcpStream, mut to: TcpStream) {
        let ((sender, due), mut buffer) = (std::sync::mpsc::channel::<(Instant, Vec<u8>)>(), vec![0; 1 << 18]);
        to.set_nodelay(true).unwrap();
        std::thread::spawn(move || {
            let _ = due.iter().try_for_each(|(at, bytes)| {
                std::thread::sleep(at.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            });
            to.shutdown(std::net::Shutdown::Both)
        });
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                let _ = sender.send((Instant::now() + Duration::from_millis(10), buffer[..count].into()));
            }
        });
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", target)).unwrap();
            carry(client.try_clone().unwrap(), server.try_clone().unwrap());
            carry(server, client);
        }
    });
    port
}
