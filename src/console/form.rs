//! A form: its fields, the confirmation that it asks for, and its one statement. `{name}` there is that field.
//!
//! Invariant: a statement runs only if the present values and its question's answer are still those that the user was shown.

use askama::Template;
use ring::digest::{SHA256, digest};
use serde::Deserialize;

use super::definitions::Definitions;
use super::fields::{Fields, statement};
use super::frame::Frame;
use super::record::Record;
use super::{explain, preview};
use crate::postgres::{DENIED, Error, Result};
use crate::store::api::Api;

const GONE: &str = "What this was for is gone, or has changed. Nothing was done.";
const CHANGED: &str = "This has changed since the page was opened, so nothing was done. It is now as shown here.";

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Form {
    /// Another form, from which it differs only in its button and its title.
    pub like: Option<String>,
    pub button: String,
    pub title: Option<String>,
    /// On its own page; by default the button's first word.
    pub(super) submit: Option<String>,
    pub(super) about: String,
    /// The name in the SQL API that a role must be able to use; by default the first that its statement calls.
    pub(super) needs: Option<String>,
    /// The fields that say what it acts on, which the page that offers it gives.
    pub subject: Vec<String>,
    /// A query for the fields' present values.
    pub(super) current: Option<String>,
    /// A query for the `lines` of a confirmation. Its `stamp`, or without one those lines, must be the same when it is
    /// submitted. Its `pinned` comes back as that field.
    pub(super) question: Option<String>,
    pub fields: Vec<FieldOrName>,
    pub(super) statement: String,
    /// A query for what an event would show afterwards.
    pub(super) preview: Option<String>,
    /// `#` is what the statement returned.
    pub(super) done: String,
    /// The page that follows; by default the one that offered it.
    pub then: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub enum FieldOrName {
    Name(String),
    Field(Field),
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Field {
    name: String,
    label: String,
    kind: Kind,
    hint: String,
    help: String,
    is_required: bool,
    /// The SQL type that its text must be of.
    r#type: Option<String>,
    /// A query for each `value` and its `label`, or the name of one. For text they are suggestions.
    choices: Option<String>,
    /// The label of choosing none.
    absent: Option<String>,
    /// What each of its choices can be set to; without these, any text.
    options: Vec<String>,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    #[default]
    Text,
    Url,
    Json,
    Select,
    Flag,
    Ticks,
    Each,
}

/// Why a form was not carried out, and at which field.
#[derive(Clone)]
pub struct Refusal {
    pub message: String,
    field: Option<String>,
}

impl Refusal {
    pub fn of(message: impl Into<String>) -> Self {
        Self { message: message.into(), field: None }
    }
}

#[derive(Template)]
#[template(path = "form.html")]
pub struct Shown<'a> {
    frame: &'a Frame<'a>,
    form: &'a Form,
    values: Fields,
    fields: Vec<(&'a Field, Vec<Record>)>,
    question: Option<Record>,
    preview: Option<String>,
    refusal: Option<Refusal>,
}

impl Form {
    pub fn needs(&self) -> &str {
        let first_call = || self.statement.split_once("rowcast.")?.1.split('(').next();
        self.needs.as_deref().or_else(first_call).unwrap_or_default()
    }

    pub fn is_immediate(&self) -> bool {
        self.fields.is_empty() && self.question.is_none()
    }

    pub fn fields<'a>(&'a self, definitions: &'a Definitions) -> impl Iterator<Item = &'a Field> {
        self.fields.iter().filter_map(|field| match field {
            FieldOrName::Name(name) => definitions.fields.get(name),
            FieldOrName::Field(field) => Some(field),
        })
    }

    /// Only what is typed. A choice is a name as the database has it, which may end in a space.
    pub fn trim(&self, definitions: &Definitions, values: &mut Fields) {
        let typed: Vec<_> = self.fields(definitions).filter(|field| field.kind != Kind::Select).collect();
        values.trim(|name| typed.iter().any(|field| name.split('.').next() == Some(&field.name)));
    }

    /// With the present values, unless `values` were submitted. `Err` in the inner result says why there is no form.
    pub async fn load<'a>(
        &'a self,
        frame: &'a Frame<'a>,
        api: &Api,
        mut values: Fields,
        mut refusal: Option<Refusal>,
    ) -> Result<std::result::Result<Shown<'a>, String>> {
        let mut is_submitted = !values.get("nonce").is_empty();
        let gone = || Ok(Err(GONE.into()));
        if let Some(query) = &self.current {
            let Some(current) = values.query(api, query).await?.pop() else { return gone() };
            if is_submitted && stamp_of_all(&current) != values.get("present") {
                (values, refusal, is_submitted) = (self.place(&values), Some(Refusal::of(CHANGED)), false);
            }
            values.set("present", stamp_of_all(&current));
            values.set("about", current.text("about"));
            (!is_submitted).then(|| values.add(&current));
        }
        let mut question = None;
        if let Some(query) = &self.question {
            let Some(answer) = values.query(api, query).await?.pop() else { return gone() };
            question = Some(answer);
        }
        let mut fields = Vec::new();
        for field in self.fields(frame.definitions) {
            let query = field.choices.as_ref().map(|it| frame.definitions.choices.get(it).unwrap_or(it));
            let choices = match query {
                Some(query) => values.query(api, query).await,
                None => Ok(Vec::new()),
            };
            // Suggestions are no reason to withhold a form.
            let is_optional = |error: &Error| field.kind == Kind::Text && error.code() == Some(DENIED);
            fields
                .push((field, choices.or_else(|error| if is_optional(&error) { Ok(Vec::new()) } else { Err(error) })?));
        }
        let mut preview = None;
        if let Some(query) = self.preview.as_ref().filter(|_| refusal.is_none()) {
            match self.try_out(api, &values, query, is_submitted).await {
                Ok(event) => preview = event,
                Err(error) => refusal = Some(self.refusal(frame.definitions, &values, &error)),
            }
        }
        Ok(Ok(Shown { frame, form: self, values, fields, question, preview, refusal }))
    }

    /// The fields that say what it acts on, and where it was opened.
    fn place(&self, values: &Fields) -> Fields {
        let names = self.subject.iter().map(String::as_str).chain(["do", "back"]);
        names.fold(Fields::default(), |all, name| all.with(name, values.get(name)))
    }

    async fn try_out(&self, api: &Api, values: &Fields, query: &str, is_submitted: bool) -> Result<Option<String>> {
        api.session.batch_execute("begin").await?;
        let outcome = async {
            if is_submitted {
                api.call_once(&statement(&self.statement), &[Some(&values.json())]).await?;
            }
            values.query(api, query).await
        };
        let outcome = outcome.await;
        api.session.batch_execute("rollback").await?;
        Ok(outcome?.first().map(preview::event))
    }

    /// What to tell the user, either way.
    pub async fn perform(&self, definitions: &Definitions, api: &Api, values: &Fields) -> Result<String, Refusal> {
        let refused = |error| self.refusal(definitions, values, &error);
        for field in self.fields(definitions) {
            field.check(api, values).await.map_err(|message| Refusal { message, field: Some(field.name.clone()) })?;
        }
        let stamps =
            [(&self.current, "present", stamp_of_all as fn(&Record) -> String), (&self.question, "stamp", stamp)];
        for (query, name, stamp) in stamps {
            let Some(query) = query else { continue };
            let answer = values.query(api, query).await.map_err(refused)?.pop().ok_or_else(|| Refusal::of(GONE))?;
            (stamp(&answer) == values.get(name)).ok_or_else(|| Refusal::of(CHANGED))?;
        }
        // It alone waits for the daemon.
        if self.needs() == "test_endpoint" {
            let failure = api.test_endpoint(values.get("endpoint"), None, None).await.map_err(refused)?;
            let refusal = failure.map(|cause| Refusal::of(format!("The test event is not delivered: {cause}")));
            return refusal.map_or_else(|| Ok(values.fill(&self.done)), Err);
        }
        let (statement, given) = (statement(&self.statement), values.json());
        let (rows, warnings) = api.session.with_warnings(api.call(&statement, &[Some(&given)])).await;
        let count = rows.map_err(refused)?.first().and_then(|row| row.try_get::<_, i64>(0).ok()).unwrap_or(0);
        let done = values.fill(&self.done.replace('#', &indicatif::HumanCount(count as u64).to_string()));
        Ok(warnings.iter().fold(done, |text, warning| format!("{text}\nMind: {warning}")))
    }

    /// At the field that the error names, by its value or else by its own name.
    fn refusal(&self, definitions: &Definitions, values: &Fields, error: &Error) -> Refusal {
        let message = explain(error);
        let cause = message.lines().next().unwrap_or_default().to_lowercase().replace('_', " ");
        let says = |text: &str| {
            let text = text.to_lowercase().replace('_', " ");
            let is_apart = |character: Option<char>| character.is_none_or(|it| !it.is_alphanumeric());
            let is_whole = |(at, _)| {
                is_apart(cause[..at].chars().next_back()) && is_apart(cause[at + text.len()..].chars().next())
            };
            !text.is_empty() && cause.match_indices(&text).any(is_whole)
        };
        let typed = || self.fields(definitions).filter(|field| field.kind != Kind::Select);
        let holds_word = |field: &&Field| {
            values.get(&field.name).split(|it: char| "\"{}[]:, ".contains(it)).any(|word| word.len() > 2 && says(word))
        };
        let filled: Vec<_> = typed().filter(|field| !values.get(&field.name).is_empty()).collect();
        let field = (typed().find(|field| says(&format!("'{}'", values.get(&field.name)))))
            .or_else(|| typed().filter(|field| says(&field.name)).max_by_key(|field| field.name.len()))
            .or_else(|| typed().find(holds_word))
            .or_else(|| self.fields(definitions).find(|field| says(&field.name)))
            .or(if let [only] = filled[..] { Some(only) } else { None });
        Refusal { field: field.map(|field| field.name.clone()), message }
    }
}

