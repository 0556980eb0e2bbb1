# Process 1 of a sandbox. Arguments: an empty folder, the lab's image, the agent.
set -eu

mount -t tmpfs tmpfs "$1"
cd "$1"
mkdir upper work root
mount -t overlay overlay -o "lowerdir=$2,upperdir=upper,workdir=work" root
cd root

mount -t proc proc proc
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero random urandom; do
    touch "dev/$device"
    mount --bind "/dev/$device" "dev/$device"
done
ln -s /proc/self/fd dev/fd
mkdir -m 1777 dev/shm
touch usr/local/bin/gpuaas-node-agent
mount --bind -o ro "$3" usr/local/bin/gpuaas-node-agent

touch .sandbox
mkdir old
pivot_root . old
cd /
umount --lazy /old

# sshd prints its settings only when it has these.
mkdir -p /run/sshd
ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key
# sudo looks its host up, and must not ask a name server.
echo "127.0.0.1 localhost $(uname -n)" >/etc/hosts

echo ready
# Ignoring SIGCHLD reaps orphans. The input ends when the test does, and the sandbox with it.
exec env --ignore-signal=CHLD cat
