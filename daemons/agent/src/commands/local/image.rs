//! An image that needs no download: this very program, a shell, and the libraries that they load.

use std::{collections::BTreeMap, env, fs::File, path::Path, process::Command};

use anyhow::{Context, Result};

/// Where the program is in the image.
pub const PROGRAM: &str = "/mcp-agent";

/// Copied from this machine, so that there is something to do in a shell.
const TOOLS: [&str; 8] = ["sh", "ls", "cat", "env", "date", "grep", "sleep", "stty"];

/// A root file system, as a tar archive.
pub fn of_this_program() -> Result<Vec<u8>> {
    let mut files = BTreeMap::from([(PROGRAM.to_owned(), env::current_exe()?)]);
    files.extend(TOOLS.map(|tool| (format!("/bin/{tool}"), Path::new("/bin").join(tool))));
    // For a static or missing program ldd fails and names nothing, which is right.
    let listing = Command::new("ldd").args(files.values()).output().context("cannot run ldd")?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries =
        listing.split_whitespace().filter(|word| word.starts_with('/')).chain(["/etc/ld.so.cache"]);
    files.extend(libraries.map(|path| (path.to_owned(), path.into())));

    let mut archive = tar::Builder::new(Vec::new());
    for (inside, outside) in files.iter().filter(|(_, outside)| outside.is_file()) {
        let file = File::open(outside).with_context(|| format!("cannot read {}", outside.display()))?;
        let mut header = tar::Header::new_gnu();
        header.set_size(file.metadata()?.len());
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, inside.trim_start_matches('/'), file)?;
    }
    Ok(archive.into_inner()?)
}
