//! RabbitMQ before 3.11.20, and 3.12 before 3.12.2, accepts a message that no queue takes. So there a message counts
//! only if its queue still exists afterwards, which AMQP 0-9-1 can tell on the same port.

use lapin::types::ShortString;

use super::Envelope;
use super::greeting::Greeting;
use crate::endpoint::amqp::{Client, has_queue, short};
use crate::endpoint::net::{Host, Server};
use crate::endpoint::{Fault, Secrets};
use crate::model::OnUnroutable;

pub struct QueueCheck {
    client: Client,
    queue: ShortString,
}

impl QueueCheck {
    /// `None` if the broker's own word is enough.
    pub(super) async fn open(
        greeting: &Greeting,
        server: Server,
        host: Host,
        envelope: &Envelope,
        secrets: &Secrets,
    ) -> Result<Option<Self>, Fault> {
        let version = greeting.property("version").unwrap_or_default();
        let is_rabbitmq = greeting.property("product").is_some_and(|product| product.contains("RabbitMQ"));
        if !is_rabbitmq || !accepts_unroutable(&version) || envelope.on_unroutable == OnUnroutable::Drop {
            return Ok(None);
        }
        let queue = queue_of(&envelope.address).ok_or_else(|| {
            Fault::of(format_args!(
                "RabbitMQ {version} accepts messages for {} that no queue takes; \
                 send to /amq/queue/NAME, use amqp://, or upgrade it to 3.12.2 or later",
                envelope.address
            ))
        })?;
        let check = Self { queue: short(queue)?, client: Client::open(server, host, &envelope.name, secrets).await? };
        check.require_queue().await?;
        Ok(Some(check))
    }

    pub async fn require_queue(&self) -> Result<(), Fault> {
        match has_queue(&self.client.channel, &self.queue).await? {
            true => Ok(()),
            false => {
                Err(Fault::of(format_args!("there is no queue {}; declare it, or correct the address", self.queue)))
            }
        }
    }

    pub async fn close(&self) {
        self.client.close().await;
    }
}

fn accepts_unroutable(version: &str) -> bool {
    let numbers: Vec<u32> = version.split(['.', '-', '+']).map_while(|number| number.parse().ok()).collect();
    matches!(numbers[..], [3, ..=10, ..] | [3, 11, ..20, ..] | [3, 12, ..2, ..])
}

fn queue_of(address: &str) -> Option<String> {
    let name = ["/amq/queue/", "/queue/"].iter().find_map(|prefix| address.strip_prefix(prefix)).unwrap_or(address);
    (!name.is_empty() && !name.contains('/')).then(|| name.replace("%2F", "/"))
}

#[cfg(test)]
mod tests {
    use super::accepts_unroutable;

    #[test]
    fn only_the_releases_that_accept_anything_are_checked() {
        assert!(["3.8.0", "3.10.8", "3.11.19", "3.12.0-rc.1", "3.12.1"].into_iter().all(accepts_unroutable));
        assert!(!["3.11.20", "3.12.2", "3.13.0", "4.0.0", ""].into_iter().any(accepts_unroutable));
    }
}
