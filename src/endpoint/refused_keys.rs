//! For kinds that send a key's messages one after another: stops those that were already on their way when an earlier
//! one of their key was refused. The scheduler holds back any that it sends once it knows.

use std::collections::HashMap;

use super::{Message, Outcome};
use crate::model::{KeyHash, Sequence};

#[derive(Default)]
pub struct RefusedKeys {
    /// By entity and key: the place of its last message that was not accepted.
    refused: HashMap<(Box<str>, KeyHash), usize>,
    /// Once this message has completed, so have all that could be held by a refusal which was known when it left.
    marker: Sequence,
}

impl RefusedKeys {
    pub fn holds(&self, message: &Message) -> bool {
        let is_news = |key| self.refused.get(&key).is_some_and(|&refused| refused >= message.sequence.completed);
        !self.refused.is_empty() && keys(message).any(is_news)
    }

    pub fn note(&mut self, message: &Message, outcome: &Outcome) {
        if message.sequence.completed >= self.marker.sent {
            let known = std::mem::replace(&mut self.marker, message.sequence).completed;
            self.refused.retain(|_, refused| *refused >= known);
        }
        if !matches!(outcome, Outcome::Accepted) {
            self.refused.extend(keys(message).map(|key| (key, message.sequence.sent)));
        }
    }
}

fn keys(message: &Message) -> impl Iterator<Item = (Box<str>, KeyHash)> {
    message.events().flat_map(|event| event.key_hashes().map(|key| (event.entity().into(), key)))
}
