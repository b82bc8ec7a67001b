//! What an event shows in place of a private value.

use std::sync::OnceLock;

use ring::hmac;

use crate::model::{Mask, json_text, write_json_string};

const STARS: &str = "****";
const SHOWN_CHARACTERS: usize = 4;

static SECRET: OnceLock<hmac::Key> = OnceLock::new();

#[derive(Debug, thiserror::Error)]
#[error(
    "a column is hashed, and the secret mask is not set; \
     give the daemon the systemd credential mask or the variable ROWCAST_SECRET_MASK"
)]
pub struct NoSecret;

/// The first one stays, so that a process gives each value one hash.
pub fn set_secret(secret: &str) {
    if !secret.is_empty() {
        SECRET.get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
    }
}

pub fn has_secret() -> bool {
    SECRET.get().is_some()
}

pub fn require_secret(is_needed: bool) -> Result<(), NoSecret> {
    if has_secret() || !is_needed { Ok(()) } else { Err(NoSecret) }
}

pub fn hash(text: &str) -> Option<String> {
    let mut digits = [0; 64];
    hex::encode_to_slice(hmac::sign(SECRET.get()?, text.as_bytes()), &mut digits).ok()?;
    String::from_utf8(digits.into()).ok()
}

/// Replaces the JSON value that begins at `start`. A tail may have no secret, and then shows nothing of a hash.
pub(super) fn apply(mask: Mask, out: &mut Vec<u8>, start: usize) {
    let json = String::from_utf8_lossy(&out[start..]);
    let Some(text) = json_text(&json) else { return };
    let masked = match mask {
        Mask::Hash => hash(&text),
        Mask::Last4 => (text.char_indices().nth_back(SHOWN_CHARACTERS - 1))
            .filter(|&(at, _)| at > 0)
            .map(|(at, _)| format!("{STARS}{}", &text[at..])),
        Mask::Redact => None,
    };
    out.truncate(start);
    write_json_string(out, masked.as_deref().unwrap_or(STARS));
}

/// What must yet be done to a stored value that had one mask, or none, so that it shows no more than `wanted` does.
pub(super) fn remaining(had: Option<Mask>, wanted: Mask) -> Option<Mask> {
    match (had, wanted) {
        (None, _) => Some(wanted),
        (Some(Mask::Last4), Mask::Hash | Mask::Redact) | (Some(Mask::Hash), Mask::Redact) => Some(Mask::Redact),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(mask: Mask, json: &str) -> String {
        let mut out = format!("x{json}").into_bytes();
        apply(mask, &mut out, 1);
        String::from_utf8(out).unwrap().split_off(1)
    }

    #[test]
    fn last4_counts_characters_and_never_shows_a_whole_value() {
        let shown = [r#""añé\"ü9""#, "12345", "1234", r#""""#, "null"].map(|json| masked(Mask::Last4, json));
        assert_eq!(shown, [r#""****é\"ü9""#, r#""****2345""#, r#""****""#, r#""****""#, "null"]);
    }
}