impl Field {
    async fn check(&self, api: &Api, values: &Fields) -> Result<(), String> {
        let (text, members) = (values.get(&self.name), format!("{}.", self.name));
        if self.kind == Kind::Ticks && !values.iter().any(|(name, _)| name.starts_with(&members)) {
            return Err("Tick at least one.".into());
        } else if text.is_empty() {
            return if self.is_required { Err("Fill this in.".into()) } else { Ok(()) };
        }
        let Some(kind) = self.r#type.as_deref().or((self.kind == Kind::Json).then_some("jsonb")) else { return Ok(()) };
        api.call(&format!("select $1::{kind} is null"), &[Some(text)]).await.map(drop).map_err(|error| explain(&error))
    }

    fn member(&self, choice: &Record) -> String {
        format!("{}.{}", self.name, choice.text("value"))
    }
}

fn stamp(answer: &Record) -> String {
    let shown = if answer.names().any(|name| name == "stamp") { "stamp" } else { "lines" };
    short_digest(&answer.text(shown))
}

fn stamp_of_all(record: &Record) -> String {
    short_digest(&record.names().map(|name| record.json(name) + ",").collect::<String>())
}

fn short_digest(text: &str) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..8])
}

/// Without its password, and without a query or a connection string, which may hold a key.
fn without_secrets(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://").filter(|(scheme, _)| !scheme.contains('=')) else {
        return if url.contains(['=', '@']) { "" } else { url }.into();
    };
    let (login, place) = rest.rsplit_once('@').map_or((None, rest), |(login, place)| (login.split(':').next(), place));
    let place = if scheme.starts_with("amqp") { place } else { place.split('?').next().unwrap_or_default() };
    format!("{scheme}://{}{place}", login.map(|user| format!("{user}@")).unwrap_or_default())
}

