//! The users of `basic_auth`, as `htpasswd` writes them.

use std::collections::BTreeMap;

use crate::BadValue;

#[derive(Debug, Clone, PartialEq)]
pub enum Hash {
    /// Whole, with its cost and salt.
    Bcrypt(String),
    Apr1 {
        salt: String,
        digest: String,
    },
    /// In base64.
    Sha1(String),
}

fn hash(text: &str) -> Option<Hash> {
    if let Some((salt, digest)) = text.strip_prefix("$apr1$").and_then(|rest| rest.split_once('$')) {
        return (digest.len() == 22).then(|| Hash::Apr1 { salt: salt.into(), digest: digest.into() });
    }
    if let Some(digest) = text.strip_prefix("{SHA}") {
        return (digest.len() == 28).then(|| Hash::Sha1(digest.into()));
    }
    let is_bcrypt = ["$2a$", "$2b$", "$2y$"].iter().any(|prefix| text.starts_with(prefix));
    (is_bcrypt && text.len() == 60).then(|| Hash::Bcrypt(text.into()))
}

/// An error quotes nothing of the file.
pub fn parse(file: &[u8]) -> Result<BTreeMap<String, Hash>, BadValue> {
    let bad = |what: String| BadValue(format!("{what}; make each line with `htpasswd -nB USER`"));
    let text = str::from_utf8(file).map_err(|_| bad("it is not UTF-8 text".into()))?;
    let mut users = BTreeMap::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let mut parts = line.split(':');
        let Some((user, hash)) = parts.next().zip(parts.next().and_then(hash)) else {
            return Err(bad(format!("line {number} is not a user with a bcrypt, apr1 or SHA-1 hash")));
        };
        users.entry(user.to_owned()).or_insert(hash);
    }
    if users.is_empty() { Err(bad("it has no user".into())) } else { Ok(users) }
}
