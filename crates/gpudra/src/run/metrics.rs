//! The text of `/metrics`. `docs/metrics.md` lists it.

use std::{collections::BTreeMap, fmt, time::Instant};

use gpudra_model::{Inventory, PciAddress, Usage, plain_text};
use hyper::body::Bytes;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, text},
    metrics::{MetricType, gauge::ConstGauge},
    registry::Registry,
};
use tokio::sync::Mutex;

use super::{
    status::Status,
    usage::{Meter, Readings},
};

type Labels = Vec<(&'static str, String)>;

pub(super) struct Metrics {
    /// What is counted as it happens. All else is gathered for each scrape.
    counters: Registry,
    status: Status,
    meter: Meter,
    /// The last text, and when its gathering began. Scrapes that have waited since before then share it.
    last: Mutex<Option<(Instant, Bytes)>>,
}

impl Metrics {
    pub(super) fn new(counters: Registry, status: Status, meter: Meter) -> Self {
        Self { counters, status, meter, last: Mutex::default() }
    }

    pub(super) async fn scrape(&self) -> Result<Bytes, fmt::Error> {
        let (asked, mut last) = (Instant::now(), self.last.lock().await);
        if let Some((_, text)) = last.as_ref().filter(|(begun, _)| *begun >= asked) {
            return Ok(text.clone());
        }
        let (begun, inventory, mut gauges) = (Instant::now(), self.status.inventory(), Gauges::default());
        gauges.add_usage(&inventory, &self.meter.read(&inventory).await);
        gauges.add_status(&self.status);

        let (mut gathered, mut body) = (Registry::with_prefix("gpudra"), String::new());
        gathered.register_collector(Box::new(gauges));
        text::encode_registry(&mut body, &self.counters)?;
        text::encode(&mut body, &gathered)?;
        Ok(last.insert((begun, body.into())).1.clone())
    }
}

/// Each with its name and help.
#[derive(Debug, Default)]
struct Gauges(Vec<(&'static str, &'static str, BTreeMap<Labels, f64>)>);

impl Gauges {
    /// Values with the same labels are summed.
    fn add(&mut self, name: &'static str, help: &'static str, series: impl IntoIterator<Item = (Labels, f64)>) {
        let mut sums = BTreeMap::new();
        for (labels, value) in series {
            *sums.entry(labels.into_iter().map(|(name, text)| (name, plain_text(&text))).collect()).or_default() +=
                value;
        }
        self.0.push((name, help, sums));
    }

    fn add_status(&mut self, status: &Status) {
        let inventory = status.inventory();
        self.add("ready", "1 if /readyz says so.", [(Vec::new(), status.is_ready().into())]);
        let devices = inventory
            .devices
            .iter()
            .map(|device| vec![("vendor", device.vendor.to_string()), ("state", device.state().into())]);
        self.add("devices", "This node's devices.", devices.map(once));
        let healthy: BTreeMap<_, _> =
            inventory.devices.iter().map(|device| (device.gpu, device.sickness().is_none())).collect();
        self.add(
            "gpu_healthy",
            "0 while the GPU is sick.",
            healthy.into_iter().map(|(gpu, is_healthy)| (about(gpu), is_healthy.into())),
        );
        let problems = status.problems().into_iter().map(|problem| {
            vec![
                ("reason", problem.reason.name().into()),
                ("gpu", problem.gpu.map(PciAddress::gpu_name).unwrap_or_default()),
            ]
        });
        self.add("problems", "What is wrong on this node; /readyz has the cause and the cure.", problems.map(once));
    }

    fn add_usage(&mut self, inventory: &Inventory, readings: &Readings) {
        let info = inventory.gpus.iter().map(|(&address, gpu)| {
            let facts =
                [("product", &gpu.product_name), ("uuid", &gpu.uuid), ("driver_version", &gpu.details.driver_version)];
            let facts = facts.map(|(name, text)| (name, text.clone().unwrap_or_default()));
            [about(address), vec![("vendor", gpu.pci.vendor.to_string())], facts.into()].concat()
        });
        self.add("gpu_info", "What each GPU is.", info.map(once));
        let totals = inventory.gpus.iter().filter_map(|(&address, gpu)| Some((about(address), gpu.memory? as f64)));
        self.add("gpu_memory_total_bytes", "The memory that workloads can use.", totals);

        let mut per_gpu = |name, help, value: fn(&Usage) -> Option<f64>| {
            self.add(name, help, readings.gpus.iter().filter_map(|usage| Some((about(usage.gpu), value(usage)?))));
        };
        per_gpu("gpu_utilization_ratio", "The part of the time that the GPU is busy.", |usage| usage.utilization);
        per_gpu("gpu_memory_used_bytes", "The memory in use.", |usage| Some(usage.memory_used? as f64));
        per_gpu("gpu_temperature_celsius", "The GPU's temperature.", |usage| usage.celsius);
        per_gpu("gpu_power_watts", "The power that the GPU draws.", |usage| usage.watts);

        let holders = readings.holders.iter().filter_map(|holder| {
            let names = [
                ("device", &holder.device),
                ("namespace", &holder.namespace),
                ("pod", &holder.pod),
                ("claim", &holder.claim),
            ];
            Some(
                [
                    about(PciAddress::from_device_name(&holder.device)?),
                    names.map(|(name, text)| (name, text.clone())).into(),
                ]
                .concat(),
            )
        });
        self.add("gpu_holder", "1 for each pod that holds a device now.", holders.map(once));
        let of_pods = readings.gpus.iter().flat_map(|usage| {
            usage.processes.iter().filter_map(|(pid, bytes)| {
                let (namespace, pod) = readings.pods.get(pid)?.clone();
                Some(([about(usage.gpu), vec![("namespace", namespace), ("pod", pod)]].concat(), *bytes as f64))
            })
        });
        self.add("pod_memory_used_bytes", "The GPU memory of a pod's processes.", of_pods);
        let sources = readings
            .answered
            .iter()
            .map(|(source, has_answered)| (vec![("source", source.clone())], f64::from(*has_answered)));
        self.add("usage_source_up", "1 if the kubelet, or a vendor's GPUs, answered this scrape in time.", sources);
    }
}

fn about(gpu: PciAddress) -> Labels {
    vec![("gpu", gpu.gpu_name())]
}

fn once(labels: Labels) -> (Labels, f64) {
    (labels, 1.0)
}

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (name, help, series) in &self.0 {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            if let Some(&value) = series.get(&Vec::new()) {
                encode(value, family)?;
                continue;
            }
            series.iter().try_for_each(|(labels, &value)| encode(value, family.encode_family(labels)?))?;
        }
        Ok(())
    }
}

/// A whole number is written without a fraction.
fn encode(value: f64, encoder: prometheus_client::encoding::MetricEncoder) -> fmt::Result {
    if value.fract() == 0.0 {
        ConstGauge::new(value as i64).encode(encoder)
    } else {
        ConstGauge::new(value).encode(encoder)
    }
}
