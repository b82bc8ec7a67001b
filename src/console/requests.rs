//! Answers each kind of request.

use std::sync::Arc;

use askama::Template;
use axum::body::Body;
use axum::extract::{Form, Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;

use super::database::Database;
use super::definitions::Definitions;
use super::explain;
use super::fields::{Fields, statement};
use super::form::Refusal;
use super::frame::Frame;
use super::guard::Token;
use super::submissions::Submissions;
use crate::postgres::{DENIED, Error};
use crate::store::api::Api;

pub struct Site {
    pub definitions: Definitions,
    pub databases: Vec<Database>,
    pub submissions: Submissions,
}

#[derive(Deserialize)]
pub struct Place {
    /// From 1.
    database: usize,
    #[serde(default)]
    page: String,
}

/// Why there is no page, and what to say instead.
struct Notice(StatusCode, String);

impl From<Error> for Notice {
    fn from(error: Error) -> Self {
        let status = match error.code() {
            Some(DENIED) => StatusCode::FORBIDDEN,
            // Not a server that is starting or stopping.
            Some(code) if !code.starts_with("57") => StatusCode::BAD_REQUEST,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, explain(&error))
    }
}

impl From<askama::Error> for Notice {
    fn from(error: askama::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

fn closed() -> Notice {
    Notice(StatusCode::FORBIDDEN, "There is no such page, or this role needs a privilege for it.".into())
}

/// A request's session, and what surrounds its page.
struct Visit<'a> {
    database: &'a Database,
    frame: Frame<'a>,
    api: Result<Api, Notice>,
}

impl Site {
    async fn visit(&self, place: usize, here: String) -> Option<Visit<'_>> {
        let database = self.databases.get(place.checked_sub(1)?)?;
        let mut frame = Frame {
            definitions: &self.definitions,
            databases: self.databases.iter().map(|database| &database.settings).collect(),
            place,
            permitted: Default::default(),
            here,
            done: String::new(),
            nonce: Token::random().ok()?.to_string(),
        };
        let api = async {
            let api = database.lend().await?;
            frame.permitted.extend(api.value::<Vec<String>>("select array(table rowcast._permitted)", &[]).await?);
            Ok(api)
        };
        let api = api.await;
        Some(Visit { database, frame, api })
    }

    /// Only a page of the console's own, whatever a link says.
    fn back(&self, values: &Fields) -> String {
        let back = values.get("back");
        let is_own = self.definitions.page(back.split('?').next().unwrap_or_default()).is_some();
        if is_own && back.bytes().all(|byte| byte.is_ascii_graphic()) { back } else { "./" }.into()
    }
}

impl Visit<'_> {
    fn api(&self) -> Result<&Api, Notice> {
        self.api.as_ref().map_err(|Notice(status, text)| Notice(*status, text.clone()))
    }

    fn end(self, outcome: Result<Response, Notice>) -> Response {
        self.api.into_iter().for_each(|api| self.database.give_back(api));
        outcome.unwrap_or_else(|Notice(status, text)| {
            let page = self.frame.render_notice(&text, status == StatusCode::SERVICE_UNAVAILABLE);
            (status, Html(page.unwrap_or_default())).into_response()
        })
    }

    async fn page(&self, name: &str, asked: Fields) -> Result<Response, Notice> {
        let (api, page) = (self.api()?, self.frame.page(name).ok_or_else(closed)?);
        let mut given = asked.clone();
        if let Some((entity, key)) = entity_and_key(api, asked.get("find")).await? {
            given = given.with("entity", entity).with("key", key);
        }
        Ok(Html(page.load(&self.frame, api, asked, given).await?.render()?).into_response())
    }

    async fn form(&self, values: Fields, refusal: Option<Refusal>) -> Result<Response, Notice> {
        let (api, form) = (self.api()?, self.frame.form(values.get("do")).ok_or_else(closed)?);
        let shown =
            form.load(&self.frame, api, values, refusal).await?.map_err(|why| Notice(StatusCode::CONFLICT, why))?;
        let status = if shown.is_refused() { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK };
        Ok((status, Html(shown.render()?)).into_response())
    }

    async fn download(&self, asked: Fields) -> Result<Response, Notice> {
        self.api()?;
        let (download, api) = (self.frame.download(asked.get("of")).ok_or_else(closed)?, self.database.lend().await?);
        let mut lines = Box::pin(api.lines(&statement(&download.query), &[Some(&asked.json())]).await?);
        // The first line is awaited, so that a refusal can still be a page.
        let first =
            lines.try_next().await?.ok_or(Notice(StatusCode::NOT_FOUND, "There is nothing to download.".into()))?;
        let lines = stream::iter([Ok(first)]).chain(lines).inspect(move |_| {
            let _outlives_its_lines = &api;
        });
        let file = asked.with("database", &self.database.settings.database).fill(&download.file);
        let words = file.split('.').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(".");
        let file = words.replace(|it: char| !it.is_ascii_alphanumeric() && !"._-".contains(it), "_");
        let disposition = format!(r#"attachment; filename="{file}""#);
        let headers = [(header::CONTENT_TYPE, "application/json"), (header::CONTENT_DISPOSITION, &disposition)];
        Ok((headers, Body::from_stream(lines)).into_response())
    }
}

/// If a search starts with an entity's name, with or without its schema. The key is empty if nothing follows.
async fn entity_and_key(api: &Api, search: &str) -> Result<Option<(String, String)>, Error> {
    const NAMED: &str = "select entity, nullif(trim(substr($1, length(name) + 1)), '') \
        from (select distinct entity from rowcast.activations) entities, \
             unnest(array[entity, substr(entity, strpos(entity, '.') + 1)]) name \
        where lower($1 || ' ') ^@ lower(name || ' ') order by length(name) desc limit 1";
    let rows = if search.is_empty() { Vec::new() } else { api.call(NAMED, &[Some(search)]).await? };
    let Some(row) = rows.first() else { return Ok(None) };
    let entity: &str = row.try_get(0)?;
    Ok(Some((entity.into(), api.shown_key(Some(entity), row.try_get(1)?).await?.unwrap_or_default())))
}

pub async fn start(
    State(site): State<Arc<Site>>,
    Path(place): Path<Place>,
    Query(asked): Query<Fields>,
) -> Result<Response, StatusCode> {
    let visit = site.visit(place.database, String::new()).await.ok_or(StatusCode::NOT_FOUND)?;
    // A subscriber starts where it has something to do.
    let first = ["overview", "catalog"].into_iter().find(|name| visit.frame.page(name).is_some()).map(String::from);
    let first = first.or_else(|| Some(visit.frame.menu().first()?.1.first()?.name.clone()));
    let none = || {
        Notice(StatusCode::FORBIDDEN, "This role's privileges have no page. Ask for monitor or view_catalog.".into())
    };
    let outcome = visit.api().and_then(|_| first.ok_or_else(none));
    Ok(visit.end(outcome.map(|page| Redirect::to(&format!("{page}?{}", asked.query_string())).into_response())))
}

pub async fn show(
    State(site): State<Arc<Site>>,
    Path(place): Path<Place>,
    Query(asked): Query<Fields>,
) -> Result<Response, StatusCode> {
    let (done, mut asked) = (asked.get("done").to_owned(), asked.with("done", ""));
    asked.trim(|name| matches!(name, "search" | "find"));
    let here = format!("{}?{}", place.page, asked.query_string());
    let mut visit = site.visit(place.database, here).await.ok_or(StatusCode::NOT_FOUND)?;
    visit.frame.done = done;
    let outcome = visit.page(&place.page, asked).await;
    Ok(visit.end(outcome))
}

pub async fn open_form(
    State(site): State<Arc<Site>>,
    Path(place): Path<Place>,
    Query(asked): Query<Fields>,
) -> Result<Response, StatusCode> {
    let visit = site.visit(place.database, site.back(&asked)).await.ok_or(StatusCode::NOT_FOUND)?;
    // With a nonce it would be tried out, and a link must change nothing.
    let outcome = visit.form(asked.with("nonce", ""), None).await;
    Ok(visit.end(outcome))
}

pub async fn submit(
    State(site): State<Arc<Site>>,
    Path(place): Path<Place>,
    Form(mut values): Form<Fields>,
) -> Result<Response, StatusCode> {
    let visit = site.visit(place.database, site.back(&values)).await.ok_or(StatusCode::NOT_FOUND)?;
    let outcome = async {
        let (_, form) = (visit.api()?, visit.frame.form(values.get("do")).ok_or_else(closed)?);
        form.trim(&site.definitions, &mut values);
        if !values.get("preview").is_empty() {
            return visit.form(values, None).await;
        }
        let (shared, form_copy, given) = (site.clone(), form.clone(), values.clone());
        let work = async move {
            let database = &shared.databases[place.database - 1];
            let api = database.lend().await.map_err(|error| Refusal::of(explain(&error)))?;
            let outcome = form_copy.perform(&shared.definitions, &api, &given).await;
            database.give_back(api);
            outcome
        };
        match site.submissions.once(&values.clone().with("database", place.database.to_string()), work).await {
            Ok(done) => {
                let then = form
                    .then
                    .as_ref()
                    .filter(|link| visit.frame.page(link.split('?').next().unwrap_or_default()).is_some());
                let next = then.map_or_else(|| visit.frame.here.clone(), |link| values.fill_link(link));
                let separator = if next.contains('?') { '&' } else { '?' };
                let done = Fields::default().with("done", done).query_string();
                Ok(Redirect::to(&format!("{next}{separator}{done}")).into_response())
            }
            Err(refusal) => visit.form(values, Some(refusal)).await,
        }
    };
    let outcome = outcome.await;
    Ok(visit.end(outcome))
}

pub async fn download(
    State(site): State<Arc<Site>>,
    Path(place): Path<Place>,
    Query(asked): Query<Fields>,
) -> Result<Response, StatusCode> {
    let visit = site.visit(place.database, String::new()).await.ok_or(StatusCode::NOT_FOUND)?;
    let outcome = visit.download(asked).await;
    Ok(visit.end(outcome))
}
