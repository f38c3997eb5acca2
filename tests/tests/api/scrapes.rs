//! A client that floods `/metrics`.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixListener,
};

use gpudra_tests::{Driver, assert_contains, eventually};

#[test]
#[ignore = "needs a cluster: make test"]
fn scrapes_are_answered_before_and_amid_a_flood_of_others() {
    let driver = Driver::on("gtx1070");
    assert_eq!(driver.http("/metrics").0, 200);
    // A kubelet that never answers keeps each reading waiting for as long as one can.
    let sockets = driver.cdi_dir().with_file_name("pod-resources");
    fs::create_dir_all(&sockets).unwrap();
    let kubelet = UnixListener::bind(sockets.join("kubelet.sock")).unwrap();
    kubelet.set_nonblocking(true).unwrap();

    let address = driver.http_address();
    let scrape = || {
        let mut stream = TcpStream::connect(&address).unwrap();
        // One of the flood may have been ended already.
        let _ = stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n");
        stream
    };
    let first = scrape();
    let _reading = eventually("the reading to begin", || kubelet.accept());
    let mut flood: Vec<_> = (0..100).map(|_| scrape()).collect();
    let amid = scrape();
    // The probe is answered after `amid` has been accepted and read.
    assert_eq!(driver.http("/livez").0, 200);
    flood.extend((0..100).map(|_| scrape()));

    for mut stream in [first, amid] {
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert_contains(&answer, &["200 OK", "gpudra_ready 1"]);
    }
}
