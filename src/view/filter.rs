//! An activation's `matching`.

use std::cmp::Ordering;

use bigdecimal::BigDecimal;

use crate::model::{Bound, Condition};

/// Fails with the name of a column that `json` lacks, unless the other conditions decide.
pub fn matches<J: AsRef<str>>(conditions: &[Condition], json: impl Fn(&str) -> Option<J>) -> Result<bool, &str> {
    let mut verdict = Ok(conditions.is_empty());
    for alternative in conditions.chunk_by(|one, other| one.alternative == other.alternative) {
        match all_hold(alternative, &json) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            lacking => verdict = lacking,
        }
    }
    verdict
}

fn all_hold<J: AsRef<str>>(conditions: &[Condition], json: impl Fn(&str) -> Option<J>) -> Result<bool, &str> {
    let mut verdict = Ok(true);
    for condition in conditions {
        match json(&condition.column) {
            Some(json) if holds(condition, json.as_ref()) => {}
            Some(_) => return Ok(false),
            None => verdict = Err(condition.column.as_str()),
        }
    }
    verdict
}

/// `json` is the value as the event shows it.
fn holds(condition: &Condition, json: &str) -> bool {
    let is_equal = |other: &String| match (condition.folding, other.strip_suffix('"'), json.strip_suffix('"')) {
        (Some(folding), Some(other), Some(text)) => folding.equates(other, text),
        _ => other == json,
    };
    let listed = (condition.null && json == "null") || condition.others.iter().any(is_equal);
    (listed || holds_as_number(condition, json.trim_matches('"'))) != condition.negated
}

fn holds_as_number(Condition { numbers, bounds, .. }: &Condition, text: &str) -> bool {
    if numbers.is_empty() && bounds.is_empty() {
        return false;
    }
    let value = text.parse::<BigDecimal>().ok();
    let compared_to = |other: &BigDecimal| match text {
        "Infinity" => Some(Ordering::Greater),
        "-Infinity" => Some(Ordering::Less),
        _ => value.as_ref().map(|value| value.cmp(other)),
    };
    let within = |bound, ordering: Ordering| match bound {
        Bound::Gt => ordering.is_gt(),
        Bound::Gte => ordering.is_ge(),
        Bound::Lt => ordering.is_lt(),
        Bound::Lte => ordering.is_le(),
    };
    numbers.iter().any(|number| compared_to(number) == Some(Ordering::Equal))
        || !bounds.is_empty()
            && bounds.iter().all(|(bound, limit)| compared_to(limit).is_some_and(|ordering| within(*bound, ordering)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn condition(json: serde_json::Value) -> Condition {
        serde_json::from_value(json).unwrap()
    }

    #[test]
    fn null_and_nan_are_within_no_bounds() {
        let positive = condition(json!({"bounds": [["gt", "0"]]}));
        assert_eq!(
            ["null", r#""NaN""#, r#""-Infinity""#, r#""Infinity""#, "1e-300"].map(|json| holds(&positive, json)),
            [false, false, false, true, true]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded(256))]

        /// Each test is of a column that is true, false or lacking.
        #[test]
        fn a_lacking_column_matters_only_if_its_value_could_change_the_verdict(
            alternatives in prop::collection::vec(prop::collection::vec(any::<Option<bool>>(), 1..4), 1..4),
        ) {
            let tests = (0..).zip(&alternatives).flat_map(|(place, tests)| tests.iter().map(move |test| (place, test)));
            let conditions: Vec<_> = tests
                .map(|(place, test)| json!({"alternative": place, "column": json!(test).to_string(), "others": ["true"]}))
                .map(condition)
                .collect();
            let [at_least, at_most] = [false, true]
                .map(|lacking| alternatives.iter().any(|tests| tests.iter().all(|test| test.unwrap_or(lacking))));
            let verdict = matches(&conditions, |column| (column != "null").then(|| column.to_owned()));
            prop_assert_eq!(verdict, if at_least == at_most { Ok(at_least) } else { Err("null") });
        }

        #[test]
        fn neighbours_beyond_a_floats_precision_compare_exactly(limit in (1i64 << 60)..(1 << 61), offset in -2..=2i64) {
            let value = format!("{}.00", limit + offset);
            prop_assert_eq!(holds(&condition(json!({"bounds": [["gte", limit.to_string()]]})), &value), offset >= 0);
            prop_assert_eq!(holds(&condition(json!({"numbers": [limit.to_string()], "negated": true})), &value), offset != 0);
        }
    }
}
