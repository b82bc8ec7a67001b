//! `rowcast doctor`: the database's own findings, and whether each endpoint can be reached from here.

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::endpoint::{self, Fault, Secrets};
use crate::model::Destination;
use crate::postgres::{Result, Settings};
use crate::store::{Store, install};

const LACKS_RUN: &str = "select 'problem' as severity, 'privilege' as code, 'doctor takes the privilege run' as message, \
    'Connect as the daemon''s role, or use: rowcast status' as remedy from pg_proc \
    where proname = '_examine' and pronamespace = to_regnamespace('rowcast') and not has_function_privilege(oid, 'execute')";

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    /// `ok`, `warning` or `problem`.
    pub severity: String,
    pub code: String,
    pub message: String,
    pub remedy: Option<String>,
}

impl Finding {
    fn new(severity: &str, code: &str, message: String, remedy: Option<&str>) -> Self {
        Self { severity: severity.into(), code: code.into(), message, remedy: remedy.map(Into::into) }
    }

    pub fn is_problem(&self) -> bool {
        self.severity == "problem"
    }
}

/// The gravest findings come last, where a terminal leaves them in sight.
pub async fn examine(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = gather(settings, &mut findings).await {
        let text = error.to_string();
        let (message, remedy) =
            text.split_once("\n  ").unwrap_or((&text, "Check the connection settings and the role."));
        findings.push(Finding::new("problem", "database", message.into(), Some(remedy)));
    }
    findings.sort_by_key(|finding| (finding.is_problem(), finding.severity != "ok"));
    findings
}

async fn gather(settings: &Settings, findings: &mut Vec<Finding>) -> Result<()> {
    let store = Store::connect(settings).await?;
    let query = async |query: &str| {
        store.json::<Vec<Finding>>(&format!("select coalesce(json_agg(f), '[]') from ({query}) f"), &[]).await
    };
    // First, or a role that only monitors would be advised to get REPLICATION.
    findings.extend(query(LACKS_RUN).await?);
    if !findings.is_empty() {
        return Ok(());
    }
    findings.extend(query(install::PREFLIGHT).await?);
    if findings.is_empty() {
        findings.push(Finding::new(
            "ok",
            "server",
            "the server's settings and the role's privileges allow replication".into(),
            None,
        ));
    }
    install::require_current(&store.session).await?;
    findings.extend(query("select * from rowcast._examine()").await?);
    let orders = store.orders().await?;
    // A restored copy must not even connect to its original's brokers.
    if orders.halt.is_none() {
        findings.extend(join_all(orders.endpoints.iter().map(|endpoint| reach(&endpoint.destination, settings))).await);
    }
    Ok(())
}

async fn reach(destination: &Destination, settings: &Settings) -> Finding {
    let name = &destination.name;
    let secrets = match Secrets::of(destination) {
        Ok(secrets) => secrets,
        Err(fault) => {
            let remedy =
                "Give doctor the same secret to check it. A running daemon reports its own view above or in status.";
            return Finding::new(
                "warning",
                "endpoint_unchecked",
                format!("endpoint {name} was not tried: {fault}"),
                Some(remedy),
            );
        }
    };
    let connect = async {
        let connection = endpoint::open(destination, settings)?.connect(&secrets).await?;
        let _ = tokio::time::timeout(std::time::Duration::from_secs(1), connection.close()).await;
        Ok::<_, Fault>(())
    };
    match connect.await {
        Ok(()) => Finding::new("ok", "endpoint", format!("endpoint {name} is reachable"), None),
        Err(fault) => {
            let remedy = "Check the broker, and the endpoint's URL, password and permissions.";
            Finding::new(
                "problem",
                "endpoint_failing",
                format!("endpoint {name}: {}", secrets.conceal(fault.0)),
                Some(remedy),
            )
        }
    }
}
