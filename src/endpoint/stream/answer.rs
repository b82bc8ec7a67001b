//! What the broker sends to a publisher. The decoder of RabbitMQ's client panics on a malformed frame, and this one cannot.

use bytes::Buf;

use crate::endpoint::Fault;

const IS_RESPONSE: u16 = 0x8000;
const OK: u16 = 1;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Confirmed {
        publisher: u8,
        ids: Vec<u64>,
    },
    /// The code of a response, or of a message that was not stored.
    Code(u16),
    Partitions(Vec<String>),
    Tune {
        frame_bytes: u32,
    },
    StreamChanged,
    Heartbeat,
    Close,
}

impl Answer {
    pub fn decode(mut frame: &[u8]) -> Option<Self> {
        let (key, _version) = (frame.try_get_u16().ok()?, frame.try_get_u16().ok()?);
        Some(match key {
            0x0003 => {
                let (publisher, count) = (frame.try_get_u8().ok()?, frame.try_get_u32().ok()?);
                Self::Confirmed { publisher, ids: (0..count).map(|_| frame.try_get_u64().ok()).collect::<Option<_>>()? }
            }
            // After the publisher, the number of errors and the first one's id.
            0x0004 => Self::Code(frame.get(13..)?.try_get_u16().ok().filter(|&code| code != OK)?),
            0x0010 => Self::StreamChanged,
            0x0014 | 0x8014 => Self::Tune { frame_bytes: frame.try_get_u32().ok()? },
            0x0016 | 0x8016 => Self::Close,
            0x0017 => Self::Heartbeat,
            // RabbitMQ 3.10 does not mark this one as a response.
            0x0019 | 0x8019 => {
                let (_correlation_and_code, count) = (frame.split_off(..6)?, frame.try_get_u32().ok()?);
                let name = |_| {
                    let length = frame.try_get_u16().ok()?.into();
                    String::from_utf8(frame.split_off(..length)?.into()).ok()
                };
                Self::Partitions((0..count).map(name).collect::<Option<_>>()?)
            }
            IS_RESPONSE.. => Self::Code(frame.get(4..)?.try_get_u16().ok()?),
            _ => return None,
        })
    }

    /// Fails if it says that `action` did.
    pub fn check(&self, action: &str) -> Result<(), Fault> {
        let cause = match self {
            Self::Code(0x02) => "the stream does not exist".into(),
            Self::Code(0x06) => "the stream is not available".into(),
            Self::Code(0x08) => "the user or the password is wrong".into(),
            Self::Code(0x0b) => "this user may connect only from the broker's own machine".into(),
            Self::Code(0x0c | 0x10) => "the user lacks the permission".into(),
            Self::Code(0x11) => "a precondition failed".into(),
            Self::Code(code) if *code != OK => format!("the broker answered with code {code:#04x}"),
            _ => return Ok(()),
        };
        Err(Fault(format!("cannot {action}: {cause}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_that_promises_more_than_it_holds_is_refused() {
        let partitions = b"\x80\x19\0\x01\0\0\0\0\0\x01\0\0\0\x02\0\x01a\0\x01b";
        assert_eq!(Answer::decode(partitions), Some(Answer::Partitions(vec!["a".into(), "b".into()])));
        assert!((0..partitions.len()).all(|length| Answer::decode(&partitions[..length]).is_none()));
        assert_eq!(Answer::decode(b"\0\x03\0\x01\x07\xff\xff\xff\xff\0\0\0\0\0\0\0\x01"), None);
    }
}
