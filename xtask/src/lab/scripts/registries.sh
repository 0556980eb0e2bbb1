#!/bin/sh
# registries.sh HTPASSWD_LINE: runs on the hub.
set -eu

put() { install -D -m 644 /dev/stdin "$1"; }

for port in 5000 5001; do
    put "/etc/lab-registry/$port.yml" <<END
version: 0.1
log: { level: warn }
storage: { filesystem: { rootdirectory: /var/lib/lab-registry/$port } }
http: { addr: ":$port" }
END
done
echo "$1" | put /etc/lab-registry/htpasswd
echo 'auth: { htpasswd: { realm: lab, path: /etc/lab-registry/htpasswd } }' >> /etc/lab-registry/5001.yml

put /etc/systemd/system/lab-registry@.service <<'END'
[Unit]
Description=The image registry on port %i

[Service]
ExecStart=docker-registry serve /etc/lab-registry/%i.yml

[Install]
WantedBy=multi-user.target
END
systemctl enable --quiet --now lab-registry@5000 lab-registry@5001
