//! `completions` and `man`, made from the same description as the help.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{arguments::Arguments, output};

pub fn completions(shell: Shell) -> Result<()> {
    // The generator panics if it can't write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "mcp", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

pub fn man_pages(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Arguments::command(), folder))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(output::line(format_args!("Wrote a page for each command to {}", folder.display()))?)
}
