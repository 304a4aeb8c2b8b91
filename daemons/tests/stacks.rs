//! A whole stack from a compose file: nginx, an app, a schema job and PostgreSQL, on real engines.

use std::{fs, path::PathBuf, process::Command};

use mcp_testkit::{Brand, Engine, Fleet, on_each_engine, program, run, until, until_eq};

use crate::{
    compose::{fixture, with_route},
    visitor::{curl, edge, visit},
};

const SHOP: &str = "shop.example.test";

/// Starts PostgreSQL as its usual image does: the first start makes the cluster, from the secret's file.
const START_POSTGRES: &str = r#"#!/bin/sh -e
if [ ! -e "$PGDATA/PG_VERSION" ]; then
  initdb --no-sync --no-locale -A scram-sha-256 -U "$POSTGRES_USER" --pwfile "$POSTGRES_PASSWORD_FILE"
  echo 'host all all all scram-sha-256' >> "$PGDATA/pg_hba.conf"
fi
exec postgres -c listen_addresses='*' -c unix_socket_directories=/tmp -c fsync=off -c jit=off
"#;

/// Busybox with `programs`, once `setup` has run in it with this machine's /usr at /host.
pub fn make_image(engine: &Engine, name: &str, programs: &[&str], setup: &str, changes: &[&str]) {
    let (base, image) = (format!("localhost/{name}:base"), format!("localhost/{name}:v1"));
    engine.import_with(&base, "", programs);
    let setup = format!(
        "chmod 755 /; chmod 1777 /tmp; mkdir -p /etc; rm -f /etc/passwd /etc/group
         printf '%s\\n' root:x:0:0::/:/bin/sh postgres:x:70:70::/:/bin/sh nobody:x:99:99::/: > /etc/passwd
         printf '%s\\n' root:x:0: postgres:x:70: nogroup:x:99: > /etc/group
         {setup}"
    );
    engine
        .run(&["run", "--name", name, "--network=none", "-v/usr:/host:ro", &base, "sh", "-ec", &setup])
        .ok();
    let changes = changes.iter().flat_map(|change| ["--change", change]);
    engine.run(&["commit"].into_iter().chain(changes).chain([name, &image]).collect::<Vec<_>>()).ok();
    engine.run(&["rm", name]).ok();
}

/// This machine's newest PostgreSQL.
fn postgres_home() -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").unwrap().map(|entry| entry.unwrap().path());
    versions.filter(|home| home.join("bin/initdb").exists()).max().unwrap()
}

pub fn make_images(engine: &Engine) {
    let home = postgres_home().display().to_string();
    make_image(engine, "nginx", &["/usr/sbin/nginx"], "mkdir -p /var/lib/nginx /var/log/nginx", &[]);
    let path = format!("ENV PATH=/bin:{home}/bin");
    make_image(engine, "app", &[&format!("{home}/bin/psql")], "mkdir -p /site/cgi-bin", &[&path]);
    make_postgres_image(engine);
}

/// `localhost/book:v1`, on port 8080. Each request for /cgi-bin/sign adds a row at $DATABASE_URL, and gets its number.
pub fn make_visitors_book_image(engine: &Engine) {
    let psql = format!("{}/bin/psql", postgres_home().display());
    let setup = format!(
        r#"mkdir -p /site/cgi-bin; cd /site; echo book >index.html
        printf '%s\n' '#!/bin/sh' echo '{psql} "$DATABASE_URL" -qAt -c "create table if not exists book ()" \
            -c "insert into book default values" -c "select count(*) from book"' >cgi-bin/sign
        printf '%s\n' '#!/bin/sh' 'trap exit TERM; httpd -f -p 8080 -h /site & wait' >/bin/start
        chmod +x cgi-bin/sign /bin/start"#
    );
    make_image(engine, "book", &[&psql], &setup, &["USER nobody", "CMD [\"/bin/start\"]"]);
}

