//! Turning what is on record back into files.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, ensure};
use mcp_definition::{Definition, writer};
use mcp_proto::{files, names::ServiceName, spec::ServiceSpec, v1::FileContents};

use crate::{Client, Error, Result};

const EXECUTABLE: u32 = 0o755;

pub struct Stored {
    pub spec: ServiceSpec,
    pub revision: u64,
    /// False if it is stopped or undeployed.
    pub active: bool,
}

/// What an export will write. Files that say the same already are not in it.
pub struct Export {
    /// `files` sources that led out of the folder, with where they are put instead.
    pub moved: Vec<(String, String)>,
    /// In order. The definition is last, so that it never names a file that is not there.
    writes: Vec<(PathBuf, FileContents)>,
    empty_folders: Vec<PathBuf>,
}

impl Client {
    pub async fn stored(&self, service: &ServiceName) -> Result<Stored> {
        let (spec, revision) = self.stored_definition(service, None).await?;
        let survey = self.survey().await?;
        let active = survey.standings().any(|standing| standing.name == service && standing.is_active());
        Ok(Stored { spec, revision, active })
    }

    /// Gives a service that has no file in the services folder one, from what is deployed. It replaces nothing.
    pub async fn export_if_missing(&self, service: &ServiceName) -> Result<()> {
        let file = self.folder().file(service);
        if file.symlink_metadata().is_ok() {
            return Ok(());
        }
        let export = self.stored(service).await?.export(&file)?;
        if let Some(other) = export.overwritten().next() {
            let (file, other) = (file.display(), other.display());
            return Err(Error::Local(format!(
                "there is no {file}, and writing it would replace {other}; move that away"
            )));
        }
        Ok(export.write()?)
    }
}

/// Whether `source` is below `folder`, once the links that exist are followed.
fn stays_inside(folder: &Path, source: &Path) -> bool {
    let is_plain = source.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let path = folder.join(source);
    let present =
        path.ancestors().find(|it| it.symlink_metadata().is_ok()).filter(|it| it.starts_with(folder));
    let is_inside = |it: &Path| Some(it.canonicalize().ok()?.starts_with(folder.canonicalize().ok()?));
    is_plain && source.file_name().is_some() && present.is_none_or(|it| is_inside(it) == Some(true))
}

fn mode_of(path: &Path) -> Option<u32> {
    fs::metadata(path).ok().map(|metadata| metadata.permissions().mode() & 0o777)
}

fn holds(path: &Path, contents: &FileContents) -> bool {
    let is_as_long =
        fs::metadata(path).is_ok_and(|it| it.is_file() && it.len() == contents.data.len() as u64);
    is_as_long
        && mode_of(path).is_some_and(|mode| (mode & 0o100 != 0) == contents.executable)
        && fs::read(path).is_ok_and(|data| data == contents.data)
}

impl Stored {
    pub fn to_toml(&self) -> String {
        writer::to_toml(&self.spec, self.active)
    }

    /// Plans writing the definition to `file`, and its `files` beside it and nowhere else.
    pub fn export(&self, file: &Path) -> anyhow::Result<Export> {
        let file = std::path::absolute(file)?;
        ensure!(!file.is_dir(), "{} is a folder; name the file to write", file.display());
        let mut export = Export { moved: Vec::new(), writes: Vec::new(), empty_folders: Vec::new() };
        if Definition::load(&file).is_ok_and(|it| it.spec == self.spec && it.active == self.active) {
            return Ok(export);
        }
        let folder = file.parent().context("name the file to write")?;
        let (mut spec, mut mounted_files) = (self.spec.clone(), BTreeMap::new());
        for component in &mut spec.components {
            for (path, mounted) in &mut component.files {
                if !stays_inside(folder, mounted.source.as_ref()) {
                    let inside =
                        format!("{}.files/{}{}", spec.name, component.name, path.trim_end_matches('/'));
                    export.moved.push((std::mem::replace(&mut mounted.source, inside.clone()), inside));
                }
                if mounted.entries.is_empty() {
                    ensure!(
                        stays_inside(folder, mounted.source.as_ref()),
                        "a link leads {path} out of the folder"
                    );
                    export.empty_folders.push(folder.join(&mounted.source));
                }
                for (name, contents) in &mounted.entries {
                    let relative = PathBuf::from_iter(Path::new(&mounted.source).join(name).components());
                    let (target, shown) = (folder.join(&relative), relative.display());
                    ensure!(
                        stays_inside(folder, &relative),
                        "a link leads {shown} out of {}",
                        folder.display()
                    );
                    let is_taken = target == file
                        || target.is_dir()
                        || mounted_files.insert(target, contents.clone()).is_some_and(|it| it != *contents);
                    ensure!(!is_taken, "something else has the name {shown}; export to another place");
                }
            }
        }
        let definition = FileContents { data: writer::to_toml(&spec, self.active).into(), executable: false };
        // A definition that is a link stays one.
        let writes = mounted_files.into_iter().chain([(file.canonicalize().unwrap_or(file), definition)]);
        export.writes.extend(writes.filter(|(path, contents)| !holds(path, contents)));
        Ok(export)
    }
}

