//! How Debezium encodes each type of PostgreSQL's: its Kafka Connect schema, and its values.

use std::fmt::Display;
use std::io::Write;

use base64::display::Base64Display;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use bigdecimal::{BigDecimal, RoundingMode};
use indexmap::IndexMap;
use serde_json::value::RawValue;

use super::options::{Binaries, Decimals, Hstores, Intervals, Options, Times};
use super::time::{Interval, Moment, iso_time, time_in_utc};
use crate::format::Field;
use crate::model::{Micros, json_text, write_json_string};

const MONEY_SCALE: i64 = 2;
/// What is left of the JDBC driver's infinite dates in 32 bits.
const INFINITE_DAYS: [(&str, i64); 2] = [("infinity", -2_147_472_692), ("-infinity", -2_147_472_691)];

pub enum Encoding {
    Boolean,
    Integer,
    Float,
    Text,
    /// The JSON's text.
    Json,
    Uuid,
    /// With its column's scale, if that has one.
    Decimal(Decimals, Option<i64>),
    Binary(Binaries),
    Bit,
    Bits,
    Date(Unit),
    Time(Unit),
    Timestamp(Unit),
    ZonedTime,
    /// With this many digits of fraction.
    ZonedTimestamp(usize),
    Interval(Intervals),
    Point,
    Geometry,
    Vector,
    Hstore(Hstores),
    Array(Box<Encoding>),
}

#[derive(Clone, Copy)]
pub enum Unit {
    Milli,
    Micro,
    Nano,
    Iso,
}

/// A schema's members: those before `optional`, and those after it.
pub struct Schema(String, String);

