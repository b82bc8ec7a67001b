//! The console's pages and forms, which are data: `pages/*.toml` and `forms/*.toml`.

use std::collections::HashMap;

use serde::Deserialize;

use super::form::{Field, Form};
use super::page::{Download, Page};

const FILES: [&str; 6] = [
    include_str!("pages/watch.toml"),
    include_str!("pages/setup.toml"),
    include_str!("forms/endpoints.toml"),
    include_str!("forms/entities.toml"),
    include_str!("forms/events.toml"),
    include_str!("forms/stored.toml"),
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Definitions {
    #[serde(rename = "page")]
    pub pages: Vec<Page>,
    #[serde(rename = "download")]
    pub downloads: Vec<Download>,
    #[serde(rename = "form")]
    pub forms: HashMap<String, Form>,
    /// Those that several forms have, and name instead of repeating.
    pub fields: HashMap<String, Field>,
    pub choices: HashMap<String, String>,
}

impl Definitions {
    pub fn load() -> Result<Self, toml::de::Error> {
        let mut all = Self::default();
        for file in FILES {
            let Self { pages, downloads, forms, fields, choices } = toml::from_str(file)?;
            all.pages.extend(pages);
            all.downloads.extend(downloads);
            all.forms.extend(forms);
            all.fields.extend(fields);
            all.choices.extend(choices);
        }
        let models = all.forms.clone();
        for form in all.forms.values_mut() {
            if let Some(model) = form.like.as_ref().and_then(|name| models.get(name)) {
                *form = Form { button: form.button.clone(), title: form.title.clone(), ..model.clone() };
            }
        }
        Ok(all)
    }

    pub fn page(&self, name: &str) -> Option<&Page> {
        self.pages.iter().find(|page| page.name == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_is_offered_by_some_page_and_every_name_is_known() {
        let all = Definitions::load().unwrap();
        let listings = all.pages.iter().flat_map(|page| &page.listings);
        let offers = all
            .pages
            .iter()
            .flat_map(|page| &page.forms)
            .chain(listings.flat_map(|it| it.forms.iter().chain(&it.row_forms)));
        let offered: std::collections::BTreeSet<_> = offers.filter_map(|offer| offer.split(' ').next()).collect();
        assert_eq!(offered, all.forms.keys().map(String::as_str).collect());
        for (name, form) in &all.forms {
            assert_eq!(form.fields(&all).count(), form.fields.len(), "{name}");
        }
    }
}
