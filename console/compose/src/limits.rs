//! Memory, cores and the size of the log.

use anyhow::Result;
use mcp_proto::size::Size;

use crate::{document::Key, writer::Table};

/// From the service's own key `old`, or from `new` under `deploy`.
pub fn limit<'a>(service: &Key<'a>, old: &str, new: &str) -> Result<Option<Key<'a>>> {
    let (old, new) = (service.get(old)?, service.below(&["deploy", "resources", "limits", new])?);
    if let (Some(old), Some(new)) = (&old, &new)
        && old.text()? != new.text()?
    {
        old.leave("the limit under `deploy` wins");
    }
    Ok(new.or(old))
}

pub fn write(service: &Key, table: &mut Table) -> Result<()> {
    let limit = |old, new| limit(service, old, new);
    table.text("memory", limit("mem_limit", "memory")?.map(size).transpose()?.flatten());
    table.bare("cpus", limit("cpus", "cpus")?.map(cores).transpose()?.filter(|cores| *cores > 0.0));

    let Some(logging) = service.get("logging")? else { return Ok(()) };
    if logging.text_of("driver")?.is_some_and(|driver| !["json-file", "local"].contains(&&*driver)) {
        logging.leave("the node keeps the log, for `mcp logs`");
    } else if let Some(options) = logging.get("options")? {
        table.text("log_max_size", options.get("max-size")?.map(size).transpose()?.flatten());
    }
    Ok(())
}

fn cores(key: Key) -> Result<f64> {
    let cores = key.text()?.parse::<f64>().ok().filter(|cores| cores.is_finite());
    cores.ok_or_else(|| key.error("this takes a number of cores, such as 0.5"))
}

/// `None`: no limit.
pub fn size(key: Key) -> Result<Option<Size>> {
    let text = key.text()?.to_ascii_lowercase();
    if ["", "0", "-1"].contains(&&*text) {
        return Ok(None);
    }
    // To compose, MB is a power of 1024 as well.
    key.parse(text.strip_suffix("ib").or(text.strip_suffix('b')).unwrap_or(&text)).map(Some)
}
