use crate::PciAddress;

/// What one GPU is doing now. `None` is a reading that it does not give.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Usage {
    pub gpu: PciAddress,
    /// From 0 to 1.
    pub utilization: Option<f64>,
    pub memory_used: Option<u64>,
    pub celsius: Option<f64>,
    pub watts: Option<f64>,
    /// Process ids as the node sees them, each with its bytes of the GPU's memory.
    pub processes: Vec<(u32, u64)>,
}
