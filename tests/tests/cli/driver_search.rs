//! Hosts that no distribution makes, and administrators do. Each has only one way to its driver's files.

use std::{env::consts::ARCH, fs, path::Path};

use gpudra_tests::assert_contains;

use crate::{
    distributions::check,
    doctor::{doctor, lines},
    listing::{Host, VERSION, driver_files, link_library},
};

const DRIVER_IN_SRV: &str = "in /srv/driver/lib\nlibraries libcuda libnvidia-ml\nsonames";

fn host(listing: &[&str]) -> Host {
    Host::new(&listing.join("\n"))
}

#[test]
fn the_loaders_cache_is_enough() {
    let host = host(&[DRIVER_IN_SRV, "file /etc/ld.so.conf /srv/driver/lib", "ldconfig"]);
    fs::remove_file(host.root.join("etc/ld.so.conf")).unwrap();
    check(&host);
}

#[test]
fn the_loaders_configuration_is_read_as_ldconfig_reads_it() {
    let mut host = host(&[
        DRIVER_IN_SRV,
        r"file /etc/ld.so.conf # /srv/other/lib\n  include  nothing/*.conf  loader/[a-c]?.conf\ninclude ld.so.conf",
        "link /etc/loader /srv/settings",
        "file /srv/settings/b1.conf include /srv/*/paths # The vendor's",
        "file /srv/settings/z1.conf /srv/other/lib",
        "file /srv/driver/paths /srv/driver/lib/ # NVIDIA",
        "foreign /srv/other/lib/libnvidia-api.so.1 libnvidia-api.so.1",
    ]);
    check(&host);

    // The real ldconfig agrees, once it is spared the loop and the link that only root could follow.
    fs::remove_file(host.root.join("etc/loader")).unwrap();
    host.add("link /etc/loader ../srv/settings\nfile /etc/ld.so.conf include /etc/loader/[a-c]?.conf\nldconfig");
    let names: Vec<_> = host.cache().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["libnvidia-ml.so.1", "libcuda.so.1"]);
}

#[test]
fn an_icd_file_is_enough() {
    for library in ["/srv/driver/lib/libGLX_nvidia.so.0", "../../../srv/driver/lib/libGLX_nvidia.so.0"] {
        let libraries = "libraries libGLX_nvidia libnvidia-glcore libnvidia-glsi libnvidia-tls\nsonames";
        check(&host(&[DRIVER_IN_SRV, libraries, &format!("icd /etc/vulkan/icd.d/nvidia_icd.json {library}")]));
    }
}

#[test]
fn a_librarys_runpath_is_searched_for_the_drivers_libraries_only() {
    let host = host(&[
        "in /usr/lib64\nlibraries libcuda libnvidia-ml",
        "runpath $ORIGIN/../../store/video:/store/libc\nlibraries libnvidia-encode",
        "in /store/video\nlibraries libnvcuvid\nsonames",
        "in /store/libc\nforeign libc.so.6 libc.so.6\nlibraries libnvidia-ptxjitcompiler",
    ]);
    check(&host);
}

#[test]
fn a_driver_library_that_is_needed_by_its_path_is_at_that_path() {
    let host = host(&[
        "in /usr/lib64\nlibraries libcuda libnvidia-ml",
        "in /store/video\nlibraries libnvcuvid\nsonames\nforeign libc.so.6 libc.so.6",
    ]);
    let needed = ["/store/video/libnvcuvid.so.1", "/store/video/libc.so.6"];
    let encoder = host.root.join(format!("usr/lib64/libnvidia-encode.so.{VERSION}"));
    fs::write(encoder, link_library("libnvidia-encode.so.1", &needed, "")).unwrap();
    let files = driver_files(&host.machine, &[]);
    assert_eq!(needed.map(|path| files.contains_key(Path::new(path))), [true, false]);
}

#[test]
fn files_with_no_version_in_their_names_are_known_by_their_sonames() {
    let host = host(&[
        "in /usr/lib64\nlibraries libcuda.so.1 libnvidia-ml.so.1 libnvidia-nvvm.so.4",
        "foreign libz.so.1 libz.so.1\nforeign libcudart.so.12 libcudart.so.12",
        "foreign libnvidia-container.so.1 libnvidia-container.so.1",
    ]);
    check(&host);
}

