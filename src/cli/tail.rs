//! `rowcast tail`: one table's events from a temporary slot, which ends with the connection.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio_postgres::types::Type;

use super::{Outcome, output, setup};
use crate::capture::{Capture, Reader};
use crate::daemon::Stop;
use crate::endpoint::secrets;
use crate::model::{Lsn, Routing};
use crate::postgres::{Error, Settings};
use crate::read::{Caller, Documents};
use crate::store::{Store, install};
use crate::wal::Connection;

pub async fn tail(settings: &Settings, table: &str) -> Outcome {
    let stop = Stop::on_signal()?;
    let store = Arc::new(Store::connect(settings).await?);
    let session = &store.session;
    install::preflight(session).await?;
    if !install::is_installed(session).await? {
        install::apply_for_tails(session).await?;
    }
    install::require_current(session).await?;
    let outcome = stop.interrupts(follow(store.clone(), table)).await.unwrap_or(Ok(()));
    let cleaned = clean_up(&store).await;
    outcome.and(cleaned.map_err(Into::into))
}

async fn clean_up(store: &Store) -> Result<(), Error> {
    if store.json("select rowcast._call('end_tails')::jsonb", &[]).await? {
        store.run("select rowcast._drop_everything() where rowcast._is_only_for_ended_tails()").await?;
    }
    Ok(())
}

async fn follow(store: Arc<Store>, table: &str) -> Outcome {
    let session = &store.session;
    let (routing, events, private_tables, slot): (Routing, _, _, String) =
        store.json("select rowcast._call('start_tail', $1)::jsonb", &[(&table, Type::TEXT)]).await?;

    let mut connection = Connection::connect_like(session, store.charset().await?).await?;
    setup::watching(&session.settings, connection.pid, connection.create_temporary_slot(&slot)).await?;
    let (printed, position) = watch::channel(Lsn::default());
    let stream = connection.stream(&slot, install::PUBLICATION, Lsn::default(), position).await?;
    output::note(&format!("Following {}. Press Ctrl-C to stop.", routing.name));

    secrets::load_mask().await;
    let mut reader = Reader::new(stream, Capture::of_one(routing, events, private_tables), store.clone(), None);
    let mut checks = std::pin::pin!(keep_checking(&store));
    let mut documents = Documents::new(store.clone(), Caller::Tail);
    let mut out = BufWriter::new(io::stdout());
    loop {
        let mut read = std::pin::pin!(reader.read());
        let mut captured = loop {
            documents.advance(|_, _| true);
            tokio::select! {
                captured = &mut read, if documents.has_room() => break captured?,
                () = documents.progressed() => {}
                () = tokio::time::sleep(Duration::from_millis(200)) => {}
                error = session.lost() => return Err(error.into()),
                Err(error) = &mut checks => return Err(error.into()),
            }
        };
        documents.accept(&mut captured);
        for routed in captured.events {
            out.write_all(&routed.event.body)?;
            out.write_all(b"\n")?;
        }
        out.flush()?;
        captured.boundary.map(|boundary| printed.send_replace(boundary.lsn));
    }
}

async fn keep_checking(store: &Store) -> Result<(), Error> {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        store.run("select rowcast._call('check_tail')").await?;
    }
}
