#!/bin/sh
# Keeps one machine running, across its reboots, until it is powered off or killed.
# Starts in the machine's folder, with the settings of `Machine::power_on` in the environment.
set -u

# What systemd-nspawn exits with when the machine asks for a reboot.
REBOOT=133

status=$REBOOT
while [ "$status" -eq "$REBOOT" ]; do
    # New namespaces each time, or the last boot's bridges and firewall rules would still be there.
    unshare --mount --net sh ./boot.sh
    status=$?
    # A command that entered as the machine went down is still in its cgroup, which cannot go until it does.
    while [ -d "$CGROUP/boot" ]; do
        echo 1 > "$CGROUP/boot/cgroup.kill"
        find "$CGROUP/boot" -depth -type d -delete 2> /dev/null || sleep 0.05
    done
done
