//! Property tests of `Delivery` against a model of the WAL, the store and one endpoint.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::json;

use super::window::BUCKETS;
use super::{Delivery, Load, Loaded, Report};
use crate::endpoint::{Fault, Receipt};
use crate::model::*;
use crate::store::{Batch, LaneRecord, Limit, Orders, WindowRecord, batch};

const ENDPOINT: EndpointId = EndpointId(1);
const ENTITIES: i64 = 3;

#[derive(Clone, Debug)]
enum Step {
    /// One transaction, with an event for each of these entities.
    Commit(Vec<i64>),
    /// Reads this many events, which may end inside a transaction.
    Read(usize),
    Pass(Micros),
    Confirm,
    Save,
    Pause(bool),
    SetLimit {
        entity: Option<i64>,
        events: u64,
        per: Micros,
    },
    RemoveLimits,
    Outage,
    Stop,
    Crash,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let limit = (prop::option::of(0..ENTITIES), 1..12u64, prop::sample::select(vec![SECOND / 10, SECOND, 5 * SECOND]));
    let step = prop_oneof![
        6 => prop::collection::vec(0..ENTITIES, 1..12).prop_map(Step::Commit),
        8 => (1..20usize).prop_map(Step::Read),
        8 => prop_oneof![0..20 * MILLISECOND, 0..SECOND, 0..3 * SECOND].prop_map(Step::Pass),
        8 => Just(Step::Confirm),
        5 => Just(Step::Save),
        1 => prop::bool::weighted(0.3).prop_map(Step::Pause),
        2 => limit.prop_map(|(entity, events, per)| Step::SetLimit { entity, events, per }),
        2 => prop::sample::select(vec![Step::RemoveLimits, Step::Outage, Step::Outage, Step::Stop, Step::Stop, Step::Crash]),
    ];
    prop::collection::vec(step, 1..150)
}

/// An attempt as the limits must count it.
struct Attempt {
    entity: i64,
    /// The limits that existed when it was sent or was in flight.
    limits: Vec<LimitId>,
    settled_at: Option<Micros>,
}

#[derive(Default)]
struct Database {
    checkpoint: Boundary,
    lanes: HashMap<LaneId, LaneRecord>,
    windows: HashMap<LimitId, WindowRecord>,
    backlog: Vec<Batch>,
}

struct World {
    now: Micros,
    /// The entity of each event, numbered from 1, and whether it ends its transaction.
    wal: Vec<(i64, bool)>,
    read: usize,
    database: Database,
    orders: Orders,
    limits_made: i64,
    delivery: Delivery,
    flight: VecDeque<Vec<i64>>,
    attempts: Vec<Attempt>,
    /// The attempts as the last save knew them. A crash forgets the rest.
    saved_attempts: Vec<Option<Micros>>,
    arrivals: Vec<i64>,
    may_repeat: bool,
}

impl World {
    fn new(max_in_flight: usize) -> Self {
        let endpoint = json!({"id": 1, "paused": false, "max_in_flight": max_in_flight, "name": "e", "url": "", "options": {},
                              "on_unroutable": "log", "identity": "", "listens": false, "bundle_size": 1, "secret_cache": 0});
        let mut world = Self {
            now: SECOND,
            wal: Vec::new(),
            read: 0,
            database: Database::default(),
            orders: Orders { endpoints: vec![serde_json::from_value(endpoint).unwrap()], ..Orders::default() },
            limits_made: 0,
            delivery: Delivery::new(Boundary::default(), Vec::new(), Vec::new()),
            flight: VecDeque::new(),
            attempts: Vec::new(),
            saved_attempts: Vec::new(),
            arrivals: Vec::new(),
            may_repeat: false,
        };
        world.start();
        world
    }

    fn start(&mut self) {
        let Database { checkpoint, lanes, windows, .. } = &self.database;
        self.delivery =
            Delivery::new(*checkpoint, lanes.values().cloned().collect(), windows.values().cloned().collect());
        self.read = checkpoint.control_number.0 as usize;
        self.delivery.obey(&self.orders);
        self.report(Report::Connected { capacity: usize::MAX });
    }

    fn report(&mut self, report: Report) {
        self.delivery.report(ENDPOINT, report, self.now, |_| {});
    }

    fn entity(&self, number: i64) -> i64 {
        self.wal[number as usize - 1].0
    }

