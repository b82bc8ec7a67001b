//! SASL EXTERNAL, which the library offers only over TLS of its own making.

use fe2o3_amqp::frames::FRAME_TYPE_SASL;
use fe2o3_amqp::types::sasl::{SaslCode, SaslInit, SaslOutcome};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::endpoint::Fault;
use crate::endpoint::net::Transport;

const PROTOCOL_HEADER: [u8; 8] = *b"AMQP\x03\x01\x00\x00";
const REFUSED: &str = "the broker does not take the client certificate for a login; \
                       enable the mechanism EXTERNAL and add the certificate's user, or give a password";

pub async fn log_in(transport: &mut Box<dyn Transport>) -> Result<(), Fault> {
    let init = SaslInit { mechanism: "EXTERNAL".into(), initial_response: Some(Vec::new().into()), hostname: None };
    let init = serde_amqp::to_vec(&init).map_err(Fault::of)?;
    let frame = [&(8 + init.len() as u32).to_be_bytes()[..], &[2, FRAME_TYPE_SASL, 0, 0], &init].concat();
    let exchange = async {
        transport.write_all(&PROTOCOL_HEADER).await?;
        transport.flush().await?;
        transport.read_exact(&mut PROTOCOL_HEADER.clone()).await?;
        let _mechanisms = read_frame(transport).await?;
        transport.write_all(&frame).await?;
        transport.flush().await?;
        read_frame(transport).await
    };
    match exchange.await.ok().and_then(|body| serde_amqp::from_slice(&body).ok()) {
        Some(SaslOutcome { code: SaslCode::Ok, .. }) => Ok(()),
        _ => Err(Fault(REFUSED.into())),
    }
}

async fn read_frame(transport: &mut Box<dyn Transport>) -> std::io::Result<Vec<u8>> {
    // A SASL frame has at most 512 bytes, and no extended header.
    let mut body = vec![0; transport.read_u32().await?.clamp(8, 512) as usize - 8];
    transport.read_u32().await?;
    transport.read_exact(&mut body).await?;
    Ok(body)
}
