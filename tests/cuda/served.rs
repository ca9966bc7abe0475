//! `rollflow serve`, on whatever GPU the tests have.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};

pub struct Served {
    process: Child,
    address: String,
}

impl Served {
    pub fn start(flags: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_rollflow"));
        command.args(["serve", "--port", "0"]).args(flags).stdout(Stdio::piped());
        let mut process = command.spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: url.trim_start_matches("http://").to_owned() }
    }

    /// Returns the reply's body.
    pub fn post(&self, route: &str, fields: &serde_json::Value) -> Vec<u8> {
        let mut connection = std::net::TcpStream::connect(&self.address).unwrap();
        let (body, mut reply) = (fields.to_string(), Vec::new());
        let length = body.len();
        write!(connection, "POST {route} HTTP/1.0\r\nContent-Length: {length}\r\n\r\n{body}")
            .unwrap();
        connection.read_to_end(&mut reply).unwrap();
        reply.split_off(reply.windows(4).position(|four| four == b"\r\n\r\n").unwrap() + 4)
    }

    pub fn stop(mut self) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGTERM) };
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
