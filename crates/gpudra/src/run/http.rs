//! `/readyz`, `/livez` and `/metrics`. Anybody on the pod network can connect, so every client's cost is bounded.

use std::{
    collections::VecDeque,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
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
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

use super::{metrics::Metrics, status::Status};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
/// One more ends the oldest, so that stalled clients cannot lock the kubelet's probes out.
const MAX_CONNECTIONS: usize = 64;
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

    let (routes, mut open) = (Arc::new(Routes { status, metrics }), VecDeque::<JoinHandle<()>>::new());
    Ok(async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|connection| !connection.is_finished());
            open.push_back(tokio::spawn(Arc::clone(&routes).serve(stream)));
            open.drain(..open.len().saturating_sub(MAX_CONNECTIONS)).for_each(|oldest| oldest.abort());
            yield_now().await;
        }
    })
}

struct Routes {
    status: Status,
    metrics: Metrics,
}

impl Routes {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let service = service_fn(|request| self.answer(request));
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_HEADERS)
            .serve_connection(TokioIo::new(stream), service);
        let _ = timeout(TIME_LIMIT, connection).await;
    }

    async fn answer(&self, request: Request<Incoming>) -> hyper::http::Result<Response<Full<Bytes>>> {
        let (code, kind, body) = match request.uri().path() {
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                (StatusCode::METHOD_NOT_ALLOWED, TEXT, Bytes::new())
            }
            "/livez" => (StatusCode::OK, TEXT, "ok\n".into()),
            "/readyz" => {
                let (code, body) = self.readiness();
                (code, TEXT, body.into())
            }
            "/metrics" => match self.metrics.scrape().await {
                Ok(body) => (StatusCode::OK, OPEN_METRICS, body),
                Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, Bytes::new()),
            },
            _ => (StatusCode::NOT_FOUND, TEXT, "there are /readyz, /livez and /metrics\n".into()),
        };
        Response::builder().status(code).header(CONTENT_TYPE, kind).body(Full::new(body))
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
