//! Rewrites stored events without what was excluded, masked or erased after they were made.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::batch::{self, Encoding};
use super::{CALL_LIMIT, Store, heads_and_payloads, serve};
use crate::model::{ControlNumber, EntityId, RequestId};
use crate::postgres::{Result, within};
use crate::view::Screen;

#[derive(Deserialize)]
struct Head {
    position: Vec<i64>,
    #[serde(flatten)]
    encoding: Encoding,
    /// Only the last row has these, and no payload.
    request_id: Option<RequestId>,
    entity_id: Option<EntityId>,
}

#[derive(Serialize)]
struct Rewritten<'a> {
    position: &'a [i64],
    format: Option<u8>,
    key: Option<String>,
    #[serde(skip)]
    payload: Vec<u8>,
}

impl Store {
    /// Does a little of this request, which `screen` must be at least as recent as. Returns whether there is more.
    pub async fn redact(&self, request: RequestId, screen: &Screen) -> Result<bool> {
        let rows = self.fetch("unredacted", json!({})).await?;
        let mut stored = heads_and_payloads::<Head>(&rows)?;
        let last = stored.pop().filter(|(head, _)| head.request_id == Some(request));
        let Some((Head { position, entity_id: Some(entity_id), .. }, _)) = last else { return Ok(false) };
        let rewritten: Vec<_> =
            stored.iter().filter_map(|(head, payload)| rewrite(head, payload, entity_id, screen)).collect();
        let payloads: Vec<_> = rewritten.iter().map(|row| Some(&*row.payload)).collect();
        let given = json!({"request_id": request, "position": position, "rewritten": rewritten});
        let _lock = self.lock_session().await?;
        within(CALL_LIMIT, serve(&self.session, "save_redacted", &given, &payloads)).await.map(|()| true)
    }
}

/// `None` if it has nothing to remove, or is not an event.
fn rewrite<'a>(head: &'a Head, payload: &[u8], entity_id: EntityId, screen: &Screen) -> Option<Rewritten<'a>> {
    let (mut events, mut has_changed) = (Vec::new(), false);
    for stored in head.encoding.unpack(payload, ControlNumber(i64::MIN)) {
        let mut event = stored.ok()?.event;
        has_changed |= screen.conceal(entity_id, &mut event).ok()?;
        events.push(event);
    }
    let (first, position) = (events.first().filter(|_| has_changed)?, &head.position);
    Some(match head.encoding.format {
        Some(_) => Rewritten { position, format: Some(batch::FORMAT), key: None, payload: batch::pack(&events) },
        None => Rewritten { position, format: None, key: first.key().map(Into::into), payload: first.body.to_vec() },
    })
}
