//! The packages, as lintian and dpkg see them.

use std::fs;
use std::process::Command;

use anyhow::Result;
use xtask::Checked;
use xtask::deb::{Package, Product, TestPackages};
use xtask::lab::{HUB, Lab, unique_name};

const AGENT_SETTINGS: &str = "/etc/gpuaas/node-agent.env";

fn agent_property(lab: &Lab, property: &str) -> Result<String> {
    lab.sh(HUB, &format!("systemctl show --value --property={property} gpuaas-node-agent"))
}

#[test]
#[ignore = "needs root"]
fn lintian_finds_no_error() -> Result<()> {
    let folder = TestPackages::find()?.folder;
    let packages = Product::ALL.iter().map(|product| product.package_in(&folder));
    let mut lintian = Command::new("lintian");
    lintian.args(["--allow-root", "--fail-on=error"]).args(packages.collect::<Result<Vec<_>>>()?);
    lintian.read().map(drop)
}

#[test]
#[ignore = "needs root"]
fn the_agent_runs_from_install_until_purge() -> Result<()> {
    let (packages, scratch) = (TestPackages::find()?, tempfile::tempdir()?);
    let lab = Lab::bare(&unique_name("agent-package"), 0)?;

    lab.install(HUB, &Product::Agent.package_in(&packages.folder)?)?;
    assert_eq!(agent_property(&lab, "ActiveState")?, "active");
    assert_eq!(lab.sh(HUB, &format!("stat -c %a {AGENT_SETTINGS} /var/lib/gpuaas/node-agent"))?, "600\n700");
    let pid = agent_property(&lab, "MainPID")?;
    lab.sh(HUB, &format!("test /proc/{pid}/ns/mnt -ef /proc/1/ns/mnt"))?;

    lab.sh(HUB, &format!("echo '# my edit' >> {AGENT_SETTINGS}"))?;
    let upgrade = Package::new(Product::Agent, &packages.newer_agent_binary)
        .version(TestPackages::NEWER_VERSION)
        .file(AGENT_SETTINGS, "# a new default\n")
        .prelude("postinst", "systemctl is-active gpuaas-node-agent > /run/during-upgrade");
    lab.install(HUB, &upgrade.build(scratch.path())?)?;
    assert_eq!(lab.sh(HUB, "cat /run/during-upgrade")?, "active");
    assert_eq!(lab.sh(HUB, &format!("tail -n 1 {AGENT_SETTINGS}"))?, "# my edit");
    assert_eq!(agent_property(&lab, "UnitFileState")?, "enabled");
    let running = format!("/proc/{}/exe", agent_property(&lab, "MainPID")?);
    assert!(lab.exec(HUB, [&running, "--version"]).read()?.contains(TestPackages::NEWER_VERSION));

    lab.sh(HUB, "mkdir -p /var/log/gpuaas; touch /var/log/gpuaas/a-log; dpkg --purge gpuaas-node-agent")?;
    assert_eq!(agent_property(&lab, "ActiveState")?, "inactive");
    assert_eq!(lab.sh(HUB, "find /etc /usr /var -name '*gpuaas*'")?, "");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn an_agent_that_cannot_start_does_not_block_the_next_package() -> Result<()> {
    let (packages, scratch) = (TestPackages::find()?, tempfile::tempdir()?);
    let lab = Lab::bare(&unique_name("broken-package"), 0)?;
    let program = scratch.path().join("exits");
    fs::write(&program, "#!/bin/sh\nexit 1\n")?;

    lab.install(HUB, &Package::new(Product::Agent, program).build(scratch.path())?)?;
    assert_ne!(agent_property(&lab, "ActiveState")?, "active");
    lab.install(HUB, &packages.newer_agent)?;
    assert_eq!(agent_property(&lab, "ActiveState")?, "active");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn the_controller_runs_unprivileged_and_its_database_survives_a_purge() -> Result<()> {
    let lab = Lab::up(&unique_name("controller-package"), 1, &TestPackages::find()?.folder)?;
    let user = "ps -o user:32= -p $(systemctl show --value --property=MainPID gpuaas-controller)";
    assert_eq!(lab.sh(HUB, user)?, "gpuaas-controller");

    assert!(lab.sh(HUB, "dpkg --purge gpuaas-controller")?.contains("Kept /var/lib/gpuaas/controller"));
    lab.sh(HUB, "test -s /var/lib/gpuaas/controller/controller.db").map(drop)
}
