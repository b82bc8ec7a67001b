//! One table, and a mirror that applies its coalesced events as they arrive.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::database::Database;
use super::endpoint_record;
use super::world::lane;
use crate::delivery::{Report, Scheduler};
use crate::endpoint::{Fault, Receipt};
use crate::model::*;
use crate::store::{Config, Limit};

const KEYS: i64 = 4;

#[derive(Clone, Debug)]
enum Step {
    Write { key: i64, keeps_large: bool },
    Delete(i64),
    ChangeKey(i64, i64),
    Truncate,
    Read(usize),
    Confirm,
    Save,
    Pause(bool),
    Coalesce(bool),
    Limit(Option<u64>),
    Outage,
    Crash,
}

#[derive(Default)]
struct World {
    now: Micros,
    table: BTreeMap<i64, Value>,
    wal: Vec<Arc<Event>>,
    read: usize,
    database: Database,
    config: Config,
    scheduler: Scheduler,
    flight: VecDeque<Vec<Outgoing>>,
    arrived: Vec<Value>,
}

impl World {
    fn new() -> Self {
        let config = Config { endpoints: vec![endpoint_record(0, 3)], storage_left: i64::MAX, ..Config::default() };
        let mut world = Self { config, ..Self::default() };
        [Step::Coalesce(true), Step::Crash].into_iter().for_each(|step| world.step(step));
        world
    }

    fn log(&mut self, word: &str, mut body: Value) {
        body["control_number"] = (self.wal.len() + 1).into();
        body["event"] = format!("s.t.{word}").into();
        self.wal.push(Arc::new(crate::model::tests::event(body)));
    }

    fn write(&mut self, id: i64, keeps_large: bool) {
        let (key, mut data) = (json!({"id": id}), json!({"id": id, "v": self.wal.len(), "large": self.wal.len()}));
        let Some(row) = self.table.get_mut(&id) else {
            self.table.insert(id, data.clone());
            return self.log("created", json!({"key": key, "data": data}));
        };
        let unavailable = Vec::from_iter(keeps_large.then_some("large"));
        unavailable.iter().for_each(|name| _ = data.as_object_mut().unwrap().remove(*name));
        row.as_object_mut().unwrap().extend(data.as_object().unwrap().clone());
        self.log("updated", json!({"key": key, "data": data, "unavailable": unavailable}));
    }

    fn step(&mut self, step: Step) {
        self.now += SECOND / 10;
        match step {
            Step::Write { key, keeps_large } => self.write(key, keeps_large),
            Step::Delete(id) if self.table.remove(&id).is_some() => {
                self.log("deleted", json!({"key": {"id": id}, "data": {"id": id}, "unavailable": ["v", "large"]}));
            }
            Step::ChangeKey(from, to) if self.table.contains_key(&from) && !self.table.contains_key(&to) => {
                let mut row = self.table.remove(&from).unwrap();
                row["id"] = to.into();
                self.log("updated", json!({"key": {"id": to}, "old_key": {"id": from}, "data": row}));
                self.table.insert(to, row);
            }
            Step::Delete(_) | Step::ChangeKey(..) => {}
            Step::Truncate => {
                self.table.clear();
                self.log("truncated", json!({"key": null}));
            }
            Step::Read(count) => self.read(count),
            Step::Confirm => self.confirm(),
            Step::Save => self.database.save(self.scheduler.take_save(self.now), self.now),
            Step::Pause(paused) => self.config.endpoints[0].paused = paused,
            Step::Coalesce(is_on) => self.config.endpoints[0].destination.as_mut().unwrap().coalesces = is_on,
            Step::Limit(events) => self.config.limits = events.map(limit).into_iter().collect(),
            Step::Outage => self.reconnect(),
            Step::Crash => {
                let Database { checkpoint, lanes, .. } = &self.database;
                self.scheduler = Scheduler::new(*checkpoint, lanes.values().cloned().collect(), Vec::new());
                self.read = checkpoint.lsn.0 as usize;
                self.reconnect();
            }
        }
        self.config.merged_lanes = Vec::from_iter((!self.database.merged.is_empty()).then_some(lane(0, 0)));
        self.config.retries_due.clone_from(&self.config.merged_lanes);
        self.scheduler.configure(&self.config, self.now);
        loop {
            self.scheduler.dispatch(self.now, |_, batch| self.flight.push_back(batch));
            let Some(load) = self.scheduler.wanted_load(self.now) else { break };
            self.scheduler.load(self.database.load(load, self.now));
        }
    }

