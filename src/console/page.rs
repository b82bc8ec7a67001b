//! A page: listings that queries fill. `{name}` in a query is that field of the query string.

use askama::Template;
use serde::Deserialize;

use super::chart::Chart;
use super::fields::{Fields, PAGE_ROWS};
use super::frame::{Control, Frame};
use super::picture::Picture;
use super::record::Record;
use crate::postgres::{DENIED, Result};
use crate::store::api::Api;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Page {
    pub name: String,
    pub title: String,
    /// The group of the menu that it is in; or else the page that it is under.
    pub menu: Option<String>,
    pub parent: Option<String>,
    /// The name in the SQL API that a role must be able to use.
    pub needs: String,
    is_live: bool,
    /// What the field `search` looks in, and any other fields that narrow it.
    search: Option<String>,
    filters: Vec<Filter>,
    /// A query whose row is added to the fields, if the role may run it.
    given: Option<String>,
    /// A query for a row with the `text` under the title, and with the flags that `if` names.
    lead: Option<String>,
    /// Each a form's name, and perhaps `if` and a flag.
    pub forms: Vec<String>,
    downloads: Vec<Offer>,
    #[serde(rename = "listing")]
    pub listings: Vec<Listing>,
}

#[derive(Deserialize)]
struct Filter {
    name: String,
    label: String,
    #[serde(default)]
    hint: String,
}

#[derive(Deserialize)]
struct Offer {
    label: String,
    name: String,
    when: Option<String>,
}

#[derive(Deserialize)]
pub struct Download {
    pub name: String,
    pub needs: String,
    pub file: String,
    /// For its lines.
    pub query: String,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Listing {
    /// For one without columns, which its page's own template shows.
    name: String,
    title: Option<String>,
    note: Option<String>,
    needs: Option<String>,
    query: String,
    columns: Vec<Column>,
    /// By the field `skip`; or by the field `after`, which is this column of the last row.
    is_paged: bool,
    continues_after: Option<String>,
    /// Its one row is shown a column to a line.
    is_record: bool,
    has_picture: bool,
    pub forms: Vec<String>,
    pub row_forms: Vec<String>,
    /// Without this, it is left out when it has no rows.
    empty: Option<String>,
}

/// A row's `FIELD_note` is shown beneath its field, and a gauge is out of `FIELD_of`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Column {
    label: String,
    field: String,
    #[serde(default, rename = "as")]
    kind: Cell,
    /// A page, and behind `?` the row's fields that it is given.
    link: Option<String>,
    #[serde(default)]
    absent: String,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Cell {
    #[default]
    Text,
    Code,
    List,
    State,
    Count,
    Gauge,
    Time,
    Span,
    Json,
}

pub struct Shown<'a> {
    page: &'a Page,
    frame: &'a Frame<'a>,
    asked: Fields,
    lead: Record,
    listings: Vec<(&'a Listing, Vec<Record>)>,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Html<'a> {
    view: &'a Shown<'a>,
    frame: &'a Frame<'a>,
}

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview<'a> {
    view: &'a Shown<'a>,
    frame: &'a Frame<'a>,
}

impl Page {
    /// `given` is `asked`, with whatever else its queries need.
    pub async fn load<'a>(
        &'a self,
        frame: &'a Frame<'a>,
        api: &Api,
        asked: Fields,
        mut given: Fields,
    ) -> Result<Shown<'a>> {
        if let Some(query) = &self.given {
            match given.query(api, query).await {
                Err(error) if error.code() == Some(DENIED) => {}
                rows => rows?.iter().for_each(|row| given.add(row)),
            }
        }
        // A table may have been asked for by a name that is not its entity's.
        let asked = if asked.get("entity").is_empty() { asked } else { asked.with("entity", given.get("entity")) };
        let mut shown = Shown { page: self, frame, asked, lead: Record::default(), listings: Vec::new() };
        if let Some(query) = &self.lead {
            shown.lead = given.query(api, query).await?.pop().unwrap_or_default();
        }
        for listing in self.listings.iter().filter(|it| it.needs.as_ref().is_none_or(|name| frame.may(name))) {
            shown.listings.push((listing, given.query(api, &listing.query).await?));
        }
        Ok(shown)
    }
}