impl Shown<'_> {
    pub fn is_refused(&self) -> bool {
        self.refusal.is_some()
    }

    fn title(&self) -> String {
        self.values.fill(self.form.title.as_ref().unwrap_or(&self.form.button))
    }

    fn about(&self) -> &str {
        if self.form.about.is_empty() { self.values.get("about") } else { &self.form.about }
    }

    fn submit_label(&self) -> &str {
        self.form.submit.as_deref().or(self.form.button.split(' ').next()).unwrap_or_default()
    }

    fn hidden(&self) -> Fields {
        let hidden = self.form.place(&self.values).with("present", self.values.get("present"));
        let question = self.question.as_ref();
        (hidden.with("nonce", &self.frame.nonce))
            .with("stamp", question.map(stamp).unwrap_or_default())
            .with("pinned", question.map(|answer| answer.json("pinned")).unwrap_or_default())
    }

    fn value(&self, field: &Field) -> String {
        let typed = self.values.get(&field.name);
        if field.kind == Kind::Url && self.is_refused() { without_secrets(typed) } else { typed.into() }
    }

    fn message_at(&self, field: &Field) -> Option<String> {
        let own = self.refusal.as_ref().filter(|refusal| refusal.field.as_ref() == Some(&field.name));
        let is_withheld = self.value(field) != self.values.get(&field.name);
        let lines = own.map(|refusal| &*refusal.message).into_iter();
        let lines: Vec<_> =
            lines.chain(is_withheld.then_some("Type its password or query again; that is never shown.")).collect();
        (!lines.is_empty()).then(|| lines.join("\n"))
    }
}