    fn read(&mut self, count: usize) {
        let routed = |event: &Arc<Event>| Routed { lane: lane(0, 0), event: event.clone(), defect: None };
        let events: Vec<_> = self.wal.iter().skip(self.read).take(count).map(routed).collect();
        self.read += events.len();
        // Only every fifth change ends a transaction, so that a crash has some to read again.
        let ended = self.read - self.read % 5;
        let boundary =
            Boundary { lsn: Lsn(ended as u64), control_number: ControlNumber(ended as i64), ..Boundary::default() };
        self.scheduler.accept(Captured { events, boundary: Some(boundary), ..Captured::default() }, self.now);
    }

    fn confirm(&mut self) {
        let Some(batch) = self.flight.pop_front() else { return };
        self.arrived.extend(batch.iter().map(|it| serde_json::from_slice::<Value>(&it.event.body).unwrap()));
        self.report(Report::Settled(Receipt::of_all(batch.len(), Ok(()))));
    }

    fn reconnect(&mut self) {
        self.flight.clear();
        self.report(Report::Disconnected(Some(Fault("down".into()))));
        self.report(Report::Connected { capacity: usize::MAX });
    }

    fn report(&mut self, report: Report) {
        self.scheduler.report(EndpointId(0), report, self.now, |_| {});
    }

    fn finish(&mut self) {
        [Step::Limit(None), Step::Pause(false), Step::Read(usize::MAX)].into_iter().for_each(|step| self.step(step));
        for _ in 0..=self.wal.len() + 1 {
            [Step::Confirm, Step::Save].into_iter().for_each(|step| self.step(step));
        }
    }

    fn mirror(&self) -> BTreeMap<i64, Value> {
        let mut rows = BTreeMap::<_, Value>::new();
        for event in &self.arrived {
            event["old_key"]["id"].as_i64().and_then(|id| rows.remove(&id));
            match (event["key"]["id"].as_i64(), event["event"] == "s.t.deleted") {
                (None, _) => rows.clear(),
                (Some(id), true) => drop(rows.remove(&id)),
                (Some(id), false) => {
                    let row = rows.entry(id).or_insert_with(|| json!({})).as_object_mut().unwrap();
                    row.extend(event["data"].as_object().unwrap().clone());
                }
            }
        }
        rows
    }
}

fn limit(events: u64) -> Limit {
    let (id, entity_id, description) = (LimitId(1), Some(EntityId(0)), String::new());
    Limit { id, entity_id, endpoint_id: None, events, per: SECOND, delays: true, description }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        40 => (0..KEYS, any::<bool>()).prop_map(|(key, keeps_large)| Step::Write { key, keeps_large }),
        5 => (0..KEYS).prop_map(Step::Delete),
        5 => (0..KEYS, 0..KEYS).prop_map(|(from, to)| Step::ChangeKey(from, to)),
        1 => Just(Step::Truncate),
        15 => (1..10usize).prop_map(Step::Read),
        12 => Just(Step::Confirm),
        12 => Just(Step::Save),
        3 => any::<bool>().prop_map(Step::Pause),
        3 => prop::bool::weighted(0.7).prop_map(Step::Coalesce),
        2 => prop::option::of(1..4u64).prop_map(Step::Limit),
        1 => Just(Step::Outage),
        1 => Just(Step::Crash),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_mirror_of_coalesced_events_equals_the_table(steps in prop::collection::vec(step(), 1..150)) {
        let (mut world, may_repeat) = (World::new(), steps.iter().any(|step| matches!(step, Step::Crash)));
        steps.into_iter().for_each(|step| world.step(step));
        world.finish();
        prop_assert_eq!(world.mirror(), world.table);
        prop_assert!(world.database.merged.is_empty() && world.database.backlog.is_empty());
        let changes: u64 = world.arrived.iter().map(|event| event["coalesced"].as_u64().unwrap_or(1)).sum();
        prop_assert!(changes == world.wal.len() as u64 || (may_repeat && changes > world.wal.len() as u64));
    }
}

#[test]
fn a_paused_lane_holds_an_event_for_each_row_also_of_what_waited_before() {
    let mut world = World::new();
    [Step::Coalesce(false), Step::Pause(true)].into_iter().for_each(|step| world.step(step));
    for round in 0..100 {
        let write = Step::Write { key: round % KEYS, keeps_large: false };
        [write, Step::Read(1), Step::Save, Step::Coalesce(round > 50)].into_iter().for_each(|step| world.step(step));
    }
    world.finish();
    assert_eq!((world.arrived.len() as i64, world.mirror()), (KEYS, world.table));
}
