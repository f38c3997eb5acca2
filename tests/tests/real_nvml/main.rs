//! NVIDIA's real NVML and nvidia-smi, with no cluster. They need root, and `make test` fetches them.

mod contract;
mod discovery;
mod ptx;
mod symbols;
