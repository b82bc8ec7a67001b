//! What travels in the stream: an entity's routing, and the signals of `sql/internal`.

use std::sync::Arc;

use bigdecimal::BigDecimal;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{EndpointId, EntityId, Lsn, Oid, ReadingId};

#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub struct PrivateTables {
    pub switches: Oid,
    pub signals: Oid,
}

/// One entity's whole routing, as a switch carries it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Routing {
    pub entity_id: EntityId,
    pub table: Option<Oid>,
    /// The tables that inherit from it, and whose changes are its own.
    pub inheritors: Vec<Oid>,
    pub name: String,
    pub category: Arc<str>,
    pub source: String,
    pub key: Vec<String>,
    pub key_is_deferrable: bool,
    pub columns: Vec<KnownColumn>,
    /// A column that is not among those is private.
    pub has_allow_list: bool,
    pub legal_entity_column: Option<String>,
    pub numbers_as_strings: bool,
    pub skip_unchanged: bool,
    /// One of its endpoints has a format that gives each change's own place in the WAL.
    pub shows_lsn: bool,
    /// The version that follows the table, and the one that its next breaking change will start.
    pub version: u32,
    pub next_version: u32,
    pub pinned: Vec<Pinned>,
    /// By endpoint, and within one those for single legal entities first.
    pub routes: Vec<Route>,
    /// The rest is for an entity whose rows are a view's.
    pub is_view: bool,
    pub reading_id: Option<ReadingId>,
    pub sources: Vec<Source>,
}

/// One of a view's tables.
#[derive(Debug, Deserialize)]
pub struct Source {
    /// It, and those that inherit from it.
    pub tables: Vec<Oid>,
    /// Those that the view uses. `None` for all.
    pub columns: Option<Vec<String>>,
    pub ways: Vec<Way>,
}

/// Leads from a row, by the values of these columns, to the keys of the documents that depend on it.
#[derive(Debug, Deserialize)]
pub struct Way {
    pub id: Arc<str>,
    pub columns: Vec<String>,
}

impl Way {
    pub const ROOT: &str = "root";
    pub const ALL: &str = "all";
}

impl Routing {
    pub fn mask_of(&self, column: &str) -> Option<Mask> {
        self.columns.iter().find(|known| known.mask.is_some() && known.name == column)?.mask
    }

    pub fn tables(&self) -> impl Iterator<Item = Oid> {
        self.table.iter().chain(&self.inheritors).copied()
    }
}

/// A column as it was at the switch.
#[derive(Debug, Deserialize)]
pub struct KnownColumn {
    pub name: String,
    pub type_oid: Oid,
    pub generated: bool,
    pub excluded: bool,
    pub mask: Option<Mask>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mask {
    Hash,
    Last4,
    Redact,
}

impl Mask {
    pub fn word(self) -> &'static str {
        ["hash", "last4", "redact"][self as usize]
    }
}

#[derive(Debug, Deserialize)]
pub struct Pinned {
    pub version: u32,
    pub fields: Vec<PinnedField>,
}

#[derive(Debug, Deserialize)]
pub struct PinnedField {
    pub name: String,
    pub column: String,
    /// `None` if the column was gone, excluded or of another kind at the switch.
    pub type_oid: Option<Oid>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Route {
    pub endpoint_id: EndpointId,
    /// The last word of the event's name.
    pub event: Box<str>,
    pub legal_entity: Option<LegalEntity>,
    pub version: Option<u32>,
    pub conditions: Box<[Condition]>,
    /// On an update's old row.
    pub conditions_before: Box<[Condition]>,
    pub watch: Box<[String]>,
    /// The deferred subscriptions that it serves.
    pub subscriptions: Box<[i64]>,
}

#[derive(Debug, Deserialize)]
#[serde(untagged)]
pub enum LegalEntity {
    Text(Box<str>),
    /// In the spelling of its column's type.
    Typed {
        name: Box<str>,
        folding: Option<Folding>,
    },
}

impl LegalEntity {
    pub fn name(&self) -> &str {
        let (Self::Text(name) | Self::Typed { name, .. }) = self;
        name
    }

    pub fn is(&self, value: &[u8]) -> bool {
        match self {
            Self::Typed { name, folding: Some(folding) } => {
                str::from_utf8(value).is_ok_and(|value| folding.equates(name, value))
            }
            _ => self.name().as_bytes() == value,
        }
    }
}

/// What a type's `=` overlooks in the text of its values.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Folding {
    Spaces,
    Case,
    Zeros,
}

impl Folding {
    /// The one text of all that are equal, as PostgreSQL writes them.
    pub fn fold(self, text: &str) -> String {
        match self {
            Self::Spaces => text.trim_end_matches(' ').into(),
            Self::Case => text.to_lowercase(),
            Self::Zeros if text.contains('.') => text.trim_end_matches('0').trim_end_matches('.').into(),
            Self::Zeros => text.into(),
        }
    }

    pub fn equates(self, one: &str, other: &str) -> bool {
        one == other
            || match self {
                Self::Spaces => one.trim_end_matches(' ') == other.trim_end_matches(' '),
                Self::Case => one.chars().flat_map(char::to_lowercase).eq(other.chars().flat_map(char::to_lowercase)),
                Self::Zeros => one.parse::<BigDecimal>().is_ok_and(|one| other.parse() == Ok(one)),
            }
    }
}

/// Holds if the column's value is any of those listed, or within all the bounds.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    /// A filter holds if all the conditions of any one alternative do. Those of one are adjacent.
    pub alternative: u32,
    pub column: String,
    pub negated: bool,
    pub null: bool,
    /// Numbers travel as strings, so that they never pass through a float.
    pub numbers: Vec<BigDecimal>,
    /// Strings and booleans, as JSON.
    pub others: Vec<String>,
    pub folding: Option<Folding>,
    pub bounds: Vec<(Bound, BigDecimal)>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bound {
    Gt,
    Gte,
    Lt,
    Lte,
}

/// What a transaction says of itself. Its later events carry it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Context {
    pub correlation_id: Option<String>,
    pub acting_user: Option<String>,
    pub chain_depth: Option<u32>,
}

/// Says that a table has changed. Its data has the event's, by pinned version.
#[derive(Debug, Deserialize)]
pub struct Alteration {
    pub entity_id: EntityId,
    /// It may be no more than a truncate that the stream has shown.
    pub unless_truncated: bool,
}

/// Has the changes that another reader left in its slot sent to one endpoint. Its data has the routings.
#[derive(Debug, Deserialize)]
pub struct TakeOver {
    pub endpoint_id: EndpointId,
    /// A copy of that slot, which nothing moves.
    pub slot: String,
    pub publication: String,
    /// None of those changes lies before this.
    pub restart_lsn: Lsn,
}

/// A raised event, apart from its data.
#[derive(Debug, Default, Deserialize)]
pub struct Raised<'a> {
    pub entity_id: EntityId,
    pub event: String,
    pub version: u32,
    pub key: Option<String>,
    pub legal_entity: Option<String>,
    pub correlation_id: Option<String>,
    #[serde(borrow)]
    pub parameters: Option<&'a RawValue>,
    #[serde(default)]
    pub test: bool,
    pub to: Option<Addressee>,
    /// The subscription that failed in the raising transaction, and why.
    pub subscription: Option<i64>,
    pub cause: Option<String>,
}

/// The one endpoint that an event goes to, whatever is activated.
#[derive(Debug, Deserialize)]
pub struct Addressee {
    pub endpoint_id: EndpointId,
    pub entity: String,
    pub category: Arc<str>,
    pub source: String,
}
