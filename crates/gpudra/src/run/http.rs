//! `/readyz`, `/livez` and `/metrics`. Anybody on the pod network can connect, so every client's cost is bounded.

use std::{
    fmt,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, Result};
use gpudra_model::lock;
use gpudra_node::Status;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Bytes, Incoming},
    header::CONTENT_TYPE,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    task::yield_now,
    time::{sleep, timeout},
};

use super::{
    connections::{Connection, Connections, MAX_CONNECTIONS},
    metrics::Metrics,
};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
/// The scrapes that can wait for a new reading. The other connections stay free for the kubelet's probes.
const MAX_WAITING: usize = MAX_CONNECTIONS / 2;
/// For one request and its answer. A connection serves no second one.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEADERS: usize = 16 << 10;

pub(super) fn listen(address: SocketAddr, status: Status, metrics: Metrics) -> Result<impl Future<Output = ()>> {
    let listener = TcpListener::bind(address)
        .or_else(|error| match address.ip() == Ipv6Addr::UNSPECIFIED {
            // The kernel may have no IPv6.
            true => TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())),
            false => Err(error),
        })
        .with_context(|| format!("cannot listen on {address}; choose another with --listen"))?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    tracing::info!("serving /readyz, /livez and /metrics on {}", listener.local_addr()?);

    let routes =
        Arc::new(Routes { status, metrics, waiting: Semaphore::new(MAX_WAITING), last_text: Mutex::default() });
    let mut connections = Connections::default();
    Ok(async move {
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let is_protected = Arc::new(AtomicBool::new(false));
            let task = tokio::spawn(Arc::clone(&routes).serve(stream, Arc::clone(&is_protected)));
            connections.add(Connection { client: peer.ip(), is_protected, task });
            yield_now().await;
        }
    })
}

struct Routes {
    status: Status,
    metrics: Metrics,
    waiting: Semaphore,
    last_text: Mutex<Option<Bytes>>,
}

impl Routes {
    async fn serve(self: Arc<Self>, stream: TcpStream, is_protected: Arc<AtomicBool>) {
        let service = service_fn(|request| self.answer(request, &is_protected));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEADERS)
            .serve_connection(TokioIo::new(stream), service);
        let _ = timeout(TIME_LIMIT, connection).await;
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
        is_protected: &AtomicBool,
    ) -> hyper::http::Result<Response<Full<Bytes>>> {
        let (code, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, Bytes::new())
            }
            "/livez" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => {
                let (code, body) = self.readiness();
                (code, TEXT, body.into())
            }
            "/metrics" => match self.scrape(is_protected).await {
                Ok(body) => (StatusCode::OK, OPEN_METRICS, body),
                Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, Bytes::new()),
            },
            _ => (StatusCode::NOT_FOUND, TEXT, "there are /readyz, /livez and /metrics\n".into()),
        };
        Response::builder().status(code).header(CONTENT_TYPE, kind).body(Full::new(body))
    }

    /// A scrape that finds no place to wait gets the last text at once, so that no flood can cost it its answer.
    async fn scrape(&self, is_protected: &AtomicBool) -> Result<Bytes, fmt::Error> {
        let place = self.waiting.try_acquire();
        if place.is_err()
            && let Some(text) = lock(&self.last_text).clone()
        {
            return Ok(text);
        }
        is_protected.store(place.is_ok(), Ordering::Relaxed);
        let text = self.metrics.scrape().await;
        is_protected.store(false, Ordering::Relaxed);
        *lock(&self.last_text) = text.clone().ok();
        text
    }

    fn readiness(&self) -> (StatusCode, String) {
        let (code, verdict) = if self.status.is_ready() {
            (StatusCode::OK, "ready")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "not ready")
        };
        let problems: String =
            self.status.problems().iter().map(|problem| format!("{}: {problem}\n", problem.reason.name())).collect();
        (code, format!("{verdict}\n{problems}"))
    }
}
