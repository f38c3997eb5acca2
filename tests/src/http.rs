//! Just enough HTTP to read gpudra's probes and metrics.

use std::{
    io::{self, Read, Write},
    net::TcpStream,
};

/// The status and the body.
pub fn http_get(address: &str, path: &str) -> io::Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    status_and_body(&reply).ok_or_else(|| io::Error::other(format!("not HTTP: {reply:?}")))
}

fn status_and_body(reply: &str) -> Option<(u16, String)> {
    let (head, body) = reply.split_once("\r\n\r\n")?;
    let status = head.split(' ').nth(1)?.parse().ok()?;
    Some((status, body.to_owned()))
}
