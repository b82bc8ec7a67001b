//! Where Debezium sends its records and how it shapes them, as an endpoint's URL and options.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use toml::Table;

use super::{Import, Problem};
use crate::format::debezium::AddedField;

const RABBITMQ: &str = "debezium.sink.rabbitmq";
const STREAM: &str = "debezium.sink.rabbitmqstream";
const PRODUCER: &str = "debezium.sink.kafka.producer";
const UNWRAP: &str = "io.debezium.transforms.ExtractNewRecordState";

impl Import {
    pub(super) fn endpoint(&mut self) -> Result<Table, Problem> {
        let (mut endpoint, mut debezium) = (Table::new(), self.shape()?);
        let url = match self.properties.take_word("debezium.sink.type")?.as_deref() {
            Some("rabbitmq") => self.rabbitmq(&mut endpoint, &mut debezium)?,
            Some("rabbitmqstream") => self.stream(&mut endpoint, &mut debezium)?,
            Some("http") => self.webhook()?,
            Some("kafka") | None => self.kafka(&mut endpoint)?,
            Some(_) => {
                self.note("rowcast has no such sink. Set ENDPOINT_URL to one of its own kinds.");
                "${ENDPOINT_URL}".into()
            }
        };
        let mut all = Table::from_iter([("url".into(), url.into()), ("format".into(), "debezium".into())]);
        all.extend(endpoint);
        all.insert("debezium".into(), debezium.into());
        Ok(all)
    }

    /// The option `debezium`.
    fn shape(&mut self) -> Result<Table, Problem> {
        let mut options = Table::new();
        let prefix = self.properties.take_portable("topic.prefix")?;
        let prefix = prefix.or(self.properties.take_portable("database.server.name")?);
        options.extend(prefix.map(|prefix| ("topic.prefix".into(), prefix.into())));
        for kind in ["decimal.handling", "time.precision", "binary.handling", "interval.handling", "hstore.handling"] {
            let name = format!("{kind}.mode");
            options.extend(self.properties.take_word(&name)?.map(|mode| (name, mode.into())));
        }
        let (tombstones, placeholder) = ("tombstones.on.delete", "unavailable.value.placeholder");
        options.extend(self.properties.take_flag(tombstones)?.map(|flag| (tombstones.into(), flag.into())));
        options.extend(self.properties.take(placeholder)?.map(|text| (placeholder.into(), text.into())));
        self.converters(&mut options)?;
        for list in ["transforms", "debezium.transforms"] {
            for name in self.properties.take(list)?.unwrap_or_default().split(',') {
                self.unwrap(&format!("{list}.{}", name.trim()), &mut options)?;
            }
        }
        Ok(options)
    }

    fn converters(&mut self, options: &mut Table) -> Result<(), Problem> {
        for part in ["key", "value"] {
            for name in [format!("{part}.converter"), format!("debezium.format.{part}")] {
                let is_json =
                    |class: &str| class.eq_ignore_ascii_case("json") || class.ends_with(".json.JsonConverter");
                if self.properties.take(&name)?.is_some_and(|class| !is_json(&class)) {
                    self.note(format!("{name} is not JSON, and rowcast sends only that. Consumers will notice."));
                }
            }
        }
        let mut flag = |part: &str, property: &str| {
            let names = [
                format!("{part}.converter"),
                format!("debezium.format.{part}"),
                "debezium.format".into(),
                "converter".into(),
            ];
            let first = names
                .iter()
                .map(|name| format!("{name}.{property}"))
                .find(|name| self.properties.peek(name) != Ok(None));
            let Some(name) = first else { return Ok(None) };
            let value = self.properties.peek(&name)?.map(|word| word.eq_ignore_ascii_case("true"));
            // What both converters share is taken with the value's, which come last.
            if part == "value" || name.contains("key") {
                self.properties.discard(&name);
            }
            Ok::<_, Problem>(value)
        };
        let (keys, values) = (flag("key", "schemas.enable")?, flag("value", "schemas.enable")?);
        let defaults = flag("value", "replace.null.with.default")?;
        if values.is_none() && !self.is_server {
            self.note("The file does not say whether values have schemas. Compare schemas.enable with the worker's.");
        }
        let [keys, values] = [keys, values].map(|flag| flag.unwrap_or(true));
        options.insert("schemas.enable".into(), values.into());
        options.extend((keys != values).then(|| ("key.schemas.enable".into(), keys.into())));
        options.extend(defaults.map(|flag| ("replace.null.with.default".into(), flag.into())));
        Ok(())
    }

