//! The scheduler's cost follows the lanes and endpoints that have work.

use super::active_set::VISITS;
use super::simulation::{endpoint_record, event};
use super::{Report, Scheduler};
use crate::endpoint::Receipt;
use crate::model::*;
use crate::store::{Config, Limit};

const BUSY: LaneId = LaneId { endpoint_id: EndpointId(0), entity_id: EntityId(0) };

/// All that the daemon asks while one event goes down each of the lanes, and is saved.
fn turn(scheduler: &mut Scheduler, config: &Config, lanes: &[LaneId], now: Micros) {
    scheduler.configure(config, now);
    scheduler.forget_retries();
    let routed = |&lane| Routed { lane, event: event(ControlNumber(now), now), defect: None };
    scheduler.accept(Captured { events: lanes.iter().map(routed).collect(), ..Captured::default() }, now);
    let (mut sent, mut confirmed) = (Vec::new(), 0);
    // Among many busy endpoints, each has only its share in flight.
    while confirmed == 0 || !scheduler.nothing_in_flight() {
        for (id, count) in sent.drain(..) {
            scheduler.report(id, Report::Settled(Receipt::of_all(count, Ok(()))), now, |_| confirmed += 1);
        }
        scheduler.dispatch(now, |id, batch| sent.push((id, batch.len())));
        assert!(confirmed > 0 || !scheduler.nothing_in_flight());
    }
    scheduler.dispatch(now, |_, _| panic!("all was sent"));
    assert!(scheduler.has_room() && !scheduler.wants_save() && scheduler.is_past(BUSY, ControlNumber(now)));
    assert!(scheduler.wanted_load(now).is_none() && scheduler.wake_at().is_none());
    scheduler.take_save(now);
    assert_eq!(scheduler.trouble(), None);
}

/// Every lane has carried an event before. Half of the idle ones belong to the busy lane's endpoint.
fn visits_in_a_turn(idle_endpoints: usize, idle_lanes: usize) -> usize {
    let limit = Limit {
        id: LimitId(1),
        entity_id: None,
        endpoint_id: None,
        events: u64::MAX,
        per: SECOND,
        delays: true,
        description: String::new(),
    };
    let mut endpoints: Vec<_> = (0..=idle_endpoints).map(|id| endpoint_record(id, usize::MAX)).collect();
    // Its events wait in the backlog.
    endpoints.iter_mut().skip(1).take(1).for_each(|endpoint| endpoint.paused = true);
    let config = Config { endpoints, limits: vec![limit], storage_left: i64::MAX, ..Config::default() };
    let mut scheduler = Scheduler::default();
    for endpoint in &config.endpoints {
        scheduler.report(endpoint.id, Report::Connected { capacity: usize::MAX }, 0, |_| {});
    }
    let lane = |index: usize| {
        let endpoint = if index.is_multiple_of(2) { 0 } else { 1 + index / 2 % idle_endpoints };
        LaneId { endpoint_id: EndpointId(endpoint as i64), entity_id: EntityId(index as i64) }
    };
    turn(&mut scheduler, &config, &(0..=idle_lanes).map(lane).collect::<Vec<_>>(), SECOND);

    VISITS.set(0);
    turn(&mut scheduler, &config, &[BUSY], 2 * SECOND);
    VISITS.get()
}

#[test]
fn idle_lanes_and_endpoints_add_nothing_to_a_turn() {
    let alone = visits_in_a_turn(0, 0);
    assert!(alone > 0);
    assert_eq!(visits_in_a_turn(200, 10_000), alone);
}
