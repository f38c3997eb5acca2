//! The two sockets by which the kubelet knows gpudra under one driver name.
//!
//! The kubelet's registration, and every client on gRPC's C core, sends a socket's path, percent-encoded, as the
//! `:authority`. Only before an `@` is a `%` valid there, so both advertised paths have one.

use std::{collections::BTreeSet, io, path::PathBuf, sync::Arc, time::Duration};

use gpudra_controller::name_of_pool;
use gpudra_model::{Dialect, Pool, Problem, Reason, cause_chain};
use gpudra_proto::{
    dra::dra_plugin_server::DraPluginServer,
    health::{v1, v1alpha1},
    registration::registration_server::RegistrationServer,
};
use tokio::{
    net::UnixStream,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Server};

use crate::{
    health::HealthStream,
    registration::{Registered, Registrar},
    service::{Endpoint, Service},
    settings::{Settings, state_dir},
    socket::{CHECK_PERIOD, SocketFile},
};

/// A kubelet that runs calls on a new socket at once.
const REGISTRATION_GRACE: Duration = Duration::from_secs(4);
/// Enough for the most claims that a call may have, with the longest names.
const MAX_MESSAGE: usize = 256 << 10;
/// On one connection. Further calls wait their turn.
const MAX_CALLS: u32 = 128;

pub(crate) struct Listener {
    pool: Pool,
    /// It has the name that DRA drivers usually give it.
    service_socket: PathBuf,
    /// A second name for the same socket.
    advertised_socket: PathBuf,
    registration_socket: PathBuf,
    registered: Registered,
    pub(crate) problems: watch::Sender<Vec<Problem>>,
}

impl Listener {
    pub(crate) fn new(settings: &Settings, pool: Pool, registered: Registered) -> Self {
        let instance = settings.instance_suffix();
        let suffix = pool.tag().replace("gpudra", "");
        let registration = format!("plugins_registry/{}{instance}@reg.sock", pool.driver_name());
        let state_dir = state_dir(&settings.kubelet_dir);
        let is_wanted =
            pool.dialect().and_then(Dialect::vendor).is_none_or(|vendor| settings.dialects.contains(&vendor));
        let starting = is_wanted.then(not_open_yet);
        Self {
            pool,
            service_socket: state_dir.join(format!("dra{suffix}{instance}.sock")),
            advertised_socket: state_dir.join(format!("dra{suffix}{instance}@v1.sock")),
            registration_socket: settings.kubelet_dir.join(registration),
            registered,
            problems: watch::Sender::new(starting.into_iter().collect()),
        }
    }

    /// Listens for as long as this instance `may_serve`. A vendor's dialect must also be among those that are `served`,
    /// which are `None` until they are known.
    pub(crate) async fn run(
        &self,
        service: &Arc<Service>,
        mut may_serve: watch::Receiver<bool>,
        mut served: watch::Receiver<Option<BTreeSet<Dialect>>>,
    ) {
        let is_served = |served: &Option<BTreeSet<_>>| match self.pool {
            Pool::Gpus(dialect) if !dialect.is_native() => served.as_ref().map(|served| served.contains(&dialect)),
            _ => Some(true),
        };
        loop {
            let was_served = is_served(&served.borrow_and_update());
            let could_serve = *may_serve.borrow_and_update();
            if let Some(is_served) = was_served {
                self.problems.send_replace(Vec::from_iter(is_served.then(not_open_yet)));
            }
            let has_senders = tokio::select! {
                () = self.keep_listening(service), if was_served == Some(true) && could_serve => true,
                changed = served.wait_for(|served| is_served(served) != was_served) => changed.is_ok(),
                changed = may_serve.wait_for(|&may_serve| may_serve != could_serve) => changed.is_ok(),
            };
            self.registered.set(self.pool, false);
            if !has_senders {
                return;
            }
        }
    }

