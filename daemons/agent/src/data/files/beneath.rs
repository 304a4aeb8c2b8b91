//! Opening a path without ever leaving a folder, whatever links are in it or appear meanwhile. One that
//! would leave fails with `EXDEV`.

use std::{
    ffi::{OsStr, OsString},
    os::{fd::OwnedFd, unix::ffi::OsStrExt},
    path::Path,
};

use rustix::{
    fs::{Mode, OFlags, ResolveFlags, openat, openat2, readlinkat},
    io::Errno,
};

pub const MOST_LINKS: usize = 40;

pub fn beneath(root: &OwnedFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let (path, flags) = (Path::new(".").join(path), flags | OFlags::CLOEXEC);
    match openat2(root, &path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS) {
        // Linux before 5.6 lacks the call, and systemd's RestrictSUIDSGID hides it. It also gives up if
        // anything is renamed while it climbs.
        Err(Errno::NOSYS | Errno::PERM | Errno::AGAIN) => walk(root, &path, flags),
        opened => opened,
    }
}

/// One name at a time. The kernel follows no link, and `..` goes back to a folder that is still held open.
fn walk(root: &OwnedFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let backwards = |path: &Path| Vec::from_iter(path.iter().rev().map(OsStr::to_owned));
    let (mut left, mut entered, mut links): (Vec<OsString>, Vec<OwnedFd>, _) =
        (backwards(path), Vec::new(), 0);
    while let Some(name) = left.pop() {
        let here = entered.last().unwrap_or(root);
        match name.as_bytes() {
            b"/" => return Err(Errno::XDEV),
            b"." => {}
            b".." => drop(entered.pop().ok_or(Errno::XDEV)?),
            _ => match readlinkat(here, &name, Vec::new()) {
                Ok(_) if links == MOST_LINKS => return Err(Errno::LOOP),
                Ok(target) => {
                    links += 1;
                    left.extend(backwards(OsStr::from_bytes(target.as_bytes()).as_ref()));
                }
                Err(_) if left.is_empty() => {
                    return openat(here, &name, flags | OFlags::NOFOLLOW, Mode::empty());
                }
                Err(_) => {
                    let folder = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                    entered.push(openat(here, &name, folder, Mode::empty())?);
                }
            },
        }
    }
    openat(entered.last().unwrap_or(root), ".", flags, Mode::empty())
}

#[cfg(test)]
#[test]
fn walking_reaches_what_the_kernel_reaches_and_refuses_what_it_refuses() {
    let dir = tempfile::tempdir().unwrap();
    let root = dir.path().join("root");
    std::fs::create_dir_all(root.join("a/a")).unwrap();
    std::fs::write(root.join("file"), "").unwrap();
    let absolute = root.to_str().unwrap();
    for (link, target) in
        [("in", "a/a"), ("a/up", ".."), ("out", "../root"), ("whole", absolute), ("loop", "loop")]
    {
        std::os::unix::fs::symlink(target, root.join(link)).unwrap();
    }
    let root = OwnedFd::from(std::fs::File::open(root).unwrap());
    let reached = |opened: Result<OwnedFd, Errno>| opened.map(|file| rustix::fs::fstat(file).unwrap().st_ino);
    assert_eq!(reached(walk(&root, "out".as_ref(), OFlags::RDONLY)), Err(Errno::XDEV));

    let names = ["a", "file", "in", "up", "out", "whole", "loop", "..", "missing"];
    for number in 0..names.len().pow(4) {
        let parts = [1, 9, 81, 729].map(|place| names[number / place % names.len()]);
        for path in (1..=parts.len()).map(|length| parts[..length].join("/")) {
            let [walked, kernels] =
                [walk, beneath].map(|open| reached(open(&root, path.as_ref(), OFlags::RDONLY)));
            assert_eq!(walked, kernels, "{path}");
        }
    }
}
