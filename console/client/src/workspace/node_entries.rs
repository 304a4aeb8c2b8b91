//! Adding and dropping `[[nodes]]` entries in the operator's configuration. No other byte changes.

use std::{ops::Range, path::Path};

use anyhow::{Context, Result, bail};
use mcp_definition::writer::quoted;
use mcp_proto::{
    dial::Address,
    files,
    names::NodeName,
    node::{NodeEntry, NodeRole},
};
use toml::de::{DeTable, DeValue};

use super::{config::OperatorConfig, folder::rewrite};

/// Makes the file if there is none. False: the entry was there already.
pub fn add(file: &Path, name: &NodeName, address: &Address) -> Result<bool> {
    if file.symlink_metadata().is_err() {
        files::write_atomically(file, "", files::PUBLIC)?;
    }
    let mut nodes = OperatorConfig::load(file)?.config.nodes;
    match nodes.iter().find(|node| node.name == *name) {
        Some(node) if node.address == *address => return Ok(false),
        Some(node) => bail!("{} has {name} at {} already; change it there", file.display(), node.address),
        None => {}
    }
    let (name, address) = (name.clone(), address.clone());
    let entry = NodeEntry { name, address, addresses: Vec::new(), role: NodeRole::default() };
    nodes.push(entry.clone());
    change(file, &nodes, |text| Some(with_entry(text, &entry))).map(|()| true)
}

/// False: there was no such entry.
pub fn remove(file: &Path, name: &NodeName) -> Result<bool> {
    let mut nodes = OperatorConfig::load(file)?.config.nodes;
    let before = nodes.len();
    while let Some(index) = nodes.iter().position(|node| node.name == *name) {
        nodes.remove(index);
        change(file, &nodes, |text| without_entry(text, index))?;
    }
    Ok(nodes.len() < before)
}

/// Saves the edit only if it reads back as `wanted`.
fn change(file: &Path, wanted: &[NodeEntry], edit: impl Fn(&str) -> Option<String>) -> Result<()> {
    rewrite(file, |text| {
        let body = text.trim_start_matches(files::BOM);
        let is_right = |it: &String| toml::from_str(it).is_ok_and(|it: OperatorConfig| it.nodes == wanted);
        let edited = edit(body).filter(is_right);
        let edited =
            edited.with_context(|| format!("cannot edit `nodes` in {}; do it by hand", file.display()))?;
        Ok(text[..text.len() - body.len()].to_owned() + &edited)
    })
}

/// Where each entry stands, from its header or brace to its last value, and where an inline list ends.
fn layout(text: &str) -> Option<(Vec<Range<usize>>, Option<usize>)> {
    let document = DeTable::parse(text).ok()?.into_inner();
    let nodes = document.get("nodes")?;
    let DeValue::Array(items) = nodes.get_ref() else { return None };
    let spans = items.iter().map(|item| {
        let values = item.get_ref().as_table().into_iter().flat_map(|table| table.values());
        item.span().start..values.map(|value| value.span().end).fold(item.span().end, usize::max)
    });
    let is_inline = !text.get(nodes.span().start..)?.starts_with("[[");
    Some((spans.collect(), is_inline.then(|| nodes.span().end - 1)))
}

fn with_entry(text: &str, NodeEntry { name, address, .. }: &NodeEntry) -> String {
    let (name, address) = (quoted(name), quoted(address));
    if let Some((entries, Some(closing))) = layout(text) {
        let (at, comma) = entries.last().map_or((closing, ""), |last| (last.end, ", "));
        return format!("{}{comma}{{ name = {name}, address = {address} }}{}", &text[..at], &text[at..]);
    }
    let gap = if text.is_empty() {
        ""
    } else if text.ends_with('\n') {
        "\n"
    } else {
        "\n\n"
    };
    let entry = format!("{gap}[[nodes]]\nname = {name}\naddress = {address}\n");
    text.to_owned() + &if text.contains("\r\n") { entry.replace('\n', "\r\n") } else { entry }
}

fn without_entry(text: &str, index: usize) -> Option<String> {
    let (entries, inline) = layout(text)?;
    let entry = entries.get(index)?;
    let (before, after) = (&text[..entry.start], &text[entry.end..]);
    if inline.is_some() {
        return Some(before.to_owned() + after.trim_start().strip_prefix(',').unwrap_or(after));
    }
    let (before, after) =
        (before.trim_end_matches([' ', '\t']), after.split_once('\n').map_or("", |it| it.1));
    // The blank line that set it apart goes with it.
    let gap =
        ["\n\n", "\r\n\r\n"].into_iter().find(|gap| before.ends_with(gap)).map_or(0, |gap| gap.len() / 2);
    Some(before[..before.len() - gap].to_owned() + after)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_comes_and_goes_in_a_file_of_any_shape() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("mcp.toml");
        let [elm, oak] = ["elm", "oak"].map(|name| name.parse::<NodeName>().unwrap());
        let read = || std::fs::read_to_string(&file).unwrap();
        let names = || {
            Vec::from_iter(OperatorConfig::load(&file).unwrap().config.nodes.into_iter().map(|it| it.name))
        };
        for original in [
            "\u{feff}# mine\r\n[[nodes]]\r\nname = 'oak'\r\naddress = 'oak:1' # old\r\n\r\n# mine too\r\n[auth]\r\n",
            "# mine\n  [[ nodes ]]\n  address = 'oak:1'\n  name = 'oak'\n  addresses = [\n 'b:1',\n]\n# mine too\n",
            "# mine\nnodes = [\n  { name = 'oak', address = 'oak:1' }, # mine too\n]\n",
        ] {
            std::fs::write(&file, original).unwrap();
            assert!(add(&file, &elm, &"[::1]:9444".parse().unwrap()).unwrap());
            assert_eq!(names(), [oak.clone(), elm.clone()]);
            assert!(remove(&file, &elm).unwrap());
            assert_eq!(read().replace(",  #", ", #"), original);
            assert!(remove(&file, &oak).unwrap() && !remove(&file, &oak).unwrap());
            assert_eq!((names().len(), read().matches("# mine").count()), (0, 2));
        }
    }
}
