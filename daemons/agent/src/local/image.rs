//! An image that needs no download: this very program, and the libraries that it loads.

use std::{env, fs::File, path::Path, process::Command};

use anyhow::{Context, Result};

/// Where the program is in the image.
pub const PROGRAM: &str = "/mcp-agent";

/// A root file system, as a tar archive.
pub fn of_this_program() -> Result<Vec<u8>> {
    let program = env::current_exe()?;
    // For a static program ldd fails and names nothing, which is right.
    let listing = Command::new("ldd").arg(&program).output().context("cannot run ldd")?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries =
        listing.split_whitespace().filter(|word| word.starts_with('/')).chain(["/etc/ld.so.cache"]);

    let mut archive = tar::Builder::new(Vec::new());
    let files = libraries.map(|path| (path, Path::new(path))).chain([(PROGRAM, &*program)]);
    for (inside, outside) in files.filter(|(_, outside)| outside.is_file()) {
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
