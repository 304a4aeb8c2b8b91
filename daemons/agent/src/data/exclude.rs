//! `[snapshot] exclude`.

use std::path::Path;

use anyhow::{Result, anyhow};
use globset::{GlobBuilder, GlobMatcher};

/// Each with whether it matches only folders.
pub struct Excludes(Vec<(GlobMatcher, bool)>);

impl Excludes {
    /// A pattern with a `/` anywhere starts at the data folder. One without is a name, at any depth.
    pub fn new(patterns: &[String]) -> Result<Self> {
        let compile = |pattern: &String| {
            let path = pattern.trim_start_matches("./").trim_matches('/');
            let glob = if pattern.contains('/') { path.to_owned() } else { format!("**/{path}") };
            let glob = GlobBuilder::new(&glob).literal_separator(true).build().map_err(|error| {
                anyhow!("{pattern:?} in [snapshot] exclude is not a pattern: {}", error.kind())
            })?;
            Ok((glob.compile_matcher(), pattern.ends_with('/')))
        };
        patterns.iter().filter(|pattern| !pattern.is_empty()).map(compile).collect::<Result<_>>().map(Self)
    }

    pub fn cover(&self, path: &Path, is_folder: bool) -> bool {
        self.0.iter().any(|(glob, only_folders)| (is_folder || !only_folders) && glob.is_match(path))
    }
}

#[cfg(test)]
#[test]
fn a_pattern_with_a_slash_starts_at_the_top_and_a_name_is_anywhere() {
    let excludes = Excludes::new(&["cache/", "*.log", "./db/*.tmp", "/top", ""].map(Into::into)).unwrap();
    for (path, is_folder, is_covered) in [
        ("cache", true, true),
        ("cache", false, false),
        ("app/cache", true, false),
        ("a.log", false, true),
        ("app/b.log", false, true),
        ("db/a.tmp", false, true),
        ("db/deep/a.tmp", false, false),
        ("top", false, true),
        ("app/top", false, false),
    ] {
        assert_eq!(excludes.cover(path.as_ref(), is_folder), is_covered, "{path}");
    }
    assert!(Excludes::new(&["[a".into()]).is_err_and(|error| error.to_string().contains("\"[a\"")));
}
