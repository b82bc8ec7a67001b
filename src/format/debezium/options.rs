//! The endpoint option `debezium`, under the connector's own property names. `sql/internal/formats.sql` checks it.

use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(default)]
pub struct Options {
    #[serde(rename = "topic.prefix")]
    pub topic_prefix: Option<String>,
    #[serde(rename = "decimal.handling.mode")]
    pub decimals: Decimals,
    #[serde(rename = "time.precision.mode")]
    pub times: Times,
    #[serde(rename = "binary.handling.mode")]
    pub binaries: Binaries,
    #[serde(rename = "interval.handling.mode")]
    pub intervals: Intervals,
    #[serde(rename = "hstore.handling.mode")]
    pub hstores: Hstores,
    #[serde(rename = "tombstones.on.delete")]
    pub tombstones: Option<bool>,
    #[serde(rename = "null.value")]
    pub tombstone_body: Option<String>,
    #[serde(rename = "schemas.enable")]
    pub schemas: bool,
    #[serde(rename = "key.schemas.enable")]
    pub key_schemas: Option<bool>,
    #[serde(rename = "replace.null.with.default")]
    pub defaults_for_nulls: bool,
    #[serde(rename = "unavailable.value.placeholder")]
    pub placeholder: String,
    pub unwrap: bool,
    #[serde(rename = "unwrap.delete.tombstone.handling.mode")]
    pub unwrapped_deletes: UnwrappedDeletes,
    #[serde(rename = "unwrap.add.fields")]
    pub added_fields: String,
    #[serde(rename = "unwrap.add.fields.prefix")]
    pub added_prefix: String,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            topic_prefix: None,
            decimals: Decimals::Precise,
            times: Times::Adaptive,
            binaries: Binaries::Bytes,
            intervals: Intervals::Numeric,
            hstores: Hstores::Json,
            tombstones: None,
            tombstone_body: None,
            schemas: true,
            key_schemas: None,
            defaults_for_nulls: true,
            placeholder: "__debezium_unavailable_value".into(),
            unwrap: false,
            unwrapped_deletes: UnwrappedDeletes::Tombstone,
            added_fields: String::new(),
            added_prefix: "__".into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Decimals {
    Precise,
    Double,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Times {
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    Isostring,
    Microseconds,
    Nanoseconds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Binaries {
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Intervals {
    Numeric,
    String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hstores {
    Json,
    Map,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnwrappedDeletes {
    Drop,
    Tombstone,
    DeleteToTombstone,
    Rewrite,
    RewriteWithTombstone,
}
