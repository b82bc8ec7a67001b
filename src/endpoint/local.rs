//! JSON lines on standard output, and nowhere.

use std::io::Write;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, ready};

use super::{Confirms, Connecting, Connection, Endpoint, Fault, Message, Receipt, Secrets, in_turn};

#[derive(Clone, Copy)]
pub enum Local {
    Stdout,
    Noop,
}

impl Endpoint for Local {
    fn connect<'a>(&'a mut self, _: &'a Secrets) -> Connecting<'a> {
        ready(Ok(Box::new(*self) as Box<dyn Connection>)).boxed()
    }
}

impl Connection for Local {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        in_turn(async move {
            let outcome = match self {
                Self::Noop => Ok(()),
                Self::Stdout => {
                    print(messages.iter().flat_map(|message| [message.body(), b"\n"]).collect::<Vec<_>>().concat())
                        .await
                }
            };
            Receipt::of_all(messages.len(), outcome)
        })
    }
}

/// On a thread of its own, because a full pipe blocks, and under the lock, so that two endpoints' lines never mix.
async fn print(lines: Vec<u8>) -> Result<(), Fault> {
    let written = tokio::task::spawn_blocking(move || std::io::stdout().lock().write_all(&lines));
    written.await.map_err(Fault::of)?.map_err(|error| Fault(format!("cannot write to standard output: {error}")))
}