    /// Opens the sockets, and again whenever somebody removes one. Of two instances with one name, the newer has them.
    async fn keep_listening(&self, service: &Arc<Service>) {
        if self.another_listens().await {
            let path = self.service_socket.display();
            tracing::warn!("taking {path} from another gpudra that still runs. {}", Reason::SocketsTaken.cure());
        }
        loop {
            let servers = CancellationToken::new();
            let _stop_servers = servers.drop_guard_ref();
            match self.listen(service, &servers) {
                Ok(sockets) => {
                    self.await_registration().await;
                    while sockets.iter().all(SocketFile::is_in_place) {
                        sleep(CHECK_PERIOD).await;
                    }
                    self.registered.set(self.pool, false);
                    drop(sockets);
                    servers.cancel();
                    self.wait_while_another_listens().await;
                }
                Err(error) => {
                    self.problems.send_replace(vec![Problem::new(Reason::NotRegistered, error.to_string())]);
                    sleep(CHECK_PERIOD).await;
                }
            }
        }
    }

    /// Only meaningful while this instance has no sockets of its own.
    async fn another_listens(&self) -> bool {
        UnixStream::connect(&self.service_socket).await.is_ok()
    }

    async fn wait_while_another_listens(&self) {
        while self.another_listens().await {
            let cause = format!("another gpudra has taken {}", self.service_socket.display());
            self.problems.send_replace(vec![Problem::new(Reason::SocketsTaken, cause)]);
            sleep(CHECK_PERIOD).await;
        }
    }

    async fn await_registration(&self) {
        let waiting = format!("the kubelet has not called on {}", self.registration_socket.display());
        self.problems.send_replace(vec![Problem::new(Reason::Starting, &waiting)]);
        if timeout(REGISTRATION_GRACE, self.problems.subscribe().changed()).await.is_err() {
            self.problems.send_replace(vec![Problem::new(Reason::NotRegistered, waiting)]);
        }
    }

    /// The registration socket comes second and goes first, so the kubelet never learns of a service that is not there.
    fn listen(&self, service: &Arc<Service>, stop: &CancellationToken) -> io::Result<[SocketFile; 3]> {
        let serve = |path: &PathBuf, routes: Routes| {
            let (file, connections) = SocketFile::bind(path)?;
            let server = Server::builder().max_concurrent_streams(MAX_CALLS).add_routes(routes);
            let serving = server.serve_with_incoming_shutdown(connections, stop.clone().cancelled_owned());
            let problems = self.problems.clone();
            let path = path.clone();
            service.work.spawn(async move {
                if let Err(error) = serving.await {
                    let cause = format!("cannot serve on {}: {}", path.display(), cause_chain(&error));
                    problems.send_replace(vec![Problem::new(Reason::NotRegistered, cause)]);
                }
            });
            io::Result::Ok(file)
        };
        let pool = self.pool;
        let endpoint = self.advertised_socket.display().to_string();
        let registrar =
            Registrar { pool, endpoint, registered: self.registered.clone(), problems: self.problems.clone() };
        let pool_name = name_of_pool(&service.node, pool);
        let health = HealthStream { inventory: service.inventory.clone(), pool, pool_name, stop: stop.clone() };
        let claims = DraPluginServer::new(Endpoint { service: Arc::clone(service), pool });
        let routes = Routes::new(claims.max_decoding_message_size(MAX_MESSAGE))
            .add_service(v1alpha1::dra_resource_health_server::DraResourceHealthServer::new(health.clone()))
            .add_service(v1::dra_resource_health_server::DraResourceHealthServer::new(health));
        let service_socket = serve(&self.service_socket, routes)?;
        let advertised = service_socket.link(&self.advertised_socket)?;
        let registrar = RegistrationServer::new(registrar).max_decoding_message_size(MAX_MESSAGE);
        Ok([serve(&self.registration_socket, Routes::new(registrar))?, advertised, service_socket])
    }
}

fn not_open_yet() -> Problem {
    Problem::new(Reason::Starting, "the sockets are not open yet")
}
