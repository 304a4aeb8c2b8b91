//! The details of a route: how to open it, and the certificate that it serves.

use mcp_client::actions::routes::Route;
use mcp_proto::{names::or_empty, node::CertificateSource};

use crate::{
    commands::Command,
    model::Model,
    theme::Role,
    view::{
        routes::{countdown, issuer},
        sheet::Sheet,
        traffic,
    },
};

pub fn write(sheet: &mut Sheet, model: &Model, route: &Route) {
    sheet.field("open", Role::Accent, route.url());
    sheet.field(
        "service",
        Role::Text,
        route.service.as_ref().map_or("none: added by hand", |it| it.as_str()),
    );
    let listener = or_empty(route.address.map(|address| format!(" at {address}")));
    sheet.field("edge", Role::Text, format!("{}{listener}, {}", route.node, route.mode));
    sheet.field("leads to", Role::Text, or_empty(route.redirect_to.as_ref()));
    sheet.field("backends", Role::Text, route.backends.join(", "));
    sheet.field(
        "stale",
        Role::Warning,
        if route.stale { "its edge is unreachable; this is what it said last" } else { "" },
    );
    sheet.field("traffic", Role::Text, traffic::summary(model.fleet.traffic_of(route)));
    sheet.field("error", Role::Bad, &route.error);

    sheet.heading("Certificate");
    let distrust = if route.certificate_source() == Some(CertificateSource::BuiltIn) {
        ", which browsers don't trust"
    } else {
        ""
    };
    sheet.field("source", Role::Text, format!("{}{distrust}", issuer(route)));
    sheet.field("renewal", Role::Warning, &route.renewal_error);
    if let Some(certificate) = &route.certificate {
        sheet
            .lines
            .push([vec![sheet.label("left")], countdown(model, route, (sheet.width / 3).min(24))].concat());
        sheet.field("expires", Role::Text, certificate.not_after.strftime("%F %T UTC").to_string());
        sheet.field("issued", Role::Text, certificate.not_before.strftime("%F %T UTC").to_string());
        sheet.field("serial", Role::Text, &certificate.serial);
        let mut chain: Vec<_> =
            certificate.chain.iter().chain([&certificate.issuer]).map(String::as_str).collect();
        // A root that is sent along is its own issuer.
        chain.dedup();
        sheet.field("chain", Role::Text, chain.join("\n└ "));
    }

    sheet.heading(&format!("From a shell ({} copies it)", model.settings.keymap.label(Command::CopyCurl)));
    sheet.text(Role::Text, &route.curl_command(&model.settings.config));
}
