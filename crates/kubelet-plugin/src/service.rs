//! The kubelet's prepare and unprepare calls. Each claim succeeds or fails alone.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream};
use gpudra_controller::{get_object, pool_name};
use gpudra_model::{Dialect, Inventory, cause_chain};
use gpudra_proto::dra::{
    self, NodePrepareResourceResponse, NodePrepareResourcesRequest, NodePrepareResourcesResponse,
    NodeUnprepareResourceResponse, NodeUnprepareResourcesRequest, NodeUnprepareResourcesResponse,
    dra_plugin_server::DraPlugin,
};
use k8s_openapi::api::resource::v1::ResourceClaim;
use kube::{Api, Client};
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use crate::{
    allocation,
    claim::{ClaimRef, ClaimUid, Grant},
    collector::Suspects,
    error::ClaimError,
    ledger::{Ledger, Prepared},
    metrics::Metrics,
};

/// Well inside the kubelet's 45 s, so that it gets our reason and not its own deadline.
const API_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a claim that the checkpoint can answer for waits for a second opinion.
const SECOND_OPINION: Duration = Duration::from_secs(1);
const RESTORE_TIMEOUT: Duration = Duration::from_secs(30);
const CLAIMS_AT_ONCE: usize = 16;
/// The kubelet sends one pod's claims in a call.
const MAX_CLAIMS: usize = 512;

pub(crate) struct Service {
    pub(crate) client: Client,
    pub(crate) node: String,
    pub(crate) inventory: watch::Receiver<Option<Arc<Inventory>>>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) suspects: Suspects,
    /// Told when the ledger's problems may have changed.
    pub(crate) trouble: Notify,
    pub(crate) work: TaskTracker,
    pub(crate) metrics: Metrics,
}

impl Service {
    /// Runs off the async runtime, and to its end even if the kubelet hangs up.
    pub(crate) async fn with_ledger<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Ledger) -> Result<T, ClaimError> + Send + 'static,
    ) -> Result<T, ClaimError> {
        let (ledger, span) = (Arc::clone(&self.ledger), Span::current());
        self.work.spawn_blocking(move || span.in_scope(|| work(&ledger))).await?
    }

    pub(crate) async fn first_survey(&self) {
        let _ = self.inventory.clone().wait_for(Option::is_some).await;
    }

    async fn prepare(&self, claim: dra::Claim, called: Dialect) -> Result<Vec<Prepared>, ClaimError> {
        let id = ClaimRef::try_from(claim)?;
        self.first_survey().await;
        let (uid, mut fetch) = (id.uid.clone(), std::pin::pin!(self.fetch(&id)));
        let read = |resource| allocation::read(id.clone(), &resource, &self.node, called);
        // The API server is asked even about a known claim, which may have been allocated anew after a lost unprepare.
        let allocation = match timeout(SECOND_OPINION, &mut fetch).await.map(|fetched| fetched.and_then(read)) {
            Ok(Ok(allocation)) => allocation,
            first_answer => match self.with_ledger(move |ledger| ledger.prepare_again(&uid)).await? {
                Some(prepared) => return Ok(prepared),
                None => match first_answer {
                    Ok(refusal) => refusal?,
                    Err(_) => read(fetch.await?)?,
                },
            },
        };
        let prepared = self.with_ledger(move |ledger| ledger.prepare(&allocation)).await.inspect_err(|error| {
            if let ClaimError::Held { holder, .. } = error {
                self.suspects.check_soon(&holder.uid);
            }
        })?;
        tracing::info!(devices = device_list(prepared.iter().map(|(grant, _)| grant)), "prepared");
        Ok(prepared)
    }

    async fn unprepare(&self, claim: dra::Claim) -> Result<(), ClaimError> {
        let uid = ClaimUid::try_from(claim.uid)?;
        let Some(claim) = self.with_ledger(move |ledger| ledger.unprepare(&uid)).await? else { return Ok(()) };
        tracing::info!(devices = device_list(&claim.grants), "unprepared");
        // The pod need not wait for a GPU that cannot be put back.
        let restored = timeout(RESTORE_TIMEOUT, self.with_ledger(move |ledger| Ok(ledger.restore(&claim)))).await;
        if !matches!(restored, Ok(Ok(true))) {
            self.trouble.notify_waiters();
        }
        Ok(())
    }

    pub(crate) async fn fetch(&self, id: &ClaimRef) -> Result<ResourceClaim, ClaimError> {
        let claims = Api::namespaced(self.client.clone(), &id.namespace);
        let unreachable = |cause| ClaimError::Unreachable { claim: id.clone(), cause };
        match timeout(API_TIMEOUT, get_object(&claims, &id.name)).await {
            Ok(Ok(claim)) => claim.ok_or_else(|| ClaimError::Deleted(id.clone())),
            Ok(Err(error)) => Err(unreachable(cause_chain(&error))),
            Err(_) => Err(unreachable(format!("no answer for {} s", API_TIMEOUT.as_secs()))),
        }
    }

    /// Does `work` for each claim, and gives the outcomes by UID.
    async fn each<T, F: Future<Output = Result<T, ClaimError>>>(
        &self,
        operation: &'static str,
        claims: Vec<dra::Claim>,
        work: impl Fn(dra::Claim) -> F,
    ) -> Result<HashMap<String, Result<T, String>>, Status> {
        if claims.len() > MAX_CLAIMS {
            return Err(Status::resource_exhausted(format!(
                "a call can have {MAX_CLAIMS} claims, and this has {}",
                claims.len()
            )));
        }
        let one = |claim: dra::Claim| async {
            let (uid, started) = (claim.uid.clone(), Instant::now());
            let span = tracing::error_span!("claim", operation, namespace = claim.namespace, claim = claim.name, uid);
            let outcome = work(claim).instrument(span.clone()).await;
            self.metrics.record(operation, started, outcome.is_ok());
            if let Err(error) = &outcome {
                tracing::warn!(parent: &span, error = error.to_string(), "failed");
                if matches!(error, ClaimError::Node(_)) {
                    self.trouble.notify_waiters();
                }
            }
            (uid, outcome.map_err(|error| error.to_string()))
        };
        Ok(stream::iter(claims).map(one).buffered(CLAIMS_AT_ONCE).collect().await)
    }
}