impl Schema {
    fn plain(kind: &str) -> Self {
        Self(format!(r#""type":"{kind}""#), String::new())
    }

    fn named(kind: &str, name: &str) -> Self {
        let package = if name.starts_with("org.") { "" } else { "io.debezium." };
        Self::plain(kind).with(format_args!(r#""name":"{package}{name}","version":1"#))
    }

    fn structure(name: &str, doc: &str, fields: &[(&str, &str, bool)]) -> Self {
        let field =
            |(name, kind, optional): &_| format!(r#"{{"type":"{kind}","optional":{optional},"field":"{name}"}}"#);
        let fields: Vec<_> = fields.iter().map(field).collect();
        let Self(opening, rest) = Self::named("struct", name).with(format_args!(r#""doc":"{doc}""#));
        Self(format!(r#"{opening},"fields":[{}]"#, fields.join(",")), rest)
    }

    pub fn with(self, members: impl Display) -> Self {
        Self(self.0, format!("{},{members}", self.1))
    }

    pub fn json(&self, optional: bool) -> String {
        format!(r#"{{{},"optional":{optional}{}}}"#, self.0, self.1)
    }
}

impl Encoding {
    /// `None` for a type whose columns Debezium leaves out.
    pub fn of(field: &Field, options: &Options) -> Option<(Self, Schema)> {
        let (element, schema) = Self::of_scalar(field, options)?;
        if !field.is_array {
            return Some((element, schema));
        }
        let items = schema.json(field.labels.is_none());
        let is_left_out = matches!(&*field.type_name, "money" | "name" | "interval" | "varbit" | "xml" | "point");
        let schema = Schema(format!(r#""type":"array","items":{items}"#), String::new());
        (!is_left_out).then(|| (Self::Array(element.into()), schema))
    }

    fn of_scalar(field: &Field, options: &Options) -> Option<(Self, Schema)> {
        let (plain, named) = (Schema::plain, Schema::named);
        if let Some(labels) = &field.labels {
            let allowed = serde_json::json!({"allowed": labels.join(",")});
            return Some((Self::Text, named("string", "data.Enum").with(format_args!(r#""parameters":{allowed}"#))));
        }
        Some(match &*field.type_name {
            "bool" => (Self::Boolean, plain("boolean")),
            "int2" => (Self::Integer, plain("int16")),
            "int4" => (Self::Integer, plain("int32")),
            "int8" | "oid" => (Self::Integer, plain("int64")),
            "float4" => (Self::Float, plain("float")),
            "float8" => (Self::Float, plain("double")),
            "text" | "varchar" | "bpchar" | "char" | "name" | "citext" | "isbn" | "inet" | "cidr" | "macaddr"
            | "macaddr8" | "int4range" | "int8range" | "numrange" | "tsrange" | "tstzrange" | "daterange" => {
                (Self::Text, plain("string"))
            }
            "xml" => (Self::Text, named("string", "data.Xml")),
            "tsvector" => (Self::Text, named("string", "data.Tsvector")),
            "ltree" => (Self::Text, named("string", "data.Ltree")),
            "uuid" => (Self::Uuid, named("string", "data.Uuid")),
            "json" | "jsonb" => (Self::Json, named("string", "data.Json")),
            "numeric" | "money" => Self::of_decimal(field, options.decimals),
            "bytea" if options.binaries == Binaries::Bytes => (Self::Binary(options.binaries), plain("bytes")),
            "bytea" => (Self::Binary(options.binaries), plain("string")),
            "bit" | "varbit" if field.modifier == Some(1) => (Self::Bit, plain("boolean")),
            "bit" | "varbit" => {
                let length = field.modifier.unwrap_or(i32::MAX);
                (Self::Bits, named("bytes", "data.Bits").with(format_args!(r#""parameters":{{"length":"{length}"}}"#)))
            }
            "date" | "time" | "timestamp" => Self::of_local_time(field, options.times),
            "timetz" => (Self::ZonedTime, named("string", "time.ZonedTime")),
            "timestamptz" => {
                let digits = field.modifier.unwrap_or(6).clamp(0, 6) as usize;
                (Self::ZonedTimestamp(digits), named("string", "time.ZonedTimestamp"))
            }
            "interval" => match options.intervals {
                mode @ Intervals::Numeric => (Self::Interval(mode), named("int64", "time.MicroDuration")),
                mode @ Intervals::String => (Self::Interval(mode), named("string", "time.Interval")),
            },
            "point" => {
                let fields =
                    [("x", "double", false), ("y", "double", false), ("wkb", "bytes", true), ("srid", "int32", true)];
                (Self::Point, Schema::structure("data.geometry.Point", "Geometry (POINT)", &fields))
            }
            name @ ("geometry" | "geography") => {
                let name = if name == "geometry" { "Geometry" } else { "Geography" };
                let fields = [("wkb", "bytes", false), ("srid", "int32", true)];
                (Self::Geometry, Schema::structure(&format!("data.geometry.{name}"), name, &fields))
            }
            name @ ("vector" | "halfvec") => {
                let (item, name) = if name == "vector" { ("double", "DoubleVector") } else { ("float", "FloatVector") };
                let Schema(opening, rest) = named("array", &format!("data.{name}"));
                (Self::Vector, Schema(format!(r#"{opening},"items":{}"#, plain(item).json(false)), rest))
            }
            "hstore" if options.hstores == Hstores::Json => (Self::Hstore(Hstores::Json), named("string", "data.Json")),
            "hstore" => {
                let [keys, values] = [false, true].map(|optional| plain("string").json(optional));
                let schema = Schema(format!(r#""type":"map","keys":{keys},"values":{values}"#), String::new());
                (Self::Hstore(Hstores::Map), schema)
            }
            _ => return None,
        })
    }

    fn of_decimal(field: &Field, mode: Decimals) -> (Self, Schema) {
        // Behind a header's length, 16 bits of precision and 11 of scale, which has a sign.
        let packed = field.modifier.map(|modifier| i64::from(modifier) - 4);
        let scale = packed.map(|packed| ((packed & 0x7ff) ^ 0x400) - 0x400);
        let scale = scale.or((field.type_name == "money").then_some(MONEY_SCALE));
        let schema = match (mode, scale) {
            (Decimals::Double, _) => Schema::plain("double"),
            (Decimals::String, _) => Schema::plain("string"),
            (Decimals::Precise, None) => {
                let fields = [("scale", "int32", false), ("value", "bytes", false)];
                Schema::structure("data.VariableScaleDecimal", "Variable scaled decimal", &fields)
            }
            (Decimals::Precise, Some(scale)) => {
                let precision = packed.map(|packed| format!(r#","connect.decimal.precision":"{}""#, packed >> 16));
                Schema::named("bytes", "org.apache.kafka.connect.data.Decimal")
                    .with(format_args!(r#""parameters":{{"scale":"{scale}"{}}}"#, precision.unwrap_or_default()))
            }
        };
        (Self::Decimal(mode, scale), schema)
    }

    fn of_local_time(field: &Field, mode: Times) -> (Self, Schema) {
        let (encoding, name): (fn(Unit) -> Self, _) = match &*field.type_name {
            "date" => (Self::Date, "Date"),
            "time" => (Self::Time, "Time"),
            _ => (Self::Timestamp, "Timestamp"),
        };
        let (unit, prefix) = match mode {
            Times::Isostring => (Unit::Iso, "time.Iso"),
            Times::Connect => (Unit::Milli, "org.apache.kafka.connect.data."),
            _ if name == "Date" => (Unit::Milli, "time."),
            Times::Nanoseconds => (Unit::Nano, "time.Nano"),
            Times::Microseconds => (Unit::Micro, "time.Micro"),
            Times::AdaptiveTimeMicroseconds if name == "Time" => (Unit::Micro, "time.Micro"),
            _ if field.modifier.is_some_and(|digits| digits <= 3) => (Unit::Milli, "time."),
            _ => (Unit::Micro, "time.Micro"),
        };
        let kind = match unit {
            Unit::Iso => "string",
            Unit::Milli if name != "Timestamp" => "int32",
            _ => "int64",
        };
        (encoding(unit), Schema::named(kind, &format!("{prefix}{name}")))
    }

    /// The text of what Debezium puts where a value must be and none is known.
    pub fn blank(&self) -> &'static str {
        match self {
            Self::Boolean => "false",
            Self::Integer | Self::Float | Self::Decimal(..) | Self::Bit | Self::Bits => "0",
            Self::Text | Self::Json | Self::Hstore(_) => "",
            Self::Uuid => "00000000-0000-0000-0000-000000000000",
            Self::Binary(_) => r"\x",
            Self::Date(_) | Self::Timestamp(_) | Self::ZonedTimestamp(_) => "1970-01-01",
            Self::Time(_) | Self::ZonedTime | Self::Interval(_) => "00:00",
            Self::Point => "(0,0)",
            Self::Geometry => "010700000000000000",
            Self::Vector | Self::Array(_) => "[]",
        }
    }

    /// What stands for a large value that has not changed, if the type has room for it.
    pub fn placeholder(&self, text: &str) -> Option<Vec<u8>> {
        let mut out = Vec::new();
        match self {
            Self::Text | Self::Json | Self::Uuid | Self::Binary(Binaries::Hex) => write_json_string(&mut out, text),
            Self::Binary(mode) => binary(*mode, text.as_bytes(), &mut out)?,
            Self::Hstore(mode) => map(*mode, &[(text.into(), Some(text.into()))].into(), &mut out)?,
            Self::Array(element) if matches!(**element, Self::Integer) => {
                serde_json::to_writer(&mut out, text.as_bytes()).ok()?;
            }
            Self::Array(element) => out = [b"[", &*element.placeholder(text)?, b"]"].concat(),
            _ => return None,
        }
        Some(out)
    }

    /// From a value in the native format. `None` if it is not of this type.
    pub fn write(&self, json: &str, out: &mut Vec<u8>) -> Option<()> {
        match self {
            _ if json == "null" => out.extend_from_slice(b"null"),
            Self::Text | Self::Uuid if json.starts_with('"') => out.extend_from_slice(json.as_bytes()),
            Self::Json | Self::Array(_) => self.write_text(json, out)?,
            _ => self.write_text(&json_text(json)?, out)?,
        }
        Some(())
    }

    pub fn write_text(&self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Boolean => write!(out, "{}", text.parse::<bool>().ok()?).ok()?,
            Self::Integer => integer(text.parse().ok()?, out),
            Self::Float => float(text.parse().ok()?, out)?,
            Self::Text | Self::Json | Self::Uuid => write_json_string(out, text),
            Self::Decimal(mode, scale) if text.contains('$') => {
                decimal(*mode, *scale, &text.replace(['$', ','], ""), out)?
            }
            Self::Decimal(mode, scale) => decimal(*mode, *scale, text, out)?,
            Self::Binary(mode) => binary(*mode, &hex::decode(text.strip_prefix(r"\x")?).ok()?, out)?,
            Self::Bit => write!(out, "{}", text == "1").ok()?,
            Self::Bits => {
                let byte = |bits: &[u8]| bits.iter().fold(0, |byte, &bit| byte << 1 | u8::from(bit == b'1'));
                let lowest_first: Vec<_> = text.trim_start_matches('0').as_bytes().rchunks(8).map(byte).collect();
                binary(Binaries::Bytes, &lowest_first, out)?;
            }
            Self::Date(Unit::Iso) => quoted(format_args!("{}Z", Moment::parse(text)?.iso_date()), out)?,
            Self::Date(_) => {
                let infinite = INFINITE_DAYS.iter().find(|(name, _)| *name == text).map(|(_, days)| *days);
                integer(infinite.or_else(|| Moment::parse(text)?.days())?, out);
            }
            Self::Time(Unit::Iso) | Self::ZonedTime => quoted(iso_time(time_in_utc(text)?, 0), out)?,
            Self::Time(unit) => count(time_in_utc(text)?.into(), *unit, out),
            Self::Timestamp(Unit::Iso) => iso_timestamp(text, 0, out)?,
            Self::Timestamp(unit) => count(Moment::parse(text)?.micros()?, *unit, out),
            Self::ZonedTimestamp(_) | Self::Interval(Intervals::String) if text.ends_with("infinity") => {
                write_json_string(out, text);
            }
            Self::ZonedTimestamp(digits) => iso_timestamp(text, *digits, out)?,
            Self::Interval(_) if text.ends_with("infinity") => {
                integer(if text.starts_with('-') { Micros::MIN } else { Micros::MAX }, out);
            }
            Self::Interval(Intervals::Numeric) => count(Interval::parse(text)?.micros(), Unit::Micro, out),
            Self::Interval(Intervals::String) => quoted(Interval::parse(text)?, out)?,
            Self::Point => point(text, out)?,
            Self::Geometry => geometry(&hex::decode(text).ok()?, out)?,
            Self::Vector => serde_json::to_writer(out, &serde_json::from_str::<Vec<f64>>(text).ok()?).ok()?,
            Self::Hstore(mode) => map(*mode, &hstore(text)?, out)?,
            Self::Array(element) => element.write_each(text, out)?,
        }
        Some(())
    }

    /// Debezium has no arrays of several dimensions. They keep their shape here, rather than be lost.
    fn write_each(&self, array: &str, out: &mut Vec<u8>) -> Option<()> {
        out.push(b'[');
        for item in serde_json::from_str::<Vec<&RawValue>>(array).ok()? {
            match item.get() {
                inner if inner.starts_with('[') && !matches!(self, Self::Json) => self.write_each(inner, out)?,
                json => self.write(json, out)?,
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b']');
        Some(())
    }
}

pub fn integer(number: i64, out: &mut Vec<u8>) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn float(number: f64, out: &mut Vec<u8>) -> Option<()> {
    match number {
        f64::INFINITY => quoted("Infinity", out),
        f64::NEG_INFINITY => quoted("-Infinity", out),
        _ if number.is_nan() => quoted("NaN", out),
        _ => serde_json::to_writer(out, &number).ok(),
    }
}

/// For text that needs no escaping.
fn quoted(text: impl Display, out: &mut Vec<u8>) -> Option<()> {
    write!(out, r#""{text}""#).ok()
}

fn count(micros: i128, unit: Unit, out: &mut Vec<u8>) {
    let count = match unit {
        Unit::Milli => micros.div_euclid(1000),
        Unit::Nano => micros * 1000,
        Unit::Micro | Unit::Iso => micros,
    };
    integer(count.clamp(i64::MIN.into(), i64::MAX.into()) as i64, out);
}

fn iso_timestamp(text: &str, digits: usize, out: &mut Vec<u8>) -> Option<()> {
    let moment = Moment::parse(text)?;
    quoted(format_args!("{}T{}", moment.iso_date(), iso_time(moment.time, digits)), out)
}

fn binary(mode: Binaries, bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    match mode {
        Binaries::Bytes | Binaries::Base64 => quoted(Base64Display::new(bytes, &BASE64_STANDARD), out),
        Binaries::Base64UrlSafe => quoted(Base64Display::new(bytes, &BASE64_URL_SAFE), out),
        Binaries::Hex => quoted(hex::encode(bytes), out),
    }
}

fn decimal(mode: Decimals, scale: Option<i64>, text: &str, out: &mut Vec<u8>) -> Option<()> {
    let special = match text {
        "NaN" => Some("NAN"),
        "Infinity" => Some("POSITIVE_INFINITY"),
        "-Infinity" => Some("NEGATIVE_INFINITY"),
        _ => None,
    };
    // PostgreSQL writes no exponent, and a large one would take any amount of memory.
    let number = || text.parse::<BigDecimal>().ok().filter(|_| !text.contains(['e', 'E']));
    let scaled = |scale| Some(number()?.with_scale_round(scale, RoundingMode::HalfUp));
    let unscaled = |number: BigDecimal| number.into_bigint_and_scale().0.to_signed_bytes_be();
    match (mode, special, scale) {
        (Decimals::Double, ..) => float(text.parse().ok()?, out),
        (Decimals::String, Some(name), _) => quoted(name, out),
        (Decimals::String, None, Some(scale)) => quoted(scaled(scale.max(0))?.to_plain_string(), out),
        (Decimals::String, None, None) => quoted(number()?.to_plain_string(), out),
        (Decimals::Precise, Some(_), _) => out.write_all(b"null").ok(),
        (Decimals::Precise, None, Some(scale)) => binary(Binaries::Bytes, &unscaled(scaled(scale)?), out),
        (Decimals::Precise, None, None) => {
            let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.trim_end_matches('0').len());
            write!(out, r#"{{"scale":{scale},"value":"#).ok()?;
            binary(Binaries::Bytes, &unscaled(scaled(scale as i64)?), out)?;
            out.write_all(b"}").ok()
        }
    }
}

fn point(text: &str, out: &mut Vec<u8>) -> Option<()> {
    const LITTLE_ENDIAN_POINT: &[u8] = &[1, 1, 0, 0, 0];
    let (x, y) = text.trim_matches(['(', ')']).split_once(',')?;
    let (x, y): (f64, f64) = (x.parse().ok()?, y.parse().ok()?);
    out.extend_from_slice(br#"{"x":"#);
    float(x, out)?;
    out.extend_from_slice(br#","y":"#);
    float(y, out)?;
    out.extend_from_slice(br#","wkb":"#);
    binary(Binaries::Bytes, &[LITTLE_ENDIAN_POINT, &x.to_le_bytes(), &y.to_le_bytes()].concat(), out)?;
    out.write_all(br#","srid":null}"#).ok()
}

/// From PostGIS's extended well-known binary: the byte order, the type with its flags, and perhaps the SRID.
fn geometry(bytes: &[u8], out: &mut Vec<u8>) -> Option<()> {
    const HAS_SRID: i32 = 0x2000_0000;
    let read = if *bytes.first()? == 0 { i32::from_be_bytes } else { i32::from_le_bytes };
    let word = |at: usize| Some(read(*bytes.get(at..)?.first_chunk()?));
    let srid = if word(1)? & HAS_SRID == 0 { None } else { word(5) };
    out.extend_from_slice(br#"{"wkb":"#);
    binary(Binaries::Bytes, bytes, out)?;
    write!(out, r#","srid":{}}}"#, serde_json::Value::from(srid)).ok()
}

type Pairs = IndexMap<String, Option<String>>;

/// `"a"=>"b", "c"=>NULL`
fn hstore(text: &str) -> Option<Pairs> {
    let (mut characters, mut items) = (text.chars(), Vec::new());
    while let Some(opening) = characters.next() {
        match opening {
            'N' => items.push(None),
            '"' => {
                let mut item = String::new();
                while let character = characters.next()?
                    && character != '"'
                {
                    item.push(if character == '\\' { characters.next()? } else { character });
                }
                items.push(Some(item));
            }
            _ => {}
        }
    }
    items.as_chunks().0.iter().map(|[key, value]| Some((key.clone()?, value.clone()))).collect()
}

fn map(mode: Hstores, pairs: &Pairs, out: &mut Vec<u8>) -> Option<()> {
    match mode {
        Hstores::Json => serde_json::to_writer(out, &serde_json::to_string(pairs).ok()?).ok(),
        Hstores::Map => serde_json::to_writer(out, pairs).ok(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encoded(type_name: &str, modifier: Option<i32>, text: &str) -> Option<String> {
        let (field, mut out) = (Field { type_name: type_name.into(), modifier, ..Field::default() }, Vec::new());
        Encoding::of(&field, &Options::default())?.0.write_text(text, &mut out)?;
        String::from_utf8(out).ok()
    }

    #[test]
    fn a_negative_scale_counts_hundreds() {
        assert_eq!(encoded("numeric", Some((5 << 16 | -2 & 0x7ff) + 4), "12300").unwrap(), r#""ew==""#);
    }

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn any_text_gives_json_or_is_refused(
            type_name in "bool|int8|float8|numeric|money|bytea|varbit|date|time|timetz|timestamp|timestamptz|interval|point|hstore|geometry|vector",
            modifier in prop::option::of(-2..400_000),
            text in r#"(-|\+|[0-9]{1,19}|:|\.| |T|e|é|\$|,|\(|"|\\|x|N| BC| days|infinity|-01-01){0,7}"#,
        ) {
            if let Some(json) = encoded(&type_name, modifier, &text) {
                prop_assert!(serde_json::from_str::<&RawValue>(&json).is_ok(), "{json}");
            }
        }
    }
}
