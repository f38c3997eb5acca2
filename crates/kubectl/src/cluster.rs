//! The way to the API server.

use anyhow::{Context, Result};
use hyper::Request;
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{ConfigExt, retry::RetryPolicy},
    config::{KubeConfigOptions, Kubeconfig},
};
use tower::{BoxError, ServiceBuilder, retry::Policy};

use crate::cli::ClusterArgs;

/// Runs a command's asynchronous work on this thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(work));
    // A thread that is stuck in the kernel must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

/// A client for the cluster that the flags name.
pub async fn connect(args: &ClusterArgs) -> Result<Client> {
    let options = KubeConfigOptions { context: args.context.clone(), ..KubeConfigOptions::default() };
    let connect = async {
        let mut config = match (&args.kubeconfig, &args.context) {
            (Some(file), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await?,
            (None, Some(_)) => Config::from_kubeconfig(&options).await?,
            (None, None) => Config::infer().await?,
        };
        if let Some(user) = &args.as_user {
            config.auth_info.impersonate = Some(user.clone());
            config.auth_info.impersonate_groups = Some(args.as_groups.clone());
        }
        config.headers.push(("user-agent".parse()?, concat!("gpudra/", env!("CARGO_PKG_VERSION")).parse()?));
        if config.proxy_url.is_some() { Ok(Client::try_from(config)?) } else { direct_client(&config) }
    };
    connect.await.context("no way to the API server; check --kubeconfig and --context")
}

/// kube's usual client, but without Nagle's algorithm, which holds the first request on each connection for 40 ms. A
/// node's connections idle out, so that would be nearly every prepare.
fn direct_client(config: &Config) -> Result<Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp)?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);

    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .retry(ExceptEvictions(RetryPolicy::server_retry()))
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector));
    Ok(Client::new(service, &config.default_namespace))
}

/// A disruption budget refuses an eviction with the status of a busy server, and that answer is not worth a retry.
#[derive(Clone)]
struct ExceptEvictions<P>(P);

impl<Body, Response, Error, P> Policy<Request<Body>, Response, Error> for ExceptEvictions<P>
where
    P: Policy<Request<Body>, Response, Error>,
{
    type Future = P::Future;

    fn retry(&mut self, request: &mut Request<Body>, result: &mut Result<Response, Error>) -> Option<Self::Future> {
        self.0.retry(request, result)
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        if request.uri().path().ends_with("/eviction") { None } else { self.0.clone_request(request) }
    }
}
