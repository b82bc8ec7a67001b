//! Carries out each submitted form once. A second click, or a reload, gets the first one's answer.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use ring::digest::{SHA256, digest};

use super::fields::Fields;
use super::form::Refusal;

const REMEMBERED: usize = 1000;

type Answer = Result<String, Refusal>;
type Awaited = Shared<BoxFuture<'static, Answer>>;

#[derive(Default)]
pub struct Submissions(Mutex<VecDeque<(Vec<u8>, Awaited)>>);

impl Submissions {
    /// `work` goes on even if the browser hangs up, as it does at a second click.
    pub fn once(
        &self,
        form: &Fields,
        work: impl Future<Output = Answer> + Send + 'static,
    ) -> impl Future<Output = Answer> {
        let key = digest(&SHA256, form.json().as_bytes()).as_ref().to_vec();
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, answer)) = known.iter().find(|(other, _)| *other == key) {
            return answer.clone();
        }
        let answer =
            tokio::spawn(work).map(|ended| ended.map_err(|error| Refusal::of(error.to_string()))?).boxed().shared();
        known.push_front((key, answer.clone()));
        known.truncate(REMEMBERED);
        answer
    }
}
