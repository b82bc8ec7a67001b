//! Makes one event of two that follow each other on a row.
//!
//! Invariant: a mirror that applies the merged event ends as if it had applied both.

use super::body::Body;
use crate::model::{Event, Kind};
use crate::view::select::owner_named;

/// `None` if the two must stay apart.
pub fn merge(earlier: &Event, later: &Event) -> Option<Event> {
    let is_one_row = earlier.key()? == later.key()?
        && (earlier.version, &earlier.legal_entity) == (later.version, &later.legal_entity)
        && earlier.entity() == later.entity();
    if !is_one_row || !stays_in_place(earlier) || !stays_in_place(later) {
        return None;
    }
    let (first, mut last) = (Body::of(earlier).ok()?, Body::of(later).ok()?);
    let has_same_columns = first.names().count() == last.names().count() && first.names().all(|name| last.has(name));
    if first.has_left_key() || last.has_left_key() || !has_same_columns || first.masked != last.masked {
        return None;
    }
    last.values.coalesced = Some(first.coalesced.unwrap_or(1).saturating_add(last.coalesced.unwrap_or(1)));
    let continues = later.kind == Kind::Updated && earlier.kind != Kind::Deleted;
    if continues {
        last.inherit(&first);
    }
    let (kind, owner) = (if continues { earlier.kind } else { later.kind }, owner_named(later.legal_entity.as_deref()));
    let layout = last.layout(last.names().cloned(), &[]);
    let (heading, change) = (last.heading(kind), last.change(&layout, [owner; 2]));
    let merged = last.renderer().row(later.number, &heading, owner, &change, &layout.current, last.still_exists);
    Some(Event { former_legal_entity: later.former_legal_entity.clone().filter(|_| kind == Kind::Updated), ..merged })
}

/// Whether it is a change that leaves its row with its legal entity.
fn stays_in_place(event: &Event) -> bool {
    let owner = event.legal_entity.as_deref().unwrap_or_default();
    matches!(event.kind, Kind::Created | Kind::Updated | Kind::Deleted)
        && event.former_legal_entity.as_deref().is_none_or(|former| former == owner)
}

impl<'a> Body<'a> {
    fn has(&self, name: &String) -> bool {
        self.data.contains_key(name) || self.unavailable.contains(name)
    }

    /// Takes the old row of an earlier change, and those of its values that this one was not sent.
    fn inherit(&mut self, earlier: &Self) {
        let own = &mut self.values;
        own.before.clone_from(&earlier.before);
        for name in own.unavailable.extract_if(.., |name| earlier.data.contains_key(name)) {
            own.malformed.extend(earlier.malformed.contains(&name).then(|| name.clone()));
            own.data.extend(earlier.data.get(&name).map(|&value| (name, value)));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::tests::event;

    fn change(word: &str, mut fields: Value) -> Event {
        fields["event"] = format!("s.t.{word}").into();
        fields["key"] = json!({"id": fields["data"]["id"]});
        event(fields)
    }

    fn merged(earlier: &Event, later: &Event) -> Value {
        serde_json::from_slice(&merge(earlier, later).unwrap().body).unwrap()
    }

    fn update(from: i64, to: i64) -> Event {
        change("updated", json!({"control_number": to, "data": {"id": 1, "v": to}, "before": {"id": 1, "v": from}}))
    }

    #[test]
    fn updates_keep_the_first_old_row_and_the_last_new_one() {
        let event = merged(&merge(&update(1, 2), &update(2, 3)).unwrap(), &update(3, 1));
        let parts = ["control_number", "coalesced", "before", "data", "changed"].map(|name| event[name].clone());
        assert_eq!(parts, [json!(1), json!(3), json!({"id": 1, "v": 1}), json!({"id": 1, "v": 1}), json!([])]);
    }

    #[test]
    fn a_new_row_stays_new_and_keeps_the_values_that_its_update_lacks() {
        let created = change("created", json!({"data": {"id": 1, "v": 1, "large": "x"}}));
        let event = merged(&created, &change("updated", json!({"data": {"id": 1, "v": 2}, "unavailable": ["large"]})));
        assert_eq!((&event["event"], &event["data"]), (&json!("s.t.created"), &json!({"id": 1, "v": 2, "large": "x"})));
        assert!(event.get("before").or(event.get("unavailable")).is_none());
    }

    #[test]
    fn a_last_delete_is_always_sent() {
        let [created, deleted] = ["created", "deleted"].map(|word| change(word, json!({"data": {"id": 1}})));
        assert_eq!(merged(&created, &deleted)["event"], "s.t.deleted");
        assert_eq!(merged(&deleted, &created)["event"], "s.t.created");
    }

    #[test]
    fn what_leaves_its_key_legal_entity_or_columns_stays_apart() {
        let plain = update(1, 2);
        let row = || json!({"id": 1, "v": 3});
        for other in [
            change("updated", json!({"data": row(), "old_key": {"id": 2}})),
            change("updated", json!({"data": row(), "before": {"id": 2, "v": 3}})),
            change("updated", json!({"data": row(), "legal_entity": "de"})),
            Event { former_legal_entity: Some("de".into()), ..update(2, 3) },
            change("updated", json!({"data": {"id": 1, "v": 3, "added": null}})),
            change("read", json!({"data": row()})),
        ] {
            assert!(merge(&plain, &other).or(merge(&other, &plain)).is_none(), "{other:?}");
        }
    }
}
