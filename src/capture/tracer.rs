//! Notes each change for the trace, with what was decided for each of its entity's endpoints.

use std::sync::Arc;

use foldhash::HashSet;

use super::Suppression;
use crate::model::{
    Boundary, ControlNumber, Decision, Form, Kind, LaneId, Micros, Operation, Routed, TraceHash, Traced,
};
use crate::view::{Change, Entity, Renderer};

/// `sql/internal/trace.sql` puts it between an entity's id and each of a key's values too.
const SEPARATOR: u8 = 0x1f;
/// Transactions may suppress for any set of endpoints.
const MOST_FORMS: usize = 100_000;

/// A change whose events have just been rendered.
pub struct RenderedChange<'a> {
    entity: &'a Entity,
    number: ControlNumber,
    committed_at: Micros,
    pub correlation_id: Option<&'a str>,
    events: &'a [Routed],
    suppression: &'a Suppression,
}

impl<'a> RenderedChange<'a> {
    pub(super) fn new(
        entity: &'a Entity,
        &Boundary { control_number: number, committed_at, .. }: &Boundary,
        renderer: &'a Renderer,
        events: &'a [Routed],
        suppression: &'a Suppression,
    ) -> Self {
        let correlation_id = renderer.context.correlation_id.as_deref();
        Self { entity, number, committed_at, correlation_id, events, suppression }
    }
}

#[derive(Default)]
pub struct Tracer {
    /// The trace has what a restart brings again up to here. `None` while it is off.
    pub after: Option<ControlNumber>,
    forms: HashSet<Arc<Form>>,
    form: Form,
    text: Vec<u8>,
    correlation: (String, TraceHash),
}

impl Tracer {
    /// A row that has changed its key is found under both.
    pub fn row(&mut self, rendered: &RenderedChange<'_>, change: &Change<'_>, out: &mut Vec<Traced>) {
        if !self.wants(rendered) {
            return;
        }
        let kind = match change.operation {
            Operation::Insert => Kind::Created,
            Operation::Update => Kind::Updated,
            Operation::Delete => Kind::Deleted,
        };
        let sides = [Some(kind), change.has_another_key().then_some(Kind::Deleted)];
        for side in sides.into_iter().flatten() {
            let key = self.key(rendered, |text| change.write_key(side, SEPARATOR, text));
            self.note(rendered, kind.word(), key, out);
        }
    }

    pub fn other(&mut self, rendered: &RenderedChange<'_>, word: &str, key: Option<&str>, out: &mut Vec<Traced>) {
        if self.wants(rendered) {
            let write = |text: &mut Vec<u8>| key.map(|key| text.extend(std::iter::once(SEPARATOR).chain(key.bytes())));
            let key = self.key(rendered, write);
            self.note(rendered, word, key, out);
        }
    }

    fn wants(&self, rendered: &RenderedChange<'_>) -> bool {
        self.after.is_some_and(|after| rendered.number > after) && !rendered.entity.routing.routes.is_empty()
    }

    fn key(
        &mut self,
        rendered: &RenderedChange<'_>,
        write: impl FnOnce(&mut Vec<u8>) -> Option<()>,
    ) -> Option<TraceHash> {
        self.text.clear();
        self.text.extend_from_slice(itoa::Buffer::new().format(rendered.entity.routing.entity_id.0).as_bytes());
        write(&mut self.text).map(|()| TraceHash::of(&self.text))
    }

    fn note(&mut self, rendered: &RenderedChange<'_>, word: &str, key: Option<TraceHash>, out: &mut Vec<Traced>) {
        let correlation = rendered.correlation_id.map(|id| {
            if self.correlation.0 != id || id.is_empty() {
                self.correlation = (id.into(), TraceHash::of(id.as_bytes()));
            }
            self.correlation.1
        });
        let (number, committed_at, form) = (rendered.number, rendered.committed_at, self.form(rendered, word));
        out.push(Traced { number, committed_at, key, correlation, form });
    }

    fn form(&mut self, rendered: &RenderedChange<'_>, word: &str) -> Arc<Form> {
        let decide = |lane: LaneId| match () {
            () if rendered.suppression.covers(lane.endpoint_id) => Decision::Suppressed,
            () if rendered.events.iter().any(|routed| routed.lane == lane) => Decision::Sent,
            () => Decision::FilteredOut,
        };
        self.form.entity_id = rendered.entity.routing.entity_id;
        word.clone_into(&mut self.form.word);
        self.form.decisions.clear();
        self.form.decisions.extend(rendered.entity.lanes().map(|lane| (lane.endpoint_id, decide(lane))));
        if let Some(known) = self.forms.get(&self.form) {
            return known.clone();
        }
        if self.forms.len() >= MOST_FORMS {
            self.forms.clear();
        }
        let form = Arc::new(self.form.clone());
        self.forms.insert(form.clone());
        form
    }
}
