//! The bare engine, through the API that an agent uses: the floor under our figures.

use std::{
    io::{self, BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    sync::mpsc::{self, Receiver},
    thread,
    time::Instant,
};

use anyhow::{Context, Result};
use mcp_testkit::{Fleet, IMAGE};
use serde_json::{Value, json};

use crate::{http1, sampling::PATIENCE};

pub struct Engine<'a>(pub &'a mcp_testkit::Engine);

pub struct Container {
    pub id: String,
    pub pid: u32,
}

/// Defines a service of one container. `keys` are further keys of its component.
pub fn define(fleet: &Fleet, service: &str, command: &[&str], keys: &str) {
    let command = json!(command);
    fleet.define(
        service,
        &format!(
            "node = 'worker'\n[[components]]\nname = 'main'\nimage = '{IMAGE}'\ncmd = {command}\n\
             network = 'host'\nstop_timeout = '1s'\n{keys}\n"
        ),
    );
}

impl Engine<'_> {
    fn call(&self, request: &str, body: &Value) -> Result<BufReader<UnixStream>> {
        let stream = UnixStream::connect(self.0.socket())?;
        http1::open(stream, request, "Content-Type: application/json\r\n", body)
    }

    /// Creates and starts a container like those of [`define`], and returns its id.
    pub fn run(&self, command: &[&str]) -> Result<String> {
        let host = json!({ "NetworkMode": "host", "LogConfig": { "Type": "json-file" } });
        let wanted = json!({ "Image": IMAGE, "Cmd": command, "HostConfig": host });
        let created: Value = serde_json::from_reader(self.call("POST /containers/create", &wanted)?)?;
        let id = created["Id"].as_str().context("the engine gave no id")?;
        self.call(&format!("POST /containers/{id}/start"), &Value::Null)?;
        Ok(id.to_owned())
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        self.call(&format!("DELETE /containers/{id}?force=true"), &Value::Null).map(drop)
    }

    /// The running container of one of our services.
    pub fn container(&self, service: &str) -> Result<Container> {
        let seen = self.0.inspect(service, "main");
        let found = seen["Id"].as_str().zip(seen["State"]["Pid"].as_u64().filter(|pid| *pid > 1));
        let (id, pid) = found.with_context(|| format!("{service} has no running container"))?;
        Ok(Container { id: id.into(), pid: pid.try_into()? })
    }

    pub fn events(&self) -> Result<Arrivals> {
        Ok(Arrivals::of(self.call("GET /events", &Value::Null)?))
    }

    pub fn follow(&self, container: &Container) -> Result<impl BufRead + Send + use<>> {
        let request = format!("GET /containers/{}/logs?follow=true&stdout=true&stderr=true", container.id);
        Ok(BufReader::new(Frames { stream: self.call(&request, &Value::Null)?, left: 0 }))
    }
}

/// A container's output, less the eight bytes that head each piece of it.
struct Frames {
    stream: BufReader<UnixStream>,
    left: usize,
}

impl Read for Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.left == 0 {
            let mut head = [0; 8];
            self.stream.read_exact(&mut head)?;
            self.left = u32::from_be_bytes([head[4], head[5], head[6], head[7]]) as usize;
        }
        let room = self.left.min(buffer.len());
        let length = self.stream.read(&mut buffer[..room])?;
        self.left -= length;
        Ok(length)
    }
}

/// The lines of a stream, each with the time that it came.
pub struct Arrivals(Receiver<(Instant, String)>);

impl Arrivals {
    pub fn of(stream: impl BufRead + Send + 'static) -> Self {
        let (sender, receiver) = mpsc::sync_channel(4096);
        thread::spawn(move || {
            stream.lines().map_while(Result::ok).try_for_each(|line| sender.send((Instant::now(), line)))
        });
        Self(receiver)
    }

    /// When the next line with all these words came.
    pub fn next_with(&self, words: &[&str]) -> Result<Instant> {
        loop {
            let (at, line) =
                self.0.recv_timeout(PATIENCE).with_context(|| format!("the engine never said {words:?}"))?;
            if words.iter().all(|word| line.contains(word)) {
                return Ok(at);
            }
        }
    }
}
