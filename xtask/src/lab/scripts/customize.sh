#!/bin/sh
# Runs inside the new image, once its packages are installed. Any change here makes a new image.
set -eu

put() { install -D -m 644 /dev/stdin "$1"; }

# Each machine has an identity of its own, and nothing outside the lab to talk to.
rm -f /etc/ssh/ssh_host_* /var/lib/dbus/machine-id /etc/apt/apt.conf.d/99mmdebstrap
truncate --size=0 /etc/machine-id /etc/hostname /etc/resolv.conf /etc/apt/sources.list

put /etc/systemd/system/ssh.service.d/host-key.conf <<'END'
[Unit]
Requires=lab-host-key.service
After=lab-host-key.service
END
put /etc/systemd/system/lab-host-key.service <<'END'
[Unit]
Description=Make this machine's SSH host key
ConditionPathExists=!/etc/ssh/ssh_host_ed25519_key

[Service]
Type=oneshot
ExecStart=ssh-keygen -q -t ed25519 -N "" -f /etc/ssh/ssh_host_ed25519_key
END

mkdir -p /srv/www
put /etc/systemd/system/lab-www.socket <<'END'
[Unit]
Description=The hub's web server
ConditionHost=hub

[Socket]
ListenStream=8000
Accept=yes

[Install]
WantedBy=sockets.target
END
put /etc/systemd/system/lab-www@.service <<'END'
[Unit]
Description=A request to the hub's web server

[Service]
ExecStart=-busybox httpd -i -h /srv/www
StandardInput=socket
StandardError=journal
END

put /etc/docker/daemon.json <<'END'
{ "features": { "cdi": true } }
END
put /etc/containers/containers.conf <<'END'
# A lab machine has no pids controller, so Podman's default limit cannot be set.
[containers]
pids_limit = 0
END

# Container engines start when their socket is first used.
systemctl disable docker.service containerd.service docker-registry.service \
    podman.service podman-auto-update.service podman-auto-update.timer \
    podman-clean-transient.service podman-restart.service netavark-dhcp-proxy.service
systemctl enable docker.socket podman.socket lab-www.socket

# Timers would take dpkg's lock in the middle of a test, and the kernel and its disks are the host's.
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer fstrim.timer \
    console-getty.service systemd-modules-load.service systemd-binfmt.service systemd-pstore.service \
    sys-kernel-config.mount sys-kernel-debug.mount sys-kernel-tracing.mount
