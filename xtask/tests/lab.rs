//! The bare lab: machines, their network, and that nothing outlives it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, fs, io, panic};

use anyhow::{Context, Result, ensure};
use xtask::Checked;
use xtask::lab::{self, HUB, Lab, leftovers, unique_name, wait_for};

const NOTHING: [&str; 0] = [];
const CURL_TIMED_OUT: i32 = 28;

fn xtask_lab(name: &str, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.args(["lab", "--name", name]).args(args);
    command
}

fn assert_hub_is_unreachable(lab: &Lab) -> Result<()> {
    let curl = lab.exec("node1", ["curl", "--silent", "--max-time", "1", "hub:8000"]).status()?;
    assert_eq!(curl.code(), Some(CURL_TIMED_OUT));
    Ok(())
}

fn reboot(lab: &Lab, machine: &str) -> Result<()> {
    let boot_id = lab.boot_id(machine)?;
    // The reboot may end this command before it can exit.
    lab.exec(machine, ["systemctl", "reboot"]).status()?;
    lab.wait_rebooted(machine, &boot_id)
}

#[test]
#[ignore = "needs root"]
fn machines_boot_as_distinct_hosts_that_reach_only_one_another() -> Result<()> {
    let lab = Lab::bare(&unique_name("boot"), 1)?;
    assert_eq!(lab.add_bare_node()?, "node2");
    assert_eq!(lab.nodes(), ["node1", "node2"]);

    for machine in [HUB, "node1", "node2"] {
        assert_eq!(lab.sh(machine, "hostname")?, machine);
        assert_eq!(lab.sh(machine, "systemctl --failed --no-legend")?, "");
        assert_eq!(lab.sh(machine, "ip -4 route show default; ip -6 route show default")?, "");
        assert_eq!(lab.sh(machine, "pgrep -l 'docker|containerd|podman' || true")?, "");
    }
    assert_ne!(lab.sh("node1", "cat /etc/machine-id")?, lab.sh("node2", "cat /etc/machine-id")?);
    let host_key = |node| lab.sh(HUB, &format!("ssh-keyscan -q -T 60 -t ed25519 {node} | cut -d' ' -f3"));
    assert_ne!(host_key("node1")?, host_key("node2")?);

    let page = tempfile::NamedTempFile::new()?;
    fs::write(&page, "hello")?;
    fs::set_permissions(&page, PermissionsExt::from_mode(0o640))?;
    lab.copy_in(HUB, &page, "/srv/www/new/page")?;
    assert_eq!(lab.sh(HUB, "stat --format=%a /srv/www/new/page")?, "640");
    assert_eq!(lab.sh("node2", "curl --silent --fail hub:8000/new/page")?, "hello");
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn exec_passes_everything_through() -> Result<()> {
    let lab = Lab::bare(&unique_name("exec"), 0)?;
    let exec = |argv: &[&str]| xtask_lab(lab.name(), &[&["exec", HUB, "--"], argv].concat());

    let words = ["$HOME", "${USER}", "$$", "50%h", "a b", ";", "", "--", "'\"\\", "é\n"];
    let echoed = exec(&["printf", "<%s>"]).args(words).read()?;
    assert_eq!(echoed, words.map(|word| format!("<{word}>")).concat());

    let bytes: Vec<u8> = (0..=255).collect();
    let (input, mut feed) = io::pipe()?;
    feed.write_all(&bytes)?;
    drop(feed);
    let output = exec(&["sh", "-c", "cat; echo oops >&2; exit 42"]).stdin(input).output()?;
    assert_eq!((output.stdout, output.stderr, output.status.code()), (bytes, b"oops\n".to_vec(), Some(42)));

    assert_eq!(exec(&["sh", "-c", "kill -TERM $$"]).status()?.signal(), Some(15));
    assert_eq!(exec(&["no-such-program"]).output()?.status.code(), Some(127));
    assert_eq!(exec(&["sh", "-c", "echo $(id -un) $HOME $OURS"]).env("OURS", "leaked").read()?, "root /root");

    let job = lab.sh(HUB, "sleep 600 > /dev/null 2>&1 & echo $!")?;
    lab.exec(HUB, ["kill", "-0", &job]).run()
}

#[test]
#[ignore = "needs root"]
fn a_cut_loses_packets_until_healed_even_across_a_reboot() -> Result<()> {
    let lab = Lab::bare(&unique_name("cut"), 1)?;
    lab.sh("node1", "curl --silent hub:8000")?;

    lab.cut("node1")?;
    assert_hub_is_unreachable(&lab)?;
    assert_eq!(lab.sh("node1", "cat /sys/class/net/eth0/carrier")?, "1");
    reboot(&lab, "node1")?;
    assert_hub_is_unreachable(&lab)?;

    lab.heal("node1")?;
    wait_for("the hub", || lab.sh("node1", "curl --silent hub:8000")).map(drop)
}

#[test]
#[ignore = "needs root"]
fn a_stopped_command_does_not_block_a_reboot() -> Result<()> {
    let lab = Lab::bare(&unique_name("stopped"), 0)?;
    let mut command = lab.exec(HUB, ["sh", "-c", "kill -STOP $$"]).spawn()?;
    wait_for("the command to stop", || lab.sh(HUB, "pgrep --runstates T"))?;
    reboot(&lab, HUB)?;
    assert!(!command.wait()?.success());
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_killed_node_keeps_its_disk_and_tells_nobody() -> Result<()> {
    let lab = Lab::bare(&unique_name("kill"), 1)?;
    let boot_id = lab.boot_id("node1")?;
    lab.sh("node1", "touch /root/on-disk /run/in-memory")?;
    lab.sh("node1", "systemd-run -p 'ExecStop=touch /root/stopped' bash -c 'sleep 600 < /dev/tcp/hub/8000'")?;
    let connected = || lab.sh(HUB, "ss -Htn state established dst node1 | grep :8000");
    wait_for("the connection", connected)?;

    lab.kill("node1")?;
    assert_eq!(lab.exec("node1", ["true"]).output()?.status.code(), Some(125));
    assert!(lab.wait_booted("node1").is_err());
    connected()?;

    lab.boot("node1")?;
    assert_ne!(lab.boot_id("node1")?, boot_id);
    assert_eq!(lab.sh("node1", "ls /root; test ! -e /run/in-memory")?, "on-disk");
    assert!(lab.boot("node1").is_err());
    lab.sh("node1", "curl --silent hub:8000").map(drop)
}

#[test]
#[ignore = "needs root"]
fn a_kept_lab_outlives_its_maker_and_reboots_by_itself() -> Result<()> {
    struct DownOnDrop(String);
    impl Drop for DownOnDrop {
        fn drop(&mut self) {
            lab::down(&self.0).ok();
        }
    }
    let DownOnDrop(name) = &DownOnDrop(unique_name("kept"));
    xtask_lab(name, &["up", "--bare", "--nodes", "0"]).read()?;
    assert!(Lab::bare(name, 0).is_err());
    lab::sweep()?;

    let lab = Lab::open(name)?;
    lab.sh(HUB, "ip link add stale type bridge")?;
    reboot(&lab, HUB)?;
    assert_eq!(lab.sh(HUB, "ls /sys/class/net")?, "eth0\nlo");

    xtask_lab(name, &["down"]).read()?;
    assert_eq!(leftovers(name), NOTHING);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_lab_lasts_exactly_as_long_as_its_value() -> Result<()> {
    let name = unique_name("drop");
    let lab = Lab::bare(&name, 0)?;
    lab::sweep()?;
    assert!(lab::down(&name).is_err());
    lab.sh(HUB, "true")?;
    for kind in ["folder", "cgroup", "process", "mount"] {
        assert!(leftovers(&name).iter().any(|found| found.starts_with(kind)), "a live lab has no {kind}");
    }

    let mut running = lab.exec(HUB, ["sh", "-c", "echo; sleep 600"]).stdout(Stdio::piped()).spawn()?;
    BufReader::new(running.stdout.take().context("no pipe")?).read_line(&mut String::new())?;
    drop(lab);
    assert_eq!(leftovers(&name), NOTHING);
    assert_eq!(running.wait()?.signal(), Some(9));
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn a_panic_leaves_nothing() -> Result<()> {
    let name = unique_name("panic");
    let lab = Lab::bare(&name, 0)?;
    let outcome = panic::catch_unwind(move || {
        let _lab = lab;
        panic!("a test fails, on purpose");
    });
    assert!(outcome.is_err());
    assert_eq!(leftovers(&name), NOTHING);
    Ok(())
}

#[test]
#[ignore = "needs root"]
fn the_lab_of_a_killed_owner_is_swept() -> Result<()> {
    const THIS_TEST: &str = "the_lab_of_a_killed_owner_is_swept";
    const OWN: &str = "XTASK_TEST_OWN_LAB";
    // The owner is this test, run again in a process of its own.
    if let Ok(name) = env::var(OWN) {
        let _lab = Lab::bare(&name, 0)?;
        println!("booted");
        return Ok(io::read_to_string(io::stdin()).map(drop)?);
    }

    let name = unique_name("orphan");
    let mut owner = Command::new(env::current_exe()?)
        .args([THIS_TEST, "--exact", "--ignored", "--nocapture"])
        .env(OWN, &name)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut said = BufReader::new(owner.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    ensure!(said.any(|line| line.ends_with("booted")), "the owner ended before its lab was up");
    lab::sweep()?;
    Lab::open(&name)?.sh(HUB, "true")?;

    owner.kill()?;
    owner.wait()?;
    xtask_lab(&unique_name("another"), &["down"]).read()?;
    assert_eq!(leftovers(&name), NOTHING);
    Ok(())
}
