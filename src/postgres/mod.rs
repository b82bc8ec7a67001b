//! Reaching PostgreSQL: libpq's settings, TLS, and the one dialer for SQL and replication connections.

pub mod conninfo;
mod dial;
mod error;
mod keywords;
mod lease;
mod pgpass;
mod require_auth;
mod session;
mod settings;
mod setup;
mod tls;

pub use dial::{Server, Transport, dial};
pub use error::{CANCELED, DENIED, Error, LOCK_NOT_AVAILABLE, Result, ServerError, one_line, within};
pub use lease::Lease;
pub use session::Session;
pub use settings::{ChannelBinding, Settings};
pub use setup::{LoggedIn, Purpose, pooled};

pub use crate::tls::crypto_provider;
