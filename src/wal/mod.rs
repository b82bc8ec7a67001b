//! The replication connection, which tokio-postgres lacks, and the pgoutput messages that it carries.

pub mod charset;
mod connection;
mod login;
mod pacing;
pub mod pgoutput;
mod query;
mod stream;
mod wire;

pub use connection::Connection;
pub use query::{Querier, TextRow};
pub use stream::{Item, Stream};
pub use wire::POSTGRES_EPOCH;
