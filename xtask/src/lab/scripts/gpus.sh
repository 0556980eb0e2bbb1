#!/bin/sh
# gpus.sh CARDS CDI_SPEC: runs on a node. CARDS has a line of `ADDRESS MINOR UUID NUMA_NODE` for each GPU.
set -eu

root=/var/lib/lab-gpus
put() { install -D -m 644 /dev/stdin "$1"; }

pci_device() {
    mkdir -p "$root/pci/$1"
    echo 0x10de > "$root/pci/$1/vendor"
    echo "$2" > "$root/pci/$1/device"
    echo "$3" > "$root/pci/$1/class"
    echo "$4" > "$root/pci/$1/numa_node"
    ln -sfn "../../drivers/$5" "$root/pci/$1/driver"
}

echo "$1" | while read -r address _ _ numa_node; do
    pci_device "$address" 0x2330 0x030200 "$numa_node" nvidia
done
# An NVSwitch, which is NVIDIA's and no GPU.
pci_device 0000:05:00.0 0x22a3 0x068000 0 nvidia-nvswitch

echo "$1" | cut -d ' ' -f 1-3 | put "$root/cards"
echo "$2" | put /etc/cdi/nvidia.json

# The device files have the numbers of /dev/zero, so that they can be opened.
for name in ctl $(cut -d ' ' -f 2 "$root/cards"); do
    echo "c /dev/nvidia$name 0666 root root - 1:5"
done | put "$root/devices.conf"

put /etc/systemd/system/lab-gpus.service <<END
[Unit]
Description=Stand-ins for GPUs
DefaultDependencies=no
After=local-fs.target
Before=sysinit.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=systemd-tmpfiles --create $root/devices.conf
ExecStart=mount --bind $root/pci /sys/bus/pci/devices

[Install]
WantedBy=sysinit.target
END
systemctl enable --quiet --now lab-gpus.service
