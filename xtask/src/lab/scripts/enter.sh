#!/bin/sh
# enter.sh CGROUP COMMAND...: runs a command as root on the machine that runs in CGROUP.
set -eu

machine=$1
shift
members=$machine/boot/payload/init.scope/cgroup.procs

for pid in $(cat "$members" 2> /dev/null); do
    grep -qs '^NSpid:.*[[:space:]]1$' "/proc/$pid/status" || continue
    # In the machine's cgroup the command dies with it, and its systemd can adopt the command.
    echo $$ > "$members"
    # timeout sets no limit here: it forks, and relays signals. nsenter would stop itself when a
    # shutdown stops its child, never reap that child, and so block the reboot for good.
    # Unlike a service, a scope keeps our descriptors and exit status, and lets background jobs live.
    exec nsenter --target "$pid" --all --no-fork /usr/bin/timeout --foreground 0 \
        /usr/bin/env -i PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin \
        HOME=/root USER=root LOGNAME=root LANG=C.UTF-8 TERM="${TERM:-dumb}" \
        systemd-run --scope --quiet --collect --expand-environment=no --description="lab exec" \
        -- env -- "$@"
done

echo "lab: ${machine##*/} is not running" >&2
exit 125