    fn step(&mut self, step: Step) {
        match step {
            Step::Commit(entities) => {
                self.wal.extend(entities.iter().enumerate().map(|(at, &it)| (it, at + 1 == entities.len())))
            }
            Step::Read(count) => self.read(count),
            Step::Pass(time) => self.now += time,
            Step::Confirm => self.confirm(),
            Step::Save => self.save(),
            Step::Pause(paused) => self.orders.endpoints[0].paused = paused,
            Step::SetLimit { entity, events, per } => self.set_limit(entity.map(EntityId), events, per),
            Step::RemoveLimits => self.orders.limits.clear(),
            Step::Outage => {
                self.lose_flight();
                self.report(Report::Disconnected(Some(Fault("down".into()))));
                self.report(Report::Connected { capacity: usize::MAX });
            }
            Step::Stop => {
                while !self.flight.is_empty() {
                    self.confirm();
                }
                self.save();
                self.start();
            }
            Step::Crash => {
                self.lose_flight();
                self.attempts.truncate(self.saved_attempts.len());
                self.attempts
                    .iter_mut()
                    .zip(&self.saved_attempts)
                    .for_each(|(attempt, saved)| attempt.settled_at = *saved);
                let windows = &self.database.windows;
                self.orders.limits.retain(|limit| windows.contains_key(&limit.id));
                self.start();
            }
        }
        self.delivery.obey(&self.orders);
        self.pump();
    }

    fn set_limit(&mut self, entity_id: Option<EntityId>, events: u64, per: Micros) {
        if let Some(limit) =
            self.orders.limits.iter_mut().find(|limit| (limit.entity_id, limit.per) == (entity_id, per))
        {
            limit.events = events;
            return;
        }
        self.limits_made += 1;
        let id = LimitId(self.limits_made);
        self.orders.limits.push(Limit {
            id,
            entity_id,
            endpoint_id: None,
            events,
            per,
            delays: true,
            description: String::new(),
        });
        self.attempts
            .iter_mut()
            .filter(|attempt| attempt.settled_at.is_none())
            .for_each(|attempt| attempt.limits.push(id));
    }

    fn read(&mut self, count: usize) {
        let mut captured = Captured::default();
        for &(entity, ends_transaction) in self.wal.iter().skip(self.read).take(count) {
            self.read += 1;
            let body =
                json!({"control_number": self.read, "event": "e", "category": "c", "time": "2027-01-02T00:00:00Z"});
            let event = Arc::new(Event::parse(body.to_string().as_bytes()).unwrap());
            if ends_transaction {
                captured.boundary =
                    Some(Boundary { lsn: Lsn(self.read as u64), control_number: event.number, routing_version: 0 });
            }
            captured.events.push(Routed {
                lane: LaneId { endpoint_id: ENDPOINT, entity_id: EntityId(entity) },
                event,
                defect: None,
            });
        }
        self.delivery.accept(captured, self.now);
    }

    fn confirm(&mut self) {
        let Some(batch) = self.flight.pop_front() else { return };
        let in_flight = self.attempts.iter_mut().filter(|attempt| attempt.settled_at.is_none());
        in_flight.take(batch.len()).for_each(|attempt| attempt.settled_at = Some(self.now));
        self.report(Report::Settled(Receipt { settled: batch.len(), ..Receipt::default() }));
        self.arrivals.extend(batch);
    }

    fn lose_flight(&mut self) {
        self.flight.clear();
        self.attempts.iter_mut().for_each(|attempt| _ = attempt.settled_at.get_or_insert(self.now));
        self.may_repeat = true;
    }

    fn save(&mut self) {
        let (save, database) = (self.delivery.take_save(self.now), &mut self.database);
        database.checkpoint = save.checkpoint.unwrap_or(database.checkpoint);
        database.backlog.extend(save.batches);
        database.lanes.extend(save.lanes.into_iter().map(|record| (record.lane, record)));
        database.windows.extend(save.windows.into_iter().map(|record| (record.limit_id, record)));
        database.backlog.retain(|batch| batch.last_number > database.lanes[&batch.lane].delivered_through);
        self.saved_attempts = self.attempts.iter().map(|attempt| attempt.settled_at.or(Some(self.now))).collect();
    }

