//! The daemon's side of systemd: readiness, the status line, the watchdog and the stop signal.

use std::cell::RefCell;
use std::rc::Rc;

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::postgres::one_line;

pub const STREAMING: &str = "streaming";

/// Each call that sets the status also feeds the watchdog, and is made only when a step has completed:
/// a round of the main loop with the database, a look at the lock, or a failed attempt to connect.
pub struct Service {
    /// Each database's name and status.
    statuses: Rc<RefCell<Vec<(String, String)>>>,
    own: usize,
}

impl Service {
    /// One for each database. Ready before anything is connected, so that systemd never gives up on an absent server.
    pub fn ready(databases: impl Iterator<Item = String>) -> Vec<Self> {
        notify(&[NotifyState::Ready, NotifyState::Status("starting")]);
        let statuses: Vec<_> = databases.map(|name| (name, "starting".to_owned())).collect();
        let (count, statuses) = (statuses.len(), Rc::new(RefCell::new(statuses)));
        (0..count).map(|own| Self { statuses: statuses.clone(), own }).collect()
    }

    pub fn status(&mut self, status: &str) {
        if self.show(status) {
            tracing::info!("{status}");
        }
    }

    pub fn trouble(&mut self, status: &str) {
        if self.show(status) {
            tracing::warn!("{status}");
        }
    }

    /// Sets the status line without logging it, and returns whether it changed.
    pub fn show(&mut self, status: &str) -> bool {
        let statuses = &mut *self.statuses.borrow_mut();
        let changed = statuses[self.own].1 != status;
        if changed {
            status.clone_into(&mut statuses[self.own].1);
            notify(&[NotifyState::Status(&one_line(summary(statuses)))]);
        }
        notify(&[NotifyState::Watchdog]);
        changed
    }

    pub fn stopping(&self) {
        notify(&[NotifyState::Stopping]);
    }
}

fn summary(statuses: &[(String, String)]) -> String {
    let others: Vec<_> = statuses.iter().filter(|(_, status)| status != STREAMING).collect();
    match (statuses, others.first()) {
        ([(_, only)], _) => only.clone(),
        (all, None) => format!("{STREAMING} {} databases", all.len()),
        (all, Some((name, status))) => {
            format!("{STREAMING} {} of {} databases; {name}: {status}", all.len() - others.len(), all.len())
        }
    }
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}

/// SIGTERM, SIGINT or SIGHUP.
#[derive(Clone)]
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub fn on_signal() -> std::io::Result<Self> {
        let (sender, receiver) = watch::channel(false);
        for kind in [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()] {
            let (mut signals, sender) = (signal(kind)?, sender.clone());
            tokio::spawn(async move {
                signals.recv().await;
                sender.send_replace(true);
            });
        }
        Ok(Self(receiver))
    }

    pub async fn requested(&self) {
        let _ = self.0.clone().wait_for(|stop| *stop).await;
    }

    /// Runs `work`, or drops it and returns `None` when told to stop.
    pub async fn interrupts<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.requested() => None,
            outcome = work => Some(outcome),
        }
    }
}
