//! `gpudra run`: starts the parts and joins them by latest-value channels, so their order cannot matter.

mod connections;
mod http;
mod leader;
mod metrics;
mod status;
mod surveyor;
mod usage;

use std::{io, path};

use anyhow::{Context, Result};
use futures_util::future::OptionFuture;
use gpudra_controller::{ClusterWatch, Events, Labeller, Publisher};
use gpudra_kubelet_plugin::{Plugin, Settings, Wiring, state_dir};
use prometheus_client::registry::Registry;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_util::sync::CancellationToken;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use self::{metrics::Metrics, status::Status, surveyor::Surveyor, usage::Meter};
use crate::{
    cli::{LogFormat, MpsArgs, RunArgs},
    cluster, machine,
};

pub(crate) fn main(args: RunArgs) -> Result<()> {
    start_logging(args.log_level, args.log_format);
    cluster::block_on(serve(args))
}

pub(crate) fn mps(args: &MpsArgs) -> Result<()> {
    use std::sync::atomic::{AtomicBool, Ordering};
    static STOP: AtomicBool = AtomicBool::new(false);

    start_logging(LevelFilter::INFO, LogFormat::Text);
    let host = machine::host(&args.machine)?;
    let supervisor = gpudra_nvidia::MpsSupervisor::new(&host, args.machine.driver_root.as_deref())
        .with_shared_memory(args.shared_memory.clone());
    cluster::block_on(async {
        let signalled = shutdown_signal()?;
        tokio::spawn(async {
            signalled.await;
            STOP.store(true, Ordering::Relaxed);
        });
        let outcome = tokio::task::spawn_blocking(move || supervisor.run(&STOP)).await?;
        outcome.context("cannot supervise the MPS daemons in /run/gpudra")
    })
}

async fn serve(args: RunArgs) -> Result<()> {
    let signalled = shutdown_signal()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = args.node_name, "starting");
    let kubelet_dir = path::absolute(&args.dirs.kubelet_dir)?;
    let surveyor = Surveyor::start(&args.machine, state_dir(&kubelet_dir), args.rescan_period)?;
    let lock_problems = watch::Sender::default();
    let leading = leader::take_the_lead(&state_dir(&kubelet_dir), lock_problems.clone())?;

    let client = cluster::connect(&args.cluster).await?;
    let cluster = ClusterWatch::new(client.clone(), args.node_name.clone());
    let publisher = Publisher::new(client.clone(), args.node_name.clone(), args.machine.dialects(), &cluster);
    let labeller = Labeller::new(client.clone(), args.node_name.clone());
    let events = Events::new(client.clone(), args.node_name.clone(), cluster.cluster());

    let mut registry = Registry::with_prefix("gpudra");
    let settings = Settings {
        kubelet_dir: kubelet_dir.clone(),
        cdi_dir: args.dirs.cdi_dir,
        dialects: args.machine.dialects(),
        host_mount: args.machine.host_mount,
        node: args.node_name,
        instance: args.instance,
        check_period: args.rescan_period,
    };
    let (inventory, published) = (surveyor.subscribe(), publisher.published());
    let wiring = Wiring {
        client,
        hardware: surveyor.clone(),
        inventory: inventory.clone(),
        published,
        overlap: publisher.overlap(),
        leading: leading.clone(),
    };
    let plugin = Plugin::new(settings, wiring, &mut registry);

    let parts = plugin.problems().into_iter().chain([
        publisher.problems(),
        cluster.problems(),
        surveyor.problems(),
        labeller.problems(),
        lock_problems.subscribe(),
    ]);
    let status = Status::new(inventory.clone(), parts.collect());
    if let Some(address) = args.listen {
        let meter = Meter::new(surveyor.clone(), surveyor.host().node(), kubelet_dir);
        tokio::spawn(http::listen(address, status.clone(), Metrics::new(registry, status.clone(), meter))?);
    }

    let (stop, problems) = (CancellationToken::new(), watch::Sender::default());
    let (to_label, node) = (inventory.clone(), cluster.cluster());
    let tell = async {
        let _ = leading.clone().wait_for(|&leading| leading).await;
        let label = OptionFuture::from(args.node_labels.then(|| labeller.run(to_label, node)));
        tokio::join!(events.run(problems.subscribe()), label);
    };
    let until_signal = async {
        let follow = surveyor.follow(cluster.cluster(), cluster.problems());
        let work = async {
            tokio::join!(
                follow,
                cluster.run(),
                publisher.run(inventory, leading.clone()),
                status.announce(&problems),
                tell
            )
        };
        tokio::select! { () = signalled => {}, _ = work => {} }
        tracing::info!("stopping");
        stop.cancel();
    };
    tokio::join!(plugin.run(stop.clone()), until_signal);
    Ok(())
}

fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
}

fn start_logging(level: LevelFilter, format: LogFormat) {
    let lines = fmt::layer().with_target(false).with_writer(io::stderr);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("gpudra", level)).init();
}
