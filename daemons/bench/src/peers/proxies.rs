//! nginx and Caddy as proxies, and the backend behind them. Each proxy may use every core, keeps its connections to
//! the backend, adds `X-Forwarded-For`, and writes no access log.

use std::{path::PathBuf, process::Command};

use anyhow::Result;

use crate::{http1::Certificate, process::Daemon, sandbox};

pub const BACKEND: &str = "127.0.0.1:8080";
pub const BODY_BYTES: usize = 1024;
const LARGE_BODY_BYTES: usize = 1_000_000;

fn configure_nginx(name: &str, workers: &str, modules: &str, servers: &str) -> Result<PathBuf> {
    let scratch = ["client_body", "fastcgi", "proxy", "scgi", "uwsgi"]
        .map(|kind| format!("{kind}_temp_path /tmp/{name};"));
    let text = format!(
        "{modules} daemon off; user root; pid /tmp/{name}.pid; worker_processes {workers};\n\
         events {{ worker_connections 1024; }}\n\
         http {{ {} access_log off; keepalive_requests 1000000000; {servers} }}\n",
        scratch.join(" ")
    );
    sandbox::write(format!("{name}.conf"), text)
}

fn start_nginx(name: &str, modules: &str, servers: &str) -> Result<Daemon> {
    let file = configure_nginx(name, "auto", modules, servers)?;
    Daemon::start(name, Command::new("nginx").args(["-e", "stderr", "-c"]).arg(file))
}

/// The script of a service that answers at [`BACKEND`] and at its routes' ports, with 1 MB at `/large`.
pub fn backend() -> Result<String> {
    sandbox::write("www/large", vec![b'b'; LARGE_BODY_BYTES])?;
    let server = format!(
        "server {{
             listen {BACKEND}; include /tmp/port.conf;
             location / {{ return 200 {}; }}
             location /large {{ root /tmp/www; sendfile on; }}
         }}",
        "b".repeat(BODY_BYTES)
    );
    let file = configure_nginx("backend", "1", "", &server)?;
    Ok(format!(
        "echo \"listen $PORT_WEB; listen $PORT_STREAM;\" >/tmp/port.conf; exec nginx -e stderr -c {}",
        file.display()
    ))
}

/// Large bodies are not spooled to the disk, which would cost it more.
pub fn nginx(port: u16, scheme: &str, upstream: &str) -> Result<Daemon> {
    let (chain, key) = (Certificate::CHAIN, Certificate::KEY);
    let servers = format!(
        "upstream backend {{ server {upstream}; keepalive 128; keepalive_requests 1000000000; }}
         server {{
             listen 127.0.0.1:{port} ssl http2 reuseport;
             ssl_certificate {chain}; ssl_certificate_key {key}; ssl_protocols TLSv1.3;
             proxy_http_version 1.1; proxy_set_header Connection ''; proxy_set_header X-Forwarded-For $remote_addr;
             proxy_ssl_protocols TLSv1.3; proxy_max_temp_file_size 0;
             location / {{ proxy_pass {scheme}://backend; }}
         }}"
    );
    start_nginx(&format!("nginx-{port}"), "", &servers)
}

pub fn nginx_stream(port: u16) -> Result<Daemon> {
    let stream = format!(
        "load_module /usr/lib/nginx/modules/ngx_stream_module.so;
         stream {{ server {{ listen 127.0.0.1:{port} reuseport; proxy_pass {BACKEND}; }} }}"
    );
    start_nginx("nginx-stream", &stream, "")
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
