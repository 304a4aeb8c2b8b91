//! `mcp-master backup` and `restore`.

use std::{
    fs,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use mcp_backup::{Kind, Repository, folder::Folder, keys::RecoveryKey};
use mcp_chassis::{database::Database, web::Url};
use mcp_proto::{
    files::{self, PRIVATE},
    prompt::{self, Typed},
};

use crate::{
    config::{Location, MasterConfig, SnapshotsSection},
    model::records::Write,
    plan::machine,
    store::{
        Retention,
        backup::{self, CONFIG, DATABASE, places, unpack},
        etcd::{Etcd, member::Member},
        remote::Remote,
        snapshots::OF_MASTER,
        sqlite::{self, Sqlite, Standing},
    },
};

/// A follower's copy of the state is moments behind etcd's, or further if it is cut off.
async fn catch_up_with(etcd: &Etcd, database: &Path) -> Result<()> {
    let (wanted, deadline) = (etcd.control().await?, Instant::now() + Duration::from_secs(5));
    let is_current = |it: Standing| {
        wanted.origin.as_ref().is_some_and(|origin| origin.lineage == it.lineage)
            && it.version.has_reached(wanted.version)
    };
    while !is_current(sqlite::standing_in(database)?) {
        ensure!(Instant::now() < deadline, "this master does not follow etcd; start it");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

pub async fn back_up(config_file: &Path, to: &Path) -> Result<()> {
    let config = MasterConfig::load(config_file)?;
    if let Some(etcd) = Etcd::of(&config)?
        && let Err(error) = catch_up_with(&etcd, &config.database.path).await
    {
        eprintln!("warning: the backup may lack the latest changes: {error:#}");
    }
    files::write_atomically(to, backup::pack(places(&config), config_file)?, PRIVATE)?;
    eprintln!("Wrote {}. It holds the fleet's keys: keep it as safe as the master.", to.display());
    Ok(())
}

#[derive(clap::Args)]
pub struct Restore {
    #[arg(required_unless_present = "remote", conflicts_with = "remote")]
    file: Option<PathBuf>,
    /// Take the newest backup from s3://BUCKET/PREFIX or a folder. The recovery key is read from standard input, and a
    /// bucket's credentials from $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY
    #[arg(long)]
    remote: Option<Location>,
    /// The bucket's server [default: Amazon's]
    #[arg(long, value_name = "URL", requires = "remote")]
    endpoint: Option<Url>,
    #[arg(long, default_value = "us-east-1")]
    region: String,
    /// The authority of the server's certificate [default: the system's]
    #[arg(long, value_name = "FILE", requires = "remote")]
    ca_cert: Option<PathBuf>,
    /// Go on though [store] etcd is set. When this master starts, the backup replaces the state there, for every master
    #[arg(long)]
    replace_etcd: bool,
}

fn ask_for_key() -> Result<RecoveryKey> {
    if !io::stdin().is_terminal() {
        return io::stdin().lines().next().transpose()?.unwrap_or_default().parse();
    }
    match prompt::read("The recovery key: ")? {
        Typed::Line(line) => String::from_utf8_lossy(&line).parse(),
        Typed::SeveralLines => bail!("the recovery key is one line"),
        Typed::Abandoned => bail!("nothing was restored"),
    }
}

async fn fetch(remote: &Remote) -> Result<Vec<u8>> {
    let key = ask_for_key()?;
    ensure!(
        remote.is_of(&key).await?.context("no fleet's snapshots are there")?,
        "that is not its fleet's recovery key"
    );
    let scratch = tempfile::tempdir()?;
    let folder = Folder(scratch.path().into());
    for error in remote.fetch_all(OF_MASTER, &folder).await? {
        eprintln!("warning: {error:#}");
    }
    let ids = Vec::from_iter(folder.names(Kind::Snapshot)?.iter().map(|name| name.1));
    ensure!(!ids.is_empty(), "it has no backup of the master");
    let repository = Repository::new(folder, key.of_repository(OF_MASTER), OF_MASTER);
    repository.reindex()?;
    let mut all = Vec::from_iter(repository.describe(&ids)?.into_iter().flatten());
    all.sort_by_key(|it| std::cmp::Reverse(it.unix_millis));
    for one in all {
        let time = jiff::Timestamp::from_millisecond(one.unix_millis)?;
        match repository.read_file(one.tree, backup::FILE.as_ref()) {
            Ok(backup) => {
                eprintln!("Taking the backup from {time:.0}.");
                return Ok(backup);
            }
            Err(error) => eprintln!("warning: the backup from {time:.0} can't be read: {error:#}"),
        }
    }
    bail!("none of its backups of the master can be read")
}

impl Restore {
    pub async fn run(self, config_file: &Path) -> Result<()> {
        let Self { file, remote, endpoint, region, ca_cert, replace_etcd } = self;
        let backup = match (remote, file.unwrap_or_default()) {
            (None, file) => {
                fs::read(&file).with_context(|| format!("cannot restore from {}", file.display()))?
            }
            (Some(location), _) => {
                let section = SnapshotsSection { endpoint, region, ca_cert, ..SnapshotsSection::default() };
                let fetched = async { fetch(&Remote::new(&location, &section, None)?).await };
                fetched.await.with_context(|| format!("cannot restore from {location}"))?
            }
        };
        restore(config_file, &backup, replace_etcd).await
    }
}

/// Checks the whole backup first. What it replaces is kept beside the new, and never deleted.
async fn restore(config_file: &Path, backup: &[u8], replace_etcd: bool) -> Result<()> {
    let mut contents = unpack(backup).context("cannot restore from that backup")?;
    if let Some(text) = contents.get(CONFIG).filter(|_| !config_file.exists()) {
        files::write_atomically(config_file, text, files::PUBLIC)?;
    }
    let config = MasterConfig::load(config_file)?;
    ensure!(
        config.store.etcd.is_empty() || replace_etcd,
        "this would replace the state in [store] etcd, which other masters may be using; add --replace-etcd, or take [store] out of {}",
        config_file.display()
    );
    // The backup may be another master's, whose certificate does not name this one.
    if (replace_etcd || Member::load(&config)?.is_some()) && config.server.tls_cert.exists() {
        contents.retain(|name, _| !name.starts_with("tls."));
    }
    let stopped = Database::claim(&config.database.path)?;
    files::create_private_dir(&config.keys_folder())?;
    let aside = format!("before-restore-{}", jiff::Timestamp::now().as_millisecond());
    // The configuration may name an outside file that the one in the backup did not.
    for (name, path, bytes) in
        places(&config).iter().filter_map(|(name, path)| Some((name, path, contents.get(name)?)))
    {
        // A database's log belongs to it, and would corrupt another.
        for suffix in ["", "-wal", "-shm"] {
            let [old, kept] = [path.clone(), path.with_added_extension(&aside)]
                .map(|it| PathBuf::from(format!("{}{suffix}", it.display())));
            if old.exists() && (name == DATABASE || fs::read(&old)? != *bytes) {
                fs::rename(&old, &kept).with_context(|| format!("cannot set {} aside", old.display()))?;
            }
        }
        files::write_atomically(path, bytes, PRIVATE)?;
    }
    drop(stopped);
    let database = Sqlite::open(&config.database.path, Retention::of(&config))?;
    database.begin_lineage().await?;
    abandon_operations(&database).await?;
    eprintln!("Restored. Any file that it replaced now ends in .{aside}. Start the master.");
    Ok(())
}

/// Those that the backup caught under way have ended since. Taken up again, they would act on an old record.
pub async fn abandon_operations(database: &Sqlite) -> Result<()> {
    let abandon = |write: &Write| match write {
        Write::Operation(record) => machine::abandon(record, jiff::Timestamp::now()),
        _ => Vec::new(),
    };
    database.commit_offline(database.load().await?.state.iter().flat_map(abandon).collect()).await
}