    /// Any other transform's properties are left, and so are named as having no counterpart.
    fn unwrap(&mut self, transform: &str, options: &mut Table) -> Result<(), Problem> {
        let name = |property: &str| format!("{transform}.{property}");
        if self.properties.peek(&name("type"))?.as_deref() != Some(UNWRAP) {
            return Ok(());
        }
        self.properties.discard(&name("type"));
        options.insert("unwrap".into(), true.into());
        // Debezium 2 has two properties in the place of 3's one.
        let deletes = self.properties.take_word(&name("delete.handling.mode"))?;
        let former = match (deletes.as_deref(), self.properties.take_flag(&name("drop.tombstones"))?) {
            (None, None) => None,
            (Some("rewrite"), Some(false)) => Some("rewrite-with-tombstone"),
            (Some("rewrite"), _) => Some("rewrite"),
            (Some("none"), _) => Some("tombstone"),
            (_, Some(false)) => Some("delete-to-tombstone"),
            _ => Some("drop"),
        };
        let mode = self.properties.take_word(&name("delete.tombstone.handling.mode"))?.or(former.map(Into::into));
        options.extend(mode.map(|mode| ("unwrap.delete.tombstone.handling.mode".into(), mode.into())));
        if let Some(fields) = self.properties.take(&name("add.fields"))? {
            let (known, unknown): (Vec<_>, Vec<_>) =
                fields.split(',').map(str::trim).partition(|field| AddedField::parse(field, "").is_some());
            if !unknown.is_empty() {
                self.note(format!("Left out of add.fields, because rowcast has no such field: {}", unknown.join(", ")));
            }
            options.insert("unwrap.add.fields".into(), known.join(",").into());
        }
        let prefix = self.properties.peek(&name("add.fields.prefix"))?;
        if self.properties.discard(&name("add.fields.prefix")) {
            options.insert("unwrap.add.fields.prefix".into(), prefix.unwrap_or_default().into());
        }
        Ok(())
    }

    fn rabbitmq(&mut self, endpoint: &mut Table, debezium: &mut Table) -> Result<String, Problem> {
        let name = |property: &str| format!("{RABBITMQ}.{property}");
        let url = self.broker("amqp", RABBITMQ, endpoint, debezium)?;
        endpoint.extend(self.properties.take_portable(&name("exchange"))?.map(|it| ("exchange".into(), it.into())));
        let (key, source) = (
            self.properties.take_portable(&name("routingKey"))?,
            self.properties.take_word(&name("routingKey.source"))?,
        );
        let routing_key = match (source.as_deref(), self.properties.take_flag(&name("routingKeyFromTopicName"))?) {
            (Some("topic"), _) | (_, Some(true)) => Some("{topic}".into()),
            (Some("key"), _) => Some("{key}".into()),
            _ => key,
        };
        endpoint.extend(routing_key.map(|key| ("routing_key".into(), key.into())));
        Ok(url)
    }

    fn stream(&mut self, endpoint: &mut Table, debezium: &mut Table) -> Result<String, Problem> {
        let url = self.broker("rabbitmq-stream", STREAM, endpoint, debezium)?;
        match self.properties.take_portable(&format!("{STREAM}.stream"))? {
            Some(stream) => _ = endpoint.insert("stream".into(), stream.into()),
            None => self.note("Debezium has a stream for each topic, and rowcast one for each endpoint. Name it."),
        }
        Ok(url)
    }

