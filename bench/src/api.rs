//! The API server over one open connection, since starting kubectl takes longer than what is timed.

use std::{env, fs, iter};

use futures_util::{AsyncBufReadExt, StreamExt};
use gpudra_tests::{text, tool};
use hyper::{Method, Request};
use kube::Client;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

pub(crate) const DRA: &str = "/apis/resource.k8s.io/v1";

pub(crate) struct Api {
    pub(crate) runtime: Runtime,
    client: Client,
}

impl Api {
    pub(crate) fn new() -> Self {
        // `tool` panics outside the private cluster, so no benchmark reaches a cluster of the user's own.
        tool("kubectl");
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        Self { client: runtime.block_on(Client::try_default()).unwrap(), runtime }
    }

    pub(crate) fn text(&self, method: Method, path: &str, body: &Value) -> String {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json").body(body);
        let reply = self.runtime.block_on(self.client.request_text(request.unwrap()));
        reply.unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub(crate) fn call(&self, method: Method, path: &str, body: &Value) -> Value {
        serde_json::from_str(&self.text(method, path, body)).unwrap()
    }

    pub(crate) fn get(&self, path: &str) -> Value {
        self.call(Method::GET, path, &Value::Null)
    }

    pub(crate) fn delete(&self, path: &str) {
        self.text(Method::DELETE, path, &Value::Null);
    }

    /// The size of what is at `path`, encoded as etcd has it.
    pub(crate) fn stored_bytes(&self, path: &str) -> usize {
        let request = Request::get(path).header("accept", "application/vnd.kubernetes.protobuf").body(Vec::new());
        self.runtime.block_on(async {
            let body = self.client.request_stream(request.unwrap()).await.unwrap();
            let mut bytes = Vec::new();
            futures_util::io::copy(body, &mut bytes).await.unwrap();
            bytes.len()
        })
    }

    /// The changes from now on. `path` has no query.
    pub(crate) fn watch(&self, path: &str) -> impl Iterator<Item = Value> + use<'_> {
        let mut seen = self.get(&format!("{path}?limit=1"))["metadata"]["resourceVersion"].take();
        let path = path.to_owned();
        let open = move |version: &Value| {
            let request = Request::get(format!("{path}?watch=1&timeoutSeconds=240&resourceVersion={}", text(version)));
            let stream = self.runtime.block_on(self.client.request_stream(request.body(Vec::new()).unwrap()));
            Box::pin(stream.unwrap()).lines()
        };
        let mut lines = open(&seen);
        iter::repeat_with(move || {
            loop {
                // The server ends a watch whose reader falls behind.
                let Some(line) = self.runtime.block_on(lines.next()) else {
                    lines = open(&seen);
                    continue;
                };
                let change: Value = serde_json::from_str(&line.unwrap()).unwrap();
                assert_ne!(change["type"], "ERROR", "{change}");
                seen = change["object"]["metadata"]["resourceVersion"].clone();
                return change;
            }
        })
    }
}

/// Every request of the chart's service account so far, from the audit log.
pub(crate) fn requests() -> Vec<Value> {
    let file = format!("{}/audit.log", env::var("CLUSTER_STATE").unwrap());
    // There is no log before the first request, and its last line may be half written.
    let log = fs::read_to_string(file).unwrap_or_default();
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}
