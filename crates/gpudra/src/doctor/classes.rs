//! Whether another driver's DeviceClass claims a resource limit that one of gpudra's is to serve.

use gpudra_model::{Problem, RESOURCE_ANNOTATION, Reason};
use k8s_openapi::api::resource::v1::DeviceClass;
use kube::ResourceExt;

pub(super) fn rival_class(classes: &[DeviceClass]) -> Option<Problem> {
    let (ours, theirs): (Vec<_>, Vec<_>) =
        classes.iter().partition(|it| it.annotations().contains_key(RESOURCE_ANNOTATION));
    theirs.into_iter().find_map(|rival| {
        let resource = rival.spec.extended_resource_name.as_ref()?;
        let own = ours.iter().find(|own| own.annotations().get(RESOURCE_ANNOTATION) == Some(resource))?;
        let cause = format!(
            "the classes {} and {} both want to serve {resource}, and only one can in the whole cluster",
            own.name_any(),
            rival.name_any()
        );
        Some(Problem::new(Reason::RivalClass, cause))
    })
}
