use crate::postgres;
use crate::view::mask::NoSecret;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Postgres(#[from] postgres::Error),
    /// Reading again would fail at the same place.
    #[error("part of the WAL cannot be decoded: {0}")]
    Gap(String),
    #[error(transparent)]
    NoSecret(#[from] NoSecret),
}
