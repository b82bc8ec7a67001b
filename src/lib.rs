//! rowcast turns PostgreSQL changes into events. The product is the binary and its SQL API. A program with a kind of
//! endpoint of its own uses [`endpoint`] and [`cli::main`]; the rest is public only for tests, benchmarks and fuzzing.
//!
//! Each group imports only from those below it.

pub mod cli;

pub mod console;
pub mod daemon;
pub mod doctor;

pub mod read;

pub mod capture;
pub mod delivery;
pub mod inbound;

pub mod endpoint;
pub mod wal;

pub mod store;

pub mod format;
pub mod metrics;
pub mod postgres;
pub mod view;

pub mod model;
mod tls;

mod blocking;

#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}
