//! PostgreSQL's dates, times and intervals, as Debezium counts and writes them.

use std::fmt::{self, Display};

use jiff::civil::{Date, date};

use crate::model::{Micros, SECOND};

const MINUTE: Micros = 60 * SECOND;
const HOUR: Micros = 60 * MINUTE;
pub const DAY: Micros = 24 * HOUR;
/// A twelfth of 365.25 days.
const MONTH: Micros = 2_629_800 * SECOND;
const DAYS_IN_400_YEARS: i64 = 146_097;

/// A date, or a timestamp in UTC.
pub struct Moment {
    year: i64,
    month: i8,
    day: i8,
    pub time: Micros,
}

impl Moment {
    /// The infinities are the moments that PostgreSQL's JDBC driver puts for them.
    pub fn parse(text: &str) -> Option<Self> {
        let text = match text {
            "infinity" => "294247-01-10 04:00:25.2",
            "-infinity" => "290309-12-21 19:59:27.6 BC",
            finite => finite,
        };
        let (text, is_before_christ) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
        let (year, rest) = text.split_once('-')?;
        let year = i64::from(year.parse::<i32>().ok()?);
        Some(Self {
            year: if is_before_christ { 1 - year } else { year },
            month: rest.get(..2)?.parse().ok()?,
            day: rest.get(3..5)?.parse().ok()?,
            time: rest.get(6..).map_or(Some(0), time_in_utc)?,
        })
    }

    /// Since 1970. PostgreSQL has more years than jiff, and the calendar repeats after 400.
    pub fn days(&self) -> Option<i64> {
        let within_cycle = Date::new(self.year.rem_euclid(400) as i16, self.month, self.day).ok()?;
        Some(
            within_cycle.duration_since(date(1970, 1, 1)).as_hours() / 24
                + self.year.div_euclid(400) * DAYS_IN_400_YEARS,
        )
    }

    pub fn micros(&self) -> Option<i128> {
        Some(i128::from(self.days()?) * i128::from(DAY) + i128::from(self.time))
    }

    pub fn iso_date(&self) -> impl Display {
        let sign = match self.year {
            ..0 => "-",
            0..=9999 => "",
            _ => "+",
        };
        fmt::from_fn(move |f| write!(f, "{sign}{:04}-{:02}-{:02}", self.year.abs(), self.month, self.day))
    }
}

/// `10:00`, `10:00:01.5`, or either with an offset.
pub fn time_in_utc(text: &str) -> Option<Micros> {
    match text.bytes().position(|byte| byte == b'+' || byte == b'-') {
        Some(at) => Some((duration(&text[..at])? - duration(&text[at..])?).rem_euclid(DAY)),
        None => duration(text),
    }
}

/// Hours with a sign, then minutes, seconds and their fraction as far as they are there.
fn duration(text: &str) -> Option<Micros> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, "0"));
    let mut micros = fraction.parse::<Micros>().ok()? * 10_i64.pow(6_u32.checked_sub(fraction.len() as u32)?);
    for (part, unit) in whole.split(':').zip([HOUR, MINUTE, SECOND]) {
        micros = micros.checked_add(part.parse::<Micros>().ok()?.checked_abs()?.checked_mul(unit)?)?;
    }
    Some(if text.starts_with('-') { -micros } else { micros })
}

/// With at least `least_digits` of fraction.
pub fn iso_time(time: Micros, least_digits: usize) -> impl Display {
    let time = time.rem_euclid(DAY);
    fmt::from_fn(move |f| {
        write!(
            f,
            "{:02}:{:02}:{:02}{}Z",
            time / HOUR,
            time / MINUTE % 60,
            time / SECOND % 60,
            fraction(time, least_digits)
        )
    })
}

fn fraction(time: Micros, least_digits: usize) -> impl Display {
    let (mut value, mut digits) = ((time % SECOND).abs(), 6);
    while digits > least_digits && value % 10 == 0 {
        (value, digits) = (value / 10, digits - 1);
    }
    fmt::from_fn(move |f| if digits == 0 { Ok(()) } else { write!(f, ".{value:0digits$}") })
}

#[derive(Default)]
pub struct Interval {
    years: i32,
    months: i32,
    days: i32,
    time: Micros,
}

impl Interval {
    /// `1 year 2 mons -3 days +04:05:06.7`
    pub fn parse(text: &str) -> Option<Self> {
        let (mut interval, mut words) = (Self::default(), text.split(' '));
        while let Some(amount) = words.next() {
            match words.next().map(|unit| unit.trim_end_matches('s')) {
                Some("year") => interval.years = amount.parse().ok()?,
                Some("mon") => interval.months = amount.parse().ok()?,
                Some("day") => interval.days = amount.parse().ok()?,
                Some(_) => return None,
                None => interval.time = duration(amount)?,
            }
        }
        Some(interval)
    }

    pub fn micros(&self) -> i128 {
        let months = i128::from(self.years) * 12 + i128::from(self.months);
        months * i128::from(MONTH) + i128::from(self.days) * i128::from(DAY) + i128::from(self.time)
    }
}

impl Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { years, months, days, time } = *self;
        let (hours, minutes, seconds) = (time / HOUR, time / MINUTE % 60, (time / SECOND % 60).abs());
        let sign = if time % MINUTE < 0 { "-" } else { "" };
        write!(f, "P{years}Y{months}M{days}DT{hours}H{minutes}M{sign}{seconds}{}S", fraction(time, 0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn a_timestamp_is_counted_and_written_as_jiff_does(micros in -62_135_596_800_000_000..253_402_207_200_000_000_i64) {
            let timestamp = jiff::Timestamp::from_microsecond(micros).unwrap();
            let moment = Moment::parse(&timestamp.to_string().replace('Z', "+00:00")).unwrap();
            prop_assert_eq!(moment.micros(), Some(micros.into()));
            prop_assert_eq!(format!("{}T{}", moment.iso_date(), iso_time(moment.time, 0)), timestamp.to_string());
        }
    }
}
