//! Prometheus metrics: what this process counts, and the gauges that the database computes.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use serde::Deserialize;

use crate::model::{Micros, SECOND};

const LATENCY_BUCKETS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, 300.0, 3600.0, 86400.0];

/// One database's.
#[derive(Default)]
pub struct Metrics {
    leader: Gauge,
    endpoints: Mutex<BTreeMap<String, EndpointMeter>>,
}

#[derive(Clone)]
pub struct EndpointMeter(Counter, Histogram);

impl EndpointMeter {
    pub fn confirmed(&self, since_commit: Micros) {
        self.0.inc();
        self.1.observe(since_commit.max(0) as f64 / SECOND as f64);
    }
}

/// This process counts as the leader while one exists.
pub struct Leading(Gauge);

impl Drop for Leading {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

impl Metrics {
    pub fn lead(&self) -> Leading {
        self.leader.set(1);
        Leading(self.leader.clone())
    }

    pub fn endpoint(&self, name: &str) -> EndpointMeter {
        let mut endpoints = self.endpoints.lock().unwrap_or_else(PoisonError::into_inner);
        let new = || EndpointMeter(Counter::default(), Histogram::new(LATENCY_BUCKETS));
        endpoints.entry(name.into()).or_insert_with(new).clone()
    }
}

#[derive(Debug, Deserialize)]
pub struct Gauges {
    pub source: String,
    gauges: Vec<DatabaseGauge>,
}

#[derive(Debug, Deserialize)]
struct DatabaseGauge {
    name: String,
    help: String,
    samples: Vec<(BTreeMap<String, String>, f64)>,
}

pub struct Scraped<'a> {
    pub source: String,
    pub metrics: &'a Metrics,
    /// `None` if the database did not answer.
    pub gauges: Option<Gauges>,
}

/// The OpenMetrics text.
pub fn encode(databases: Vec<Scraped<'_>>) -> Result<String, fmt::Error> {
    let (mut families, mut namesakes) = (Families::default(), BTreeMap::<_, usize>::new());
    for Scraped { source, metrics, gauges } in databases {
        // Prometheus would drop a series that is there twice.
        let place = *namesakes.entry(source.clone()).and_modify(|count| *count += 1).or_insert(1);
        let source = &if place == 1 { source } else { format!("{source}-{place}") };
        let is_up = ConstGauge::new(i64::from(gauges.is_some()));
        families.add("rowcast_database_up", "Whether the database answered this scrape", source, [], is_up);
        let help = "Whether this process is the one that reads and sends";
        families.add("rowcast_leader", help, source, [], metrics.leader.clone());
        for (name, EndpointMeter(delivered, latency)) in
            metrics.endpoints.lock().unwrap_or_else(PoisonError::into_inner).clone()
        {
            let labels = [("endpoint".to_owned(), name)];
            let help = "Events confirmed by an endpoint, retries aside";
            families.add("rowcast_delivered_events", help, source, labels.clone(), delivered);
            let help = "Time from commit to the endpoint's confirm";
            families.add("rowcast_commit_to_confirm_seconds", help, source, labels, latency);
        }
        for DatabaseGauge { name, help, samples } in gauges.into_iter().flat_map(|it| it.gauges) {
            for (labels, value) in samples {
                families.add(&name, &help, source, labels, ConstGauge::new(value));
            }
        }
    }
    let (mut registry, mut out) = (Registry::default(), String::new());
    registry.register_collector(Box::new(families));
    text::encode(&mut out, &registry).map(|()| out)
}

type Labels = Vec<(String, String)>;
type Sample = (Labels, Box<dyn Metric>);

/// By name, with its help. The format wants all of a name's samples together, whichever database they are from.
#[derive(Debug, Default)]
struct Families(BTreeMap<String, (String, Vec<Sample>)>);

impl Families {
    fn add(
        &mut self,
        name: &str,
        help: &str,
        source: &str,
        labels: impl IntoIterator<Item = (String, String)>,
        metric: impl Metric,
    ) {
        let labels = labels.into_iter().chain([("source".into(), source.into())]).collect();
        self.0.entry(name.into()).or_insert_with(|| (help.into(), Vec::new())).1.push((labels, Box::new(metric)));
    }
}

impl Collector for Families {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, (help, samples)) in &self.0 {
            let Some((_, first)) = samples.first() else { continue };
            let mut family = encoder.encode_descriptor(name, help, None, first.metric_type())?;
            samples.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))?;
        }
        Ok(())
    }
}
