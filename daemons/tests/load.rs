//! A web application in a real container, and visitors who never stop asking it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use mcp_proto::tls;
use mcp_testkit::{DEADLINE, until};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::{IDLE, visitor::public};

pub const SITE: &str = "site.example.test";
/// Between one visitor's requests. It leaves the machine to the other tests.
const PACE: Duration = Duration::from_millis(20);

/// Serves `$VERSION` and a name for this start of it at /, and the same after half a second at /cgi-bin/slow.
pub fn serving() -> String {
    format!(
        "mkdir -p /www/cgi-bin; echo $VERSION $(cut -c1-8 /proc/sys/kernel/random/uuid) >/www/index.html; \
         printf '#!/bin/sh\\nsleep 0.5; echo; cat /www/index.html' >/www/cgi-bin/slow; chmod +x /www/cgi-bin/slow; \
         httpd -p 80 -h /www; {IDLE}"
    )
}

/// A component that runs `script` behind a public route. Its own tables may follow it.
pub fn site(image: &str, version: &str, script: &str) -> String {
    format!(
        "[[components]]\nname = 'web'\nimage = '{image}'\nenv = ['VERSION={version}']\ncmd = ['sh', '-c', {script:?}]\n\
         {}container_port = 80\n",
        public(SITE)
    )
}

#[derive(Debug, Clone)]
pub struct Visit {
    pub began: Instant,
    pub outcome: Result<String, String>,
}

fn ask(config: &Arc<ClientConfig>, edge: &str, request: &str) -> Result<String, Box<dyn std::error::Error>> {
    let socket = TcpStream::connect(edge)?;
    socket.set_read_timeout(Some(DEADLINE))?;
    let (mut stream, mut reply) =
        (StreamOwned::new(ClientConnection::new(config.clone(), SITE.try_into()?)?, socket), String::new());
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut reply)?;
    match reply.split_once("\r\n\r\n") {
        Some((head, body)) if head[8..].starts_with(" 200") && body.ends_with('\n') => {
            Ok(body.trim().to_owned())
        }
        _ => Err(reply.into()),
    }
}

/// One visitor gets the page, and two post to the slow one, so that a request is always in flight.
pub struct Load {
    visits: Arc<Mutex<Vec<Visit>>>,
    is_over: Arc<AtomicBool>,
    visitors: Vec<JoinHandle<()>>,
}

impl Load {
    pub fn start(root: &Path, edge: &str) -> Self {
        let config = Arc::new(tls::web_client(tls::roots(Some(root)).unwrap()).unwrap());
        let mut load = Self { visits: Arc::default(), is_over: Arc::default(), visitors: Vec::new() };
        let get = format!("GET / HTTP/1.0\r\nHost: {SITE}\r\n\r\n");
        let post = format!("POST /cgi-bin/slow HTTP/1.0\r\nHost: {SITE}\r\nContent-Length: 4\r\n\r\nbody");
        for request in [get, post.clone(), post] {
            let (config, edge, visits, is_over) =
                (config.clone(), edge.to_owned(), load.visits.clone(), load.is_over.clone());
            load.visitors.push(thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    let (began, outcome) =
                        (Instant::now(), ask(&config, &edge, &request).map_err(|it| it.to_string()));
                    visits.lock().unwrap().push(Visit { began, outcome });
                    thread::sleep(PACE);
                }
            }));
        }
        load
    }

    /// Waits for `count` more visits that begin after now, and returns their pages.
    #[track_caller]
    pub fn next(&self, count: usize) -> Vec<String> {
        let now = Instant::now();
        let later = || {
            Vec::from_iter(
                self.visits.lock().unwrap().iter().filter(|it| it.began > now).map(|it| it.outcome.clone()),
            )
        };
        until(later, |visits| visits.len() >= count).into_iter().map(Result::unwrap).collect()
    }

    #[track_caller]
    pub fn expect(&self, version: &str) {
        let pages = self.next(2);
        assert!(
            pages.iter().all(|page| page.starts_with(&format!("{version} "))),
            "wanted {version}: {pages:?}"
        );
    }

    /// Lets the visits that are under way end, and returns those that failed.
    pub fn failures(mut self) -> Vec<Visit> {
        self.end();
        self.visits.lock().unwrap().iter().filter(|visit| visit.outcome.is_err()).cloned().collect()
    }

    fn end(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.visitors.drain(..).for_each(|visitor| drop(visitor.join()));
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.end();
    }
}
