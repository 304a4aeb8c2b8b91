//! Alerts, and their silences.

use std::{fmt, time::Duration};

use mcp_proto::v1::{self, ReceiverResult, Silence};

use crate::{Client, Result, model::fleet::Alert};

/// The alerts that a silence covers. Each part is empty for any.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Matcher {
    /// An alert's subject, service or node.
    pub subject: String,
    pub kind: String,
}

impl From<&Silence> for Matcher {
    fn from(silence: &Silence) -> Self {
        Self { subject: silence.subject.clone(), kind: silence.kind.clone() }
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind.as_str(), self.subject.as_str()) {
            ("", "") => write!(f, "all alerts"),
            ("", subject) => write!(f, "all alerts of {subject}"),
            (kind, "") => write!(f, "{kind} alerts"),
            (kind, subject) => write!(f, "{kind} alerts of {subject}"),
        }
    }
}

impl Client {
    pub async fn alerts(&self) -> Result<(Vec<Alert>, Vec<Silence>)> {
        let listed = self.call(async |mut master| master.list_alerts(v1::ListAlertsRequest {}).await).await?;
        Ok((listed.alerts.into_iter().map(Alert::from).collect(), listed.silences))
    }

    pub async fn test_alerts(&self) -> Result<Vec<ReceiverResult>> {
        Ok(self.call(async |mut master| master.test_alerts(v1::TestAlertsRequest {}).await).await?.results)
    }

    /// `None` ends the silence. Returns those that are now in force.
    pub async fn silence(
        &self,
        Matcher { subject, kind }: Matcher,
        length: Option<Duration>,
    ) -> Result<Vec<Silence>> {
        let seconds = length.map_or(0, |length| length.as_secs().max(1).try_into().unwrap_or(u32::MAX));
        let request = v1::SilenceRequest { subject, kind, seconds };
        Ok(self.call(async move |mut master| master.silence_alerts(request).await).await?.silences)
    }
}
