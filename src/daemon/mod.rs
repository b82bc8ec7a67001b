//! `rowcast run`: connects, waits to lead, leads until something fails, and starts again from what was saved.

mod acknowledger;
mod error;
mod monitor;
mod screening;
mod service;
mod term;
mod upkeep;

use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, Span};

pub use self::error::Error;
use self::error::Result;
use self::service::Service;
pub use self::service::Stop;
use self::term::Term;
use crate::capture::ReadError;
use crate::endpoint::secrets;
use crate::inbound::Listeners;
use crate::metrics::Metrics;
use crate::postgres::{self, Settings, within};
use crate::store::{Store, install};

const POLL: Duration = Duration::from_millis(500);
const CHECK_LIMIT: Duration = Duration::from_secs(30);
/// After a term of this length, the next failure is retried at once.
const SETTLED_TERM: Duration = Duration::from_secs(10);
const WRONG_PASSWORD: &str = "28P01";
const NO_SUCH_DATABASE: &str = "3D000";

/// Returns when stopped, or with an `Error::Configuration`. Everything else is retried for ever, and among several
/// databases so is one's wrong configuration.
pub async fn run(databases: &[Settings], listen: Option<&str>, stop: Stop) -> Result<()> {
    let metrics: Vec<_> = databases.iter().map(|_| Arc::new(Metrics::default())).collect();
    if let Some(address) = listen {
        monitor::start(address, databases.iter().cloned().zip(metrics.clone())).await?;
    }
    let (services, is_alone) = (Service::ready(databases.iter().map(|it| it.database.clone())), databases.len() == 1);
    let serve = |((settings, metrics), service): ((&Settings, _), _)| {
        let span = if is_alone { Span::none() } else { tracing::error_span!("run", database = %settings.database) };
        let daemon =
            Daemon { service, stop: stop.clone(), metrics, listeners: Listeners::default(), may_give_up: is_alone };
        daemon.run(settings.clone()).instrument(span)
    };
    let daemons: FuturesUnordered<_> = databases.iter().zip(metrics).zip(services).map(serve).collect();
    daemons.try_collect().await
}

fn is_wrong_configuration(error: &postgres::Error) -> bool {
    matches!(error, postgres::Error::Configuration(_))
        || matches!(error.code(), Some(WRONG_PASSWORD | NO_SUCH_DATABASE))
}

struct Daemon {
    service: Service,
    stop: Stop,
    metrics: Arc<Metrics>,
    listeners: Listeners,
    /// Once the settings have worked, a failure to log in is more likely a rotation or a restore in progress.
    may_give_up: bool,
}

impl Daemon {
    async fn run(mut self, settings: Settings) -> Result<()> {
        let (least, most) = (Duration::from_millis(100), Duration::from_secs(2));
        let backoff =
            ExponentialBuilder::new().with_min_delay(least).with_max_delay(most).with_jitter().without_max_times();
        let mut delays = backoff.build();
        loop {
            let started = Instant::now();
            match self.attempt(&settings).await {
                Ok(()) => delays = backoff.build(),
                Err(Error::Postgres(error)) if self.may_give_up && is_wrong_configuration(&error) => {
                    return Err(Error::Configuration(error.to_string()));
                }
                Err(stopped @ Error::Stopped(_)) => self.service.trouble(&stopped.to_string()),
                Err(error) => self.service.trouble(&format!("retrying: {error}")),
            }
            if started.elapsed() > SETTLED_TERM {
                delays = backoff.build();
            }
            if self.stop.interrupts(sleep(delays.next().unwrap_or(most))).await.is_none() {
                break;
            }
        }
        self.service.stopping();
        tracing::info!("stopped");
        Ok(())
    }

    async fn attempt(&mut self, settings: &Settings) -> Result<()> {
        let stop = self.stop.clone();
        let Some(store) = stop.interrupts(self.become_leader(settings)).await.transpose()? else { return Ok(()) };
        let outcome = async {
            let begun = Term::begin(store.clone(), self.metrics.clone(), &mut self.listeners);
            let Some(term) = stop.interrupts(begun).await.transpose()? else { return Ok(()) };
            term.run(&mut self.service, &stop).await
        };
        let outcome = outcome.await;
        self.listeners.end_term();
        let Err(error) = outcome else { return Ok(()) };
        // So that `status` can show it. If the session is what failed, there is nowhere to write.
        let _ = match &error {
            Error::Read(ReadError::Gap(_)) => timeout(POLL, store.report_gap(&error.to_string())).await,
            Error::Stopped(_) => Ok(Ok(())),
            _ => timeout(POLL, store.report_fault(Some(&error.to_string()))).await,
        };
        Err(error)
    }

    async fn become_leader(&mut self, settings: &Settings) -> Result<Arc<Store>> {
        let store = Store::connect(settings).await?;
        let check = || within(CHECK_LIMIT, install::require_current(&store.session));
        check().await?;
        within(CHECK_LIMIT, install::preflight(&store.session)).await?;
        self.may_give_up = false;
        secrets::load_mask().await;
        store.prepare_to_lead().await?;
        while !store.try_to_lead().await? {
            self.listeners.configure(&[]);
            self.service.status("standing by: another rowcast is the leader");
            sleep(POLL).await;
        }
        // The schema may have been upgraded while this daemon stood by.
        check().await?;
        while let Some(reason) = store.config(false).await?.stop_reason {
            self.listeners.configure(&[]);
            store.report_fault(None).await?;
            self.service.trouble(&Error::Stopped(reason).to_string());
            sleep(POLL).await;
        }
        Ok(Arc::new(store))
    }
}
