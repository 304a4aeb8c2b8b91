//! Which node a certificate was issued to, so that removing the node ends the trust in it.

use std::collections::BTreeMap;

use rustls::pki_types::CertificateDer;
use x509_parser::extensions::GeneralName;

/// By identity, the Unix second up to which its tokens and certificates are refused.
pub type Revocations = BTreeMap<String, i64>;

pub const AGENT_PREFIX: &str = "agent-";
pub const REVOKED_CERTIFICATE: &str =
    "its certificate is that of a node which was removed or has joined again";

/// For the organizational unit of a certificate's subject. `issued` is a Unix second.
pub fn mark(identity: &str, issued: i64) -> String {
    format!("{identity} {issued}")
}

/// The identity, and when it got the certificate.
fn holder(certificate: &CertificateDer) -> Option<(String, i64)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let mut marks = parsed.subject().iter_organizational_unit();
    let marked = marks.find_map(|unit| {
        let (identity, issued) = unit.as_str().ok()?.split_once(' ')?;
        Some((identity.to_owned(), issued.parse().ok()?))
    });
    // Release 0.1.0 made no marks, but a node's own certificates have its name.
    marked.or_else(|| {
        let mut names = parsed.subject_alternative_name().ok()??.value.general_names.iter();
        let node = names.find_map(|name| match name {
            GeneralName::DNSName(name) => {
                name.strip_suffix(".edge.invalid").or(name.strip_suffix(".node.mcp.invalid"))
            }
            _ => None,
        })?;
        Some((format!("{AGENT_PREFIX}{node}"), parsed.validity().not_before.timestamp()))
    })
}

pub fn is_revoked(certificate: &CertificateDer, revoked: &Revocations) -> bool {
    !revoked.is_empty()
        && holder(certificate)
            .is_some_and(|(identity, issued)| revoked.get(&identity).is_some_and(|until| issued <= *until))
}

/// Less the users', which no certificate needs.
pub fn of_nodes(mut revoked: Revocations) -> Revocations {
    revoked.retain(|identity, _| identity.starts_with(AGENT_PREFIX));
    revoked
}
