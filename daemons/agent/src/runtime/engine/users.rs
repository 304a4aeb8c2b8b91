//! Whom a container's `user` stands for, by its image's own lists.

use anyhow::{Context, Result};

/// The fields of the entry that has `wanted` in this column.
fn entry<'a>(list: &'a str, column: usize, wanted: &str) -> Option<Vec<&'a str>> {
    let mut entries = list.lines().map(|line| Vec::from_iter(line.trim().split(':')));
    entries.find(|fields| fields.get(column) == Some(&wanted))
}

/// The user and group ids of `USER[:GROUP]`, each of which is a name or a number.
pub fn ids(written: &str, passwd: &str, groups: &str) -> Result<(u64, u64)> {
    let (user, group) = written.split_once(':').unwrap_or((written, ""));
    let user = if user.is_empty() { "0" } else { user };
    let number = |fields: Option<&Vec<&str>>, column: usize| fields?.get(column)?.parse().ok();
    let account = entry(passwd, 0, user).or_else(|| entry(passwd, 2, user));
    let uid = user.parse().ok().or(number(account.as_ref(), 2));
    let gid = match group {
        "" => number(account.as_ref(), 3).or(Some(0)),
        group => group.parse().ok().or(number(entry(groups, 0, group).as_ref(), 2)),
    };
    uid.zip(gid).with_context(|| format!("the image does not know the user {written}; check `user`"))
}

#[cfg(test)]
#[test]
fn names_and_numbers_mix_and_a_number_needs_no_entry() {
    let (passwd, groups) = ("root:x:0:0::/:\napp:x:70:71::/:/bin/sh\n", "root:x:0:\nstaff:x:50:app\n");
    let found = ["", "app", "70", "1000", "1000:1000", "app:staff", "5:staff", "nobody", "app:wheel"]
        .map(|user| ids(user, passwd, groups).ok());
    let known = [(0, 0), (70, 71), (70, 71), (1000, 0), (1000, 1000), (70, 50), (5, 50)].map(Some);
    assert_eq!(found[..], [&known[..], &[None, None]].concat());
}
