//! Reads the events that are sent beside a lane: entries of the error log, and requests to move or replay.
//!
//! Invariant: an event that was not selected for this endpoint passes its present activations first. What they
//! leave out is settled here, and a request's progress never passes an event that has yet to be sent.

use serde::Deserialize;
use serde_json::json;

use super::batch::Encoding;
use super::{
    Failure, FailureReason, Origin, RequestKind, RequestProgress, Resends, ResendsWanted, Retried, Save, Store,
    heads_and_payloads,
};
use crate::model::{ControlNumber, ErrorId, LaneId, RequestId};
use crate::postgres::Result;
use crate::view::{Selection, Verdict};

const NOT_SELECTED: &str = "the endpoint's activations do not select it";

#[derive(Deserialize)]
struct Head {
    #[serde(flatten)]
    source: Source,
    reselect: bool,
    #[serde(flatten)]
    encoding: Encoding,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Source {
    ErrorLog { error_id: ErrorId },
    Request { request_id: RequestId, after: ControlNumber, left: usize, is_merged: bool, is_put_aside: bool },
}

struct Sorter {
    lane: LaneId,
    selection: Option<Selection>,
    resends: Resends,
    settled: Save,
    progress: Option<RequestProgress>,
}

impl Store {
    pub async fn read_resends(&self, wanted: ResendsWanted) -> Result<Resends> {
        let (lane, rows) = (wanted.lane, self.fetch("resends", json!(wanted)).await?);
        let stored = heads_and_payloads::<Head>(&rows)?;
        let selection = match stored.iter().any(|(head, _)| head.reselect) {
            true => Some(self.ask("selection", json!(lane)).await?),
            false => None,
        };
        let resends = Resends { events: Vec::new(), may_have_more: !stored.is_empty() };
        let mut sorter = Sorter { lane, selection, resends, settled: Save::default(), progress: None };
        stored.iter().try_for_each(|(head, payload)| sorter.sort(head, payload))?;
        if !sorter.settled.is_empty() {
            self.save(sorter.settled).await?;
        }
        Ok(sorter.resends)
    }
}

impl Sorter {
    fn sort(&mut self, head: &Head, payload: &[u8]) -> serde_json::Result<()> {
        let after = if let Source::Request { after, .. } = head.source { after } else { ControlNumber(i64::MIN) };
        for stored in head.encoding.unpack(payload, after) {
            let selection = self.selection.as_ref().filter(|_| head.reselect);
            let judge = |event| selection.map_or_else(|| Verdict::Send(Clone::clone(event)), |it| it.apply(event));
            match head.source {
                Source::ErrorLog { error_id } => {
                    let verdict = stored.as_ref().map_or_else(Verdict::unreadable, |stored| judge(&stored.event));
                    self.sort_entry(error_id, verdict);
                }
                Source::Request { request_id, left, is_merged, is_put_aside, .. } => {
                    let kind = match (is_merged, is_put_aside) {
                        (true, _) => RequestKind::Merged { since: ControlNumber(after.0 + 1) },
                        (_, true) => RequestKind::PutAside,
                        _ => RequestKind::MoveOrReplay,
                    };
                    let event = stored?.event;
                    let verdict = judge(&event);
                    let left = self.progress.filter(|last| last.id == request_id).map_or(left, |last| last.left);
                    let progress =
                        RequestProgress { id: request_id, through: event.number, left: left.saturating_sub(1) };
                    self.progress = Some(progress);
                    match verdict {
                        Verdict::Send(event) => self.resends.events.push((Origin::Request(progress, kind), event)),
                        Verdict::NotSelected => self.skip(progress),
                        Verdict::Defect(cause) => {
                            let reason = FailureReason::Unfit(cause.to_string());
                            self.settled.failures.push(Failure { lane: self.lane, event, reason });
                            self.skip(progress);
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn sort_entry(&mut self, id: ErrorId, verdict: Verdict) {
        let cause = match verdict {
            Verdict::Send(event) => return self.resends.events.push((Origin::ErrorLog(id), event)),
            Verdict::NotSelected => NOT_SELECTED.into(),
            Verdict::Defect(cause) => cause.to_string(),
        };
        let endpoint_id = self.lane.endpoint_id;
        self.settled.retried.push(Retried { id, endpoint_id, cause: Some(cause), attempted: false });
    }

    /// The event is passed together with the one before it, or without one at once.
    fn skip(&mut self, progress: RequestProgress) {
        match self.resends.events.last_mut() {
            Some((Origin::Request(earlier, _), _)) if earlier.id == progress.id => *earlier = progress,
            _ => self.settled.note_request(progress),
        }
    }
}