impl Shown<'_> {
    pub fn render(&self) -> askama::Result<String> {
        match &*self.page.name {
            "overview" => Overview { view: self, frame: self.frame }.render(),
            _ => Html { view: self, frame: self.frame }.render(),
        }
    }

    fn title(&self) -> String {
        self.asked.fill(&self.page.title)
    }

    fn sections(&self) -> impl Iterator<Item = (&Listing, &[Record])> {
        let sections = self.listings.iter().map(|(listing, rows)| (*listing, &rows[..]));
        sections.filter(|(listing, rows)| !listing.columns.is_empty() && (listing.empty.is_some() || !rows.is_empty()))
    }

    fn rows(&self, name: &str) -> &[Record] {
        self.listings.iter().find(|(listing, _)| listing.name == name).map_or(&[], |(_, rows)| rows)
    }

    fn controls(&self, offers: &[String]) -> Vec<Control> {
        self.frame.controls(offers, &self.lead, |name| self.asked.get(name).into())
    }

    fn row_controls(&self, listing: &Listing, row: &Record) -> Vec<Control> {
        self.frame.controls(&listing.row_forms, row, |name| row.text(name))
    }

    fn cures(&self, finding: &Record) -> Vec<Control> {
        self.page.listings.first().map(|findings| self.row_controls(findings, finding)).unwrap_or_default()
    }

    fn downloads(&self) -> impl Iterator<Item = (&str, String)> {
        let is_offered = |offer: &&Offer| {
            self.frame.download(&offer.name).is_some() && offer.when.as_ref().is_none_or(|flag| self.lead.has(flag))
        };
        let link = |offer: &Offer| format!("download?of={}&{}", offer.name, self.asked.query_string());
        self.page.downloads.iter().filter(is_offered).map(move |offer| (&*offer.label, link(offer)))
    }

    fn link(&self, column: &Column, row: &Record) -> Option<String> {
        let (target, names) = column.link.as_ref()?.split_once('?')?;
        let fields = names.split('&').fold(Fields::default(), |fields, name| fields.with(name, row.text(name)));
        match target.strip_prefix("download/") {
            _ if fields.iter().next().is_none() => None,
            Some(name) => self.frame.download(name).map(|_| format!("download?of={name}&{}", fields.query_string())),
            None => self.frame.page(target).map(|_| format!("{target}?{}", fields.query_string())),
        }
    }

    /// Those of the query string that a search keeps.
    fn kept(&self) -> impl Iterator<Item = (&String, &String)> {
        self.asked.iter().filter(|(name, _)| matches!(name.as_str(), "endpoint" | "cause"))
    }

    fn with(&self, name: &str, value: impl Into<String>) -> String {
        format!("{}?{}", self.page.name, self.asked.clone().with(name, value).query_string())
    }

    fn pager(&self, listing: &Listing, rows: &[Record]) -> Vec<(&str, String)> {
        let skipped: usize = self.asked.get("skip").parse().unwrap_or(0);
        let last = rows.get(PAGE_ROWS - 1).filter(|_| rows.len() > PAGE_ROWS);
        let start = |label, name| (!self.asked.get(name).is_empty()).then(|| (label, self.with(name, "")));
        let links = match &listing.continues_after {
            Some(field) => [start("First", "after"), last.map(|row| ("Next", self.with("after", row.text(field))))],
            None if listing.is_paged => [
                (skipped > 0).then(|| ("Previous", self.with("skip", skipped.saturating_sub(PAGE_ROWS).to_string()))),
                last.map(|_| ("Next", self.with("skip", skipped.saturating_add(PAGE_ROWS).to_string()))),
            ],
            None => [
                start("Newest", "below"),
                self.lead.has("older").then(|| ("Older", self.with("below", self.lead.text("older")))),
            ],
        };
        links.into_iter().flatten().collect()
    }

    fn delivered(&self) -> indicatif::HumanCount {
        indicatif::HumanCount(self.rows("traffic").iter().map(|row| row.number("events")).sum::<f64>() as u64)
    }

    fn is_healthy(&self) -> bool {
        self.rows("findings").iter().all(|finding| !finding.is("severity", "problem"))
    }

    fn throughput(&self) -> Chart {
        Chart::of(self.rows("traffic"), &["per_minute"])
    }

    fn latency(&self) -> Chart {
        Chart::of(self.rows("traffic"), &["worst", "mean"])
    }
}

impl Listing {
    fn shown<'a>(&self, rows: &'a [Record]) -> &'a [Record] {
        if self.is_paged || self.continues_after.is_some() { &rows[..rows.len().min(PAGE_ROWS)] } else { rows }
    }

    fn picture(&self, rows: &[Record]) -> Option<Picture> {
        self.has_picture.then(|| Picture::of(rows))
    }
}

impl Column {
    fn text(&self, row: &Record) -> String {
        match self.kind {
            _ if row.text(&self.field).is_empty() => self.absent.clone(),
            Cell::List => row.list(&self.field).join(", "),
            Cell::Count => row.count(&self.field).to_string(),
            Cell::Gauge => format!("{} of {}", row.count(&self.field), row.count(&self.beside("of"))),
            Cell::Time => row.time(&self.field),
            Cell::Span => row.span(&self.field),
            Cell::Json => row.indented(&self.field),
            Cell::Text | Cell::Code | Cell::State => row.text(&self.field),
        }
    }

    fn beside(&self, suffix: &str) -> String {
        format!("{}_{suffix}", self.field)
    }

    fn class(&self) -> &str {
        match self.kind {
            Cell::Count => "number",
            Cell::Time | Cell::Span => "time",
            _ => "",
        }
    }
}
