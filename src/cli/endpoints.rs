//! Endpoints and listeners.

use clap::{Args, Subcommand};
use serde_json::{Map, Value};

use super::api::Api;
use super::{Failure, Outcome, output};

#[derive(Subcommand)]
pub enum EndpointCommand {
    /// Add an endpoint, or replace its URL and options
    Add {
        name: String,
        /// Its scheme picks the kind: amqp, amqps, rabbitmq-stream, https, eventgrid, amqp1, sb, kafka, history, stdout or noop
        url: String,
        #[command(flatten)]
        options: EndpointOptions,
    },
    /// Change only the URL or the options that are given; -o NAME=null clears one
    Alter {
        name: String,
        #[arg(long)]
        url: Option<String>,
        #[command(flatten)]
        options: EndpointOptions,
    },
    /// List endpoints
    List,
    /// Send one event, marked as a test, through the daemon
    Test {
        name: String,
        /// By default one that is activated to it
        #[arg(long)]
        event: Option<String>,
        /// The event's data; by default a sample
        #[arg(long, value_name = "JSON")]
        payload: Option<String>,
    },
    /// Let an endpoint's events wait, or a listener's messages
    Pause { name: String },
    /// Send what waits, and go on
    Resume { name: String },
    /// Remove an endpoint that has no events left
    Remove {
        name: String,
        /// Even if it has events, which are lost
        #[arg(long)]
        discard: bool,
        /// Give its activations, waiting events and errors to this endpoint
        #[arg(long, value_name = "ENDPOINT")]
        move_to: Option<String>,
    },
}

#[derive(Args, serde::Serialize)]
pub struct BrokerOptions {
    /// The systemd credential, or the NAME of ROWCAST_SECRET_<NAME>, that holds the password or key
    #[arg(long, value_name = "NAME")]
    secret: Option<String>,
    /// Declare this topic exchange if it is missing; an endpoint's is by default rowcast.<endpoint>
    #[arg(long)]
    exchange: Option<String>,
    /// Declare this quorum queue if it is missing, and bind it to everything on the exchange
    #[arg(long)]
    queue: Option<String>,
    /// A PEM file of authorities to trust besides the system's
    #[arg(long, value_name = "PATH")]
    ca_file: Option<String>,
}

#[derive(Args, serde::Serialize)]
pub struct EndpointOptions {
    #[command(flatten)]
    #[serde(flatten)]
    broker: BrokerOptions,
    /// By default {event}.{legal_entity}
    #[arg(long, value_name = "TEMPLATE")]
    routing_key: Option<String>,
    /// Send as headers: category, event, legal_entity or columns
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    headers: Option<Vec<String>>,
    /// rowcast, cloudevents, debezium or dynamics
    #[arg(long)]
    format: Option<String>,
    /// Put this before event names
    #[arg(long)]
    prefix: Option<String>,
    /// Send up to this many events in a message, as a JSON array
    #[arg(long, value_name = "EVENTS")]
    bundle_size: Option<u32>,
    /// Any other option or setting; the value is text, or JSON if it parses as such
    #[arg(short, long = "option", value_name = "NAME=VALUE", value_parser = option)]
    #[serde(skip)]
    options: Vec<(String, Value)>,
}

fn option(text: &str) -> Result<(String, Value), String> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}

async fn put(api: &Api, function: &str, name: &str, url: Option<&str>, mut options: EndpointOptions) -> Outcome {
    let others = Value::from(std::mem::take(&mut options.options).into_iter().collect::<Map<_, _>>()).to_string();
    let call = format!("select rowcast.{function}($1, $2, jsonb_strip_nulls($3::jsonb) || $4::jsonb)");
    api.call(&call, &[Some(name), url, Some(&serde_json::to_string(&options)?), Some(&others)]).await?;
    Ok(())
}

pub async fn endpoint(api: &Api, command: EndpointCommand) -> Outcome {
    let (name, done) = match command {
        EndpointCommand::List => return api.list("select * from rowcast.endpoints order by name", &[]).await,
        EndpointCommand::Test { name, event, payload } => {
            let cause = api.test_endpoint(&name, event.as_deref(), payload.as_deref()).await?;
            cause.map_or(Ok(()), |cause| Err(Failure::Message(format!("the test event is not delivered: {cause}"))))?;
            return Ok(output::say(&format!("Endpoint {name} confirmed the test event."))?);
        }
        EndpointCommand::Add { name, url, options } => {
            put(api, "add_endpoint", &name, Some(&url), options).await?;
            (name, "Added")
        }
        EndpointCommand::Alter { name, url, options } => {
            put(api, "alter_endpoint", &name, url.as_deref(), options).await?;
            (name, "Altered")
        }
        EndpointCommand::Pause { name } => {
            api.call("select rowcast.pause_endpoint($1)", &[Some(&name)]).await?;
            (name, "Paused")
        }
        EndpointCommand::Resume { name } => {
            api.call("select rowcast.resume_endpoint($1)", &[Some(&name)]).await?;
            (name, "Resumed")
        }
        EndpointCommand::Remove { name, discard, move_to } => {
            let remove = "select rowcast.remove_endpoint($1, $2::boolean, $3)";
            api.call(remove, &[Some(&name), Some(&discard.to_string()), move_to.as_deref()]).await?;
            (name, "Removed")
        }
    };
    Ok(output::say(&format!("{done} endpoint {name}."))?)
}

#[derive(Subcommand)]
pub enum ListenerCommand {
    /// Raise each message of a RabbitMQ queue as a business event, or change a listener
    Add {
        name: String,
        /// amqp://user@host:port/vhost or amqps://
        url: String,
        #[command(flatten)]
        broker: BrokerOptions,
        /// Raise every message as this event, instead of the one that it names
        #[arg(long)]
        event: Option<String>,
    },
    /// List listeners
    List,
    /// Remove a listener; its queue stays
    Remove { name: String },
}

pub async fn listener(api: &Api, command: ListenerCommand) -> Outcome {
    match command {
        ListenerCommand::List => api.list("select * from rowcast.listeners order by name", &[]).await,
        ListenerCommand::Add { name, url, broker, event } => {
            let add =
                "select rowcast.add_listener($1, $2, jsonb_strip_nulls($3::jsonb || jsonb_build_object('event', $4)))";
            api.call(add, &[Some(&name), Some(&url), Some(&serde_json::to_string(&broker)?), event.as_deref()]).await?;
            Ok(output::say(&format!("Added listener {name}."))?)
        }
        ListenerCommand::Remove { name } => {
            api.call("select rowcast.remove_listener($1)", &[Some(&name)]).await?;
            Ok(output::say(&format!("Removed listener {name}."))?)
        }
    }
}
