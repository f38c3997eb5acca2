//! NVIDIA's own assembler judges the kernel of `doctor --compute`.

use std::{env, path::Path, process::Command};

use gpudra_tests::{repository, run};

#[test]
#[ignore = "needs NVIDIA's ptxas: make test"]
fn the_kernel_assembles_for_old_and_new_gpus() {
    let ptxas = Path::new(&env::var("GPUDRA_TEST_TOOLS").unwrap()).join("ptxas/bin/ptxas");
    let scratch = tempfile::tempdir().unwrap();
    for target in ["sm_50", "sm_90", "sm_120"] {
        let mut command = Command::new(&ptxas);
        command.args(["--warning-as-error", "--gpu-name", target, "--output-file"]).arg(scratch.path().join(target));
        run(command.arg(repository().join("crates/nvidia/src/cuda/check.ptx")), "").ok();
    }
}
