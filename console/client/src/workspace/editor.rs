//! The operator's own editor.

use std::{env, path::Path};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

/// Returns when the editor has ended.
pub async fn open(file: &Path) -> Result<()> {
    let named = |variable| env::var(variable).ok().filter(|it| !it.trim().is_empty());
    let editor = named("VISUAL").or_else(|| named("EDITOR")).unwrap_or_else(|| "vi".into());
    // The variable may hold arguments, as in "code --wait". The file's name is never read by the shell.
    let script = format!("{editor} \"$1\"");
    let ended = Command::new("/bin/sh").args(["-c", &script, "sh"]).arg(file).status().await;
    let status = ended.with_context(|| format!("cannot run {editor}"))?;
    ensure!(status.code() != Some(127), "there is no editor {editor:?}; set $VISUAL or $EDITOR");
    ensure!(status.success(), "{editor} ended with {status}");
    Ok(())
}
