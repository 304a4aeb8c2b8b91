//! The five programs, as they go to a machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use mcp_proto::{
    files::{self, PUBLIC},
    spec,
};
use object::{Architecture, Endianness, Object, elf::VER_FLG_WEAK, read::elf::ElfFile64};

use super::{
    facts::{Glibc, version_in},
    shell::Shell,
};

const NAMES: [&str; 5] = ["mcp", "mcp-console", "mcp-master", "mcp-agent", "mcp-proxy"];

#[derive(clap::Args, Default)]
pub struct Folders {
    /// A folder with the five programs. Give one for each architecture [default: the one that this program is in]
    #[arg(long = "programs", value_name = "DIR")]
    folders: Vec<PathBuf>,
}

impl Folders {
    pub fn is_given(&self) -> bool {
        !self.folders.is_empty()
    }

    pub fn load(&self) -> Result<Vec<Build>> {
        if self.is_given() {
            return self.folders.iter().map(|folder| Build::read(folder)).collect();
        }
        Ok(vec![Build::read(std::env::current_exe()?.parent().context("mcp is in no folder")?)?])
    }
}

struct Program {
    name: &'static str,
    bytes: Vec<u8>,
    sha256: String,
}

#[derive(Default)]
pub struct Build {
    /// A digest of all five.
    pub id: String,
    pub folder: PathBuf,
    pub arch: String,
    /// The oldest that they run with.
    pub glibc: Option<Glibc>,
    programs: Vec<Program>,
}

fn needs(bytes: &[u8]) -> object::Result<(String, Option<Glibc>)> {
    let elf = ElfFile64::<Endianness>::parse(bytes)?;
    let (endian, sections, mut newest) = (elf.endian(), elf.elf_section_table(), None);
    if let Some((mut libraries, link)) = sections.gnu_verneed(endian, bytes)? {
        let strings = sections.strings(endian, bytes, link)?;
        while let Some((_, mut versions)) = libraries.next()? {
            while let Some(version) = versions.next()? {
                let name = String::from_utf8_lossy(version.name(endian, strings)?);
                let is_required = version.vna_flags.get(endian) & VER_FLG_WEAK == 0;
                newest =
                    newest.max(name.strip_prefix("GLIBC_").filter(|_| is_required).and_then(Glibc::parse));
            }
        }
    }
    let arch = match elf.architecture() {
        Architecture::X86_64 => "amd64".into(),
        Architecture::Aarch64 => "arm64".into(),
        other => format!("{other:?}").to_lowercase(),
    };
    Ok((arch, newest))
}

impl Build {
    fn read(folder: &Path) -> Result<Self> {
        let mut build = Self { folder: folder.into(), ..Self::default() };
        for name in NAMES {
            let (path, fix) = (folder.join(name), "give --programs a folder with all five programs");
            let bytes = fs::read(&path).with_context(|| format!("cannot read {}; {fix}", path.display()))?;
            // A script, such as a wrapper, runs anywhere.
            if !bytes.starts_with(b"#!") {
                let (arch, glibc) = needs(&bytes)
                    .ok()
                    .with_context(|| format!("{} is not a whole 64-bit Linux program", path.display()))?;
                ensure!(
                    build.arch.is_empty() || build.arch == arch,
                    "{} has programs for {} and for {arch}",
                    folder.display(),
                    build.arch
                );
                (build.arch, build.glibc) = (arch, build.glibc.max(glibc));
            }
            let sha256 = digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            build.programs.push(Program { name, bytes, sha256 });
        }
        let all: String = build.programs.iter().map(|it| it.sha256.as_str()).collect();
        build.id = spec::digest(all.as_bytes()).chars().take(12).collect();
        Ok(build)
    }

    pub fn size(&self) -> u64 {
        self.programs.iter().map(|it| it.bytes.len() as u64).sum()
    }

    /// Puts them beside those in use, and returns their version.
    pub async fn send(&self, shell: &Shell) -> Result<String> {
        shell.say("copying the programs");
        for Program { name, bytes, sha256 } in &self.programs {
            if !shell.run(&["has_program", &self.id, name, sha256]).await?.has("has") {
                shell.feed(&["receive", &self.id, name, sha256], bytes).await?;
            }
        }
        Ok(version_in(&shell.run(&["unpack", &self.id]).await?))
    }
}

/// Each build writes its own, so that a machine never has one release's units with another's programs.
pub fn unpack(folder: &Path) -> Result<()> {
    const EXECUTABLE: u32 = 0o755;
    let files = [
        ("install-agent", include_str!("../../../../deploy/install-agent"), EXECUTABLE),
        ("apt-install", include_str!("../../../../deploy/apt-install"), PUBLIC),
        ("units/mcp-master.service", include_str!("../../../../deploy/systemd/mcp-master.service"), PUBLIC),
        ("units/mcp-etcd.service", include_str!("../../../../deploy/systemd/mcp-etcd.service"), PUBLIC),
        ("units/mcp-network.service", include_str!("../../../../deploy/systemd/mcp-network.service"), PUBLIC),
        ("units/mcp-agent.service", include_str!("../../../../deploy/systemd/mcp-agent.service"), PUBLIC),
        ("units/mcp-proxy.service", include_str!("../../../../deploy/systemd/mcp-proxy.service"), PUBLIC),
    ];
    fs::create_dir_all(folder.join("units"))?;
    files
        .into_iter()
        .try_for_each(|(name, text, mode)| files::write_atomically(&folder.join(name), text, mode))
}

#[cfg(test)]
#[test]
fn a_build_is_known_by_its_bytes_and_what_is_no_program_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let read = || Build::read(folder.path()).map_err(|error| error.to_string());
    assert!(read().err().unwrap().contains("a folder with all five"));
    NAMES.iter().for_each(|name| _ = fs::copy("/bin/sh", folder.path().join(name)).unwrap());
    let build = read().unwrap();
    assert_eq!(build.arch, mcp_proto::release::architecture());
    assert!(build.glibc >= Some(Glibc(2, 17)));

    let mut foreign = fs::read("/bin/sh").unwrap();
    foreign[18] = 243;
    for (bytes, wanted) in
        [(&foreign[..], "and for riscv64"), (&foreign[..999], "not a whole"), (b"", "not a whole")]
    {
        fs::write(folder.path().join("mcp-proxy"), bytes).unwrap();
        assert!(read().err().unwrap().contains(wanted), "{wanted}");
    }
    fs::write(folder.path().join("mcp-proxy"), "#!/bin/sh\n").unwrap();
    assert_ne!(read().unwrap().id, build.id);
}