/// `localhost/postgres:v1`.
pub fn make_postgres_image(engine: &Engine) {
    let home = postgres_home();
    let (version, home) = (home.file_name().unwrap().display(), home.display());
    let path = format!("ENV PATH=/bin:{home}/bin");
    let parts = [
        "bin/postgres",
        "bin/initdb",
        "bin/pg_isready",
        "bin/psql",
        "bin/pgbench",
        "bin/pg_amcheck",
        "lib/amcheck.so",
        "lib/plpgsql.so",
        "lib/dict_snowball.so",
    ];
    let setup = format!(
        "mkdir -p /usr/share/postgresql /var/lib/postgresql/data
         cp -rL /host/share/postgresql/{version} /usr/share/postgresql/
         chown postgres:postgres /var/lib/postgresql/data; chmod 700 /var/lib/postgresql/data
         cat > /bin/start <<'END'\n{START_POSTGRES}END\nchmod +x /bin/start"
    );
    let changes = [&path, "ENV PGDATA=/var/lib/postgresql/data", "USER postgres", "CMD [\"/bin/start\"]"];
    let parts = parts.map(|part| format!("{home}/{part}"));
    make_image(engine, "postgres", &parts.each_ref().map(String::as_str), &setup, &changes);
}

on_each_engine!(an_imported_stack_is_served_and_its_rows_outlive_a_redeploy_a_rollback_and_the_engine);
fn an_imported_stack_is_served_and_its_rows_outlive_a_redeploy_a_rollback_and_the_engine(
    engine: &mut Engine,
) {
    make_images(engine);
    let fleet = Fleet::on(engine);
    let import = |greeting: &str| {
        let mut mcp = fleet.command("mcp");
        let imported = run(mcp.env("GREETING", greeting).arg("import").arg(fixture("shop/compose.yaml")));
        let definition = with_route(&imported.clone().ok()).replace("shop.example.net", SHOP);
        fs::write(fleet.dir().join("services/shop.toml"), definition).unwrap();
        imported.stderr
    };
    let order = |item| curl(&fleet, edge(&fleet), SHOP, &["--data", item]).ok();
    let database = |engine: &Engine| engine.inspect("shop", "db")["Id"].as_str().unwrap().to_owned();

    // The operator pastes the command that the import gave.
    let notes = import("hello");
    let store = notes.lines().find_map(|line| line.trim().strip_prefix("mcp secret set ")).unwrap();
    let mut shell = Command::new("sh");
    shell.envs(fleet.command("mcp").get_envs().filter_map(|(name, value)| Some((name, value?))));
    run(shell
        .env_remove("MCP_CONFIG")
        .arg("-c")
        .arg(format!("\"$0\" secret set {store}"))
        .arg(program("mcp")))
    .ok();

    fleet.mcp(&["deploy", "shop"]).ok();
    assert_eq!(order("apple"), "hello: apple\n");
    assert!(curl(&fleet, edge(&fleet), SHOP, &["-i"]).ok().to_lowercase().contains("x-front: nginx"));
    let first = database(engine);
    assert_eq!(engine.run(&["exec", &first, "stat", "-c%U", "/proc/1"]).ok(), "postgres\n");

    // Another image for the database too, so that its container is replaced both ways.
    import("welcome");
    engine.run(&["tag", "localhost/postgres:v1", "localhost/postgres:v2"]).ok();
    fleet.edit("services/shop.toml", |text| text.replace("postgres:v1", "postgres:v2"));
    fleet.mcp(&["deploy", "shop"]).ok();
    let second = database(engine);
    assert_ne!(second, first);
    until_eq(|| visit(&fleet, SHOP), "welcome: apple");
    assert_eq!(order("bread"), "welcome: apple bread\n");

    fleet.mcp(&["rollback", "shop"]).ok();
    assert_ne!(database(engine), second);
    until_eq(|| visit(&fleet, SHOP), "hello: apple bread");
    assert_eq!(order("cheese"), "hello: apple bread cheese\n");

    // As when Docker restarts, every container goes down with the engine.
    engine.kill_service();
    if engine.brand == Brand::Podman {
        engine.run(&["kill", "--all"]).ok();
        until(|| engine.run(&["ps", "--quiet"]).ok(), String::is_empty);
    }
    engine.start_service();
    until_eq(|| visit(&fleet, SHOP), "hello: apple bread cheese");
    assert_eq!(order("dates"), "hello: apple bread cheese dates\n");
}
