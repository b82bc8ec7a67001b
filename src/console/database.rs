//! One of the console's databases, and its sessions.

use std::sync::{Mutex, PoisonError};

use crate::postgres::{Result, Settings};
use crate::store::api::Api;

const IDLE_SESSIONS: usize = 2;

pub struct Database {
    pub settings: Settings,
    idle: Mutex<Vec<Api>>,
}

impl Database {
    pub fn new(settings: Settings) -> Self {
        Self { settings, idle: Mutex::default() }
    }

    /// A session for one request, so that a slow action holds up no page.
    pub async fn lend(&self) -> Result<Api> {
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        if let Some(api) = idle.filter(|api| !api.session.is_closed()) {
            return Ok(api);
        }
        let api = Api::connect(&self.settings).await?;
        // Compiling a page's query would take longer than running it.
        api.session.batch_execute("set jit = off").await?;
        Ok(api)
    }

    pub fn give_back(&self, api: Api) {
        let idle = &mut *self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        idle.push(api);
        idle.truncate(IDLE_SESSIONS);
    }
}
