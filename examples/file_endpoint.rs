//! rowcast with one more kind of endpoint, which appends events to a file.
//!
//! ```sh
//! cargo run --example file_endpoint -- init
//! cargo run --example file_endpoint -- endpoint add archive file:///var/tmp/events.jsonl
//! cargo run --example file_endpoint -- run
//! ```

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use rowcast::endpoint::{
    self, BoxFuture, Confirms, Connecting, Connection, Destination, Endpoint, Fault, Kind, Message, Opened, Receipt,
    Secrets, in_turn,
};

struct Path(String);

struct Appender(Arc<File>);

fn open(destination: &Destination) -> Opened {
    let path = destination.url.strip_prefix("file://").ok_or(Fault("write file:///path/to/file".into()))?;
    Ok(Box::new(Path(path.into())))
}

impl Endpoint for Path {
    fn connect<'a>(&'a mut self, _: &'a Secrets) -> Connecting<'a> {
        Box::pin(async {
            let file = File::options().create(true).append(true).open(&self.0).map_err(Fault::of)?;
            Ok(Box::new(Appender(Arc::new(file))) as Box<dyn Connection>)
        })
    }
}

impl Connection for Appender {
    fn send(&self, messages: Vec<Message>) -> BoxFuture<'_, Confirms<'_>> {
        let (file, count) = (self.0.clone(), messages.len());
        // A receipt lets rowcast forget the events, so it must wait until they are on disk.
        let append = move || {
            messages.iter().try_for_each(|message| (&*file).write_all(&[message.body(), b"\n"].concat()))?;
            file.sync_data()
        };
        in_turn(async move {
            let appended = tokio::task::spawn_blocking(append).await.map_err(Fault::of);
            Receipt::of_all(count, appended.and_then(|appended| appended.map_err(Fault::of)))
        })
    }
}

fn main() -> std::process::ExitCode {
    endpoint::register(Kind { scheme: "file", options: &[], open });
    rowcast::cli::main()
}
