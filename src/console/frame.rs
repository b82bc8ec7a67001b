//! What surrounds every page: its database, its role, and the pages and controls that this role may use.

use std::collections::HashSet;

use askama::Template;

use super::definitions::Definitions;
use super::fields::Fields;
use super::form::Form;
use super::page::{Download, Page};
use super::record::Record;
use crate::postgres::Settings;

pub struct Frame<'a> {
    pub definitions: &'a Definitions,
    pub databases: Vec<&'a Settings>,
    /// Among those, from 1.
    pub place: usize,
    /// The names in the SQL API that the role may use.
    pub permitted: HashSet<String>,
    /// The page at hand, with its query string, to which a form returns.
    pub here: String,
    /// What the last action did.
    pub done: String,
    /// Tells this showing of a form from any other.
    pub nonce: String,
}

/// A link to a form, or a button that submits it at once.
pub struct Control {
    pub label: String,
    /// What tells it from the others of that label.
    pub subject: String,
    pub fields: Fields,
    pub is_immediate: bool,
}

impl Frame<'_> {
    pub fn may(&self, name: &str) -> bool {
        self.permitted.contains(name)
    }

    pub fn page(&self, name: &str) -> Option<&Page> {
        self.definitions.page(name).filter(|page| self.may(&page.needs))
    }

    pub fn form(&self, name: &str) -> Option<&Form> {
        self.definitions.forms.get(name).filter(|form| self.may(form.needs()))
    }

    pub fn download(&self, name: &str) -> Option<&Download> {
        self.definitions.downloads.iter().find(|download| download.name == name && self.may(&download.needs))
    }

    pub fn menu(&self) -> Vec<(&str, Vec<&Page>)> {
        let pages: Vec<_> =
            self.definitions.pages.iter().filter(|page| page.menu.is_some() && self.may(&page.needs)).collect();
        let groups = pages.chunk_by(|one, other| one.menu == other.menu);
        groups.map(|group| (group[0].menu.as_deref().unwrap_or_default(), group.to_vec())).collect()
    }

    /// The entry of the menu that the page at hand is under.
    pub fn section(&self) -> Option<&Page> {
        let page = self.definitions.page(self.here.split('?').next()?)?;
        self.page(page.parent.as_ref().unwrap_or(&page.name))
    }

    pub fn is_under(&self, page: &Page) -> bool {
        self.section().is_some_and(|section| section.name == page.name)
    }

    pub fn settings(&self) -> &Settings {
        self.databases[self.place - 1]
    }

    /// Of the offers whose flag `flags` has. `value` gives the fields that say what they act on.
    pub fn controls(&self, offers: &[String], flags: &Record, value: impl Fn(&str) -> String) -> Vec<Control> {
        let control = |offer: &String| {
            let (name, flag) = offer.split_once(" if ").map_or((&**offer, None), |(name, flag)| (name, Some(flag)));
            let form = self.form(name).filter(|_| flag.is_none_or(|flag| flags.has(flag)))?;
            let subject = form.subject.iter().fold(Fields::default(), |fields, name| fields.with(name, value(name)));
            Some(Control {
                label: form.button.clone(),
                subject: form.subject.iter().take(2).map(|name| subject.get(name)).collect::<Vec<_>>().join(" "),
                fields: subject.with("do", name).with("back", &self.here),
                is_immediate: form.is_immediate(),
            })
        };
        offers.iter().filter_map(control).collect()
    }

    /// A page that has only this to say. One that `is_passing` asks again by itself.
    pub fn render_notice(&self, notice: &str, is_passing: bool) -> askama::Result<String> {
        #[derive(Template)]
        #[template(path = "notice.html")]
        struct Html<'a> {
            frame: &'a Frame<'a>,
            notice: &'a str,
            is_passing: bool,
        }
        Html { frame: self, notice, is_passing }.render()
    }
}