    fn broker(
        &mut self,
        scheme: &str,
        sink: &str,
        endpoint: &mut Table,
        debezium: &mut Table,
    ) -> Result<String, Problem> {
        debezium
            .extend(self.properties.take(&format!("{sink}.null.value"))?.map(|it| ("null.value".into(), it.into())));
        // The stream sink has these both with and without `connection.`.
        let names = |property: &str| [format!("{sink}.connection.{property}"), format!("{sink}.{property}")];
        let mut has_password = names("password").map(|name| self.properties.discard(&name)).contains(&true);
        let mut take = |property| {
            let [one, other] = names(property).map(|name| self.properties.take_portable(&name));
            Ok::<_, Problem>(one?.or(other?))
        };
        let url = match take("uri")? {
            Some(uri) => without_password(&uri).inspect(|_| has_password = true).unwrap_or(uri),
            None => {
                let (host, port, user) = (take("host")?, take("port")?, take("username")?);
                let (vhost, tls) = (take("virtual.host")?.or(take("virtualHost")?), take("ssl.enabled")?);
                let part = |text: Option<String>| text.map(|text| url_part(&text));
                let secure = if tls.is_some_and(|flag| flag.eq_ignore_ascii_case("true")) { "s" } else { "" };
                let (user, host) = (part(user).unwrap_or("guest".into()), host.unwrap_or("localhost".into()));
                let port = port.map(|port| format!(":{port}")).unwrap_or_default();
                format!("{scheme}{secure}://{user}@{host}{port}/{}", part(vhost).unwrap_or("%2f".into()))
            }
        };
        if has_password {
            endpoint.insert("secret".into(), self.secret("mq", "the broker's password").into());
        }
        Ok(url)
    }

    /// Its query may hold a key, as that of Power Automate does.
    fn webhook(&mut self) -> Result<String, Problem> {
        let url =
            self.properties.take_portable("debezium.sink.http.url")?.ok_or("debezium.sink.http.url is missing")?;
        let url = without_password(&url)
            .inspect(|_| self.note("Name the URL's password in the option secret."))
            .unwrap_or(url);
        let Some((path, query)) = url.split_once('?') else { return Ok(url) };
        let parameters = query.split('&').zip(1..).map(|(parameter, place)| {
            let name = parameter.split_once('=').map(|(name, _)| format!("{name}=")).unwrap_or_default();
            format!(
                "{name}{{secret.{}}}",
                self.secret(&format!("query_{place}"), &format!("value {place} of the URL's query"))
            )
        });
        Ok(format!("{path}?{}", parameters.collect::<Vec<_>>().join("&")))
    }

    fn kafka(&mut self, endpoint: &mut Table) -> Result<String, Problem> {
        let mut take = |property: &str| {
            let [server, connect] =
                [PRODUCER, "producer.override"].map(|it| self.properties.take_portable(&format!("{it}.{property}")));
            Ok::<_, Problem>(server?.or(connect?))
        };
        let (hosts, protocol) =
            (take("bootstrap.servers")?, take("security.protocol")?.unwrap_or_default().to_uppercase());
        let mechanism = take("sasl.mechanism")?;
        endpoint.extend(
            mechanism.map(|it| ("properties".into(), Table::from_iter([("sasl.mechanism".into(), it.into())]).into())),
        );
        if hosts.is_none() {
            self.note("Set KAFKA_BOOTSTRAP_SERVERS to the worker's bootstrap.servers, and add any login that it has.");
        }
        let mut user = "";
        if protocol.starts_with("SASL") {
            user = "${KAFKA_USER}@";
            endpoint.insert("secret".into(), self.secret("kafka", "the password of KAFKA_USER").into());
        }
        let hosts = hosts.map_or("${KAFKA_BOOTSTRAP_SERVERS}".into(), |hosts| hosts.replace(' ', ""));
        Ok(format!("kafka{}://{user}{hosts}", if protocol.ends_with("SSL") { "+tls" } else { "" }))
    }

    fn secret(&mut self, name: &str, what: &str) -> String {
        self.note(format!(
            "Give the daemon {what} as the secret {name}, as in ROWCAST_SECRET_{}.",
            name.to_uppercase()
        ));
        name.into()
    }
}

/// `None` if it has none.
fn without_password(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let authority = rest.split(['/', '?']).next()?;
    let is_port = |text: &str| text.contains('}') || text.parse::<u16>().is_ok();
    // Otherwise it ends at a character that the password should have had escaped.
    let is_whole = authority.contains('@') || authority.rsplit_once(':').is_none_or(|(_, port)| is_port(port));
    let (login, rest) = rest.split_at(if is_whole { authority } else { rest }.rfind('@')?);
    Some(format!("{scheme}://{}{rest}", login.split_once(':')?.0))
}

fn url_part(text: &str) -> String {
    if text.contains("${") { text.into() } else { utf8_percent_encode(text, NON_ALPHANUMERIC).to_string() }
}