#[test]
fn stubs_and_other_versions_are_passed_over_even_where_the_loader_prefers_them() {
    let host = host(&[
        "foreign /usr/local/cuda/lib64/stubs/libcuda.so libcuda.so.1",
        "foreign /usr/local/cuda/lib64/stubs/libnvcuvid.so libnvcuvid.so.1",
        "foreign /usr/local/cuda/compat/libcuda.so.580.65.06 libcuda.so.1",
        "in /usr/lib64\nlibraries libcuda libnvidia-ml\nforeign libnvidia-glsi.so.470.82.01 libnvidia-glsi.so.470.82.01",
        r"file /etc/ld.so.conf /usr/local/cuda/lib64/stubs\n/usr/local/cuda/compat\n/usr/lib64",
        "ldconfig",
    ]);
    check(&host);
}

#[test]
fn nvidias_own_libegl_does_not_replace_an_images_where_the_host_passes_it_over() {
    let host = host(&[
        "in /usr/lib64\nlibraries libcuda libnvidia-ml\nforeign libEGL.so.$V libEGL.so.1",
        "foreign libEGL.so.1.1.0 libEGL.so.1\nlink libEGL.so.1 libEGL.so.1.1.0",
    ]);
    assert!(!driver_files(&host.machine, &[]).contains_key(Path::new("/usr/lib/libEGL.so.1")));
}

#[test]
fn programs_get_the_names_and_backends_that_they_load_even_if_the_host_has_none() {
    let libraries =
        "libraries libnvcuvid libnvidia-encode libnvidia-allocator libvdpau_nvidia libnvidia-vulkan-producer";
    let graphics = "libraries libGLX_nvidia libEGL_nvidia libnvidia-glcore libnvidia-glsi libnvidia-tls";
    let files = check(&host(&["in /usr/lib64\nlibraries libcuda libnvidia-ml", libraries, graphics]));
    let multiarch = format!("/usr/lib/{ARCH}-linux-gnu");
    for (folder, name, library) in [
        ("/usr/lib", "libnvcuvid.so", "libnvcuvid"),
        ("/usr/lib", "libnvidia-encode.so", "libnvidia-encode"),
        ("/usr/lib", "libGLX_indirect.so.0", "libGLX_nvidia"),
        ("/usr/lib", "libnvidia-vulkan-producer.so", "libnvidia-vulkan-producer"),
        ("/usr/lib64", "libcuda.so.1", "libcuda"),
        ("/usr/lib64", "gbm/nvidia-drm_gbm.so", "libnvidia-allocator"),
        (&multiarch, "gbm/nvidia-drm_gbm.so", "libnvidia-allocator"),
        (&multiarch, "vdpau/libvdpau_nvidia.so.1", "libvdpau_nvidia"),
    ] {
        let expected = format!("{library}.so.{VERSION}");
        assert!(files.get(&Path::new(folder).join(name)).is_some_and(|file| file.ends_with(&expected)), "{name}");
    }
}

#[test]
fn programs_are_found_in_sbin_and_beside_a_prefixs_libraries() {
    let programs = "programs /sbin/nvidia-persistenced /srv/driver/bin/nvidia-smi";
    check(&host(&[DRIVER_IN_SRV, "file /etc/ld.so.conf /srv/driver/lib", programs]));
}

#[test]
fn a_gpu_whose_containers_would_lack_libcuda_is_not_offered_and_says_why() {
    for libcuda in
        ["", "32-bit libcuda", "foreign libcuda.so.470.82.01 libcuda.so.1\nsonames", "link libcuda.so.1 gone"]
    {
        let host = host(&["in /usr/lib64\nlibraries libnvidia-ml", libcuda]);
        assert_eq!(host.machine.devices().len(), 0, "{libcuda}");
        assert_contains(&host.machine.problems(), &["LibraryMissing: gpu-0000-1c-00-0", "no 64-bit libcuda.so.1"]);
        assert_contains(&lines(&doctor(&host.machine, &[]).stdout), &["libraries FAILED gpu-0000-1c-00-0"]);
    }
}
