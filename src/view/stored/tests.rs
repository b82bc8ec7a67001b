//! A stored event must come out of a lane's activations as its change would have come out of the stream.

use std::cell::Cell;

use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::model::{Context, ControlNumber, Operation, Transaction};
use crate::view::value::Shape;
use crate::view::{Change, Entity, Layout, Projection, Renderer};

const COLUMNS: [&str; 4] = ["id", "company", "status", "note"];
const TEXT: Oid = 25;

fn routing(routes: &serde_json::Value, excluded: &str) -> Routing {
    let column = |name| json!({"name": name, "type_oid": TEXT, "generated": false, "excluded": name == excluded});
    let field = |name, column| json!({"name": name, "column": column, "type_oid": TEXT});
    serde_json::from_value(json!({
        "name": "s.t", "category": "s", "source": "my \"shop\"", "version": 1, "legal_entity_column": "company",
        "columns": COLUMNS.map(column), "routes": routes,
        "pinned": [{"version": 2, "fields": [field("orderId", "id"), field("state", "status")]}],
    }))
    .unwrap()
}

type Texts = [Option<&'static str>; 4];

fn streamed(routing: Routing, old: Option<Texts>, new: Option<Texts>) -> Option<Arc<Event>> {
    let columns = COLUMNS.map(|name| Column { name: name.into(), type_oid: TEXT, in_identity: true });
    let current = Projection::following(&routing, &columns, &[0]);
    let layout = Layout {
        pads_legal_entity: false,
        skips_unchanged: false,
        columns: COLUMNS.iter().map(|&name| (name.into(), Arc::new(Shape::Text))).collect(),
        pinned: vec![(2, current.pinned(&routing.pinned[0], &columns))],
        current,
        legal_entity: Some(Some(1)),
        warned_of_bad_text: Cell::new(false),
    };
    let operation = match (old, new) {
        (None, _) => Operation::Insert,
        (_, None) => Operation::Delete,
        _ => Operation::Update,
    };
    let [old, new] = [old, new].map(|row| row.map(|texts| texts.into_iter().map(owner_named).collect()));
    let (mut renderer, mut out) = (Renderer::default(), Vec::new());
    renderer.begin(Transaction { id: 7, committed_at: 1 << 50, ..Transaction::default() });
    renderer.context = Context { correlation_id: Some("c\n".into()), acting_user: None, chain_depth: Some(2) };
    let change = Change { layout: &layout, operation, old, old_is_full: true, new, key_was_taken: false };
    Entity::new(routing).change(ControlNumber(1), &change, &mut renderer, &mut out);
    out.pop().map(|routed| routed.event)
}

fn everything() -> serde_json::Value {
    json!([{"event": "created"}, {"event": "updated"}, {"event": "deleted"}])
}

fn changes() -> impl Strategy<Value = (Option<Texts>, Option<Texts>)> {
    let among = |texts: &'static [&'static str]| prop::option::weighted(0.8, prop::sample::select(texts));
    let id = prop::sample::select(&["1", "2"][..]).prop_map(Some);
    let row = (id, among(&["us", "de"]), among(&["open", "paid"]), among(&["a", "\"é\\\t"])).prop_map(Texts::from);
    let row = prop::option::weighted(0.8, row);
    (row.clone(), row).prop_filter("a change has a row", |(old, new)| old.or(*new).is_some())
}

fn routes() -> impl Strategy<Value = serde_json::Value> {
    let event = prop::sample::select(&["created", "updated", "deleted"][..]);
    let legal_entity = prop::option::of(prop::sample::select(&["us", "de"][..]));
    let route = (event, legal_entity, prop::option::of(Just(2)), any::<[bool; 2]>()).prop_map(
        |(event, legal_entity, version, [is_filtered, is_watching])| {
            let conditions = Vec::from_iter(is_filtered.then(|| json!({"column": "status", "others": ["\"paid\""]})));
            let watch = Vec::from_iter((is_watching && event == "updated").then_some("status"));
            json!({"event": event, "legal_entity": legal_entity, "version": version, "conditions": conditions, "watch": watch})
        },
    );
    prop::collection::vec(route, 1..5).prop_map(Into::into)
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn a_replayed_event_is_what_the_stream_would_have_given((old, new) in changes(), routes in routes()) {
        let kept = streamed(routing(&everything(), ""), old, new).unwrap();
        let read_back = Arc::new(Event::parse(&kept.body).unwrap());
        prop_assert_eq!(&Event { former_legal_entity: None, ..(*kept).clone() }, &*read_back);

        let selection = Selection { routing: routing(&routes, ""), layouts: HashMap::new() };
        let expected = streamed(routing(&routes, ""), old, new).map(|event| event.body.clone());
        for stored in [kept, read_back] {
            let replayed = match selection.apply(&stored) {
                Verdict::Send(event) => Some(event.body.clone()),
                Verdict::NotSelected => None,
                Verdict::Defect(cause) => panic!("{cause}"),
            };
            prop_assert_eq!(&replayed, &expected);
        }
    }

    #[test]
    fn a_concealed_event_is_what_the_stream_would_have_given((old, new) in changes()) {
        let kept = streamed(routing(&everything(), ""), old, new).unwrap();
        let concealment = Concealment { excluded: &["note".into()], masks: None, erases: false };
        let concealed = concealment.apply(&kept).unwrap().unwrap();
        prop_assert!(!String::from_utf8_lossy(&concealed.body).contains("note"));
        // An update of that column alone would have given no event at all.
        if let Some(expected) = streamed(routing(&everything(), "note"), old, new) {
            prop_assert_eq!(&concealed, &*expected);
        }
    }
}
