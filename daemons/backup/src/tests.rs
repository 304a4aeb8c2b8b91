use std::{fs, io, path::Path};

use tar::EntryType::{self, Char, Directory, Link, Regular, Symlink};
use tempfile::TempDir;

use crate::{
    Compression, Entry, Kind, Repository, Stored, TreeId,
    archive::{self, Member, plain_header},
    folder::Folder,
    keys::RecoveryKey,
    node::{Attributes, NodeType},
};

fn repository() -> (TempDir, Repository) {
    let (dir, key) = (tempfile::tempdir().unwrap(), RecoveryKey::derived_from(b"test"));
    let repository = Repository::new(Folder(dir.path().into()), key.of_repository("app"), "app");
    repository.create(&key).unwrap();
    (dir, repository)
}

fn import(repository: &Repository, entries: &[(EntryType, &str, &str)]) -> anyhow::Result<Stored> {
    let mut tar = tar::Builder::new(Vec::new());
    for (kind, name, rest) in entries {
        let (target, body) = if [Link, Symlink].contains(kind) { (*rest, "") } else { ("", *rest) };
        let mut header = plain_header(*kind, name.as_bytes(), target.as_bytes(), body.len() as u64);
        header.set_cksum();
        tar.append(&header, body.as_bytes()).unwrap();
    }
    let archive = zstd::encode_all(&tar.into_inner().unwrap()[..], 1).unwrap();
    repository.import(&mut &archive[..], &std::env::temp_dir(), &|| Ok(()))
}

fn export(repository: &Repository, tree: TreeId, only: &str) -> anyhow::Result<String> {
    let [anew, as_stored] =
        [Compression::Anew, Compression::AsStored].map(|it| export_with(repository, tree, only, it));
    assert_eq!(anew.as_ref().ok(), as_stored.as_ref().ok());
    as_stored
}

fn export_with(
    repository: &Repository,
    tree: TreeId,
    only: &str,
    compression: Compression,
) -> anyhow::Result<String> {
    let (mut archive, mut listed) = (Vec::new(), Vec::new());
    repository.export(tree, Path::new(only), compression, &mut archive, &mut |_| Ok(()))?;
    archive::read(&mut &archive[..], &mut |item| {
        let what = match item.member {
            Member::File { contents, .. } => format!("={}", io::read_to_string(contents)?),
            Member::HardLink(target) | Member::Symlink(target) => format!(">{}", target.display()),
            Member::Folder | Member::Fifo => "/".into(),
        };
        listed.push(format!("{}{what}", item.path.display()));
        Ok(())
    })?;
    Ok(listed.join(" "))
}

fn entry(path: &str, name: &str, contents: Option<Box<dyn io::Read + Send>>) -> Entry {
    let attributes = Attributes {
        permissions: 0o700,
        user: 0,
        group: 0,
        user_is_root: false,
        group_is_root: false,
        modified: 0,
        xattrs: Vec::new(),
    };
    let (kind, size) = if path.is_empty() { (NodeType::Dir, 0) } else { (NodeType::File, 4) };
    Entry { path: path.into(), node: attributes.into_node(name.as_ref(), kind, size).unwrap(), contents }
}

#[test]
fn an_archive_in_any_order_comes_out_whole_or_in_part_and_a_hostile_one_is_refused() {
    let (_dir, repository) = repository();
    let entries = [
        (Regular, "z", "last"),
        (Regular, "a-b", ""),
        (Regular, "a/c", "deep"),
        (Link, "b", "z"),
        (Symlink, "up", ".."),
    ];
    let tree = import(&repository, &entries).unwrap().tree;
    assert_eq!(export(&repository, tree, "").unwrap(), "/ a/ a/c=deep a-b= b=last up>.. z>b");
    assert_eq!(export(&repository, tree, "a/c").unwrap(), "/ a/ a/c=deep");
    assert_eq!(export(&repository, tree, "a/d").unwrap_err().to_string(), "it has no a/d");
    for (entries, cause) in [
        (&[(Regular, "../x", "x")][..], "leads outside"),
        (&[(Symlink, "up", ".."), (Regular, "up/x", "x")], "not a folder"),
        (&[(Regular, "up/x", "x"), (Symlink, "up", "..")], "both a folder and a file"),
        (&[(Link, "a", "b")], "not in the archive"),
        (&[(Char, "null", "")], "device"),
        (&[(Directory, ".", "")], "empty"),
    ] {
        let refusal = format!("{:#}", import(&repository, entries).unwrap_err());
        assert!(refusal.contains(cause), "wanted {cause:?}: {refusal}");
    }
}

#[test]
fn files_of_several_blobs_come_out_whole_and_a_damaged_blob_is_noticed() {
    let (dir, repository) = repository();
    // Longer than any chunk. One ends on a tar block, and the other within one.
    let text = String::from_iter((0..3 << 17).map(|number| format!("{number:07} ")));
    let (even, odd) = (&text[..], &text[3..]);
    let tree = import(
        &repository,
        &[(Regular, "a", even), (Regular, "b", odd), (Regular, "c", "small"), (Regular, "d", even)],
    )
    .unwrap()
    .tree;
    assert!(export(&repository, tree, "").unwrap() == format!("/ a={even} b={odd} c=small d={even}"));

    let folder = Folder(dir.path().into());
    let packs = folder.names(Kind::Pack).unwrap().into_iter().map(|name| folder.path(name));
    let pack = packs.max_by_key(|it| it.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(&pack).unwrap();
    bytes[1000] ^= 1;
    fs::write(pack, bytes).unwrap();
    assert!(format!("{:#}", export(&repository, tree, "").unwrap_err()).contains("MAC check"));
}

#[test]
fn a_file_that_cannot_be_read_fails_the_tree_and_one_that_the_parent_has_is_not_read() {
    let (dir, repository) = repository();
    let store = |parent, name: &str, mut contents: Option<Box<dyn io::Read + Send>>| {
        repository.store(parent, &mut |emit| {
            emit(entry("", "", None)).and_then(|()| emit(entry("file", name, contents.take())))
        })
    };
    let unreadable = fs::File::open(dir.path()).unwrap();
    assert!(
        store(None, "file", Some(Box::new(unreadable)))
            .unwrap_err()
            .to_string()
            .starts_with("cannot read file")
    );
    assert!(store(None, "file", None).is_err());
    let first = store(None, "file", Some(Box::new(&b"text"[..]))).unwrap();
    assert_eq!(store(Some(first.tree), "file", None).unwrap().tree, first.tree);
    assert!(Folder(dir.path().into()).names(Kind::Snapshot).unwrap().is_empty());

    for name in ["..", "../x", "/etc/x", "a/b", ""] {
        let tree = store(None, name, Some(Box::new(&b"evil"[..]))).unwrap().tree;
        assert!(export(&repository, tree, "").unwrap_err().to_string().contains("leads outside"), "{name}");
    }
}

#[test]
fn a_recovery_key_is_read_as_people_copy_it() {
    let key = RecoveryKey::derived_from(b"test").to_string();
    for typed in
        [format!("\u{feff}{key}\r\n"), key.to_uppercase(), key.replace('-', " "), key.replace('-', "–")]
    {
        assert_eq!(typed.parse::<RecoveryKey>().unwrap().to_string(), key);
    }
    assert!(key[1..].parse::<RecoveryKey>().is_err());
}
