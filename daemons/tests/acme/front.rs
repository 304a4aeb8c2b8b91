//! Stands in for what pebble lacks: renewal advice, and a rate limit. It serves pebble's directory with its own entries.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
    sync::{Arc, Mutex},
    thread,
};

use mcp_testkit::run;
use serde_json::{Value, json};

use super::pebble::Pebble;

#[derive(Default)]
pub struct Mood {
    pub is_limiting: bool,
    pub refused: usize,
    pub wants_renewal: bool,
}

pub struct Front {
    pub address: SocketAddr,
    pub mood: Arc<Mutex<Mood>>,
}

impl Front {
    pub fn of(pebble: &Pebble) -> Self {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(&pebble.tls_root);
        let directory = run(curl.arg(format!("https://{}:14000/dir", pebble.address))).json();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let front = Self { address: listener.local_addr().unwrap(), mood: Arc::default() };
        let (address, mood) = (front.address, Arc::downgrade(&front.mood));
        thread::spawn(move || {
            while let (Ok((tcp, _)), Some(mood)) = (listener.accept(), mood.upgrade()) {
                answer(tcp, directory.clone(), address, &mut mood.lock().unwrap());
            }
        });
        front
    }
}

fn answer(mut tcp: TcpStream, mut directory: Value, address: SocketAddr, mood: &mut Mood) {
    let head = Vec::from_iter(
        BufReader::new(&tcp).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let (status, body) = match head.first().and_then(|line| line.split(['/', ' ']).nth(2)) {
        Some("order") => {
            mood.refused += 1;
            (
                "429 Too Many",
                json!({ "type": "urn:ietf:params:acme:error:rateLimited", "detail": "too many certificates" }),
            )
        }
        Some("advice") => {
            let year = if std::mem::take(&mut mood.wants_renewal) { 2000 } else { 2999 };
            let [start, end] = [1, 2].map(|day| format!("{year}-01-0{day}T00:00:00Z"));
            ("200 OK", json!({ "suggestedWindow": { "start": start, "end": end } }))
        }
        _ => {
            directory["renewalInfo"] = format!("http://{address}/advice").into();
            if mood.is_limiting {
                directory["newOrder"] = format!("http://{address}/order").into();
            }
            ("200 OK", directory)
        }
    };
    let _ = write!(
        tcp,
        "HTTP/1.1 {status}\r\nRetry-After: 7200\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.to_string().len()
    );
    let _ = tcp.read_to_end(&mut Vec::new());
}

impl Drop for Front {
    fn drop(&mut self) {
        self.mood = Arc::default();
        let _ = TcpStream::connect(self.address);
    }
}
