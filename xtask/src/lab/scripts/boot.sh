#!/bin/sh
# One boot of a machine. power.sh runs it in new mount and network namespaces.
set -eu

mkdir "$CGROUP/boot"
echo $$ > "$CGROUP/boot/cgroup.procs"

on_switch() { nsenter --target "$SWITCH_PID" --net "$@"; }

# The last boot's network namespace can linger, and must not answer for this one.
on_switch ip link delete "$PLUG" 2> /dev/null || true
ip link add eth0 address "$MAC" type veth peer name "$PLUG" netns "$SWITCH_PID"
on_switch ip link set "$PLUG" master "$JACK" up
ip address add "$ADDRESS" dev eth0
ip link set eth0 up
ip link set lo up
# A Docker that has to turn this on also drops whatever else is forwarded, Podman's published ports included.
echo 1 > /proc/sys/net/ipv4/ip_forward

# `volatile` skips fsync, which on a shared disk waits for everyone's writes. It needs a new work folder.
rm -rf work
mkdir -p work root docker containers
mount -t overlay overlay -o "lowerdir=$IMAGE,upperdir=$PWD/upper,workdir=$PWD/work,volatile" root

# systemd-nspawn sees cgroup v2 even on a hybrid host, and its files under /run go when it does.
mount --bind "$CGROUP_ROOT" /sys/fs/cgroup
mount -t tmpfs tmpfs /run

export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 SYSTEMD_SECCOMP=0 SYSTEMD_NSPAWN_API_VFS_WRITABLE=network

# Container engines get plain folders, since their overlays cannot stand on ours.
exec systemd-nspawn --boot --directory=root --machine="$NAME" \
    --register=no --keep-unit --settings=no --capability=all \
    --network-namespace-path=/proc/$$/ns/net \
    --resolv-conf=off --timezone=off --link-journal=no --console=passive \
    --bind=/dev/fuse --bind="$PWD/docker:/var/lib/docker" --bind="$PWD/containers:/var/lib/containers"
