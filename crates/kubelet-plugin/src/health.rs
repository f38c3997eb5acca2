//! The stream from which the kubelet shows each device's health in its pod's status.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use gpudra_model::{Device, Dialect, GpuView, Health, Inventory, Reason};
use gpudra_proto::health::{
    v1,
    v1alpha1::{
        self, DeviceHealth, DeviceIdentifier, HealthStatus, NodeWatchResourcesRequest, NodeWatchResourcesResponse,
    },
};
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

/// The kubelet takes a device that it has not heard of for 30 s to be Unknown.
const RESEND: Duration = Duration::from_secs(10);

type Reports = BoxStream<'static, Result<NodeWatchResourcesResponse, Status>>;

#[derive(Clone)]
pub(crate) struct HealthStream {
    pub(crate) inventory: watch::Receiver<Option<Arc<Inventory>>>,
    pub(crate) pool: String,
    pub(crate) dialect: Dialect,
    pub(crate) stop: CancellationToken,
}

impl HealthStream {
    fn reports(&self) -> Reports {
        let mut this = self.clone();
        this.inventory.mark_changed();
        let reports = stream::unfold(this, async |mut this| {
            timeout(RESEND, this.inventory.changed()).await.unwrap_or(Ok(())).ok()?;
            let inventory = this.inventory.borrow_and_update().clone().unwrap_or_default();
            // Also those of another dialect, which pods from before a change may have under this one.
            let is_theirs = |view: &&Arc<GpuView>| this.dialect.vendor().is_none_or(|vendor| vendor == view.pci.vendor);
            let mut devices = Vec::new();
            for view in inventory.views().filter(is_theirs) {
                devices.extend(view.devices.iter().map(|device| this.health(device, &view.health)));
            }
            Some((Ok(NodeWatchResourcesResponse { devices }), this))
        });
        reports.take_until(self.stop.clone().cancelled_owned()).boxed()
    }

    fn health(&self, device: &Device, health: &Health) -> DeviceHealth {
        DeviceHealth {
            device: Some(DeviceIdentifier { pool_name: self.pool.clone(), device_name: device.name.clone() }),
            health: status_of(health).into(),
            last_updated_time: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() as i64),
            health_check_timeout_seconds: 0,
            message: device.sickness().map(ToString::to_string).unwrap_or_default(),
        }
    }
}

fn status_of(health: &Health) -> HealthStatus {
    match health {
        Health::Healthy => HealthStatus::Healthy,
        // The GPU may be well, but no pod can be using it.
        Health::Unknown(why) if matches!(why.reason, Reason::KernelDriverMissing | Reason::WrongKernelDriver) => {
            HealthStatus::Unhealthy
        }
        Health::Sick(_) => HealthStatus::Unhealthy,
        _ => HealthStatus::Unknown,
    }
}

macro_rules! serve {
    ($($version:ident),*) => {$(
        #[tonic::async_trait]
        impl $version::dra_resource_health_server::DraResourceHealth for HealthStream {
            type NodeWatchResourcesStream = Reports;

            async fn node_watch_resources(&self, _: Request<NodeWatchResourcesRequest>) -> Result<Response<Reports>, Status> {
                Ok(Response::new(self.reports()))
            }
        }
    )*};
}

serve!(v1alpha1, v1);
