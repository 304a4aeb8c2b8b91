//! The page that says who did what, from the newest back.

use mcp_proto::{names::ServiceName, v1::AuditRecord};

use super::sheet::Sheet;
use crate::{
    model::{MOST_AUDIT_RECORDS, Model},
    theme::Role,
};

pub fn write(
    sheet: &mut Sheet,
    model: &Model,
    service: Option<&ServiceName>,
    answer: Option<&Result<Vec<AuditRecord>, String>>,
) -> String {
    match answer {
        None => sheet.text(Role::Busy, "◐ Asking the master…"),
        Some(Err(why)) => sheet.text(Role::Warning, &format!("The audit log could not be read: {why}")),
        Some(Ok(records)) if records.is_empty() => sheet.text(Role::Muted, "Nobody has done anything yet."),
        Some(Ok(records)) => {
            for record in records.iter().rev() {
                let time = model.local_time(record.time.parse().unwrap_or_default(), "%F %T  ");
                sheet.hanging(vec![model.theme.span(Role::Muted, time)], Role::Text, &record.text);
            }
            if records.len() >= MOST_AUDIT_RECORDS as usize {
                sheet.text(Role::Muted, "`:mcp audit` has the older records.");
            }
        }
    }
    service.map_or("Audit log".into(), |service| format!("Audit log of {service}"))
}
