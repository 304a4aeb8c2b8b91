//! nginx and Caddy as TLS proxies, the backend behind them, and the load. Each proxy may use every core, keeps
//! its connections to the backend, adds `X-Forwarded-For`, and writes no access log.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::{
    http1::Certificate,
    process::{Daemon, output},
    sandbox,
};

pub const BACKEND: &str = "127.0.0.1:8080";
pub const BODY_BYTES: usize = 1024;
pub const CONNECTIONS: u32 = 64;

/// The client offers one cipher, so that no proxy gets to choose a cheaper one.
const ONE_CIPHER: &str = "openssl_conf = init\n[init]\nssl_conf = ssl\n[ssl]\nsystem_default = tls\n\
                          [tls]\nMinProtocol = TLSv1.3\nCiphersuites = TLS_AES_128_GCM_SHA256\n";

fn start_nginx(name: &str, workers: &str, servers: &str) -> Result<Daemon> {
    let scratch = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|kind| format!("{kind}_temp_path /tmp/{name};"));
    let text = format!(
        "daemon off; user root; pid /tmp/{name}.pid; worker_processes {workers}; events {{ worker_connections 1024; }}\n\
         http {{ {} access_log off; keepalive_requests 1000000000; {servers} }}\n",
        scratch.join(" ")
    );
    let file = sandbox::write(format!("{name}.conf"), text)?;
    Daemon::start(name, Command::new("nginx").args(["-e", "stderr", "-c"]).arg(file))
}

pub fn backend() -> Result<Daemon> {
    start_nginx(
        "backend",
        "1",
        &format!("server {{ listen {BACKEND}; return 200 {}; }}", "b".repeat(BODY_BYTES)),
    )
}

pub fn nginx(port: u16) -> Result<Daemon> {
    let (chain, key) = (Certificate::CHAIN, Certificate::KEY);
    let servers = format!(
        "upstream backend {{ server {BACKEND}; keepalive 128; keepalive_requests 1000000000; }}
         server {{
             listen 127.0.0.1:{port} ssl reuseport;
             ssl_certificate {chain}; ssl_certificate_key {key}; ssl_protocols TLSv1.3;
             proxy_http_version 1.1; proxy_set_header Connection ''; proxy_set_header X-Forwarded-For $remote_addr;
             location / {{ proxy_pass http://backend; }}
         }}"
    );
    start_nginx("nginx", "auto", &servers)
}

pub fn caddy(port: u16) -> Result<Daemon> {
    let (chain, key) = (Certificate::CHAIN, Certificate::KEY);
    let text = format!(
        "{{
             auto_https off
             admin off
             persist_config off
             ocsp_stapling off
         }}
         https://localhost:{port} {{
             bind 127.0.0.1
             tls {chain} {key}
             reverse_proxy {BACKEND} {{
                 transport http {{
                     keepalive_idle_conns_per_host 128
                 }}
             }}
         }}"
    );
    Daemon::start(
        "caddy",
        Command::new("caddy").args(["run", "--config"]).arg(sandbox::write("Caddyfile", text)?),
    )
}

/// Returns how many requests were answered. It fails if any was not answered with success.
pub fn load(port: u16, length: Duration) -> Result<f64> {
    let said = output(
        Command::new("wrk")
            .args(["--threads=1", "--timeout=10s", &format!("--connections={CONNECTIONS}")])
            .args([format!("--duration={}s", length.as_secs()), format!("https://localhost:{port}/")])
            .env("OPENSSL_CONF", sandbox::write("openssl.cnf", ONE_CIPHER)?),
    )?;
    ensure!(!said.contains("Socket errors") && !said.contains("Non-2xx"), "requests failed:\n{said}");
    let count = said.lines().find_map(|line| line.split_once(" requests in ")?.0.trim().parse().ok());
    count.filter(|count| *count > 0.0).with_context(|| format!("no request was answered:\n{said}"))
}
