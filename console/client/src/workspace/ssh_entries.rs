//! Noting in the operator's configuration how each machine is reached.

use std::path::Path;

use anyhow::{Context, Result};
use mcp_proto::{dial::Address, files::BOM, names::NodeName, ssh::Destination};
use toml_edit::{DocumentMut, table, value};

use super::folder::rewrite;

/// `[master] ssh`.
pub fn set_for_master(file: &Path, destination: &Destination) -> Result<()> {
    set(file, "master", "ssh", Some(destination))
}

pub fn set_master_address(file: &Path, address: &Address) -> Result<()> {
    set(file, "master", "address", Some(address))
}

/// `None` drops the entry.
pub fn set_for_node(file: &Path, node: &NodeName, destination: Option<&Destination>) -> Result<()> {
    set(file, "ssh", node.as_str(), destination)
}

fn set(file: &Path, section: &str, key: &str, destination: Option<&impl ToString>) -> Result<()> {
    rewrite(file, |text| {
        let (body, wanted) = (text.trim_start_matches(BOM), destination.map(ToString::to_string));
        let mut document: DocumentMut = body.parse()?;
        if document.get(section).and_then(|it| it.get(key)?.as_str()) == wanted.as_deref() {
            return Ok(text.into());
        }
        let entries = document.entry(section).or_insert_with(table).as_table_like_mut();
        let entries = entries.with_context(|| format!("{section} is not a table"))?;
        match wanted {
            Some(wanted) => *entries.entry(key).or_insert(value("")) = value(wanted),
            None => drop(entries.remove(key)),
        }
        let edited = document.to_string().replace("\r\n", "\n");
        let edited = if body.contains("\r\n") { edited.replace('\n', "\r\n") } else { edited };
        Ok(text[..text.len() - body.len()].to_owned() + &edited)
    })
    .with_context(|| format!("cannot edit {}", file.display()))
}

#[cfg(test)]
#[test]
fn entries_come_and_go_and_the_rest_stays_as_it_was_saved() {
    let (folder, elm) = (tempfile::tempdir().unwrap(), "elm".parse().unwrap());
    let file = folder.path().join("mcp.toml");
    std::fs::write(&file, "\u{feff}# mine\r\n[master]\r\naddress = 'a:1' # old\r\n").unwrap();
    for destination in ["root@old", "root@oak"] {
        set_for_master(&file, &destination.parse().unwrap()).unwrap();
    }
    set_for_node(&file, &elm, Some(&"ada@elm:2222".parse().unwrap())).unwrap();
    let kept = "\u{feff}# mine\r\n[master]\r\naddress = 'a:1' # old\r\nssh = \"root@oak\"\r\n\r\n[ssh]\r\n";
    assert_eq!(std::fs::read_to_string(&file).unwrap(), format!("{kept}elm = \"ada@elm:2222\"\r\n"));
    set_for_node(&file, &elm, None).unwrap();
    assert_eq!(std::fs::read_to_string(&file).unwrap(), kept);
}