impl Export {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.writes.iter().map(|(path, _)| path.as_path())
    }

    /// Those that hold something else now.
    pub fn overwritten(&self) -> impl Iterator<Item = &Path> {
        self.paths().filter(|path| path.symlink_metadata().is_ok())
    }

    pub fn write(&self) -> anyhow::Result<()> {
        for folder in &self.empty_folders {
            fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        }
        self.writes.iter().try_for_each(|(path, FileContents { data, executable })| {
            let mode = mode_of(path).map_or(if *executable { EXECUTABLE } else { files::PUBLIC }, |mode| {
                if *executable { mode | 0o100 } else { mode & !0o111 }
            });
            files::write_atomically(path, data, mode)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A service that mounts `source`, as read from a folder in which `made` has been written.
    fn mounting(source: &str, made: &str) -> Stored {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("services");
        fs::create_dir(&folder).unwrap();
        files::write_atomically(&folder.join(made), "stored", EXECUTABLE).unwrap();
        let text =
            format!("name='app'\n[[components]]\nname='web'\nimage='app'\nfiles={{'/etc/app'='{source}'}}");
        Stored {
            spec: Definition::parse(&folder.join("app.toml"), &text).unwrap().spec,
            revision: 1,
            active: true,
        }
    }

    #[test]
    fn files_are_written_beside_the_definition_and_read_back_the_same() {
        let (stored, out) = (mounting("./conf", "conf/deep/run"), tempfile::tempdir().unwrap());
        let file = out.path().join("new/app.toml");
        stored.export(&file).unwrap().write().unwrap();
        assert_eq!(Definition::load(&file).unwrap().spec, stored.spec);
        assert_eq!(stored.export(&file).unwrap().paths().count(), 0);

        let mounted = out.path().join("new/conf/deep/run");
        fs::write(&mounted, "edited").unwrap();
        assert_eq!(Vec::from_iter(stored.export(&file).unwrap().overwritten()), [&mounted]);
    }

    #[test]
    fn nothing_is_written_outside_the_folder() {
        let out = tempfile::tempdir().unwrap();
        let (folder, outside) = (out.path().join("services"), out.path().join("outside"));
        [&folder, &outside].into_iter().for_each(|it| fs::create_dir(it).unwrap());
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        for source in ["../outside/x", "link/x"] {
            let export = mounting(source, source).export(&folder.join("app.toml")).unwrap();
            export.write().unwrap();
            assert_eq!(export.moved, [(source.into(), "app.files/web/etc/app".into())]);
            let read = Definition::load(&folder.join("app.toml")).unwrap().spec;
            assert_eq!(read.components[0].files["/etc/app"].entries[""].data, b"stored");
        }
        fs::create_dir(folder.join("conf")).unwrap();
        std::os::unix::fs::symlink(&outside, folder.join("conf/deep")).unwrap();
        assert!(mounting("conf", "conf/deep/x").export(&folder.join("app.toml")).is_err());
        assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
    }
}