    /// Sends all that can be sent, and checks each send against the limits.
    fn pump(&mut self) {
        loop {
            let mut batches = Vec::new();
            self.delivery.dispatch(self.now, |_, batch| {
                batches.push(batch.iter().map(|sent| sent.event.number.0).collect::<Vec<_>>())
            });
            for &number in batches.iter().flatten() {
                let entity = self.entity(number);
                assert!(!self.is_limited(entity, 0), "event {number} exceeds a limit");
                self.attempts.push(Attempt {
                    entity,
                    limits: self.orders.limits.iter().map(|limit| limit.id).collect(),
                    settled_at: None,
                });
            }
            self.flight.extend(batches);
            let Some(Load::Backlog { lane, after, .. }) = self.delivery.wanted_load() else { return };
            let stored = self.database.backlog.iter().filter(|batch| batch.lane == lane).map(|batch| &*batch.payload);
            self.delivery.load(lane, Loaded::Backlog(batch::unpack(stored, after, 200).unwrap()));
        }
    }

    /// Whether some limit of the entity is full, with its window stretched by this many buckets.
    fn is_limited(&self, entity: i64, stretch: Micros) -> bool {
        let applies = |limit: &Limit, entity| limit.entity_id.is_none_or(|scope| scope.0 == entity);
        self.orders.limits.iter().filter(|limit| applies(limit, entity)).any(|limit| {
            let since = self.now - limit.per - stretch * limit.per / BUCKETS;
            let counted = self
                .attempts
                .iter()
                .filter(|attempt| attempt.limits.contains(&limit.id) && applies(limit, attempt.entity));
            counted.filter(|attempt| attempt.settled_at.is_none_or(|at| at > since)).count() as u64 >= limit.events
        })
    }

    fn assert_no_lane_waits_with_room(&self) {
        if self.flight.is_empty() && !self.orders.endpoints[0].paused {
            for number in (1..=self.read as i64).filter(|number| !self.arrivals.contains(number)) {
                assert!(self.is_limited(self.entity(number), 1), "event {number} waits although its limits have room");
            }
        }
    }

    fn finish(&mut self) {
        for step in [Step::RemoveLimits, Step::Pause(false), Step::Read(usize::MAX)] {
            self.step(step);
        }
        while !self.flight.is_empty() {
            self.step(Step::Confirm);
        }
        self.save();
    }
}

proptest! {
    #![proptest_config(crate::seeded(1500))]

    #[test]
    fn limits_hold_lanes_stay_in_order_and_none_waits_with_room(steps in steps(), max_in_flight in prop_oneof![Just(1usize), 2..40usize]) {
        let mut world = World::new(max_in_flight);
        for step in steps {
            world.step(step);
            world.assert_no_lane_waits_with_room();
        }
        world.finish();

        let mut lanes: BTreeMap<i64, Vec<i64>> = BTreeMap::new();
        for &number in &world.arrivals {
            let lane = lanes.entry(world.entity(number)).or_default();
            if !(world.may_repeat && lane.contains(&number)) {
                lane.push(number);
            }
        }
        for entity in 0..ENTITIES {
            let written: Vec<_> = (1..=world.wal.len() as i64).filter(|&number| world.entity(number) == entity).collect();
            prop_assert_eq!(lanes.remove(&entity).unwrap_or_default(), written);
        }
        prop_assert!(world.database.backlog.is_empty());
        prop_assert_eq!(world.database.checkpoint.control_number.0, world.wal.len() as i64);
    }

    #[test]
    fn a_whole_endpoint_is_in_order_while_no_lane_waits(steps in steps(), max_in_flight in 1..10usize) {
        let mut world = World::new(max_in_flight);
        for step in steps {
            if matches!(step, Step::Commit(_) | Step::Read(_) | Step::Confirm | Step::Save | Step::Stop) {
                world.step(step);
            }
        }
        world.finish();
        prop_assert_eq!(world.arrivals, (1..=world.wal.len() as i64).collect::<Vec<_>>());
    }
}

#[test]
fn a_bulk_load_does_not_starve_a_quiet_entity_under_a_shared_limit() {
    let mut world = World::new(100);
    let limit = Step::SetLimit { entity: None, events: 1, per: SECOND };
    for step in [limit, Step::Commit(vec![0; 50]), Step::Commit(vec![1, 1]), Step::Read(52), Step::Save] {
        world.step(step);
    }
    for _ in 0..6 {
        world.step(Step::Confirm);
        world.step(Step::Pass(SECOND));
    }
    assert_eq!(world.arrivals, [1, 2, 51, 3, 52, 4]);
}
