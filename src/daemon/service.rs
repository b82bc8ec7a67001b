//! The daemon's side of systemd: readiness, the status line, the watchdog and the stop signal.

use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::postgres::one_line;

/// Each call that sets the status also feeds the watchdog, and is made only when a step has completed:
/// a round of the main loop with the database, a look at the lock, or a failed attempt to connect.
pub struct Service {
    status: String,
}

impl Service {
    /// Ready before anything is connected, so that systemd never gives up on a slow or absent server.
    pub fn ready() -> Self {
        notify(&[NotifyState::Ready, NotifyState::Status("starting")]);
        Self { status: String::new() }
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
        let changed = self.status != status;
        if changed {
            status.clone_into(&mut self.status);
            notify(&[NotifyState::Status(&one_line(status))]);
        }
        notify(&[NotifyState::Watchdog]);
        changed
    }

    pub fn stopping(&self) {
        notify(&[NotifyState::Stopping]);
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
