//! Tells the kubelet who we are and where to call us.

use std::collections::BTreeSet;

use gpudra_model::{Pool, Problem, Reason};
use gpudra_proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, registration_server::Registration,
};
use tokio::sync::watch;
use tonic::{Request, Response, Status};

pub(crate) struct Registrar {
    pub(crate) pool: Pool,
    pub(crate) endpoint: String,
    pub(crate) registered: Registered,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
}

/// The pools under whose driver names the kubelet has accepted this instance's present sockets.
#[derive(Clone, Default)]
pub(crate) struct Registered(watch::Sender<BTreeSet<Pool>>);

impl Registered {
    pub(crate) fn set(&self, pool: Pool, is_registered: bool) {
        self.0.send_if_modified(|names| if is_registered { names.insert(pool) } else { names.remove(&pool) });
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<BTreeSet<Pool>> {
        self.0.subscribe()
    }
}

#[tonic::async_trait]
impl Registration for Registrar {
    async fn get_info(&self, _: Request<InfoRequest>) -> Result<Response<PluginInfo>, Status> {
        Ok(Response::new(PluginInfo {
            r#type: "DRAPlugin".into(),
            name: self.pool.driver_name().into(),
            endpoint: self.endpoint.clone(),
            supported_versions: ["v1.DRAPlugin", "v1alpha1.DRAResourceHealth", "v1.DRAResourceHealth"]
                .map(String::from)
                .into(),
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<RegistrationStatus>,
    ) -> Result<Response<RegistrationStatusResponse>, Status> {
        let RegistrationStatus { plugin_registered, error } = request.into_inner();
        self.registered.set(self.pool, plugin_registered);
        self.problems.send_replace(if plugin_registered {
            tracing::info!(driver = self.pool.driver_name(), "registered with the kubelet");
            Vec::new()
        } else {
            vec![Problem::new(Reason::NotRegistered, format!("the kubelet refused gpudra: {error}"))]
        });
        Ok(Response::new(RegistrationStatusResponse {}))
    }
}
