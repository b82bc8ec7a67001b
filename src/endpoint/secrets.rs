//! An endpoint's secrets: those that came in its URL, and named ones from systemd's credentials or the environment.

use std::io::ErrorKind;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use secrecy::ExposeSecret;

use super::Fault;
use crate::blocking;
use crate::model::{Destination, Secret};
use crate::view::mask;

const REFERENCE: &str = "{secret.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets {
    password: Option<Secret>,
    query: Option<Secret>,
    /// Those that the URL or an option refers to as `{secret.NAME}`.
    referred: Vec<(String, Secret)>,
    /// The URL's user and the password, as HTTP sends them.
    basic: Option<Secret>,
}

impl Secrets {
    /// As they are now.
    pub async fn of(destination: &Destination) -> Result<Self, Fault> {
        let password = match (destination.options["secret"].as_str(), &destination.password) {
            (Some(name), _) => Some(named(name).await?),
            (None, Some(escaped)) => Some(Secret(decoded(escaped.0.expose_secret()).into())),
            (None, None) => None,
        };
        let text = format!("{} {}", destination.url, destination.options);
        let mut referred = Vec::new();
        for rest in text.split(REFERENCE).skip(1) {
            if let Some((name, _)) = rest.split_once('}') {
                referred.push((name.to_owned(), named(name).await?));
            }
        }
        let login = |user| format!("{user}:{}", password.as_ref().map_or("", |secret| secret.0.expose_secret()));
        let basic = destination.user.as_ref().map(|user| Secret(BASE64_STANDARD.encode(login(decoded(user))).into()));
        Ok(Self { password, query: destination.query.clone(), referred, basic })
    }

    pub fn basic(&self) -> Option<&str> {
        self.basic.as_ref().map(|secret| secret.0.expose_secret())
    }

    /// The secret that the endpoint names, or else its URL's password.
    pub fn password(&self) -> Option<&str> {
        self.password.as_ref().map(|secret| secret.0.expose_secret())
    }

    /// What followed the `?` of an HTTP URL.
    pub fn query(&self) -> Option<&str> {
        self.query.as_ref().map(|secret| secret.0.expose_secret())
    }

    /// The text with each `{secret.NAME}` replaced.
    pub fn fill(&self, text: &str) -> String {
        let fill = |text: String, (name, secret): &(String, Secret)| {
            text.replace(&format!("{REFERENCE}{name}}}"), secret.0.expose_secret())
        };
        self.referred.iter().fold(text.into(), fill)
    }

    /// Blanks out any of them that a server has echoed, and then cuts the text short.
    pub fn conceal(&self, mut text: String) -> String {
        const SHORTEST: usize = 6;
        const MOST_BYTES: usize = 1200;
        let parameters = self.query().into_iter().flat_map(|query| query.split('&'));
        let values = parameters.map(|parameter| parameter.split_once('=').map_or(parameter, |(_, value)| value));
        let named = self.referred.iter().map(|(_, secret)| secret.0.expose_secret());
        for secret in self
            .basic()
            .into_iter()
            .chain(self.password())
            .chain(named)
            .chain(values)
            .filter(|secret| secret.len() >= SHORTEST)
        {
            text = text.replace(secret, "***").replace(&decoded(secret), "***");
        }
        text.truncate(text.floor_char_boundary(MOST_BYTES));
        text
    }
}

pub fn decoded(escaped: &str) -> String {
    percent_decode_str(escaped).decode_utf8_lossy().into_owned()
}

/// Whoever then needs it and lacks it says so.
pub async fn load_mask() {
    if let Ok(secret) = named("mask").await {
        mask::set_secret(secret.0.expose_secret());
    }
}

async fn named(name: &str) -> Result<Secret, Fault> {
    if let Some(directory) = std::env::var_os("CREDENTIALS_DIRECTORY") {
        // systemd puts the credential's id before each file of a directory that it loads.
        for file in [name.to_owned(), format!("secret_{name}")] {
            let path = Path::new(&directory).join(file);
            match blocking::read_text(&path).await {
                Ok(text) => return Ok(Secret(text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']).into())),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    return Err(Fault::of(format_args!("cannot read the credential {}: {error}", path.display())));
                }
            }
        }
    }
    let variable = format!("ROWCAST_SECRET_{}", name.to_uppercase().replace('-', "_"));
    std::env::var(&variable).map(|text| Secret(text.into())).map_err(|_| {
        Fault(format!(
            "the secret is not set; give the daemon the systemd credential {name} or the variable {variable}"
        ))
    })
}
