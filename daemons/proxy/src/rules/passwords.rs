//! Basic authentication against htpasswd lines.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Mutex,
};

use anyhow::Context;
use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256},
};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderValue;
use mcp_chassis::database::lock;
use mcp_proto::htpasswd::{self, Hash};
use md5::{Digest, Md5};
use tokio::{sync::Semaphore, task::spawn_blocking};

/// Hashing is slow on purpose, so guessers get one core and no more.
static HASHING: Semaphore = Semaphore::const_new(1);

/// As long as `htpasswd` takes.
const LONGEST_PASSWORD: usize = 255;

pub struct Passwords {
    users: BTreeMap<String, Hash>,
    /// By user, a digest of the password that last passed, so that each request need not be hashed.
    passed: Mutex<HashMap<String, digest::Digest>>,
}

fn are_equal(one: impl AsRef<[u8]>, other: impl AsRef<[u8]>) -> bool {
    verify_slices_are_equal(one.as_ref(), other.as_ref()).is_ok()
}

impl Passwords {
    pub fn parse(file: &[u8]) -> anyhow::Result<Self> {
        Ok(Self {
            users: htpasswd::parse(file).context("cannot use `basic_auth`")?,
            passed: Mutex::default(),
        })
    }

    pub async fn admit(&self, authorization: Option<&HeaderValue>) -> bool {
        let Some((user, password)) = authorization.and_then(credentials) else { return false };
        let quick = digest::digest(&SHA256, &password);
        if lock(&self.passed).get(&user).is_some_and(|known| are_equal(known, quick)) {
            return true;
        }
        // An unknown user takes as long as a known one.
        let Some(hash) = self.users.get(&user).or(self.users.values().next()).cloned() else { return false };
        let turn = HASHING.acquire().await;
        let hashing = spawn_blocking(move || (matches(&hash, &password), drop(turn)).0);
        let passes = hashing.await.unwrap_or(false) && self.users.contains_key(&user);
        if passes {
            lock(&self.passed).insert(user, quick);
        }
        passes
    }
}

fn credentials(header: &HeaderValue) -> Option<(String, Vec<u8>)> {
    let (_, encoded) =
        header.to_str().ok()?.split_once(' ').filter(|(it, _)| it.eq_ignore_ascii_case("basic"))?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let mut parts = pair.splitn(2, |byte| *byte == b':');
    let user = str::from_utf8(parts.next()?).ok()?.to_owned();
    Some((user, parts.next().filter(|it| it.len() <= LONGEST_PASSWORD)?.to_vec()))
}

fn matches(hash: &Hash, password: &[u8]) -> bool {
    match hash {
        Hash::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
        Hash::Apr1 { salt, digest } => are_equal(apr1(password, salt.as_bytes()), digest),
        Hash::Sha1(known) => {
            are_equal(BASE64_STANDARD.encode(digest::digest(&SHA1_FOR_LEGACY_USE_ONLY, password)), known)
        }
    }
}

/// Apache's variant of MD5-crypt, which is what `htpasswd` writes unless told otherwise.
fn apr1(password: &[u8], salt: &[u8]) -> Vec<u8> {
    const ALPHABET: &[u8; 64] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let md5 = |parts: &[&[u8]]| <[u8; 16]>::from(Md5::digest(parts.concat()));
    let filler = Vec::from_iter(md5(&[password, salt, password]).into_iter().cycle().take(password.len()));
    let bits = (0..usize::BITS - password.len().leading_zeros()).map(|bit| password.len() >> bit & 1 == 1);
    let marks = Vec::from_iter(bits.map(|is_set| password.first().copied().filter(|_| !is_set).unwrap_or(0)));
    let mut sum = md5(&[password, b"$apr1$", salt, &filler, &marks]);
    for round in 0..1000 {
        let (first, last) = if round % 2 == 1 { (password, &sum[..]) } else { (&sum[..], password) };
        let unless_multiple = |of, part| if round % of == 0 { &[][..] } else { part };
        sum = md5(&[first, unless_multiple(3, salt), unless_multiple(7, password), last]);
    }
    let groups: [&[usize]; 6] = [&[0, 6, 12], &[1, 7, 13], &[2, 8, 14], &[3, 9, 15], &[4, 10, 5], &[11]];
    let encode = |group: &[usize]| {
        let value = group.iter().fold(0, |value, index| value << 8 | usize::from(sum[*index]));
        (0..=group.len()).map(move |place| ALPHABET[value >> (6 * place) & 63])
    };
    groups.into_iter().flat_map(encode).collect()
}
