//! Calls on gpudra's sockets, from tests that are not async.

use std::path::Path;

use gpudra_proto::registration::{InfoRequest, RegistrationStatus, registration_client::RegistrationClient};
use tonic::transport::Channel;

pub(super) type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub(super) fn block_on<T>(future: impl Future<Output = Outcome<T>>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(future).map_err(|error| error.to_string())
}

pub(super) async fn connect(socket: &Path) -> Outcome<Channel> {
    Ok(tonic::transport::Endpoint::new(format!("unix://{}", socket.display()))?.connect().await?)
}

/// Registers the plugin as the kubelet does, and gives its endpoint.
pub(super) async fn register(socket: &Path, name: &str) -> Outcome<String> {
    let mut client = RegistrationClient::new(connect(socket).await?);
    let info = client.get_info(InfoRequest {}).await?.into_inner();
    if info.r#type != "DRAPlugin" || info.name != name {
        return Err(format!("{info:?} is not the DRA plugin {name}").into());
    }
    client.notify_registration_status(RegistrationStatus { plugin_registered: true, error: String::new() }).await?;
    Ok(info.endpoint)
}
