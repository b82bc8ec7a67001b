//! `${NAME}` inside a configuration file's strings, which is that environment variable. `$${` is a literal `${`.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Its offset in the file, and its cause.
type Mistake = (usize, String);

pub fn escape(text: &str) -> String {
    text.replace("${", "$${")
}

pub fn fill_table(table: &mut DeTable<'_>) -> Result<(), Mistake> {
    for (mut key, mut value) in std::mem::take(table) {
        let offset = key.span().start;
        *key.get_mut() = filled(key.get_ref(), environment).map_err(|cause| (offset, cause))?.into();
        fill_value(&mut value)?;
        if table.insert(key, value).is_some() {
            return Err((offset, "with its variables filled in, this key is there twice".into()));
        }
    }
    Ok(())
}

fn fill_value(value: &mut Spanned<DeValue<'_>>) -> Result<(), Mistake> {
    let offset = value.span().start;
    match value.get_mut() {
        DeValue::String(text) => *text = filled(text, environment).map_err(|cause| (offset, cause))?.into(),
        DeValue::Array(items) => items.iter_mut().try_for_each(fill_value)?,
        DeValue::Table(table) => fill_table(table)?,
        _ => {}
    }
    Ok(())
}

fn environment(name: &str) -> Result<String, String> {
    std::env::var(name).map_err(|error| match error {
        std::env::VarError::NotPresent => {
            format!("the variable {name} is not set\n  Export it, or write $${{ for ${{.")
        }
        std::env::VarError::NotUnicode(_) => format!("the variable {name} is not UTF-8"),
    })
}

fn filled(mut text: &str, value_of: impl Fn(&str) -> Result<String, String>) -> Result<String, String> {
    let mut out = String::new();
    while let Some((before, after)) = text.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            text = after;
            continue;
        }
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        let (name, rest) = (after.split_once('}').filter(|(name, _)| is_name(name)))
            .ok_or("a ${ is not followed by a variable's name and }\n  Write ${NAME}, or $${ for ${.")?;
        out.extend([before, &value_of(name)?]);
        text = rest;
    }
    Ok(out + text)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn escaped_text_comes_back_and_a_value_is_not_filled_again(text in "[${}aé]{0,10}", value in "[${}a]{0,6}") {
            let template = format!("${{A}}{}", escape(&text));
            prop_assert_eq!(filled(&template, |_| Ok(value.clone())), Ok(value.clone() + &text));
        }
    }
}
