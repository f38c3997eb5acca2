//! The kubelet's gRPC contract with a DRA driver, generated from the files in `proto/`.

/// Plugin registration.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// Preparing and unpreparing claims.
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

/// Device health. Kubelets from 1.37 on prefer `v1`, which has the messages of `v1alpha1`.
pub mod health {
    pub mod v1alpha1 {
        tonic::include_proto!("v1alpha1");
    }

    pub mod v1 {
        tonic::include_proto!("v1");
    }
}

/// Which pod has which devices. The kubelet gave it the same package name as the health service.
pub mod pod_resources {
    pub use crate::health::v1::{ListPodResourcesRequest, pod_resources_lister_client};
}

/// Which pod has devices from a device plugin.
pub mod plugin_devices {
    tonic::include_proto!("plugin_devices/v1");
}