/// The service as the kubelet knows it by one driver name.
pub(crate) struct Endpoint {
    pub(crate) service: Arc<Service>,
    pub(crate) dialect: Dialect,
}

impl Endpoint {
    fn device(&self, (grant, cdi_device_ids): Prepared) -> Option<dra::Device> {
        let Grant { request, device: device_name, share_id, dialect, .. } = grant;
        let (request_names, pool_name) = (vec![request], pool_name(&self.service.node, dialect));
        (dialect == self.dialect).then_some(dra::Device {
            request_names,
            pool_name,
            device_name,
            cdi_device_ids,
            share_id,
        })
    }
}

fn device_list<'a>(grants: impl IntoIterator<Item = &'a Grant>) -> String {
    grants.into_iter().map(|grant| grant.device.as_str()).collect::<Vec<_>>().join(",")
}

#[tonic::async_trait]
impl DraPlugin for Endpoint {
    async fn node_prepare_resources(
        &self,
        request: Request<NodePrepareResourcesRequest>,
    ) -> Result<Response<NodePrepareResourcesResponse>, Status> {
        let reply = |outcome: Result<Vec<Prepared>, String>| match outcome {
            Ok(prepared) => NodePrepareResourceResponse {
                devices: prepared.into_iter().filter_map(|prepared| self.device(prepared)).collect(),
                error: String::new(),
            },
            Err(error) => NodePrepareResourceResponse { devices: Vec::new(), error },
        };
        let outcomes = self
            .service
            .each("prepare", request.into_inner().claims, |claim| self.service.prepare(claim, self.dialect))
            .await?;
        let claims = outcomes.into_iter().map(|(uid, outcome)| (uid, reply(outcome))).collect();
        Ok(Response::new(NodePrepareResourcesResponse { claims }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<NodeUnprepareResourcesRequest>,
    ) -> Result<Response<NodeUnprepareResourcesResponse>, Status> {
        let reply =
            |outcome: Result<(), String>| NodeUnprepareResourceResponse { error: outcome.err().unwrap_or_default() };
        let outcomes =
            self.service.each("unprepare", request.into_inner().claims, |claim| self.service.unprepare(claim)).await?;
        let claims = outcomes.into_iter().map(|(uid, outcome)| (uid, reply(outcome))).collect();
        Ok(Response::new(NodeUnprepareResourcesResponse { claims }))
    }
}
