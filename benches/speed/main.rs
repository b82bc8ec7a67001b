//! What `scripts/bench` runs. docs/performance.md gives the method.

#[path = "../../tests/rowcast/support/mod.rs"]
pub mod support;

mod application;
mod backfill;
mod backlog;
mod binaries;
mod calls;
mod catching_up;
mod ceiling;
mod console;
mod documents;
mod drain;
mod latency;
mod migration;
mod order;
mod privacy;
mod report;
mod rig;
mod workloads;

use clap::Parser;

use self::report::Bench;

fn main() {
    let bench = &Bench::parse();
    drain::each_kind(bench);
    catching_up::each_connection(bench);
    backfill::into_noop(bench);
    drain::each_workload(bench);
    drain::ten_times(bench);
    migration::debezium_format(bench);
    migration::idle_databases(bench);
    backlog::spill_and_drain(bench);
    order::merged_drain(bench);
    order::transaction_fields(bench);
    order::coalescing(bench);
    order::scheduled(bench);
    documents::all_documents(bench);
    documents::changed_orders(bench);
    documents::commit_to_consumer(bench);
    privacy::costs(bench);
    privacy::search(bench);
    privacy::pattern(bench);
    latency::commit_to_consumer(bench);
    latency::first_event(bench);
    application::activation(bench);
    application::raise(bench);
    application::partition(bench);
    calls::each_interface(bench);
    console::each_page(bench);
}
