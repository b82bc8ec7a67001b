//! Which of a table's columns an event shows, and under which names: one projection for each version in use.
//!
//! The routing knows the columns as of its switch. Without the DDL guard a changed table can arrive before the next
//! switch does, so wherever the two disagree on a private column, nothing that could be it is shown.

use std::sync::Arc;

use super::value::label;
use crate::model::{Column, KnownColumn, Mask, Pinned, Routing};

#[derive(Clone)]
pub struct Projection {
    pub version: u32,
    pub fields: Vec<Field>,
    /// Indexes into `fields`.
    pub key: Vec<usize>,
    /// Fields that no row of this shape can fill.
    pub unavailable: Vec<String>,
    /// Why its events go to the error log.
    pub defect: Option<Arc<str>>,
}

#[derive(Clone)]
pub struct Field {
    pub column: usize,
    pub name: String,
    /// `"name":`
    pub label: Box<[u8]>,
}

impl Projection {
    /// `fields` and `key` are columns' positions. Without all of the key's columns there is no key.
    pub(super) fn new(version: u32, fields: Vec<(usize, &str)>, key: &[usize]) -> Self {
        let key = key.iter().map(|column| fields.iter().position(|field| field.0 == *column)).collect::<Option<_>>();
        let fields =
            fields.into_iter().map(|(column, name)| Field { column, name: name.into(), label: label(name) }).collect();
        Self { version, fields, key: key.unwrap_or_default(), unavailable: Vec::new(), defect: None }
    }

    /// The version that follows the table.
    pub fn following(routing: &Routing, columns: &[Column], key: &[usize]) -> Self {
        let now = |known: &KnownColumn| columns.iter().find(|column| column.name == known.name);
        let sent: Vec<_> = routing.columns.iter().filter(|known| !known.generated || now(known).is_some()).collect();
        let is_unbroken = sent
            .iter()
            .all(|known| known.excluded || now(known).is_some_and(|column| column.type_oid == known.type_oid));
        let is_unlisted =
            |column: &Column| routing.has_allow_list && sent.iter().all(|known| known.name != column.name);
        // If a listed column is missing, an unlisted one may be that under a new name.
        let doubtful = |index: usize| could_be_private(&sent, columns, index) || is_unlisted(&columns[index]);
        let is_excluded = |column: &Column| {
            is_unbroken && is_unlisted(column) || sent.iter().any(|known| known.excluded && known.name == column.name)
        };
        let (hidden, shown): (Vec<_>, Vec<_>) =
            (0..columns.len()).filter(|&index| !is_excluded(&columns[index])).partition(|&index| doubtful(index));

        let never_sent =
            routing.columns.iter().filter(|known| known.generated && !known.excluded && now(known).is_none());
        let unavailable =
            never_sent.map(|known| known.name.clone()).chain(hidden.iter().map(|&index| columns[index].name.clone()));
        let doubt = hidden
            .first()
            .map(|&index| format!("the column {} may be an excluded one that was renamed", columns[index].name));
        let fields = shown.into_iter().map(|index| (index, columns[index].name.as_str())).collect();
        let is_told_apart = |&index: &usize| routing.mask_of(&columns[index].name).is_none_or(|it| it == Mask::Hash);
        let key = if key.iter().all(is_told_apart) { key } else { &[] };
        Self {
            unavailable: unavailable.collect(),
            defect: doubt.map(Into::into),
            ..Self::new(if is_unbroken { routing.version } else { routing.next_version }, fields, key)
        }
    }

    /// A pinned version of what this shows. If that cannot be filled, it shows the whole row, for the error log.
    #[must_use]
    pub fn pinned(&self, pinned: &Pinned, columns: &[Column]) -> Self {
        let (mut fields, mut unavailable) = (Vec::new(), Vec::new());
        for field in &pinned.fields {
            let shown = self.fields.iter().find(|shown| columns[shown.column].name == field.column);
            match shown.filter(|shown| Some(columns[shown.column].type_oid) == field.type_oid) {
                Some(shown) => fields.push((shown.column, field.name.as_str())),
                None if field.type_oid.is_some() && self.unavailable.contains(&field.column) => {
                    unavailable.push(field.name.clone())
                }
                None => {
                    let (version, name, column) = (pinned.version, &field.name, &field.column);
                    let cause = format!(
                        "cannot fill the field {name} of v{version}: \
                         the column {column} is gone, excluded or of another type"
                    );
                    return Self { defect: Some(cause.into()), ..self.clone() };
                }
            }
        }
        let key: Vec<_> = self.key.iter().map(|&index| self.fields[index].column).collect();
        Self { unavailable, defect: self.defect.clone(), ..Self::new(pinned.version, fields, &key) }
    }
}

/// Dropping columns moves the others left and keeps their order, and added ones come last.
/// So a private column can only be at or before its old place, and only if a name has changed.
fn could_be_private(known: &[&KnownColumn], columns: &[Column], index: usize) -> bool {
    let place = |column: &Column| known.iter().position(|known| known.name == column.name);
    let is_displaced = |(old_place, known): (usize, &&KnownColumn)| {
        (known.excluded || known.mask.is_some())
            && index <= old_place
            && columns.get(old_place).is_none_or(|column| column.name != known.name)
    };
    known.iter().enumerate().any(is_displaced)
        && place(&columns[index])
            .is_none_or(|old_place| old_place != index && !columns.iter().filter_map(place).is_sorted())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The fields shown, and whether the event is logged, when `id, note, secret, last` has become `names`.
    fn shown(names: &str) -> (String, bool) {
        let known = ["id", "note", "secret", "last"]
            .map(|name| json!({"name": name, "type_oid": 25, "generated": false, "excluded": name == "secret"}));
        let routing = serde_json::from_value(json!({"columns": known})).unwrap();
        let columns: Vec<_> =
            names.split(' ').map(|name| Column { name: name.into(), type_oid: 25, in_identity: true }).collect();
        let view = Projection::following(&routing, &columns, &[]);
        (view.fields.iter().map(|field| field.name.as_str()).collect::<Vec<_>>().join(" "), view.defect.is_some())
    }

    #[test]
    fn harmless_changes_send_and_doubtful_ones_hide_and_log() {
        for (names, fields, logged) in [
            ("id note secret last added", "id note last added", false),
            ("id secret last", "id last", false),
            ("id note last", "id note last", false),
            ("id renamed secret last", "id renamed last", false),
            ("id note renamed last", "id note last", true),
            ("id renamed last", "id last", true),
            ("id secret note last", "id last", true),
            ("id note renamed last secret", "id note last", true),
        ] {
            assert_eq!(shown(names), (fields.into(), logged), "{names}");
        }
    }
}
